-- Copies and unions of plain tables.
local tables = {}

---A new table with the fields of all. Of a key that several have, the last value holds.
---@param ... table
---@return table
function tables.merged(...)
  local union = {}
  for i = 1, select("#", ...) do
    for key, value in pairs((select(i, ...))) do
      union[key] = value
    end
  end
  return union
end

---A new list with the items of each in turn.
---@param ... any[]
---@return any[]
function tables.joined(...)
  local all = {}
  for _, list in ipairs { ... } do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

---A copy that shares no table with it, apart from metatables.
---@generic T
---@param value T
---@return T
function tables.deep_copy(value)
  if type(value) ~= "table" then
    return value
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = tables.deep_copy(item)
  end
  return setmetatable(copy, getmetatable(value))
end

return tables
