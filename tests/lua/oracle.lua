-- The inputs that this folder's *_oracle.py scripts give PyTorch, and the comparison with what they got.
local array = require "tests.ops.array"
local inputs = require "tests.ops.inputs"
local t = require "tests.support"

local oracle = {}

function oracle.wave(phase, shape)
  local values = array.make(shape, function(_, position)
    return math.sin((position - 1) ^ 2 * 0.37 + phase)
  end)
  return inputs.to_tensor(values, "float32")
end

-- A function that compares a tensor with expected[name][field], to 1e-5 of the largest value there.
function oracle.checker(expected)
  return function(name, field, value)
    local want, largest = expected[name][field], 0
    for _, number in ipairs(want) do
      largest = math.max(largest, math.abs(number))
    end
    t.close(value:reshape { -1 }, want, { atol = 1e-5 * largest }, name .. ", " .. field)
  end
end

return oracle
