-- How a case describes its inputs, and their values as arrays and as tensors.
local array = require "tests.ops.array"
local ms = require "moonshard"

local inputs = {}

-- Odd multiples of 1/64 between -2 and 2, which every float dtype holds exactly. They avoid the kinks of relu, floor
-- and the like, and repeat only after 128 elements.
function inputs.grid(position, salt)
  return (2 * ((position * 37 + salt * 53) % 128) - 127) / 64
end

local function described(shape, dtype, element)
  return { shape = shape, dtype = dtype, element = element }
end

-- For float32 they also get low bits, so that arithmetic in a narrower type would show.
local function real(position, salt, dtype)
  return inputs.grid(position, salt) + (dtype == "float32" and (position * 7919 + salt) % 1021 / 2 ^ 20 or 0)
end

-- Floats, in each dtype that the harness tries.
function inputs.x(...)
  return described({ ... }, nil, real)
end

function inputs.positive(...)
  return described({ ... }, nil, function(position, salt, dtype)
    return math.abs(real(position, salt, dtype)) + 0.25
  end)
end

-- Integers from 0 to limit - 1.
function inputs.ids(limit, ...)
  return described({ ... }, "int64", function(position, salt)
    return (position * position * 5 + position * 3 + salt + position // 3) % limit
  end)
end

-- Integers of both signs, never 0.
function inputs.integers(...)
  return described({ ... }, "int64", function(position, salt)
    return ((position * 5 + salt * 3) % 7 + 1) * ((position + salt) % 3 == 0 and -1 or 1)
  end)
end

function inputs.bools(...)
  return described({ ... }, "bool", function(position, salt)
    return (position * position + position // 2 + salt) % 3 % 2
  end)
end

-- These elements, in row-major order.
function inputs.given(shape, elements, dtype)
  return described(shape, dtype, function(position)
    return elements[position]
  end)
end

function inputs.as(dtype, input)
  return described(input.shape, dtype, input.element)
end

function inputs.is_float(dtype)
  return dtype:find("float") ~= nil
end

-- An array with a `dtype`: the input's own, if it has one.
function inputs.draw(input, salt, dtype)
  dtype = input.dtype or dtype
  local out = array.make(input.shape, function(_, position)
    return input.element(position, salt, dtype)
  end)
  out.dtype = dtype
  return out
end

function inputs.to_tensor(x, dtype)
  dtype = dtype or x.dtype
  local bytes, float = {}, inputs.is_float(dtype)
  for i, element in ipairs(x) do
    bytes[i] = string.pack(float and "d" or "i8", element)
  end
  return ms.from_bytes(table.concat(bytes), x.shape, float and "float64" or "int64", dtype)
end

function inputs.from_tensor(tensor)
  local out = { shape = tensor.shape, dtype = tensor.dtype }
  local function flatten(item)
    if type(item) ~= "table" then
      out[#out + 1] = item == true and 1 or item or 0
      return
    end
    for i = 1, #item do
      flatten(item[i])
    end
  end
  flatten(tensor:totable())
  return out
end

return inputs
