-- The scripts that train the other families: layouts, saves and flags.
local ms = require "moonshard"
local t = require "tests.support"
local support = require "tests.models.support"
local column = support.column

local COMMON = " --hidden-size 16 --seq-length 13 --global-batch-size 7 --micro-batch-size 2 --device cpu "
  .. "--split 90,10 --eval-iters 2 --train-iters 6 --lr 0.002 --data-path " .. support.text_file() .. " "
local DEEP, SILENT = " --num-layers 4 --num-attention-heads 2", " --sample-length 0"
local TRANSFORMERS = { -- with dropout, by default
  "pretrain_bert --form original --optimizer lamb --short-seq-prob 0.5" .. DEEP,
  "pretrain_bert --form megatron" .. DEEP,
  "pretrain_t5 --form original --geglu --mask-prob 0.3 --num-layers 2 --num-attention-heads 2",
  "pretrain_t5 --form megatron --mask-prob 0.3 --num-layers 2 --num-attention-heads 2",
  "pretrain_gpt --model yuan --reset-position-ids --eod-id 10" .. DEEP .. SILENT,
  "pretrain_gpt --mem-length 9 --transformer-xl --reset-attention-mask --eod-id 10" .. DEEP .. SILENT,
}
local ALL = {
  "pretrain_rnn --num-layers 2 --dropout 0.1" .. SILENT,
  "pretrain_rnn --cell lstm --tied --num-layers 2 --dropout 0.1" .. SILENT,
  table.unpack(TRANSFORMERS),
}

-- Each script with each string of flags, in which @ is the script's number.
local function commands(scripts, ...)
  local list = {}
  for _, flags in ipairs { ... } do
    for i, script in ipairs(scripts) do
      list[#list + 1] = script:gsub(" ", COMMON, 1) .. " " .. flags:gsub("@", i)
    end
  end
  return list
end

local reference
local function one_rank()
  reference = reference or support.run_all(1, commands(ALL, ""))
  return reference
end

local function agree(run, want, label)
  t.close(column(run, "loss"), column(want, "loss"), { atol = 1e-5 }, label)
  t.close(column(run, "grad_norm"), column(want, "grad_norm"), { rtol = 1e-4 }, label)
  t.close(run.validations, want.validations, { atol = 1e-5 }, label)
end

local function from_step_4(run)
  return { validations = run.validations, table.unpack(run, 4) }
end

t.test("each family on dp = 2 gives one rank's run, and resumes bit for bit, or on another layout", function()
  local saves = t.path "-"
  local list = commands(ALL, "", "--exit-interval 3 --save " .. saves .. "@", "--load " .. saves .. "@")
  local runs = support.run_all(2, list)
  local moved = support.run_all(2, commands({ ALL[1] }, "--pp 2 --load " .. saves .. 1))
  agree(moved[1], from_step_4(one_rank()[1]), "on pp")
  for i, script in ipairs(ALL) do
    agree(runs[i], one_rank()[i], script)
    local resumed, whole = runs[2 * #ALL + i], from_step_4(runs[i])
    for _, key in ipairs { "step", "loss", "grad_norm" } do
      t.equal(column(resumed, key), column(whole, key), script)
    end
    t.equal(resumed.validations, whole.validations, script)
  end
end)

t.test("the transformers give one rank's run on tp x pp, with no warning", { slow = true }, function()
  local split, saves = "--tp 2 --pp 2 --sequence-parallel ", t.path "-"
  local list = commands(
    TRANSFORMERS,
    split .. "--schedule zb-v --recompute-activations",
    split .. "--vpp 2 --checkpoint-activations",
    "--pp 2 --use-distributed-optimizer --schedule zb-h1"
  )
  local runs, _, warnings = support.run_all(4, list)
  for i, run in ipairs(runs) do
    agree(run, one_rank()[(i - 1) % #TRANSFORMERS + 3], list[i])
  end
  t.equal((warnings:gsub("read [^\n]* as text: [^\n]*\n", "")), "")

  local t5, xl = { TRANSFORMERS[3] }, { TRANSFORMERS[6] }
  runs = support.run_all(4, {
    commands(t5, split .. "--pipeline-model-parallel-split-rank 1")[1],
    commands(t5, "--pp 4 --pipeline-model-parallel-split-rank 2")[1],
    table.unpack(commands(xl, "--exit-interval 3 --save " .. saves, split .. "--load " .. saves)),
  })
  agree(runs[1], one_rank()[5], "split rank 1")
  agree(runs[2], one_rank()[5], "split rank 2")
  agree(runs[4], from_step_4(one_rank()[8]), "a memory that was saved on dp = 4")
end)

t.test("moonshard check passes each family, in 16 bits too", { slow = true }, function()
  local split = " --tp 2 --pp 2 --sequence-parallel --train-iters 2 --eval-iters 0"
  local list = commands(ALL, "--train-iters 2 --eval-iters 0", "--bf16" .. split)
  list[#list + 1] = commands({ ALL[3] }, "--bf16 --fp32-embedding --fp32-layernorm" .. split)[1]
  local result = t.run { "check", "-n", "4", "--threads", "1", "--steps", "1000", support.script_of(list) }
  assert(result.code == 0 and not result.stderr:find "gathers", result.stderr)
  t.equal(support.occurrences(result.stdout .. result.stderr, "check: step 2 "), #list)
end)

t.test("adapters train on tp x pp as they do on one rank", { slow = true }, function()
  local saves, tuning = t.path "-", {}
  for i in ipairs(TRANSFORMERS) do
    tuning[i] = "finetune --finetune --lora-rank 2 --lora-dropout 0.1 --load " .. saves .. i
  end
  support.run_all(1, commands(TRANSFORMERS, "--train-iters 1 --eval-iters 0 --save " .. saves .. "@"))
  local want = support.run_all(1, commands(tuning, ""))
  local runs, _, warnings = support.run_all(4, commands(tuning, "--tp 2 --pp 2 --sequence-parallel"))
  for i, run in ipairs(runs) do
    agree(run, want[i], TRANSFORMERS[i])
  end
  assert(not warnings:find "gathers", warnings)
end)

t.test("a save of each family can be scored, fine-tuned and, if it is causal, continued", function()
  local saves, text = t.path "-", " --data-path " .. support.text_file()
  local list = commands(ALL, "--train-iters 1 --eval-iters 0 --save " .. saves .. "@")
  for i, script in ipairs(ALL) do
    local load = (" --device cpu --load %s%d"):format(saves, i)
    list[#list + 1] = "evaluate --eval-iters 2" .. load .. text
    list[#list + 1] = "finetune --finetune --train-iters 1 --eval-iters 0" .. load .. text
    list[#list + 1] = script:find(SILENT, 1, true) and "generate --length 3 --prompt Owls" .. load or nil
  end
  local result = t.run { "run", "--threads", "1", support.script_of(list) }
  assert(result.code == 0, result.stderr)
  for part, count in pairs { ["(16 of"] = #ALL, perplexity = 4, ["epochs over"] = #ALL, Owls = 4 } do
    t.equal(support.occurrences(result.stdout, part), count, part)
  end
  t.fails(function()
    ms.training.parse({ "--load", saves .. 1 }, { model = "bert" })
  end, "holds a rnn model; train it with pretrain_rnn")
  t.fails(function()
    ms.training.parse({ "--load", saves .. 3, "--form", "megatron" }, { model = "bert" })
  end, "--form asks for form = megatron, not original")
end)

t.test("the speed counts every token that is read, scored or not", function()
  local runs, output = support.run_all(1, commands({ ALL[3], ALL[5] }, "--train-iters 1"))
  -- T5 shows 10 tokens and hides 4 in 2 spans. Its decoder reads those 4, 2 sentinels and the start.
  local speeds = output:gmatch "([%d,]+) tokens/s"
  for i, tokens in ipairs { 13, 13 + 7 } do
    t.close(tonumber((speeds():gsub(",", ""))), 7 * tokens * 1000 / runs[i][1].step_ms, { atol = 1 })
  end
end)

t.test("a memory that reaches beyond the window gets a notice", function()
  local _, _, notices = support.run_all(1, commands({ ALL[8] }, "--train-iters 1", "--train-iters 1 --mem-length 14"))
  t.equal(support.occurrences(notices, "is never read"), 1)
  t.contains(notices, "at most 13 keys", "--mem-length 14")
end)

local function prepare(model, flags)
  local args = ms.training.parse(support.words(flags), { model = model })
  return args, ms.training.datasets(args)
end

t.test("--epochs becomes steps once the data is known, and a warm-up must fit them", function()
  local flags = "--seq-length 10 --micro-batch-size 4 --split 1 --data-path " .. t.file(("a"):rep(431))
  t.equal(prepare("rnn", flags .. " --epochs 3").train_iters, 30) -- 4 rows of 10 windows
  t.equal(prepare("gpt", flags .. " --epochs 2").train_iters, 22) -- 43 windows; the last batch is short
  t.equal(prepare("gpt", flags .. " --epochs 0.01").train_iters, 1)
  local runs = support.run_all(1, {
    "pretrain_rnn --hidden-size 4 --lr 0.1 --epochs 0.4 --lr-warmup-iters 2 " .. flags .. SILENT,
    "pretrain_rnn --hidden-size 4 --lr 0.1 --epochs 0.4 --lr-warmup-fraction 0.5 " .. flags .. SILENT,
  })
  for _, run in ipairs(runs) do
    t.close(column(run, "lr"), { 0, 0.05, 0.1, 0.05 })
  end
  t.fails(function()
    prepare("rnn", flags .. " --epochs 1 --lr-warmup-iters 10")
  end, "--lr-warmup-iters 10 is not below the 10 steps of --epochs 1")
end)

t.test("a script's defaults give way to flags that would conflict with them", function()
  local script = { defaults = { train_iters = 70, lr_warmup_fraction = 0.1, num_layers = 2 } }
  local args = ms.training.parse({}, script)
  t.equal({ args.train_iters, args.lr_warmup_fraction, args.num_layers }, { 70, 0.1, 2 })
  args = ms.training.parse(support.words "--train-samples 90 --lr-warmup-samples 9", script)
  t.equal({ args.train_samples, args.train_iters, args.lr_warmup_fraction }, { 90 })
  t.fails(function()
    ms.training.parse({}, { defaults = { steps = 1 } })
  end, "defaults has 'steps'")
end)

t.test("flags and texts that do not fit a family are refused by name", function()
  local short, pairs_file = t.file(("a"):rep(66)), t.file('{"prompt": "a", "completion": "b"}\n', ".jsonl")
  for _, case in ipairs {
    { "bert", "--seq-length 4", "give 5 or more" },
    { "bert", "--num-tokentypes 1", "one token type" },
    { "bert", "--eod-mask-loss", "--eod-mask-loss has no meaning" },
    { "bert", "--vocab-size 258", "needs 4 special tokens" },
    { "bert", "--swiglu", "--swiglu" },
    { "bert", "--pp 2 --pipeline-model-parallel-split-rank 1", "such as t5, not bert" },
    { "bert", "--split 1 --data-cache-path " .. t.path() .. " --data-path " .. pairs_file, "trains on plain text" },
    { "t5", "--mask-prob 0.6", "--mask-prob must be at most 0.5" },
    { "t5", "--seq-length 64 --vocab-extra-ids 2", "4 spans, but there are only 2 sentinel tokens" },
    { "t5", "--decoder-seq-length 5", "above the decoder's limit of 5" },
    { "t5", "--pp 2 --pipeline-model-parallel-split-rank 2", "must leave the encoder's" },
    { "t5", "--seq-length 64 --split 1 --data-path " .. short, "too short" },
    { "rnn", "--seq-length 64 --split 1 --data-path " .. short, "too few for a batch" },
    { "rnn", "--reset-position-ids", "--reset-position-ids has no meaning" },
    { "rnn", "--data-path a b", "takes no blend" },
    { "rnn", "--epochs 1 --train-iters 5", "conflict" },
    { "rnn", "--epochs 1e300", "more than 2^53 samples" },
    { "gpt", "--model yuan --mem-length 4", "--mem-length asks for memory = 4" },
    { "gpt", "--transformer-xl --use-rotary-position-embeddings", "conflict" },
    { "gpt", "--mem-length 4 --num-query-groups 2", "--num-query-groups asks for" },
  } do
    local ok, message = pcall(prepare, case[1], case[2])
    assert(not ok, case[2] .. " is taken")
    t.contains(tostring(message), case[3])
  end
end)
