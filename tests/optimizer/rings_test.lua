-- Rings made by ops, and the LAMB ops appended by hand on top of them.
local ms = require "moonshard"
local oracle = require "tests.optimizer.oracle"
local problem = require "tests.optimizer.problem"
local t = require "tests.support"

-- As Paddle does it, with a trial all-reduce. Returns that one's result.
local function append_ring(block, ring_id, ranks)
  local rank = 0
  while ranks[rank + 1] ~= ms.rank() do
    rank = rank + 1
  end
  local id, sum = block:create_var { type = "raw" }, block:create_var { shape = { 1 }, dtype = "float32" }
  local id_attrs = { ring_id = ring_id, ranks = ranks, rank = rank, endpoint = "first", other_endpoints = { "second" } }
  block:append_op { type = "c_gen_nccl_id", outputs = { Out = id }, attrs = id_attrs }
  local init_attrs = { ring_id = ring_id, nranks = #ranks, rank = rank, endpoints = "first,second", device_id = -1 }
  block:append_op { type = "c_comm_init", inputs = { X = id }, attrs = init_attrs }
  block:append_op { type = "fill_constant", outputs = { Out = sum }, attrs = { value = 1 << ms.rank() } }
  block:append_op { type = "all_reduce", inputs = { x = sum }, outputs = { out = sum }, attrs = { ring_id = ring_id } }
  block:append_op { type = "c_sync_calc_stream", inputs = { X = sum }, outputs = { Out = sum } }
  return sum
end

local function append_init(block, tensors, attrs)
  local params = {}
  for i, tensor in ipairs(tensors) do
    local values = problem.tensor(tensor)
    params[i] = block:create_parameter { name = tensor.name, shape = tensor.shape, initializer = values }
  end
  block:append_op { type = "distributed_fused_lamb_init", inputs = { Param = params }, attrs = attrs }
end

t.test("a program makes its own three rings and trains on them", { ranks = 4 }, function()
  local rank, tensors = ms.rank(), problem.modest()
  local startup, main, scope, executor = ms.Program(), ms.Program(), ms.Scope(), ms.Executor()
  local block, first = startup:global_block(), rank // 2 * 2
  local sums = {
    append_ring(block, 0, { 0, 1, 2, 3 }),
    append_ring(block, 1, { first, first + 1 }),
    append_ring(block, 2, { rank % 2, rank % 2 + 2 }),
  }
  local attrs = { ring_ids = { 0, 1, 2 }, use_hierarchical_allreduce = true, apply_weight_decay = { 1, 1, 0 } }
  append_init(block, tensors, attrs)

  block = main:global_block()
  local params, grads = {}, {}
  for i, tensor in ipairs(tensors) do
    params[i] = block:create_parameter { name = tensor.name, shape = tensor.shape }
    grads[i] = block:create_var { name = "d_" .. tensor.name, shape = tensor.shape, dtype = "float32" }
  end
  local lr = block:create_var { name = "lr", shape = { 1 }, dtype = "float32" }
  local step = block:create_var { shape = { 1 }, dtype = "int64" }
  block:append_op {
    type = "distributed_fused_lamb",
    inputs = { LearningRate = lr, Param = params, Grad = grads },
    outputs = { Step = step },
    attrs = { max_global_grad_norm = 3 },
  }

  for _ = 1, 2 do -- the second time, the rings exist
    t.equal({ executor:run(startup, { scope = scope, fetch = sums }) }, { { 15 }, { 3 << first }, { 5 << rank % 2 } })
  end
  local expected = oracle.new(tensors, { method = "lamb", clip = 3, always_adapt = true })
  for i = 1, 5 do
    local rows, feed = problem.rows(tensors, i), { lr = { 0.125 * i } }
    for _, tensor in ipairs(tensors) do
      feed["d_" .. tensor.name] = problem.tensor(tensor, rows[rank + 1][tensor.name])
    end
    t.equal(executor:run(main, { scope = scope, feed = feed, fetch = { step } }), { i })
    expected:step(problem.sum(rows), { lr = 0.125 * i })
  end
  problem.check(tensors, function(name)
    return scope:find_var(name):get_tensor()
  end, expected.w)
end)

local function run(build)
  local program = ms.Program()
  local fetch = build(program:global_block())
  return ms.Executor():run(program, { scope = ms.Scope(), fetch = { fetch } })
end

local function make_ring(id_attrs, init_attrs)
  return run(function(block)
    local id = block:create_var()
    block:append_op { type = "c_gen_nccl_id", outputs = { out = id }, attrs = id_attrs }
    block:append_op { type = "c_comm_init", inputs = { x = id }, attrs = init_attrs }
  end)
end

t.test("members are named on either op, in any order, or are all ranks", { ranks = 3 }, function()
  local function gathered(ring_id)
    return ms.op("all_gather", { ms.tensor { ms.rank() } }, { ring_id = ring_id })
  end
  make_ring({}, { ring_id = 1, nranks = 3, rank = ms.rank() })
  t.equal(gathered(1), { 0, 1, 2 })
  if ms.rank() ~= 1 then
    make_ring({}, { ring_id = 2, ranks = { 2, 0 } })
    t.equal(gathered(2), { 2, 0 })
  end
end)

t.test("a ring that cannot be made is refused", { ranks = 2 }, function()
  local function refused(id_attrs, init_attrs, ...)
    t.fails(function()
      make_ring(id_attrs, init_attrs)
    end, "rings_test.lua:", ...)
  end
  refused({}, { ring_id = 1, nranks = 3 }, "nranks = 3, but the ring has 2 members")
  refused({}, { ring_id = 1, rank = 1 - ms.rank() }, "it counts within the ring")
  refused({ ranks = { 0, 1, 5 } }, { ring_id = 1 }, "rank 5")
  refused({ ranks = { ms.rank() } }, { ring_id = 0 }, "ring 0 already has ranks 0, 1")
  refused({ ranks = { ms.rank(), 1 - ms.rank() } }, { ring_id = 1 }, "from the same list")
end)

t.test("rings that are not blocks of the first are refused", { ranks = 4 }, function()
  ms.new_group(1, { ms.rank() % 2, ms.rank() % 2 + 2 })
  t.fails(function()
    run(function(block)
      append_init(block, problem.modest(), { ring_ids = { 0, 1 } })
    end)
  end, "ring 1 (2 ranks) shards the state", "consecutive members of ring 0")
end)
