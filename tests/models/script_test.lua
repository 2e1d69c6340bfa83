-- pretrain_gpt as its user sees it: flags, output and metrics.
local ms = require "moonshard"
local t = require "tests.support"
local support = require "tests.models.support"
local column = support.column

local function parse(flags)
  return ms.training.parse(support.words(flags))
end

t.test("with no data it trains on the built-in text, reports once and ends with a sample", function()
  local flags = "run -n 2 pretrain_gpt " .. support.TINY .. "--tp 2 --train-iters 4 --log-interval 2 --vocab-size 257"
  local result = t.run(support.words(flags .. " --sample-length 20 --prompt local --data-impl mmap"))
  assert(result.code == 0, result.stderr)
  for _, line in ipairs {
    "device: cpu",
    "ranks: 2 (tp 2 x dp 1)",
    "parameters: 20,976 (per rank: 10,824 / 10,800)",
    "step 2/4  loss 5.",
    "step 4/4  loss 5.",
    "validation loss 5.",
    "sample:\nlocal",
  } do
    assert(support.occurrences(result.stdout, line) == 1, ("not once: %s\n%s"):format(line, result.stdout))
  end
  assert(result.stdout:find "%d tokens/s  0:00:00 left", result.stdout)
  t.equal(#result.stdout:match "sample:\nlocal(.*)\n", 20)
  t.equal(support.occurrences(result.stderr, "only tune Megatron: --data-impl\n"), 1)
end)

t.test("--help is printed once and trains nothing", function()
  local result = t.run { "run", "-n", "2", "pretrain_gpt", "--help" }
  t.equal({ result.code, support.occurrences(result.stdout, "--hidden-size"), result.stderr }, { 0, 1, "" })
  assert(result.stdout:find "--prompt" and not result.stdout:find "parameters:")
end)

t.test("the metrics follow the schedules, in steps or in samples", function()
  local flags = "--micro-batch-size 2 --lr 1 --min-lr 0.1 --optimizer sgd --clip-grad 0.001 --eval-iters 1 "
  local runs = support.train(2, {
    flags .. "--train-iters 6 --lr-warmup-iters 2 --lr-decay-iters 4 --eval-interval 4",
    flags .. "--train-samples 200 --global-batch-size 32 --rampup-batch-size 8 8 96 --lr-warmup-fraction 0.1",
    flags .. "--train-iters 4 --lr-decay-style WSD --lr-wsd-decay-iters 2 --lr-wsd-decay-style linear --eval-iters 0",
  })
  t.close(column(runs[1], "lr"), { 0, 0.5, 1, 0.55, 0.1, 0.1 })
  t.equal(column(runs[1], "step"), { 1, 2, 3, 4, 5, 6 })
  t.equal(column(runs[1], "samples"), { 4, 8, 12, 16, 20, 24 })
  t.equal(column(runs[1].validations, "step"), { 4, 6 })
  assert(runs[1][1].step_ms > 0 and runs[1][1].skipped == false and runs[1][1].grad_norm > 0.001)

  t.equal(column(runs[2], "samples"), { 8, 16, 24, 32, 48, 64, 88, 112, 144, 176 })
  t.close(column(runs[2], "lr"), { 0, 0.4, 0.8, 0.98, 0.94, 0.86, 0.78, 0.66, 0.54, 0.38 })
  t.close(column(runs[3], "lr"), { 1, 1, 1, 0.55 })
  t.equal(runs[3].validations, {})
end)

t.test("each optimizer and model flag changes the run", function()
  local flags = "--train-iters 3 --lr 0.01 --eval-iters 0 "
  local changes = {
    "",
    "--adam-beta1 0.5",
    "--adam-beta2 0.5",
    "--adam-eps 0.01",
    "--clip-grad 0",
    "--weight-decay 0.5",
    "--weight-decay-incr-style linear --start-weight-decay 0.01 --end-weight-decay 0.5",
    "--weight-decay-incr-style cosine --start-weight-decay 0.01 --end-weight-decay 0.5",
    "--optimizer lamb",
    "--optimizer sgd",
    "--optimizer sgd --sgd-momentum 0",
    "--lr-warmup-iters 2",
    "--lr-warmup-iters 2 --lr-warmup-init 0.005",
    "--ffn-hidden-size 10",
    "--init-method-std 0.1",
    "--layernorm-epsilon 0.1",
    "--no-shuffle",
  }
  local runs, seen = {}, {}
  for i, change in ipairs(changes) do
    runs[i] = flags .. change
  end
  for i, run in ipairs((support.train(1, runs))) do
    local key = run[3].loss .. " " .. run[3].grad_norm
    assert(not seen[key], ("'%s' gives the same run as '%s'"):format(changes[i], seen[key]))
    seen[key] = changes[i]
  end
end)

t.test("validation over the whole split counts each sample once, whatever the batch", function()
  local flags = "--train-iters 1 --lr 0 --split 90,10 --eval-iters 1000 --data-path " .. support.text_file()
  local runs, output = support.train(2, { flags .. " --micro-batch-size 4", flags .. " --global-batch-size 1000" })
  t.close(runs[1].validations, runs[2].validations, { atol = 2e-6 })
  local scored, all = output:match "%((%d+) of (%d+) samples%)"
  assert(scored == all and tonumber(all) % 8 ~= 0, output)
end)

t.test("defaults are Megatron's, and a repeated flag's last value holds", function()
  local args = parse "--lr 0.5 --lr 0.25 --tp 4 --tensor-model-parallel-size 2 --pp 1 --train-iters 1e3 --bf16 --bf16"
  t.equal({ args.lr, args.tp, args.train_iters, args.bf16 }, { 0.25, 2, 1000, true })
  t.equal({ args.hidden_dropout, args.weight_decay, args.clip_grad, args.seed }, { 0.1, 0.01, 1, 1234 })
  t.equal({ args.optimizer, args.lr_decay_style, args.split }, { "adam", "linear", { 969, 30, 1 } })
  t.equal(ms.training.parse({ "--split", "949, 50, 1" }).split, { 949, 50, 1 })
  t.equal(parse("--split 0.9/0.1").split, { 0.9, 0.1, 0 })
end)

t.test("Megatron's spellings of chunks and of recomputation mean ours", function()
  local args = parse "--num-layers 24 --pp 4 --num-layers-per-virtual-pipeline-stage 2 --recompute-activations"
  t.equal({ args.vpp, args.recompute_granularity }, { 3, "selective" })
  args = parse "--checkpoint-activations --checkpoint-num-layers 2 --schedule zb-v"
  t.equal({ args.recompute_granularity, args.recompute_num_layers, args.vpp }, { "full", 2, 2 })
end)

t.test("a bad flag is refused by name", function()
  for flags, message in pairs {
    ["--num-layer 2"] = "--num-layers",
    ["--batch-size 2"] = "Did you mean '--micro-batch-size'?",
    ["--learning_rate=1e-4"] = "Did you mean '--lr'?",
    ["--lr_warmup_iters 2"] = "Did you mean '--lr-warmup-iters'?",
    ["--max-new-tokens 2"] = "'--max-new-tokens' (--help", -- this script has no --length
    ["--model org/name"] = "give it to --load",
    ["--num-layers 0"] = "--num-layers",
    ["--num-layers 2.5"] = "2.5",
    ["--lr fast"] = "fast",
    ["--lr -1"] = "--lr must be at least 0, not -1",
    ["--hidden-dropout 1"] = "--hidden-dropout",
    ["--optimizer adamw"] = "adam",
    ["--bf16 --fp16"] = "--bf16 and --fp16 conflict",
    ["--train-iters 5 --train-samples 50"] = "--train-iters and --train-samples conflict",
    ["--train-iters 5 --lr-warmup-iters 5"] = "--lr-warmup-iters 5 is not below --train-iters 5",
    ["--lr-warmup-iters 5 --lr-warmup-fraction 0.1"] = "conflict",
    ["--train-samples 50 --lr-decay-iters 5"] = "use --lr-decay-samples",
    ["--rampup-batch-size 2 2 100"] = "give --train-samples",
    ["--min-lr 0.5"] = "--min-lr 0.5 is above --lr 0.001",
    ["--seq-length 128 --max-position-embeddings 64"] = "--seq-length 128 is above --max-position-embeddings 64",
    ["--lr-decay-style WSD"] = "--lr-wsd-decay-iters",
    ["--end-weight-decay 0.1"] = "--weight-decay-incr-style",
    ["--split 90;10"] = "--split '90;10'",
    ["--split 0,1"] = "--split '0,1'",
    ["--data-path a --metrics a"] = "would overwrite the data",
    ["--bf16 true"] = "unexpected argument 'true'",
    ["--data-path="] = "--data-path is empty",
    ["--pp 8"] = "--num-layers 4 cannot fill --pp 8",
    ["--pp 2 --num-layers-per-virtual-pipeline-stage 3"] = "--num-layers 4 is not a multiple",
    ["--vpp 2 --num-layers-per-virtual-pipeline-stage 1"] = "conflict",
    ["--schedule zb"] = "zb-h1",
    ["--recompute-num-layers 2"] = "need --recompute-granularity full",
    ["--checkpoint-activations --recompute-granularity selective"] = "--checkpoint-activations asks for full",
  } do
    local text = t.fails(function()
      parse(flags)
    end, message)
    assert(not text:find "\n", text)
  end
end)
