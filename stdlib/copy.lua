---A shallow copy.
---@generic T: table
---@param original T
---@return T
return function(original)
  local same = {}
  for key, value in pairs(original) do
    same[key] = value
  end
  return same
end
