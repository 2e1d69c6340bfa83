-- From parsed flags to the things that they describe. Call these after ms.init, since batch sizes depend on dp.
local ms = require "moonshard"

local setup = {}

---@param args table
---@return integer
local function global_batch_size(args)
  return args.global_batch_size or args.micro_batch_size * ms.mesh().dp.size
end

---A length that has an -iters and a -samples flag, in samples, which is what Megatron's scheduler counts.
---@param args table
---@param prefix string such as "lr_warmup"
---@return number?
local function in_samples(args, prefix)
  local iters = args[prefix .. "_iters"]
  return iters and iters * 1.0 * global_batch_size(args) or args[prefix .. "_samples"]
end

---The optimizer, with its rate and weight-decay schedules.
---@param args table
---@return table
function setup.optimizer(args)
  local total = in_samples(args, "train") --[[@as number]]
  local options = { clip = args.clip_grad, reduce_dtype = args.grad_reduce_in_bf16 and "bfloat16" or nil }
  options.lr = ms.schedules.decay {
    clock = "samples",
    style = args.lr_decay_style,
    lr = args.lr,
    min_lr = args.min_lr,
    init_lr = args.lr_warmup_init,
    total = in_samples(args, "lr_decay") or total,
    warmup = in_samples(args, "lr_warmup"),
    warmup_fraction = args.lr_warmup_fraction,
    tail = in_samples(args, "lr_wsd_decay"),
    tail_style = args.lr_wsd_decay_style,
  }
  options.weight_decay = args.weight_decay
  if args.weight_decay_incr_style ~= "constant" then
    options.weight_decay = ms.schedules.ramp {
      clock = "samples",
      style = args.weight_decay_incr_style,
      from = args.start_weight_decay,
      to = args.end_weight_decay,
      total = total,
    }
  end
  if args.optimizer == "sgd" then
    options.momentum = args.sgd_momentum
    return ms.optim.sgd(options)
  end
  options.beta1, options.beta2, options.epsilon = args.adam_beta1, args.adam_beta2, args.adam_eps
  return (args.optimizer == "lamb" and ms.optim.lamb or ms.optim.adamw)(options)
end

---@param args table
---@param model function
---@return ms.Trainer
function setup.trainer(args, model)
  local dynamic = {
    initial = args.initial_loss_scale,
    minimum = args.min_loss_scale,
    interval = args.loss_scale_window,
    hysteresis = args.hysteresis,
  }
  return ms.Trainer {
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
  }
end

---The options of training.run.
---@param args table
---@return ms.training.Plan
function setup.plan(args)
  local size, ramp = global_batch_size(args), args.rampup_batch_size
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
  }
end

return setup
