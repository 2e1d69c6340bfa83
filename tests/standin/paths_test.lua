-- The choice of attention's and convolution's paths, and their proofs, on the stand-in with its double of cuDNN.
local t = require "tests.support"

local FOLDER, KERNELS = t.build .. "/standin/", t.build .. "/tests/gpu_check"
local SLOW = { slow = true, timeout = 600 }

-- `settings` is shell text, in which $RANK is the process's.
local function run(settings, arguments, ranks)
  if os.getenv "MOONSHARD_TEST_WITHOUT_CUDA" then
    t.skip "it needs the CUDA toolkit and nccl.h"
  end
  local line = "RANK=${OMPI_COMM_WORLD_RANK-$PMI_RANK}; OBJECT=libmoonshard_cuda; " .. settings .. "; "
    .. 'export STANDIN_CUDNN STANDIN_ORDER MOONSHARD_CUDA_OBJECT="$0$OBJECT.so"; '
    .. 'STANDIN_CAPABILITY=90 LD_PRELOAD="$0libasan.so" ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 exec "$@"'
  local options = { program = "sh", ranks = ranks, timeout = SLOW.timeout }
  return t.run({ "-c", line, FOLDER, table.unpack(arguments) }, options)
end

local function check_kernels(settings, cases, only)
  return run(settings, { KERNELS, "--size", "small", "--cases", cases, "--only", only or "attention, cuDNN" })
end

local function train(settings, attention)
  return run(settings, { t.program, "run", "tests/standin/paths.lua", attention }, 2)
end

t.test("padded and packed rows reach cuDNN as valid slots, and the tiled kernel does the others", SLOW, function()
  for _, order in ipairs { "forward", "reversed", "17" } do
    local result = check_kernels("STANDIN_CUDNN=1 STANDIN_ORDER=" .. order, order == "17" and 4 or 1)
    assert(result.code == 0 and not result.stdout:find "skipped", result.stdout .. result.stderr)
  end
end)

t.test("the tiled kernel leaves cuDNN's rows alone", SLOW, function()
  local output = check_kernels("STANDIN_CUDNN=2", 1).stdout
  t.contains(output, "FAILED attention, cuDNN, padded", "FAILED attention, cuDNN, packed")
end)

t.test("packed documents and padding pass their proofs, and train through cuDNN as on the CPU", SLOW, function()
  for _, choice in ipairs { { "--model=llama", "--packed" }, { "--model=bert" } } do
    local result = run("STANDIN_CUDNN=1", { t.program, "run", "tests/node/training.lua", "adamw,bfloat16", "--width=64",
      "--context=36", "--steps=1", "--dropout=0", table.unpack(choice) })
    t.equal({ result.code, result.stderr }, { 0, "" }, result.stdout)
  end
end)

t.test("where cuDNN is wrong on one rank of two, that rank says so and both take the tiled kernel", SLOW, function()
  local tiled, sound = train("STANDIN_CUDNN=1", "tiled"), train("STANDIN_CUDNN=1", "auto")
  t.equal({ tiled.code, tiled.stderr, sound.code, sound.stderr }, { 0, "", 0, "" })
  assert(sound.stdout ~= tiled.stdout, "the two paths round alike, so this test cannot tell them apart")
  local wrong = train("STANDIN_CUDNN=$((1 + RANK))", "auto")
  t.equal({ wrong.code, wrong.stdout }, { 0, tiled.stdout })
  assert(wrong.stderr:find "^on rank 1 [^\n]*cuDNN's attention failed a test[^\n]*its dv has[^\n]*\n$", wrong.stderr)
  t.equal(train("STANDIN_CUDNN=$((1 - RANK))", "auto"), tiled, "with cuDNN missing on one")
end)

t.test("where the tiled kernel fails its proof, all ranks take the plain path, or refuse if told to", SLOW, function()
  local plain, both = train(":", "plain"), train("OBJECT=no_tolerance", "auto")
  t.equal({ both.code, both.stdout }, { 0, plain.stdout })
  assert(both.stderr:find "^on rank 0 [^\n]*the tiled attention kernel failed a test[^\n]*\n$", both.stderr)
  local refused = train("[ $RANK = 0 ] || OBJECT=no_tolerance", "fused")
  assert(refused.code ~= 0, refused.stdout)
  t.contains(refused.stderr, "attention is set to 'fused', but the fused kernel failed its self-test")
end)

t.test("convolutions reach cuDNN evenly padded and aligned, and match the CPU", SLOW, function()
  for _, order in ipairs { "forward", "reversed", "17" } do
    local result = check_kernels("STANDIN_CUDNN=1 STANDIN_ORDER=" .. order, order == "17" and 6 or 2, "conv, cuDNN")
    assert(result.code == 0 and not result.stdout:find "skipped", result.stdout .. result.stderr)
  end
end)

local function train_unet(settings, ranks, ...)
  local words = { t.program, "run", "tests/node/training.lua", "--model=unet", "--width=16", "--steps=4", ... }
  local result = run(settings, words, ranks)
  assert(result.code == 0 and result.stdout:find "with [1-9]%d* replayed", result.stdout .. result.stderr)
  return result
end

t.test("a U-Net takes the CPU's steps by either path, and a graph replays them bit for bit", SLOW, function()
  local periodic = { "--padding=circular", "--grid=4x4x8", "adamw,float32", "adamw,bfloat16" }
  t.equal(train_unet("STANDIN_CUDNN=1 STANDIN_ORDER=5", nil, table.unpack(periodic)).stderr, "")
  t.equal(train_unet("STANDIN_CUDNN=1", nil, "--grid=16", "--against=launches", "adamw,float16").stderr, "")
  t.equal(train_unet("STANDIN_ORDER=reversed", nil, "--grid=8x8", "adamw,float32").stderr, "")
end)

t.test("where cuDNN's convolution is wrong on one rank, that rank says so and both take our kernel", SLOW, function()
  local wrong = train_unet("STANDIN_CUDNN=$((1 + RANK))", 2, "--grid=8", "sgd,float32").stderr
  assert(wrong:find "^on rank 1 [^\n]*cuDNN's convolution failed a test[^\n]*\n$", wrong)
end)

t.test("the metrics of a GPU run carry mfu, which is null on a card whose peak is not known", SLOW, function()
  local path = t.path ".jsonl"
  local result = run(":", { t.program, "run", "pretrain_gpt", "--device", "cuda", "--metrics", path, "--train-iters", 1,
    "--num-layers", 1, "--hidden-size", 16, "--seq-length", 8, "--global-batch-size", 1, "--eval-iters", 0 })
  assert(result.code == 0, result.stderr)
  t.contains(assert(io.open(path)):read "a", '"mfu": null')
end)
