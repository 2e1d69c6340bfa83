-- The description of an optimizer: its method and its options.
local check = require "moonshard.check"
local mesh = require "moonshard.mesh"
local options = require "moonshard.optim.options"

---@class ms.Optimizer
---@field method string "lamb", "adamw", "sgd", or a custom one's name
---@field options table checked, with defaults
---@field schedule? table the settings behind its rates, which saves record
local Optimizer = {}
Optimizer.__index = Optimizer

---What the Trainer makes its state from.
---@param binding ms.Binding
---@return ms.OptimizerSettings
function Optimizer:settings(binding)
  if self.options.update and binding.shard and not binding.sharding then
    local message = "%s: its update needs whole tensors, so its state can only be sharded with the parameters; in "
      .. "place of shard_optimizer (--use-distributed-optimizer), give shard_parameters (--fsdp)"
    check.fail(message, self.method)
  end
  return setmetatable({
    what = self.method,
    method = self.options.update and "custom" or self.method,
    beta1 = self.options.momentum,
    shards = binding.shard and mesh.current().dp_cp.size or 1,
    rings = {},
  }, { __index = self.options })
end

---@param method string
---@param given? table
---@param rules table<string, ms.Rule> of its own options
---@return ms.Optimizer
function Optimizer.new(method, given, rules)
  rules.lr = options.rate(1e-3)
  rules.clip = { "number", 0, min = 0 }
  return setmetatable({ method = method, options = options.check(method, given, rules) }, Optimizer)
end

---@class ms.CustomOptions: ms.OptimizerOptions
---@field update ms.UpdateRule called once for each parameter, to build the update from ops
---@field moments? 0|1|2 how many tensors of its shape it keeps for each

---An optimizer with your own rule. Summing, clipping, loss scales, master weights and saving are done for it.
---@param name string which saves record
---@param given ms.CustomOptions
---@return ms.Optimizer
function Optimizer.custom(name, given)
  return Optimizer.new(check.argument("optim.custom", "the name", name, "string"), given, {
    update = { "function", required = true },
    moments = { "integer", 0, min = 0, max = 2 },
    weight_decay = options.rate(0),
  })
end

return Optimizer
