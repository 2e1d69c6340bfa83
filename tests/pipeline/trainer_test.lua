-- The Trainer's calls, its memory and its traffic, in a pipeline and with a split sequence.
local blamed = require "tests.lua.blame"
local ms = require "moonshard"
local support = require "tests.pipeline.support"
local t = require "tests.support"

local function new_trainer(options)
  local defaults = { model = support.gpt(4), optimizer = ms.optim.lamb { lr = 0.01 }, micro_batch_size = 2 }
  return ms.Trainer(support.merged(defaults, options))
end

local function as_one_rank(body)
  ms.init { seed = 5 }
  return body(support.whole)
end

local function on(mesh, body)
  ms.init(support.merged(mesh, { seed = 5 }))
  return body(support.merged)
end

t.test("predict and evaluate may come before any step, or without an optimizer", { ranks = 4 }, function()
  local batch = support.tokens(7, 1)
  local function run(feed)
    local trainer <close> = new_trainer { schedule = "zb-v" }
    local logits = trainer:predict(feed { tokens = batch.tokens:rows(1, 1) }).logits
    local before, step = trainer:evaluate(feed(batch)), trainer:step(feed(batch))
    local reader <close> = ms.Trainer { model = support.gpt(4), schedule = "zb-v", scope = trainer.scope }
    reader:prepare(feed(batch))
    return { logits:totable(), before.loss, step.loss, reader:evaluate(feed(batch)).loss }
  end
  t.close(on({ pp = 2 }, run), as_one_rank(run), { atol = 1e-5 })
end)

t.test("a parameter that only training reads waits on its own stage", { ranks = 2 }, function()
  local function model(batch, ctx)
    local x = batch.x
    for i = 1, 2 do
      local _ <close> = ms.layer("layer" .. i)
      local gain = ms.param("gain", { 1 }, { init = 3 })
      x = ctx.training and x * gain or x
    end
    return x:mean()
  end
  ms.init { pp = 2 }
  local trainer <close> = new_trainer { model = model }
  local batch = { x = ms.ones { 4, 1 } }
  t.equal({ trainer:evaluate(batch).loss, trainer:step(batch).loss }, { 1, 9 })
end)

t.test("every rank reads and sets any stage's parameters, and sees all trust ratios", { ranks = 4 }, function()
  local batch = support.tokens(7, 1)
  local function run(feed)
    local trainer <close> = new_trainer {
      shard_optimizer = true,
      trainable = function(name)
        return support.has_gradient(name) and not name:find "^block4.mlp"
      end,
    }
    trainer:prepare(feed(batch))
    local names, values = { "tokens.weight", "block1.norm1.weight", "block4.mlp.up.weight", "norm.bias" }, {}
    for i, name in ipairs(names) do
      trainer:set_param(name, ms.randn(trainer:param(name).shape, { seed = i }))
    end
    trainer:step(feed(batch))
    support.check_copies(trainer)
    for _, name in ipairs(names) do
      values[name] = trainer:param(name):totable()
    end
    return { values = values, ratios = trainer:trust_ratios() }
  end
  local expected = as_one_rank(run)
  t.close(on({ pp = 2 }, run), expected, { rtol = 1e-4, atol = 1e-5 })
  t.close(on({ pp = 2, tp = 2 }, run), expected, { rtol = 1e-4, atol = 1e-5 })
end)

t.test("two Trainers take turns on one scope's stages", { ranks = 2 }, function()
  local batch = support.tokens(5, 1)
  local function run(feed)
    local first <close> = new_trainer { optimizer = ms.optim.sgd { lr = 0.1 } }
    local second <close> = new_trainer { optimizer = ms.optim.sgd {}, schedule = "zb-h1", scope = first.scope }
    return { first:step(feed(batch)).loss, second:step(feed(batch)).loss, first:step(feed(batch)).loss }
  end
  t.close(on({ pp = 2 }, run), as_one_rank(run), { atol = 1e-5 })
end)

t.test("a scope whose parameters lie on other ranks is refused", { ranks = 2 }, function()
  local function shares(owner, options, ...)
    t.fails(function()
      new_trainer(support.merged(options, { scope = owner.scope })):prepare(support.tokens(2, 1))
    end, ...)
  end
  local plain = new_trainer()
  plain:prepare(support.tokens(2, 1))
  ms.init { pp = 2 }
  shares(plain, {}, "'tokens.weight' was made outside a pipeline")
  local staged = new_trainer()
  staged:prepare(support.tokens(2, 1))
  shares(staged, { chunks = 2 }, "'block2.norm1.weight' is on pipeline rank 0", "reads it on 1")
  ms.init {}
  shares(staged, {}, "'tokens.weight' was made in a pipeline")
end)

t.test("replicas may bring uneven rows of their own, or none", { ranks = 4 }, function()
  local batch = support.tokens(7, 1)
  local expected = as_one_rank(function(feed)
    local trainer <close> = new_trainer()
    local logits = trainer:predict(feed(batch)).logits
    return { logits = logits, step = trainer:step(feed(batch)) }
  end)
  for _, first_rows in ipairs { 0, 2, 7 } do
    local mesh = ms.init { pp = 2, seed = 5 }
    local function own(tensor)
      return mesh.dp.rank == 0 and tensor:rows(1, first_rows) or tensor:rows(first_rows + 1, 7)
    end
    local trainer <close> = new_trainer { chunks = 2 }
    local feeds = { tokens = ms.from_rows(own(batch.tokens)), labels = ms.from_rows(own(batch.labels)) }
    t.close(trainer:predict(feeds).logits, own(expected.logits), { atol = 1e-5 })
    t.close(trainer:step(feeds), expected.step, { rtol = 1e-5 })
  end
end)

t.test("validation scores each sample once, though they do not divide among the ranks", { ranks = 4 }, function()
  ms.init { pp = 2 }
  local samples = 23
  local trainer <close> = ms.Trainer {
    model = function(batch)
      local x = batch.worth
      for i = 1, 2 do
        local _ <close> = ms.layer("layer" .. i)
        x = x * ms.param("one", { 1 }, { init = 1 })
      end
      return x:mean()
    end,
    micro_batch_size = 2,
  }
  local dataset = { count = samples }
  function dataset.batch(_, first, size) -- sample i is worth 2^i, so a total says how often each was scored
    return { worth = 2 ^ ms.arange(size, { start = first, dtype = "float32" }) }
  end
  for _, size in ipairs { 1, 7, 11, 100 } do
    local loss, scored = ms.training.evaluate(trainer, dataset, size)
    t.equal(scored, samples)
    t.close(loss * samples, 2 ^ samples - 1, { atol = 0.9 })
  end
end)

t.test("a bad id on the first stage, or label on the last, stops the step on all", { ranks = 4 }, function()
  ms.init { pp = 4 }
  local trainer <close> = new_trainer()
  local batch = support.tokens(5, 1)
  local before = trainer:evaluate(batch)
  for _, feed in ipairs { "tokens", "labels" } do
    for _, call in ipairs { trainer.step, trainer.evaluate } do
      t.fails(function()
        call(trainer, support.merged(batch, { [feed] = ms.where(batch[feed]:eq(3), 99, batch[feed]) }))
      end, "99 is outside 0 to 12")
    end
  end
  t.equal({ trainer:evaluate(batch), trainer.steps }, { before, 0 })
  assert(not trainer:step(batch).skipped)
end)

t.test("in fp16 all stages skip the same steps, and divide out one loss scale", { ranks = 4 }, function()
  local batch = support.tokens(6, 1)
  local function run(feed)
    local trainer <close> = new_trainer { dtype = "float16", loss_scale = { initial = 2 ^ 24, hysteresis = 1 } }
    local result
    repeat
      result = trainer:step(feed(batch))
    until not result.skipped
    support.check_copies(trainer)
    return { result.loss, result.grad_norm, result.loss_scale, trainer.steps }
  end
  local expected = on({}, run)
  assert(expected[4] > 3, "no step overflowed")
  t.close(on({ pp = 2 }, run), expected, { rtol = 2 ^ -8 })
end)

local function bad_schedule(body, ...)
  local code = [[
    local function mine(p) %s end
    local model = ms.models.gpt { layers = 2, heads = 1, width = 4, context = 3, vocabulary = 5 }
    local trainer = ms.Trainer { model = model, optimizer = ms.optim.sgd {}, micro_batch_size = 1, schedule = mine }
    local ids = ms.zeros({ 2, 3 }, { dtype = "int64" })
    trainer:step { tokens = ids, labels = ids } -- here]]
  blamed(code:format(body), "the schedule (user.lua:1)", ...)
end

t.test("a schedule that deadlocks or omits a backward ends with the cause and the line", { ranks = 2 }, function()
  ms.init { pp = 2 }
  bad_schedule(
    "return ms.pipeline.schedules[p.rank == 0 and 'none' or 'gpipe'](p)",
    "deadlocks: rank 0, at backward 1, waits for rank 1's backward 1; ",
    "rank 1, at forward 2, waits for rank 0's forward 2"
  )
  bad_schedule("local all = ms.pipeline.schedules.gpipe(p) all[4] = nil return all", "rank 0 has no backward 2")
end)

t.test("ranks that hold different schedules are stopped before they start", { ranks = 2 }, function()
  ms.init { pp = 2 }
  local trainer <close> = new_trainer { schedule = ms.rank() == 0 and "none" or "gpipe" }
  t.fails(function()
    trainer:step(support.tokens(4, 1))
  end, "every rank must build the same model")
end)

local function activation_bytes(microbatches, options)
  local model = support.gpt(8, { width = 64, context = 32 })
  local trainer <close> = new_trainer(support.merged({ model = model, micro_batch_size = 4 }, options))
  return trainer:lowered(support.tokens(4 * microbatches, 1, 32)).arena_bytes
end

t.test("activation memory grows with the microbatches under GPipe, but not under 1F1B", { ranks = 4 }, function()
  ms.init { pp = 4 }
  local more_feeds = (32 - 8) * 4 * 32 * 2 * 8 -- the arena also holds the whole batch's int64 tokens and labels
  assert(activation_bytes(32) <= activation_bytes(8) + more_feeds)
  assert(activation_bytes(32, { schedule = "gpipe" }) > 3 * activation_bytes(8, { schedule = "gpipe" }))
  local by_rank = ms.all_gather(ms.tensor({ activation_bytes(8) }, "int64")):totable()
  assert(by_rank[1] > by_rank[2] and by_rank[2] > by_rank[3] and by_rank[3] > by_rank[4])
end)

t.test("recomputation and a split sequence each lower activation memory", { ranks = 2 }, function()
  for _, mesh in ipairs { { pp = 2 }, { tp = 2 } } do
    ms.init(mesh)
    local plain, selective = activation_bytes(4), activation_bytes(4, { recompute = "selective" })
    assert(selective < 0.8 * plain and activation_bytes(4, { recompute = "full" }) < 0.5 * plain)
  end
  assert(activation_bytes(4, { sequence_parallel = true }) < 0.85 * activation_bytes(4))
end)
