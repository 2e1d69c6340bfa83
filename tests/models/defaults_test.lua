-- The defaults that depend on other flags, or on a loaded model.
local ms = require "moonshard"
local support = require "tests.models.support"
local t = require "tests.support"

local function parse(flags, script)
  return ms.training.parse(support.words(flags), script)
end

local function saved(config)
  local dir, trainer <close> = t.path(), ms.Trainer { model = ms.models.build(config) }
  trainer:prepare { tokens = ms.tensor({ { 0 } }, "int64") }
  trainer:export(dir)
  return dir
end

t.test("--model llama has no dropout unless it is asked for", function()
  for flags, rates in pairs {
    ["--model llama"] = { 0, 0 },
    ["--model llama --hidden-dropout 0.2"] = { 0.2, 0 },
    ["--swiglu --normalization RMSNorm --disable-bias-linear --use-rotary-position-embeddings"] = { 0.1, 0.1 },
    [""] = { 0.1, 0.1 },
  } do
    local config = ms.models.describe(ms.training.model(parse(flags)))
    t.equal({ config.dropout, config.attention_dropout }, rates, flags)
  end
end)

t.test("a loaded model's text is as long as its positions, up to 1,024, and its rate is gentle", function()
  for context, length in pairs { [48] = 48, [300] = 300, [4096] = 1024 } do
    local dir = saved { family = "llama", layers = 1, heads = 2, width = 4, context = context, vocabulary = 256 }
    local args = parse("--load " .. dir)
    t.equal({ args.seq_length, args.lr }, { length, 5e-5 })
    t.equal(parse("--load " .. dir, { defaults = { seq_length = 20 } }).seq_length, 20)
  end
end)

t.test("Megatron's commands for BERT and T5 get Adam and Megatron's form, and the heading says so", function()
  local short = " --train-iters 1 --eval-iters 0 --micro-batch-size 2 --device cpu"
  local sizes = " --num-layers 1 --hidden-size 8"
  local _, output = support.run_all(1, {
    "pretrain_bert" .. short,
    "pretrain_bert --lr 1e-4" .. sizes .. short,
    "pretrain_bert --lr 1e-4 --optimizer lamb --form original" .. sizes .. short,
    "pretrain_t5" .. short,
    "pretrain_t5" .. sizes .. short,
  })
  local headings = {}
  for form, optimizer in output:gmatch "%((%a+) form%)\noptimizer: (%a+)" do
    headings[#headings + 1] = form .. " " .. optimizer
  end
  t.equal(headings, { "original lamb", "megatron adamw", "original lamb", "original adamw", "megatron adamw" })
end)

t.test("--help shows the defaults that a script uses", function()
  local function help(script)
    return (t.run({ "run", script, "--help" }).stdout:gsub("%s+", " "))
  end
  local finetune, bert = help "finetune", help "pretrain_bert"
  t.contains(finetune, "learning rate (default: 5e-5, or 5e-4 with LoRA)", "Hidden size (default: the model's)")
  t.contains(finetune, "longest record", "attention weights (default: the model's)", "--json-key (default: text)")
  t.contains(finetune, "--load. This script: --help", "WEIGHT PATH... --mock-data", "model-path (default: the model's)")
  t.contains(help "classify", "train for (default: by --epochs)", "warm-up (default: by --lr-warmup-fraction)")
  t.contains(help "evaluate", "batches (default: all)", "--tp N Tensor parallel size")
  t.contains(bert, "(default: lamb; adam with --lr", "(default: 64 for a new model; else 8)")
  t.contains(help "pretrain_t5", "(default: 0.003 for a new model; else 5e-5)")
  t.contains(bert, "--encoder-num-layers (default: 2)")
end)
