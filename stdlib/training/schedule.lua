-- The flags' rate and weight-decay schedules, as plain settings that a checkpoint can hold.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local duration = require "moonshard.training.duration"
local recipe = require "moonshard.training.recipe"
local schedules = require "moonshard.schedules"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"

local schedule = {}

---Lengths are in samples, which is what Megatron's scheduler counts.
---@param args table
---@return table<string, number|string> settings only those that have an effect
local function of_flags(args)
  local function in_samples(prefix)
    local iters = args[prefix .. "_iters"]
    return iters and duration.samples_in(args, iters) or args[prefix .. "_samples"]
  end
  local s = { lr = args.lr, lr_decay_style = args.lr_decay_style }
  local total = duration.of(args).samples or in_samples "train"
  s.lr_decay_samples = in_samples "lr_decay" or total
  s.lr_warmup_samples, s.lr_warmup_fraction = in_samples "lr_warmup", args.lr_warmup_fraction
  s.min_lr, s.lr_warmup_init = args.min_lr, args.lr_warmup_init
  if s.lr_decay_style == "WSD" then
    s.lr_wsd_decay_samples, s.lr_wsd_decay_style = in_samples "lr_wsd_decay", args.lr_wsd_decay_style
  end
  s.decoupled_lr, s.decoupled_min_lr = args.decoupled_lr, args.decoupled_min_lr
  local decay_steps = args.batch_stages and (args.lr_decay_iters or args.train_iters)
  if decay_steps and s.lr_warmup_fraction then -- a share of the steps, and the first ones are smaller
    s.lr_warmup_samples, s.lr_warmup_fraction = duration.samples_in(args, s.lr_warmup_fraction * decay_steps), nil
  end
  if decay_steps and s.lr_wsd_decay_samples then -- the last steps
    local before = duration.samples_in(args, math.max(decay_steps - args.lr_wsd_decay_iters, 0))
    s.lr_wsd_decay_samples = s.lr_decay_samples - before
  end
  s.weight_decay_incr_style = args.weight_decay_incr_style
  if s.weight_decay_incr_style == "constant" then
    s.weight_decay = args.weight_decay
  else
    s.start_weight_decay, s.end_weight_decay, s.train_samples = args.start_weight_decay, args.end_weight_decay, total
  end
  return s
end

---A line for each flag whose value has changed.
---@param saved table
---@param wanted table
---@param ignored? string a key
---@return string[]
local function differences(saved, wanted, ignored)
  local lines = {}
  for key in sorted.pairs(tables.merged(saved, wanted)) do
    if saved[key] ~= wanted[key] and key ~= ignored then
      lines[#lines + 1] = recipe.change(key, saved[key], wanted[key])
    end
  end
  return lines
end

local EXTEND = "give --override-opt_param-scheduler"

---@param settings table<string, any>
---@param samples integer
---@return boolean
local function has_ended(settings, samples)
  return settings.lr > 0 and samples >= settings.lr_decay_samples and schedule.rates(settings)(2, samples) == 0
end

---Megatron's rule: a resumed run has the saved schedule, unless a flag says which of the two holds.
---@param args table
---@return table<string, number|string> settings
function schedule.settle(args)
  local wanted, saved = of_flags(args), not (args.finetune or args.no_load_optim) and args.loaded
  saved = saved and saved.schedule
  local endless = wanted.lr_decay_style == "constant" and not wanted.lr_warmup_fraction -- so it may be made longer
  local lines = saved and differences(saved, wanted, endless and "lr_decay_samples" or nil) or {}
  if not saved or #lines == 0 then
    return wanted
  end
  local text = ("the schedule differs from that in '%s':\n  %s\n"):format(args.loaded.path, table.concat(lines, "\n  "))
  if not (args.override_opt_param_scheduler or args.use_checkpoint_opt_param_scheduler) then
    local advice = "samples are steps x --global-batch-size, and by default the decay ends at the last step. "
      .. "Give the same flags, or add one of these:\n"
      .. "  --override-opt_param-scheduler        to follow the new schedule, as when training for longer\n"
      .. "  --use-checkpoint-opt_param-scheduler  to keep the saved schedule\n"
      .. "  --finetune                            to start a new run from these weights"
    check.fail("%s%s", text, advice)
  elseif args.use_checkpoint_opt_param_scheduler and has_ended(saved, args.loaded.samples) then
    check.fail("%sthe saved schedule has ended at a learning rate of 0, so nothing would be learned; %s", text, EXTEND)
  end
  if args.override_opt_param_scheduler then
    ms.notice(text .. "following the flags")
    return wanted
  end
  local stalls = wanted.lr_decay_samples > saved.lr_decay_samples and has_ended(saved, saved.lr_decay_samples)
  local ending = (", whose rate is 0 after %.15g samples; to keep learning, %s"):format(saved.lr_decay_samples, EXTEND)
  ms.notice(text .. "following the checkpoint" .. (stalls and ending or ""))
  return saved
end

---@param s table<string, any> settings
---@param peak number
---@param floor number
---@return ms.Schedule
local function decay(s, peak, floor)
  return schedules.decay {
    clock = "samples",
    style = s.lr_decay_style,
    lr = peak,
    min_lr = floor,
    init_lr = s.lr_warmup_init,
    total = s.lr_decay_samples,
    warmup = s.lr_warmup_samples,
    warmup_fraction = s.lr_warmup_fraction,
    tail = s.lr_wsd_decay_samples,
    tail_style = s.lr_wsd_decay_style,
  }
end

---@param s table<string, any> settings
---@return ms.Rate lr
---@return ms.Rate weight_decay
---@return ms.Rate? decoupled_lr
function schedule.rates(s)
  return decay(s, s.lr, s.min_lr),
    s.weight_decay or schedules.ramp {
      clock = "samples",
      style = s.weight_decay_incr_style,
      from = s.start_weight_decay,
      to = s.end_weight_decay,
      total = s.train_samples,
    },
    s.decoupled_lr and decay(s, s.decoupled_lr, s.decoupled_min_lr or s.min_lr)
end

return schedule
