local ms = require "moonshard"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"

local OPTIONS = {
  epsilon = { "number", 1e-5, above = 0 },
  weight = { "value" },
  bias = { "boolean|value", true },
  dtype = { "dtype" },
}

---Normalises the last axis, then applies a weight that starts at 1 and a bias that starts at 0.
---@param name string
---@param x ms.Value [..., width]
---@param given? { epsilon?: number, weight?: ms.Value, bias?: boolean|ms.Value, dtype?: string }
---@return ms.Value y [..., width]
return function(name, x, given)
  local title = common.title("layer_norm", name)
  local options = check.options(title, given, OPTIONS)
  local shape = { common.width(title, x) }

  local _ <close> = ms.name_scope(name)
  local weight = common.parameter(title, "weight", options.weight, shape, { init = 1, dtype = options.dtype })
  local bias = options.bias and common.parameter(title, "bias", options.bias, shape, { init = 0, dtype = weight.dtype })
  if weight.dtype ~= "float32" then -- float32 parameters serve an input of any type
    x = ms.cast(x, weight.dtype)
  end
  return ms.layer_norm(x, weight, bias or nil, { epsilon = options.epsilon })
end
