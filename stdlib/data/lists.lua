-- Lists of ids and of positions.
local lists = {}

---@param list any[]
---@param ... any[]
---@return any[] list with the items of the others added
function lists.extend(list, ...)
  for _, more in ipairs { ... } do
    table.move(more, 1, #more, #list + 1, list)
  end
  return list
end

---@param ... any[]
---@return any[] joined a new list
function lists.joined(...)
  return lists.extend({}, ...)
end

---@param list integer[] rising
---@param value integer
---@return integer count of the items that are not above the value
function lists.count_up_to(list, value)
  local low, high = 0, #list
  while low < high do
    local middle = (low + high + 1) // 2
    if list[middle] <= value then
      low = middle
    else
      high = middle - 1
    end
  end
  return low
end

return lists
