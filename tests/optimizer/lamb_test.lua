-- The Trainer's optimizers against worked numbers, an fp64 oracle and PaddlePaddle.
local ms = require "moonshard"
local oracle = require "tests.optimizer.oracle"
local problem = require "tests.optimizer.problem"
local t = require "tests.support"

local SEVEN_DIGITS = { rtol = 3e-7, atol = 1e-7 }

local function pair(tensors, method, options, trainer_options)
  local trainer = problem.trainer(tensors, ms.optim[method](options), trainer_options)
  return trainer, oracle.new(tensors, problem.with(options, { method = method }))
end

local WORKED = {
  { { w = { 1, -2 }, b = { 2, 4 } }, 5, { 3.5511176, 1 }, { 2.6342367, 4.3409064 }, { -0.0999998, -0.0999999 } },
  {
    { w = { 0.3, 0.1 }, b = { -0.2, 0.4 } },
    0.5477226,
    { 4.6044468, 0.1458732 },
    { 2.1658973, 4.5370823 },
    { -0.1038849, -0.1135979 },
  },
}

t.test("two worked LAMB steps hold for the engine and for the oracle", function()
  local tensors = problem.tensors {
    { name = "w", shape = { 1, 2 }, values = { 3, 4 } },
    { name = "b", shape = { 2 }, values = { 0, 0 }, undecayed = true },
  }
  local trainer, expected = pair(tensors, "lamb", { lr = 0.1, clip = 1, always_adapt = true })
  for _, step in ipairs(WORKED) do
    local want = { table.unpack(step, 2) }
    local norm = trainer:step(problem.batch(tensors, { step[1] })).grad_norm
    local r = trainer:trust_ratios()
    local got = { norm, { r.w, r.b }, problem.flat(trainer:param "w"), problem.flat(trainer:param "b") }
    t.close(got, want, SEVEN_DIGITS)
    norm = expected:step(step[1])
    t.close({ norm, { expected.ratio.w, expected.ratio.b }, expected.w.w, expected.w.b }, want, SEVEN_DIGITS)
  end
end)

t.test("a trust ratio is that of the whole tensor, not of a rank's slice", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local tensors = problem.tensors { { name = "w", shape = { 1, 2 }, values = { 3, 4 }, split = 2 } }
  local trainer = problem.trainer(tensors, ms.optim.lamb { lr = 0.1 })
  trainer:step(problem.batch(tensors, { { w = { 1, -2 } } }))
  t.close(problem.flat(trainer:param "w"), { 2.6342364, 4.3409061 }, SEVEN_DIGITS)
end)

local function track(optimizer, options, shard, steps)
  local tensors = problem.awkward()
  local trainer = problem.trainer(tensors, optimizer, { shard_optimizer = shard })
  local expected = oracle.new(tensors, options)
  problem.train(trainer, expected, steps)
  problem.check_weights(trainer, expected, 1e-5)
  t.close(trainer:trust_ratios(), expected.ratio, { rtol = 1e-5, atol = 0 })
  for which, moments in ipairs { expected.m, options.method ~= "sgd" and expected.v or nil } do
    problem.check(tensors, function(name)
      return trainer.optimizer:moment(name, which)
    end, moments, 1e-5)
  end
  for _, tensor in ipairs(tensors) do
    problem.same_on_all_ranks(trainer.scope:find_var(tensor.name):get_tensor())
  end
end

local function track_all_methods()
  local lamb = { lr = 0.01, clip = 150, bucket_size = 100 }
  track(ms.optim.lamb(lamb), problem.with(lamb, { method = "lamb" }), false, 100)
  track(ms.optim.lamb(lamb), problem.with(lamb, { method = "lamb" }), true, 100)
  local fused = ms.optim.DistributedFusedLamb {
    learning_rate = 0.01,
    grad_clip = 150,
    exclude_from_weight_decay_fn = function(param)
      return param.name == "gain" or param.name == "head.bias"
    end,
  }
  track(fused, problem.with(lamb, { method = "lamb", always_adapt = true }), nil, 100)
  local sgd = { lr = 0.01, clip = 150, momentum = 0.9, weight_decay = 0.1 }
  for _, shard in ipairs { false, true } do
    track(ms.optim.adamw(lamb), problem.with(lamb, { method = "adamw" }), shard, 10)
    track(ms.optim.sgd(sgd), problem.with(sgd, { method = "sgd" }), shard, 10)
  end
end

t.test("100 LAMB steps, and AdamW and SGD, track the oracle on any dp", { ranks = { 1, 2, 3, 4 } }, track_all_methods)

t.test("100 LAMB steps, and AdamW and SGD, track the oracle on tp = 2 x dp = 2", { ranks = 4 }, function()
  ms.init { tp = 2 }
  track_all_methods()
end)

t.test("tensors of several chunks, cut anywhere by the shards, track the oracle", { ranks = { 1, 3 } }, function()
  local tensors = problem.tensors {
    { name = "long", shape = { 3, 8195 } },
    { name = "narrow", shape = { 2, 8193 }, dtype = "bfloat16" },
  }
  local expected = oracle.new(tensors, { method = "lamb", lr = 0.01, clip = 1, always_adapt = true })
  local optimizer = ms.optim.DistributedFusedLamb { learning_rate = 0.01, grad_clip = 1, alignment = 4 }
  local trainer = problem.trainer(tensors, optimizer)
  problem.train(trainer, expected, 2)
  problem.check_weights(trainer, expected)
end)

t.test("20 steps match PaddlePaddle's CPU Lamb", function()
  local paddle = require "tests.optimizer.paddle_expected"
  local tensors = problem.tensors {
    { name = "a.weight", shape = { 1, 33 }, gradient = 1 },
    { name = "b.weight", shape = { 1, 7 }, scale = 1e-3, gradient = 30 },
    { name = "b.bias", shape = { 1, 7 }, scale = 0.1, gradient = 1e-2 },
    { name = "zero", shape = { 1, 5 }, scale = 0, gradient = 1 },
  }
  local optimizers = {
    plain = ms.optim.lamb { lr = 0.02, weight_decay = 0.05 },
    always_adapt_and_clip = ms.optim.DistributedFusedLamb {
      learning_rate = 0.02,
      lamb_weight_decay = 0.05,
      grad_clip = 50,
      exclude_from_weight_decay_fn = function(param)
        return param.name == "b.bias"
      end,
    },
  }
  for case, optimizer in ms.sorted_pairs(optimizers) do
    local trainer = problem.trainer(tensors, optimizer)
    for step = 1, 20 do
      local row = {}
      for k, tensor in ipairs(tensors) do
        row[tensor.name] = problem.wave(tensor.size, tensor.gradient, k + 0.4 * step)
      end
      trainer:step(problem.batch(tensors, { row }))
    end
    problem.check_weights(trainer, { tensors = tensors, w = paddle[case] }, 1e-5)
  end
end)

local OPTIONS = {
  lamb = { beta1 = 0.5, beta2 = 0.6, epsilon = 0.1, weight_decay = 0.5, clip = 1, always_adapt = true },
  adamw = { beta1 = 0.5, beta2 = 0.6, epsilon = 0.1, weight_decay = 0.5, clip = 1 },
  sgd = { momentum = 0, nesterov = true, weight_decay = 0.5, clip = 1 },
}

t.test("each numeric option does what the oracle does with it, which is not what its default does", function()
  local tensors = problem.modest()
  for method, changes in ms.sorted_pairs(OPTIONS) do
    local base = { lr = 0.1, momentum = method == "sgd" and 0.5 or nil }
    local plain, unchanged = pair(tensors, method, base)
    problem.train(plain, unchanged, 3)
    problem.check_weights(plain, unchanged)
    for name, value in ms.sorted_pairs(changes) do
      local trainer, expected = pair(tensors, method, problem.with(base, { [name] = value }))
      problem.train(trainer, expected, 3)
      problem.check_weights(trainer, expected)
      t.equal(pcall(problem.check_weights, trainer, unchanged, 1e-4), false)
    end
  end
end)

t.test("parameter groups replace the rule for decay and scale the rate", function()
  local tensors = problem.modest()
  tensors[1].undecayed, tensors[3].undecayed, tensors[2].lr_mult = true, false, 0.25
  local trainer, expected = pair(tensors, "adamw", {
    lr = 0.1,
    weight_decay = 0.5,
    lr_mult = 0.25,
    no_wd_decay_cond = function(name)
      return name == "first"
    end,
    scale_lr_cond = function(_, param)
      return param.shape[1] == 10
    end,
  })
  problem.train(trainer, expected, 3)
  problem.check_weights(trainer, expected)
end)

t.test("schedules see applied updates only, and `set` replaces them", function()
  local tensors, seen = problem.modest(), {}
  local trainer, expected = pair(tensors, "adamw", {
    lr = function(step, samples)
      seen[#seen + 1] = { step, samples }
      return 0.1 / step
    end,
    weight_decay = function(_, samples)
      return samples / 10
    end,
  })
  local function step(count, rates)
    local rows = problem.rows(tensors, expected.t, count)
    t.equal(trainer:step(problem.batch(tensors, rows)).lr, rates.lr)
    expected:step(problem.sum(rows), rates)
  end
  step(3, { lr = 0.1, weight_decay = 0 })
  local spoiled = problem.rows(tensors, 1)
  trainer:step(problem.batch(tensors, spoiled), { update = false })
  spoiled[1].gain[1] = math.huge
  t.equal(trainer:step(problem.batch(tensors, spoiled)).skipped, true)
  step(2, { lr = 0.05, weight_decay = 0.3 })
  t.equal(seen, { { 1, 0 }, { 2, 3 }, { 2, 3 }, { 2, 3 } })
  trainer:set { lr = 0.5 }
  step(2, { lr = 0.5, weight_decay = 0.5 })
  problem.check_weights(trainer, expected)
end)

t.test("a gradient is read whole, unscaled and unclipped, and update = false changes nothing", { ranks = 4 }, function()
  ms.init { tp = 2 }
  local tensors = problem.awkward()
  for _, shard in ipairs { false, true } do
    local trainer = problem.trainer(tensors, ms.optim.lamb { clip = 1 }, { shard_optimizer = shard, loss_scale = 64 })
    local rows = problem.rows(tensors, 1)
    trainer:prepare(problem.batch(tensors, rows))
    for _, update in ipairs { false, true } do
      local before = problem.snapshot(trainer.optimizer, tensors)
      t.equal(trainer:step(problem.batch(tensors, rows), { update = update }).skipped, false)
      problem.check(tensors, function(name)
        return trainer:grad(name)
      end, problem.sum(rows), 0)
      t.equal(problem.snapshot(trainer.optimizer, tensors).large ~= before.large, update)
    end
  end
end)

t.test("bad options are refused by name", function()
  local cases = {
    { "lamb", { weight_decy = 1 }, "did you mean 'weight_decay'" },
    { "lamb", { beta1 = 1 }, "beta1" },
    { "adamw", { epsilon = 0 }, "epsilon" },
    { "adamw", { lr = -1 }, "lr" },
    { "sgd", { clip = 0 / 0 }, "clip" },
    { "sgd", { reduce_dtype = "int32" }, "reduce_dtype" },
    { "sgd", { lr_mult = 2 }, "scale_lr_cond" },
  }
  for _, case in ipairs(cases) do
    t.fails(function()
      ms.optim[case[1]](case[2])
    end, "lamb_test.lua:", case[1], case[3])
  end
  local tensors = problem.modest()
  local batch = problem.batch(tensors, problem.rows(tensors, 1))
  t.fails(function()
    problem.trainer(tensors, ms.optim.sgd { lr = function() end }):step(batch)
  end, "the lr schedule gave nil for step 1")
  t.fails(function()
    problem.trainer(tensors, ms.optim.sgd {}, { loss_scale = { initial = 2, minimum = 4 } }):step(batch)
  end, "minimum, 4, is above")
end)
