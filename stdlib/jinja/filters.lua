-- What may follow `|`.
local limits = require "moonshard.jinja.limits"
local methods = require "moonshard.jinja.methods"
local operators = require "moonshard.jinja.operators"
local printing = require "moonshard.jinja.printing"
local tests = require "moonshard.jinja.tests"
local text = require "moonshard.jinja.text"
local values = require "moonshard.jinja.values"

local NONE, UNDEFINED, str = values.NONE, values.UNDEFINED, printing.str

---@type table<string, ms.jinja.Builtin>
local filters = {}
local define = values.definer(filters)

---@param argument any
---@return boolean
local function is_set(argument)
  return argument ~= nil and values.truth(argument)
end

---@param argument any
---@param default any for one that is left out
---@return any
local function given(argument, default)
  if argument == nil then
    return default
  end
  return argument
end

define("string safe()", str)
define("length count()", values.length)

for name, method in pairs { trim = "strip", upper = "upper", lower = "lower", capitalize = "capitalize" } do
  filters[name] = function(value, args, named)
    return methods.string[method](str(value), args, named)
  end
end

define("replace(old new count)", function(value, old, new, count)
  return methods.string.replace(str(value), { str(given(old, "")), str(given(new, "")), count })
end)

define("default d(default_value boolean)", function(value, default, if_false)
  if value == UNDEFINED or is_set(if_false) and not values.truth(value) then
    return given(default, "")
  end
  return value
end)

define("tojson(ensure_ascii indent separators sort_keys)", function(value, ensure_ascii, indent, separators, sort_keys)
  local options = { ensure_ascii = is_set(ensure_ascii), sort_keys = is_set(sort_keys), comma = ", ", colon = ": " }
  if given(indent, NONE) ~= NONE then
    indent = values.number(indent) and operators.binary["*"](" ", indent) or indent
    options.comma, options.indent = ",", values.bytes(indent)
  end
  if given(separators, NONE) ~= NONE then
    local pair = values.items(separators)
    options.comma, options.colon = values.bytes(pair[1]), values.bytes(pair[2])
  end
  return printing.json(value, options)
end)

---@param value any
---@return number?
local function to_number(value)
  if values.kind(value) ~= "string" then
    return value == UNDEFINED and limits.fail "an undefined value is not a number" or values.number(value)
  end
  local bytes = text.bytes(value)
  limits.scan(16 * #bytes)
  return not bytes:find "[xX]" and tonumber(bytes) or nil
end

define("int(default)", function(value, default)
  local number = to_number(value)
  if not number then
    return given(default, 0)
  end
  return math.tointeger(number < 0 and math.ceil(number) or math.floor(number))
    or limits.lacks "an integer beyond 64 bits"
end)

define("float(default)", function(value, default)
  local number = to_number(value)
  return number and number + 0.0 or given(default, 0.0)
end)

define("abs()", function(value)
  return operators.multiply(value, values.less(value, 0) and -1 or 1)
end)

define("list()", function(value)
  return values.list(values.copied(value))
end)

define("first()", function(value)
  return given(values.items(value)[1], UNDEFINED)
end)

define("last()", function(value)
  local items = values.items(value)
  return given(items[#items], UNDEFINED)
end)

define("reverse()", function(value)
  if values.kind(value) ~= "string" then
    value = values.list(values.copied(value), "generator")
  end
  return operators.slice(value, NONE, NONE, -1)
end)

---@param value any
---@return table list
local function pairs_of(value)
  if values.kind(value) ~= "dict" then
    limits.fail("expected a dict, not %s", values.describe(value))
  end
  return values.pairs(value)
end

define("items()", function(value)
  return values.list(value == UNDEFINED and {} or pairs_of(value), "generator")
end)

---@param item any
---@param path any such as "function.name"; nil or none for the item itself
---@return any
local function follow(item, path)
  if path == nil or path == NONE then
    return item
  elseif values.kind(path) ~= "string" then
    return operators.item(item, path)
  end
  limits.spend(#text.bytes(path))
  for key in (text.bytes(path) .. "."):gmatch "([^.]*)%." do
    item = operators.item(item, not key:find "%D" and tonumber(key) or key)
  end
  return item
end

define("join(d attribute)", function(value, separator, attribute)
  local parts = {}
  for i, item in ipairs(values.items(value)) do
    parts[i] = str(follow(item, attribute))
  end
  return text.join(parts, str(given(separator, "")))
end)

---What an item is sorted by.
---@param item any
---@param case_sensitive any
---@param attribute any
---@return any
local function key_of(item, case_sensitive, attribute)
  local key = values.key(follow(item, attribute))
  if type(key) == "string" and not is_set(case_sensitive) then
    limits.scan(8 * #key)
    return key:lower()
  end
  return values.number(key) or key
end

---@param value any
---@param reverse any
---@param case_sensitive any
---@param attribute any
---@return table list in which equal items keep their order
local function sorted(value, reverse, case_sensitive, attribute)
  local items, order, keys = values.items(value), {}, {}
  for i, item in ipairs(items) do
    order[i], keys[i] = i, key_of(item, case_sensitive, attribute)
  end
  local before = operators.binary[is_set(reverse) and ">" or "<"]
  values.sort(order, function(i, j)
    return before(keys[i], keys[j])
  end)
  for place, i in ipairs(order) do
    order[place] = items[i]
  end
  return values.list(order)
end

define("sort(reverse case_sensitive attribute)", sorted)

define("dictsort(case_sensitive by reverse)", function(value, case_sensitive, by, reverse)
  return sorted(pairs_of(value), reverse, case_sensitive, values.equal(by, "value") and 1 or 0)
end)

for name, reverse in pairs { min = false, max = true } do
  define(name .. "(case_sensitive attribute)", function(value, case_sensitive, attribute)
    return given(sorted(value, reverse, case_sensitive, attribute)[1], UNDEFINED)
  end)
end

define("unique(case_sensitive attribute)", function(value, case_sensitive, attribute)
  local list, seen = {}, values.dict()
  for _, item in ipairs(values.items(value)) do
    values.put(seen, key_of(item, case_sensitive, attribute), true)
    if #seen.keys > #list then
      list[#list + 1] = item
    end
  end
  return values.list(list, "generator")
end)

---The filter or test that an argument names, given the arguments after that one.
---@param builtins table<string, ms.jinja.Builtin>
---@param what string
---@param args any[]
---@param at integer
---@param named? ms.jinja.Dict
---@return fun(item: any): any
local function chosen(builtins, what, args, at, named)
  local name, rest = values.bytes(args[at]), table.move(args, at + 1, #args, 1, {})
  local builtin = name ~= "map" and builtins[name] or limits.lacks("the %s '%s'", what, name)
  return function(item)
    limits.spend(4 + #args)
    return builtin(item, rest, named)
  end
end

function filters.map(value, args, named)
  local list, change = {}, nil
  if args[1] == nil and named then
    local path, default = table.unpack(values.bind("map", { "attribute", "default" }, args, named), 1, 2)
    function change(item)
      item = follow(item, path)
      if item == UNDEFINED then
        return given(default, item)
      end
      return item
    end
  end
  change = change or chosen(filters, "filter", args, 1, named)
  for i, item in ipairs(values.truth(value) and values.items(value) or {}) do
    list[i] = change(item)
  end
  return values.list(list, "generator")
end

for name, keeps in pairs { select = true, reject = false, selectattr = true, rejectattr = false } do
  local at = name:find "attr" and 2 or 1
  filters[name] = function(value, args, named)
    local list, test = {}, args[at] == nil and values.truth or chosen(tests, "test", args, at, named)
    for _, item in ipairs(values.truth(value) and values.items(value) or {}) do
      if test(follow(item, args[at - 1])) == keeps then
        list[#list + 1] = item
      end
    end
    return values.list(list, "generator")
  end
end

return filters
