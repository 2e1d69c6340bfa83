-- Arithmetic, comparisons, indexes and slices.
local limits = require "moonshard.jinja.limits"
local methods = require "moonshard.jinja.methods"
local printing = require "moonshard.jinja.printing"
local text = require "moonshard.jinja.text"
local values = require "moonshard.jinja.values"

local NONE, UNDEFINED, kind_of = values.NONE, values.UNDEFINED, values.kind

local operators = {}

---@type table<string, fun(a: any, b: any): any>
local binary = { ["=="] = values.equal, ["<"] = values.less }
operators.binary = binary

---@param symbol string
---@param compute fun(a: number, b: number): number
---@return fun(a: any, b: any): number
local function arithmetic(symbol, compute)
  local divides = symbol == "/" or symbol == "//" or symbol == "%"
  return function(a, b)
    local x, y = values.number(a), values.number(b)
    if symbol == "%" and kind_of(a) == "string" then
      limits.lacks "formatting with %%"
    elseif not (x and y) then
      limits.fail("cannot apply '%s' to %s and %s", symbol, values.describe(a), values.describe(b))
    elseif divides and y == 0 then
      limits.fail "division by zero"
    end
    local result = compute(x, y)
    if math.type(result) == "integer" and math.abs(compute(x + 0.0, y)) >= 2 ^ 63 then
      limits.lacks "an integer beyond 64 bits"
    end
    return result
  end
end

for symbol, compute in pairs {
  ["+"] = function(a, b)
    return a + b
  end,
  ["-"] = function(a, b)
    return a - b
  end,
  ["*"] = function(a, b)
    return a * b
  end,
  ["/"] = function(a, b)
    return a / b
  end,
  ["//"] = function(a, b)
    return a // b
  end,
  ["%"] = function(a, b)
    return a % b
  end,
  ["**"] = function(a, b)
    if math.type(a) == "float" or math.type(b) == "float" or b < 0 then
      return a ^ b
    end
    return math.abs(a ^ b) <= 2 ^ 53 and math.tointeger(a ^ b) or limits.lacks "a power beyond 53 bits"
  end,
} do
  binary[symbol] = arithmetic(symbol, compute)
end

local add, multiply = binary["+"], binary["*"]
operators.multiply = multiply

binary["+"] = function(a, b)
  local kind = kind_of(a) == kind_of(b) and kind_of(a)
  if kind == "string" then
    return text.add(a, b)
  elseif kind == "list" then
    return values.list(table.move(values.items(b), 1, #b, #a + 1, values.copied(a)), a.form)
  end
  return add(a, b)
end

binary["*"] = function(a, b)
  if values.number(a) then
    a, b = b, a
  end
  local kind = kind_of(a)
  if kind ~= "string" and kind ~= "list" then
    return multiply(a, b)
  end
  local size = kind == "list" and #a or #text.bytes(a)
  local count = size > 0 and math.max(0, values.integer(b)) or 0
  if kind == "string" then
    limits.fit(size * 1.0 * count)
    limits.scan((size + 8) * count)
    return text.like(a, text.bytes(a):rep(count))
  elseif size * 1.0 * count > limits.ITEMS then
    limits.fail("a repeated list has more than %d items", limits.ITEMS)
  end
  local list = {}
  for i = 1, size * count do
    list[i] = a[(i - 1) % size + 1]
  end
  return values.list(list, a.form)
end

binary["~"] = function(a, b)
  return text.add(printing.str(a), printing.str(b))
end

binary["!="] = function(a, b)
  return not values.equal(a, b)
end

binary[">"] = function(a, b)
  return values.less(b, a)
end

binary["<="] = function(a, b)
  return values.less(a, b) or values.equal(a, b)
end

binary[">="] = function(a, b)
  return values.less(b, a) or values.equal(a, b)
end

binary["in"] = function(part, whole)
  local kind = kind_of(whole)
  if kind == "string" then
    text.pay_for_search(text.bytes(whole), values.bytes(part))
    return text.bytes(whole):find(text.bytes(part), 1, true) ~= nil
  elseif kind == "dict" then
    return whole.map[values.key(part)] ~= nil
  end
  for _, item in ipairs(values.items(whole)) do
    if values.equal(part, item) then
      return true
    end
  end
  return false
end

binary["not in"] = function(part, whole)
  return not binary["in"](part, whole)
end

---@type table<string, fun(items: any[], index: integer): any>
local LOOP = {
  index = function(_, index)
    return index
  end,
  index0 = function(_, index)
    return index - 1
  end,
  revindex = function(items, index)
    return #items - index + 1
  end,
  revindex0 = function(items, index)
    return #items - index
  end,
  first = function(_, index)
    return index == 1
  end,
  last = function(items, index)
    return index == #items
  end,
  length = function(items)
    return #items
  end,
  previtem = function(items, index)
    return items[index - 1]
  end,
  nextitem = function(items, index)
    return items[index + 1]
  end,
}

---@param value any
---@param name any
---@return table? function
local function bound_method(value, name)
  local of_kind = methods[kind_of(value)]
  local method = of_kind and of_kind[name]
  return method and values.callable(function(args, named)
    return method(value, args, named)
  end)
end

---value[key]. What is not there is undefined.
---@param value any
---@param key any
---@return any
function operators.item(value, key)
  local kind, found = kind_of(value), nil
  if type(key) ~= "string" or #key > 40 then -- Lua compares longer strings byte by byte
    key = values.key(key)
  end
  if type(key) == "boolean" and kind ~= "dict" then
    key = values.number(key)
  end
  if kind == "dict" or kind == "namespace" then
    found = value.map[key]
  elseif kind == "loop" then
    found = (LOOP[key] or limits.lacks("loop.%s", text.bytes(printing.str(key))))(value.items, value.index)
  elseif math.type(key) == "integer" and kind == "list" then
    found = value[key < 0 and #value + key + 1 or key + 1]
  elseif math.type(key) == "integer" and kind == "string" then
    found = operators.slice(value, key, key == -1 and NONE or key + 1, NONE)
    found = text.bytes(found) ~= "" and found or nil
  elseif kind == "undefined" then
    limits.fail "an undefined value has no items"
  end
  if found == nil then
    return bound_method(value, key) or UNDEFINED
  end
  return found
end

---value.name, where a method comes before a key.
---@param value any
---@param name string
---@return any
function operators.attribute(value, name)
  return bound_method(value, name) or operators.item(value, name)
end

---value[start:stop:step]
---@param value any
---@param start any
---@param stop any
---@param step any
---@return any
function operators.slice(value, start, stop, step)
  local kind = kind_of(value)
  if kind ~= "list" and kind ~= "string" then
    limits.fail("%s cannot be sliced", values.describe(value))
  end
  step = values.integer(step, 1)
  if step == 0 then
    limits.fail "the step of a slice is 0"
  end
  local length = values.length(value)
  local low, high = step > 0 and 0 or -1, step > 0 and length or length - 1
  local function place(bound, default)
    if bound == NONE then
      return default
    end
    bound = values.integer(bound)
    return math.max(low, math.min(high, bound < 0 and bound + length or bound))
  end
  start, stop = place(start, step > 0 and low or high), place(stop, step > 0 and high or low)
  if kind == "string" and step == 1 then
    local bytes = text.bytes(value)
    return text.sub(value, utf8.offset(bytes, start + 1), utf8.offset(bytes, math.max(start, stop) + 1) - 1)
  end
  local items, list = kind == "list" and value or text.characters(value), {}
  for i = start, stop + (step > 0 and -1 or 1), step do
    list[#list + 1] = items[i + 1]
  end
  return kind == "list" and values.list(list, value.form) or text.join(list)
end

return operators
