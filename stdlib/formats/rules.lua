-- What a setting in another program's file may be. Each takes the value that an absent one has.

---@param kind string
---@param bounds table
---@return fun(default?: number): ms.Rule
local function rule(kind, bounds)
  return function(default)
    return setmetatable({ kind, default }, { __index = bounds })
  end
end

return {
  size = rule("integer", { min = 1, max = 1 << 28 }),
  count = rule("integer", { min = 1, max = 4096 }), -- of layers or heads, which are looped over
  rate = rule("number", { min = 0, below = 1 }),
  amount = rule("number", { min = 0 }),
  positive = rule("number", { above = 0 }),
}
