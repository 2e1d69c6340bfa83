local ms = require "moonshard"
local support = require "tests.pipeline.support"
local t = require "tests.support"

local SHAPE = { layers = 4, heads = 4, width = 16, hidden = 22, context = 6, vocabulary = support.VOCABULARY }
local ALL = { "tokens", "query", "key", "value", "out", "up", "down" }
local LORA = { gpt = { rank = 3, dropout = 0.1, targets = ALL }, llama = { rank = 2, alpha = 5 } }

local function batch(step)
  return support.tokens(5, step % 2, 6)
end

local function trainer(family, lora, options)
  local config = { family = family, init_std = 0.2, kv_heads = family == "llama" and 2 or nil }
  local model = ms.models.build(support.merged(SHAPE, config))
  local optimizer = ms.optim.adamw { lr = 3e-3, epsilon = 1e-4, clip = 1 }
  local defaults = { model = model, optimizer = optimizer, lora = lora, micro_batch_size = 2 }
  return ms.Trainer(support.merged(defaults, options))
end

-- With `alone`, every rank runs the whole batch as one rank would.
local function train(it, steps, alone)
  local losses, norms = {}, {}
  for i = 1, steps do
    local result = it:step(alone and support.whole(batch(it.steps)) or batch(it.steps))
    losses[i], norms[i] = result.loss, result.grad_norm
  end
  return losses, norms
end

-- A name that is the same on every rank.
local function shared_path()
  local path = ms.broadcast_table({ path = ms.tensor({ t.path():byte(1, -1) }, "int32") }).path:totable()
  return string.char(table.unpack(path))
end

t.test("an adapted linear computes x (W + scale B A)ᵀ + b, and has that formula's gradients", function()
  local data = { x = ms.randn({ 3, 5 }, { seed = 1 }), y = ms.randn({ 3, 4 }, { seed = 2 }) }
  local it <close> = ms.Trainer {
    model = function(feeds)
      return ms.mse_loss(ms.nn.linear("fit", feeds.x, 4), feeds.y)
    end,
    optimizer = ms.optim.sgd { lr = 0.1 },
    lora = { rank = 2, alpha = 3 },
  }
  it:prepare(data)
  t.equal(it:param "fit.weight.lora_b", ms.zeros { 4, 2 })
  it:set_param("fit.weight.lora_b", ms.randn({ 4, 2 }, { seed = 3 }))
  local a, b = it:param "fit.weight.lora_a", it:param "fit.weight.lora_b"
  local weight = it:param "fit.weight" + 1.5 * ms.matmul(b, a)
  local miss = ms.matmul(data.x, weight, { transpose_y = true }) - data.y
  local of_weight = ms.matmul(miss, data.x, { transpose_x = true }) * (2 / 12)
  t.close(it:step(data, { update = false }).loss, (miss * miss):mean():item())
  t.close(it:grad "fit.weight.lora_a", 1.5 * ms.matmul(b, of_weight, { transpose_x = true }))
  t.close(it:grad "fit.weight.lora_b", 1.5 * ms.matmul(of_weight, a, { transpose_y = true }))
  t.close(ms.lora.merged(it:source()):read "fit.weight", weight)
end)

t.test("adapters start as no change, learn, and leave the model's own parameters alone", function()
  local plain <close> = trainer "gpt"
  local adapted <close> = trainer("gpt", {
    targets = { "attn.query", "block2.mlp.down" },
    trainable = function(name)
      return name == "norm.bias"
    end,
  })
  local before, trained = plain:evaluate(batch(0)).loss, {}
  t.close(train(adapted, 10)[1], before)
  assert(adapted:evaluate(batch(0)).loss < before - 0.05)
  for _, param in ipairs(adapted:params()) do
    if param.trainable then
      trained[#trained + 1] = param.name
    elseif not ms.lora.weight_of(param.name) then
      t.equal(adapted:param(param.name), plain:param(param.name), param.name)
    end
  end
  t.equal(#trained, 11)
  t.equal({ trained[6], trained[11] }, { "block2.mlp.down.weight.lora_b", "norm.bias" })
end)

t.test("merged weights give the adapted model's logits, with a tied head too, and read in slices", function()
  for family, lora in pairs(LORA) do
    local adapted <close> = trainer(family, lora)
    local plain <close> = trainer(family)
    train(adapted, 5)
    local logits, merged = adapted:predict(batch(9)).logits, ms.lora.merged(adapted:source())
    assert((logits - plain:predict(batch(9)).logits):abs():max():item() > 0.1)
    plain:load(adapted:source())
    t.close(plain:predict(batch(9)).logits, logits, { atol = 2e-5 }, family)
    t.equal(merged.names, plain:source().names)
    local name = "block1.mlp.up.weight"
    t.close(merged:read(name, 1, 3, 7), ms.slice(plain:param(name), 1, 3, 7))
    t.close(merged:read(name, 2, 2, 4), ms.slice(plain:param(name), 2, 2, 4))
  end
end)

t.test("a 16-bit run's adapters are merged from their masters, and rounded once, to the type asked for", function()
  local adapted <close>, name = trainer("llama", LORA.llama, { dtype = "bfloat16" }), "block1.attn.query.weight"
  train(adapted, 3)
  local a, b = adapted:param(name .. ".lora_a"), adapted:param(name .. ".lora_b")
  local exact, saved = ms.tensor(adapted:param(name), "float32") + 2.5 * ms.matmul(b, a), adapted:save(t.path())
  for _, dtype in ipairs { false, "float32", "float16" } do
    local live, converted = t.path(), t.path()
    ms.formats.export(adapted:source(), live, { dtype = dtype or nil })
    t.equal(t.run({ "convert", saved, converted, "--to", "hf", dtype and "--dtype=" .. dtype or nil }).code, 0)
    for _, folder in ipairs { live, converted } do
      local source <close> = ms.checkpoint.open(folder)
      t.equal(source:describe(name).dtype, dtype or "float32")
      t.close(source:read(name), exact, { rtol = dtype == "float16" and 2 ^ -11 or 0, atol = 1e-7 })
    end
  end
  for _, dtype in ipairs { "float32", "bfloat16" } do -- the latter into its masters
    local plain <close> = trainer("llama", nil, { dtype = dtype })
    plain:load(saved, { weights_only = true })
    plain:prepare(batch(0))
    t.close(plain:param(name), exact, { atol = 1e-7 }, dtype)
  end
end)

local function matches_one_rank(layouts)
  for family, lora in ms.sorted_pairs(LORA) do
    ms.init {}
    local reference <close> = trainer(family, lora)
    local losses, norms = train(reference, 8, true)
    local name = "block2.mlp.down.weight"
    local merged = ms.lora.merged(reference:source()):read(name)
    for i, layout in ipairs(layouts) do
      ms.init(layout[1])
      local it <close> = trainer(family, lora, layout[2])
      local got, got_norms = train(it, 8)
      local label, rounding = family .. " on layout " .. i, it.options.dtype ~= "float32" and 2 ^ -8
      t.close(got, losses, { atol = 1e-5, rtol = rounding or 0 }, label)
      t.close(got_norms, norms, { rtol = rounding and 10 * rounding or 1e-4 }, label)
      t.close(ms.lora.merged(it:source()):read(name), merged, { atol = rounding and 0.02 or 1e-5 }, label)
    end
  end
end

t.test("adapters train as on one rank under tp, dp and pp", { ranks = 2 }, function()
  matches_one_rank {
    { { tp = 2 } },
    { { tp = 2 }, { sequence_parallel = true, recompute = "full" } },
    { {}, { shard_optimizer = true } },
    { { pp = 2 } },
    { { pp = 2 }, { schedule = "zb-v", chunks = 2 } },
    { { tp = 2 }, { dtype = "bfloat16" } },
  }
end)

t.test("adapters train as on one rank under pairs of those", { ranks = 4, slow = true }, function()
  matches_one_rank {
    { { tp = 2, pp = 2 }, { sequence_parallel = true, chunks = 2 } },
    { { tp = 2 }, { shard_optimizer = true, recompute = "selective" } },
    { { pp = 2 }, { schedule = "zb-h1", dtype = "float16", loss_scale = 256 } },
    { { pp = 4 }, { schedule = "gpipe" } },
  }
end)

t.test("a stage with nothing to train takes part in a pipeline", { ranks = 2 }, function()
  for _, target in ipairs { "block1.mlp.up", "block4.mlp.up" } do
    ms.init {}
    local reference <close> = trainer("llama", { targets = { target } })
    local losses = train(reference, 3, true)
    ms.init { pp = 2 }
    local it <close> = trainer("llama", { targets = { target } })
    t.close(train(it, 3), losses, { atol = 1e-5 }, target)
  end
end)

t.test("adapters resume exactly, and on other layouts; a plain save takes new ones", { ranks = 2 }, function()
  local base, saved = shared_path(), shared_path()
  ms.init { seed = 3 }
  local plain <close> = trainer "gpt"
  train(plain, 2)
  plain:save(base)
  local start = plain:evaluate(batch(0)).loss

  ms.init { tp = 2 }
  local first <close> = trainer("gpt", LORA.gpt)
  first:load(base, { weights_only = true })
  t.close(train(first, 3)[1], start)
  first:save(saved)
  local score, losses = first:evaluate(batch(0)).loss, train(first, 3)
  for i, layout in ipairs { { tp = 2 }, { pp = 2 }, {} } do
    ms.init(layout)
    local resumed <close> = trainer("gpt", LORA.gpt)
    resumed:load(saved)
    t.close(train(resumed, 3), losses, { atol = i == 1 and 0 or 1e-5 })
    local merged <close> = trainer "gpt"
    merged:load(saved, { weights_only = true })
    t.close(merged:evaluate(batch(0)).loss, score, { atol = 1e-5 })
  end
end)

t.test("wrong options are errors", function()
  local function fails(lora, ...)
    t.fails(function()
      trainer("gpt", lora):prepare(batch(0))
    end, "lora_test.lua:", ...)
  end
  fails({ rank = 0 }, "lora: rank must be at least 1")
  fails({ ranks = 4 }, "did you mean 'rank'?")
  fails({ targets = {} }, "each of targets must be a string")
  fails({ targets = { "query", "q_proj" } }, "the target 'q_proj'", "down, key, out, query, tokens, up, value")
  fails({ targets = { "uery" } }, "the target 'uery'")
  fails({ targets = function() end }, "no layer got an adapter")
end)
