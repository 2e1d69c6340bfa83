-- Top-level locals that last from one entry to the next. Each entry is compiled as a function whose upvalues are joined
-- to the earlier ones, so a closure goes on sharing a local with later entries, as it would in one file.

---@class ms.console.Locals
---@field cells table<string, function> by name, a closure that returns the local, its only upvalue
local Locals = {}
Locals.__index = Locals

---@return ms.console.Locals
function Locals.new()
  return setmetatable({ cells = {} }, Locals)
end

---@param value any
---@return function cell
function Locals.cell(value)
  return function()
    return value
  end
end

---@param name string
---@param cell function
function Locals:keep(name, cell)
  self.cells[name] = cell
  if rawget(debug.getmetatable(cell()) or {}, "__name") == "ms.Trainer" then
    cell().lasting = true
  end
end

---Every word that could be a variable, those in strings and comments too.
---@param block string
---@return string[]
local function words_of(block)
  local words, seen = {}, { _ENV = true }
  for word in block:gmatch "[%a_][%w_]*" do
    words[#words + 1] = not seen[word] and load("local " .. word) and word or nil
    seen[word] = true
  end
  return words
end

---A last statement for the block. It hands over a closure whose upvalues are the words that are locals by then.
---@param block string
---@param words string[]
---@return string
local function epilogue(block, words)
  local parts = { "\n;" }
  for name in block:gmatch "([%a_][%w_]*)%s*<%s*const%s*>" do -- a constant is folded, and never an upvalue
    parts[#parts + 1] = ("local %s = %s "):format(name, name)
  end
  parts[#parts + 1] = "_keep_locals(function() "
  for _, word in ipairs(words) do
    parts[#parts + 1] = ("if %s then end "):format(word)
  end
  return table.concat(parts) .. "end)"
end

---@param f function
---@return table<string, integer> indices by name
local function upvalues_of(f)
  local indices = {}
  for i = 1, debug.getinfo(f, "u").nups do
    indices[debug.getupvalue(f, i)] = i
  end
  indices._ENV = nil
  return indices
end

---@param block string that compiles
---@param chunk_name string
---@param outer table<string, function> cells that the prompt's own hide
---@return function
function Locals:compile(block, chunk_name, outer)
  local words, visible, head = words_of(block), {}, "local _keep_locals"
  for _, word in ipairs(words) do
    visible[word] = self.cells[word] or outer[word]
    head = visible[word] and head .. ", " .. word or head
  end
  local function keep(closure)
    for name, i in pairs(upvalues_of(closure)) do
      if not visible[name] or debug.upvalueid(closure, i) ~= debug.upvalueid(visible[name], 1) then
        local cell = Locals.cell()
        debug.upvaluejoin(cell, 1, closure, i)
        self:keep(name, cell)
      end
    end
  end
  local function wrap(tail)
    return load(head .. " = ...; return function(...) " .. block .. tail .. "\nend", chunk_name, "t")
  end
  local f = (wrap(epilogue(block, words)) or assert(wrap ""))(keep) -- nothing may follow a `return`
  for name, i in pairs(upvalues_of(f)) do
    if visible[name] then
      debug.upvaluejoin(f, i, visible[name], 1)
    end
  end
  return f
end

---Asks the compiler: at the end of the block, does the name mean an outer variable, or one of the block's own?
---@param name string
---@param block string
---@return boolean
local function is_top_level(name, block)
  local assigning = ("%s\n;%s = 0"):format(block, name)
  local is_constant = (select(2, load(assigning)) or ""):find "const variable" ~= nil
  return is_constant or load(("local %s <const> = 0; "):format(name) .. assigning) ~= nil
end

---For a message handler: keeps the values of the top-level locals that the block had made when it failed.
---@param f function from `compile`
---@param block string
function Locals:rescue(f, block)
  local level = 0 -- it is sought from the bottom: a look at a frame costs its level, and the stack may have overflowed
  for bit = 20, 0, -1 do
    level = debug.getinfo(level | 1 << bit, "f") and level | 1 << bit or level
  end
  while level > 0 and debug.getinfo(level, "f").func ~= f do
    level = level - 1
  end
  for i = 1, level > 0 and math.maxinteger or 0 do
    local name, value = debug.getlocal(level, i)
    if not name or name:find "^%(" then -- a loop's state or a temporary, so the top-level ones are over
      return
    elseif is_top_level(name, block) then
      self:keep(name, Locals.cell(value))
    end
  end
end

return Locals
