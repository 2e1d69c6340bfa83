-- From a batch to the executable that runs it, making the parameters and the optimizer's state on the way.
local Average = require "moonshard.engine.average"
local Carried = require "moonshard.engine.carried"
local Executable = require "moonshard.engine.executable"
local History = require "moonshard.engine.history"
local State = require "moonshard.optim.state"
local blocks = require "moonshard.engine.blocks"
local building = require "moonshard.building"
local core = require "moonshard.core"
local feeds = require "moonshard.engine.feeds"
local graphs = require "moonshard.engine.graphs"
local guards = require "moonshard.engine.guards"
local mesh = require "moonshard.mesh"
local trainable = require "moonshard.engine.trainable"

local compiling = {}

local NO_LINEARS = "fp8 changes nothing: apart from its head, the model has no linear layer of the Trainer's dtype"

---Binds the optimizer to the first graph's parameters.
---@param self ms.Trainer
---@param graph ms.Graph
local function bind_optimizer(self, graph)
  if self.optimizer then
    trainable.check(self, graph)
  else
    local binding = trainable.binding(self.options, graph, self.store)
    self.optimizer = State.new(self.options.optimizer, binding)
    self.trained = binding.params
    self.optimizer:set(self.settings)
  end
  if self.options.ema then
    self.average = self.average or Average.new(self)
    self.average:cover(self.trained)
  end
end

---Until it is closed, an error about memory gains a layout that would fit. Plans know nothing of a host's own cap.
---@param self ms.Trainer
---@param batch ms.Batch
---@param use ms.Use
---@return table guard
function compiling.advising(self, batch, use)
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
  self.loads:compare(self.original or self, graph)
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
---@param measures? boolean
---@return ms.Executable
local function compile(self, graph, batch, use, outputs, measures)
  local _ <close> = compiling.advising(self, batch, use)
  local _ <close> = building.eager()
  local pipeline = initialise(self, graph, batch)
  if use == "step" then
    bind_optimizer(self, graph)
    self.loads:advance()
  end
  local executable = Executable.compile(self, graph, batch, use, outputs, pipeline, measures)
  local summary = executable.job:summary()
  executable.fp8 = summary.fp8
  if use == "step" and self.fp8 and not summary.fp8 then
    table.insert(summary.warnings, NO_LINEARS)
  end
  for _, warning in ipairs(summary.warnings) do
    if not self.warned[warning] then
      self.warned[warning] = true
      core.notice(warning)
    end
  end
  return executable
end

---@param batch ms.Batch
---@return string
local function sharing_of(batch)
  return batch.has_own and table.concat(batch.first_row, " ") or ""
end

---Everything up to the run. For a shape that was seen before, that is two look-ups and a look at what the model read.
---@param self ms.Trainer
---@param what string
---@param given table
---@param use ms.Use
---@param outputs? string[]
---@param cache? ms.History
---@param in_blocks? boolean|table the option of `predict`
---@return ms.Executable, ms.Batch
function compiling.executable_for(self, what, given, use, outputs, cache, in_blocks)
  guards.open(self, what)
  if use == "step" then
    guards.trains(self, what)
  end
  mesh.settle_device(what)
  self.loads:advance()
  local unit, predicts = not cache and feeds.unit(self.options) or nil, use == "predict"
  local batch = feeds.read(what, given, self.mesh, predicts and not self.store.sharding, unit, predicts)
  if cache then
    History.attach(cache, self, batch)
  end
  local graph = graphs.find(self, batch, use == "step")
  batch.fetch_blocks = blocks.of_outputs(in_blocks, batch)
  local key = use .. sharing_of(batch) .. blocks.key(batch.fetch_blocks)
  key = key .. (outputs and "\0" .. table.concat(outputs, "\0") or "")
  local executable = graph.executables:get(key) or graph.executables:add(key, compile(self, graph, batch, use, outputs))
  batch.carried = cache and cache.carried or self.carried[use]
  if graph.states[1] or use == "step" and not batch.carried.first_row then -- a load waits for the first rows
    local _ <close> = building.eager()
    batch.carried:provide(graph.states, batch.first_row or {}, batch.alone)
    self.loads:advance()
  end
  return executable, batch
end

---The same step without fp8, which measures the tensors that the step casts.
---@param self ms.Trainer
---@param step ms.Executable
---@param batch ms.Batch
---@return ms.Executable
function compiling.measuring(self, step, batch)
  local graph, key = step.graph, "measure" .. sharing_of(batch)
  return graph.executables:get(key) or graph.executables:add(key, compile(self, graph, batch, "step", nil, true))
end

---Makes the parameters that such a batch needs, and the optimizer's state if there is an optimizer.
---@param self ms.Trainer
---@param given table
function compiling.prepare(self, given)
  if self.options.optimizer then
    compiling.executable_for(self, "prepare", given, "step")
  else
    mesh.settle_device "prepare"
    local batch = feeds.read("prepare", given, self.mesh, false, feeds.unit(self.options))
    initialise(self, graphs.find(self, batch, false), batch)
  end
end

---Gives the Trainer's arena the size that a step with such a batch needs, so that smaller ones never make it grow.
---@param self ms.Trainer
---@param given table
function compiling.reserve(self, given)
  local executable, batch = compiling.executable_for(self, "prepare", given, "step")
  local _ <close> = compiling.advising(self, batch, "step")
  executable.job:reserve(self.arena)
end

return compiling
