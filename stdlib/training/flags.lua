-- Megatron's command line, with its meanings and defaults. Flags that it requires default to a small model.
local argparse = require "argparse"
local ms = require "moonshard"
local check = require "moonshard.check"
local schedules = require "moonshard.pipeline.schedules"
local sorted = require "moonshard.sorted"

local flags = {}

local function count(default, min)
  return { "integer", default, min = min or 1 }
end

local function amount(default)
  return { "number", default, min = 0, below = math.huge }
end

local function positive(default)
  return { "number", default, above = 0, below = math.huge }
end

local function fraction(default)
  return { "number", default, min = 0, below = 1 }
end

local function choice(default, ...)
  return { "string", default, choices = { default, ... } }
end

local SWITCH, TEXT = { "boolean", false }, { "string" }
local DEFAULT_ITERS = 500

-- A group is a title and its flags. A flag is its names, a rule of moonshard.check, and its help.
local GROUPS = {
  {
    "Model",
    { "--num-layers", { "integer", 4, min = 1, max = 1024 }, "Transformer layers" },
    { "--hidden-size", count(128), "Width of the residual stream" },
    { "--ffn-hidden-size", count(), "Width of the MLP (4 x hidden size)" },
    { "--num-attention-heads", count(4), "Attention heads" },
    { "--seq-length", count(64), "Tokens in a sample" },
    { "--max-position-embeddings", count(), "Rows of the position table (sequence length)" },
    { "--vocab-size", count(256), "Rows of the token table" },
    { "--hidden-dropout", fraction(0.1), "Dropout on the embeddings and on each sublayer's output" },
    { "--attention-dropout", fraction(0.1), "Dropout on the attention weights" },
    { "--init-method-std", amount(0.02), "Deviation of the initial weights" },
    { "--layernorm-epsilon --norm-epsilon", positive(1e-5), "Added to the layer norms' variance" },
  },
  {
    "Batches and length",
    { "--micro-batch-size", count(8), "Samples that a rank takes at a time" },
    { "--global-batch-size", count(), "Samples in a step (micro batch size x dp)" },
    { "--rampup-batch-size", count(nil, 0), "Grow the batch: START INCREMENT SAMPLES", args = 3 },
    { "--train-iters", count(), ("Steps to train for (%d)"):format(DEFAULT_ITERS) },
    { "--train-samples", count(), "Samples to train on, in place of --train-iters" },
    { "--seed", count(1234, 0), "Keys the weights, the dropout masks and the order of samples" },
  },
  {
    "Optimizer",
    { "--optimizer", choice("adam", "lamb", "sgd"), "adam is AdamW" },
    { "--clip-grad", amount(1.0), "Largest global gradient norm; 0 is off" },
    { "--adam-beta1", fraction(0.9), "For adam and lamb" },
    { "--adam-beta2", fraction(0.999), "For adam and lamb" },
    { "--adam-eps", positive(1e-8), "For adam and lamb" },
    { "--sgd-momentum", fraction(0.9), "For sgd" },
    { "--weight-decay", amount(0.01), "Not applied to biases and norms" },
    { "--weight-decay-incr-style", choice("constant", "linear", "cosine"), "How the weight decay rises" },
    { "--start-weight-decay", amount(), "Where it starts" },
    { "--end-weight-decay", amount(), "Where it ends" },
  },
  {
    "Learning rate",
    { "--lr", amount(1e-3), "The peak" },
    { "--min-lr", amount(0), "Where the decay ends" },
    { "--lr-decay-style", choice("linear", "cosine", "constant", "inverse-square-root", "WSD"), "After the warm-up" },
    { "--lr-decay-iters", count(), "Step at which the decay ends (the last)" },
    { "--lr-decay-samples", count(), "The same, with --train-samples" },
    { "--lr-warmup-iters", count(nil, 0), "Steps of warm-up (0)" },
    { "--lr-warmup-samples", count(nil, 0), "The same, with --train-samples" },
    { "--lr-warmup-fraction", fraction(), "The same, as a share of the decay's end" },
    { "--lr-warmup-init", amount(0), "Where the warm-up starts" },
    { "--lr-wsd-decay-style", choice("exponential", "linear", "cosine", "minus_sqrt"), "WSD's final decay" },
    { "--lr-wsd-decay-iters", count(), "Its length in steps" },
    { "--lr-wsd-decay-samples", count(), "The same, with --train-samples" },
  },
  {
    "Precision",
    { "--bf16", SWITCH, "Train in bfloat16, with float32 master weights" },
    { "--fp16", SWITCH, "Train in float16, with float32 master weights and a loss scale" },
    { "--loss-scale", positive(), "A fixed loss scale (dynamic with --fp16)" },
    { "--initial-loss-scale", positive(1 << 32), "Where the dynamic scale starts" },
    { "--min-loss-scale", positive(1), "Its floor" },
    { "--loss-scale-window", count(1000), "Clean steps before it doubles" },
    { "--hysteresis", count(2), "Overflows before it halves" },
    { "--grad-reduce-in-bf16", SWITCH, "Sum gradients over the ranks in bfloat16" },
  },
  {
    "Ranks",
    { "--tp --tensor-model-parallel-size", count(1), "Ranks that share each layer; dp takes the rest" },
    { "--pp --pipeline-model-parallel-size", count(1), "Ranks that share the layers, as a pipeline" },
    { "--vpp", count(), "Stages on each pipeline rank (1; 2 for zb-v)" },
    { "--num-layers-per-virtual-pipeline-stage", count(), "Layers in each of those, in place of --vpp" },
    { "--schedule", { "string", choices = sorted.keys(schedules) }, "Pass order (1f1b; interleaved with --vpp)" },
    { "--pipeline-model-parallel-split-rank", count(), "The decoder's first stage, in an encoder-decoder model" },
    { "--sequence-parallel", SWITCH, "Split the activations around attention and the MLP by position over tp" },
    { "--use-distributed-optimizer", SWITCH, "Shard the optimizer's state over dp" },
    { "--device", choice("auto", "cpu", "cuda"), "Where to train" },
  },
  {
    "Recomputation",
    { "--recompute-granularity", { "string", choices = { "selective", "full" } }, "What backward computes again" },
    { "--recompute-num-layers --checkpoint-num-layers", count(), "With full: layers that share a saved input (1)" },
    { "--recompute-method", choice "uniform", "How those layers are grouped" },
    { "--recompute-activations", SWITCH, "The same as --recompute-granularity selective" },
    { "--checkpoint-activations", SWITCH, "The same as --recompute-granularity full" },
  },
  {
    "Data",
    { "--data-path", TEXT, "A file, read as bytes (the built-in text)", args = "+" },
    { "--split", { "string", "969,30,1" }, "Shares of training, validation and test" },
    { "--no-shuffle", SWITCH, "Take samples in file order" },
  },
  {
    "Reports",
    { "--log-interval", count(100), "Steps between progress lines" },
    { "--eval-interval", count(1000), "Steps between validations; one also ends the run" },
    { "--eval-iters", count(100, 0), "Batches in a validation, up to the whole split; 0 is none" },
    { "--metrics", TEXT, "Write a line of JSON for each step and validation to this file" },
  },
}

local UNSUPPORTED = [[--vocab-file --merge-file --tokenizer --save --save-interval --load --finetune --exit-interval
  --tensorboard-dir]]
local MEANINGLESS = [[--data-impl --distributed-backend --DDP-impl --num-workers --make-vocab-size-divisible-by
  --use-flash-attn --accumulate-allreduce-grads-in-fp32 --no-masked-softmax-fusion --no-bias-gelu-fusion
  --no-bias-dropout-fusion --no-gradient-accumulation-fusion]]

---@param key string such as "train_iters"
---@return string flag
local function spelled(key)
  return "--" .. key:gsub("_", "-")
end

---@param flag string such as "--train-iters"
---@return string key
local function key_of(flag)
  return (flag:gsub("^%-+", ""):gsub("%-", "_"))
end

---@param word string
---@return number|string
local function to_number(word)
  local number = tonumber(word)
  return number and (math.tointeger(number) or number) or word
end

---@param parser table
---@param flag table
---@return table option
local function declare(parser, flag)
  local names, rule, help = table.unpack(flag)
  if rule[1] == "boolean" then
    return parser:flag(names):description(help):init(false)
  end
  if rule.choices then
    help = ("%s: %s"):format(help, table.concat(rule.choices, ", "))
  end
  return parser
    :option(names)
    :description(rule[2] and ("%s (%s)"):format(help, rule[2]) or help)
    :argname(rule[1] == "string" and "TEXT" or rule[1] == "integer" and "N" or "X")
    :args(flag.args or 1)
    :convert(rule[1] == "string" and tostring or to_number)
    :init(rule[2])
end

---@param about { name: string, description?: string }
---@param groups table[]
---@return table parser
local function make_parser(about, groups)
  local parser = argparse(about.name, about.description):add_help(false):help_max_width(110):help_description_margin(40)
  parser:usage(("Usage: moonshard run [-n RANKS] %s [FLAGS...]"):format(about.name))
  for _, group in ipairs(groups) do
    local options = {}
    for i = 2, #group do
      options[i - 1] = declare(parser, group[i])
    end
    parser:group(group[1], table.unpack(options))
  end
  for name in (UNSUPPORTED .. " " .. MEANINGLESS):gmatch "%S+" do
    parser:option(name):args("?"):hidden(true)
  end
  parser:argument("strays"):args("*"):hidden(true)
  return parser
end

---Checks each flag by itself. This follows the parse because argparse adds a traceback to its callbacks' errors.
---@param args table
---@param groups table[]
local function check_each(args, groups)
  for name in UNSUPPORTED:gmatch "%S+" do
    if args[key_of(name)] then
      check.fail("%s is not supported yet; leave it out", name)
    end
  end
  if args.strays[1] then
    check.fail("command line: '%s' belongs to no flag (--help lists the flags)", args.strays[1])
  end
  for _, group in ipairs(groups) do
    for i = 2, #group do
      local name, rule = group[i][1]:match "%S+", group[i][2]
      local given = args[key_of(name)]
      for _, value in ipairs(type(given) == "table" and given or { given }) do
        if check.argument("command line", name, value, rule) == "" then
          check.fail("command line: %s is empty; give it a value or leave it out", name)
        end
      end
    end
  end
  for name in MEANINGLESS:gmatch "%S+" do
    if args[key_of(name)] then
      ms.notice(("%s has no meaning in Moonshard and is ignored"):format(name))
    end
  end
end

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
  exclusive(args, "train_iters", "train_samples")
  local unit, other = "iters", "samples"
  if args.train_samples then
    unit, other = other, unit
  else
    args.train_iters = args.train_iters or DEFAULT_ITERS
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
  args.max_position_embeddings = args.max_position_embeddings or args.seq_length
  for _, pair in ipairs {
    { "min_lr", "lr" },
    { "lr_warmup_init", "lr" },
    { "seq_length", "max_position_embeddings" },
    { "start_weight_decay", "end_weight_decay" },
    { "min_loss_scale", "initial_loss_scale" },
  } do
    local low, high = args[pair[1]], args[pair[2]]
    if low and high and low > high then
      check.fail("%s %s is above %s %s; lower one or raise the other", spelled(pair[1]), low, spelled(pair[2]), high)
    end
  end
  local rises = args.weight_decay_incr_style ~= "constant"
  if rises ~= (args.start_weight_decay ~= nil) or rises ~= (args.end_weight_decay ~= nil) then
    check.fail "--weight-decay-incr-style linear or cosine, --start-weight-decay and --end-weight-decay go together"
  elseif args.data_path and #args.data_path > 1 then
    check.fail("--data-path was given %d words, but blends are not supported yet; give one file", #args.data_path)
  end
  args.data_path = args.data_path and args.data_path[1]
  if args.metrics and args.metrics == args.data_path then
    check.fail("--metrics %s would overwrite the data; name another file", args.metrics)
  end
end

---Settles `vpp`.
---@param args table
local function check_pipeline(args)
  local layers, per_stage = args.num_layers, args.num_layers_per_virtual_pipeline_stage
  exclusive(args, "vpp", "num_layers_per_virtual_pipeline_stage")
  if per_stage and (per_stage > layers or layers % (args.pp * per_stage) ~= 0) then
    local message = "--num-layers %d is not a multiple of --pp %d x --num-layers-per-virtual-pipeline-stage %d; "
      .. "change one of them, or use --vpp, which allows uneven stages"
    check.fail(message, layers, args.pp, per_stage)
  end
  args.vpp = per_stage and layers // (args.pp * per_stage) or args.vpp or args.schedule == "zb-v" and 2 or 1
  if args.pp > 1 and layers // args.pp < args.vpp then
    local message = "--num-layers %d cannot fill --pp %d x --vpp %d stages; add layers, or use fewer stages"
    check.fail(message, layers, args.pp, args.vpp)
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

---@param text string such as "90,10", "969, 30, 1" or "8/1/1"
---@return number[] weights of training, validation and test
local function parse_split(text)
  local weights = { 0, 0, 0 }
  local i = 0
  for word in (text .. ","):gmatch "([^,/]*)[,/]" do
    i = i + 1
    local weight = tonumber(word)
    if i > 3 or not weight or weight < 0 or weight == math.huge or i == 1 and weight == 0 then
      check.fail("--split '%s' is not up to three shares, the first above 0; write it like 90,10 or 969,30,1", text)
    end
    weights[i] = weight
  end
  return weights
end

---Writes "--lr -1" as "--lr=-1", since argparse would take the number for a flag.
---@param words string[]
---@return string[]
local function join_negatives(words)
  local joined = {}
  for i, word in ipairs(words) do
    if i > 1 and word:find "^%-" and tonumber(word) and words[i - 1]:find "^%-%-[^=]+$" then
      joined[#joined] = words[i - 1] .. "=" .. word
    else
      joined[#joined + 1] = word
    end
  end
  return joined
end

---Reads and checks a script's command line. A flag's value is under its first name: `--train-iters` is `train_iters`.
---@param words string[] the script's `arg`
---@param given? { name?: string, description?: string, flags?: table[] } a flag is { "--name", rule, "help" }
---@return table? args nil once --help has been answered
function flags.parse(words, given)
  check.argument("training.parse", "words", words, "table")
  local about = check.options("training.parse", given, {
    name = { "string", words[0] or "SCRIPT" },
    description = TEXT,
    flags = { "table", {} },
  })
  local groups = { table.unpack(GROUPS) }
  groups[#groups + 1] = { "This script", { "--help -h", SWITCH, "Show this text" }, table.unpack(about.flags) }
  local parser = make_parser(about, groups)
  local ok, args = parser:pparse(join_negatives(words))
  if not ok then
    check.fail("%s (--help lists the flags)", (args:gsub("\n", ". ")))
  elseif args.help then
    ms.print(parser:get_help())
    return nil
  end
  check_each(args, groups)
  check_length(args)
  check_together(args)
  check_pipeline(args)
  check_recomputation(args)
  args.split = parse_split(args.split --[[@as string]])
  return args
end

return flags
