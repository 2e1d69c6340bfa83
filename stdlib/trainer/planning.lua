-- From a batch to the plan that runs it, making the parameters and the optimizer's state on the way.
local Carried = require "moonshard.trainer.carried"
local History = require "moonshard.trainer.history"
local Plan = require "moonshard.trainer.plan"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local feeds = require "moonshard.trainer.feeds"
local graphs = require "moonshard.trainer.graphs"
local guards = require "moonshard.trainer.guards"
local mesh = require "moonshard.mesh"

local planning = {}

---The trainable parameters that reach the loss.
---@param graph ms.Graph
---@return ms.ParamSpec[]
local function reaching(graph)
  local handle, specs, variables, trained = graph.program.handle, {}, {}, {}
  for _, spec in ipairs(graph.params) do
    if spec.trainable then
      specs[#specs + 1], variables[#variables + 1] = spec, handle:find_var(spec.name)
    end
  end
  for i, reaches in ipairs(handle:reaches(Plan.loss_of("step", graph), variables)) do
    trained[#trained + 1] = reaches and specs[i] or nil
  end
  return trained
end

---What the first training graph gives the optimizer.
---@param options ms.TrainerOptions
---@param graph ms.Graph
---@param store ms.ParamStore
---@return ms.Binding
function planning.binding(options, graph, store)
  local params = reaching(graph)
  if #params == 0 then
    local message = "step: none of the model's %d parameters is trainable and reaches the loss; "
      .. "look at `trainable` and ms.detach, or use evaluate"
    check.fail(message, #graph.params)
  end
  local binding = { scope = store.scope, sharding = store.sharding, params = params, dtype = options.dtype }
  binding.shard, binding.loss_scale = options.shard_optimizer, options.loss_scale
  return binding
end

---Checks a later graph against the parameters that the optimizer has.
---@param self ms.Trainer
---@param graph ms.Graph
function planning.check_trained(self, graph)
  for _, spec in ipairs(reaching(graph)) do
    if not self.optimizer:has(spec.name) then
      local message = "step: this batch trains '%s', which the first one did not; the first step fixes the optimizer's "
        .. "parameters, so prepare with a batch that reaches them all, or use a second Trainer with scope = "
        .. "this.scope. If the model has changed, call trainer:set_model"
      check.fail(message, spec.name)
    end
  end
end

---Binds the optimizer to the first graph's parameters.
---@param self ms.Trainer
---@param graph ms.Graph
local function bind_optimizer(self, graph)
  if self.optimizer then
    return planning.check_trained(self, graph)
  end
  local binding = planning.binding(self.options, graph, self.store)
  self.optimizer = require("moonshard.optim.state").new(self.options.optimizer, binding)
  self.trained = binding.params
  self.optimizer:set(self.settings)
end

---Until it is closed, an error about memory gains a layout that would fit. Plans know nothing of a host's own cap.
---@param self ms.Trainer
---@param batch ms.Batch
---@param use ms.Use
---@return table guard
function planning.advising(self, batch, use)
  return setmetatable({}, {
    __close = function(_, failure)
      if core.error_code(failure) == "memory" and not core.is_capped() then
        local done, advice = pcall(require("moonshard.plan.advice"), self, batch, use)
        core.fail(done and advice and failure .. "\n" .. advice or failure, "memory")
      end
    end,
  })
end

---Gives a graph's parameters their values: the first ones, or those of a load that was waiting for them.
---@param self ms.Trainer
---@param graph ms.Graph
---@param batch ms.Batch
---@return ms.PipelineRequest?
local function initialise(self, graph, batch)
  local pipeline = self.stages and self.stages:request(graph, batch, graph.training)
  self.loads:compare(self, graph)
  self.store:initialise(graph, pipeline)
  Carried.distribute(graph, pipeline)
  self.loads:advance()
  if not batch.alone then
    self.store:confirm(graph)
  end
  return pipeline
end

---@param self ms.Trainer
---@param graph ms.Graph
---@param batch ms.Batch
---@param use ms.Use
---@param outputs? string[]
---@return ms.Plan
local function compile(self, graph, batch, use, outputs)
  local _ <close> = planning.advising(self, batch, use)
  local _ <close> = building.eager()
  local pipeline = initialise(self, graph, batch)
  if use == "step" then
    bind_optimizer(self, graph)
    self.loads:advance()
  end
  local plan = Plan.compile(self, graph, batch, use, outputs, pipeline)
  for _, warning in ipairs(plan.job:summary().warnings) do
    if not self.warned[warning] then
      self.warned[warning] = true
      core.notice(warning)
    end
  end
  return plan
end

---Everything up to the run. For a shape that was seen before, that is two look-ups and a look at what the model read.
---@param self ms.Trainer
---@param what string
---@param given table
---@param use ms.Use
---@param outputs? string[]
---@param cache? ms.History
---@return ms.Plan, ms.Batch
function planning.plan_for(self, what, given, use, outputs, cache)
  guards.open(self, what)
  if use == "step" and not self.options.optimizer then
    check.fail("%s: this Trainer has no optimizer; give it one, such as optimizer = ms.optim.adamw {}", what)
  end
  mesh.settle_device(what)
  self.loads:advance()
  local batch = feeds.read(what, given, self.mesh, use == "predict" and not self.store.sharding)
  if cache then
    History.attach(cache, self, batch)
  end
  local graph = graphs.find(self, batch, use == "step")
  local rows = batch.has_own and table.concat(batch.first_row, " ") or ""
  local key = use .. rows .. (outputs and "\0" .. table.concat(outputs, "\0") or "")
  local plan = graph.plans:get(key) or graph.plans:add(key, compile(self, graph, batch, use, outputs))
  batch.carried = cache and cache.carried or self.carried[use]
  if graph.states[1] or use == "step" and not batch.carried.first_row then -- a load waits for the first rows
    local _ <close> = building.eager()
    batch.carried:provide(graph.states, batch.first_row or {}, batch.alone)
    self.loads:advance()
  end
  return plan, batch
end

---Makes the parameters that such a batch needs, and the optimizer's state if there is an optimizer.
---@param self ms.Trainer
---@param given table
function planning.prepare(self, given)
  if self.options.optimizer then
    planning.plan_for(self, "prepare", given, "step")
  else
    mesh.settle_device "prepare"
    local batch = feeds.read("prepare", given, self.mesh, false)
    initialise(self, graphs.find(self, batch, false), batch)
  end
end

return planning
