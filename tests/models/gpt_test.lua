-- A tiny GPT against PyTorch. gpt_oracle.py wrote the expected values, from the same weights and batches.
local ms = require "moonshard"
local t = require "tests.support"
local expected = require "tests.models.gpt_expected"
local oracle = require "tests.models.oracle"

local SIZES = { layers = 2, heads = 2, width = 8, hidden = 12, context = 6, vocabulary = 19 }
local batch, sorted_parameters, wave = oracle.batch, oracle.sorted_parameters, oracle.wave

local function make_trainer(optimizer)
  ms.init { tp = math.min(2, ms.world_size()) }
  local trainer = ms.Trainer { model = ms.models.gpt(SIZES), optimizer = optimizer, micro_batch_size = 2 }
  return oracle.set_weights(trainer)
end

t.test("the loss and every gradient match PyTorch's", { ranks = { 1, 4 } }, function()
  oracle.compare(make_trainer(ms.optim.sgd {}), batch(1), expected)
end)

for name, options in ms.sorted_pairs {
  adamw = { lr = 0.01, epsilon = 1e-6, weight_decay = 0.1, clip = 1 },
  lamb = { lr = 0.01, epsilon = 1e-6, weight_decay = 0.1, clip = 1 },
  sgd = { lr = 0.1, momentum = 0.9, weight_decay = 0.1, clip = 1 },
} do
  t.test(("ten steps of %s match PyTorch's"):format(name), { ranks = { 1, 4 } }, function()
    local trainer = make_trainer(ms.optim[name](options))
    for step = 1, 10 do
      local result = trainer:step(batch(step))
      t.close(result.loss, expected[name].losses[step], { atol = 1e-5 })
      t.close(result.grad_norm, expected[name].grad_norms[step], { rtol = 1e-4 })
    end
    for i, parameter in ipairs(sorted_parameters(trainer)) do
      local weights = trainer:param(parameter.name):reshape { -1 }
      local projection = (weights * ms.tensor(wave(parameter.elements, 0))):sum():item()
      -- A key bias has no effect on the loss. Its gradient is rounding error, which Adam's division blows up.
      if name == "sgd" or not parameter.name:find "key%.bias" then
        t.close(projection, expected[name].projections[i], { atol = 5e-5 }, parameter.name)
      end
    end
  end)
end

t.test("weights start as Megatron's do", function()
  local trainer = ms.Trainer {
    model = ms.models.gpt { layers = 8, heads = 2, width = 64, context = 100, vocabulary = 101 },
  }
  trainer:prepare(batch(1))
  local count = 0
  for _, parameter in ipairs(trainer:params()) do
    local name, value = parameter.name, trainer:param(parameter.name)
    count = count + parameter.elements
    if value.ndim == 1 then
      t.equal(value:totable(), ms.full(value.shape, name:find "weight$" and 1 or 0):totable())
    else
      local deviation = (name:find "%.out%." or name:find "%.down%.") and 0.02 / 4 or 0.02
      t.close(math.sqrt(value:square():mean():item()), deviation, { rtol = 0.05 })
    end
  end
  t.equal(count, (101 + 100 + 2) * 64 + 8 * (12 * 64 * 64 + 13 * 64))
end)

t.test("a prefix has the logits that it has in the whole sequence", { ranks = { 1, 4 } }, function()
  local trainer, tokens = make_trainer(ms.optim.sgd {}), batch(1).tokens
  local prefix = trainer:predict({ tokens = tokens:slice(2, 1, 4) }).logits
  t.close(prefix, trainer:predict({ tokens = tokens }).logits:slice(2, 1, 4), { rtol = 1e-5, atol = 1e-5 })
  t.fails(function()
    trainer:predict { tokens = ms.concat({ tokens, tokens }, 2) }
  end, "batch.tokens is [5, 12]", "context = 6")
end)

t.test("a model that learned a phrase writes it, past its context", { ranks = { 1, 4 } }, function()
  ms.init { tp = math.min(2, ms.world_size()) }
  local phrase = "the quick brown fox. "
  local samples = ms.data.samples(ms.data.text(phrase:rep(50)), { length = 20 })
  local trainer = ms.Trainer {
    model = ms.models.gpt { layers = 1, heads = 2, width = 32, context = 20, vocabulary = 301 },
    optimizer = ms.optim.adamw { lr = ms.schedules.decay { lr = 0.01, warmup = 10, total = 150 }, clip = 1 },
  }
  for _ = 1, 150 do
    trainer:step(samples:batch(trainer.samples, 8))
  end
  local function generate(options)
    options.context, options.length = 20, 33
    return ms.models.generate(trainer, "the quick", options)
  end
  t.equal(generate { temperature = 0 }, " brown fox. " .. phrase)
  t.equal(generate { temperature = 5, seed = 1 }, generate { temperature = 5, seed = 1 })
  assert(generate { temperature = 5, seed = 1 } ~= generate { temperature = 5, seed = 2 })
end)
