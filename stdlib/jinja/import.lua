-- Copies JSON's values, as ms.json holds them, into a template's.
local check = require "moonshard.check"
local json = require "moonshard.json"
local limits = require "moonshard.jinja.limits"
local text = require "moonshard.jinja.text"
local values = require "moonshard.jinja.values"

---@param value any
---@param label any
---@param relabel? fun(key: string, label: any, depth: integer): any
---@param depth integer
---@return any
local function import(value, label, relabel, depth)
  local kind = type(value)
  if kind == "string" then
    return text.marked(utf8.len(value) and value or check.fail "a string given to the template is not UTF-8", label)
  elseif kind == "number" or kind == "boolean" then
    return value
  elseif value == nil or value == json.null then
    return values.NONE
  elseif kind ~= "table" then
    check.fail("a template cannot take %s", check.describe(value))
  elseif depth > limits.DEPTH then
    check.fail("a value for the template is nested more than %d deep, or contains itself", limits.DEPTH)
  end
  local keys = json.keys(value)
  if not keys then
    local list = { kind = "list", label = label }
    for i, item in ipairs(value) do
      list[i] = import(item, label, relabel, depth + 1)
    end
    return list
  end
  local map = {}
  for _, key in ipairs(keys) do
    local own = label
    if relabel then
      own = relabel(key, label, depth)
    end
    map[import(key, nil, nil, depth)] = import(value[key], own, relabel, depth + 1)
  end
  return { kind = "dict", keys = keys, map = map, label = label }
end

---@param value any
---@param label? any marks what the template writes of it
---@param relabel? fun(key: string, label: any, depth: integer): any the label for the value of an object's key
---@return any
return function(value, label, relabel)
  return import(value, label, relabel, 1)
end
