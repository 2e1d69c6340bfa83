-- A script's own values in a manifest. What JSON lacks becomes an object with one key, which starts with "$".
local check = require "moonshard.check"
local json = require "moonshard.json"
local sorted = require "moonshard.sorted"

local extra = {}

local MOST_DEPTH = 50
local FLOATS = { inf = math.huge, ["-inf"] = -math.huge, nan = 0 / 0 }

---@param text string
local function is_plain(text)
  return utf8.len(text) ~= nil and not text:find "\0"
end

---@param value table
---@return "list"|"object"|"pairs"
local function form_of(value)
  local count, list, object = 0, true, true
  for key in pairs(value) do
    count = count + 1
    list = list and value[count] ~= nil
    object = object and type(key) == "string" and is_plain(key) and key:sub(1, 1) ~= "$"
  end
  if object then
    return "object"
  end
  return list and "list" or "pairs"
end

---@param value any
---@param add_tensor fun(tensor: ms.Tensor): string gives its key
---@param where string
---@param depth integer
---@return any
local function pack(value, add_tensor, where, depth)
  local kind = type(value)
  if check.is_tensor(value) then
    return { ["$tensor"] = add_tensor(value) }
  elseif kind == "number" and value ~= value then
    return { ["$float"] = "nan" }
  elseif kind == "number" and value - value ~= 0 then
    return { ["$float"] = value > 0 and "inf" or "-inf" }
  elseif kind == "string" and not is_plain(value) then
    return { ["$bytes"] = value:gsub(".", function(byte)
      return ("%02x"):format(byte:byte())
    end) }
  elseif kind == "number" or kind == "string" or kind == "boolean" or value == json.null then
    return value
  elseif kind ~= "table" or (getmetatable(value) or {}).__name then
    local message = "save: %s is %s; extra may hold numbers, strings, booleans, tensors and tables of them"
    check.fail(message, where, check.describe(value))
  elseif depth == MOST_DEPTH then
    check.fail("save: extra is nested more than %d deep, or contains itself", MOST_DEPTH)
  end
  local form, packed = form_of(value), {}
  for key, item in sorted.pairs(value) do
    item = pack(item, add_tensor, ("%s.%s"):format(where, key), depth + 1)
    if form == "pairs" then
      packed[#packed + 1] = { pack(key, add_tensor, where, depth + 1), item }
    else
      packed[key] = item
    end
  end
  return form == "pairs" and { ["$pairs"] = packed } or packed
end

---@param value any
---@param add_tensor fun(tensor: ms.Tensor): string gives its key
---@return any
function extra.pack(value, add_tensor)
  if value ~= nil then
    return pack(value, add_tensor, "extra", 0)
  end
end

---@param packed any
---@param read_tensor fun(key: string): any
---@return any
function extra.unpack(packed, read_tensor)
  if type(packed) ~= "table" then
    return packed
  elseif packed["$tensor"] then
    return read_tensor(packed["$tensor"])
  elseif packed["$float"] then
    return FLOATS[packed["$float"]]
  elseif packed["$bytes"] then
    return (packed["$bytes"]:gsub("..", function(digits)
      return string.char(tonumber(digits, 16))
    end))
  end
  local value = {}
  for key, item in pairs(packed["$pairs"] or packed) do
    if packed["$pairs"] then
      key, item = extra.unpack(item[1], read_tensor), item[2]
    end
    value[key] = extra.unpack(item, read_tensor)
  end
  return value
end

return extra
