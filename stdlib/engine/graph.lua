-- One call of a model: its logical program for one mode and one shape of batch.
local Cache = require "moonshard.cache"
local absent = require "moonshard.absent"
local adjoints = require "moonshard.engine.adjoints"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"
local parameters = require "moonshard.parameters"
local programs = require "moonshard.program"
local sorted = require "moonshard.sorted"

local EXECUTABLES_PER_GRAPH = 16 -- one for each use, and for each way that the ranks share the rows

---@class ms.Graph
---@field program ms.Program
---@field training boolean
---@field dtype string
---@field sequence_parallel boolean
---@field tp_size integer
---@field ep_size integer
---@field cp_size integer
---@field uses_cp? boolean something is split over it
---@field microbatches? string the setting that runs the batch in microbatches, if one does
---@field store ms.ParamStore
---@field feeds ms.Variable[] in the batch's order
---@field lacking string[] the feeds that the model asked for and the batch does not have
---@field params table<string|integer, ms.ParamSpec> by name, and in order of creation
---@field inner table<string, ms.Loaded> the loaded models that it calls, by name
---@field startups table<string, ms.Program> for the parameters that had no value
---@field loss? ms.Variable|table the absent value, if it needs a lacking feed
---@field objective? ms.Variable what a step minimizes: the loss, the penalties and `adjoint`
---@field adjoint? ms.Variable stands for the outputs' gradients that the batch brings
---@field count? ms.Variable of the scored items
---@field outputs table<string, ms.Variable|table>
---@field output_counts table<string, ms.Variable> in evaluation, for the scalar outputs that are made of losses
---@field capacity? integer of the key-value cache
---@field rows? integer of the batch
---@field states table<string|integer, ms.StateSpec> by name, and in order
---@field moved table<string|integer, ms.Moved> by name, and in order
---@field counted table<string|integer, { name: string, counts: ms.Variable }> each mixture's tokens by expert; likewise
---@field cached ms.ParamSpec[] what `remember` keeps
---@field stored table<string, boolean> the variables of those, and of the cache
---@field executables ms.Cache
---@field private penalties { name: string, coefficient: number, value: ms.Variable }[]
---@field private items ms.Variable[] of each loss
---@field private counts ms.Operand[] likewise
local Graph = {}
Graph.__index = Graph

---@param spec ms.ParamSpec
---@param init ms.Init
---@return ms.Variable
function Graph:add_parameter(spec, init)
  if building.frame.loaded then
    building.frame.loaded:claim(spec)
  end
  self.startups[spec.name] = self.store:admit(spec, init)
  spec.layer = #self.program.marks
  self.params[#self.params + 1], self.params[spec.name] = spec, spec
  return parameters.declare(self.program, spec)
end

---@param items ms.Variable
---@param count ms.Operand
function Graph:add_loss(items, count)
  self.items[#self.items + 1], self.counts[#self.counts + 1] = items, count
end

---A loss of a layer's own. A step minimizes it too, but reports it apart: as the mean of those with that name.
---@param name string
---@param coefficient number
---@param value ms.Value a float32 scalar
function Graph:add_penalty(name, coefficient, value)
  table.insert(self.penalties, { name = name, coefficient = coefficient, value = value })
end

---@param layer string
---@param counts ms.Value [experts]
---@return string name the layer's, with a number from its second call on
function Graph:add_counts(layer, counts)
  local name, calls = layer, 1
  while self.counted[name] do
    calls = calls + 1
    name = ("%s#%d"):format(layer, calls)
  end
  self.counted[name] = { name = name, counts = counts --[[@as ms.Variable]] }
  table.insert(self.counted, self.counted[name])
  return name
end

---What the model returned, as a variable of its program.
---@param name string
---@param value any
---@return ms.Variable|table
function Graph:result(name, value)
  if rawequal(value, absent.value) then
    return value
  end
  local variable = ops.variable_in(self.program, check.argument("the model", name, value, "value|number"))
  if variable.program ~= self.program then
    check.fail("the model: %s was kept from another call; a model's variables last for one call", name)
  end
  -- In a pipeline a result comes from the stage of the op that made it, so a parameter needs one too.
  return variable.persistable and (ops.apply("assign", { variable })) or variable
end

---Adds up the counts of the losses that a value is made of.
---@private
---@param value ms.Variable
---@return ms.Variable? count nil if there are none
function Graph:count_of(value)
  local total
  for i, read in ipairs(self.program.handle:reads({ value }, self.items)) do
    if read then
      total = total and functions.add(total, self.counts[i]) or self.counts[i]
    end
  end
  return total and ops.variable_in(self.program, total)
end

---Checks the loss, and counts what it scores. A loss written by hand scores each row.
---@private
---@param loss ms.Variable
---@param rows? integer
function Graph:set_loss(loss, rows)
  if functions.numel(loss) ~= 1 or not check.FLOATS[loss.dtype] then
    local message = "the model: the loss must be one float, not %s%s; take its mean, and return other values as outputs"
    check.fail(message, loss.dtype, check.shape_text(loss.shape))
  end
  loss = functions.cast(loss.ndim > 0 and functions.sum(loss) or loss, "float32") --[[@as ms.Variable]]
  self.loss, self.count = loss, self:count_of(loss) or ops.variable_in(self.program, (rows or 1) + 0.0)
end

---`loss_count` is no output: it says how many items the loss and the other outputs are means over.
---@private
---@param outputs table
function Graph:set_outputs(outputs)
  for name, output in sorted.pairs(outputs) do
    check.argument("the model", "an output's name", name, "string")
    local result = self:result(("the output '%s'"):format(name), output)
    local is_scalar = check.is_variable(result) and result.ndim == 0
    if name == "loss_count" and is_scalar then
      self.count = functions.cast(result, "float32") --[[@as ms.Variable]]
    else
      local has_own = is_scalar and not (self.training or outputs.loss_count)
      self.outputs[name], self.output_counts[name] = result, has_own and self:count_of(result) or nil
    end
  end
end

---@private
function Graph:set_objective()
  local objective, sums, terms = self.loss, {}, {}
  for _, penalty in ipairs(self.penalties) do
    local name = penalty.name
    objective = objective + penalty.coefficient * penalty.value
    sums[name], terms[name] = sums[name] and sums[name] + penalty.value or penalty.value, (terms[name] or 0) + 1
  end
  for name, sum in sorted.pairs(sums) do
    self.outputs[name] = self.outputs[name] or sum / terms[name]
  end
  self.objective = self.adjoint and objective + self.adjoint or objective
end

---Heeds flags that the model set on its parameters, and refuses stored variables that no one would train or fill.
---@private
function Graph:review_variables()
  for _, variable in ipairs(self.program.handle:variables()) do
    local spec = self.params[variable.name]
    if spec then
      spec.trainable = spec.trainable and variable.trainable
    elseif (variable.persistable or variable.is_parameter) and not self.stored[variable.name] then
      local message = "%s: '%s' is persistable; in a model, make it with ms.param or ms.state"
      check.fail(message, variable.origin, variable.name)
    end
  end
  for _, spec in ipairs(self.training and self.states or {}) do
    if not spec.kept_in then
      check.fail("state '%s' gets no next value; call the function that ms.state returns with it", spec.name)
    end
  end
end

---@private
---@param model function
---@param batch ms.Batch
---@param stand_ins table<string, table> for feeds that the batch lacks
function Graph:call(model, batch, stand_ins)
  local _ <close> = building.enter("the model", {
    program = self.program,
    startup = false,
    model = self,
    scope = false,
    reuse = false,
    in_layer = false,
    adapters = false,
    loaded = false,
    evaluating = false,
    frozen = false,
    names = { prefix = "", counts = {} },
  })
  local variables = setmetatable({}, {
    __index = function(_, name)
      self.lacking[#self.lacking + 1] = name
      return stand_ins[name]
    end,
  })
  for i, name in ipairs(batch.names) do
    local feed = self.program.handle:create_var("batch." .. name, batch.shapes[i], batch.tensors[i].dtype)
    feed.batched, feed.stop_gradient = batch.batched[i], true
    for _, split in ipairs(batch.blocks[i] or {}) do
      core.split_variable(feed, split.over, split.axis, batch.shapes[i][split.axis] // split.unit, split.outermost)
      self.uses_cp = self.uses_cp or split.over == "cp" and self.cp_size > 1
    end
    self.feeds[i], variables[name] = feed, feed
  end

  self.capacity, self.rows = batch.capacity, batch.rows
  local loss, outputs = model(variables, { training = self.training, dtype = self.dtype })
  if self.capacity and not next(self.stored) then
    check.fail "predict: the model keeps nothing in the cache; use causal nn.attention, ms.remember or ms.state"
  elseif self.cp_size > 1 and not (self.uses_cp or self.capacity) then
    local message = "the model: cp = %d splits nothing, so those ranks would do the same work; use cp = 1, or split "
      .. "the sequence: x = ms.place(x, { cp = ms.split(2) }). For a grid, split axis 3 or later, or feed each "
      .. "rank's block with ms.from_block"
    check.fail(message, self.cp_size)
  end
  self:review_variables()
  if type(loss) == "table" and not getmetatable(loss) then
    check.fail "the model: it must return the loss first, and its outputs second; without a loss, return nil, outputs"
  end
  self.loss = loss ~= nil and self:result("the loss", loss) or nil
  if check.is_variable(self.loss) then
    self:set_loss(self.loss, batch.rows)
  end
  if outputs ~= nil and (type(outputs) ~= "table" or getmetatable(outputs) or #outputs > 0) then
    check.fail("the model: its second result must be named outputs, such as { y = y }, not %s", check.describe(outputs))
  end
  self:set_outputs(outputs or {})
  self.adjoint = self.training and adjoints.term(self, batch.names) or nil
  if self.adjoint and not self.loss then
    self:set_loss(ops.variable_in(self.program, 0.0), batch.rows)
  end
  if check.is_variable(self.loss) then
    self:set_objective()
  end
end

---@param trainer ms.Trainer
---@param batch ms.Batch
---@return string? setting
local function cause_of_microbatches(trainer, batch)
  local size, first_row = trainer.options.micro_batch_size, batch.first_row or {}
  if trainer.options.reproducible then
    return "reproducible = true"
  elseif trainer.mesh.pp.size > 1 then
    return ("pp = %d"):format(trainer.mesh.pp.size)
  end
  for d = 2, size and #first_row or 0 do
    if first_row[d] - first_row[d - 1] > size then
      return ("micro_batch_size = %d"):format(size)
    end
  end
end

---@param trainer ms.Trainer
---@param training boolean
---@return ms.Graph
local function empty(trainer, training)
  local program = programs.new()
  program.logical = true
  return setmetatable({
    program = program,
    training = training,
    dtype = trainer.options.dtype,
    sequence_parallel = trainer.options.sequence_parallel,
    tp_size = trainer.mesh.tp.size,
    ep_size = trainer.mesh.ep.size,
    cp_size = trainer.mesh.cp.size,
    store = trainer.store,
    feeds = {},
    lacking = {},
    params = {},
    inner = {},
    startups = {},
    outputs = {},
    output_counts = {},
    items = {},
    counts = {},
    penalties = {},
    states = {},
    moved = {},
    counted = {},
    cached = {},
    stored = {},
    executables = Cache.new(EXECUTABLES_PER_GRAPH),
  }, Graph)
end

---Calls the model. Outside training, one that fails after asking for a feed that the batch lacks is called again with
---a stand-in for it, since the outputs that are wanted may not depend on it.
---@param trainer ms.Trainer
---@param batch ms.Batch
---@param training boolean
---@return ms.Graph
function Graph.build(trainer, batch, training)
  local graph, stand_ins = empty(trainer, training), {}
  local model, lora = trainer.options.model, trainer.options.lora
  model = lora and require("moonshard.lora").adapt(model, lora) or model
  if training then
    graph.microbatches = cause_of_microbatches(trainer, batch)
    local _ <close> = setmetatable({}, {
      __close = function(_, failure) -- a misspelt or forgotten feed shows only as a nil
        if type(failure) == "string" and failure:find "%f[%w]nil%f[%W]" and #graph.lacking > 0 then
          local lacking, given = graph.lacking[#graph.lacking], table.concat(batch.names, ", ")
          error(("%s; the batch has no feed '%s' (it has %s)"):format(failure, lacking, given), 0)
        end
      end,
    })
    graph:call(model, batch, stand_ins)
    return graph
  end
  local done, first_error = pcall(graph.call, graph, model, batch, stand_ins)
  while not done do
    local last = graph.lacking[#graph.lacking]
    if last == nil or stand_ins[last] then
      error(first_error, 0)
    end
    graph, stand_ins[last] = empty(trainer, training), absent.value
    done = pcall(graph.call, graph, model, batch, stand_ins)
  end
  return graph
end

---Calls a model only to learn its parameters. It needs no ranks, and makes no values.
---@param model function
---@param batch ms.Batch
---@return ms.ParamSpec[]
function Graph.trace(model, batch)
  local trainer = { options = { model = model, dtype = "float32" } } ---@type any
  trainer.mesh = { tp = { size = 1 }, cp = { size = 1 }, ep = { size = 1 } }
  trainer.store = { admit = function() end }
  local graph = Graph.build(trainer, batch, false)
  graph:close()
  return graph.params
end

---Raises unless a result of the model can be computed from this batch.
---@param what string
---@param name string
---@param result ms.Variable|table
---@return ms.Variable
function Graph:need(what, name, result)
  if not check.is_variable(result) then
    check.fail("%s: %s needs the feed '%s', which the batch lacks", what, name, self.lacking[#self.lacking])
  end
  return result
end

function Graph:close()
  self.executables:close()
  self.program.handle:close()
end

return Graph
