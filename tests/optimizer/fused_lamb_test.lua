-- DistributedFusedLamb in hand-built programs: each of Paddle's options, its flags and its rings.
local ms = require "moonshard"
local oracle = require "tests.optimizer.oracle"
local problem = require "tests.optimizer.problem"
local t = require "tests.support"

local Job = {}
Job.__index = Job

-- Programs whose gradients are fed. Only dp rank 0 starts with the right values: the others need its broadcast.
local function build(tensors, options)
  local job = { tensors = tensors, main = ms.Program(), startup = ms.Program() }
  job.scope, job.run = ms.Scope(), ms.Executor()
  job.lamb = ms.optim.DistributedFusedLamb(problem.with({ learning_rate = 0.05 }, options))
  local _ <close> = ms.program_guard(job.main, job.startup)
  local block, params_grads = job.main:global_block(), {}
  for i, tensor in ipairs(tensors) do
    local name, shape, dtype = tensor.name, tensor.shape, tensor.dtype
    local init = ms.mesh().dp.rank == 0 and problem.tensor(tensor) or 7
    local param = ms.param(name, shape, { dtype = dtype, init = init })
    params_grads[i] = { param, block:create_var { name = "d_" .. name, shape = shape, dtype = dtype } }
  end
  job.lamb:apply_gradients(params_grads)
  job.run:run(job.startup, { scope = job.scope })
  job.state = job.lamb:state(job.scope)
  return setmetatable(job, Job)
end

-- Takes a gradient for each dp rank. Gives { found_inf, stop_update, step }.
function Job:call(rows)
  local feed, lamb = {}, self.lamb
  for _, tensor in ipairs(self.tensors) do
    feed["d_" .. tensor.name] = problem.tensor(tensor, rows[ms.mesh().dp.rank + 1][tensor.name])
  end
  local fetch = { lamb.found_inf, lamb.stop_update, lamb.step }
  local found_inf, stop_update, step = self.run:run(self.main, { feed = feed, fetch = fetch, scope = self.scope })
  return { found_inf:item(), stop_update:item(), step:item() }
end

function Job:rows(call)
  return problem.rows(self.tensors, call, ms.mesh().dp.size)
end

-- The moments too, since the weights hardly show a wrongly scaled gradient.
function Job:check(expected, tolerance)
  local state = self.state
  problem.check(self.tensors, function(name)
    return state:param(name)
  end, expected.w, tolerance)
  for which, moments in ipairs { expected.m, expected.v } do
    problem.check(self.tensors, function(name)
      return state:moment(name, which)
    end, moments, tolerance)
  end
  for _, tensor in ipairs(self.tensors) do
    t.equal(self.scope:find_var(tensor.name):get_tensor(), state:param(tensor.name):cast(tensor.dtype))
  end
end

local function all_decayed(dtype)
  local tensors = problem.modest(dtype)
  tensors[3].undecayed = false
  return tensors
end

local function oracle_for(tensors, options)
  return oracle.new(tensors, problem.with({ method = "lamb", lr = 0.05, always_adapt = true }, options or {}))
end

-- `combine` makes the oracle's gradient from the ranks'.
local function track(tensors, options, oracle_options, combine)
  local job, expected = build(tensors, options), oracle_for(tensors, oracle_options)
  for step = 1, 3 do
    t.equal(job:call(job:rows(step)), { false, false, step })
    expected:step((combine or problem.sum)(job:rows(step)))
  end
  job:check(expected)
  return job, expected
end

local function differs(job, expected)
  t.equal(pcall(job.check, job, expected, 1e-5), false)
end

t.test("100 steps track the oracle", { ranks = { 1, 2, 3, 4 } }, function()
  local tensors = problem.awkward()
  local job = build(tensors, {
    learning_rate = 0.01,
    grad_clip = 100,
    exclude_from_weight_decay_fn = function(param)
      return param.name == "gain" or param.name == "head.bias"
    end,
  })
  local expected = oracle_for(tensors, { lr = 0.01, clip = 100 })
  for step = 1, 100 do
    local rows = job:rows(step)
    job:call(rows)
    expected:step(problem.sum(rows))
  end
  job:check(expected, 1e-5)
  t.close(job.state:trust_ratios(), expected.ratio, { rtol = 1e-5 })
end)

t.test("the rate, the betas, epsilon, the decay and its exclusions each take effect", { ranks = 2 }, function()
  local _, plain = track(all_decayed(), {})
  local cases = {
    { { learning_rate = 0.1 }, { lr = 0.1 } },
    { { beta1 = 0.5 }, { beta1 = 0.5 } },
    { { beta2 = 0.5 }, { beta2 = 0.5 } },
    { { epsilon = 0.1 }, { epsilon = 0.1 } },
    { { lamb_weight_decay = 0.5 }, { weight_decay = 0.5 } },
    { { grad_clip = 2 }, { clip = 2 } },
  }
  for _, case in ipairs(cases) do
    differs(track(all_decayed(), case[1], case[2]), plain)
  end
  local function exclude(param)
    return #param.shape == 1
  end
  differs(track(problem.modest(), { exclude_from_weight_decay_fn = exclude }), plain)
  track(all_decayed(), { grad_clip = -1 })
end)

t.test("is_grad_scaled_by_nranks and clip_after_allreduce are Paddle's", { ranks = 3 }, function()
  for _, scaled in ipairs { true, false } do
    local divisor, options = scaled and 1 or 3, { is_grad_scaled_by_nranks = scaled, grad_clip = 11 }
    local _, after = track(all_decayed(), options, { clip = 11 }, function(rows)
      return problem.sum(rows, 1 / divisor)
    end)
    options.clip_after_allreduce = false
    local job = track(all_decayed(), options, {}, function(rows)
      for i, row in ipairs(rows) do
        rows[i] = problem.sum({ row }, math.min(1, 11 / (1e-6 + (scaled and 3 or 1) * oracle.norm(row))))
      end
      return problem.sum(rows, 1 / divisor)
    end)
    differs(job, after)
  end
end)

t.test("in a Trainer, clip_after_allreduce = false clips each dp rank's whole gradient", { ranks = 4 }, function()
  ms.init { tp = 2 }
  local tensors = all_decayed()
  local optimizer = ms.optim.DistributedFusedLamb { learning_rate = 0.05, grad_clip = 2, clip_after_allreduce = false }
  local trainer, expected = problem.trainer(tensors, optimizer, { loss_scale = 16 }), oracle_for(tensors)
  local rows = problem.rows(tensors, 1, 2)
  local result = trainer:step(problem.batch(tensors, rows))
  for i, row in ipairs(rows) do
    rows[i] = problem.sum({ row }, 1 / oracle.norm(row))
  end
  t.close(result.grad_norm, expected:step(problem.sum(rows)), { rtol = 1e-6 })
  problem.check_weights(trainer, expected)
end)

t.test("use_master_param_norm = false takes the norm of the rounded weights", { ranks = 2 }, function()
  local _, master = track(all_decayed "bfloat16", {})
  differs(track(all_decayed "bfloat16", { use_master_param_norm = false }, { rounded_norm = true }), master)
end)

t.test("accumulation sums k calls, stops updates meanwhile, and drops an overflowed sum", { ranks = 2 }, function()
  local tensors = all_decayed "float16"
  local scale = { initial = 1, interval = 2 }
  local job = build(tensors, { gradient_accumulation_steps = 3, grad_clip = 5, loss_scale = scale })
  local expected = oracle_for(tensors, { clip = 5 })
  for window, spoiled in ipairs { false, true, false } do
    local sums = {}
    for call = 1, 3 do
      local rows = job:rows(3 * window + call)
      sums[call] = problem.sum(rows)
      if spoiled and call == 1 then
        rows[2].second[1] = math.huge
      end
      if call == 3 and not spoiled then
        expected:step(problem.sum(sums))
      end
      t.equal(job:call(rows), { spoiled and call == 3, call < 3, expected.t })
    end
    job:check(expected)
  end
  t.equal(job.scope:find_var(job.lamb.global_scale.name):get_tensor():item(), 1) -- only updates count as clean steps
end)

t.test("use_master_acc_grad = false rounds the partial sums", function()
  local tensors = problem.tensors { { name = "w", shape = { 1 }, dtype = "float16" } }
  for _, master in ipairs { true, false } do
    local job = build(tensors, { gradient_accumulation_steps = 3, use_master_acc_grad = master })
    for _, gradient in ipairs { 1, 2 ^ -12, -1 } do
      job:call { { w = { gradient } } }
    end
    t.equal(job.state:grad("w"):item(), master and 2 ^ -12 or 0)
  end
end)

t.test("alignment moves the tensors and not the result", { ranks = 3 }, function()
  for alignment, offset in ms.sorted_pairs { [0] = 64, [4] = 33, [128] = 64, [1024] = 256 } do
    t.equal(track(all_decayed(), { alignment = alignment }).state:layout().params.second.offset, offset)
  end
end)

t.test("flat and hierarchical reduction over blocks of 2 agree with one block of 4", { ranks = 4 }, function()
  local whole = track(all_decayed "bfloat16", { grad_clip = 2 }, { clip = 2 })
  t.equal(whole.state:layout().shards, 4)
  local results = {}
  for i, hierarchical in ipairs { false, true } do
    local options = { grad_clip = 2, nproc_per_node = 2, use_hierarchical_allreduce = hierarchical }
    local job = track(all_decayed "bfloat16", options, { clip = 2 })
    t.equal(job.state:layout().shards, 2)
    results[i] = problem.snapshot(job.state, job.tensors)
    problem.same_on_all_ranks(job.state:param "second")

    local trainer = problem.trainer(job.tensors, job.lamb)
    local expected = oracle_for(job.tensors, { clip = 2 })
    problem.train(trainer, expected, 3)
    problem.check_weights(trainer, expected)
    t.equal(trainer.optimizer:layout().shards, 2)
  end
  t.equal(results[1], results[2])
  t.equal(track(all_decayed(), { nproc_per_node = 1, use_hierarchical_allreduce = true }).state:layout().shards, 1)
end)

t.test("the hierarchical sum adds within the blocks first", { ranks = 4 }, function()
  -- Adding the ranks one after another, from either end, loses the ones of one element or the other.
  local terms, rows = { 2 ^ 30, -2 ^ 30, 1, 1 }, {}
  local tensors = problem.tensors { { name = "w", shape = { 2 } } }
  for rank = 1, 4 do
    rows[rank] = { w = { terms[rank], terms[5 - rank] } }
  end
  local job = build(tensors, { nproc_per_node = 2, use_hierarchical_allreduce = true })
  job:call(rows)
  t.equal(job.state:grad "w", { 2, 2 })
  local trainer = problem.trainer(tensors, job.lamb)
  trainer:step(problem.batch(tensors, rows))
  t.equal(trainer:grad "w", { 2, 2 })
end)

t.test("its ranks are those of dp", { ranks = 4 }, function()
  local mesh = ms.init { tp = 2 }
  local tensors = problem.tensors { { name = "w", shape = { 40 }, scale = 1 + mesh.tp.rank } }
  local job = track(tensors, { is_grad_scaled_by_nranks = false }, {}, function(rows)
    return problem.sum(rows, 1 / 2)
  end)
  t.equal(job.state:layout().shards, 2)
end)

t.test("an infinity on one rank sets found_inf on all and changes nothing, in every dtype", { ranks = 3 }, function()
  for _, dtype in ipairs { "float32", "bfloat16", "float16" } do
    for _, options in ipairs { {}, { grad_clip = 1 }, { grad_clip = 1, clip_after_allreduce = false } } do
      local job = build(all_decayed(dtype), problem.with(options, { max_skips = 2 }))
      job:call(job:rows(1))
      local before, rows = problem.snapshot(job.state, job.tensors), job:rows(2)
      rows[2].gain[7] = -math.huge
      t.equal({ job:call(rows), job:call(rows) }, { { true, false, 1 }, { true, false, 1 } })
      t.equal(problem.snapshot(job.state, job.tensors), before)
      t.fails(function()
        job:call(rows)
      end, "the gradient of 'gain' is not finite", "2 updates in a row")
      t.equal(job:call(job:rows(3)), { false, false, 2 })
    end
  end
end)

t.test("the loss scale is divided out, and it and the rate can be set in the scope", { ranks = 2 }, function()
  local job, expected = track(all_decayed(), { loss_scale = 8, grad_clip = 4 }, { clip = 4 }, function(rows)
    return problem.sum(rows, 1 / 8)
  end)
  job.scope:find_var(job.lamb.global_scale.name):set_tensor(ms.tensor(32))
  job.scope:find_var(job.lamb.learning_rate.name):set_tensor(ms.tensor(0.25))
  job:call(job:rows(4))
  expected:step(problem.sum(job:rows(4), 1 / 32), { lr = 0.25 })
  job:check(expected)
end)

t.test("running the startup program again starts afresh", { ranks = 2 }, function()
  local job = track(all_decayed "bfloat16", {})
  job.run:run(job.startup, { scope = job.scope })
  job:check(oracle_for(job.tensors))
  t.equal(job:call(job:rows(1)), { false, false, 1 })
end)

t.test("minimize trains a float16 model under a falling scale, as a Trainer does", { ranks = 2 }, function()
  local x, y = ms.randn({ 8, 4 }, { seed = 1 }), ms.randn({ 8, 1 }, { seed = 2 })
  local function model(batch)
    local w = ms.param("w", { 4, 1 }, { init = ms.tensor { { 1 }, { 2 }, { -1 }, { 0.5 } }, dtype = "float16" })
    return ms.mse_loss(batch.x:cast("float16"):matmul(w):cast "float32", batch.y)
  end
  local scale = { initial = 2 ^ 18, hysteresis = 1 }
  local main, startup, scope, executor = ms.Program(), ms.Program(), ms.Scope(), ms.Executor()
  local options = { learning_rate = 0.05, is_grad_scaled_by_nranks = false, loss_scale = scale }
  local lamb = ms.optim.DistributedFusedLamb(options)
  do
    local _ <close> = ms.program_guard(main, startup)
    local first = 4 * ms.rank() + 1
    lamb:minimize(model { x = x:rows(first, first + 3), y = y:rows(first, first + 3) })
  end
  executor:run(startup, { scope = scope })
  local calls = 0
  repeat
    calls = calls + 1
  until executor:run(main, { scope = scope, fetch = { lamb.step } }):item() == 10
  t.equal(scope:find_var(lamb.global_scale.name):get_tensor():item(), 2 ^ (18 - (calls - 10)))
  t.equal(calls > 10, true)

  local optimizer = ms.optim.DistributedFusedLamb { learning_rate = 0.05 }
  local trainer = ms.Trainer { model = model, optimizer = optimizer, loss_scale = 256 }
  for _ = 1, 10 do
    trainer:step { x = x, y = y }
  end
  t.close(lamb:state(scope):param "w", trainer:param "w", { atol = 1e-3 })
  t.equal(tostring(main:clone(true)):find "distributed_fused_lamb%(", nil)
end)

t.test("a mistake is refused by name", { ranks = 2 }, function()
  local function refused(options, ...)
    t.fails(function()
      build(all_decayed(), options)
    end, "fused_lamb_test.lua:", ...)
  end
  refused({ nproc_per_node = 3 }, "nproc_per_node = 3 does not divide dp = 2")
  refused({ alignment = 48 }, "alignment = 48 must be a power of two")
  refused({ alignment = 2 }, "less than one float32")
  refused({ grad_clipp = 1 }, "did you mean 'grad_clip'")
  refused({ learning_rate = math.sqrt }, "a function as learning_rate is for a Trainer")
  local job = build(all_decayed(), { lamb_weight_decay = ms.rank() })
  t.fails(function()
    job:call(job:rows(1))
  end, "distributed_fused_lamb", "the same parameters and attributes")
  job.scope = ms.Scope()
  t.fails(function()
    job:call(job:rows(1))
  end, "startup")
  t.fails(function()
    local optimizer = ms.optim.DistributedFusedLamb { gradient_accumulation_steps = 2 }
    problem.trainer(job.tensors, optimizer):step(problem.batch(job.tensors, job:rows(1)))
  end, "a Trainer has micro_batch_size")
end)
