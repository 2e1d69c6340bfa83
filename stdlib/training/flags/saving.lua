-- The flags for checkpoints.
local check = require "moonshard.check"
local checkpoint = require "moonshard.checkpoint"
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local rules = require "moonshard.training.flags.rules"

local SWITCH, TEXT = rules.SWITCH, rules.TEXT

local group = {
  "Saving",
  { "--save", TEXT, "A folder for checkpoints: one at the end, and on SIGUSR1, SIGTERM or Ctrl-C" },
  { "--save-interval", rules.count(), "Steps between saves" },
  { "--keep-last", rules.count(), "Remove all but this many saves (keep all)" },
  { "--load", TEXT, "A Moonshard checkpoint to resume, or a Hugging Face or Megatron one to start from" },
  { "--finetune", SWITCH, "Take only the weights from --load, and start at step 1" },
  { "--pretrained-checkpoint", TEXT, "The weights to start from while --load has no checkpoint" },
  { "--exit-on-missing-checkpoint", SWITCH, "Never start afresh when --load is an empty --save" },
  { "--exit-interval", rules.count(), "Save and stop at each multiple of this step" },
  { "--exit-duration-in-mins", rules.positive(), "Save and stop after this long" },
  { "--override-opt-param-scheduler --override-opt_param-scheduler", SWITCH, "Resume with the flags' schedule" },
  { "--use-checkpoint-opt-param-scheduler --use-checkpoint-opt_param-scheduler", SWITCH, "Or with the saved one" },
}

---A path without links, dots or doubled slashes, whether or not its last parts exist.
---@param path string
---@return string
local function canonical(path)
  local real = core.real_path(path)
  local parent, name = path:match "^(.-)([^/]+)/*$"
  if real or not name or path == "." then
    return real or path
  end
  parent = canonical(parent == "" and "." or parent)
  return name == "." and parent or folder.join(parent, name)
end

---@param a? string
---@param b? string
---@return boolean
local function same_path(a, b)
  return a ~= nil and b ~= nil and canonical(a) == canonical(b)
end

---@param dir string
---@param save string
---@return boolean
local function holds(dir, save)
  for _, path in ipairs(folder.saves(dir)) do
    if same_path(path, save) then
      return true
    end
  end
  return false
end

local REQUEUED = "for a command that starts from a model and then resumes, give --pretrained-checkpoint MODEL, and "
  .. "one new folder as both --save and --load"

---Leaves in `args.load` what this launch reads, if anything, and in `args.finetune` whether only its weights.
---@param args table
local function choose_start(args)
  local pretrained, saves_there = args.pretrained_checkpoint, same_path(args.save, args.load)
  if args.finetune and not pretrained and not args.load then
    check.fail "--finetune needs the weights to start from; give --load"
  elseif args.finetune and not pretrained and saves_there then
    check.fail("--finetune would start again from its own saves at each launch, since --load is --save; %s", REQUEUED)
  elseif args.load and checkpoint.exists(args.load) then
    args.finetune = args.finetune and not pretrained
  elseif args.load and not saves_there then
    check.fail("%s; check --load", folder.why_empty(args.load))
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

---A forgotten --load must not cost the saves of the run that it was meant to resume.
---@param args table
local function check_earlier_saves(args)
  local kind, saves = folder.kind(args.save)
  if kind and not saves then
    check.fail("--save '%s' holds another program's model, which saves there would hide; %s", args.save, REQUEUED)
  end
  local from = args.loaded and not args.finetune and args.loaded.path
  if #folder.saves(args.save) == 0 or from and holds(args.save, from) then
    return
  end
  local text = ("'%s' holds saves that this run does not resume"):format(args.save)
  if args.keep_last then
    check.fail("%s, and --keep-last would remove them; resume them with --load, or choose another --save", text)
  end
  core.notice(text .. "; --load would resume the newest")
end

---Sets `args.loaded`, or leaves it nil for a first launch.
---@param args table
function group.settle(args)
  for _, key in ipairs { "save_interval", "keep_last", "exit_interval", "exit_duration_in_mins" } do
    if args[key] and not args.save then
      core.notice(("--%s has no --save, so this run will not be saved"):format((key:gsub("_", "-"))))
    end
  end
  if args.override_opt_param_scheduler and args.use_checkpoint_opt_param_scheduler then
    check.fail "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler conflict; give one of them"
  end
  args.parsed_at = core.time()
  choose_start(args)
  if args.load then
    local source <close> = checkpoint.open(args.load, { quiet = true }) --[[@as ms.SavedSource]]
    args.loaded = { kind = source.kind, path = source.path, model = source.model, files = source.files }
    args.loaded.end_tokens = source.end_tokens
    args.loaded.schedule = source.kind == "moonshard" and source.state.schedule or nil
  end
  if args.save then
    check_earlier_saves(args)
  end
end

return group
