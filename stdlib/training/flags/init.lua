-- Megatron's command line, with its meanings and defaults. Flags that it requires default to a small model.
local batches = require "moonshard.training.flags.batches"
local check = require "moonshard.check"
local core = require "moonshard.core"
local groups = require "moonshard.training.flags.groups"
local habits = require "moonshard.training.flags.habits"
local kinds = require "moonshard.training.flags.model"
local mesh = require "moonshard.mesh"
local model = require "moonshard.training.model"
local reader = require "moonshard.training.flags.reader"
local recipe = require "moonshard.training.recipe"
local refused = require "moonshard.training.flags.refused"
local rules = require "moonshard.training.flags.rules"
local saving = require "moonshard.training.flags.saving"
local schedules = require "moonshard.pipeline.schedules"
local skipped = require "moonshard.training.flags.skipped"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"

local flags = {}

local count, amount, positive = rules.count, rules.amount, rules.positive
local fraction, choice = rules.fraction, rules.choice
local SWITCH, TEXT = rules.SWITCH, rules.TEXT
local spelled = groups.spelled

---@param optimizers string
---@param flag ms.training.Flag
---@return ms.training.Flag
local function read_by(optimizers, flag)
  flag.only_for = optimizers
  return flag
end

---@param flag ms.training.Flag
---@return ms.training.Flag
local function muon(flag)
  flag.derive = rules.from_save
  return read_by("muon", flag)
end

---The rate for a new model would undo what a loaded one has learned.
---@param args table
---@return number?
local function gentle_rate(args)
  return args.pretrained and 5e-5 or nil
end

local ADAM = "adam lamb muon"

-- Those that follow the model's. A group may have `settle(args)`, which checks its flags together.
local GROUPS = {
  batches,
  {
    "Optimizer",
    { "--optimizer", choice("adam", "lamb", "sgd", "muon"), "Optimizer; adam is AdamW", derive = rules.from_save },
    { "--clip-grad", amount(1.0), "Clip the global gradient norm to this; 0 turns it off" },
    { "--ema-decay", fraction(), "Validate and export an EMA of the weights", derive = rules.from_save },
    read_by(ADAM, { "--adam-beta1", fraction(0.9), "Adam's beta1; also for lamb, and for muon's Adam parameters" }),
    read_by(ADAM, { "--adam-beta2", fraction(0.999), "Adam's beta2; also for lamb and muon" }),
    read_by(ADAM, { "--adam-eps", positive(1e-8), "Adam's epsilon; also for lamb and muon" }),
    read_by("sgd", { "--sgd-momentum", fraction(0.9), "Momentum of sgd" }),
    muon { "--muon-momentum", fraction(0.9), "Momentum of muon" },
    muon { "--muon-nesterov --muon-use-nesterov", SWITCH, "Use Nesterov momentum in muon" },
    muon { "--muon-num-ns-steps", { "integer", 5, min = 1, max = 100 }, "Newton-Schulz iterations" },
    muon { "--muon-coefficient-type", choice("quintic", "simple"), "Newton-Schulz coefficients" },
    muon { "--muon-scale-mode", choice("spectral", "unit_rms_norm", "shape_scaling"), "Update scaling by shape" },
    muon { "--muon-extra-scale-factor", positive(1), "Scales muon's updates; 0.2 matches Adam's size" },
  },
  {
    "Weight decay",
    in_schedule = true,
    { "--weight-decay", amount(0.01), "Weight decay; not applied to biases and norms" },
    { "--weight-decay-incr-style", choice("constant", "linear", "cosine"), "Schedule of the weight decay" },
    { "--start-weight-decay", amount(), "Initial weight decay of a linear or cosine schedule" },
    { "--end-weight-decay", amount(), "Final weight decay of a linear or cosine schedule" },
  },
  {
    "Learning rate",
    in_schedule = true,
    {
      "--lr",
      amount(1e-3),
      "Peak learning rate",
      derive = gentle_rate,
      shown = "1e-3; 5e-5 for a loaded model",
      if_loaded = "5e-5",
    },
    { "--min-lr", amount(0), "Learning rate at the end of the decay" },
    { "--decoupled-lr", amount(), "Peak learning rate of the embedding and the output layer (--lr)" },
    { "--decoupled-min-lr", amount(), "Final learning rate of the embedding and the output layer (--min-lr)" },
    { "--lr-decay-style", choice("linear", "cosine", "constant", "inverse-square-root", "WSD"), "Decay schedule" },
    { "--lr-decay-iters", count(), "Step at which the decay ends (the last)" },
    { "--lr-decay-samples", count(), "Sample at which the decay ends, with --train-samples" },
    { "--lr-warmup-iters", count(nil, 0), "Steps of warm-up (0)" },
    { "--lr-warmup-samples", count(nil, 0), "Samples of warm-up, with --train-samples" },
    { "--lr-warmup-fraction", fraction(), "Warm-up as a fraction of the steps up to the decay's end" },
    { "--lr-warmup-init", amount(0), "Learning rate at the start of the warm-up" },
    { "--lr-wsd-decay-style", choice("exponential", "linear", "cosine", "minus_sqrt"), "Shape of WSD's final decay" },
    { "--lr-wsd-decay-iters", count(), "Steps in WSD's final decay" },
    { "--lr-wsd-decay-samples", count(), "Samples in WSD's final decay, with --train-samples" },
  },
  {
    "Precision",
    { "--bf16", SWITCH, "Train in bfloat16, with float32 master weights" },
    { "--fp16", SWITCH, "Train in float16, with float32 master weights and a loss scale" },
    { "--tf32", SWITCH, "Allow TF32 in a GPU's float32 matrix multiplications" },
    { "--loss-scale", positive(), "Static loss scale (dynamic with --fp16)" },
    { "--initial-loss-scale", positive(1 << 32), "Initial value of the dynamic loss scale" },
    { "--min-loss-scale", positive(1), "Minimum of the dynamic loss scale" },
    { "--loss-scale-window", count(1000), "Steps without overflow before the loss scale doubles" },
    { "--hysteresis", count(2), "Overflows before the loss scale halves" },
    { "--grad-reduce-in-bf16", SWITCH, "Reduce gradients across ranks in bfloat16" },
  },
  (require "moonshard.training.flags.fp8"),
  {
    "Parallelism and device",
    neutral = true,
    { "--tp --tensor-model-parallel-size", count(1), "Tensor parallel size; data parallel, dp, takes the rest" },
    { "--cp --context-parallel-size", count(1), "Context parallel size: ranks that split each sequence" },
    { "--ep --expert-model-parallel-size", count(1), "Expert parallel size, which must divide dp" },
    { "--pp --pipeline-model-parallel-size", count(1), "Pipeline parallel size" },
    { "--vpp", count(), "Virtual pipeline stages on each rank (1; 2 for zb-v)" },
    { "--num-layers-per-virtual-pipeline-stage", count(), "Layers in each virtual stage, instead of --vpp" },
    { "--schedule", { "string", choices = sorted.keys(schedules) }, "Schedule (1f1b; interleaved with --vpp)" },
    { "--pipeline-model-parallel-split-rank", count(), "The decoder's first stage, in an encoder-decoder model" },
    { "--sequence-parallel", SWITCH, "Split the activations outside attention and the MLP by sequence over tp" },
    { "--use-distributed-optimizer", SWITCH, "Shard the optimizer state over dp, as ZeRO-1 does" },
    { "--fsdp", SWITCH, "Shard the weights, gradients and optimizer state over dp" },
    { "--fsdp-size", count(), "Like --fsdp, but shard within groups of N ranks and replicate across them" },
    { "--distributed-timeout-minutes", positive(), "How long a rank may wait for another (the run's --deadline)" },
    { "--device", choice("auto", "cpu", "cuda"), "Device to run on; MOONSHARD_DEVICE changes the default" },
    { "--attention", choice("auto", "tiled", "fused", "plain"), "Attention kernel on a GPU; tiled is deterministic" },
  },
  {
    "Recomputation",
    neutral = true,
    { "--recompute-granularity", { "string", choices = { "selective", "full" } }, "Activation checkpointing" },
    { "--recompute-num-layers --checkpoint-num-layers", count(), "With full, layers per saved input (1)" },
    { "--recompute-method", choice "uniform", "How recomputed layers are grouped" },
    { "--recompute-activations", SWITCH, "The same as --recompute-granularity selective" },
    { "--checkpoint-activations", SWITCH, "The same as --recompute-granularity full" },
  },
  require "moonshard.training.flags.data",
  (require "moonshard.training.flags.reports"),
}

local OF_THE_PROGRAM = " -n --threads --deadline --listen --steps --hardware --search --json --html "
  .. "--restarts --min-ranks --hosts "

---@param args table
---@param a string
---@param b string
local function exclusive(args, a, b)
  if args[a] and args[b] then
    check.fail("%s and %s conflict; give one of them", spelled(a), spelled(b))
  end
end

---A run is measured in steps or in samples throughout.
---@param args table
local function check_length(args)
  if not args.given.train_iters and (args.epochs or args.train_samples) then
    args.train_iters = nil -- the script's default
  end
  exclusive(args, "train_iters", "train_samples")
  exclusive(args, "epochs", "train_iters")
  exclusive(args, "epochs", "train_samples")
  local unit, other = "iters", "samples"
  if args.train_samples then
    unit, other = other, unit
  else
    args.defaulted.train_iters = not (args.train_iters or args.epochs)
    -- --epochs has no end until there is data.
    args.train_iters = args.train_iters or args.epochs and math.maxinteger or batches.DEFAULT_ITERS
  end
  for _, key in ipairs { "lr_decay_", "lr_warmup_", "lr_wsd_decay_" } do
    if args[key .. other] then
      local flag = spelled(key)
      check.fail("%s%s needs --train-%s; with --train-%s use %s%s", flag, other, other, unit, flag, unit)
    end
  end
  if args.rampup_batch_size and unit == "iters" then
    check.fail "--rampup-batch-size needs a run that is measured in samples; give --train-samples"
  end

  local warmup = "lr_warmup_" .. unit
  local decay = args["lr_decay_" .. unit] and "lr_decay_" .. unit or "train_" .. unit
  args[warmup] = args[warmup] ~= 0 and args[warmup] or nil
  if args.given[warmup] and not args.given.lr_warmup_fraction then
    args.lr_warmup_fraction = nil -- the script's default
  end
  exclusive(args, warmup, "lr_warmup_fraction")
  if args[warmup] and args[warmup] >= args[decay] then
    local message = "%s %d is not below %s %d, where the decay ends; shorten the warm-up"
    check.fail(message, spelled(warmup), args[warmup], spelled(decay), args[decay])
  elseif (args.lr_decay_style == "WSD") ~= (args["lr_wsd_decay_" .. unit] ~= nil) then
    check.fail("--lr-decay-style WSD and --lr-wsd-decay-%s go together; give both or neither", unit)
  end
end

---@param args table
local function check_together(args)
  exclusive(args, "bf16", "fp16")
  for _, pair in ipairs {
    { "min_lr", "lr" },
    { "lr_warmup_init", "lr" },
    { args.decoupled_min_lr and "decoupled_min_lr" or "min_lr", "decoupled_lr" },
    { "lr_warmup_init", "decoupled_lr" },
    { "start_weight_decay", "end_weight_decay" },
    { "min_loss_scale", "initial_loss_scale" },
  } do
    local low, high = args[pair[1]], args[pair[2]]
    if low and high and low > high then
      check.fail("%s %s is above %s %s; lower one or raise the other", spelled(pair[1]), low, spelled(pair[2]), high)
    end
  end
  if args.decoupled_min_lr and not args.decoupled_lr then
    check.fail "--decoupled-min-lr has no effect without --decoupled-lr; add it, or leave this out"
  end
  local rises = args.weight_decay_incr_style ~= "constant"
  if rises ~= (args.start_weight_decay ~= nil) or rises ~= (args.end_weight_decay ~= nil) then
    check.fail "--weight-decay-incr-style linear or cosine, --start-weight-decay and --end-weight-decay go together"
  end
end

---A typed flag that nothing reads would leave its user with another run than they think.
---@param args table
local function check_unread(args)
  for key, flag in groups.each(GROUPS) do
    if args.given[key] and flag.only_for and not flag.only_for:find(args.optimizer, 1, true) then
      check.fail("%s has no effect with --optimizer %s; leave it out, or choose another", spelled(key), args.optimizer)
    end
  end
  for _, key in ipairs { "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis" } do
    if args.given[key] and (args.loss_scale or not args.fp16) then -- Megatron's commands often have them
      core.notice(("%s is skipped, since only --fp16 without --loss-scale has a dynamic scale"):format(spelled(key)))
    end
  end
end

---Settles `vpp`.
---@param args table
local function check_pipeline(args)
  local per_stage, split = args.num_layers_per_virtual_pipeline_stage, args.pipeline_model_parallel_split_rank
  local decoder_layers = args.model == "t5" and (args.decoder_num_layers or args.num_layers) or 0
  local layers = args.num_layers + decoder_layers
  exclusive(args, "vpp", "num_layers_per_virtual_pipeline_stage")
  if per_stage and (per_stage > layers or layers % (args.pp * per_stage) ~= 0) then
    local message = "--num-layers %d is not a multiple of --pp %d x --num-layers-per-virtual-pipeline-stage %d; "
      .. "change one of them, or use --vpp, which allows uneven stages"
    check.fail(message, layers, args.pp, per_stage)
  end
  if per_stage then
    args.vpp = layers // (args.pp * per_stage)
  elseif not args.vpp then
    args.vpp = args.schedule == "zb-v" and 2 or 1
  end
  if args.pp > 1 and layers // args.pp < args.vpp then
    local message = "--num-layers %d cannot fill --pp %d x --vpp %d stages; add layers, or use fewer stages"
    check.fail(message, layers, args.pp, args.vpp)
  end
  local lowest, highest = args.pp - decoder_layers, math.min(args.pp - 1, args.num_layers)
  if split and (args.vpp > 1 or split < lowest or split > highest) then
    local message = "--pipeline-model-parallel-split-rank %d must leave the encoder's %d layers and the decoder's %d "
      .. "some of the --pp %d stages each, and a layer for each stage; it takes no --vpp"
    check.fail(message, split, args.num_layers, decoder_layers, args.pp)
  end
end

---Settles `recompute_granularity`.
---@param args table
local function check_recomputation(args)
  for _, alias in ipairs { { "recompute_activations", "selective" }, { "checkpoint_activations", "full" } } do
    local key, granularity = table.unpack(alias)
    if args[key] and (args.recompute_granularity or granularity) ~= granularity then
      local message = "%s asks for %s recomputation, but another flag for %s; give one of them"
      check.fail(message, spelled(key), granularity, args.recompute_granularity)
    end
    args.recompute_granularity = args[key] and granularity or args.recompute_granularity
  end
  if args.recompute_num_layers and args.recompute_granularity ~= "full" then
    check.fail "--recompute-num-layers and --checkpoint-num-layers need --recompute-granularity full; add it"
  end
end

---A default for `parse` that gives way to the usual one when the run starts from a loaded model.
---@param value any
---@return table default
function flags.for_new_model(value)
  local function default(args)
    if not args.pretrained then
      return value
    end
  end
  return { default, ("%s for a new model"):format(value), otherwise = true }
end

---@param args table
---@return boolean
local function has_sizes(args)
  return args.given.num_layers or args.given.hidden_size or false
end

---The built-in flags' help where the usual one, which is for training a new model, would be wrong for this script.
---@param about ms.training.Script
---@param list table[] groups
---@param trains boolean
---@return table<string, string> help by key
local function help_for(about, list, trains)
  local help, loads, defaults = {}, about.needs_model, about.defaults or {}
  local shown = {
    tokenizer = loads and "the model's",
    train_iters = defaults.epochs and not defaults.train_iters and "by --epochs",
    lr_warmup_iters = defaults.lr_warmup_fraction and "by --lr-warmup-fraction",
  }
  for key, flag in groups.each(list) do
    local default = loads and (flag.sets and "the model's" or flag.if_loaded) or shown[key]
    help[key] = default and ("%s (%s)"):format(groups.bare_help(flag[3]), default) or nil
  end
  if loads then
    help.data_path = "Text, records, tokens or a folder" .. (trains and ", or WEIGHT PATH..." or "")
  end
  if not trains then
    help.load = "The model: a folder, or a downloaded ORG/NAME"
    help.bf16, help.fp16, help.seed = "Compute in bfloat16", "Compute in float16", "Random seed"
    help.micro_batch_size = "Samples in one forward pass on a rank"
  end
  return tables.merged(help, about.help or {})
end

---@class ms.training.Script
---@field name? string
---@field description? string
---@field model? "gpt"|"bert"|"t5"|"rnn" whose flags it takes. By default a GPT's, and --load may name any model
---@field defaults? table<string, any> by key: a value, or { function of the arguments, what --help says of it }
---@field help? table<string, string> by key: a built-in flag's help, which may end in its default in parentheses
---@field needs_model? boolean it is an error if no model is loaded, and --help shows no sizes of its own
---@field flags? table[] its own, each { "--name", rule, "help" }
---@field only? string lists the built-in flags that it takes; the rest keep their defaults

---Reads and checks a script's command line. A flag's value is under its first name: `--train-iters` is `train_iters`.
---@param words string[] the script's `arg`
---@param given? ms.training.Script
---@return table? args nil once --help has been answered
function flags.parse(words, given)
  check.argument("training.parse", "words", words, "table")
  local about = check.options("training.parse", given, {
    name = { "string", words[0] or "SCRIPT" },
    description = TEXT,
    model = { "string", choices = sorted.keys(kinds) },
    defaults = { "table", {} },
    flags = { "table", {} },
    help = { "table", {} },
    only = TEXT,
    needs_model = SWITCH,
  })
  local kind = about.model or "gpt"
  local own = { "This script", { "--help -h", SWITCH, "Show this text", neutral = true }, table.unpack(about.flags) }
  local built_in = groups.with_defaults(tables.joined({ saving }, kinds[kind], GROUPS), about.defaults)
  local trains = not about.only or (about.only .. " "):find "%-%-save%s" ~= nil
  local taken = about.only and groups.narrowed(built_in, about.only) or built_in
  taken = { own, table.unpack(groups.reworded(taken, help_for(about, taken, trains))) }
  built_in[#built_in + 1] = own
  local args = reader(words, {
    usage = ("moonshard run [-n RANKS] %s [FLAGS...]"):format(about.name),
    description = about.description,
    groups = taken,
    habits = habits,
    ignored = skipped,
    refused = refused,
    elsewhere = function(flag)
      return OF_THE_PROGRAM:find(" " .. flag .. " ", 1, true) and flag .. " goes before the script's name"
    end,
  })
  if not args then
    return nil
  end
  for _, list in ipairs { built_in, kinds.gpt, kinds.bert, kinds.t5, kinds.rnn } do -- a loaded model may need theirs
    for key, flag in groups.each(list) do
      args[key] = args[key] or flag[2][2]
    end
  end
  args.kind, args.device = kind, not args.given.device and mesh.preferred_device "command line" or args.device
  saving.settle(args) -- first, since what is loaded gives the model's shape
  if about.needs_model and not args.loaded then
    check.fail("%s needs a model; give --load a model's folder", about.name)
  elseif about.needs_model and not (args.loaded.model or has_sizes(args)) then
    local message = "'%s' has weights but does not describe their model, as when a script defines its own; %s cannot "
      .. "build that model, so load the weights in a script that does, with trainer:load(FOLDER)"
    check.fail(message, args.load, about.name)
  elseif args.loaded and trains then
    args.resumed = args.loaded.steps ~= nil and not args.finetune
    args.pretrained = not args.resumed
  end
  recipe.fill_defaults(args, built_in)
  model.settle(args, about.model ~= nil)
  for _, group in ipairs(GROUPS) do
    if group.settle then
      group.settle(args)
    end
  end
  model.fit_tokenizer(args)
  check_length(args)
  check_together(args)
  check_unread(args)
  check_pipeline(args)
  check_recomputation(args)
  return args
end

return flags
