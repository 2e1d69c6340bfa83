-- A reproducible run has the same bits under any dp, pipeline, recomputation, sharding and thread count.
local ms = require "moonshard"
local merged = require("tests.pipeline.support").merged
local mesh = require "moonshard.mesh"
local random = require "tests.passes.random_models"
local t = require "tests.support"

local STEPS, LENGTH, WIDTH = 3, random.LENGTH, random.WIDTH

local OPTIMIZERS = {
  function()
    return ms.optim.adamw { lr = 0.01, clip = 0.5, weight_decay = 0.1 }
  end,
  function()
    return ms.optim.lamb { lr = 0.01, clip = 0.5, weight_decay = 0.1 }
  end,
  function()
    return ms.optim.sgd { lr = 0.01, momentum = 0.9, clip = 0.5, weight_decay = 0.1 }
  end,
  function()
    return ms.optim.muon { lr = 0.01, clip = 0.5, is_hidden = string.len }
  end,
}

local function pick(draw, ...)
  return (select(draw(select("#", ...)), ...))
end

local function exactly(value)
  if type(value) == "number" then
    return ("%a"):format(value)
  end
  return type(value) == "table" and ms.json.encode(value) or value
end

-- All that a run shows of itself.
local function bits_of(options, batch_of)
  local trainer <close> = ms.Trainer(merged(options, { reproducible = true }))
  local bits = {}
  for step = 1, STEPS do
    local result = trainer:step(batch_of(step))
    assert(result.grad_norm > 0 and (result.grad_norm < math.huge or result.loss_scale > 1), "that proves nothing")
    for key, value in pairs(result) do
      bits[("%d step: %s"):format(step, key)] = exactly(value)
    end
  end
  for i, param in ipairs(trainer:params()) do
    bits["weight: " .. param.name] = trainer:param(param.name):totable()
    local has_moment = i % 4 == 1 and trainer.optimizer:has(param.name)
    bits["moment: " .. param.name] = has_moment and trainer.optimizer:moment(param.name, 1):totable()
  end
  for key, value in pairs(trainer:evaluate(batch_of(STEPS + 1))) do
    bits["validation: " .. key] = exactly(value)
  end
  return bits
end

local function demand_equal(got, want, label)
  for key, value in ms.sorted_pairs(want) do
    t.equal(got[key], value, ("%s: %s"):format(label, key))
  end
end

-- What may differ, for a model of at least four layers.
local function random_layout(draw, kept, is_muon)
  local left = ms.world_size() // (kept.tp * kept.cp * kept.ep)
  local pp = math.min(random.divisor(draw, left), left % 4 == 0 and 4 or 3)
  pp = left % pp == 0 and pp or 2
  local options = {
    schedule = pick(draw, "none", "gpipe", "1f1b", "zb-h1", pp <= 2 and "zb-v" or "zb-h1"),
    recompute = pick(draw, "full", "selective", nil),
    recompute_layers = draw(3),
    shard_parameters = pick(draw, false, false, true, random.divisor(draw, left // pp * kept.cp * kept.ep)),
  }
  options.shard_optimizer = not is_muon and not options.shard_parameters and draw(2) == 1
  options.chunks = options.schedule == "gpipe" and pp <= 2 and 2 or nil
  return merged(kept, { pp = pp }), options
end

-- Against one rank, or where tp, cp or ep rules that out, against plain dp.
local function compare(seed, kept, options, batch_of, optimizer)
  local draw = random.generator(seed + 3000)
  options.optimizer, kept.seed = OPTIMIZERS[optimizer](), seed
  ms.init(kept)
  local want
  do
    local _ <close> = kept.tp * kept.cp * kept.ep == 1 and mesh.alone() or nil
    want = bits_of(options, batch_of)
  end
  local sizes, changes = random_layout(draw, kept, optimizer == 4)
  ms.init(sizes)
  local label = ("%s, %s, %s"):format(ms.json.encode(sizes), ms.json.encode(changes), options.optimizer.method)
  demand_equal(bits_of(merged(options, changes), batch_of), want, label)
end

local function random_kept(draw, has_experts)
  local kept = { tp = 1, cp = 1, ep = 1 }
  local axis = pick(draw, nil, nil, "tp", "cp")
  axis = has_experts and draw(2) == 1 and "ep" or axis
  if axis and ms.world_size() % 2 == 0 and ms.world_size() > 2 then
    kept[axis] = 2
  end
  return kept
end

local function compare_random_models(first_seed, last_seed)
  for seed = first_seed, last_seed do
    local draw = random.generator(seed + 1000)
    local rows = draw(13)
    local options = { model = random.model(seed), micro_batch_size = draw(3), logit_bytes = pick(draw, 1, 200, nil) }
    options.sequence_parallel = draw(2) == 1
    compare(seed, random_kept(draw, random.has_experts(seed)), options, function(step)
      local labels = ms.randint({ rows, LENGTH }, { high = 11, seed = step })
      return {
        x = ms.randn({ rows, LENGTH, WIDTH }, { seed = seed + step }),
        ids = ms.randint({ rows, LENGTH }, { high = 11, seed = 10 + step }),
        labels = ms.where(labels:eq(4), -100, labels),
      }
    end, draw(#OPTIMIZERS))
  end
end

local FAMILIES = {
  { family = "gpt", heads = 2, context = 16, dropout = 0.1 },
  { family = "llama", heads = 2, context = 16 },
  { family = "llama", heads = 2, context = 16, experts = 4, bias_rate = 0.01 },
  { family = "t5", heads = 2, context = 16, dropout = 0.1 },
  { family = "xl", heads = 2, context = 16 },
  { family = "rnn" },
}

local function built(config)
  return ms.models.build(merged({ layers = 4, width = 32, vocabulary = 67 }, config))
end

local function tokens_of(rows, has_decoder)
  return function(step)
    local labels = ms.randint({ rows, 16 }, { high = 67, seed = step })
    local tokens = ms.randint({ rows, 16 }, { high = 67, seed = 10 + step })
    local scored = ms.where(labels:lt(9), -100, labels)
    return { tokens = tokens, decoder_tokens = has_decoder and labels or nil, labels = scored }
  end
end

local function compare_families(first_seed, last_seed)
  for seed = first_seed, last_seed do
    local draw, config = random.generator(seed + 5000), FAMILIES[(seed - 1) % #FAMILIES + 1]
    local options = { model = built(config), micro_batch_size = draw(2), logit_bytes = pick(draw, 2000, nil) }
    options.dtype, options.sequence_parallel = pick(draw, "float32", "bfloat16", "float16"), draw(2) == 1
    options.fp8 = draw(3) == 1
    local kept = random_kept(draw, config.experts)
    kept.cp = config.family == "rnn" and 1 or kept.cp
    local done, why = pcall(compare, seed, kept, options, tokens_of(draw(9), config.family == "t5"), draw(#OPTIMIZERS))
    assert(done, ("%s in %s, fp8 %s: %s"):format(config.family, options.dtype, options.fp8, why))
  end
end

t.test("random models have the bits of one rank", { ranks = 4 }, function()
  compare_random_models(1, 6)
end)

t.test("many more random models do", { ranks = { 3, 4 }, slow = true }, function()
  compare_random_models(7, 30)
end)

t.test("built-in models do", { ranks = 4, slow = true }, function()
  compare_families(1, 3)
end)

t.test("every family does, in every dtype", { ranks = 4, slow = true }, function()
  compare_families(4, 15)
end)

t.test("with ep, the microbatches that meet in an expert are the same on any dp", { ranks = 6, slow = true }, function()
  local options = { model = built(merged(FAMILIES[3], { layers = 3 })), micro_batch_size = 1 }
  options.optimizer = OPTIMIZERS[2]()
  ms.init { ep = 2 }
  local want = bits_of(options, tokens_of(9))
  ms.init { ep = 2, pp = 3 }
  demand_equal(bits_of(options, tokens_of(9)), want, "pp 3")
end)

local function linear(batch)
  return ms.cross_entropy(ms.nn.linear("layer", batch.x, 5), batch.labels)
end

local function rows_of(count)
  return { x = ms.randn({ count, 3 }, { seed = 1 }), labels = ms.randint({ count }, { high = 5, seed = 2 }) }
end

local function linear_trainer(options)
  return ms.Trainer(merged({ model = linear, optimizer = OPTIMIZERS[2](), reproducible = true }, options or {}))
end

t.test("the steps are those of an ordinary run, up to rounding", function()
  for _, optimizer in ipairs(OPTIMIZERS) do
    local runs = {}
    for i, reproducible in ipairs { false, true } do
      local options = { optimizer = optimizer(), reproducible = reproducible, micro_batch_size = 1 }
      local trainer <close> = linear_trainer(options)
      trainer:step(rows_of(70))
      local result = trainer:step(rows_of(70))
      runs[i] = { result.loss, result.grad_norm, trainer:param("layer.weight"):totable() }
    end
    t.close(runs[2], runs[1])
  end
end)

t.test("DistributedFusedLamb has the bits of one rank, however it sums", { ranks = 4 }, function()
  local function bits(given)
    local options = merged({ learning_rate = 0.01, grad_clip = 0.1, alignment = 4 }, given)
    local optimizer = ms.optim.DistributedFusedLamb(options)
    return bits_of({ model = linear, optimizer = optimizer, micro_batch_size = 2, dtype = "float16" }, function()
      local batch = rows_of(11)
      return { x = batch.x:cast "float16", labels = batch.labels }
    end)
  end
  local want
  do
    local _ <close> = mesh.alone()
    want = bits {}
  end
  for i, given in ipairs { {}, { nproc_per_node = 2 }, { nproc_per_node = 2, use_hierarchical_allreduce = true } } do
    demand_equal(bits(given), want, i)
  end
end)

t.test("ranks may bring their own whole microbatches, and no other cut", { ranks = 4 }, function()
  local whole <close> = linear_trainer()
  local trainer <close> = linear_trainer()
  local batch = rows_of(19)
  local function own(first, count)
    local x, labels = batch.x:slice(1, first + 1, first + count), batch.labels:slice(1, first + 1, first + count)
    return { x = ms.from_rows(x), labels = ms.from_rows(labels) }
  end
  t.equal({ trainer:own_rows(19) }, ({ { 0, 8 }, { 8, 8 }, { 16, 3 }, { 19, 0 } })[ms.rank() + 1])
  t.equal(trainer:step(own(trainer:own_rows(19))), whole:step(batch))
  t.fails(function()
    trainer:step(own(4 * ms.rank(), 4))
  end, "whole microbatches of 8", "dp rank 1 start at 4", "trainer:own_rows(16)")
end)

t.test("a bad label and a gradient that is not finite stop the update on every rank", { ranks = 4 }, function()
  local trainer <close> = linear_trainer { shard_optimizer = true }
  local batch, is_last = rows_of(19), ms.arange(19):eq(18)
  t.fails(function()
    trainer:step { x = batch.x, labels = ms.where(is_last, 7, batch.labels) }
  end, "7 is outside 0 to 4")
  local result = trainer:step { x = ms.where(is_last:reshape { 19, 1 }, 1 / 0, batch.x), labels = batch.labels }
  t.equal({ result.skipped, trainer.updates }, { true, 0 })
  t.equal(trainer:step(batch).skipped, false)
end)

t.test("ranks that disagree on being reproducible are stopped before they start", { ranks = 2 }, function()
  local trainer <close> = linear_trainer { reproducible = ms.rank() == 0, micro_batch_size = 1 }
  t.fails(function()
    trainer:step(rows_of(4))
  end, "every rank must build the same model")
end)

t.test("what cannot be reproducible is refused", function()
  local function refuses(options, rows, ...)
    local trainer <close> = linear_trainer(options)
    t.fails(function()
      trainer:step(rows_of(rows))
    end, ...)
  end
  refuses({ optimizer = ms.optim.adamw { reduce_dtype = "bfloat16" } }, 4, "cannot sum gradients in bfloat16")
  local clipping = { clip_after_allreduce = false, grad_clip = 1 }
  refuses({ optimizer = ms.optim.DistributedFusedLamb(clipping) }, 4, "set clip_after_allreduce = true")
  refuses({ micro_batch_size = 1 }, 70000, "at most 65535 microbatches", "raise micro_batch_size")
  local function normalised(batch)
    local y = ms.nn.linear("layer", batch.x, 5)
    return (y - y:mean(1)):square():mean()
  end
  refuses({ model = normalised }, 4, "needs a result of the whole batch", "not reproducible")
end)
