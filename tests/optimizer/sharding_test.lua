-- Who holds the optimizer's state, and how it is laid out.
local ms = require "moonshard"
local oracle = require "tests.optimizer.oracle"
local problem = require "tests.optimizer.problem"
local t = require "tests.support"

local function layout_of(tensors, optimizer, shard)
  local trainer = problem.trainer(tensors, optimizer, { shard_optimizer = shard })
  trainer:prepare(problem.batch(tensors, problem.rows(tensors, 1)))
  return trainer.optimizer:layout()
end

t.test("state per rank falls as 1 / dp", { ranks = { 2, 3, 4 } }, function()
  local tensors = problem.tensors {
    { name = "single", shape = { 12, 64 } },
    { name = "half", shape = { 12, 128 }, dtype = "bfloat16" },
  }
  local whole = 12 * 64 * 8 + 12 * 128 * 12 -- two moments, and a master for the 16-bit one
  for _, method in ipairs { "lamb", "adamw" } do
    t.equal(layout_of(tensors, ms.optim[method] {}, false).state_bytes, whole)
    t.equal(layout_of(tensors, ms.optim[method] {}, true).state_bytes, whole // ms.world_size())
  end
  t.equal(layout_of({ tensors[1] }, ms.optim.sgd {}, false).state_bytes, 0)
end)

t.test("ranks that own only padding keep step with the one that owns everything", { ranks = { 2, 4 } }, function()
  local tensors = problem.tensors { { name = "w", shape = { 1, 7 } } }
  local trainer = problem.trainer(tensors, ms.optim.lamb { lr = 0.01, clip = 1 }, { shard_optimizer = true })
  local expected = oracle.new(tensors, { method = "lamb", lr = 0.01, clip = 1 })
  problem.train(trainer, expected, 100)
  t.equal(trainer.optimizer:layout().params.w.owned, ms.rank() == 0 and 7 or 0)
  problem.check_weights(trainer, expected, 1e-5)
end)

t.test("tensors of 100, 70 and 10 elements lie as in Paddle", { ranks = { 2, 3 } }, function()
  local tensors = problem.tensors {
    { name = "c", shape = { 10 } },
    { name = "a", shape = { 100 } },
    { name = "b", shape = { 70 } },
  }
  local function fused(alignment)
    return ms.optim.DistributedFusedLamb {
      alignment = alignment,
      exclude_from_weight_decay_fn = function(param)
        return param.name == "c"
      end,
    }
  end
  local layout = layout_of(tensors, fused(nil))
  local p, ranks = layout.params, ms.world_size()
  t.equal({ p.a.offset, p.b.offset, p.c.offset }, { 0, 128, 224 })
  t.equal(layout.gradient_bytes // 4, ranks == 2 and 256 or 288)
  t.equal(p.a.owned, (ranks == 2 and { 100, 0 } or { 96, 4, 0 })[ms.rank() + 1])
  p = layout_of(tensors, fused(16)).params
  t.equal({ p.a.offset, p.b.offset, p.c.offset }, { 0, 100, 172 })
end)

t.test("tp's copies have buckets of their own, alike on every holder", { ranks = 4 }, function()
  ms.init { tp = 2 }
  local p = layout_of(problem.awkward(), ms.optim.lamb { bucket_size = 15 }, true).params
  local places = {}
  for i, name in ipairs { "gain", "zeros", "idle" } do
    places[i] = { p[name].bucket, p[name].offset, p[name].owned }
    for _, split in ipairs { "small", "large", "head.bias" } do
      t.equal(p[name].bucket ~= p[split].bucket, true)
    end
  end
  t.equal({ p.zeros.bucket == p.idle.bucket, p.gain.bucket == p.zeros.bucket }, { true, false })
  t.equal(ms.broadcast(ms.tensor(places), { group = ms.mesh().tp, root = 0 }):totable(), places)
end)

t.test("a copied parameter's partial gradients are summed over tp, and its copies stay equal", { ranks = 4 }, function()
  ms.init { tp = 2 }
  local tensors = problem.tensors { { name = "w", shape = { 1, 70 } } }
  for _, shard in ipairs { false, true } do
    local trainer = ms.Trainer {
      model = function(batch)
        local w = ms.param("w", { 1, 70 }, { init = problem.tensor(tensors[1]) })
        return (w * ms.place(batch.x, { tp = ms.split(2) })):sum()
      end,
      optimizer = ms.optim.lamb { lr = 0.1, clip = 1 },
      shard_optimizer = shard,
    }
    local expected = oracle.new(tensors, { method = "lamb", lr = 0.1, clip = 1 })
    for step = 1, 3 do
      local rows = problem.rows(tensors, step)
      local batch = { x = problem.batch(tensors, rows).w:reshape { 2, 2, 70 } }
      t.close(trainer:step(batch).grad_norm, expected:step(problem.sum(rows)), { rtol = 1e-6 })
      t.equal(trainer:lowered(batch, "step").sums_copies, true)
    end
    problem.check_weights(trainer, expected)
    problem.same_on_all_ranks(trainer.scope:find_var("w"):get_tensor())
  end
end)

t.test("two sharded trainers take turns on the same parameters", { ranks = 2 }, function()
  local tensors = problem.modest()
  local first = problem.trainer(tensors, ms.optim.lamb { lr = 0.1 }, { shard_optimizer = true })
  local second = problem.trainer(tensors, ms.optim.adamw { lr = 0.1 }, { shard_optimizer = true, scope = first.scope })
  local lamb = oracle.new(tensors, { method = "lamb", lr = 0.1 })
  local adamw = oracle.new(tensors, { method = "adamw", lr = 0.1 })
  adamw.w = lamb.w
  for _ = 1, 3 do
    problem.train(first, lamb, 1)
    problem.train(second, adamw, 1)
  end
  second:close()
  problem.train(first, lamb, 1)
  problem.check_weights(first, lamb)
end)

t.test("reading a sharded tensor on one rank alone is an error, not a hang", function()
  local script = t.file [[
    local ms = require "moonshard"
    local trainer = ms.Trainer {
      model = function(batch) return (ms.param("w", { 2 }) * batch.x):sum() end,
      optimizer = ms.optim.lamb {},
      shard_optimizer = true,
    }
    trainer:step { x = ms.ones { 2, 2 } }
    if ms.rank() == 0 then trainer:grad "w" end
    trainer:step { x = ms.ones { 2, 2 } }
  ]]
  local run = t.run { "run", "-n", "2", script }
  t.equal({ run.code ~= 0, run.stderr:find("reading the gradient of 'w'", 1, true) ~= nil }, { true, true })
end)
