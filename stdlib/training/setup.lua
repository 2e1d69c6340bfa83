-- From parsed flags to the things that they describe. Call `init` first, since batch sizes depend on dp.
local ms = require "moonshard.base"
local Run = require "moonshard.checkpoint.run"
local Trainer = require "moonshard.engine"
local Writer = require "moonshard.checkpoint.writer"
local check = require "moonshard.check"
local duration = require "moonshard.training.duration"
local fp8_flags = require "moonshard.training.flags.fp8"
local loop = require "moonshard.training.loop"
local optim = require "moonshard.optim"
local recipe = require "moonshard.training.recipe"
local restart = require "moonshard.restart"
local saving = require "moonshard.training.flags.saving"
local schedule = require "moonshard.training.schedule"
local tables = require "moonshard.tables"

local setup = {}

---A restart may have fewer ranks than the command asked for, and must take the same steps.
---@param args table
---@param mesh ms.Mesh
local function prepare_for_fewer_ranks(args, mesh)
  local ranks = restart.full_ranks()
  if ranks and ranks > mesh.world.size and not args.global_batch_size then
    args.global_batch_size = args.micro_batch_size * (ranks * mesh.dp.size // mesh.world.size)
  end
  restart.needs_multiple(mesh.model.size * (args.fsdp_size or 1))
end

---Calls ms.init with the flags' layout, seed and device. The run then takes its --save folder, before any long work.
---@param args table
---@return ms.Mesh
function setup.init(args)
  local options = {}
  for key in ("tp cp ep pp seed device attention tf32"):gmatch "%S+" do
    options[key] = args[key]
  end
  options.deadline = args.distributed_timeout_minutes and 60 * args.distributed_timeout_minutes
  local length = args.seq_length
  if length and (args.cp or 1) > length then
    check.fail("--cp %d is more than --seq-length %d; use --cp %d or less", args.cp, length, length)
  end
  local mesh, shards = ms.init(options), args.fsdp_size or 1
  prepare_for_fewer_ranks(args, mesh)
  if args.fsdp and mesh.dp_cp.size == 1 then
    ms.notice "--fsdp has nothing to shard over, since dp is 1"
  elseif args.use_distributed_optimizer and shards > 1 and shards < mesh.dp_cp.size then
    check.fail "--use-distributed-optimizer cannot shard the state further than --fsdp-size does; leave one out"
  end
  if args.save then
    local run = Run.of(args)
    if args.loaded and args.loaded.run and not args.finetune then
      run:resume(args.loaded.run)
    end
    Writer.rehearse(args.save, { run })
    saving.note_claim(args)
  end
  return mesh
end

---@param name string
---@return boolean
local function is_token_table(name)
  name = "." .. name:gsub("%.lora_[ab]$", "")
  return (name:find "%.tokens%.weight$" or name:find "%.head%.weight$") ~= nil
end

---The optimizer, with its rate and weight-decay schedules.
---@param args table
---@return table
function setup.optimizer(args)
  local options = { clip = args.clip_grad, reduce_dtype = args.grad_reduce_in_bf16 and "bfloat16" or nil }
  local settings = schedule.settle(args)
  options.lr, options.weight_decay, options.scaled_lr = schedule.rates(settings)
  options.scale_lr_cond = options.scaled_lr and is_token_table
  if args.optimizer == "sgd" then
    options.momentum = args.sgd_momentum
  else
    options.beta1, options.beta2, options.epsilon = args.adam_beta1, args.adam_beta2, args.adam_eps
  end
  if args.optimizer == "muon" then
    options.momentum, options.nesterov = args.muon_momentum, args.muon_nesterov == true
    options.iterations, options.coefficients = args.muon_num_ns_steps, args.muon_coefficient_type
    options.scale_mode, options.extra_scale = args.muon_scale_mode, args.muon_extra_scale_factor
  end
  local optimizer = optim[args.optimizer == "adam" and "adamw" or args.optimizer](options)
  optimizer.schedule = settings
  return optimizer
end

---@param args table
---@param trainer ms.Trainer
local function load(args, trainer)
  local resumes = args.resumed and not args.finetune and not ms.mesh().pretended
  local keeps_optimizer = true
  if resumes then
    local is_finished = loop.count_steps(setup.plan(args), args.loaded) <= args.loaded.steps
    recipe.compare(args, is_finished)
    keeps_optimizer = is_finished or not args.no_load_optim
    if not keeps_optimizer then
      ms.notice "--no-load-optim resets the optimizer state, the loss scale and the schedules, as in Megatron"
    end
    if not (is_finished or args.save or args.export or args.export_adapter) then
      ms.notice "without --save, what this run adds will not be kept"
    end
  end
  local _, path = trainer:load(args.load, {
    weights_only = args.finetune,
    adapter = args.adapter,
    grow = args.pretrained and args.grown,
    optimizer = keeps_optimizer,
    rates = not args.override_opt_param_scheduler,
    loss_scale = not recipe.is_changed(args, "initial_loss_scale"),
  })
  local message = trainer.steps > 0 and "resuming '%s' after step %d (%d samples)" or "starting from '%s'"
  ms.print(message:format(path, trainer.steps, trainer.samples))
  for name, rate in ms.sorted_pairs(resumes and trainer.settings or {}) do
    local notice = "%s stays at %g, as trainer:set left it; --override-opt_param-scheduler goes back to the flags"
    ms.notice(notice:format(name, rate))
  end
end

---New tokens can be learned only by training their rows.
---@param lora ms.LoraOptions
---@return ms.LoraOptions
local function with_token_tables(lora)
  local options = tables.merged(lora)
  function options.trainable(name)
    return name:find "^tokens%." or name:find "^head%." or lora.trainable and lora.trainable(name)
  end
  return options
end

---The dtype of the flags.
---@param args table
---@return string
function setup.dtype(args)
  if args.bf16 then
    return "bfloat16"
  end
  return args.fp16 and "float16" or "float32"
end

---@param args table
local function advise_reproducible(args)
  local size, dp = duration.batch_size(args), ms.mesh().dp.size
  local microbatches = -(-size // args.micro_batch_size)
  if not args.global_batch_size then
    ms.notice(("the batch size depends on dp; give --global-batch-size %d to reproduce this run"):format(size))
  elseif microbatches < dp then
    local message = "only %d of %d dp ranks get rows, since --reproducible gives each whole microbatches; lower "
      .. "--micro-batch-size"
    ms.notice(message:format(microbatches, dp))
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
    reproducible = args.reproducible,
    ema = args.ema_decay,
    dtype = setup.dtype(args),
    fp8 = fp8_flags.options(args),
    loss_scale = args.loss_scale or args.fp16 and dynamic or nil,
    shard_optimizer = args.use_distributed_optimizer,
    shard_parameters = args.fsdp_size or args.fsdp,
    schedule = args.schedule,
    chunks = args.vpp,
    sequence_parallel = args.sequence_parallel,
    recompute = args.recompute_granularity,
    recompute_layers = args.recompute_num_layers,
    files = args.tokenizer_files,
    end_tokens = args.end_tokens,
    recipe = recipe.of(args),
  }
  options = tables.merged(options, more or {})
  if options.lora and args.grown then
    options.lora = with_token_tables(options.lora)
  end
  if args.reproducible then
    advise_reproducible(args)
  end
  local trainer = Trainer(options)
  Run.hand_over(args, trainer)
  if args.brings_weights and not args.resumed then
    ms.print(("starting from '%s'"):format(args.loaded.path))
  elseif args.loaded then
    load(args, trainer)
  end
  return trainer
end

---The options of training.run.
---@param args table
---@return ms.training.Plan
function setup.plan(args)
  local total, minutes = duration.of(args), args.exit_duration_in_mins
  local trace = args.tensorboard_dir and args.tensorboard_dir .. "/trace.json"
  return {
    steps = total.steps,
    samples = total.samples,
    drop_last = total.drop_last,
    batch_size = duration.batch_size(args),
    rampup = duration.rampup(args),
    log_interval = args.log_interval,
    eval_interval = args.eval_interval,
    eval_batches = args.eval_iters,
    metrics = args.metrics,
    tensorboard = args.tensorboard_dir,
    timing = args.timing_log_level > 0,
    profile = args.profile and { first = args.profile_step_start + 1, last = args.profile_step_end, trace = trace }
      or nil,
    save = args.save,
    save_interval = args.save_interval,
    async_save = args.async_save,
    keep = args.keep_last,
    exit_interval = args.exit_interval,
    exit_seconds = minutes and math.max(60 * minutes - (ms.time() - args.parsed_at), 0), -- reading the data counts
  }
end

return setup
