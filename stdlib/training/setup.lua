-- From parsed flags to the things that they describe. Call `init` first, since batch sizes depend on dp.
local ms = require "moonshard"
local schedule = require "moonshard.training.schedule"

local setup = {}

---Calls ms.init with the flags' layout, seed and device.
---@param args table
---@return ms.Mesh
function setup.init(args)
  local options = {}
  for key in ("tp pp seed device attention tf32"):gmatch "%S+" do
    options[key] = args[key]
  end
  return ms.init(options)
end

---Samples in a step.
---@param args table
---@return integer
function setup.global_batch_size(args)
  return args.global_batch_size or args.micro_batch_size * ms.mesh().dp.size
end

---The optimizer, with its rate and weight-decay schedules.
---@param args table
---@return table
function setup.optimizer(args)
  local options = { clip = args.clip_grad, reduce_dtype = args.grad_reduce_in_bf16 and "bfloat16" or nil }
  local settings = schedule.settle(args, setup.global_batch_size(args))
  options.lr, options.weight_decay = schedule.rates(settings)
  if args.optimizer == "sgd" then
    options.momentum = args.sgd_momentum
  else
    options.momentum = args.optimizer == "muon" and args.muon_momentum or nil
    options.beta1, options.beta2, options.epsilon = args.adam_beta1, args.adam_beta2, args.adam_eps
  end
  local optimizer = ms.optim[args.optimizer == "adam" and "adamw" or args.optimizer](options)
  optimizer.schedule = settings
  return optimizer
end

-- The flags that a resumed run needs again to go on as it would have, beside the model's and the schedule's.
local RECORDED = [[data_path data_weights split seq_length no_shuffle json_keys pair_keys reset_attention_mask
  reset_position_ids eod_mask_loss rampup_batch_size bf16 fp16 clip_grad adam_beta1 adam_beta2 adam_eps sgd_momentum]]
local OF_A_FAMILY = {
  bert = "mask_prob short_seq_prob",
  t5 = "mask_prob mean_span_length",
  rnn = "persist_state",
  xl = "mem_length",
}

---@param args table
---@return table<string, number|string|boolean> flags
local function recorded(args)
  local flags = { global_batch_size = setup.global_batch_size(args) } ---@type table<string, any>
  for key in (RECORDED .. " " .. (OF_A_FAMILY[args.model] or "")):gmatch "%S+" do
    flags[key] = type(args[key]) == "table" and table.concat(args[key], " ") or args[key] or nil
  end
  return flags
end

---@param args table
---@param trainer ms.Trainer
local function load(args, trainer)
  local options = { weights_only = args.finetune, rates = not args.override_opt_param_scheduler }
  local extra, path = trainer:load(args.load, options)
  local message = trainer.steps > 0 and "resuming '%s' after step %d (%d samples)" or "starting from '%s'"
  ms.print(message:format(path, trainer.steps, trainer.samples))
  local flags = trainer.steps > 0 and type(extra) == "table" and extra.flags
  local lines = type(flags) == "table" and schedule.differences(flags, recorded(args)) or {}
  if #lines > 0 then
    ms.notice(("this run differs from the one that it resumes:\n  %s"):format(table.concat(lines, "\n  ")))
  end
end

---The Trainer of the flags, with what --load names.
---@param args table
---@param model function
---@param more? table further options of ms.Trainer
---@return ms.Trainer
function setup.trainer(args, model, more)
  local dynamic = {
    initial = args.initial_loss_scale,
    minimum = args.min_loss_scale,
    interval = args.loss_scale_window,
    hysteresis = args.hysteresis,
  }
  local options = {
    model = model,
    optimizer = setup.optimizer(args),
    micro_batch_size = args.micro_batch_size,
    dtype = args.bf16 and "bfloat16" or args.fp16 and "float16" or "float32",
    loss_scale = args.loss_scale or args.fp16 and dynamic or nil,
    shard_optimizer = args.use_distributed_optimizer,
    schedule = args.schedule,
    chunks = args.vpp,
    sequence_parallel = args.sequence_parallel,
    recompute = args.recompute_granularity,
    recompute_layers = args.recompute_num_layers,
    files = args.tokenizer_files,
    end_tokens = args.end_tokens,
  }
  for name, value in pairs(more or {}) do
    options[name] = value
  end
  local trainer = ms.Trainer(options)
  if args.loaded then
    load(args, trainer)
  end
  return trainer
end

---The options of training.run.
---@param args table
---@return ms.training.Plan
function setup.plan(args)
  local size, ramp, minutes = setup.global_batch_size(args), args.rampup_batch_size, args.exit_duration_in_mins
  local rampup = ramp and { start = ramp[1], increment = ramp[2], samples = ramp[3], size = size }
  return {
    steps = args.train_iters,
    samples = args.train_samples,
    batch_size = size,
    rampup = rampup and ms.schedules.batch_rampup(rampup),
    log_interval = args.log_interval,
    eval_interval = args.eval_interval,
    eval_batches = args.eval_iters,
    metrics = args.metrics,
    tensorboard = args.tensorboard_dir,
    timing = args.timing_log_level > 0,
    save = args.save,
    save_interval = args.save_interval,
    keep = args.keep_last,
    extra = { flags = recorded(args) },
    exit_interval = args.exit_interval,
    exit_seconds = minutes and math.max(60 * minutes - (ms.time() - args.parsed_at), 0), -- reading the data counts
  }
end

return setup
