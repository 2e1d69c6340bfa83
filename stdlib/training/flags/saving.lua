-- The flags for checkpoints.
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local checkpoint = require "moonshard.checkpoint"
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local frozen = require "moonshard.checkpoint.frozen"
local groups = require "moonshard.training.flags.groups"
local paths = require "moonshard.paths"
local recipe = require "moonshard.training.recipe"
local restart = require "moonshard.restart"
local rules = require "moonshard.training.flags.rules"
local tokenizer_files = require "moonshard.tokenizer.files"

local SWITCH = rules.SWITCH

local group = {
  "Checkpoints",
  neutral = true,
  { "--save", rules.PATH, "Folder for checkpoints, saved at the end and on SIGUSR1, SIGTERM, SIGHUP or Ctrl-C" },
  { "--save-interval", rules.count(), "Steps between checkpoints" },
  { "--async-save", SWITCH, "Write periodic checkpoints in the background, from a copy in host memory" },
  { "--keep-last", rules.count(), "Keep only this many of the run's newest checkpoints (all)" },
  { "--load", rules.PATH, "Checkpoint to resume, or model to start from: a folder, or a downloaded ORG/NAME" },
  { "--adapter", rules.PATH, "Folder with a PEFT adapter to merge into the loaded model before it is used" },
  { "--finetune", SWITCH, "Load only the weights from --load, and start at step 1" },
  { "--no-load-optim", SWITCH, "Resume at the saved step and sample, with a new optimizer and schedule" },
  { "--pretrained-checkpoint", rules.PATH, "Weights to start from if --load has no checkpoint yet" },
  { "--exit-on-missing-checkpoint", SWITCH, "Fail if --load is the --save folder and has no checkpoint yet" },
  { "--exit-interval", rules.count(), "Save and stop at each multiple of this step" },
  { "--exit-duration-in-mins", rules.positive(), "Save and stop after this long" },
  { "--override-opt-param-scheduler --override-opt_param-scheduler", SWITCH, "Resume with the flags' LR schedule" },
  { "--use-checkpoint-opt-param-scheduler --use-checkpoint-opt_param-scheduler", SWITCH, "Use the saved LR schedule" },
}

---@param a? string
---@param b? string
---@return boolean
local function same_path(a, b)
  return a ~= nil and b ~= nil and folder.canonical(a) == folder.canonical(b)
end

local MOST_DEPTH, SNIFFED_BYTES = 3, 4096

---A file that is neither text, such as a log, nor one that this command reads or writes.
---@param args table
---@param path string
---@param depth integer
---@return string? path
local function binary_file(args, path, depth)
  local about, name = core.stat(path) or {}, path:match "([^/]*)/*$"
  for _, value in pairs(depth > 1 and args or {}) do
    for _, own in ipairs(type(value) == "table" and value or { value }) do
      if type(own) == "string" and (same_path(own, path) or same_path(own, path:match "^(.+)%.%a+$")) then
        return nil
      end
    end
  end
  if about.kind == "file" and not name:find "^events%.out%.tfevents" then
    local file <close> = io.open(path, "rb")
    return file and (file:read(SNIFFED_BYTES) or ""):find "\0" and path or nil
  end
  local is_leftover = name:find "%.partial$" or frozen.is_name(name) -- of a job that was killed in its first save
  local descends = about.kind == "folder" and depth <= MOST_DEPTH and not is_leftover
  for _, member in ipairs(descends and core.list_folder(path) or {}) do
    local found = binary_file(args, paths.join(path, member), depth + 1)
    if found then
      return found
    end
  end
end

local REQUEUED = "to start from a model and resume on later launches, give --pretrained-checkpoint MODEL, and "
  .. "one new folder as both --save and --load"

---@param args table
---@param path string or a published model's name
---@return string path
local function published(args, path)
  local place = cache.resolve(path)
  local needs_tokenizer = not (args.tokenizer or args.vocab_file or paths.are_optional())
  if place ~= path and needs_tokenizer and not tokenizer_files.in_folder(place) then
    core.notice(("the cache has no tokenizer for '%s'; `moonshard download %s` may get one"):format(path, path))
  end
  return place
end

---Leaves in `args.load` what this launch reads, if anything, and in `args.finetune` whether only its weights.
---@param args table
local function choose_start(args)
  local pretrained, saves_there = args.pretrained_checkpoint, same_path(args.save, args.load)
  if args.load and not saves_there then -- a run's own folder never stands for a published model
    args.load = published(args, args.load)
  end
  local found = args.load and checkpoint.exists(args.load)
  pretrained = pretrained and not found and published(args, pretrained) or pretrained
  local stranger = saves_there and not found and binary_file(args, args.load, 1)
  if args.finetune and not pretrained and not args.load then
    check.fail "--finetune needs the weights to start from; give --load"
  elseif args.finetune and not pretrained and saves_there then
    check.fail("--finetune would start over at each launch, since --load and --save are the same; %s", REQUEUED)
  elseif found then
    args.finetune = args.finetune and not pretrained
  elseif args.load and not saves_there then
    check.fail("%s; check --load", folder.why_empty(args.load))
  elseif stranger then
    local message = "--load '%s' has no checkpoint that Moonshard can read, but it is not empty: '%s' may be part of "
      .. "one; for a fresh start, choose another folder"
    check.fail(message, args.load, stranger)
  elseif pretrained and not checkpoint.exists(pretrained) then
    check.fail("%s; check --pretrained-checkpoint", folder.why_empty(pretrained))
  elseif pretrained then
    args.load, args.finetune = pretrained, true
  elseif args.load and args.exit_on_missing_checkpoint then
    check.fail("%s; --exit-on-missing-checkpoint forbids a fresh start", folder.why_empty(args.load))
  elseif args.load then
    core.notice(("there is no checkpoint in '%s' yet, so this run starts fresh"):format(args.load))
    args.load = nil
  end
end

---An adapter changes the weights that a run starts from, so a run that is resumed has it already.
---@param args table
local function settle_adapter(args)
  local resumes = args.pretrained_checkpoint and not args.finetune
  if not args.load then
    check.fail "--adapter needs the model that it was trained on; give --load"
  elseif not args.pretrained_checkpoint and same_path(args.save, args.load) then
    check.fail("--adapter would be merged again at each launch, since --load and --save are the same; %s", REQUEUED)
  end
  args.first_adapter, args.adapter, args.finetune = args.adapter, not resumes and args.adapter or nil, not resumes
end

---@param args table
local function newest_save(args)
  return (folder.saves(args.save)[1] or ""):match "[^/]*$"
end

---Call it once --save is this run's. What a restart finds there beyond this was saved by its own job.
---@param args table
function group.note_claim(args)
  restart.remember("newest " .. folder.canonical(args.save), newest_save(args))
end

---Under --restarts, a run that has saved goes on from there, whatever it began with.
---@param args table
---@return boolean
local function resume_own_save(args)
  local at_claim = args.save and restart.recall("newest " .. folder.canonical(args.save))
  if not at_claim or newest_save(args) == at_claim then
    return false
  end
  args.load, args.finetune, args.no_load_optim, args.adapter = args.save, nil, nil, nil
  return true
end

---@param path string
---@param adapter? string
---@return table loaded what the other flags need to know of it
local function describe(path, adapter)
  local source <close> = checkpoint.open(path, { quiet = true, adapter = adapter }) --[[@as ms.SavedSource]]
  local loaded = { kind = source.kind, path = source.path, model = source.model, files = source.files }
  loaded.end_tokens, loaded.adapter = source.end_tokens, source.adapter or source.lora and source.lora.base_adapter
  if source.kind == "moonshard" and not adapter then
    loaded.steps, loaded.samples, loaded.run = source.steps, source.samples, source.run
    loaded.schedule, loaded.rates, loaded.recipe = source.state.schedule, source.state.rates, recipe.of_save(source)
  end
  return loaded
end

---Sets `args.loaded`, or leaves it nil for a first launch.
---@param args table
function group.settle(args)
  for _, key in ipairs(args.save and {} or { "save_interval", "async_save", "keep_last" }) do
    if args.given[key] then
      check.fail("%s needs --save, or nothing would be saved; add it", groups.spelled(key))
    end
  end
  for _, key in ipairs(args.save and {} or { "exit_interval", "exit_duration_in_mins" }) do
    if args[key] then
      core.notice(("%s is given without --save, so this run will stop without being saved"):format(groups.spelled(key)))
    end
  end
  if args.override_opt_param_scheduler and args.use_checkpoint_opt_param_scheduler then
    check.fail "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler conflict; give one of them"
  end
  args.parsed_at = core.time() - restart.elapsed
  if not resume_own_save(args) then
    choose_start(args)
  end
  if args.adapter then
    settle_adapter(args)
  end
  args.loaded = args.load and describe(args.load, args.adapter)
  local model = args.loaded and args.loaded.model
  if model and not model.vocabulary then
    local message = "'%s' holds a %s, and these flags are for models of text; give it to ms.models.load in a script"
    check.fail(message, args.load, model.family)
  end
  local kind, saves = nil, nil
  if args.save then
    kind, saves = folder.kind(args.save)
  end
  if kind and not saves then
    check.fail("--save '%s' holds another program's model, so it cannot take checkpoints; %s", args.save, REQUEUED)
  end
end

return group
