-- Numbers, tensors and variables as text.
local check = require "moonshard.check"

local display = {}

---@param n number
---@return string text such as "1,234,567"
function display.grouped(n)
  return (("%.0f"):format(n):reverse():gsub("%d%d%d", "%0,"):reverse():gsub("^,", ""))
end

local MOST_SHOWN, EDGE = 256, 3 -- a larger tensor shows this many rows at each end of each axis
local DIGITS = { float32 = "%.6g", bfloat16 = "%.3g", float16 = "%.4g" }

---@param tensor ms.Tensor
---@param edge integer|false
---@param indent string
---@return string
local function elements(tensor, edge, indent)
  if tensor.ndim == 0 then
    local value = tensor:item()
    return value ~= value and "nan" or (DIGITS[tensor.dtype] or "%s"):format(value)
  end
  local parts, rows, row = {}, tensor.shape[1], 1
  while row <= rows do
    if edge and row == edge + 1 and rows > 2 * edge then
      parts[#parts + 1], row = "...", rows - edge + 1
    end
    parts[#parts + 1], row = elements(tensor[row], edge, indent .. " "), row + 1
  end
  return "{" .. table.concat(parts, tensor.ndim == 1 and ", " or ",\n" .. indent) .. "}"
end

---@param tensor ms.Tensor
---@param note? string goes after the shape
---@return string
function display.tensor(tensor, note)
  local title, count = tensor.dtype .. check.shape_text(tensor.shape) .. (note or ""), tensor:numel()
  if count == 0 then
    return title .. " {}"
  end
  local edge = count > MOST_SHOWN and (tensor.ndim <= 3 and EDGE or 1)
  return title .. (tensor.ndim > 1 and "\n" or " ") .. elements(tensor, edge, " ")
end

---@param variable ms.Variable
---@return string
function display.variable(variable)
  return ("%s '%s': %s%s"):format(
    variable.is_parameter and "parameter" or "variable",
    variable.name,
    variable.dtype or "",
    variable.shape and check.shape_text(variable.shape) or "[?]"
  )
end

---Like `tostring`, but a plain list of numbers, or of such lists, shows its elements, and so does a record
---of plain values, such as a step's result.
---@param value any
---@param depth? integer
---@return string
function display.value(value, depth)
  depth = depth or 0
  if type(value) ~= "table" or getmetatable(value) or depth == 8 then
    return tostring(value)
  end
  local parts = {}
  for key, element in pairs(value) do
    local kind = type(element)
    if #value == 0 and type(key) == "string" and kind ~= "table" and kind ~= "function" then
      parts[#parts + 1] = ("%s = %s"):format(key, element)
    elseif key == #parts + 1 and (kind == "number" or kind == "table" and element ~= value) then
      parts[key] = display.value(element, depth + 1)
    else
      return tostring(value)
    end
  end
  if #value == 0 then
    table.sort(parts)
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

return display
