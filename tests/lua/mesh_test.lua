local blamed = require "tests.lua.blame"
local ms = require "moonshard"
local t = require "tests.support"

t.test("the mesh is in Megatron's order, and can be made again", { ranks = 4 }, function()
  local rank = ms.rank()
  local near, far = rank < 2 and { 0, 1 } or { 2, 3 }, { rank % 2, rank % 2 + 2 }
  local mesh = ms.init { tp = 2 }
  t.equal({ mesh.tp.ranks, mesh.tp.rank, mesh.tp.source, mesh.model.ranks }, { near, rank % 2, near[1], near })
  t.equal({ mesh.dp.ranks, mesh.dp.rank, mesh.dp.source, mesh.pp.ranks }, { far, rank // 2, far[1], { rank } })
  t.equal(ms.all_reduce(rank, { group = mesh.dp }), far[1] + far[2])

  mesh = ms.init { pp = 2, dp = 2 }
  t.equal({ mesh.dp.ranks, mesh.pp.ranks, mesh.tp.size, ms.world_size() }, { near, far, 1, 4 })
  t.equal(ms.all_reduce(rank, { group = mesh.dp }), near[1] + near[2])

  ms.teardown()
  t.equal({ ms.mesh().dp.ranks, ms.mesh().pp.size }, { { 0, 1, 2, 3 }, 1 })
  blamed("ms.init { tp = 3 }", "tp = 3", "4 ranks")
  blamed("ms.init { tp = 2, dp = 3 }", "dp = 3", "4 ranks")
end)

t.test("ms.init seeds math.random alike on all ranks", { ranks = 2 }, function()
  math.randomseed(ms.rank())
  ms.init { seed = 11 }
  local drawn = math.random(1 << 40)
  t.equal(ms.all_gather(ms.tensor({ drawn }, "int64")), { drawn, drawn })
  blamed("ms.init { seed = ms.rank() }", "seed = 0", "seed = 1", "same options")
end)

t.test("eager collectives give what their definitions say", { ranks = { 1, 2, 4 } }, function()
  local rank, size = ms.rank(), ms.world_size()
  local members, product, from_each = {}, 1, {}
  for r = 1, size do
    members[r], product, from_each[r] = r, product * r, 10 * r + rank
  end
  local sum, x = size * (size + 1) // 2, ms.tensor { rank + 1 }
  for op, want in ms.sorted_pairs { sum = sum, max = size, min = 1, product = product, mean = sum / size } do
    t.equal(ms.all_reduce(x, { op = op }), { want }, op)
  end
  t.equal(ms.all_gather(x), members)
  t.equal(ms.all_gather(x:reshape { 1, 1 }, { axis = 2 }), { members })
  t.equal(ms.all_gather(ms.ones { rank + 1 }, { sizes = members }).shape, { sum })
  t.equal(ms.reduce_scatter(ms.tensor(members) * x), { (rank + 1) * sum })
  t.equal(ms.all_to_all(ms.arange(size) + 10 * (rank + 1), { split_axis = 1, concat_axis = 1 }), from_each)
  t.equal(ms.broadcast(x, { root = size - 1 }), { size })
  ms.barrier()
end)

t.test("send and recv pair up inside a user's ring", { ranks = 4 }, function()
  if ms.rank() % 2 == 1 then
    local ring = ms.new_group(5, { 3, 1 })
    if ring.rank == 0 then
      ms.send(ms.tensor({ ms.rank() }, "int32"), 1, { group = ring })
    else
      t.equal(ms.recv({ 1 }, 0, { group = 5, dtype = "int32" }), { 3 })
    end
  end
  ms.teardown()
  blamed("ms.barrier { group = 5 }", "no ring 5")
end)

t.test("a table of tensors is broadcast inside each group", { ranks = 4 }, function()
  local mesh = ms.init { tp = 2 }
  local function data(rank)
    return { ids = ms.tensor({ { rank, 7 } }, "int64"), [1] = ms.tensor(rank + 0.5), none = ms.zeros { 0, 3 } }
  end
  local got = ms.broadcast_table(mesh.tp.rank == 1 and data(ms.rank()) or nil, { group = mesh.tp, root = 1 })
  t.equal(got, data(mesh.tp.ranks[2]))
  t.equal({ got.ids.dtype, got.none.shape }, { "int64", { 0, 3 } })
  t.equal(ms.broadcast_table {}, {})
end)

t.test("ranks that call different collectives get an error, and can go on", { ranks = 2 }, function()
  blamed("ms.all_reduce(ms.ones { 1 + ms.rank() })", "all_reduce")
  blamed("if ms.rank() == 0 then ms.barrier() else ms.broadcast(1) end", "barrier", "broadcast")
  t.equal(ms.all_reduce(1), 2)
end)

t.test("bad options of ms.init and of collectives are refused", function()
  blamed("ms.init { tensor_parallel = 2 }", "unknown option 'tensor_parallel'", "tp")
  blamed("ms.init { tp = 0 }", "tp must be at least 1")
  blamed("ms.init { tp = 1.5 }", "tp must be an integer")
  blamed("ms.init { device = 'gpu' }", "'auto', 'cpu' or 'cuda'")
  blamed("ms.init { deadline = 0 }", "above 0")
  blamed("ms.init(2)", "must be a table")
  blamed("ms.all_reduce(1, { op = 'avg' })", "'mean'")
  blamed("ms.all_reduce(1, { group = {} })", "mesh.dp")
  blamed("ms.broadcast(1, { root = 1 })", "root")
  blamed("ms.broadcast_table { x = 1 }", "'x' must be a tensor")
  blamed("ms.new_group(1, { 0, 9 })", "rank 9")
end)

t.test("MOONSHARD_DEVICE is the default device, and the option overrides it", function()
  local script = t.file [[
    local ms = require "moonshard"
    ms.init { device = "cpu" }
    ms.print((ms.device()), { 2, { 3 } })
    ms.init {}
  ]]
  local result = t.run({ "run", script }, { env = { MOONSHARD_DEVICE = "tpu" } })
  t.equal({ result.code ~= 0, result.stdout }, { true, "cpu\t{2, {3}}\n" })
  t.contains(result.stderr, ":4: ms.init: MOONSHARD_DEVICE", "'tpu'")
end)

t.test("MOONSHARD_DEVICE is the default of --device too", function()
  local env = { MOONSHARD_DEVICE = "cuda", MOONSHARD_CUDA_OBJECT = t.path ".so" }
  local words = { "run", "pretrain_gpt", "--train-iters", "1", "--eval-iters", "0", "--sample-length", "0" }
  t.contains(t.run(words, { env = env }).stderr, "device 'cuda' is not available")
  words[#words + 1] = "--device=cpu"
  t.equal(t.run(words, { env = env }).code, 0)
end)

t.test("two ranks that both send first are told what a send waits for", { ranks = 2 }, function()
  t.fails(function()
    ms.send(ms.ones { 1 }, 1 - ms.rank())
  end, "a send waits for its peer's recv")
end)
