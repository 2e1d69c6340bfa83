-- Compiles a graph for one use: a training step, an evaluation or a prediction.
local axes = require "moonshard.engine.axes"
local check = require "moonshard.check"
local core = require "moonshard.core"
local parameters = require "moonshard.parameters"
local sorted = require "moonshard.sorted"

---@alias ms.Use "step"|"evaluate"|"predict"

---@class ms.Executable
---@field job any
---@field graph ms.Graph
---@field has_run? boolean
---@field names string[] of the fetches
local Executable = {}
Executable.__index = Executable

function Executable:close()
  self.job:close()
end

---Fields that a step's result has of its own.
local RESERVED = {}
local FIELDS = "loss count grad_norm lr weight_decay loss_scale skipped reason found_inf empty updates culprit bad_feed"
for name in FIELDS:gmatch "%S+" do
  RESERVED[name] = true
end

---@param use ms.Use
---@param graph ms.Graph
---@return ms.Variable
function Executable.loss_of(use, graph)
  if not graph.loss then
    check.fail("%s: the model returned no loss; return one first, such as ms.mse_loss(y, batch.y)", use)
  end
  return graph:need(use, "the loss", graph.loss)
end

---The loss, its count and the scalar outputs.
---@param use ms.Use
---@param graph ms.Graph
---@return string[], ms.Variable[]
local function scalars(use, graph)
  local names, fetches = { "loss", "count" }, { Executable.loss_of(use, graph), graph.count }
  for name, output in sorted.pairs(graph.outputs) do
    if check.is_variable(output) and output.ndim == 0 and not (name == "loss" and output == graph.loss) then
      if RESERVED[name] then
        check.fail("%s: the model's scalar output '%s' would hide the result's own field; rename it", use, name)
      end
      names[#names + 1], fetches[#fetches + 1] = name, output
    end
  end
  return names, fetches
end

---The outputs that are asked for; by default, all that the batch's feeds are enough for.
---@param graph ms.Graph
---@param wanted? string[]
---@return string[], ms.Variable[]
local function outputs(graph, wanted)
  local all, names, fetches = sorted.keys(graph.outputs), {}, {}
  if #all == 0 then
    check.fail "predict: the model names no outputs; return them after the loss, as in `return loss, { y = y }`"
  end
  for i, name in ipairs(wanted or all) do
    local output = graph.outputs[name]
    if not output then
      local hint = check.nearest(name, all, "; it has " .. table.concat(all, ", "))
      check.fail("predict: the model has no output '%s'%s", name, hint)
    elseif wanted or check.is_variable(output) or i == #all and #names == 0 then
      names[#names + 1], fetches[#fetches + 1] = name, graph:need("predict", ("the output '%s'"):format(name), output)
    end
  end
  return names, fetches
end

---@param trainer ms.Trainer
---@param graph ms.Graph
---@param batch ms.Batch
---@param use ms.Use
---@param wanted? string[] outputs
---@param pipeline? ms.PipelineRequest
---@return ms.Executable
function Executable.compile(trainer, graph, batch, use, wanted, pipeline)
  local mesh, options = trainer.mesh, trainer.options
  local request = {
    pipeline = pipeline,
    shared = pipeline and pipeline.shared,
    feeds = graph.feeds,
    fetch_own_rows = use == "predict" and batch.has_own,
    layout = axes.batched(mesh, trainer.store.sharding, batch, options.micro_batch_size),
  }
  local names
  if use == "predict" then
    names, request.fetches = outputs(graph, wanted)
  else
    names, request.fetches = scalars(use, graph)
  end
  if use == "step" then
    request.loss, request.scored, request.scale_loss = graph.loss, graph.count, trainer.optimizer.scales_loss
    request.reduce_dtype = options.optimizer.options.reduce_dtype
    request.recompute, request.recompute_layers = options.recompute, options.recompute_layers
    request.gather_again, request.trainable, request.held = options.sequence_parallel, {}, {}
    for i, spec in ipairs(trainer.trained) do -- one that this graph leaves out gets a gradient of zero
      request.trainable[i] = graph.program.handle:find_var(spec.name) or parameters.declare(graph.program, spec)
      request.held[i] = trainer.store:holds(spec)
    end
  end
  return setmetatable({ job = core.compile(graph.program.handle, request), graph = graph, names = names }, Executable)
end

return Executable
