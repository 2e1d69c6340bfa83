-- Trains a model that is written as if for one device, on whatever mesh ms.init made.
local Average = require "moonshard.engine.average"
local Cache = require "moonshard.cache"
local Carried = require "moonshard.engine.carried"
local Fp8 = require "moonshard.engine.fp8"
local History = require "moonshard.engine.history"
local Loads = require "moonshard.engine.loads"
local Run = require "moonshard.checkpoint.run"
local Stages = require "moonshard.engine.stages"
local Store = require "moonshard.engine.store"
local adjoints = require "moonshard.engine.adjoints"
local background = require "moonshard.checkpoint.background"
local boundary = require "moonshard.engine.boundary"
local building = require "moonshard.building"
local check = require "moonshard.check"
local compiling = require "moonshard.engine.compiling"
local core = require "moonshard.core"
local feeds = require "moonshard.engine.feeds"
local finite = require "moonshard.engine.finite"
local guards = require "moonshard.engine.guards"
local mesh = require "moonshard.mesh"
local outline = require "moonshard.optim.outline"
local restart = require "moonshard.restart"
local scalars = require "moonshard.engine.scalars"
local schedules = require "moonshard.pipeline.schedules"
local sorted = require "moonshard.sorted"

local GRAPHS_PER_MODE, LOSSES_KEPT, REPRODUCIBLE_ROWS = 16, 1000, 8

local check_open, executable_for = guards.open, compiling.executable_for

---@class ms.TrainerOptions
---@field model fun(batch: table<string, ms.Variable>, ctx: { training: boolean, dtype: string }): ms.Value?, table?
---@field optimizer? table from ms.optim; without one, it only evaluates and predicts
---@field micro_batch_size? integer all of a rank's rows by default, or 8 in a reproducible run
---@field reproducible? boolean the same bits for any dp, pipeline, recomputation, sharding and thread count
---@field dtype? "float32"|"bfloat16"|"float16" of the parameters that do not name their own
---@field fp8? boolean|ms.Fp8Options run the linear layers of a training step in fp8
---@field loss_scale? false|number|"dynamic"|table
---@field ema? number keep a moving average of the weights, with this decay
---@field shard_optimizer? boolean
---@field shard_parameters? boolean|integer also weights and gradients: over dp and cp, or within groups of this many
---@field trainable? fun(name: string): any
---@field scope? ms.Scope another Trainer's, to share parameters by name
---@field schedule? string|ms.PipelineSchedule "1f1b" by default, or "interleaved" with chunks
---@field chunks? integer stages on each pipeline rank
---@field recompute? "selective"|"full" what backward computes again inside ms.layer scopes, to save memory
---@field recompute_layers? integer how many layers are computed again from one saved input
---@field logit_bytes? integer the most in one chunk of a head's logits; 512 MiB in 16 bits, else 128 MiB
---@field sequence_parallel? boolean split activations by sequence over tp, outside the column- and row-parallel pairs
---@field lora? ms.LoraOptions train low-rank adapters, and freeze the rest
---@field files? table<string, string> paths by base name, such as a tokenizer's, that saves and exports carry along
---@field end_tokens? integer[] the ids that end a text, the one that training writes first; saves and exports keep them
---@field recipe? table JSON for each save to hold of how it was trained, such as a script's flags

---@class ms.Trainer
---@field steps integer those that were to update, skipped ones too
---@field updates integer those that did
---@field samples integer the rows of `steps`
---@field last_batch? table that of the latest call of `step`
---@field last_feeds? ms.Batch that batch as it was read
---@field last_graph? ms.Graph that it ran
---@field losses table<integer, number> by step, for the latest 1000
---@field files table<string, string> the option, or else those of what was loaded
---@field end_tokens? integer[] likewise
---@field started_from? ms.LoraRecord of the weights that it loaded
---@field lora_alpha? number as it was given, which loaded adapters must agree with
---@field scope ms.Scope
---@field optimizer? ms.OptimizerState once the first step is prepared
---@field average? ms.Average likewise, or once `averaged` has been called
---@field original? ms.Trainer in what `averaged` gives: the Trainer that it comes from
---@field fp8? ms.Fp8
---@field options ms.TrainerOptions
---@field mesh ms.Mesh
---@field store ms.ParamStore
---@field loads ms.Loads
---@field stages? ms.Stages
---@field trained ms.ParamSpec[] the optimizer's parameters
---@field graphs table<string, ms.Cache>
---@field carried table<ms.Use, ms.Carried> that of `predict` stays zeros
---@field arena any
---@field warned table<string, boolean>
---@field package example? table the batch of the latest `prepare`
---@field package caches table<ms.History, boolean>
---@field has_gradients boolean
---@field settings table what `set` has been given
---@field bytes_before integer that tensors held when it was made
---@field meanwhile? fun() training.run's, for while a GPU takes a step. It raises nothing, and uses only the host
---@field closed boolean
---@field lasting? boolean a prompt has it in a top-level local, and <close> must not cost the model
local Trainer = { __name = "ms.Trainer" }
Trainer.__index = Trainer
for name, method in pairs((require "moonshard.engine.access")) do
  Trainer[name] = method
end

---@param self ms.Trainer
---@param executable ms.Executable
---@param batch ms.Batch
---@param hyper table
---@return table result
local function run_job(self, executable, batch, hyper)
  local job, scope, optimizer = executable.job, batch.carried.scope, self.optimizer.handle
  local fetched, result =
    job:run(scope, self.arena, batch.tensors, batch.own, self.steps, optimizer, hyper, self.meanwhile)
  return scalars.fill(result, executable.scalars, fetched)
end

---If fp8 has no history of some tensor, a pass without it and without an update comes first. Where that finds nothing
---to go by, since it overflows or scores nothing, it is the step.
---@param self ms.Trainer
---@param executable ms.Executable
---@param batch ms.Batch
---@param hyper table
---@return table result
local function run_step(self, executable, batch, hyper)
  local fp8, optimizer = self.fp8 --[[@as ms.Fp8]], self.optimizer --[[@as ms.OptimizerState]]
  if not executable.fp8 or fp8:provide(executable.fp8, executable.graph.params, optimizer) then
    return run_job(self, executable, batch, hyper)
  end
  local measuring = compiling.measuring(self, executable, batch)
  local result = run_job(self, measuring, batch, setmetatable({ update = false }, { __index = hyper }))
  if result.found_inf or result.empty then
    executable = measuring
  else
    fp8:adopt(optimizer)
  end
  result = run_job(self, executable, batch, hyper)
  if hyper.update and not result.skipped then
    fp8:advance()
  end
  return result
end

local PREPARE = { gradients = { "table" } }

---Builds the graph for this shape of batch and initialises the parameters, without running a step.
---@param batch table
---@param options? { gradients: table? } as the step's
function Trainer:prepare(batch, options)
  check_open(self, "prepare")
  batch = adjoints.join("prepare", batch, check.options("prepare", options, PREPARE).gradients)
  compiling.prepare(self, batch)
  self.example = batch
end

---The rows of a global batch that this rank runs, for ms.from_rows. Nothing if it must be given the whole batch.
---@param rows integer
---@return integer? first from 0
---@return integer? count
function Trainer:own_rows(rows)
  check_open(self, "own_rows")
  check.argument("own_rows", "the rows", rows, { "integer", min = 0 })
  local dp, unit = self.mesh.dp, feeds.unit(self.options)
  if unit and self.mesh.ep.size > 1 then
    return nil
  end
  local first_row = feeds.share_rows(rows, dp.size, unit)
  return first_row[dp.rank + 1], first_row[dp.rank + 2] - first_row[dp.rank + 1]
end

local STEP = { update = { "boolean", true }, retry = { "boolean", false }, gradients = PREPARE.gradients }
local PLAIN_STEP = { update = true, retry = false }

---@class ms.StepResult the same on every rank; the model's scalar outputs are in it too
---@field loss number before the update
---@field count integer of the scored items
---@field grad_norm number before clipping
---@field lr number
---@field skipped boolean
---@field reason? string why it was skipped
---@field expert_counts? table<string, integer[]> by mixture, how many tokens chose each expert
---@field bad_feed? ms.BadFeed if the step is not finite, and a feed is not either

---One update from one global batch. With `update = false`, only the gradients. With `retry`, a batch that overflows a
---dynamic loss scale is run again at the lower one. `gradients` maps an output's name to the gradient of an outside
---loss with respect to that output, as in PyTorch's `output.backward(gradient)`.
---@param batch table
---@param options? { update: boolean?, retry: boolean?, gradients: table? }
---@return ms.StepResult
function Trainer:step(batch, options)
  local o = options == nil and PLAIN_STEP or check.options("step", options, STEP)
  check_open(self, "step")
  batch = adjoints.join("step", batch, o.gradients)
  boundary(self)
  background.poll()
  restart.at_step(self.steps + 1)
  local executable, read = executable_for(self, "step", batch, "step")
  local optimizer = self.optimizer --[[@as ms.OptimizerState]]
  local hyper = optimizer:hyper { step = self.steps + 1, batch_size = read.rows, update = o.update }
  self.last_batch, self.last_feeds = feeds.whole(batch), read
  self.last_graph, self.has_gradients = executable.graph, false
  local _ <close> = not executable.has_run and compiling.advising(self, read, "step") or nil
  local result = run_step(self, executable, read, hyper)
  if o.retry and o.update then
    result = optimizer:retry(result, function()
      return run_step(self, executable, read, hyper)
    end)
  end
  self.has_gradients, executable.has_run = true, true
  if (result.found_inf or not finite.number(result.loss)) and not optimizer:blames_scale(result) then
    result.bad_feed = finite.bad_feed(read, self.mesh)
  end
  if o.update then
    self.steps, self.samples, self.updates = self.steps + 1, self.samples + (read.rows or 0), result.updates
    self.losses[self.steps], self.losses[self.steps - LOSSES_KEPT] = result.loss, nil
  end
  if o.update and not result.found_inf then -- a state that has overflowed would corrupt every later step
    read.carried:advance(executable.graph, result.skipped)
  end
  optimizer:after(result, hyper, result.bad_feed and finite.describe(result.bad_feed))
  if self.average and o.update and not result.skipped then
    self.average:advance()
  end
  return result
end

---What is wrong with the weights, if one is not finite or they give this batch a loss that is not. It costs a step's
---arithmetic, and changes only the gradients. Every rank calls it.
---@param batch? table without one, the weights are only read
---@return string? problem
function Trainer:diagnose(batch)
  guards.prepared(self, "diagnose")
  local name = finite.bad_weight(self)
  if name or not batch then
    return name and ("'%s' is not finite"):format(name)
  end
  local executable, read = executable_for(self, "diagnose", batch, "step")
  local result = run_step(self, executable, read, self.optimizer:hyper { step = self.steps + 1, update = false })
  if not result.empty and not finite.number(result.loss) then
    return "the weights give a loss that is not finite"
  end
end

---The loss, its count and the scalar outputs, with dropout off. It carries a state of its own, apart from training's.
---@param batch table
---@return { loss: number, count: integer }
function Trainer:evaluate(batch)
  local executable, read = executable_for(self, "evaluate", batch, "evaluate")
  local fetched = executable.job:run(read.carried.scope, self.arena, read.tensors, read.own, self.steps)
  read.carried:advance(executable.graph)
  return scalars.fill({}, executable.scalars, fetched)
end

---This Trainer with the moving averages for weights, to evaluate, predict, read and export with. It follows the steps,
---and ends with this one.
---@return ms.Trainer
function Trainer:averaged()
  check_open(self, "averaged")
  if not self.options.ema then
    check.fail "averaged: there is no average of the weights; give the Trainer ema = 0.999"
  end
  self.average = self.average or Average.new(self)
  self.loads:advance()
  return self.average:as_trainer(self)
end

---A key-value cache of `capacity` positions, for `predict`.
---@param capacity integer
---@return ms.History
function Trainer:cache(capacity)
  check_open(self, "cache")
  local cache = History.new(self, capacity)
  self.caches[cache] = true
  return cache
end

local PREDICT = { outputs = { "table" }, cache = { "table" }, blocks = { "boolean|table" } }

---The named outputs, with dropout off. They are whole on every rank, but ms.from_rows feeds give each its own rows.
---With `blocks`, each gets its own block: as of the ms.from_block feeds, or of a placement.
---@param batch table it may lack the feeds that those outputs do not read
---@param options? { outputs: string[]?, cache: ms.History?, blocks: boolean|table? }
---@return table<string, ms.Tensor>
function Trainer:predict(batch, options)
  local o = check.options("predict", options, PREDICT)
  local wanted = o.outputs
  for i = 1, wanted and math.max(#wanted, 1) or 0 do
    check.argument("predict", "each of outputs", wanted[i], "string")
  end
  local executable, read = executable_for(self, "predict", batch, "predict", wanted, o.cache, o.blocks)
  local outputs = {}
  for i, tensor in ipairs(executable.job:run(read.carried.scope, self.arena, read.tensors, read.own, self.steps)) do
    outputs[executable.names[i]] = tensor
  end
  if o.cache then
    read.carried:advance(executable.graph)
  end
  return outputs
end

local USE = { "string", choices = { "step", "evaluate", "predict" } }

---The program that this rank runs for such a batch, after all passes.
---@param batch table
---@param use? ms.Use "step" by default
---@return { ops: ms.Op[], update: ms.UpdateOp[]?, listing: string, [string]: any } lowered with its summary
function Trainer:lowered(batch, use)
  use = check.argument("lowered", "the use", use or "step", USE)
  local job = executable_for(self, "lowered", batch, use).job
  local lowered = job:summary()
  lowered.ops, lowered.listing = job:program()
  if self.stages then
    lowered.listing = lowered.listing .. "\n" .. self.stages:listing(lowered)
  end
  if use == "step" then
    local optimizer = self.optimizer --[[@as ms.OptimizerState]]
    lowered.update = outline.make(self, optimizer.settings, optimizer.parameters, lowered.sums_copies).ops
    lowered.listing = lowered.listing .. "\n" .. outline.listing(lowered.update)
    if optimizer.rule then
      lowered.listing = lowered.listing .. "\n" .. select(2, optimizer.rule.job:program())
    end
  end
  return lowered
end

---@param self ms.Trainer
---@param what string
---@return ms.OptimizerState
local function bound_optimizer(self, what)
  check_open(self, what)
  if not self.optimizer then
    local advice = self.options.optimizer and "call trainer:prepare(batch) first" or "give the Trainer one"
    check.fail("%s: there is no optimizer yet; %s", what, advice)
  end
  return self.optimizer
end

local RATE = { "number|function", min = 0, below = math.huge }

---Changes the rate or the weight decay from the next step on.
---@param settings { lr: number|function?, weight_decay: number|function? }
function Trainer:set(settings)
  check_open(self, "set")
  local rates = check.options("set", settings, { lr = RATE, weight_decay = RATE })
  if boundary.paused then -- a step would find ranks that differ, but that would be the script's, and end the job
    local values = ("%s and %s"):format(check.describe(rates.lr), check.describe(rates.weight_decay))
    core.handshake(0, core.hash(values), "calling trainer:set with " .. values, "every rank must set the same rates")
  end
  if self.optimizer or not self.options.optimizer then
    bound_optimizer(self, "set"):set(rates)
  end
  for name, value in pairs(rates) do
    self.settings[name] = value
  end
end

---LAMB's ratios in the latest update, by parameter. Every rank calls it.
---@return table<string, number|number[]> ratios a list for experts
function Trainer:trust_ratios()
  return bound_optimizer(self, "trust_ratios"):trust_ratios()
end

---Adds a save to a folder that holds no other run's, atomically. Every rank calls it.
---@param dir string
---@param options? ms.SaveOptions
---@return string? path of the save
function Trainer:save(dir, options)
  check_open(self, "save")
  return require("moonshard.checkpoint").save(dir, self, options)
end

---Resumes from a checkpoint, or takes the weights of another program's. It may come before `prepare`. Every rank calls
---it.
---@param from string|ms.Source
---@param options? ms.LoadOptions
---@return any extra
---@return string? path of what was loaded
function Trainer:load(from, options)
  check_open(self, "load")
  return require("moonshard.checkpoint").load(from, self, options)
end

---Its parameters as a Source. Every rank takes part in each read.
---@return ms.Source
function Trainer:source()
  guards.prepared(self, "source", true)
  return require("moonshard.checkpoint.live").new(self)
end

---Writes the model as a Hugging Face folder, its adapters as PEFT's, or its weights as one safetensors file. Every rank
---calls it.
---@param dir string which must be empty or absent
---@param options? ms.formats.ExportOptions
function Trainer:export(dir, options)
  guards.prepared(self, "export", true)
  require("moonshard.formats").export(self:source(), dir, options)
end

---@param options ms.TrainerOptions checked
---@return ms.Trainer
local function new(options)
  local scope, current = options.scope and core.share_scope(options.scope) or core.new_scope(), mesh.current()
  local self = setmetatable({
    steps = 0,
    updates = 0,
    samples = 0,
    losses = {},
    files = options.files,
    end_tokens = options.end_tokens,
    scope = scope,
    options = options,
    fp8 = options.fp8 and Fp8.new(scope, options.fp8 --[[@as ms.Fp8Options]]),
    mesh = current,
    store = Store.new(scope, current, options),
    stages = Stages.new(current.pp, options),
    graphs = {
      training = Cache.new(GRAPHS_PER_MODE),
      inference = Cache.new(GRAPHS_PER_MODE),
      alone = Cache.new(GRAPHS_PER_MODE),
    },
    carried = {},
    arena = core.new_arena(),
    caches = setmetatable({}, { __mode = "k" }),
    warned = {},
    settings = {},
    bytes_before = core.usage(),
    has_gradients = false,
    closed = false,
  }, Trainer)
  for _, use in ipairs(USE.choices) do
    self.carried[use] = Carried.new(self.fp8 and self.fp8.scope or scope, current)
  end
  self.loads = Loads.join(self)
  return self
end

-- What belongs to one model, and goes with it.
local MODEL_FIELDS = "scope store stages graphs carried arena caches optimizer average trained loads fp8"

---@param self ms.Trainer that has no parameters
---@param model function
local function use_model(self, model)
  self.options.model, self.stages = model, Stages.new(self.mesh.pp, self.options)
  for _, graphs in pairs(self.graphs) do
    graphs:close()
  end
end

---With no parameters made yet, the only values to keep are those of a load that is waiting for them.
---@param self ms.Trainer
---@param model function
---@param batch? table
---@return ms.Differences
local function set_unbuilt_model(self, model, batch)
  local old, load = self.options.model, self.loads:relax(self)
  use_model(self, model)
  if not (load and batch) then
    return { kept = {}, added = {}, removed = {}, reshaped = {} }
  end
  local _ <close> = setmetatable({}, {
    __close = function()
      if #self.store.specs == 0 then
        use_model(self, old)
        self.loads:relax(self)
      end
    end,
  })
  self:prepare(batch)
  return load.differences
end

---Swaps in another model. Parameters whose name and shape match keep their values and their optimizer's state, and the
---rest are listed. If the new model fails, the old one stays. Every rank calls it.
---@param model function
---@param batch? table to build it with; by default that of the latest step or `prepare`
---@return ms.Differences
function Trainer:set_model(model, batch)
  check_open(self, "set_model")
  check.argument("set_model", "the model", model, "function")
  if #self.store.specs == 0 then
    return set_unbuilt_model(self, model, batch)
  end
  guards.prepared(self, "set_model")
  batch = batch or self.last_batch or self.example
  if not batch then
    check.fail "set_model: this Trainer has taken no step; give a batch too, as in trainer:set_model(model, batch)"
  end
  local scope = self.loads:is_shared(self) and self.scope or nil -- else a new one, in which shapes may change
  local other <close> = new(setmetatable({ model = model, scope = scope }, { __index = self.options }))
  other.settings = self.settings
  local differences = require("moonshard.checkpoint.load").carry_over(self, other, batch)
  self.loads:leave(self)
  other.loads:leave(other)
  for field in MODEL_FIELDS:gmatch "%S+" do
    self[field], other[field] = other[field], self[field]
  end
  self.options.model, self.has_gradients, self.loads = model, false, Loads.join(self)
  return differences
end

---Frees the graphs, the optimizer's state, and the parameters unless another Trainer shares them.
function Trainer:close()
  if getmetatable(self) == Trainer and self.closed then
    return
  elseif getmetatable(self) ~= Trainer or building.frame.model then
    check_open(self, "close")
  elseif boundary.paused == self then
    check.fail "close: the paused script is about to step this Trainer"
  end
  self.closed, self.last_batch, self.last_feeds, self.last_graph, self.example = true, nil, nil, nil, nil
  self.loads:leave(self)
  for cache in pairs(self.caches) do
    cache:close()
  end
  for _, graphs in pairs(self.graphs) do
    graphs:close()
  end
  for _, carried in pairs(self.carried) do
    carried:close()
  end
  if self.average then
    self.average:close()
  end
  if self.optimizer then
    self.optimizer:close()
  end
  if self.fp8 then
    self.fp8:close()
  end
  self.arena:close()
  self.scope:close()
  Run.release(self) -- last, since it raises if a background save has failed
end
function Trainer:__close()
  if not self.lasting then
    self:close()
  end
end

check.entries(Trainer)

local OPTIONS = {
  model = { "function", required = true },
  optimizer = { "table" },
  micro_batch_size = { "integer", min = 1 },
  reproducible = { "boolean", false },
  dtype = { "string", "float32", choices = { "float32", "bfloat16", "float16" } },
  fp8 = { "boolean|table" },
  loss_scale = { "any" },
  ema = { "number", min = 0, below = 1 },
  shard_optimizer = { "boolean", false },
  shard_parameters = { "boolean|integer", false, min = 1 },
  trainable = { "function" },
  scope = { "scope" },
  schedule = { "string|function", choices = sorted.keys(schedules) },
  chunks = { "integer", min = 1, max = 1024 },
  recompute = { "string", choices = { "selective", "full" } },
  recompute_layers = { "integer", 1, min = 1, max = 1 << 30 },
  logit_bytes = { "integer", min = 1 },
  sequence_parallel = { "boolean", false },
  lora = { "table" },
  files = { "table", {} },
  end_tokens = { "table" },
  recipe = { "table" },
}

---Makes a Trainer, which runs a model on the mesh of ms.init and owns its parameters.
---@param given ms.TrainerOptions
---@return ms.Trainer
return function(given)
  local options = check.options("Trainer", given, OPTIONS)
  if options.optimizer and not options.optimizer.settings then
    check.fail "Trainer: the optimizer must come from ms.optim, as in ms.optim.adamw { lr = 1e-3 }"
  elseif options.ema and not options.optimizer then
    check.fail "Trainer: ema needs an optimizer; for a save's average, call trainer:load(path, { ema = true })"
  end
  for name, path in sorted.pairs(options.files) do
    check.argument("Trainer", "each name in files", name, "string")
    check.argument("Trainer", ("the path of '%s'"):format(name), path, "string")
  end
  for i = 1, options.end_tokens and math.max(#options.end_tokens, 1) or 0 do
    check.argument("Trainer", "each of end_tokens", options.end_tokens[i], { "integer", min = 0 })
  end
  if options.reproducible then
    options.micro_batch_size = options.micro_batch_size or REPRODUCIBLE_ROWS
  end
  options.fp8 = Fp8.options(options.fp8)
  options.lora = options.lora and require("moonshard.lora").options(options.lora)
  local trainer = new(options)
  trainer.lora_alpha = given.lora and given.lora.alpha
  if boundary.watcher then
    boundary.watcher(trainer)
  end
  return trainer
end
