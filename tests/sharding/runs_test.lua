-- --fsdp through the real scripts, against the same command on one rank.
local support = require "tests.models.support"
local t = require "tests.support"
local column = support.column

local SLOW = { slow = true, timeout = 300 }

-- Dropout is on, and the head is tied. 10 rows make uneven shares and uneven counts of microbatches; 131 tokens and
-- 13 positions make uneven shards.
local COMMON = " --vocab-size 131 --global-batch-size 10 --clip-grad 0.5 --weight-decay 0.1 --train-iters 8 "
  .. "--split 90,10 --eval-iters 1 --sample-length 6 --data-path "
local RUNS = {
  "--optimizer lamb --lr 0.02 --micro-batch-size 3",
  "--optimizer adam --lr 0.002 --recompute-granularity full",
  "--optimizer sgd --lr 0.2 --micro-batch-size 1",
  "--optimizer muon --lr 0.002",
}

local function train(ranks, layout, runs)
  local path, commands = support.text_file(), {}
  for i, flags in ipairs(runs) do
    commands[i] = layout .. " " .. flags .. COMMON .. path
  end
  return support.train(ranks, commands)
end

local function samples(output)
  local lines = {}
  for line in output:gmatch "sample:[^\n]*" do
    lines[#lines + 1] = line
  end
  return lines
end

local function same_run(got, expected, label)
  t.close(column(got, "loss"), column(expected, "loss"), { atol = 1e-5 }, label .. ": loss")
  t.close(column(got, "grad_norm"), column(expected, "grad_norm"), { rtol = 1e-4 }, label .. ": norm")
  t.close(got.validations, expected.validations, { atol = 1e-5 }, label .. ": validation")
end

local expected, expected_output
local function check_layout(ranks, layout)
  if not expected then
    expected, expected_output = train(1, "", RUNS)
  end
  local got, output = train(ranks, layout, RUNS)
  for i, flags in ipairs(RUNS) do
    same_run(got[i], expected[i], flags)
  end
  t.equal(#samples(output), #RUNS)
  t.equal(samples(output), samples(expected_output))
end

for _, case in ipairs {
  { 3, "--fsdp" },
  { 4, "--fsdp --tp 2 --sequence-parallel" },
  { 2, "--fsdp", SLOW },
  { 4, "--fsdp", SLOW },
  { 4, "--fsdp-size 2", SLOW },
  { 4, "--fsdp --pp 2 --schedule zb-h1", SLOW },
  { 8, "--fsdp --tp 2 --pp 2 --sequence-parallel", SLOW },
} do
  local ranks, layout, options = table.unpack(case)
  t.test(("%s on %d ranks gives one rank's steps, validation and text"):format(layout, ranks), options or {}, function()
    check_layout(ranks, layout)
  end)
end

t.test("sharded 16-bit runs track one rank's", SLOW, function()
  local adam = "--optimizer adam --lr 0.002 --micro-batch-size 3 "
  local runs = { adam .. "--bf16", adam .. "--bf16 --grad-reduce-in-bf16", adam .. "--fp16" }
  local got, whole = train(3, "--fsdp", runs), train(1, "", { adam })[1]
  for i, rounding in ipairs { 2 ^ -9, 2 ^ -9, 2 ^ -12 } do
    t.close(column(got[i], "loss"), column(whole, "loss"), { rtol = rounding }, runs[i])
    t.close(column(got[i], "grad_norm"), column(whole, "grad_norm"), { rtol = 10 * rounding }, runs[i])
  end
end)

t.test("a run resumes into sharding, out of it, and at another size", function()
  local flags = "--optimizer lamb --lr 0.02 --micro-batch-size 3 "
  local whole, folder, resumed = train(1, "", { flags })[1], t.path(), {}
  local saving = ("%s --save %s --load %s --exit-interval 2"):format(flags, folder, folder)
  for _, leg in ipairs { { 1, "" }, { 3, "--fsdp" }, { 4, "--fsdp --tp 2" }, { 2, "--use-distributed-optimizer" } } do
    local steps = train(leg[1], leg[2], { saving })[1]
    table.move(steps, #steps - 1, #steps, #resumed + 1, resumed)
    resumed.validations = steps.validations
  end
  same_run(resumed, whole, "resumed")
end)

t.test("evaluate and generate take --fsdp, and give one rank's answers", function()
  local folder, text = t.path(), support.text_file()
  local _, started = support.train(2, { ("--fsdp --train-iters 2 --data-path %s --save %s"):format(text, folder) })
  t.contains(started, "ranks: 2 (tp 1 x dp 2, parameters sharded over 2)")
  local function answers(ranks)
    local script = support.script_of {
      ("generate --fsdp --load %s --prompt owl --length 8 --greedy"):format(folder),
      ("evaluate --fsdp --load %s --data-path %s --eval-iters 2 --global-batch-size 5"):format(folder, text),
    }
    local result = t.run { "run", "-n", ranks, script }
    assert(result.code == 0, result.stderr)
    return result.stdout:match "owl[^\n]*", tonumber(result.stdout:match "loss ([%d.]+)"), result.stderr
  end
  local sample, loss, notices = answers(1)
  t.contains(notices, "--fsdp has nothing to shard over")
  local sharded_sample, sharded_loss = answers(3)
  t.equal(sharded_sample, assert(sample))
  t.close(sharded_loss, loss, { atol = 1e-5 })
end)

t.test("a size that does not divide dp is refused by its flag", function()
  local result = t.run(support.words("run -n 3 pretrain_gpt --fsdp-size 2 " .. support.TINY))
  t.equal(result.code, 1)
  t.contains(result.stderr, "--fsdp-size", "does not divide dp = 3")
end)
