-- Functions that make a value from nothing. Inside a model or a program_guard they append an op, like all others.
local building = require "moonshard.building"
local check = require "moonshard.check"
local ops = require "moonshard.ops"

local creation = {}

local FULL = { dtype = { "dtype", "float32" } }

---@param what string
---@param shape integer[]
---@param value number
---@param given? { dtype: string? }
local function fill(what, shape, value, given)
  return ops.apply_as(what, "fill_constant", nil, {
    shape = check.argument(what, "the shape", shape, "shape"),
    value = value,
    dtype = check.options(what, given, FULL).dtype,
  })
end

---Every element is `value`.
---@param shape integer[]
---@param value number
---@param options? { dtype: string? }
---@return ms.Value
function creation.full(shape, value, options)
  if type(value) ~= "number" then
    check.fail("full: the value must be a number, not %s", check.describe(value))
  end
  local rounds = math.type(value) == "integer" and value + 0.0 ~= value
  if rounds and check.options("full", options, FULL).dtype == "int64" then
    return ops.apply_as("full", "expand", { value }, { shape = shape }) -- fill_constant's value is a double
  end
  return fill("full", shape, value, options)
end

---Every element is 0.
---@param shape integer[]
---@param options? { dtype: string? }
---@return ms.Value
function creation.zeros(shape, options)
  return fill("zeros", shape, 0, options)
end

---Every element is 1.
---@param shape integer[]
---@param options? { dtype: string? }
---@return ms.Value
function creation.ones(shape, options)
  return fill("ones", shape, 1, options)
end

local ARANGE = { start = { "number", 0 }, step = { "number", 1 }, dtype = { "dtype" } }

---`count` numbers from `start`, `step` apart: int64 if both are whole, else float32.
---@param count integer
---@param given? { start: number?, step: number?, dtype: string? }
---@return ms.Value
function creation.arange(count, given)
  local attrs = check.options("arange", given, ARANGE)
  attrs.count = check.argument("arange", "the count", count, { "integer", min = 0 })
  attrs.dtype = attrs.dtype or attrs.start % 1 == 0 and attrs.step % 1 == 0 and "int64" or "float32"
  return ops.apply("arange", nil, attrs)
end

---@class ms.RandomOptions
---@field dtype? string
---@field seed? integer gives the same numbers on every call, whatever ms.init's seed
---@field name? string keys the stream, in place of the op's place in its scope

---@param what string
---@param op_type string
---@param spec table<string, ms.Rule>
---@return fun(shape: integer[], options?: table): ms.Value
local function random(what, op_type, spec)
  spec.dtype, spec.seed, spec.name = { "dtype" }, { "integer" }, { "string" }
  return function(shape, given)
    local attrs = check.options(what, given, spec)
    attrs.shape = check.argument(what, "the shape", shape, "shape")
    attrs.name = attrs.name and building.scoped_name(attrs.name)
    attrs.min, attrs.max, attrs.low, attrs.high = attrs.low, attrs.high, nil, nil
    return ops.apply_as(what, op_type, nil, attrs)
  end
end

---Normal, with the options `mean` and `std` beside those of ms.RandomOptions.
creation.randn = random("randn", "random_normal", { mean = { "number", 0 }, std = { "number", 1, min = 0 } })
---Uniform in [low, high).
creation.rand = random("rand", "random_uniform", { low = { "number", 0 }, high = { "number", 1 } })
---Integers in [low, high).
creation.randint =
  random("randint", "random_integers", { low = { "integer", 0 }, high = { "integer", required = true } })

return creation
