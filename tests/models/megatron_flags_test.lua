-- What each of the flags of Megatron's and Yuan's examples does to a run.
local json = require "moonshard.json"
local ms = require "moonshard"
local t = require "tests.support"
local support = require "tests.models.support"
local column, training = support.column, ms.training

local TINY = "--num-layers 2 --hidden-size 24 --seq-length 13 --micro-batch-size 4 --device cpu "
local STILL = "--hidden-dropout 0 --attention-dropout 0 "
local LLAMA = "--swiglu --disable-bias-linear --position-embedding-type rope "
local text = " --split 90,10 --eval-iters 0 --data-path " .. support.text_file() .. " "

local function parse(flags, kind)
  return training.parse(support.words(flags), { model = kind or "gpt" })
end

local function config_of(flags, kind)
  return ms.models.describe(training.model(parse(flags, kind)))
end

local function start(flags)
  local args = parse(TINY .. flags)
  training.init(args)
  local samples = training.datasets(args).train
  return training.trainer(args, training.model(args)), samples, args
end

local function losses(trainer, samples, steps)
  local list = {}
  for i = 1, steps do
    list[i] = trainer:step(samples:batch(trainer.samples, 4)).loss
  end
  return list
end

t.test("a stepped batch counts tokens, and the rate's lengths count the steps as they come", function()
  -- With 13 tokens a sample, the stages begin at 5 and at 20 samples.
  local flags = text .. "--step-batch-size-schedule 0:2 0.27K:7 70:3 --optimizer sgd --lr 0.1 "
  local runs = support.train(1, {
    flags .. "--train-iters 10 --lr-decay-iters 9 --lr-warmup-fraction 0.5",
    flags .. "--train-samples 22",
    flags .. "--train-iters 10 --lr-decay-style WSD --lr-wsd-decay-iters 3 --lr-wsd-decay-style linear",
  })
  local before, warming, falling = { 0, 2, 4, 6, 9, 12, 15, 18, 21, 28 }, {}, {}
  for i, n in ipairs(before) do -- 4.5 steps are 10.5 samples, 7 are 18, 9 are 28 and 10 are 35
    warming[i] = 0.1 * math.min(n / 10.5, (28 - n) / (28 - 10.5))
    falling[i] = 0.1 * math.min(1, (35 - n) / (35 - 18))
  end
  t.equal(column(runs[1], "samples"), { 2, 4, 6, 9, 12, 15, 18, 21, 28, 35 })
  t.close(column(runs[1], "lr"), warming)
  t.equal(column(runs[2], "samples"), { 2, 4, 6, 9, 12, 15, 18, 21, 28 })
  t.close(column(runs[3], "lr"), falling)
end)

t.test("the token table and the head follow the decoupled rate, even where the other is 0", function()
  local trainer, samples = start(
    text
      .. "--untie-embeddings-and-output-weights --optimizer sgd --sgd-momentum 0 --weight-decay 0 --clip-grad 0 "
      .. "--lr 0.2 --decoupled-lr 0.9 --decoupled-min-lr 0.3 --lr-warmup-iters 2 --lr-decay-iters 4 --train-iters 6"
  )
  local usual, decoupled = { 0, 0.1, 0.2, 0.1, 0, 0 }, { 0, 0.45, 0.9, 0.6, 0.3, 0.3 }
  local rates = { ["tokens.weight"] = decoupled, ["head.weight"] = decoupled }
  rates["positions.weight"], rates["block2.mlp.up.weight"], rates["norm.bias"] = usual, usual, usual
  trainer:prepare(samples:batch(0, 4))
  for step = 1, 6 do
    local before = {}
    for name in pairs(rates) do
      before[name] = trainer:param(name)
    end
    t.close(trainer:step(samples:batch(4 * step, 4)).lr, usual[step])
    for name, rate in pairs(rates) do
      local wanted = before[name] - trainer:grad(name) * rate[step]
      t.close(trainer:param(name):totable(), wanted:totable(), { atol = 1e-6 }, name .. " at step " .. step)
    end
  end
end)

t.test("a second rate that is a multiple of the first is the same as lr_mult, in a rule too", function()
  for _, method in ipairs { "lamb", "muon" } do
    local weights = {}
    for i, own in ipairs { { lr_mult = 4 }, { scaled_lr = 0.04 } } do
      ms.init { seed = 3, device = "cpu" }
      own.lr = 0.01
      function own.scale_lr_cond(name)
        return name == "a.weight"
      end
      local function model(batch)
        return ms.nn.linear("b", ms.tanh(ms.nn.linear("a", batch.x, 5)), 3):sum()
      end
      local trainer = ms.Trainer { model = model, optimizer = ms.optim[method](own) }
      trainer:step { x = ms.randn({ 4, 7 }, { seed = 1 }) }
      weights[i] = { trainer:param("a.weight"):totable(), trainer:param("b.weight"):totable() }
    end
    t.close(weights[2], weights[1], nil, method)
  end
  t.fails(function()
    ms.optim.adamw { scaled_lr = 1 }
  end, "scaled_lr applies to no parameter")
end)

t.test("gains of 1 + w start at 0, are not decayed, and export as plain gains", function()
  for _, parts in ipairs { "", LLAMA .. "--normalization RMSNorm " } do
    local flags = text .. STILL .. parts .. "--lr 0.02 --weight-decay 0.5 "
    local plain, samples = start(flags)
    local wanted, gain = losses(plain, samples, 4), plain:param "block1.norm2.weight"
    local trainer = start(flags .. "--apply-layernorm-1p")
    t.close(losses(trainer, samples, 4), wanted)
    t.close(trainer:param("block1.norm2.weight"):totable(), (gain - 1):totable(), { atol = 1e-4 })
    local folder, batch = t.path(), samples:batch(99, 4)
    local loss = trainer:evaluate(batch).loss
    ms.formats.export(trainer:source(), folder)
    local exported = start(text .. "--load " .. folder)
    t.close(exported:evaluate(batch).loss, loss)
    t.close(exported:param("block1.norm2.weight"):totable(), gain:totable(), { atol = 1e-4 })
  end
end)

t.test("BERT and T5 take such gains too, in all of their norms", function()
  for _, kind in ipairs { "bert", "t5" } do
    local found = {}
    for i, own in ipairs { "", "--apply-layernorm-1p" } do
      local args, folder = parse(TINY .. text .. "--form original --lr 0.02 " .. own, kind), t.path()
      training.init(args)
      local samples = training.datasets(args).train
      local trainer = training.trainer(args, training.model(args))
      found[i] = losses(trainer, samples, 3)
      local loss = trainer:evaluate(samples:batch(50, 4)).loss
      ms.formats.export(trainer:source(), folder)
      args = parse(text .. "--load " .. folder, kind)
      t.close(training.trainer(args, training.model(args)):evaluate(samples:batch(50, 4)).loss, loss, nil, kind)
    end
    t.close(found[2], found[1], nil, kind)
  end
end)

t.test("--calculate-per-token-loss weighs the tokens alike, whatever their microbatch", function()
  local flags = "--calculate-per-token-loss --eod-mask-loss --eod-id 32 --micro-batch-size 1 --global-batch-size 6"
  local trainer, samples = start(text .. STILL .. flags)
  local batch, sum, count, of_rows = samples:batch(0, 6), 0, 0, 0
  local logits = trainer:predict({ tokens = batch.tokens }).logits:totable()
  for row, labels in ipairs(batch.labels:totable()) do
    local own, scored = 0, 0
    for place, label in ipairs(labels) do
      local total = 0
      for _, logit in ipairs(logits[row][place]) do
        total = total + math.exp(logit)
      end
      if label ~= -100 then
        own, scored = own + math.log(total) - logits[row][place][label + 1], scored + 1
      end
    end
    sum, count, of_rows = sum + own, count + scored, of_rows + own / scored / 6
  end
  assert(math.abs(of_rows - sum / count) > 1e-4, "the rows should differ in their counts")
  t.close(trainer:step(batch).loss, sum / count, { atol = 1e-5 })
end)

t.test("--no-load-optim goes on at the saved step and sample, with the first update of a new Adam", function()
  local flags, folder = text .. "--lr 0.01 --weight-decay 0 --clip-grad 0 --train-iters 8 ", t.path()
  local first, samples = start(flags)
  losses(first, samples, 3)
  first:save(folder)
  local before, loss = first:param "block1.mlp.up.weight", losses(first, samples, 1)
  local trainer = start(flags .. "--no-load-optim --no-load-rng --lr 0.03 --load " .. folder)
  t.equal({ trainer.steps, trainer.samples }, { 3, 12 })
  t.equal(losses(trainer, samples, 1), loss)
  local gradient = trainer:grad "block1.mlp.up.weight"
  local wanted = before - gradient / (ms.abs(gradient) + 1e-8) * 0.03
  t.close(trainer:param("block1.mlp.up.weight"):totable(), wanted:totable(), { atol = 1e-6 })
  t.equal(start(flags .. "--no-load-optim --optimizer sgd --load " .. folder).steps, 3)
end)

t.test("without Megatron's fused kernel a new GELU is exact, and a saved one stays as it was", function()
  for flags, activation in pairs {
    [""] = "gelu",
    ["--disable-bias-linear"] = "gelu_exact",
    ["--no-bias-gelu-fusion"] = "gelu_exact",
    ["--disable-bias-linear --openai-gelu"] = "gelu",
    ["--no-bias-gelu-fusion --swiglu"] = "swiglu",
  } do
    t.equal(config_of(flags).activation, activation, flags)
  end
  t.equal(config_of("--no-bias-gelu-fusion --num-layers 2", "t5").activation, "gelu_exact")
  t.equal(config_of("--no-bias-gelu-fusion", "t5").activation, "relu")
  ms.init { device = "cpu" }
  local model = ms.models.gpt { layers = 1, heads = 2, width = 8, context = 13, vocabulary = 256, bias = false }
  local trainer, folder = ms.Trainer { model = model, optimizer = ms.optim.adamw() }, t.path()
  trainer:step(ms.data.samples(ms.data.builtin(), { length = 13 }):batch(0, 2))
  trainer:save(folder)
  t.equal(config_of("--disable-bias-linear --no-bias-gelu-fusion --load " .. folder).activation, "gelu")
end)

t.test("a new BERT in Megatron's form has the GELUs of one that Megatron saved", function()
  local function gelus(config)
    return { config.activation, config.head_activation or config.activation }
  end
  local saved <close> = ms.formats.open "tests/formats/fixtures/core/bert"
  t.equal(gelus(config_of("--num-layers 2", "bert")), gelus(saved.model))
  t.equal(gelus(config_of("--num-layers 2 --no-bias-gelu-fusion", "bert")), { "gelu_exact", "gelu_exact" })
  t.equal(gelus(config_of("--num-layers 2 --openai-gelu", "bert")), { "gelu", "gelu" })
  t.equal(gelus(config_of("", "bert")), { "gelu_exact", "gelu_exact" })
end)

t.test("a flag that only tunes Megatron is skipped with all of its values", function()
  local flags = "--cp-comm-type p2p a2a --expert-tensor-parallel-size 1 --attention-softmax-in-fp32 "
  t.equal(config_of(flags .. "--num-layers 3"), config_of "--num-layers 3")
end)

t.test("Yuan's flags give its model", function()
  local flags = LLAMA .. "--use-lf-gate --lf-conv2d-group 1 --norm-dtype RMSNorm --no-embedding-dropout "
  local config = config_of(TINY .. flags .. "--use-flash-attn --flash-attn-drop 0.25 --attention-dropout 0")
  local wanted = { layers = 2, heads = 4, width = 24, context = 13, vocabulary = 256, hidden = 96, epsilon = 1e-6 }
  wanted.dropout, wanted.attention_dropout, wanted.embedding_dropout = 0.1, 0.25, 0
  t.equal(config, ms.models.describe(ms.models.yuan(wanted)))
  t.equal(config_of("--norm-dtype RMSNorm").epsilon, 1e-6)

  -- With these weights at 0 the layers add nothing, so only the embeddings' dropout can part a step from a validation.
  for _, own in ipairs { flags, "--no-embedding-dropout ", "--model yuan " } do
    local trainer, samples = start(text .. own .. "--hidden-dropout 0.5 --num-layers 1")
    local batch = samples:batch(0, 4)
    trainer:prepare(batch)
    for _, name in ipairs { "block1.attn.out.weight", "block1.mlp.down.weight" } do
      trainer:set_param(name, trainer:param(name) * 0)
    end
    local is_same = math.abs(trainer:evaluate(batch).loss - trainer:step(batch).loss) < 1e-5
    t.equal(is_same, own:find "no%-embedding%-dropout" ~= nil, own)
  end
end)

t.test("mock documents count up from 1 and end with the NullTokenizer's last id", function()
  local corpus, lengths = ms.data.mock { vocabulary = 1000 }, 0
  for number = 0, 19 do
    local first, ending = corpus.document(number)
    local wanted = {}
    for i = 1, ending - first do
      wanted[i] = i == ending - first and 999 or i % 1000
    end
    wanted[#wanted + 1], lengths = 1, lengths + ending - first
    t.equal(ms.data.tensor(corpus, first, #wanted):totable(), wanted)
  end
  t.equal({ corpus.document(20), corpus.documents }, { lengths, 100000 })
  t.close(corpus.size / corpus.documents, 2048, { rtol = 0.01 })
  t.equal(ms.data.tensor(corpus, corpus.size - 1):totable(), { 999 })

  local args = parse(TINY .. "--mock-data --tokenizer-type NullTokenizer --vocab-size 7 --no-shuffle --eod-mask-loss")
  training.init(args)
  local batch = training.datasets(args).train:batch(0, 1)
  t.equal(batch.tokens:totable(), { { 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4, 5, 6 } })
  t.equal(batch.labels:totable(), { { 2, 3, 4, 5, 6, -100, 1, 2, 3, 4, 5, 6, -100 } })
end)

t.test("fill-in-the-middle reorders its share of the documents, and loses none of their text", function()
  local tokenizer, ids, lines = ms.tokenizer.load(support.infilling_tokenizer()), {}, {}
  for i = 1, 1200 do
    lines[i] = ("née %d, the owl said"):format(i)
    for _, id in ipairs(tokenizer:encode(lines[i] .. "<|endoftext|>")) do
      ids[#ids + 1] = id
    end
  end
  local bytes = ms.tensor(ids, "int32"):bytes()
  local corpus = { name = "lines", size = #ids, stored = "int32" }
  function corpus.read(offset, count)
    return bytes:sub(4 * offset + 1, 4 * (offset + count))
  end
  local function read(seed)
    return ms.data.tensor(ms.data.infilled(corpus, { tokenizer = tokenizer, rate = 0.6, spm_rate = 0.25, seed = seed }))
  end
  local window, counts, n = read(5), { plain = 0, psm = 0, spm = 0, middle = 0 }, 0
  for document in tokenizer:decode(window):gmatch "(.-)<|endoftext|>" do
    local prefix, suffix, middle = document:match "^<FIM_PREFIX>(.*)<FIM_SUFFIX>(.*)<FIM_MIDDLE>(.*)$"
    local kind = not prefix and "plain" or prefix == "" and "spm" or "psm"
    n, counts[kind] = n + 1, counts[kind] + 1
    t.equal(prefix and prefix .. middle .. suffix or document, lines[n])
    counts.middle = counts.middle + (kind == "psm" and #middle / #lines[n] or 0)
  end
  assert(n > 800 and window:numel() == #ids)
  -- An empty prefix, one time in 11, looks like the second order.
  t.close({ counts.plain / n, counts.spm / n }, { 0.4, 0.6 * (0.25 + 0.75 / 11) }, { atol = 0.04 })
  t.close(counts.middle / counts.psm, 1 / 3, { atol = 0.04 })
  assert(read(5):bytes() == window:bytes() and read(6):bytes() ~= window:bytes())
end)

t.test("--profile covers the steps after its start, and the timeout is the deadline", function()
  local folder = t.path()
  local flags = text .. "--train-iters 7 --profile --profile-step-start 2 --profile-step-end 5 --tensorboard-dir "
  t.contains(select(2, support.train(1, { flags .. folder })), "profile of rank 0: 2 runs, not counting")
  assert(#json.read(folder .. "/trace.json").traceEvents > 100)
  training.init(parse "--distributed-timeout-minutes 1.5 --device cpu")
  t.equal(require("moonshard.core").process().deadline, 90)
end)

t.test("flags that would have no effect, or cannot work, are refused", function()
  for flags, message in pairs {
    ["--step-batch-size-schedule 0:2 1Q:4"] = "'1Q:4' is not TOKENS:SIZE",
    ["--step-batch-size-schedule 0:2 1e99:4"] = "'1e99:4' is not TOKENS:SIZE",
    ["--step-batch-size-schedule 0:0"] = "'0:0' is not TOKENS:SIZE",
    ["--step-batch-size-schedule 5:2"] = "begin it with 0:SIZE",
    ["--step-batch-size-schedule 0:4,1K:2"] = "and be no smaller",
    ["--step-batch-size-schedule 0:4 --global-batch-size 8"] = "ends at 4 samples, not at --global-batch-size 8",
    ["--step-batch-size-schedule 0:4 --epochs 1"] = "and --epochs conflict",
    ["--step-batch-size-schedule 0:4 --mem-length 4"] = "takes no --step-batch-size-schedule",
    ["--decoupled-min-lr 0.1"] = "has no effect without --decoupled-lr",
    ["--decoupled-lr 1e-5 --min-lr 1e-4"] = "--min-lr 0.0001 is above --decoupled-lr 1e-05",
    ["--flash-attn-drop 0.1"] = "has no effect without --use-flash-attn",
    ["--use-lf-gate"] = "--use-lf-gate needs Llama's layers",
    ["--lf-conv2d-group 2"] = "--lf-conv2d-group",
    ["--norm-dtype RMSNorm --normalization LayerNorm"] = "conflict",
    ["--model yuan --apply-layernorm-1p"] = "--apply-layernorm-1p asks for zero_centered",
    ["--openai-gelu --swiglu"] = "--openai-gelu and --swiglu conflict",
    ["--model llama --openai-gelu"] = "--openai-gelu asks for activation = gelu",
    ["--num-experts 4 --moe-expert-capacity-factor=1.5"] = "is not implemented: experts have no capacity",
    ["--deterministic-mode"] = "give --reproducible",
    ["--mock-data" .. text] = "--mock-data takes the place of --data-path",
    ["--tokenizer-type NullTokenizer --mock-data"] = "needs --vocab-size",
    ["--tokenizer-type NullTokenizer --vocab-size 300" .. text] = "NullTokenizer reads no text",
    ["--fim-spm-rate 0.5"] = "has no effect without --fim-rate",
    ["--fim-rate 0.5" .. text] = "needs the token <FIM_PREFIX>",
    ["--fim-rate 0.5 --pack"] = "separate windows of text",
    ["--profile --profile-step-start 12"] = "is not below --profile-step-end 12",
  } do
    t.fails(function()
      start(flags)
    end, message)
  end
end)

t.test("together they give one run on every layout, and across a resume", { slow = true }, function()
  local documents = {}
  for i = 1, 600 do
    documents[i] = json.encode { text = ("%d times %d is %d."):format(i % 13, i % 7, i % 13 * (i % 7)) }
  end
  local common = "--train-iters 12 --step-batch-size-schedule 0:3 150:6 500:9 --micro-batch-size 2 --eval-iters 1 "
    .. "--decoupled-lr 0.004 --decoupled-min-lr 0.001 --no-embedding-dropout --use-flash-attn --flash-attn-drop 0.2 "
    .. ("--tokenizer %s --split 90,10 --data-cache-path %s "):format(support.infilling_tokenizer(), t.path())
  local layouts = { "--tp 2 --sequence-parallel --use-distributed-optimizer", "--pp 2 --fsdp", "--cp 2 --pp 2" }
  for _, own in ipairs {
    "--apply-layernorm-1p --no-bias-gelu-fusion --mock-data ",
    LLAMA
      .. "--use-lf-gate --norm-dtype RMSNorm --fim-rate 0.7 --reset-position-ids --data-path "
      .. t.file(table.concat(documents, "\n"), ".jsonl"),
  } do
    local flags, folder, commands = common .. own .. " ", t.path(), {}
    local stopped, resumed = flags .. "--exit-interval 5 --save " .. folder, flags .. "--load " .. folder
    local alone = support.train(1, { flags, stopped, resumed })
    t.equal(column(alone[3], "loss"), { table.unpack(column(alone[1], "loss"), 6) })
    for i, layout in ipairs(layouts) do
      commands[i] = flags .. layout
    end
    for i, run in ipairs((support.train(4, commands))) do
      t.close(column(run, "loss"), column(alone[1], "loss"), { atol = 1e-5 }, layouts[i])
      t.close(column(run, "grad_norm"), column(alone[1], "grad_norm"), { rtol = 1e-4 }, layouts[i])
    end
  end
end)
