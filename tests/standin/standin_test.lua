-- The CUDA back end's real sources on the stand-in (standin.h). Nothing here is a result from a GPU.
local t = require "tests.support"

local FOLDER = t.build .. "/standin/"
local KERNELS, COMM = t.build .. "/tests/gpu_check", t.build .. "/tests/node_comm"
local ORDERS = { "forward", "reversed", "17" }
local SLOW = { slow = true, timeout = 600 }
local EXHAUSTIVE = { exhaustive = true, timeout = 600 }

-- `env` is added to the environment; `options` are ranks, and the mutant to load in place of the back end.
local function run(program, arguments, env, options)
  options = options or {}
  if os.getenv "MOONSHARD_TEST_WITHOUT_CUDA" then
    t.skip "it needs the CUDA toolkit and nccl.h"
  end
  local words = {
    "LD_PRELOAD=" .. FOLDER .. "libasan.so",
    "ASAN_OPTIONS=detect_leaks=0", -- MPI and the shell leak
    "MOONSHARD_CUDA_OBJECT=" .. FOLDER .. (options.mutant or "libmoonshard_cuda") .. ".so",
    "OMP_NUM_THREADS=1",
  }
  for name, value in pairs(env or {}) do
    table.insert(words, name .. "=" .. value)
  end
  table.insert(words, program)
  table.move(arguments, 1, #arguments, #words + 1, words)
  local result = t.run(words, { program = "env", ranks = options.ranks, timeout = SLOW.timeout })
  return result.code, result.stdout .. result.stderr
end

local function passes(expected, code, output)
  assert(code == 0, output)
  t.contains(output, expected)
end

local function fails(expected, code, output)
  assert(code ~= 0, output)
  t.contains(output, expected)
end

local function train(ranks, env, ...)
  local arguments = { "run", "tests/node/training.lua", "--width", 32, "--context", 12, ... }
  passes("match the CPU", run(t.program, arguments, env, { ranks = ranks }))
end

local function check_ops(order, only, file, ...)
  local harness = { "run", "tests/run.lua", "--build", t.build, "--only", only, file or "tests/ops/ops_test.lua", ... }
  passes(" 0 failed", run(t.program, harness, { STANDIN_ORDER = order, MOONSHARD_DEVICE = "cuda" }))
end

t.test("a sample of every kernel matches the CPU", function()
  passes(" 0 failed", run(KERNELS, { "--size", "small", "--cases", 2 }, { STANDIN_ORDER = 5 }))
end)

t.test("every collective over NCCL matches MPI", function()
  passes("on 2 ranks equal", run(COMM, {}, { STANDIN_ORDER = 5 }, { ranks = 2 }))
end)

t.test("over NCCL, an early receive or another group's collective holds nothing up", function()
  passes("held up no other line", run(COMM, { "independent" }, {}, { ranks = 3 }))
end)

t.test("the stand-in catches ranks that launch in different orders", function()
  fails("in different orders", run(COMM, { "reordered" }, {}, { ranks = 2 }))
end)

t.test("a pipeline with tp or dp has one order of launches: it trains with one NCCL call at a time", SLOW, function()
  train(4, { STANDIN_OVERLAP = 0, STANDIN_ORDER = 5 }, "--pp", 2, "--tp", 2, "--steps", 2, "lamb,float32")
  train(4, { STANDIN_NCCL = 22500, STANDIN_ORDER = "reversed" }, "--pp", 2, "--steps", 2, "lamb,float32")
end)

t.test("sharded parameters, gathered a layer ahead beside tp's collectives, take the CPU's steps", SLOW, function()
  train(4, { STANDIN_OVERLAP = 0, STANDIN_ORDER = 5 }, "--fsdp", "--tp", 2, "--steps", 2, "adamw,bfloat16")
end)

t.test("tp = 2 x dp = 2 takes the CPU's first steps", function()
  train(4, { STANDIN_ORDER = 5 }, "--tp", 2, "--steps", 2, "lamb,float32")
end)

t.test("a Llama on packed documents takes the CPU's first steps", SLOW, function()
  local runs = { "lamb,float32", "lamb,bfloat16", "adamw,float16" }
  train(2, { STANDIN_ORDER = 5 }, "--model", "llama", "--packed", "--tp", 2, "--steps", 3, table.unpack(runs))
end)

t.test("cp takes the CPU's first steps on the fused paths, by heads and by folded queries", SLOW, function()
  local function on(cp, ...)
    train(cp, { STANDIN_ORDER = 5 }, "--cp", cp, "--attention", "fused", "--steps", 2, ...)
  end
  on(2, "--packed", "--dropout", 0, "lamb,bfloat16,llama")
  on(3, "--context", 17, "--dropout", 0, "lamb,bfloat16,llama")
  on(3, "--context", 17, "lamb,bfloat16,t5", "lamb,bfloat16,xl", "lamb,float32")
end)

t.test("the other families, and Muon, take the CPU's first steps", SLOW, function()
  local runs = { "lamb,float32,bert", "lamb,bfloat16,t5", "lamb,float32,xl", "muon,float32,yuan", "lamb,float16,rnn" }
  train(2, { STANDIN_ORDER = 5 }, "--tp", 2, "--steps", 2, table.unpack(runs))
end)

t.test("a reproducible run has the bits of one rank", EXHAUSTIVE, function()
  for _, only in ipairs { "random models have", "built-in models", "those of an ordinary run", "a bad label" } do
    check_ops(5, only, "tests/passes/reproducible_test.lua", "--slow")
  end
end)

t.test("the functions that PyTorch has too give its values and gradients", SLOW, function()
  check_ops(5, "on the device", "tests/lua/functions_test.lua")
end)

t.test("Fourier transforms and the neural operator give PyTorch's values, in replayed steps too", SLOW, function()
  check_ops(5, "PyTorch's", "tests/lua/fourier_test.lua")
end)

-- Trains a Llama with 6 experts. Gives the output, whose last line counts the replays.
local function mixture(env, flags, options)
  local words = { "run", "tests/node/training.lua", "--width=32", "--context=6", "--model=llama", "--experts=6" }
  for word in flags:gmatch "%S+" do
    words[#words + 1] = word
  end
  local code, output = run(t.program, words, env, options)
  passes(" steps match ", code, output)
  return output
end

t.test("a mixture of experts takes the CPU's steps, and a graph replays them bit for bit", SLOW, function()
  t.equal(mixture({ STANDIN_ORDER = 5 }, "--steps 2 adamw,bfloat16 lamb,float32,gpt"):find "does without", nil)
  local flags = "--steps 5 --against launches --attention tiled adamw,float16"
  t.contains(mixture({ STANDIN_ORDER = "reversed" }, flags), "with 2 replayed")
end)

t.test("a second rate reaches replayed steps, and gains of 1 + w train as on the CPU", SLOW, function()
  local script = t.file [[
    local ms = require "moonshard"
    local function train(device)
      ms.init { device = device }
      local sizes = { layers = 1, heads = 2, width = 16, context = 6, vocabulary = 256, zero_centered = true }
      local options = { lr = 0.1, scaled_lr = function(step) return step % 2 end }
      function options.scale_lr_cond(name) return name == "tokens.weight" end
      local trainer, losses = ms.Trainer { model = ms.models.gpt(sizes), optimizer = ms.optim.sgd(options) }, {}
      local batch = ms.data.samples(ms.data.text "the same text at each step", { length = 6 }):batch(0, 2)
      for i = 1, 7 do
        losses[i] = trainer:step(batch).loss
      end
      return losses
    end
    require("tests.support").close(train "cpu", train "cuda", { atol = 1e-4 })
    assert(ms.usage().replays > 1)
    print "matched"
  ]]
  passes("matched", run(t.program, { "run", script }, { STANDIN_ORDER = 5 }))
end)

t.test("ep trains as on the CPU by either transport, and tries no graph", SLOW, function()
  local output = mixture({ STANDIN_ORDER = "reversed" }, "--ep 2 --steps 4 adamw,bfloat16", { ranks = 2 })
  assert(output:find "with 0 replayed\n$", output)
  mixture({ MOONSHARD_CUDA_TRANSPORT = "host" }, "--ep 3 --steps 1 lamb,float32", { ranks = 3 })
end)

t.test("cp trains as on the CPU and is replayed, whether the heads divide or not", SLOW, function()
  t.contains(mixture({ STANDIN_ORDER = 17 }, "--cp 2 --steps 4 lamb,float32", { ranks = 2 }), "with 1 replayed")
  train(3, { STANDIN_ORDER = 5 }, "--cp=3", "--model=llama", "--packed", "--steps=1", "adamw,bfloat16")
end)

t.test("ep has one order of launches with a pipeline, and with cp and sharded parameters", SLOW, function()
  for _, others in ipairs { "--pp 2", "--cp 2 --fsdp" } do
    mixture({ STANDIN_OVERLAP = 0, STANDIN_ORDER = 5 }, "--ep 2 --steps 1 lamb,float32 " .. others, { ranks = 4 })
  end
end)

t.test("a grouped product that reads a stage too early fails its proof, and the plain one trains", SLOW, function()
  local output = mixture({}, "--steps 1 adamw,bfloat16", { mutant = "short_wait_for_batches" })
  t.contains(output, "the grouped matmul on tensor cores failed a test")
end)

t.test("a missing driver and a missing GPU are told apart, and 'auto' then uses the CPU", function()
  local script = t.file [[local ms = require "moonshard"; ms.init { device = arg[1] }; print("on " .. ms.device())]]
  fails("no NVIDIA driver", run(t.program, { "run", script, "cuda" }, { STANDIN_GPUS = -1 }))
  fails("sees no GPU", run(t.program, { "run", script, "cuda" }, { STANDIN_GPUS = 0 }))
  passes("on cpu\ndevice 'auto' is the CPU: the NVIDIA driver sees no GPU",
    run(t.program, { "run", script, "auto" }, { STANDIN_GPUS = 0 }))
  t.equal({ run(t.program, { "run", script, "auto" }) }, { 0, "on cuda\n" })
end)

t.test("ranks that share a GPU are told so, also by a script that never calls ms.init", function()
  local script = t.file [[
    local ms = require "moonshard"
    local function model(b) return (b.x * ms.param("w", { 1 }, { init = 3 })):mean() end
    local trainer = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 1 } }
    trainer:step { x = ms.ones { 2, 1 } }
    ms.print(trainer:param("w"):item(), (ms.device()))]]
  local function output(gpus)
    local env = { STANDIN_GPUS = gpus, MOONSHARD_DEVICE = "auto" }
    return select(2, run(t.program, { "run", script }, env, { ranks = 2 }))
  end
  t.equal(output(2), "2.0\tcuda\n")
  t.contains(output(1), "2.0\tcuda\n", "2 ranks share 1 GPU", "ranks 0 and 1 both have the stand-in")
end)

t.test("where only some ranks have a GPU, 'auto' is an error with the others' reason", SLOW, function()
  local line = 'STANDIN_GPUS=$((1 - ${OMPI_COMM_WORLD_RANK-$PMI_RANK})) exec "$0" run "$1"'
  local script = t.file [[require("moonshard").init { device = "auto" }]]
  local code, output = run("sh", { "-c", line, t.program, script }, {}, { ranks = 2 })
  fails("only some ranks have a GPU", code, output)
  t.contains(output, "sees no GPU")
end)

t.test("running out of device memory gives the sizes", function()
  passes("asked for 3.0 TiB with 97.6 MiB free", run(COMM, { "memory" }, { STANDIN_MEMORY = 100 }, { ranks = 2 }))
end)

for _, order in ipairs(ORDERS) do
  local env, tier = { STANDIN_ORDER = order }, order == "reversed" and SLOW or EXHAUSTIVE

  t.test(("in order %s, every kernel matches the CPU"):format(order), tier, function()
    passes(" 0 failed", run(KERNELS, { "--size", "small", "--cases", 16 }, env))
  end)

  t.test(("in order %s, tp = 2 x dp = 2 trains as on the CPU"):format(order), tier, function()
    local runs = { forward = "lamb,float32", reversed = "sgd,float32" }
    train(4, env, "--tp", 2, runs[order] or "adamw,float32")
    train(4, env, "--tp", 2, "--steps", 3, "--shard-optimizer", "lamb,float32", "lamb,bfloat16", "adamw,float16")
  end)

  t.test(("in order %s, the op harness passes on one rank"):format(order), tier, function()
    check_ops(order, "match the fp64")
  end)
end

t.test("the op harness passes under every placement", EXHAUSTIVE, function()
  check_ops(23, "under each placement", nil, "--slow")
end)

t.test("experts' rows are routed and exchanged as on one rank, and replayed only where they stay", SLOW, function()
  check_ops("reversed", "ep = 2 gives", "tests/passes/route_test.lua")
  check_ops(23, "a GPU replays", "tests/passes/route_test.lua")
end)

t.test("a grid's blocks exchange their halos, and train as on one rank", SLOW, function()
  check_ops("reversed", "a U-Net on 2 x 2", "tests/passes/halo_test.lua")
end)

t.test("the optimizer's kernels gather, clip and cover unaligned chunks as the oracle does", SLOW, function()
  check_ops(23, "several chunks", "tests/optimizer/lamb_test.lua")
  for _, only in ipairs { "are Paddle's", "accumulation sums", "use_master" } do
    check_ops("reversed", only, "tests/optimizer/fused_lamb_test.lua")
  end
end)

t.test("the optimizer takes each expert's norms, and sums over several rings at once", SLOW, function()
  check_ops(23, "a tensor of its own", "tests/optimizer/experts_test.lua")
  check_ops("reversed", "train as one rank does", "tests/optimizer/experts_test.lua")
end)

t.test("products are right when cuBLASLt has no algorithm with their bias or GELU", SLOW, function()
  local products = { "--size", "small", "--cases", 8, "--only", "matmul" }
  passes(" 0 failed", run(KERNELS, products, { STANDIN_EPILOGUES = 0 }))
end)

t.test("uneven collectives over NCCL match MPI on 3 ranks, whichever stream runs first", SLOW, function()
  passes("on 3 ranks equal", run(COMM, {}, { STANDIN_ORDER = "forward" }, { ranks = 3 }))
  passes("on 3 ranks equal", run(COMM, {}, { STANDIN_ORDER = "reversed" }, { ranks = 3 }))
end)

t.test("ranks that share a GPU go through host memory, unless NCCL is forced", SLOW, function()
  local function uses_nccl(ranks, env)
    env.NCCL_DEBUG = "VERSION"
    local code, output = run(COMM, {}, env, { ranks = ranks })
    passes("equal MPI's", code, output)
    return output:find("NCCL version", 1, true) ~= nil
  end
  t.equal(uses_nccl(3, { STANDIN_GPUS = 2 }), false)
  t.equal(uses_nccl(2, { MOONSHARD_CUDA_TRANSPORT = "host" }), false)
  t.equal(uses_nccl(2, { STANDIN_GPUS = 1, MOONSHARD_CUDA_TRANSPORT = "nccl-loopback" }), true)
  fails("is 'nvlink'; use", run(COMM, {}, { MOONSHARD_CUDA_TRANSPORT = "nvlink" }, { ranks = 2 }))
end)

t.test("4 ranks on 2 GPUs train, with NCCL in some groups and host memory in others", SLOW, function()
  train(4, { STANDIN_GPUS = 2 }, "--tp", 2, "--steps", 3, "lamb,float32")
end)

t.test("a stuck or lost rank is an error, and so are crossed sends", SLOW, function()
  passes("after 0.3 s; another rank may be stuck", run(COMM, { "absent" }, {}, { ranks = 2 }))
  passes("members 0 and 1 both send first", run(COMM, { "crossed" }, {}, { ranks = 2 }))
  passes("NCCL: remote process exited", run(COMM, { "departed" }, {}, { ranks = 2 }))
end)

local function replay(ranks, env, arguments, mutant)
  local words = { "run", "tests/node/replay.lua" }
  for word in arguments:gmatch "%S+" do
    words[#words + 1] = word
  end
  return run(t.program, words, env, { ranks = ranks, mutant = mutant })
end

-- `replays` is the least that each scenario must have had, so that a silent fall back to plain launches fails too.
local function replays_alike(ranks, env, flags, replays)
  local names = {}
  for name in pairs(replays) do
    names[#names + 1] = name
  end
  table.sort(names)
  local code, output = replay(ranks, env, flags .. " " .. table.concat(names, " "))
  for name, count in pairs(replays) do
    passes(name .. ": the same bits", code, output)
    assert(tonumber(output:match(name .. ": the same bits with (%d+)")) >= count, output)
  end
  return output
end

t.test("replayed steps give the bits of plain ones, with dropout, schedules, a fault and carried state", function()
  replays_alike(nil, { STANDIN_ORDER = 5 }, "", { fault = 4, carried = 7 })
end)

t.test("steps replay with their collectives, which ms.usage() still counts", function()
  replays_alike(2, { STANDIN_ORDER = 5 }, "--fsdp", { steps = 4 })
end)

t.test("replays keep their bits through all that can come between steps", SLOW, function()
  local replays = { overflow = 12, interrupt = 4, written = 5, profiled = 3, rule = 8, fp8 = 4, gpt = 2 }
  replays_alike(nil, { STANDIN_ORDER = "reversed" }, "", replays)
  replays_alike(nil, { STANDIN_ORDER = 17 }, "", { mixed = 14 }) -- by itself, so that scratch memory has yet to grow
end)

t.test("steps replay under every layout, also where a graph overfills the queue or events keep order", SLOW, function()
  replays_alike(2, { STANDIN_ORDER = "reversed" }, "--tp 2 --sequence-parallel", { gpt = 2 })
  replays_alike(2, { STANDIN_QUEUE = 16 }, "--shard-optimizer", { written = 5, alone = 5 })
  replays_alike(2, { STANDIN_NCCL = 22200 }, "--fsdp", { rule = 8, fault = 4 })
  replays_alike(4, { STANDIN_OVERLAP = 0, STANDIN_ORDER = 5 }, "--pp 2", { carried = 7 })
end)

t.test("where one group goes through host memory, no rank replays, and none says anything", SLOW, function()
  local output = replays_alike(2, { MOONSHARD_CUDA_TRANSPORT = "host" }, "", { steps = 0 })
  t.equal(output, "steps: the same bits with 0 replays\n")
end)

-- Rank 1 alone gets the setting.
local function replay_with_odd_rank(setting)
  local line = '[ "${OMPI_COMM_WORLD_RANK-$PMI_RANK}" = 1 ] && export "$1"; exec "$0" run tests/node/replay.lua $2'
  local code, output = run("sh", { "-c", line, t.program, setting, "--fsdp steps fault" }, {}, { ranks = 2 })
  passes("steps: the same bits with 0 replays", code, output)
  return output
end

t.test("a capture that fails on one rank is given up by all, for that program, and that is said", SLOW, function()
  local output = replay_with_odd_rank "STANDIN_SPOIL=2"
  t.contains(output, "its capture failed on rank 1: ", "previous error during", "fault: the same bits with 4 replays")
  t.equal(select(2, output:gsub("without a CUDA graph", "")), 1)
end)

t.test("graphs that fail their proof on one rank are used on none, and that is said once", SLOW, function()
  local output = replay_with_odd_rank "STANDIN_SKIP=3"
  t.contains(output, "on rank 1 ", "fault: the same bits with 0 replays")
  t.equal(select(2, output:gsub("the replay of a CUDA graph failed a test", "")), 1)
end)

t.test("the stand-in catches a graph that outlives its scratch memory, or waits for an outside event", SLOW, function()
  fails("use-after-poison", replay(nil, {}, "mixed", "no_dropping"))
  fails("an event from outside", replay(2, { STANDIN_NCCL = 22200 }, "steps", "no_forgetting"))
end)

t.test("the loop reads a batch while the GPU takes the step before, and blames bad data at its own step", function()
  local script = t.file [[
    local ms = require "moonshard"
    ms.init { device = "cuda" }
    local function model(b) return (b.x * ms.param("w", { 1 }, { init = 3 })):mean() end
    local trainer, reads = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 1 } }, {}
    local function read(row)
      reads[#reads + 1] = row .. "@" .. trainer.steps
      return assert(row < 3, "row 3 is torn") and string.pack("f", row + 1)
    end
    local train = ms.data.arrays({ x = { name = "x", size = 9, stored = "float32", row = {}, read = read } },
      { shuffle = false })
    local _, message = pcall(ms.training.run, trainer, { train = train },
      { batch_size = 1, steps = 9, save = arg[1], save_interval = 1 })
    local resumed = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 1 } }
    resumed:load(arg[1])
    resumed:prepare(train:batch(0, 1))
    print(table.concat(reads, " ", 1, 6), message:match "row 3 is torn", resumed.samples, resumed:param("w"):item())]]
  passes("0@0 0@0 1@0 2@1 3@2 3@3\trow 3 is torn\t3\t-3.0\n", run(t.program, { "run", script, t.path() }))
end)

t.test("the loop calls a script's own dataset only when its batch is due", SLOW, function()
  local script = t.file [[
    local ms = require "moonshard"
    ms.init { device = "cuda" }
    local function model(b) return (b.x * ms.param("w", { 1 })):mean() end
    local trainer, late = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 1 } }, 0
    local own = { count = 9, batch = function(_, first)
      late = late + (first == trainer.samples and 1 or -100)
      return { x = ms.ones { 1 } }
    end }
    ms.training.run(trainer, { train = own }, { batch_size = 1, steps = 2 })
    ms.training.run(trainer, { train = ms.data.blend { own } }, { batch_size = 1, steps = 4 })
    print(late .. " calls")]]
  passes("\n6 calls", run(t.program, { "run", script }))
end)

local STUCK, OVERDUE = t.build .. "/tests/standin_stuck", "has not finished its work after 0.3 s"

local function leaves(expected, scenario)
  local code, output = run(STUCK, { scenario }, { STANDIN_PATIENCE = 20 }, { ranks = 2 })
  passes(expected, code, output)
  t.contains(output, "closed, and kept 0 bytes")
end

t.test("the deadline fires in a step that overfills the queue, and closing then waits for no one", function()
  leaves(OVERDUE, "launches")
end)

t.test("so do NCCL's errors, and a backlog of collectives or a graph's launch hides no deadline", SLOW, function()
  leaves("NCCL: remote process exited", "departed")
  leaves(OVERDUE, "collectives")
  leaves(OVERDUE, "graph")
  leaves("nothing was queued", "idle")
  fails("a launch into a full queue would wait for ever",
    run(STUCK, { "launches" }, { STANDIN_PATIENCE = 1 }, { ranks = 2, mutant = "no_pacing" }))
end)

t.test("NCCL's start-up has the deadline, and too old an NCCL is refused", SLOW, function()
  local script = t.file [[require("moonshard").init { device = "cuda", deadline = 2 }]]
  local function start(env)
    return run(t.program, { "run", script }, env, { ranks = 2 })
  end
  fails("is still waiting for NCCL to connect after 2 s", start { STANDIN_HANG = 1 })
  fails("this NCCL is 2.21, but 2.22 or later is needed", start { STANDIN_NCCL = 22105 })
end)

t.test("doctor tests a GPU, and the exchange between two", SLOW, function()
  local code, output = run(t.program, { "doctor" })
  passes("GPU 0      ok", code, output)
  passes("GPU ranks  ok", code, output)
end)

t.test("a save from GPUs resumes on them, and on the CPU", SLOW, function()
  passes("resumes exactly", run(t.program, { "run", "tests/checkpoint/device.lua", t.path() }, {}, { ranks = 2 }))
end)

t.test("the stand-in catches a removed barrier", SLOW, function()
  local softmax = { "--size", "small", "--cases", 4, "--only", "softmax" }
  passes(" 0 failed", run(KERNELS, softmax))
  for _, order in ipairs(ORDERS) do
    fails("FAILED softmax", run(KERNELS, softmax, { STANDIN_ORDER = order }, { mutant = "no_barrier" }))
  end
end)

t.test("the stand-in catches a tile that is read before the wait for its copy", SLOW, function()
  local decoding = { "--size", "small", "--cases", 1, "--only", "tiled, decoding" }
  passes(" 0 failed", run(KERNELS, decoding))
  fails("FAILED attention, tiled", run(KERNELS, decoding, {}, { mutant = "late_wait_for_copies" }))
end)

t.test("the stand-in catches a removed stream wait, in either direction", SLOW, function()
  for mutant, order in pairs { no_wait_for_inputs = "reversed", no_wait_for_outputs = "forward" } do
    fails("differs from MPI's", run(COMM, {}, { STANDIN_ORDER = order }, { ranks = 2, mutant = mutant }))
  end
end)

t.test("the stand-in catches a step whose started collectives have lost their waits", SLOW, function()
  local step = { "run", "tests/node/training.lua", "--width", 32, "--tp", 2, "--steps", 1, "sgd,float32" }
  passes("match the CPU", run(t.program, step, {}, { ranks = 2 }))
  fails("TOO FAR", run(t.program, step, {}, { ranks = 2, mutant = "no_wait_after_start" }))
end)

t.test("where NCCL keeps no order, events do, and the stand-in catches their removal", SLOW, function()
  local env = { NCCL_LAUNCH_ORDER_IMPLICIT = 0 }
  passes("on 2 ranks equal", run(COMM, {}, env, { ranks = 2 }))
  fails("have no fixed order", run(COMM, {}, env, { ranks = 2, mutant = "no_order" }))
end)

t.test("the stand-in catches misuse of device memory that a CPU lets pass", SLOW, function()
  local program = t.build .. "/tests/standin_misuse"
  passes("read 3", run(program, { "none" }))
  fails("SEGV", run(program, { "touch" }))
  fails("which is not device memory", run(program, { "host-pointer" }))
  fails("use-after-poison", run(program, { "overrun" }))
  fails("misaligned address", run(program, { "misaligned" }))
  fails("nan", run(program, { "unwritten" }))
  fails("read 0", run(program, { "no-sync" }))
end)

t.test("a host's own stream, GPU buffers and ops give the CPU's results", function()
  passes("agree with the CPU", run(t.build .. "/tests/embed_gpu", {}))
end)
