-- ms.json: objects are tables with strings as keys, arrays are lists, and null is `json.null`.
local check = require "moonshard.check"
local core = require "moonshard.core"

local json = {}

---JSON's null. Like every value but nil and false, it counts as true.
---@type lightuserdata
json.null = core.json_null

---Marks a list, so that it is written as an array even when it is empty.
---@param list? table
---@return table list
function json.array(list)
  return setmetatable(check.argument("json.array", "the list", list or {}, "table"), core.JsonArray)
end

---The value that JSON text stands for.
---@param text string
---@param name? string the file that it came from, for errors
---@return any
function json.decode(text, name)
  check.argument("json.decode", "the text", text, "string")
  return core.json_decode(text, name and ("'%s'"):format(name) or "the text")
end

---Keys are sorted, and floats read back exactly. An empty table is an object, unless `json.array` marked it.
---@param value any
---@param options? { indent: integer? } spaces for each level; without it, the text is one line
---@return string
function json.encode(value, options)
  local indent = check.options("json.encode", options, { indent = { "integer", 0, min = 0, max = 31 } }).indent
  return core.json_encode(value, indent)
end

---Decodes a file of at most 256 MiB.
---@param path string
---@return any
function json.read(path)
  return json.decode(core.read_file(check.argument("json.read", "the path", path, "string")), path)
end

return check.entries(json)
