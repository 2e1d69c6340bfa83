-- Any layout, the same run: the training script on several layouts against itself on one rank.
local t = require "tests.support"
local support = require "tests.models.support"
local column = support.column

-- Dropout is on by default. 10 rows make uneven shares on dp = 3, and short microbatches everywhere.
local COMMON = " --vocab-size 131 --global-batch-size 10 --micro-batch-size 3 --clip-grad 0.5 --weight-decay 0.1 "
  .. "--split 90,10 --eval-iters 2 --data-path "
local RUNS = {
  "--train-iters 20 --optimizer lamb --lr 0.02",
  "--train-iters 20 --optimizer adam --lr 0.002 --lr-warmup-iters 5",
  "--train-iters 20 --optimizer sgd --lr 0.2",
  "--train-iters 20 --optimizer lamb --lr 0.02 --use-distributed-optimizer",
  "--train-iters 20 --optimizer adam --lr 0.002 --lr-warmup-iters 5 --use-distributed-optimizer",
  "--train-samples 160 --rampup-batch-size 2 4 24 --optimizer sgd --lr 0.2",
}

local function train(ranks, tp)
  local path, runs = support.text_file(), {}
  for i, flags in ipairs(RUNS) do
    runs[i] = ("--tp %d %s%s%s"):format(tp, flags, COMMON, path)
  end
  return support.train(ranks, runs)
end

local reference
local function one_rank()
  reference = reference or train(1, 1)
  return reference
end

t.test("the reference runs learn, with clipping at work", function()
  for i, run in ipairs(one_rank()) do
    assert(#run >= 20 and run[#run].loss < run[1].loss - 0.2, RUNS[i])
    assert(run[1].grad_norm > 0.5, RUNS[i])
  end
end)

for _, layout in ipairs { { tp = 2, dp = 1 }, { tp = 1, dp = 2 }, { tp = 1, dp = 3 }, { tp = 2, dp = 2 } } do
  t.test(("tp = %d x dp = %d gives one rank's losses and gradient norms"):format(layout.tp, layout.dp), function()
    for i, run in ipairs(train(layout.tp * layout.dp, layout.tp)) do
      local expected = one_rank()[i]
      t.close(column(run, "loss"), column(expected, "loss"), { atol = 1e-5 }, RUNS[i] .. ": loss")
      t.close(column(run, "grad_norm"), column(expected, "grad_norm"), { rtol = 1e-4 }, RUNS[i] .. ": norm")
      t.close(run.validations, expected.validations, { atol = 1e-5 }, RUNS[i] .. ": validation")
      t.equal(column(run, "samples"), column(expected, "samples"))
    end
  end)
end

t.test("a repeated run is bit-identical", function()
  local flags = "--tp 2 " .. RUNS[4] .. COMMON .. support.text_file()
  local first, second = support.train(4, { flags })[1], support.train(4, { flags })[1]
  t.equal(column(first, "loss"), column(second, "loss"))
  t.equal(column(first, "grad_norm"), column(second, "grad_norm"))
  t.equal(first.validations, second.validations)
end)

t.test("the seed and each kind of dropout change the run", function()
  local flags = "--train-iters 1 --no-shuffle" .. COMMON .. support.text_file()
  local runs = support.train(1, {
    flags,
    flags .. " --seed 1",
    flags .. " --hidden-dropout 0",
    flags .. " --attention-dropout 0",
  })
  for i = 2, #runs do
    assert(runs[i][1].grad_norm ~= runs[1][1].grad_norm, i)
  end
end)

for _, layout in ipairs { { ranks = 1, tp = 1 }, { ranks = 4, tp = 2 } } do
  t.test(("bf16 and fp16 track fp32 on %d ranks"):format(layout.ranks), function()
    local flags = ("--tp %d %s%s%s"):format(layout.tp, RUNS[2], COMMON, support.text_file())
    local runs = support.train(layout.ranks, {
      flags .. " --bf16",
      flags .. " --bf16 --use-distributed-optimizer --grad-reduce-in-bf16",
      flags .. " --fp16 --loss-scale 1024",
    })
    local expected = one_rank()[2]
    -- bfloat16 rounds to 2^-9 and float16 to 2^-12. A loss is held to that, and a norm to ten times it.
    for i, rounding in ipairs { 2 ^ -9, 2 ^ -9, 2 ^ -12 } do
      t.close(column(runs[i], "loss"), column(expected, "loss"), { rtol = rounding })
      t.close(column(runs[i], "grad_norm"), column(expected, "grad_norm"), { rtol = 10 * rounding })
      assert(runs[i][20].loss ~= expected[20].loss, "the run was not in 16 bits")
    end
  end)
end

t.test("fp16 runs its first batch again until the scale fits, and loses no step", function()
  local flags = "--fp16 --train-iters 40 --lr 0.002 --lr-warmup-iters 10" .. COMMON .. support.text_file()
  local held = t.run(support.words("run pretrain_gpt --loss-scale 4294967296 " .. support.TINY .. flags))
  t.contains(held.stderr, "10 updates in a row were skipped") -- so the first scale does overflow
  local run = support.train(2, { flags })[1]
  for step = 1, 40 do
    assert(not run[step].skipped)
    t.equal(run[step].samples, 10 * step)
  end
  t.close(run[2].lr, 0.0002)
  assert(run[40].loss < run[1].loss - 0.1)
end)
