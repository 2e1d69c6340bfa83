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

---Sets `args.loaded`, or leaves it nil for a first launch.
---@param args table
function group.settle(args)
  for _, key in ipairs { "save_interval", "keep_last" } do
    if args[key] and not args.save then
      core.notice(("--%s does nothing without --save, so this run will not be saved"):format((key:gsub("_", "-"))))
    end
  end
  if args.override_opt_param_scheduler and args.use_checkpoint_opt_param_scheduler then
    check.fail "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler conflict; give one of them"
  elseif args.finetune and not args.load then
    check.fail "--finetune needs the weights to start from; give --load"
  end
  local saves_there = args.save and args.load and canonical(args.save) == canonical(args.load)
  if args.load and checkpoint.exists(args.load) then
    local source = checkpoint.open(args.load, { quiet = true }) --[[@as ms.SavedSource]]
    args.loaded = { kind = source.kind, path = source.path, model = source.model, files = source.files }
    args.loaded.schedule = source.kind == "moonshard" and source.state.schedule or nil
    source:close()
  elseif saves_there and not args.exit_on_missing_checkpoint then
    core.notice(("there is no checkpoint in '%s' yet, so this run starts fresh"):format(args.load))
  elseif args.load then
    local advice = saves_there and "--exit-on-missing-checkpoint forbids a fresh start" or "check --load"
    check.fail("%s; %s", folder.why_empty(args.load), advice)
  end
end

return group
