-- ms.checkpoint: saving and loading Trainers, and opening stored models of any kind.
local Live = require "moonshard.checkpoint.live"
local Load = require "moonshard.checkpoint.load"
local Run = require "moonshard.checkpoint.run"
local Saved = require "moonshard.checkpoint.saved"
local Writer = require "moonshard.checkpoint.writer"
local background = require "moonshard.checkpoint.background"
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local finite = require "moonshard.engine.finite"
local folder = require "moonshard.checkpoint.folder"
local frozen = require "moonshard.checkpoint.frozen"
local guards = require "moonshard.engine.guards"
local hf = require "moonshard.formats.hf"
local inner = require "moonshard.checkpoint.inner"
local json = require "moonshard.json"
local lora = require "moonshard.lora"
local mesh = require "moonshard.mesh"
local parts = require "moonshard.formats.parts"
local paths = require "moonshard.paths"
local scopes = require "moonshard.checkpoint.scopes"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"
local together = require "moonshard.together"

local checkpoint = {}

local ONLY = "trainer" -- the name of one that is saved by itself

---@param what string
---@param path any
local function check_path(what, path)
  core.need_files(what)
  if check.argument(what, "the path", path, "string") == "" then
    check.fail("%s: the path is empty", what)
  end
end

---@param what string
---@param given ms.Trainer|table<string, ms.Trainer>
---@return table<string, ms.Trainer>
local function by_name(what, given)
  local trainers = guards.is_trainer(given) and { [ONLY] = given } or given
  check.argument(what, "the Trainers", trainers, "table")
  for name, trainer in sorted.pairs(next(trainers) and trainers or { false }) do
    if not guards.is_trainer(trainer) or type(name) ~= "string" or name:find "/" then
      check.fail("%s: give a Trainer, or a table of them by name, such as { generator = g, critic = c }", what)
    end
    guards.open(trainer, what)
  end
  return trainers
end

---Adds a Trainer's tensors. A parameter that Trainers share is stored once.
---@param writer ms.Writer
---@param title string
---@param trainer ms.Trainer
---@param stored { scope: ms.Scope, key: string }[][] by parameter's name
local function add_trainer(writer, title, trainer, stored)
  local state, scope, optimizer = Live.state(trainer), trainer.scope, trainer.optimizer --[[@as ms.OptimizerState]]
  local moments = optimizer and optimizer:layout().moments
  for i, spec in ipairs(trainer.store.specs) do
    local others, value = stored[spec.name] or {}, nil
    for _, other in ipairs(others) do
      value = other.scope == scope and other.key or value
    end
    value = value or frozen.takes(trainer.options, spec) and writer:add_frozen(title, scope, spec.name) or nil
    local handle = optimizer and optimizer:has(spec.name) and optimizer.handle or nil
    local param = writer:add_param(title, scope, spec, handle, moments, value)
    local average = state.ema and trainer.average:part(spec.name)
    param.ema = average and writer:add(("%s/ema/%s"):format(title, spec.name), average)
    writer.trained[param.value] = writer.trained[param.value] or handle and spec.name
    others[#others + 1] = { scope = scope, key = param.value }
    param.late, state.params[i], stored[spec.name] = spec.late, param, others
  end
  for name, source in sorted.pairs(trainer.loads:unplaced(trainer)) do -- the model has not made these since its load
    local value = writer:add_from(("%s/value/%s"):format(title, name), source, name)
    table.insert(state.params, { name = name, value = value, late = true })
  end
  for i, spec in ipairs(trainer.carried.step.specs) do
    local key = writer:add(("%s/state/%s"):format(title, spec.name), trainer.carried.step:part(spec.name))
    state.carried[i] = { name = spec.name, value = key }
  end
  local maxima = trainer.fp8 and trainer.fp8:maxima(optimizer)
  if maxima then
    state.fp8 = { names = maxima.names, value = writer:add(title .. "/fp8/maxima", { tensor = maxima.values }) }
  end
  writer.manifest.trainers[title] = state
end

---The originals may have been in a save that `keep` removes.
---@param trainer ms.Trainer
---@param save string
local function use_saved_files(trainer, save)
  local copies = {}
  for name in pairs(trainer.files) do
    local copy = paths.join(save, name)
    copies[name] = core.stat(copy) and copy
  end
  trainer.files = copies
end

local SAVE = { extra = { "any" }, keep = { "integer", min = 1, max = 1 << 30 }, async = { "boolean", false } }

---@class ms.SaveOptions
---@field extra? any rank 0's is saved: numbers, strings, booleans, tensors and tables of them
---@field keep? integer remove all but this many of the run's newest saves there
---@field async? boolean return once the state is copied; a thread writes it, and a later step commits it

---Adds a save to a folder that holds no other run's, atomically. Every rank calls it.
---@param dir string
---@param given ms.Trainer|table<string, ms.Trainer> one, or several by name
---@param options? ms.SaveOptions
---@return string? path of the save; nil under `moonshard check`, which writes none
function checkpoint.save(dir, given, options)
  check_path("save", dir)
  local trainers, o, step, files = by_name("save", given), check.options("save", options, SAVE), 0, {}
  local runs, bad_weight = {}, nil
  background.wait() -- its commit moves the Trainers' files
  for _, trainer in sorted.pairs(trainers) do
    guards.prepared(trainer, "save")
    runs[#runs + 1], bad_weight = Run.of(trainer), bad_weight or not o.async and finite.bad_weight(trainer) or nil
    step = math.max(step, trainer.steps)
    for name, path in pairs(trainer.files) do
      files[name] = path
    end
  end
  local settings = { runs = runs, files = files, keep = o.keep, bad_weight = bad_weight, async = o.async }
  local saved_files = {}
  for _, trainer in pairs(trainers) do
    saved_files[trainer] = trainer.files
  end
  function settings.committed(path)
    for trainer, then_had in pairs(saved_files) do
      if trainer.files == then_had then
        use_saved_files(trainer, path)
      end
    end
  end
  return Writer.save(dir, step, settings, function(writer)
    local stored = {}
    for title, trainer in sorted.pairs(trainers) do
      add_trainer(writer, title, trainer, stored)
      writer.manifest.trainers[title].run = Run.of(trainer):advance()
    end
    writer:add_extra(o.extra)
  end)
end

---Takes the memory that background saves of these Trainers need, or raises now. Every rank calls it.
---@param given ms.Trainer|table<string, ms.Trainer>
function checkpoint.reserve(given)
  local writer, stored, runs = Writer.new(), {}, {}
  background.wait()
  for title, trainer in sorted.pairs(by_name("checkpoint.reserve", given)) do
    guards.prepared(trainer, "checkpoint.reserve")
    add_trainer(writer, title, trainer, stored)
    runs[#runs + 1] = Run.of(trainer)
  end
  writer:reserve(runs)
end

---Returns once any background save is committed, or raises its failure. Every rank calls it.
function checkpoint.wait()
  background.wait()
end

---Writes a Source as a checkpoint that has weights only. Every rank calls it.
---@param source ms.Source
---@param dir string
---@return string? path of the save
function checkpoint.write(source, dir)
  check.argument("checkpoint.write", "the source", source, "table")
  check_path("checkpoint.write", dir)
  local owner <close> = setmetatable({}, { __close = Run.release })
  local run = Run.of(source.kind == "trainer" and (source --[[@as ms.LiveSource]]).trainer or owner)
  return Writer.save(dir, 0, { runs = { run }, files = source.files or {} }, function(writer)
    local params = json.array()
    for i, name in ipairs(source.names) do
      params[i] = { name = name, value = writer:add_from(("%s/value/%s"):format(ONLY, name), source, name) }
    end
    writer.manifest.trainers[ONLY] = {
      model = source.model,
      inner = source.inner or nil,
      lora = source.lora or nil,
      end_tokens = source.end_tokens,
      params = params,
      run = run:advance(),
    }
  end)
end

---Tries a folder's saves from the newest on, and says so if it has to pass over any.
---@generic T
---@param dir string
---@param saves string[]
---@param try fun(path: string): T?, string? gives the damage if there is any
---@param quiet? boolean
---@return T
local function newest_whole(dir, saves, try, quiet)
  local damages = {}
  for i, path in ipairs(saves) do
    local result, damage = try(path)
    if result and i > 1 and not quiet then
      core.notice(("%s\nfalling back to the older save '%s'"):format(table.concat(damages, "\n"), path))
    end
    if result then
      return result
    end
    damages[i] = damage
  end
  if #saves > 1 then
    check.fail("none of the %d saves in '%s' is intact:\n  %s", #saves, dir, check.listed(damages, "\n  "))
  end
  return core.fail(damages[1])
end

---@class ms.OpenOptions
---@field name? string which Trainer, of several
---@field quiet? boolean no notice of a fallback to an older save
---@field adapter? string a folder with PEFT's adapter, to merge into the weights
---@field ema? boolean the moving average of the weights, in their place

local OPEN = { name = { "string" }, quiet = { "boolean" }, adapter = { "string" }, ema = { "boolean" } }

---Opens a Moonshard, Hugging Face or Megatron checkpoint for reading, in this process alone.
---@param path string
---@param options? ms.OpenOptions
---@return ms.Source
function checkpoint.open(path, options)
  check_path("checkpoint.open", path)
  path = cache.resolve(path)
  local o = check.options("checkpoint.open", options, OPEN)
  local kind, saves = folder.kind(path)
  if not kind then
    core.fail(folder.why_empty(path))
  end
  local source = saves and newest_whole(path, saves, function(save)
    return Saved.open(save, o.name)
  end, o.quiet) or require("moonshard.formats").open(path)
  if o.ema then
    Saved.use_average(source)
  end
  return o.adapter and hf.with_adapter(inner.view(source), o.adapter) or source
end

---Raises now unless all ranks can write to this folder, and see the same one. Given the Trainers that will save there,
---it also raises if the folder is another run's, and locks it for them. Every rank calls it.
---@param dir string
---@param given? ms.Trainer|table<string, ms.Trainer> after any load
function checkpoint.check_writable(dir, given)
  check_path("save", dir)
  local runs, texts = {}, {}
  for _, trainer in sorted.pairs(given and by_name("save", given) or {}) do
    runs[#runs + 1] = Run.of(trainer)
    runs[#runs].texts = texts
    for _, path in pairs(mesh.process.rank == 0 and trainer.files or {}) do
      local found, text = pcall(core.read_file, path)
      texts[path] = found and text or nil
    end
  end
  Writer.rehearse(dir, runs)
end

---Whether a path holds a checkpoint of any kind.
---@param path string
---@return boolean
function checkpoint.exists(path)
  check_path("checkpoint.exists", path)
  return folder.kind(path) ~= nil
end

---The paths of a folder's saves, the newest first.
---@param dir string
---@return string[]
function checkpoint.saves(dir)
  check_path("checkpoint.saves", dir)
  return folder.saves(dir)
end

---Sources from one save or foreign checkpoint. Rank 0 lists the saves, and the ranks share the checking of each, so
---that all settle on the same one before anything changes.
---@param path string
---@param wanted table<string, { name: string?, moments: boolean }> which saved Trainer, and whether its moments too
---@return table<string, ms.Source> sources by the same keys
local function open_together(path, wanted)
  local what, process, sources = ("loading '%s'"):format(path), mesh.process, {}
  background.wait()
  local saves = json.decode(together(what, function()
    local kind, found = "", nil
    if process.rank == 0 then
      kind, found = folder.kind(path)
    end
    return kind and json.encode(found or false) or check.fail("load: %s", folder.why_empty(path))
  end)[1])
  if not saves then
    together(what, function()
      for title in pairs(wanted) do
        sources[title] = require("moonshard.formats").open(path)
      end
    end)
    return sources
  end
  return newest_whole(path, saves, function(save)
    for _, damage in ipairs(together(what, function()
      for title, want in sorted.pairs(wanted) do
        local source, damage = Saved.open(save, want.name)
        sources[title], damage = source, damage or source:find_damage(want.moments, process.rank, process.size)
        if damage then
          return damage
        end
      end
    end)) do
      if damage ~= "" then
        return nil, damage
      end
    end
    return sources
  end) --[[@as table]]
end

local LOAD = {
  name = { "string" },
  strict = { "boolean", true },
  weights_only = { "boolean", false },
  optimizer = { "boolean", true },
  rates = { "boolean", true },
  loss_scale = { "boolean", true },
  grow = { "boolean", false },
  ema = { "boolean", false },
  adapter = { "string" },
}

---@class ms.LoadOptions
---@field name? string which Trainer to take, from a save of several
---@field strict? boolean false takes the parameters that fit, and lists the rest
---@field weights_only? boolean leave the step, the samples and the optimizer's state as they are
---@field optimizer? boolean false takes the step and the samples, and resets the moments and the schedules
---@field rates? boolean false ignores a rate or weight decay that `trainer:set` had changed
---@field loss_scale? boolean false starts a dynamic scale at its initial value
---@field adapter? string a folder with PEFT's adapter, to merge into the weights; only weights are taken then
---@field ema? boolean takes only weights: their moving average
---@field grow? boolean gives the token tables the rows that a built-in model's larger vocabulary needs

---@param source ms.Source
---@param trainer ms.Trainer
---@return ms.Source
local function grown(source, trainer)
  local model = require("moonshard.models.built").describe(trainer.options.model)
  if not (model and source.model) then
    check.fail "load: only the embeddings of a model from ms.models can grow"
  end
  return require "moonshard.formats.grown"(parts.precise(source), model.vocabulary)
end

---Whether a source has adapters of another rank than a Trainer's, or on other layers of a model from ms.models.
---@param source ms.Source
---@param trainer ms.Trainer
---@return boolean
local function has_other_adapters(source, trainer)
  local models, options = require "moonshard.models.built", trainer.options.lora --[[@as ms.LoraOptions]]
  local model, stored = models.describe(trainer.options.model), {}
  for _, name in ipairs(source.names) do
    if name:find "%.lora_a$" then
      local shape = source:describe(name).shape
      stored[name] = true
      if shape[#shape - 1] ~= options.rank then
        return true
      end
    end
  end
  if not (model and next(stored)) then
    return false
  end
  for _, parameter in ipairs(models.shapes(model, options)) do
    if parameter.name:find "%.lora_a$" and not stored[parameter.name] then
      return true
    end
    stored[parameter.name] = nil
  end
  return next(stored) ~= nil
end

---The source, with its adapters merged unless the Trainer takes them over.
---@param source ms.Source
---@param trainer ms.Trainer
---@param may_restart boolean whether the Trainer may start adapters of its own
---@return ms.Source
local function weights_for(source, trainer, may_restart)
  if trainer.options.lora and not (may_restart and has_other_adapters(source, trainer)) then
    return source
  elseif trainer.options.lora then
    local message = "the adapters of '%s' have another rank or other targets, so they are merged and new ones added"
    core.notice(message:format(source.path or "the source"))
  end
  return lora.merged(source)
end

---Stored adapters were trained at their scale, so it holds, and an alpha that says otherwise cannot.
---@param source ms.Source
---@param trainer ms.Trainer
local function check_lora_scale(source, trainer)
  for _, name in ipairs(trainer.lora_alpha and source.names or {}) do
    if name:find "%.lora_scale$" then
      local stored, rank = source:read(name), (trainer.options.lora --[[@as ms.LoraOptions]]).rank
      if core.item(stored) ~= core.item(core.tensor(trainer.lora_alpha / rank, stored.dtype)) then
        local message = "load: the adapters of '%s' are scaled by %g, which at rank %d is an alpha of %g, not %g; "
          .. "leave alpha (--lora-alpha) out, or start new adapters on an export of this model"
        check.fail(message, source.path, core.item(stored), rank, core.item(stored) * rank, trainer.lora_alpha)
      end
      return
    end
  end
end

---Loads the newest whole save of a folder, one save, a Hugging Face or Megatron checkpoint, or a Source. Every rank
---calls it.
---@param from string|ms.Source
---@param given ms.Trainer|table<string, ms.Trainer> one, or several by the names under which they were saved
---@param options? ms.LoadOptions
---@return any extra
---@return string? path of what was loaded
function checkpoint.load(from, given, options)
  local trainers, o, wanted, sources = by_name("load", given), check.options("load", options, LOAD), {}, {}
  for title, trainer in pairs(trainers) do
    local name, moments = o.name or not guards.is_trainer(given) and title or nil, trainer.options.optimizer ~= nil
    wanted[title], sources[title] = { name = name, moments = moments and not o.weights_only }, from
  end
  o.weights_only = o.weights_only or o.ema
  local owns = type(check.argument("load", "the checkpoint", from, "string|table")) == "string"
  if owns then
    check_path("load", from)
    sources = open_together(cache.resolve(from --[[@as string]]), wanted)
  elseif not (from.names and from.describe and from.read) then
    check.fail "load: give a path, or a source from ms.checkpoint.open or trainer:source"
  elseif o.ema then
    check.fail "load: ema is for a path; give it to ms.checkpoint.open, or load trainer:averaged():source()"
  end
  local loads, result, path = {}, nil, nil
  for title, trainer in sorted.pairs(trainers) do
    local source = sources[title] --[[@as ms.SavedSource]]
    path = source.path
    if o.ema then
      Saved.use_average(source)
    end
    if o.adapter then
      together(("reading the adapter '%s'"):format(o.adapter), function()
        source = hf.with_adapter(inner.view(source), o.adapter) --[[@as any]]
      end)
    end
    if source.kind == "trainer" and #trainer.store.specs == 0 then -- it would be read later, after it had moved on
      check.fail "load: another Trainer's parameters are copied at once; call trainer:prepare(batch) on this one first"
    end
    if #loads == 0 and getmetatable(source) == Saved then
      result = source:extra()
    end
    local state = not o.weights_only and getmetatable(source) == Saved and source.steps and source.state or nil
    local part = require("moonshard.models.built").describe(trainer.options.model) and inner.view(source) or source
    -- Adapters that the Trainer has made already may have been trained, and would count on top of the merged ones.
    local weights = weights_for(part, trainer, not state and o.strict and #trainer.store.specs == 0)
    if part ~= source and state and trainer.options.optimizer then
      local message = "load: the model of '%s' was trained inside another, as in dpo; resume with the same script, "
        .. "or take its weights with { weights_only = true } (--finetune)"
      check.fail(message, path)
    elseif weights ~= source and state and trainer.options.optimizer then
      local message = "load: '%s' was trained with LoRA, and this Trainer has none; give it the same adapters, or take "
        .. "the merged weights with { weights_only = true } (--finetune)"
      check.fail(message, path)
    end
    state = weights == source and state or nil
    if state and not o.optimizer then
      state = tables.merged(state)
      state.optimizer, state.rates = nil, nil
    elseif state and state.optimizer and not o.loss_scale then
      state.optimizer.loss_scale = nil
    end
    if o.grow then
      weights, state = grown(weights, trainer), nil
    end
    check_lora_scale(weights, trainer)
    loads[#loads + 1] = Load.new(trainer, weights, { state = state, strict = o.strict, owns = owns })
  end
  together("loading a checkpoint", function()
    for _, load in ipairs(loads) do
      load:start(o.rates)
    end
  end)
  for title, trainer in pairs(trainers) do
    if getmetatable(sources[title]) == Saved and not (o.weights_only or o.adapter) then
      Run.of(trainer):resume((sources[title] --[[@as ms.SavedSource]]).run)
    end
  end
  return result, path
end

---Adds a save of a hand-built program's scope to a folder, with the state of any DistributedFusedLamb. Every rank
---calls it.
---@param dir string
---@param scope ms.Scope
---@param options? ms.SaveOptions
---@return string? path of the save
function checkpoint.save_scope(dir, scope, options)
  check_path("save_scope", dir)
  local contents, o = scopes.contents("save_scope", scope), check.options("save_scope", options, SAVE)
  if o.async then
    check.fail "save_scope: only a Trainer can save in the background; leave async out"
  end
  scopes.check_alike(contents)
  local run = Run.of(scope)
  return Writer.save(dir, scopes.updates(contents), { runs = { run }, files = {}, keep = o.keep }, function(writer)
    scopes.add(writer, ONLY, contents)
    writer.manifest.trainers[ONLY].run = run:advance()
    writer:add_extra(o.extra)
  end)
end

---Loads what `save_scope` wrote into a scope in which the startup program has run. Every rank calls it.
---@param path string a folder of saves, or one
---@param scope ms.Scope
---@return any extra
---@return string path of the save
function checkpoint.load_scope(path, scope)
  check_path("load_scope", path)
  local contents = scopes.contents("load_scope", scope)
  local source <close> = open_together(path, { [ONLY] = { moments = true } })[ONLY] --[[@as ms.SavedSource]]
  if source.kind ~= "moonshard" then
    check.fail("load_scope: '%s' is not a Moonshard checkpoint; read it with ms.checkpoint.open", path)
  end
  together("loading a scope", function()
    scopes.fill(contents, source)
  end)
  Run.of(scope):resume(source.run)
  return source:extra(), source.path
end

---While the guard that this gives is open, Ctrl-C, SIGTERM and SIGHUP ask for a stop, as SIGUSR1 always does.
---@return any guard for a `<close>` variable
function checkpoint.stoppable()
  return core.stoppable()
end

---Whether a signal has asked any rank to stop since the last call. Every rank calls it.
---@return boolean
function checkpoint.stop_requested()
  return core.stop_requested()
end

return check.entries(checkpoint)
