-- ms.optim: descriptions of optimizers. One holds no state, so several Trainers may be given the same one.
local check = require "moonshard.check"
local ms = require "moonshard"
local options = require "moonshard.optim.options"

local optim = {
  DistributedFusedLamb = require "moonshard.optim.distributed_fused_lamb",
  muon = require "moonshard.optim.muon",
}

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
    local message = "%s: its rule takes whole tensors, so its state cannot be sharded apart from its parameters; in "
      .. "place of shard_optimizer (--use-distributed-optimizer), give shard_parameters (--fsdp)"
    check.fail(message, self.method)
  end
  return setmetatable({
    what = self.method,
    method = self.options.update and "custom" or self.method,
    beta1 = self.options.momentum,
    shard_ring = binding.shard and ms.mesh().dp.ring_id or nil,
    shards = binding.shard and ms.mesh().dp.size or 1,
    rings = {},
  }, { __index = self.options })
end

---@class ms.OptimizerOptions
---@field lr? ms.Rate
---@field weight_decay? ms.Rate
---@field clip? number the largest global gradient norm; 0 is off
---@field no_wd_decay_cond? fun(name: string, param: ms.ParamInfo): boolean by default, biases and vectors
---@field scale_lr_cond? fun(name: string, param: ms.ParamInfo): boolean whose rate is multiplied by lr_mult
---@field lr_mult? number
---@field reduce_dtype? "float32"|"bfloat16"|"float16"
---@field bucket_size? integer elements that are reduced together
---@field max_skips? integer

---@class ms.AdamOptions: ms.OptimizerOptions
---@field beta1? number
---@field beta2? number
---@field epsilon? number

---@class ms.LambOptions: ms.AdamOptions
---@field always_adapt? boolean give undecayed tensors a trust ratio too

---@class ms.SgdOptions: ms.OptimizerOptions
---@field momentum? number
---@field nesterov? boolean

---@return ms.Optimizer
local function describe(method, given, rules)
  rules.lr = options.rate(1e-3)
  rules.clip = { "number", 0, min = 0 }
  return setmetatable({ method = method, options = options.check(method, given, rules) }, Optimizer)
end

---LAMB: Adam's update, scaled for each tensor by a trust ratio.
---@param given? ms.LambOptions
---@return ms.Optimizer
function optim.lamb(given)
  return describe("lamb", given, {
    weight_decay = options.rate(0.01),
    beta1 = options.beta(0.9),
    beta2 = options.beta(0.999),
    epsilon = options.epsilon(1e-6),
    always_adapt = { "boolean", false },
  })
end

---Adam with decoupled weight decay.
---@param given? ms.AdamOptions
---@return ms.Optimizer
function optim.adamw(given)
  return describe("adamw", given, {
    weight_decay = options.rate(0.01),
    beta1 = options.beta(0.9),
    beta2 = options.beta(0.999),
    epsilon = options.epsilon(1e-8),
  })
end

---Gradient descent, optionally with momentum.
---@param given? ms.SgdOptions
---@return ms.Optimizer
function optim.sgd(given)
  return describe("sgd", given, {
    weight_decay = options.rate(0),
    momentum = options.beta(0),
    nesterov = { "boolean", false },
  })
end

---@class ms.CustomOptions: ms.OptimizerOptions
---@field update ms.UpdateRule called once for each parameter, to build the update from ops
---@field moments? 0|1|2 how many tensors of its shape it keeps for each

---An optimizer with your own rule. Summing, clipping, loss scales, master weights and saving are done for it.
---@param name string which saves record
---@param given ms.CustomOptions
---@return ms.Optimizer
function optim.custom(name, given)
  return describe(check.argument("optim.custom", "the name", name, "string"), given, {
    update = { "function", required = true },
    moments = { "integer", 0, min = 0, max = 2 },
    weight_decay = options.rate(0),
  })
end

return check.entries(optim)
