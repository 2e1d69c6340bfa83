-- The kinds of value that flags take, as rules of moonshard.check.
local rules = { SWITCH = { "boolean", false }, TEXT = { "string" }, PATH = { "string", placeholder = "PATH" } }

---@param default? integer
---@param min? integer 1 by default
---@return table rule
function rules.count(default, min)
  return { "integer", default, min = min or 1 }
end

---@param default? number
---@return table rule
function rules.amount(default)
  return { "number", default, min = 0, below = math.huge }
end

---@param default? number
---@return table rule
function rules.positive(default)
  return { "number", default, above = 0, below = math.huge }
end

---@param default? number
---@return table rule
function rules.fraction(default)
  return { "number", default, min = 0, below = 1 }
end

---@param default string
---@param ... string the other choices
---@return table rule
function rules.choice(default, ...)
  return { "string", default, choices = { default, ... } }
end

---As a flag's `derive`, it keeps the rule's default for a new run, and gives a resumed one the saved value.
function rules.from_save() end

return rules
