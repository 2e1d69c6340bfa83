local core = require "moonshard.core"
local models = require "tests.models.support"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local run = require "tests.checkpoint.launch"

local SIZES = "--num-layers 2 --hidden-size 24 --num-attention-heads 4 --seq-length 13 "
local HF = "tests/formats/fixtures/hf-gpt2"

local function joined(first, second)
  for key, value in pairs(second) do
    assert(first[key] == nil, "a step was repeated")
    first[key] = value
  end
  return first
end

t.test("20 steps equal 7, a restart and 13, bit for bit", { ranks = 2 }, function()
  local flags = SIZES .. "--bf16 --optimizer lamb --use-distributed-optimizer --lr 0.01 --lr-decay-style cosine "
    .. "--lr-warmup-samples 8 --rampup-batch-size 2 2 36 --global-batch-size 6 --train-samples 74 --hidden-dropout 0.2 "
  local paths = { DIR = support.folder(), METRICS = support.folder() }
  local whole, samples = run(flags)
  t.equal({ #whole, samples[7][2], samples[20][2] }, { 20, 2, 6 })
  flags = flags .. "--save DIR --load DIR --metrics METRICS "
  local first, _, said = run(flags .. "--exit-interval 7", paths)
  t.contains(said, "starts fresh")
  t.equal(#first, 7)
  t.equal(joined(first, (run(flags, paths))), whole)
  local step = 0
  for line in io.lines(paths.METRICS) do
    step = step + 1
    t.equal({ ms.json.decode(line).step, ms.json.decode(line).loss }, { step, whole[step].loss })
  end
  t.equal(step, 20)
end)

t.test("--load needs a checkpoint, unless it is --save", function()
  local dir = t.path()
  local paths, flags = { DIR = dir, SAME = dir .. "/./", OTHER = t.path(), HF = HF }, SIZES .. "--train-iters 1 "
  for extra, reason in pairs {
    ["--load DIR"] = "it does not exist",
    ["--load tests/ranks"] = "it holds no Moonshard save",
    ["--load DIR --save OTHER"] = "there is no checkpoint in",
    ["--load DIR --save DIR --exit-on-missing-checkpoint"] = "forbids a fresh start",
    ["--finetune"] = "give --load",
    ["--finetune --load SAME --save DIR"] = "give --pretrained-checkpoint",
    ["--pretrained-checkpoint OTHER --load DIR --save DIR"] = "check --pretrained-checkpoint",
    ["--pretrained-checkpoint HF --load OTHER --save DIR"] = "check --load",
    ["--load HF --save HF"] = "holds another program's model",
    ["--save Makefile/saves"] = "cannot make the folder 'Makefile'",
  } do
    t.fails(function()
      run(flags .. extra, paths)
    end, reason)
  end
  t.contains(select(3, run(flags .. "--load SAME --save DIR", paths)), "starts fresh", "saved step 1")
  t.contains(select(3, run(flags .. "--load SAME --save DIR", paths)), "resuming", "nothing is left")
  for _, start in ipairs { "", "--load HF ", "--keep-last 1 " } do
    t.fails(function()
      run(start .. "--train-iters 1 --save DIR", paths)
    end, "holds the saves of another run")
  end
end)

t.test("one command starts from a pretrained model and resumes, and other flags are announced", function()
  local paths, flags = { BASE = t.path(), DIR = t.path() }, "--seq-length 13 --train-iters 4 --lr 0.01 "
  run(SIZES .. "--train-iters 3 --save BASE", paths)
  local whole = run(flags .. "--load BASE --finetune", paths)
  flags = flags .. "--pretrained-checkpoint BASE --finetune --save DIR --load DIR --keep-last 1 --exit-interval 2 "
  local first = run(flags, paths)
  local rest, _, said = run(flags, paths)
  t.equal({ #whole, #first, joined(first, rest) }, { 4, 2, whole })
  assert(not said:find "differs", said)
  said = select(3, run(flags .. "--seq-length 12 --bf16", paths))
  t.contains(said, "--seq-length was 13, and is now 12", "--bf16 was unset, and is now set")
end)

t.test("a schedule that differs from the saved one is an error, unless a flag chooses", function()
  local paths = { DIR = t.path() }
  local whole = run(SIZES .. "--train-iters 6 --save DIR --save-interval 2 --keep-last 2", paths)
  t.equal(core.list_folder(paths.DIR), { ".lock", "save-0002-step-4", "save-0003-step-6" })
  paths.FOUR = ms.checkpoint.saves(paths.DIR)[2]
  local flags = "--seq-length 13 --load FOUR --train-iters 8 --lr 0.002 " -- the shape comes from the checkpoint
  t.fails(function()
    run(flags, paths)
  end, "--lr was 0.001, and is now 0.002", "--lr-decay-samples was 6, and is now 8", "--override-opt_param-scheduler")
  t.fails(function()
    run(flags .. "--override-opt_param-scheduler --use-checkpoint-opt_param-scheduler", paths)
  end, "conflict")
  local kept = run(flags .. "--use-checkpoint-opt_param-scheduler", paths)
  t.equal({ kept[5], kept[6], kept[8].lr }, { whole[5], whole[6], 0 })
  local changed = run(flags .. "--override-opt_param-scheduler", paths)
  t.equal(changed[5].loss, whole[5].loss)
  t.close(changed[5].lr, 0.002 * (1 - 4 / 8))

  local tuned, drawn = run(flags .. "--finetune --optimizer sgd", paths)
  t.equal({ #tuned, tuned[1].lr, drawn[1] }, { 8, 0.002, { 0, 1 } })
  assert(tuned[1].loss < whole[1].loss - 0.01, "the weights were not loaded")
  t.contains(select(3, run("--load DIR --train-iters 6 --seed 9", paths)), "the seed 1234, and this run has 9")
end)

t.test("a run stops when its time is up", { ranks = 2 }, function()
  local dir = support.folder()
  t.equal(#run(SIZES .. "--save DIR --exit-duration-in-mins 1e-9", { DIR = dir }), 1)
  t.equal(ms.checkpoint.open(dir).steps, 1)
end)

t.test("moonshard check writes no checkpoint", function()
  local dir = t.path()
  local words = models.words(models.TINY .. "--train-iters 4 --save-interval 1 --eval-iters 0 --save")
  local result = t.run { "check", "-n", 2, "pretrain_gpt", table.unpack(joined(words, { [#words + 1] = dir })) }
  t.equal(result.code, 0, result.stderr)
  t.contains(result.stderr, ("leaving '%s' as it is"):format(dir))
  t.equal(core.stat(dir), nil)
end)

t.test("a save on tp 2 x pp 2 x dp 2 goes on on one rank and on dp 3", { slow = true }, function()
  local dir = t.path()
  local flags = "--eval-iters 0 --optimizer lamb --lr 0.01 --micro-batch-size 2 --global-batch-size 8 --train-iters 20 "
    .. "--use-distributed-optimizer --data-path " .. models.text_file() .. " "
  local before = models.train(8, { flags .. "--tp 2 --pp 2 --exit-interval 7 --save " .. dir })[1]
  local whole, alone = table.unpack((models.train(1, { flags, flags .. "--load " .. dir })))
  for _, after in ipairs { alone, models.train(3, { flags .. "--load " .. dir })[1] } do
    local steps = table.move(after, 1, #after, #before + 1, { table.unpack(before) })
    t.equal({ #before, models.column(steps, "samples") }, { 7, models.column(whole, "samples") })
    t.close(models.column(steps, "loss"), models.column(whole, "loss"), { rtol = 1e-5 })
    t.close(models.column(steps, "grad_norm"), models.column(whole, "grad_norm"), { rtol = 1e-4 })
  end
end)
