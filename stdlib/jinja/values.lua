-- A template's values, which behave as Python's. Booleans, numbers and plain strings are Lua's. All others are tables
-- made here, with a `kind`; a template's keys index only their `map`, so it cannot reach anything else.
local limits = require "moonshard.jinja.limits"
local text = require "moonshard.jinja.text"

local values = {}

---@class ms.jinja.Dict
---@field kind "dict"|"namespace"
---@field keys any[] in order
---@field map table
---@field label? any where it came from

local NONE, UNDEFINED = { kind = "none" }, { kind = "undefined" }
values.NONE, values.UNDEFINED = NONE, UNDEFINED

---@param value any
---@return string
local function kind_of(value)
  local kind = type(value)
  return kind == "table" and value.kind or kind
end
values.kind = kind_of

---@param value any
---@return string text such as "a list"
function values.describe(value)
  local kind = kind_of(value)
  return kind == "undefined" and "an undefined value" or kind == "none" and kind or "a " .. kind
end

---@param items any[]
---@param form? "tuple"|"generator" a generator is true even when it is empty
---@return table list the same table
function values.list(items, form)
  limits.spend(4 + #items)
  items.kind, items.form = "list", form ---@diagnostic disable-line: inject-field
  return items
end

---@param kind? "namespace"
---@return ms.jinja.Dict
function values.dict(kind)
  limits.spend(8)
  return { kind = kind or "dict", keys = {}, map = {} }
end

---@param call fun(args: any[], named: ms.jinja.Dict?): any
---@return table
function values.callable(call)
  return { kind = "function", call = call }
end

---A value as a key of a dict's map.
---@param value any
---@return any
local function key_of(value)
  if kind_of(value) ~= "string" then
    return value
  end
  local bytes = text.bytes(value)
  limits.scan(#bytes)
  return bytes
end
values.key = key_of

---@param dict ms.jinja.Dict
---@param key any
---@param value any
function values.put(dict, key, value)
  key = key_of(key)
  if type(key) == "table" and key ~= NONE or key ~= key then
    limits.lacks("%s as a key", values.describe(key))
  elseif dict.map[key] == nil then
    dict.keys[#dict.keys + 1] = key
  end
  dict.map[key] = value
end

---@param value any
---@return boolean
function values.truth(value)
  if type(value) ~= "table" then
    return value ~= false and value ~= 0 and value ~= ""
  end
  local kind = value.kind
  if kind == "list" then
    return value[1] ~= nil or value.form == "generator"
  elseif kind == "dict" then
    return value.keys[1] ~= nil
  end
  return value ~= NONE and value ~= UNDEFINED and value.bytes ~= ""
end

---@param value any
---@return number? number which a boolean is too
function values.number(value)
  if type(value) == "boolean" then
    return value and 1 or 0
  end
  return type(value) == "number" and value or nil
end

---@param value any
---@param default? integer for none, and for an argument that is left out
---@return integer
function values.integer(value, default)
  local number = (value == nil or value == NONE) and default or values.number(value)
  if math.type(number) ~= "integer" then
    limits.fail("expected an integer, not %s", math.type(value) and "a float" or values.describe(value or NONE))
  end
  return number --[[@as integer]]
end

---@param value any
---@return string
function values.bytes(value)
  if kind_of(value) ~= "string" then
    limits.fail("expected a string, not %s", values.describe(value == nil and NONE or value))
  end
  return text.bytes(value)
end

---@param a any
---@param b any
---@param depth? integer
---@return boolean
function values.equal(a, b, depth)
  local kind = kind_of(a)
  if kind ~= kind_of(b) then
    return (values.number(a) or a) == (values.number(b) or b)
  elseif kind == "string" then
    a, b = text.bytes(a), text.bytes(b)
    if #a == #b then
      limits.scan(#a)
    end
    return a == b
  elseif kind ~= "list" and kind ~= "dict" then
    return a == b
  elseif #(a.keys or a) ~= #(b.keys or b) or a.form ~= b.form then
    return false
  end
  depth = limits.descend(depth)
  for i, key in ipairs(a.keys or a) do
    limits.spend(2)
    key = a.keys and key_of(key) or i
    if not values.equal((a.map or a)[key], (b.map or b)[key], depth) then
      return false
    end
  end
  return true
end

---@param a any
---@param b any
---@param depth? integer
---@return boolean
function values.less(a, b, depth)
  local kind = kind_of(a) == kind_of(b) and kind_of(a)
  if values.number(a) and values.number(b) then
    return values.number(a) < values.number(b)
  elseif kind == "string" then
    limits.scan(8 * #text.bytes(a))
    return text.bytes(a) < text.bytes(b)
  elseif kind ~= "list" then
    limits.fail("cannot compare %s with %s", values.describe(a), values.describe(b))
  end
  for i = 1, math.min(#a, #b) do
    limits.spend(2)
    if not values.equal(a[i], b[i]) then
      return values.less(a[i], b[i], limits.descend(depth))
    end
  end
  return #a < #b
end

---A merge sort: table.sort is not stable, and raises if the order is not total, as with NaN.
---@param items any[]
---@param less fun(a: any, b: any): boolean
function values.sort(items, less)
  if #items < 2 then
    return
  end
  limits.spend(4 * #items)
  local left, right = table.move(items, 1, #items // 2, 1, {}), table.move(items, #items // 2 + 1, #items, 1, {})
  values.sort(left, less)
  values.sort(right, less)
  local i, j = 1, 1
  for place = 1, #items do
    if i > #left or j <= #right and less(right[j], left[i]) then
      items[place], j = right[j], j + 1
    else
      items[place], i = left[i], i + 1
    end
  end
end

local EMPTY = {}

---What a loop over a value goes through.
---@param value any
---@return any[] items not to be changed
function values.items(value)
  local kind = kind_of(value)
  if kind == "string" then
    return text.characters(value)
  elseif kind ~= "list" and kind ~= "dict" and kind ~= "undefined" then
    limits.fail("%s is not iterable", values.describe(value))
  end
  local items = kind == "list" and value or value.keys or EMPTY
  limits.spend(#items)
  return items
end

---@param value any
---@return any[] items in a new table
function values.copied(value)
  local items = values.items(value)
  return table.move(items, 1, #items, 1, {})
end

---@param dict ms.jinja.Dict
---@param from any another, whose items it gets
function values.update(dict, from)
  if kind_of(from) ~= "dict" then
    limits.fail("expected a dict, not %s", values.describe(from))
  end
  for _, key in ipairs(values.items(from)) do
    values.put(dict, key, from.map[key])
  end
end

---@param dict ms.jinja.Dict
---@return table list of each key with its value
function values.pairs(dict)
  local list = {}
  for i, key in ipairs(dict.keys) do
    list[i] = values.list({ key, dict.map[key_of(key)] }, "tuple")
  end
  return values.list(list)
end

---@param value any
---@return integer
function values.length(value)
  local kind = kind_of(value)
  if kind == "string" then
    return text.length(value)
  elseif kind ~= "list" and kind ~= "dict" and kind ~= "undefined" then
    limits.fail("%s has no length", values.describe(value))
  end
  return #(value.keys or value)
end

---Puts the arguments of a call in the order of the parameters. Those that are left out are nil.
---@param name string
---@param parameters string[]
---@param args any[]
---@param named? ms.jinja.Dict
---@return any[]
function values.bind(name, parameters, args, named)
  if #args > #parameters then
    limits.fail("'%s' takes at most %d arguments here, not %d", name, #parameters, #args)
  end
  if not named then
    return args
  end
  local bound, places = table.move(args, 1, #args, 1, {}), {}
  for i = #args + 1, #parameters do
    places[parameters[i]] = i
  end
  for _, key in ipairs(named.keys) do
    local message = "'%s' got an unexpected or repeated argument '%s'"
    bound[places[key] or limits.fail(message, name, tostring(key))] = named.map[key]
  end
  return bound
end

---@alias ms.jinja.Builtin fun(subject: any, args: any[], named: ms.jinja.Dict?): any

---Gives a function that adds to a table of filters, tests or methods. A signature is the names that one goes by, and
---its parameters after the subject, as in "default d(default_value boolean)".
---@param builtins table<string, ms.jinja.Builtin>
---@return fun(signature: string, body: function)
function values.definer(builtins)
  return function(signature, body)
    local names, listed = signature:match "^(.*)%((.*)%)$"
    local parameters = {}
    for parameter in listed:gmatch "%S+" do
      parameters[#parameters + 1] = parameter
    end
    for name in names:gmatch "%S+" do
      builtins[name] = function(subject, args, named)
        return body(subject, table.unpack(values.bind(name, parameters, args, named), 1, #parameters))
      end
    end
  end
end

return values
