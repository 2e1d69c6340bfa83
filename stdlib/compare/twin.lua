-- A Trainer's twin: the same model in a job of one rank, which every process runs for itself. It gets the Trainer's
-- weights and whole batch at each step, so differences never add up over steps.
local Trainer = require "moonshard.engine"
local blocks = require "moonshard.engine.blocks"
local boundary = require "moonshard.engine.boundary"
local check = require "moonshard.check"
local core = require "moonshard.core"
local draws = require "moonshard.compare.draws"
local feeds = require "moonshard.engine.feeds"
local measure = require "moonshard.compare.measure"
local mesh = require "moonshard.mesh"
local ms = require "moonshard"
local trace = require "moonshard.compare.trace"

---@class ms.Twin
---@field trainer ms.Trainer the script's
---@field private alone? ms.Trainer
local Twin = {}
Twin.__index = Twin

---@param trainer ms.Trainer
---@return ms.Twin
function Twin.new(trainer)
  return setmetatable({ trainer = trainer }, Twin)
end

---@class ms.StartingPoint: ms.Side
---@field weights table<string, ms.Tensor>
---@field states table<string, ms.Tensor>
---@field maxima? ms.Maxima

---Every rank calls it before the Trainer's step.
---@param given table
---@return ms.StartingPoint
function Twin:before(given)
  local trainer, weights = self.trainer, {}
  local batch = feeds.read("step", given, trainer.mesh, false, feeds.unit(trainer.options))
  trainer:prepare(given)
  for _, parameter in ipairs(trainer:params()) do
    weights[parameter.name] = trainer:param(parameter.name)
  end
  local graph, states = trainer.graphs.training:get(batch.key), {}
  for _, spec in ipairs(graph.states) do
    states[spec.name] = trainer:state(spec.name)
  end
  local start = { trainer = trainer, graph = graph, batch = batch, step = trainer.steps }
  start.weights, start.states, start.maxima = weights, states, trainer.fp8 and trainer.fp8:maxima(trainer.optimizer)
  return start
end

---@param batch ms.Batch
---@return table whole with every rank's rows
---@return integer most rows on one rank
local function gather(batch)
  local whole, sizes = {}, {}
  for rank = 1, batch.first_row and #batch.first_row - 1 or 0 do
    sizes[rank] = batch.first_row[rank + 1] - batch.first_row[rank]
  end
  for i, name in ipairs(batch.names) do
    local tensor = batch.tensors[i]
    for _, split in ipairs(batch.blocks[i] or {}) do
      local group = ms.mesh()[split.over]
      local shares = blocks.sizes(split, batch.shapes[i][split.axis], group.size)
      tensor = ms.all_gather(tensor, { group = group, axis = split.axis, sizes = shares }) --[[@as ms.Tensor]]
    end
    if batch.own[i] then
      tensor = ms.all_gather(tensor, { group = ms.mesh().dp, axis = 1, sizes = sizes }) --[[@as ms.Tensor]]
    end
    whole[name] = batch.batched[i] and tensor or feeds.unbatched(tensor)
  end
  return whole, math.max(0, table.unpack(sizes))
end

---Takes the same step on one rank.
---@private
---@param start ms.StartingPoint
---@param loss_scale number|false
---@return table result
---@return ms.Side
function Twin:repeat_step(start, loss_scale)
  local options, whole, most = self.trainer.options, gather(start.batch)
  local _ <close> = mesh.alone()
  local _ <close> = boundary.unwatched()
  self.alone = self.alone
    or Trainer {
      model = options.model,
      optimizer = ms.optim.sgd {},
      dtype = options.dtype,
      fp8 = options.fp8,
      trainable = options.trainable,
      lora = options.lora,
      sequence_parallel = options.sequence_parallel,
      loss_scale = loss_scale,
      reproducible = options.reproducible,
      logit_bytes = options.reproducible and options.logit_bytes or nil,
    }
  local alone, size = self.alone --[[@as ms.Trainer]], options.micro_batch_size
  -- A model that the layout takes in one piece need not suit microbatches.
  alone.options.micro_batch_size = size and (most > size or options.reproducible) and size or nil
  draws.replay(start.graph, alone.prepare, alone, whole)
  for _, parameter in ipairs(alone:params()) do
    local weight, shape = start.weights[parameter.name], check.shape_text(parameter.shape)
    if not weight or check.shape_text(weight.shape) ~= shape then
      local message = "the model makes '%s' as %s on one rank, but %s on this layout; give it its whole shape"
      local found = weight and "as " .. check.shape_text(weight.shape) or "not"
      check.fail(message, parameter.name, shape, found)
    end
    alone:set_param(parameter.name, weight)
  end
  for name, state in ms.sorted_pairs(start.states) do
    alone:set_state(name, state)
  end
  if alone.fp8 then
    alone.fp8:restore(start.maxima)
  end
  alone.steps = start.step -- which keys dropout
  local batch = feeds.read("step", whole, alone.mesh, false, feeds.unit(alone.options))
  local side = { trainer = alone, graph = alone.graphs.training:get(batch.key), batch = batch, step = start.step }
  return alone:step(whole, { update = false }), side
end

---@param trainer ms.Trainer
---@param name string
---@param weight ms.Tensor
---@return ms.Tensor
local function gradient(trainer, name, weight)
  return trainer.optimizer:has(name) and trainer:grad(name) or ms.zeros(weight.shape)
end

---@private
---@param name string
---@param weight ms.Tensor
---@return ms.Tensor
function Twin:gradient(name, weight)
  local _ <close> = mesh.alone()
  return gradient(self.alone, name, weight)
end

---@param start ms.StartingPoint
---@param name string
---@return string
local function origin_of(start, name)
  local variable = start.graph.program.handle:find_var(name)
  return variable and variable.origin or core.origin()
end

---@class ms.Comparison
---@field skipped? string why this step says nothing
---@field findings string[] the first cause first; empty if the two agree
---@field gradients integer how many were compared
---@field share number the largest share of a tolerance that was used
---@field dtype string whose tolerances those are

---Goes through the parameters in the order of backward, so that the first difference is the nearest to its cause.
---@private
---@param start ms.StartingPoint
---@param tolerance ms.Tolerance
---@param norm number
---@param comparison ms.Comparison
function Twin:compare_gradients(start, tolerance, norm, comparison)
  local parameters, findings, differing = self.trainer:params(), comparison.findings, 0
  for i = #parameters, 1, -1 do
    local name = parameters[i].name
    local weight = start.weights[name]
    local hash = core.hash(weight) & 0xffffff -- as much as a float holds
    if measure.worst(hash) ~= -measure.worst(-hash) then
      table.insert(findings, 1, ("%s: the ranks' copies of '%s' differ"):format(origin_of(start, name), name))
      return
    elseif self.trainer.optimizer:has(name) or self.alone.optimizer:has(name) then
      local got, wanted = gradient(self.trainer, name, weight), self:gradient(name, weight)
      local gap = measure.gap(got, wanted, tolerance.tensor, tolerance.floor * norm)
      comparison.gradients, comparison.share = comparison.gradients + 1, math.max(comparison.share, gap.share)
      differing = differing + (gap.share > 1 and 1 or 0)
      if gap.share > 1 and differing == 1 then
        local message = "%s: the first gradient that differs is that of '%s': %s"
        table.insert(findings, 1, message:format(origin_of(start, name), name, measure.describe(gap)))
      end
    end
  end
  if differing > 0 then
    findings[#findings + 1] = ("%d of %d gradients differ"):format(differing, comparison.gradients)
  end
end

---@private
---@param start ms.StartingPoint
---@param tolerance ms.Tolerance
---@param comparison ms.Comparison
function Twin:compare_states(start, tolerance, comparison)
  local function read_alone(name)
    local _ <close> = mesh.alone()
    return self.alone.carried.step:read(name, true)
  end
  for _, spec in ipairs(start.graph.states) do
    local got, wanted = self.trainer.carried.step:read(spec.name, true), read_alone(spec.name)
    local floor = tolerance.floor * math.sqrt(got:numel())
    local gap = measure.gap(core.tensor(got, "float32"), core.tensor(wanted, "float32"), tolerance.tensor, floor)
    comparison.share = math.max(comparison.share, gap.share)
    if gap.share > 1 then
      table.insert(comparison.findings, ("the next state '%s' differs: %s"):format(spec.name, measure.describe(gap)))
    end
  end
end

---Every rank calls it after the Trainer's step. If they differ, the Trainer gets its earlier weights back.
---@param start ms.StartingPoint
---@param result table the step's
---@return ms.Comparison
function Twin:after(start, result)
  local trainer, tolerance = self.trainer, measure.tolerance(self.trainer, start.graph)
  local findings, scaled = {}, trainer.optimizer.scales_loss
  local comparison = { findings = findings, gradients = 0, share = 0, dtype = tolerance.dtype }
  if scaled and result.found_inf then
    comparison.skipped = ("the loss scale of %.10g is too large"):format(result.loss_scale)
    return comparison
  end
  local done, wanted, side = pcall(self.repeat_step, self, start, scaled and result.loss_scale)
  if not done then
    findings[1] = ("the step fails on one rank: %s"):format(wanted)
    return comparison
  elseif scaled and measure.worst(wanted.found_inf and 1 or 0) > 0 then
    self:close()
    comparison.skipped = ("the loss scale of %.10g is too large for one rank"):format(result.loss_scale)
    return comparison
  elseif result.empty and wanted.empty then
    comparison.skipped = result.reason
    return comparison
  end

  for _, scalar in ipairs {
    { "loss", "loss", tolerance.loss, tolerance.floor },
    { "count", "count of items in the loss", 0, 0 },
    { "grad_norm", "gradient norm", tolerance.norm, 0 },
  } do
    local field, words, relative, absolute = table.unpack(scalar)
    local share = measure.gap(result[field], wanted[field], relative, absolute).share
    comparison.share = math.max(comparison.share, share)
    if share > 1 then
      findings[#findings + 1] = ("the %s is %.8g, and %.8g on one rank"):format(words, result[field], wanted[field])
    end
  end
  self:compare_gradients(start, tolerance, wanted.grad_norm, comparison)
  self:compare_states(start, tolerance, comparison)

  if #findings > 0 then
    for _, parameter in ipairs(trainer:params()) do
      local name = parameter.name
      trainer:set_param(name, ms.broadcast(start.weights[name]) --[[@as ms.Tensor]])
    end
    for name, state in ms.sorted_pairs(start.states) do
      trainer:set_state(name, ms.broadcast(state) --[[@as ms.Tensor]])
    end
    local traced, finding = pcall(trace, start, side, tolerance)
    if not traced then
      findings[#findings + 1] = ("the forward pass could not be traced: %s"):format(finding)
    elseif finding then
      table.insert(findings, 1, finding)
    end
  end
  return comparison
end

function Twin:close()
  if self.alone then
    self.alone:close()
    self.alone = nil
  end
end

return Twin
