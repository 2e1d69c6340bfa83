-- Whole runs against real runs on one rank. Every send waits for its receiver here.
local models = require "tests.models.support"
local support = require "tests.pipeline.support"
local t = require "tests.support"
local column = models.column

local UNBUFFERED = { MOONSHARD_UNBUFFERED_SENDS = "1" }
local SLOW = { slow = true, timeout = 300 }

local function output_of(arguments, options)
  local result = t.run(arguments, support.merged({ env = UNBUFFERED, timeout = SLOW.timeout }, options))
  assert(result.code == 0, result.stdout .. result.stderr)
  return result.stdout
end

local function same_steps(got, expected, label)
  t.close(column(got, "loss"), column(expected, "loss"), { atol = 1e-5 }, label .. ": loss")
  t.close(column(got, "grad_norm"), column(expected, "grad_norm"), { rtol = 1e-4 }, label .. ": norm")
  t.equal(column(got, "samples"), column(expected, "samples"))
end

for _, pp in ipairs { 2, 4 } do
  t.test(("each schedule on pp = %d gives one rank's steps, validation and text"):format(pp), SLOW, function()
    local common = " --num-layers 8 --vocab-size 131 --global-batch-size 11 --micro-batch-size 2 --train-iters 20 "
      .. "--optimizer lamb --lr 0.02 --clip-grad 0.5 --split 95,5 --sample-length 8 --data-path "
      .. models.text_file()
    local expected, text = models.train(1, { common })
    local runs = {}
    for i, name in ipairs(support.SCHEDULES) do
      runs[i] = ("--pp %d --schedule %s%s%s"):format(pp, name, name == "interleaved" and " --vpp 2" or "", common)
    end
    local got, output = models.train(pp, runs, UNBUFFERED)
    for i, name in ipairs(support.SCHEDULES) do
      same_steps(got[i], expected[1], name)
      t.close(got[i].validations, expected[1].validations, { atol = 1e-5 }, name)
    end
    t.equal(models.occurrences(output, text:match "sample:.*"), #runs)
  end)
end

t.test("the script shows its stages, and gives each the layers that it is asked to", function()
  local flags = "--pp 2 --num-layers 4 --vocab-size 4000 --train-iters 1 --eval-iters 0"
  local _, output = models.train(2, { flags, flags .. " --num-layers-per-virtual-pipeline-stage 2" })
  -- A layer has 7,224 parameters, the tied table 96,000, the positions 312 and the last norm 48.
  t.contains(output, "ranks: 2 (tp 1 x pp 2 x dp 1)", "125,256 (per rank: 117,984 | 103,272)")
  t.contains(output, "125,256 (per rank: 110,760 | 110,496)")
  local result = t.run { "run", "pretrain_gpt", "--pipeline-model-parallel-split-rank", 1 }
  t.contains(result.stderr, "pretrain_gpt.lua:", "is for an encoder-decoder model such as t5, not gpt")
end)

-- `prefix` has the words that come before the program, if any.
local function check_everything(device, steps, schedules, prefix)
  local function run(ranks, ...)
    local words = { table.unpack(ranks > 1 and prefix or {}) }
    for _, word in ipairs { t.program, "run", "--threads", 1, "tests/pipeline/everything.lua", ... } do
      words[#words + 1] = word
    end
    return assert(load(output_of(words, { program = "env", ranks = ranks > 1 and ranks or nil })))()
  end
  local expected = run(1, "cpu", 1, 1, steps, "none")[1]
  assert(expected[1].samples == 3 and expected[steps].samples > 3 * steps and expected[1].grad_norm > 0.5)
  local got = run(8, device, 2, 2, steps, table.unpack(schedules))
  for i, name in ipairs(schedules) do
    same_steps(got[i], expected, name)
  end
end

t.test("tp = 2 x pp = 2 x dp = 2 with every feature gives one rank's steps, and equal copies", function()
  check_everything("cpu", 20, { "1f1b", "1f1b+fsdp" })
end)

t.test("all features together match one rank under the other schedules too", SLOW, function()
  check_everything("cpu", 20, { "gpipe", "interleaved", "zb-h1", "zb-v", "interleaved+fsdp", "zb-v+fsdp" })
end)

t.test("all features together match one rank on the CUDA stand-in", SLOW, function()
  if os.getenv "MOONSHARD_TEST_WITHOUT_CUDA" then
    t.skip "it needs the CUDA toolkit and nccl.h"
  end
  check_everything("cuda", 3, { "interleaved", "zb-v", "zb-h1+fsdp" }, {
    "LD_PRELOAD=" .. t.build .. "/standin/libasan.so",
    "ASAN_OPTIONS=detect_leaks=0",
    "MOONSHARD_CUDA_OBJECT=" .. t.build .. "/standin/libmoonshard_cuda.so",
    "STANDIN_ORDER=17",
  })
end)

t.test("the other pipeline tests pass with unbuffered sends too", SLOW, function()
  local files = { "tests/pipeline/apex_test.lua", "tests/pipeline/models_test.lua", "tests/pipeline/trainer_test.lua" }
  t.contains(output_of { "run", "tests/run.lua", "--build", t.build, table.unpack(files) }, " 0 failed")
end)

t.test("Ctrl-C stops every stage after the same update", SLOW, function()
  -- The shell turns into the program, so the script learns the process id that a terminal would signal.
  local script = t.file [[
    local ms, support = require "moonshard", require "tests.pipeline.support"
    ms.init { pp = 2 }
    local trainer = ms.Trainer { model = support.gpt(4), optimizer = ms.optim.sgd { lr = 0.01 }, micro_batch_size = 1 }
    local batch = support.tokens(500, 1)
    trainer:step(batch)
    local _ <close> = setmetatable({}, { __close = function() print(trainer.updates) end })
    if ms.rank() == 0 then io.popen("kill -INT " .. arg[1]) end
    while true do trainer:step(batch) end]]
  local result = t.run({ "-c", 'exec "$0" run -n 2 "$1" $$', t.program, script }, { program = "sh" })
  t.contains(result.stderr, "interrupted")
  assert(result.code == 130 and result.stdout:find "^(%d+)\n%1\n$", result.stdout)
end)
