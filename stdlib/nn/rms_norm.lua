local ms = require "moonshard.base"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"

local OPTIONS = { epsilon = common.EPSILON, weight = { "value" }, dtype = { "dtype" } }

---Divides the last axis by its root mean square, then applies a weight that starts at 1.
---@param name string
---@param x ms.Value [..., width]
---@param given? { epsilon?: number, weight?: ms.Value, dtype?: string }
---@return ms.Value y [..., width]
return function(name, x, given)
  local title = common.title("rms_norm", name)
  local options = check.options(title, given, OPTIONS)

  local _ <close> = ms.name_scope(name)
  local input, weight = common.norm_operands(title, x, options)
  return ms.rms_norm(input, weight, { epsilon = options.epsilon })
end
