-- Master weights, the loss scale, and steps that are skipped.
local ms = require "moonshard"
local oracle = require "tests.optimizer.oracle"
local problem = require "tests.optimizer.problem"
local t = require "tests.support"

local function stored(trainer, name)
  return trainer.scope:find_var(name):get_tensor()
end

local function spoiled_batch(tensors, value)
  local rows = problem.rows(tensors, 1)
  rows[4].first[33] = value -- on the last rank of dp, and of tp
  return problem.batch(tensors, rows)
end

t.test("masters track the oracle with a dtype per parameter, which is its master rounded", { ranks = 2 }, function()
  local tensors = problem.tensors {
    { name = "brain", shape = { 10, 15 }, dtype = "bfloat16" },
    { name = "single", shape = { 3, 11 } },
    { name = "half", shape = { 9, 31 }, dtype = "float16" },
    { name = "gain", shape = { 7 }, dtype = "bfloat16", undecayed = true },
  }
  for _, method in ipairs { "lamb", "adamw", "sgd" } do
    for _, shard in ipairs { false, true } do
      -- Each step is below half of bfloat16's last place, so only a master can add them up.
      local optimizer = ms.optim[method] { lr = 2e-4 }
      local trainer = problem.trainer(tensors, optimizer, { shard_optimizer = shard, loss_scale = 8 })
      local expected = oracle.new(tensors, { method = method, lr = 2e-4 })
      problem.train(trainer, expected, 10)
      problem.check_weights(trainer, expected)
      for _, tensor in ipairs(tensors) do
        t.equal(stored(trainer, tensor.name):totable(), trainer:param(tensor.name):cast(tensor.dtype):totable())
      end
    end
  end
end)

t.test("a master follows set_param exactly, and whoever else writes its parameter", { ranks = 2 }, function()
  local tensors = problem.modest "bfloat16"
  local options = { lr = 0.01, weight_decay = 0.1 }
  for _, shard in ipairs { false, true } do
    local trainer = problem.trainer(tensors, ms.optim.sgd(options), { shard_optimizer = shard })
    local expected = oracle.new(tensors, problem.with(options, { method = "sgd" }))
    problem.train(trainer, expected, 1)
    expected.w.second, expected.w.first = problem.wave(150, 1, 9), problem.wave(33, 50, 9, "bfloat16")
    trainer:set_param("second", ms.tensor(expected.w.second):reshape { 10, 15 })
    trainer.scope:find_var("first"):set_tensor(problem.tensor(tensors[1], expected.w.first))
    problem.train(trainer, expected, 1)
    problem.check_weights(trainer, expected)
  end
end)

local function skips_everywhere()
  for _, dtype in ipairs { "float32", "bfloat16", "float16" } do
    for _, shard in ipairs { false, true } do
      local tensors = problem.modest(dtype)
      local options = { shard_optimizer = shard, loss_scale = dtype == "float16" and 4 }
      local trainer = problem.trainer(tensors, ms.optim.lamb { lr = 0.1 }, options)
      local expected = oracle.new(tensors, { method = "lamb", lr = 0.1 })
      problem.train(trainer, expected, 1)
      local before = problem.snapshot(trainer.optimizer, tensors)
      for _, value in ipairs { math.huge, 0 / 0 } do
        local result = trainer:step(spoiled_batch(tensors, value))
        t.equal({ result.skipped, result.found_inf, result.updates }, { true, true, 1 })
        t.equal(result.reason, "the gradient of 'first' is not finite")
        t.equal(problem.snapshot(trainer.optimizer, tensors), before)
      end
      problem.train(trainer, expected, 1) -- so the bias corrections have not moved either
      problem.check_weights(trainer, expected)
    end
  end
end

t.test("an infinity on one rank skips the step on all, in every dtype", { ranks = { 1, 3 } }, skips_everywhere)

t.test("an infinity on one rank skips the step on all of tp = 2 x dp = 2", { ranks = 4 }, function()
  ms.init { tp = 2 }
  skips_everywhere()
end)

t.test("a dynamic scale falls once its hysteresis is spent, and grows after clean steps", function()
  local tensors = problem.modest()
  local clean, spoiled = spoiled_batch(tensors, 0), spoiled_batch(tensors, math.huge)
  local function scales(loss_scale, pattern)
    local trainer, used = problem.trainer(tensors, ms.optim.sgd {}, { loss_scale = loss_scale }), {}
    for mark in (pattern .. "o"):gmatch "." do
      used[#used + 1] = trainer:step(mark == "X" and spoiled or clean).loss_scale
    end
    return { table.unpack(used, 2) }
  end
  local worked = { 1024, 1024, 512, 256, 256, 256, 512, 512, 256 }
  t.equal(scales({ initial = 1024, interval = 3, hysteresis = 2 }, "XoXXoooXX"), worked)
  local own = { initial = 64, interval = 1, hysteresis = 1, growth = 8, backoff = 0.25, minimum = 16 }
  t.equal(scales(own, "oXXXX"), { 512, 128, 32, 16, 16 })
  t.equal(scales(32, "XXXo"), { 32, 32, 32, 32 })
end)

t.test("float16 gets a dynamic scale, which saves gradients that would round to zero", function()
  local function step(loss_scale)
    local trainer = ms.Trainer {
      model = function(batch)
        local w = ms.param("w", { 2 }, { init = 1 })
        return (w * batch.x:cast(w.dtype)):cast("float32"):sum() * 2 ^ -28
      end,
      optimizer = ms.optim.sgd {},
      dtype = "float16",
      loss_scale = loss_scale,
    }
    local result = trainer:step { x = ms.tensor { { 1, 2 } } }
    return { result.loss_scale, trainer:grad("w"):totable() }
  end
  t.equal(step(nil), { 65536, { 2 ^ -28, 2 ^ -27 } })
  t.equal(step(false), { 1, { 0, 0 } })
end)

t.test("persistent overflow stops the run and names the tensor, once the scale cannot fall", { ranks = 2 }, function()
  local tensors = problem.modest()
  local clean, spoiled = spoiled_batch(tensors, 0), spoiled_batch(tensors, math.huge)
  local function fails_after(trainer, skips)
    for _ = 1, skips do
      trainer:step(spoiled)
    end
    t.fails(function()
      trainer:step(spoiled)
    end, "precision_test.lua:", "the gradient of 'first' is not finite", "in a row")
  end
  fails_after(problem.trainer(tensors, ms.optim.lamb {}), 9)
  local trainer = problem.trainer(tensors, ms.optim.lamb { max_skips = 3 }, { shard_optimizer = true })
  for _, batch in ipairs { spoiled, spoiled, clean } do
    trainer:step(batch)
  end
  fails_after(trainer, 2)
  local falling = { initial = 32, hysteresis = 1 }
  fails_after(problem.trainer(tensors, ms.optim.lamb { max_skips = 3 }, { loss_scale = falling }), 5 + 2)
end)

t.test("a fully masked batch makes no update, leaves the scale alone and says so", function()
  local script = t.file [[
    local ms = require "moonshard"
    local trainer = ms.Trainer {
      model = function(batch)
        return ms.cross_entropy(ms.nn.linear("head", batch.x, 3), batch.labels)
      end,
      optimizer = ms.optim.adamw { lr = 0.1, weight_decay = 0.5 },
      loss_scale = { initial = 8, interval = 1 },
    }
    local x = ms.ones { 2, 4 }
    trainer:step { x = x, labels = ms.tensor({ 1, -100 }, "int64") }
    local before = trainer:param("head.weight"):bytes()
    local masked = trainer:step { x = x, labels = ms.tensor({ -100, -100 }, "int64") }
    ms.print(masked.skipped, masked.found_inf, masked.updates, trainer:param("head.weight"):bytes() == before)
    ms.print(trainer:step({ x = x, labels = ms.tensor({ 1, 2 }, "int64") }).loss_scale)
  ]]
  local run = t.run { "run", "-n", "2", script }
  t.equal({ run.code, run.stdout }, { 0, "true\tfalse\t1\ttrue\n16.0\n" })
  t.equal(select(2, run.stderr:gsub("step 2 made no update: every item of the batch is masked", "")), 1)
end)

t.test("gradients are summed over the ranks in fp32, or in reduce_dtype", { ranks = 2 }, function()
  local tensors = problem.tensors { { name = "w", shape = { 1, 2 }, dtype = "bfloat16" } }
  local batch = problem.batch(tensors, { { w = { 1, 1 } }, { w = { 2 ^ -9, 2 ^ -12 } } })
  local sums = { float32 = { 1 + 2 ^ -9, 1 + 2 ^ -12 }, float16 = { 1 + 2 ^ -9, 1 }, bfloat16 = { 1, 1 } }
  for dtype, sum in ms.sorted_pairs(sums) do
    for _, shard in ipairs { false, true } do
      local trainer = problem.trainer(tensors, ms.optim.sgd { reduce_dtype = dtype }, { shard_optimizer = shard })
      trainer:step(batch)
      t.equal(problem.flat(trainer:grad "w"), sum)
    end
  end
end)
