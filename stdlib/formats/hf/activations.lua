-- The names of ungated activations in transformers.
local check = require "moonshard.check"

local activations = {}

activations.READ = {
  gelu_new = "gelu",
  gelu_fast = "gelu",
  gelu_accurate = "gelu",
  gelu_pytorch_tanh = "gelu",
  gelu_python_tanh = "gelu",
  gelu = "gelu_exact",
  gelu_python = "gelu_exact",
  relu = "relu",
}
activations.WRITTEN = { gelu = "gelu_new", gelu_exact = "gelu", relu = "relu" }

---@param take ms.formats.Take
---@param key string
---@param default string
---@param where string
---@return string ours
function activations.read(take, key, default, where)
  local name = take(key, { "string", default })
  local message = '%s: %s = "%s" is not implemented; only gelu, gelu_new and relu are'
  return activations.READ[name] or check.fail(message, where, key, name)
end

return activations
