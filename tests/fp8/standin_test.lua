-- fp8 through the CUDA back end, on the stand-in. tests/gpu has the kernels' own cases.
local t = require "tests.support"

local FOLDER = t.build .. "/standin/"

local function run(env, ...)
  if os.getenv "MOONSHARD_TEST_WITHOUT_CUDA" then
    t.skip "it needs the CUDA toolkit and nccl.h"
  end
  local words = {
    "LD_PRELOAD=" .. FOLDER .. "libasan.so",
    "ASAN_OPTIONS=detect_leaks=0",
    "MOONSHARD_CUDA_OBJECT=" .. FOLDER .. "libmoonshard_cuda.so",
    "MOONSHARD_DEVICE=cuda",
    "OMP_NUM_THREADS=1",
    env,
    t.program,
    "run",
    ...,
  }
  local result = t.run(words, { program = "env", timeout = 600 })
  return result.code, result.stdout .. result.stderr
end

local function passes(order, ...)
  local code, output = run("STANDIN_ORDER=" .. order, "tests/run.lua", "--build", t.build, ...)
  assert(code == 0, output)
  t.contains(output, " 0 failed")
end

t.test("the GPU's casts, scales and steps are PyTorch's", { slow = true, timeout = 600 }, function()
  passes(5, "tests/fp8/values_test.lua")
end)

t.test("layouts over NCCL take the steps of one GPU", { slow = true, timeout = 600 }, function()
  passes("reversed", "--only", "goes on in another", "tests/fp8/layouts_test.lua")
end)

local SCRIPT = [[
  local ms = require "moonshard"
  local function model(batch)
    return ms.nn.mlp("mlp", batch.x, 16):cast("float32"):square():mean()
  end
  for _, device in ipairs { "cpu", "cuda" } do
    ms.init { device = device }
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {}, dtype = "bfloat16", fp8 = true }
    print(("norm %.2g"):format(trainer:step({ x = ms.randn({ 5, 8 }, { seed = 1 }) }).grad_norm))
  end]]

t.test("a GPU without fp8 says so", function()
  local code, output = run("STANDIN_CAPABILITY=86", t.file(SCRIPT))
  assert(code ~= 0, output)
  t.contains(output, "fp8 needs a GPU of compute capability 8.9", "has 8.6", "--bf16")
end)

t.test("products that fail their proof give way to 16-bit ones of the same numbers", function()
  local code, output = run("STANDIN_FP8_SCALES=0", t.file(SCRIPT))
  assert(code == 0, output)
  t.contains(output, "the fp8 matmul failed a test")
  local cpu, gpu = output:match "norm (%S+)\nnorm (%S+)"
  t.equal(tonumber(gpu), assert(tonumber(cpu)))
end)

t.test("steady steps replay as a graph, whose scales follow the maxima", { slow = true }, function()
  local script = t.file [[
    local ms = require "moonshard"
    local function model(batch)
      return ms.nn.mlp("mlp", ms.nn.rms_norm("norm", batch.x) * batch.gain, 16, { gated = true }):square():mean()
    end
    local losses = {}
    for _, device in ipairs { "cpu", "cuda" } do
      ms.init { device = device }
      local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0 }, fp8 = { history = 2 } }
      for step, gain in ipairs { 1, 1, 1, 1, 50, 50, 0 / 0, 1e-3, 1e-3, 1e-3 } do
        local result = trainer:step { x = ms.randn({ 5, 8 }, { seed = 1 }), gain = ms.full({ 5, 1 }, gain) }
        assert(result.skipped == (gain ~= gain))
        losses[step] = losses[step] or result.loss
        assert(result.skipped or math.abs(result.loss - losses[step]) <= 1e-4 * losses[step], step)
      end
    end
    print(ms.usage().replays .. " replays")]]
  local code, output = run("STANDIN_ORDER=5", script)
  assert(code == 0, output)
  assert(tonumber(output:match "(%d+) replays") >= 6, output)
end)
