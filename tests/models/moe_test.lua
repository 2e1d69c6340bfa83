-- nn.moe against PyTorch on each layout, and what a Trainer keeps of its loads.
local ms = require "moonshard"
local merged = require("tests.pipeline.support").merged
local t = require "tests.support"
local expected = require "tests.models.moe_expected"
local oracle = require "tests.models.oracle"
local support = require "tests.checkpoint.support"
local nn = ms.nn

local EXPERTS, WIDTH, HIDDEN, STEPS = 6, 4, 3, 3
local LAYERS, LENGTHS = { "block1.mlp", "block2.mlp" }, { { 6 }, { 3 }, { 0 }, { 5 }, { 1 } }

local CASES = {
  mixtral = { gated = true, bias = false, balance_loss = 0.3 },
  switch = { top_k = 1, balance_loss = 0.3, z_loss = 0.1, mask = true },
  deepseek = {
    top_k = 3,
    gated = true,
    bias = false,
    score = "sigmoid",
    shared_hidden = 5,
    balance_loss = 0.2,
    balance = "sequence",
    bias_rate = 0.02,
    mask = true,
  },
}

local function model_of(case)
  return function(batch)
    local options = merged({ experts = EXPERTS }, case)
    options.mask = case.mask and batch.mask
    local x = nn.vocab_embedding("tokens", batch.tokens, oracle.VOCABULARY, WIDTH)
    for i = 1, #LAYERS do
      local _ <close> = ms.layer("block" .. i)
      x = x + nn.moe("mlp", x, HIDDEN, options)
    end
    local logits = nn.column_linear("head", x, oracle.VOCABULARY, { bias = false })
    return ms.cross_entropy(logits, batch.labels), { logits = logits }
  end
end

local function batch_of(step)
  return merged(oracle.batch(step), { mask = ms.arange(oracle.CONTEXT):lt(ms.tensor(LENGTHS, "int64")) })
end

local function trainer_of(case, options)
  local trainer = ms.Trainer(merged({ model = model_of(case), optimizer = ms.optim.sgd { lr = 0.1 } }, options or {}))
  trainer:prepare(batch_of(1))
  for key, parameter in ipairs(oracle.sorted_parameters(trainer)) do
    if parameter.trainable then
      trainer:set_param(parameter.name, ms.tensor(oracle.wave(parameter.elements, key)):reshape(parameter.shape))
    end
  end
  return trainer
end

local function append(list, more)
  table.move(more, 1, #more, #list + 1, list)
end

local function compare(name, options, label)
  local trainer <close> = trainer_of(CASES[name], options)
  local got = { loss = {}, balance_loss = {}, z_loss = {}, counts = {}, biases = {}, gradients = {} }
  for step = 1, STEPS do
    local result = trainer:step(batch_of(step))
    got.loss[step], got.balance_loss[step], got.z_loss[step] = result.loss, result.balance_loss, result.z_loss
    for _, layer in ipairs(LAYERS) do
      append(got.counts, result.expert_counts[layer])
    end
  end
  for _, parameter in ipairs(trainer:params()) do
    if parameter.trainable then
      got.gradients[parameter.name] = trainer:grad(parameter.name):reshape({ -1 }):totable()
    else
      append(got.biases, trainer:param(parameter.name):totable())
    end
  end
  for key, values in ms.sorted_pairs(got) do
    t.close(values, expected[name][key] or {}, { rtol = 1e-4, atol = 1e-6 }, ("%s, %s: %s"):format(label, name, key))
  end
end

local function compare_all(layouts)
  for _, layout in ipairs(layouts) do
    ms.init(layout.mesh or {})
    for name in ms.sorted_pairs(CASES) do
      compare(name, layout.options, layout[1])
    end
  end
end

t.test("losses, counts, gradients and biases are PyTorch's over three steps", function()
  compare_all {
    { "whole" },
    { "microbatches", options = { micro_batch_size = 2 } },
    { "recomputed", options = { micro_batch_size = 3, recompute = "full" } },
  }
end)

t.test("so they are on two ranks", { ranks = 2 }, function()
  compare_all {
    { "dp", options = { micro_batch_size = 2 } },
    { "tp", mesh = { tp = 2 }, options = { sequence_parallel = true } },
    { "pp", mesh = { pp = 2 }, options = { micro_batch_size = 2 } },
    { "ep", mesh = { ep = 2 }, options = { micro_batch_size = 2 } },
  }
end)

t.test("so they are with the other axes and options", { ranks = { 2, 3 }, slow = true }, function()
  local size = ms.world_size()
  compare_all {
    { "tp", mesh = { tp = size }, options = { micro_batch_size = 2, recompute = "selective" } },
    { "cp", mesh = { cp = size }, options = { micro_batch_size = 2 } },
    { "ep", mesh = { ep = size }, options = { shard_optimizer = true, recompute = "full" } },
    { "fsdp", options = { shard_parameters = true, micro_batch_size = 1 } },
  }
end)

t.test("so they are with two axes at once", { ranks = 4, slow = true }, function()
  compare_all {
    { "pp x ep", mesh = { pp = 2, ep = 2 }, options = { micro_batch_size = 1, schedule = "zb-h1" } },
    { "tp x ep", mesh = { tp = 2, ep = 2 }, options = { sequence_parallel = true, recompute = "full" } },
    { "tp x pp", mesh = { tp = 2, pp = 2 }, options = { sequence_parallel = true, micro_batch_size = 2 } },
    { "cp x ep", mesh = { cp = 2, ep = 2 } },
    { "ep x fsdp", mesh = { ep = 2 }, options = { shard_parameters = true, micro_batch_size = 1 } },
  }
end)

t.test("so they are where ep does not divide the experts", { ranks = 4 }, function()
  compare_all { { "ep", mesh = { ep = 4 }, options = { micro_batch_size = 1 } } }
end)

t.test("an expert with all tokens is its MLP, and one with none has no gradient", { ranks = { 1, 2 } }, function()
  ms.init { ep = ms.world_size() }
  local batch = { x = ms.tensor(oracle.wave(5 * WIDTH, 1)):reshape({ 5, WIDTH }):abs() }
  local function train(layer)
    local trainer = ms.Trainer {
      model = function(feeds)
        return layer(feeds.x):square():mean()
      end,
      optimizer = ms.optim.sgd {},
    }
    trainer:prepare(batch)
    return trainer
  end
  local mixture <close> = train(function(x)
    return nn.moe("mlp", x, HIDDEN, { experts = 4, top_k = 1, renormalize = true, bias = false })
  end)
  local dense <close> = train(function(x)
    return nn.mlp("mlp", x, HIDDEN, { bias = false })
  end)
  mixture:set_param("mlp.router.weight", ms.tensor({ { 0 }, { 0 }, { 1 }, { 0 } }, "float32"):expand { 4, WIDTH })
  for _, name in ipairs { "up", "down" } do
    dense:set_param(("mlp.%s.weight"):format(name), mixture:param(("mlp.experts.%s.weight"):format(name))[3])
  end
  local result = mixture:step(batch)
  t.close(result.loss, dense:step(batch).loss)
  t.equal({ result.expert_counts, result.load_min, result.load_max }, { { mlp = { 0, 0, 5, 0 } }, 0, 4 })
  for _, name in ipairs { "up", "down" } do
    local gradient = mixture:grad(("mlp.experts.%s.weight"):format(name))
    t.close(gradient[3], dense:grad(("mlp.%s.weight"):format(name)))
    t.equal(gradient:abs():sum({ 2, 3 }):gt(0), { false, false, true, false })
  end
end)

local STEERED = { balance_loss = 0.3, bias_rate = 0.02, mask = true }

local function kept_by(trainer)
  local kept = {}
  for _, layer in ipairs(LAYERS) do
    kept[layer] = { trainer:state(layer .. ".counts"):totable(), trainer:param(layer .. ".router.balance"):totable() }
  end
  return kept
end

t.test("only an update changes the counts and the bias", function()
  local trainer <close> = trainer_of(STEERED)
  local counts = trainer:step(batch_of(1)).expert_counts
  local kept, unscored, bad = kept_by(trainer), batch_of(2), batch_of(2)
  t.equal(kept[LAYERS[1]][1], counts[LAYERS[1]])
  unscored.labels, bad.labels = unscored.labels * 0 - 100, bad.labels + 1000

  t.equal(trainer:evaluate(batch_of(2)).balance_loss, nil)
  trainer:predict(batch_of(2))
  trainer:step(batch_of(2), { update = false })
  assert(trainer:step(unscored).skipped)
  t.fails(function()
    trainer:step(bad)
  end, "label")
  trainer:set_param("head.weight", trainer:param "head.weight" / 0)
  assert(trainer:step(batch_of(2)).skipped)
  t.equal(kept_by(trainer), kept)
end)

t.test("the counts outlast a change in the batch's rows", function()
  local trainer <close> = trainer_of(STEERED)
  trainer:step(batch_of(1))
  local kept, short = kept_by(trainer), {}
  for name, feed in pairs(batch_of(2)) do
    short[name] = feed:slice(1, 1, 2)
  end
  trainer:step(short, { update = false })
  t.equal(kept_by(trainer), kept)
end)

t.test("a frozen router keeps its bias", function()
  local trainer <close> = trainer_of(STEERED, {
    trainable = function(name)
      return not name:find "block1"
    end,
  })
  trainer:step(batch_of(1))
  t.equal(trainer:param("block1.mlp.router.balance"):abs():max():item(), 0)
  t.close(trainer:param("block2.mlp.router.balance"):abs():max():item(), STEERED.bias_rate)
end)

t.test("a save resumes bit for bit, and opens on another layout", { ranks = { 1, 2 } }, function()
  local size, folder = ms.world_size(), support.folder()
  ms.init { pp = size }
  local first <close> = trainer_of(STEERED)
  first:step(batch_of(1))
  first:save(folder)
  local kept, result = kept_by(first), first:step(batch_of(2))
  local after = kept_by(first)
  for _, layout in ipairs { { pp = size }, { ep = size } } do
    ms.init(layout)
    local second <close> = ms.Trainer { model = model_of(STEERED), optimizer = ms.optim.sgd { lr = 0.1 } }
    second:load(folder)
    second:prepare(batch_of(2))
    t.equal(kept_by(second), kept)
    local again = second:step(batch_of(2))
    t.close(again.grad_norm, result.grad_norm, { rtol = layout.pp and 0 or 1e-5 })
    t.equal(kept_by(second), after)
  end
end)

t.test("a layer that is called twice balances each call", function()
  local trainer <close> = ms.Trainer {
    model = function(batch)
      local _ <close> = ms.name_scope("loop", { reuse = true })
      local x = nn.embedding("tokens", batch.tokens, oracle.VOCABULARY, WIDTH)
      for _ = 1, 2 do
        x = nn.moe("mlp", x, HIDDEN, { experts = 3, bias_rate = 0.25 })
      end
      return x:square():mean()
    end,
    optimizer = ms.optim.sgd {},
  }
  local counts, wanted = trainer:step(batch_of(1)).expert_counts, 0
  for _, name in ipairs { "loop.mlp", "loop.mlp#2" } do
    local own = ms.tensor(counts[name], "float32")
    wanted = wanted + 0.25 * (own:mean() - own):sign()
  end
  t.equal(trainer:param "loop.mlp.router.balance", wanted)
end)

local SIZES = { layers = 2, heads = 2, width = 8, context = 12, vocabulary = oracle.VOCABULARY, init_std = 0.5 }

t.test("a decoder does not count what follows a row's last scored token", function()
  local model = ms.models.llama(merged(SIZES, { experts = 4, dense_layers = { 1 } }))
  local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0.1 } }
  local batch = oracle.batch(1)
  local padded = {
    tokens = ms.concat({ batch.tokens, batch.tokens * 0 }, 2),
    labels = ms.concat({ batch.labels, batch.labels * 0 - 100 }, 2),
  }
  trainer:step(oracle.batch(2))
  local wanted, got = trainer:step(batch, { update = false }), trainer:step(padded, { update = false })
  t.equal(ms.tensor(wanted.expert_counts["block2.mlp"]):sum():item(), 2 * oracle.BATCH * oracle.CONTEXT)
  t.equal(got.expert_counts, { ["block2.mlp"] = wanted.expert_counts["block2.mlp"] })
  t.close({ got.balance_loss, got.grad_norm }, { wanted.balance_loss, wanted.grad_norm })
end)

t.test("a frozen model inside another is neither balanced nor changed", function()
  local model, folder = ms.models.llama(merged(SIZES, { experts = 4, bias_rate = 0.5 })), support.folder()
  local first <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {} }
  first:step(oracle.batch(1))
  first:save(folder)
  local policy = ms.models.load(folder, { dropout = false })
  local reference = ms.models.reference(policy)
  local trainer <close> = ms.Trainer {
    model = function(batch)
      return policy(batch) - reference(batch)
    end,
    optimizer = ms.optim.sgd {},
  }
  local counts, name = trainer:step(oracle.batch(2)).expert_counts, "block1.mlp.router.balance"
  t.equal(counts, first:step(oracle.batch(2), { update = false }).expert_counts)
  t.equal(trainer:param("reference." .. name), first:param(name))
  assert(trainer:param(name):ne(first:param(name)):sum():item() > 0)
end)

t.test("a router stays out of fp8", function()
  local model = ms.models.llama(merged(SIZES, { experts = 4, shared_hidden = 8 }))
  local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {}, fp8 = true }
  trainer:step(oracle.batch(1))
  local names = table.concat(trainer.fp8:maxima(trainer.optimizer).names, " ")
  assert(names:find "mlp.shared.up" and not names:find "router", names)
end)

t.test("a mixture generates the same with and without its cache", { ranks = { 1, 2 } }, function()
  ms.init { ep = ms.world_size() }
  local trainer <close> = ms.Trainer { model = ms.models.gpt(merged(SIZES, { experts = 4, tied = false })) }
  local tokens = { 3, 1, 4 }
  local written = ms.models.generate(trainer, tokens, { length = 6, temperature = 0 })
  for _ = 1, 6 do
    local logits = trainer:predict({ tokens = ms.tensor({ tokens }, "int64") }).logits
    tokens[#tokens + 1] = logits[1][#tokens]:argmax():item()
  end
  t.equal(written, string.char(table.unpack(tokens, 4)))
end)

t.test("bad options are refused with what would work", { ranks = 2 }, function()
  ms.init { ep = 2 }
  for _, case in ipairs {
    { { experts = 1 }, "moe 'block1.mlp': ep = 2 ranks need an expert each, but experts = 1; use ep = 1," },
    { { top_k = 7 }, "a token cannot choose 7 of 6 experts" },
    { { z_loss = -1 }, "z_loss" },
  } do
    t.fails(function()
      trainer_of(case[1])
    end, "moe_test.lua:", case[2])
  end
  t.fails(function()
    local trainer <close> = ms.Trainer { model = ms.models.llama(SIZES), optimizer = ms.optim.sgd {} }
    local train = { count = oracle.BATCH }
    function train.batch()
      return oracle.batch(1)
    end
    ms.training.run(trainer, { train = train }, { batch_size = oracle.BATCH, steps = 1 })
  end, "ep = 2 needs experts, and this model has none")
  t.fails(function()
    ms.models.llama(merged(SIZES, { top_k = 1 }))
  end, "`top_k` is for a mixture of experts; give `experts` too")
end)
