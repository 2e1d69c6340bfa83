-- Finds a Trainer's graph for a batch. It builds one for a new shape, and again when what the model read changes.
local Graph = require "moonshard.engine.graph"
local Reads = require "moonshard.engine.reads"
local check = require "moonshard.check"
local copy = require("moonshard.tables").merged
local core = require "moonshard.core"
local sorted = require "moonshard.sorted"

local OFTEN = 20 -- calls of the model for one graph, at which a notice says how to avoid them

---@class ms.Graph
---@field reads ms.Reads
---@field retired? boolean it was built for values that the model no longer has
---@field outline ms.Batch that it was built for, without the tensors' elements
---@field signature string equal for graphs that compute the same
---@field calls integer of the model, for this shape

local graphs = {}

---@param graph ms.Graph
---@return string
local function signature_of(graph)
  local parts = { graph.program.handle:hash() }
  for name, result in sorted.pairs { graph.loss or {}, graph.count or {} } do
    parts[#parts + 1] = ("%s=%s"):format(name, check.is_variable(result) and result.name)
  end
  for name, result in sorted.pairs(graph.outputs) do
    parts[#parts + 1] = ("%s=%s"):format(name, check.is_variable(result) and result.name)
  end
  for _, spec in ipairs(graph.params) do
    parts[#parts + 1] = ("%s %s"):format(spec.name, spec.trainable)
  end
  return table.concat(parts, "\0")
end

---@param batch ms.Batch
---@return ms.Batch
local function outline_of(batch)
  local outline = copy(batch)
  outline.tensors = {}
  for i, tensor in ipairs(batch.tensors) do
    outline.tensors[i] = { dtype = tensor.dtype }
  end
  return outline
end

---@param trainer ms.Trainer
---@param outline ms.Batch
---@param training boolean
---@param reads ms.Reads
---@return ms.Graph
local function build(trainer, outline, training, reads)
  local graph = reads:during(trainer.options.model, function()
    return Graph.build(trainer, outline, training)
  end)
  graph.reads, graph.outline, graph.signature, graph.calls = reads, outline, signature_of(graph), 1
  return graph
end

---@param trainer ms.Trainer
---@param old ms.Graph
---@param changes ms.Slot[]
---@return ms.Graph
local function rebuild(trainer, old, changes)
  local _ <close> = setmetatable({}, {
    __close = function(_, failure)
      if core.error_code(failure) == "shape" then
        local message = "%s. '%s' has changed; for parameters of new shapes, call trainer:set_model"
        error(message:format(failure, changes[1].name), 0)
      end
    end,
  })
  return build(trainer, old.outline, old.training, old.reads:copy())
end

---A change may be on some ranks only, and ranks must agree on which executables have run. So a graph that comes out as
---it did before keeps them. One that differs between the ranks makes their next run an error.
---@param trainer ms.Trainer
---@param batch ms.Batch
---@param training boolean
---@return ms.Graph
function graphs.find(trainer, batch, training)
  -- What a rank does alone is kept apart, so that all ranks rebuild the rest at the same moments.
  local cache = trainer.graphs.training
  if not training then
    cache = batch.alone and trainer.graphs.alone or trainer.graphs.inference
  end
  local old = cache:get(batch.key) ---@type ms.Graph?
  if not old then
    return cache:add(batch.key, build(trainer, outline_of(batch), training, Reads.new()))
  end
  local changes = old.reads:changes()
  if not changes then
    return old
  end
  local new = rebuild(trainer, old, changes)
  new.calls = old.calls + 1
  if new.calls == OFTEN then
    local message = "the model is called again whenever '%s' changes; pass it in the batch to avoid that"
    core.notice(message:format(changes[1].name))
  end
  if new.signature == old.signature then
    new.reads:dismiss(changes)
  end
  cache:take(batch.key)
  if next(old.startups) then -- it has never been compiled, and holds the initial values that were read then
    old:close()
  else
    old.retired = true
    cache:add(batch.key .. old.signature, old)
  end
  local known = cache:take(batch.key .. new.signature) ---@type ms.Graph?
  if known then
    known.reads, known.calls, known.retired = new.reads, new.calls, nil
    new:close()
  end
  return cache:add(batch.key, known or new)
end

---Calls `visit` with each graph that the ranks share, as its next use would find it. The Trainer keeps those it has.
---@param trainer ms.Trainer
---@param visit fun(graph: ms.Graph)
function graphs.preview(trainer, visit)
  for _, mode in ipairs { "training", "inference" } do
    for _, graph in ipairs(trainer.graphs[mode]:list()) do
      local changes = not graph.retired and graph.reads:changes()
      if changes then
        local new = rebuild(trainer, graph, changes)
        visit(new)
        new:close()
      elseif not graph.retired then
        visit(graph)
      end
    end
  end
end

return graphs
