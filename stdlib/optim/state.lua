-- An optimizer bound to a Trainer's parameters: the native buffers, and the clocks that schedules read.
local Buffers = require "moonshard.optim.buffers"
local boundary = require "moonshard.engine.boundary"
local Rule = require "moonshard.optim.rule"
local check = require "moonshard.check"
local core = require "moonshard.core"
local finite = require "moonshard.engine.finite"
local ms = require "moonshard.base"
local options = require "moonshard.optim.options"
local teams = require "moonshard.optim.teams"

-- 32 MiB of gradients: enough for a collective to reach its bandwidth, and several to a large model's backward.
local BUCKET_SIZE = 1 << 23

---@class ms.Binding what a Trainer tells its optimizer
---@field scope any
---@field params ms.ParamSpec[]
---@field dtype? string
---@field shard? boolean
---@field reproducible? boolean
---@field sharding? ms.Sharding of the parameters, whose state is then sharded with them
---@field loss_scale? false|number|"dynamic"|ms.LossScale

---An optimizer's checked options, and `method` and `teams` as the native one names them.
---@class ms.OptimizerSettings
---@field what string its name
---@field rings { ring_id: integer, size: integer, ranks: integer[] }[] to make: a block of dp_cp, then any across those
---@field teams ms.Team[]
---@field sharding? ms.Sharding
---@field shards integer ranks of dp_cp that share one copy of the state
---@field [string] any

---@class ms.TrainedParam
---@field name string
---@field spec ms.ParamSpec
---@field scaled boolean whether scale_lr_cond chose it
---@field lr_mult number
---@field decay_mult number
---@field team integer its place in the settings' teams
---@field experts? integer how many the fused kernels take norms of

---@class ms.OptimizerState: ms.OptimizerBuffers
---@field settings ms.OptimizerSettings
---@field parameters ms.TrainedParam[]
---@field scales_loss boolean
---@field rule? ms.CompiledRule a user's
---@field private what string
---@field private method string
---@field private lowest_scale? number of a dynamic one
---@field private exhausted? boolean whether the latest step overflowed at every scale
---@field private stalled? integer|false the prompt's entry in which a step has said that the rate is 0
---@field private rates table<string, ms.Rate>
---@field private names table<string, boolean>
---@field private max_skips integer
---@field private updates integer
---@field private samples integer of the applied updates
local State = setmetatable({}, Buffers)
State.__index = State

---@param name string
---@param param ms.ParamInfo
local function is_bias_or_norm(name, param)
  return #param.shape <= (param.experts and 2 or 1) or name == "bias" or name:sub(-5) == ".bias"
end

---@param binding ms.Binding
local function has_float16(binding)
  for _, param in ipairs(binding.params) do
    if param.dtype == "float16" then
      return true
    end
  end
  return binding.dtype == "float16"
end

local ALIGNMENT = 256 -- bytes, of any tensor by itself. A GPU's kernels choose their order of summing by it

---@param settings ms.OptimizerSettings
local function make_reproducible(settings)
  if settings.reduce_dtype ~= "float32" then
    local message = "%s: a reproducible run cannot sum gradients in %s, which rounds each rank's share; leave out "
      .. "reduce_dtype (--grad-reduce-in-bf16)"
    check.fail(message, settings.what, settings.reduce_dtype)
  elseif settings.clip_each_rank and (settings.clip or 0) > 0 then
    local message = "%s: a reproducible run cannot clip each rank's own gradient; set clip_after_allreduce = true"
    check.fail(message, settings.what)
  end
  settings.reproducible, settings.alignment = true, math.max(settings.alignment or 0, ALIGNMENT)
end

---What follows from an optimizer and its parameters, before anything is made.
---@param optimizer ms.Optimizer
---@param binding ms.Binding
---@return ms.OptimizerSettings settings
---@return ms.TrainedParam[] parameters
---@return ms.LossScale? scaler
function State.describe(optimizer, binding)
  local settings, parameters = optimizer:settings(binding), {}
  local undecayed, scaled = settings.no_wd_decay_cond or is_bias_or_norm, settings.scale_lr_cond
  for i, spec in ipairs(binding.params) do
    local info = { name = spec.name, shape = { table.unpack(spec.shape) }, experts = spec.experts }
    local is_scaled = scaled and scaled(spec.name, info) and true or false
    parameters[i] = {
      name = spec.name,
      spec = spec,
      experts = settings.method == "lamb" and spec.experts or nil,
      decay_mult = undecayed(spec.name, info) and 0 or 1,
      scaled = is_scaled,
      lr_mult = is_scaled and settings.lr_mult or 1,
    }
  end
  local loss_scale = binding.loss_scale
  if loss_scale == nil and has_float16(binding) then
    loss_scale = "dynamic"
  end
  if binding.sharding then
    settings.sharding, settings.shards, settings.rings = binding.sharding, 1, {}
  end
  if binding.reproducible then
    make_reproducible(settings)
  end
  settings.teams = teams(settings, parameters)
  settings.bucket_size = settings.bucket_size or BUCKET_SIZE
  return settings, parameters, options.scaler("Trainer", loss_scale)
end

---Every rank calls it.
---@param optimizer ms.Optimizer
---@param binding ms.Binding
---@return ms.OptimizerState
function State.new(optimizer, binding)
  local settings, parameters, scaler = State.describe(optimizer, binding)
  local what, names = settings.what, {}
  for _, parameter in ipairs(parameters) do
    names[parameter.name] = true
  end
  for _, ring in ipairs(settings.rings) do
    ms.new_group(ring.ring_id, ring.ranks)
  end
  local handle = core.new_optimizer(binding.scope, parameters, settings, scaler or {})
  return setmetatable({
    handle = handle,
    settings = settings,
    parameters = parameters,
    rule = settings.update and Rule.new(settings, parameters, binding.scope, handle),
    scales_loss = scaler ~= nil,
    what = what,
    method = settings.update and what or settings.method,
    lowest_scale = scaler and scaler.minimum,
    rates = { lr = settings.lr, weight_decay = settings.weight_decay },
    names = names,
    max_skips = settings.max_skips,
    updates = 0,
    samples = 0,
  }, State)
end

---@private
---@param name "lr"|"scaled_lr"|"weight_decay"
---@param rate? number|function instead of the present one
---@return number
function State:rate(name, rate)
  rate = rate or self.rates[name]
  if type(rate) == "number" then
    return rate
  end
  local value = rate(self.updates + 1, self.samples)
  if type(value) ~= "number" or not (value >= 0 and value < math.huge) then
    local message = "%s: the %s schedule gave %s for step %d; it must give a finite number, 0 or more"
    check.fail(message, self.what, name, check.describe(value), self.updates + 1)
  end
  return value
end

---The settings of one step.
---@param step { step: integer, batch_size: integer?, update: boolean? }
---@return table hyper for the native step, and then for `after`
function State:hyper(step)
  local hyper = {
    lr = self:rate "lr",
    weight_decay = self:rate "weight_decay",
    update = step.update ~= false,
    step = step.step,
    batch_size = step.batch_size,
  }
  local second = self.settings.scaled_lr
  hyper.usual_lr, hyper.scaled_lr = hyper.lr, second and self:rate("scaled_lr", second) or hyper.lr
  if self.rule then
    self.rule:join(hyper, self.updates + 1)
  elseif second then -- the kernels take one rate, and either of two may be 0, so each parameter's factor is its rate
    local rates = {}
    for i, parameter in ipairs(self.parameters) do
      rates[i] = parameter.lr_mult * (parameter.scaled and hyper.scaled_lr or hyper.lr)
    end
    self.handle:set_lr_mults(rates)
    hyper.lr = 1
  end
  return hyper
end

---Whether a step overflowed in a way that a lower loss scale may cure.
---@param result table
---@return boolean
function State:blames_scale(result)
  local can_fall = self.lowest_scale ~= nil and result.loss_scale > self.lowest_scale * (1 + 2 ^ -20) -- it is float32
  return result.found_inf and can_fall and finite.number(result.loss)
end

---Runs a step again until its gradients fit the scale. One batch that overflows at every scale leaves the scale as it
---was, since a tiny one would round later gradients to zero. A second in a row does not, so that `max_skips` counts.
---@param result table of the first attempt
---@param attempt fun(): table
---@return table result
function State:retry(result, attempt)
  local before = self:blames_scale(result) and self.handle:counters()
  while self:blames_scale(result) do
    result = attempt()
  end
  if before and result.found_inf and not self.exhausted then
    self.handle:set_counters(before)
  end
  self.exhausted = result.found_inf
  return result
end

---Says so when steps stop changing the weights. A warm-up's first step is meant not to, nor a script's own 0.
---@private
---@param hyper table
function State:watch_rate(hyper)
  local is_scheduled = type(self.rates.lr) ~= "number"
  local is_meant = boundary.entries == 0 and (not is_scheduled or self.updates == 0)
  local stalled = hyper.usual_lr == 0 and hyper.scaled_lr == 0 and not is_meant
  if stalled and self.stalled ~= boundary.entries then
    local advice = is_scheduled and "its schedule may have ended, and " or ""
    local message = "step %d has a learning rate of 0, so it changes no weight; %strainer:set { lr = X } sets another"
    ms.notice(message:format(hyper.step, advice))
  end
  self.stalled = stalled and boundary.entries
end

---Advances the clocks and completes the step's result. Raises if overflows persist.
---@param result table
---@param hyper table
---@param cause? string of a gradient that is not finite, if one is known
function State:after(result, hyper, cause)
  result.lr, result.weight_decay = hyper.usual_lr, hyper.weight_decay
  if result.updates > self.updates then
    self:watch_rate(hyper)
    self.updates, self.samples = result.updates, self.samples + (hyper.batch_size or 0)
  elseif result.empty then
    result.reason = "every item of the batch is masked"
    if hyper.update then
      ms.notice(("step %d made no update: %s"):format(hyper.step, result.reason))
    end
  elseif result.skipped then
    result.reason = ("the gradient of '%s' is not finite"):format(result.culprit)
    local tolerated, problem = pcall(self.handle.check_skips, self.handle, self.max_skips)
    if not tolerated then
      error(cause and ("%s\n%s"):format(problem, cause) or problem, 0)
    end
  end
end

---Changes the rate or the weight decay.
---@param given { lr: ms.Rate?, weight_decay: ms.Rate? }
function State:set(given)
  local rates = check.options("set", given, {
    lr = options.rate(self.rates.lr),
    weight_decay = options.rate(self.rates.weight_decay),
  })
  for name, rate in pairs(given or {}) do -- a broken schedule fails now, and not in the step of a job that has resumed
    self:rate(name, rate)
  end
  self.rates, self.stalled = rates, false
end

---What it carries from step to step, besides tensors.
---@return table counters
function State:counters()
  local counters = self.handle:counters()
  counters.method, counters.samples = self.method, self.samples
  counters.loss_scale = self.lowest_scale and counters.loss_scale or nil
  return counters
end

---Goes on from another's counters, or from the start. A loss scale is taken only if both are dynamic.
---@param counters? table
function State:restore(counters)
  local own = setmetatable({}, { __index = counters or { updates = 0, samples = 0, beta1_power = 1, beta2_power = 1 } })
  own.loss_scale = not self.lowest_scale and self.handle:counters().loss_scale or nil
  self.handle:set_counters(own)
  self.updates, self.samples = own.updates, own.samples
end

---How the parameters lie in the buffers.
---@return table layout this rank's: shards, buckets, gradient_bytes, state_bytes, and params by name
function State:layout()
  local layout, sharding = self.handle:layout(), self.settings.sharding
  if sharding then -- the native optimizer is given each shard as a whole tensor
    layout.shards = sharding.within.size
  end
  return layout
end

---Whether it trains this parameter.
---@param name string
---@return boolean
function State:has(name)
  return self.names[name] == true
end

---Frees its buffers.
function State:close()
  if self.rule then
    self.rule:close()
  end
  self.handle:close()
end

return State
