-- A resumed run is the same run.
local core = require "moonshard.core"
local launch = require "tests.checkpoint.launch"
local models = require "tests.models.support"
local ms = require "moonshard"
local t = require "tests.support"

local SIZES = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 10 --split 1 "
local RESUME = "--save DIR --load DIR "

local function text(windows)
  local letters = {}
  for i = 1, 10 * windows + 1 do
    letters[i] = string.char(97 + i * i % 23)
  end
  return table.concat(letters)
end

t.test("passes take every sample, and the last batch is short", { ranks = { 1, 3 } }, function()
  local flags = SIZES .. "--global-batch-size 4 --epochs 2 --data-path TEXT"
  local _, drawn = launch(flags, { TEXT = t.file(text(5)) })
  t.equal(drawn, { { 0, 4 }, { 4, 4 }, { 8, 2 } })
end)

t.test("a pass that is resumed on more ranks is the same pass", function()
  local flags = SIZES .. "--micro-batch-size 2 --epochs 1 --eval-iters 0 --data-path " .. t.file(text(11))
  local saved = ("%s --save %s"):format(flags, t.path())
  saved = saved .. " --load " .. saved:match "%S+$"
  local whole, first = table.unpack((models.train(1, { flags, saved .. " --exit-interval 3" })))
  local rest = models.train(2, { saved })[1]
  local steps = table.move(rest, 1, #rest, #first + 1, first)
  t.equal(models.column(steps, "samples"), { 2, 4, 6, 8, 10, 11 })
  t.equal(models.column(steps, "lr"), models.column(whole, "lr"))
  t.close(models.column(steps, "loss"), models.column(whole, "loss"))
end)

t.test("every flag that affects the result is recorded, a script's own too", function()
  local paths, flags = { DIR = t.path() }, SIZES .. RESUME .. "--train-iters 9 --exit-interval 1 --bf16 "
  launch(flags .. "--optimizer muon", paths)
  local changes = "--hidden-dropout 0.3 --grad-reduce-in-bf16 --muon-momentum 0.5 --tf32 --log-interval 7 "
  local said = select(3, launch(flags .. changes, paths))
  t.contains(said, "--hidden-dropout was 0.1, and is now 0.3", "--grad-reduce-in-bf16 was unset", "--tf32 was unset")
  t.contains(said, "--muon-momentum was 0.9, and is now 0.5", "optimizer: muon")
  assert(not said:find "log%-interval", said)
  flags = RESUME .. "--split 1 --train-iters 9 --exit-interval 1 --bf16 --tf32 --grad-reduce-in-bf16"
  said = select(3, launch(flags, paths)) -- the sizes, the dropout, the length and the optimizer are the save's
  assert(not said:find "differs", said)

  local args = ms.training.parse({ "--depth", "5" }, { flags = { { "--depth", { "integer", 3 }, "Depth" } } })
  t.equal(require("moonshard.training.recipe").of(args).flags.depth, 5)
end)

t.test("other data is announced, moved data is not other, and none is an error", function()
  local paths = { DIR = t.path(), TEXT = t.file(text(30)), MOVED = t.file(text(30)) }
  local flags = SIZES .. RESUME .. "--train-iters 9 --exit-interval 1 "
  launch(flags .. "--data-path TEXT", paths)
  assert(not select(3, launch(flags .. "--data-path MOVED", paths)):find "data has changed")
  core.write_file(paths.MOVED, text(30):upper())
  t.contains(select(3, launch(flags .. "--data-path MOVED", paths)), "the training data has changed")
  t.fails(function()
    launch(flags, paths)
  end, "built-in text instead of its own data")
end)

t.test("another tokenizer is an error, also under the same name", function()
  local definition = ms.json.read "tests/tokenizer/fixtures/gpt2.json"
  local paths = { DIR = t.path(), TEXT = t.file(text(30)), CACHE = t.path() }
  paths.TOKENIZER = t.file(ms.json.encode(definition), ".json")
  local flags = SIZES .. RESUME .. "--train-iters 9 --exit-interval 1 --data-path TEXT --data-cache-path CACHE "
  launch(flags .. "--tokenizer TOKENIZER", paths)
  local vocabulary = definition.model.vocab
  vocabulary.a, vocabulary.e = vocabulary.e, vocabulary.a
  core.write_file(paths.TOKENIZER, ms.json.encode(definition))
  t.fails(function()
    launch(flags .. "--tokenizer TOKENIZER", paths)
  end, "trained with another tokenizer")
  local said = select(3, launch(flags, paths))
  assert(said:find "resuming" and not said:find "differs", said)
  paths.NEW = t.path()
  said = select(3, launch(flags .. "--tokenizer TOKENIZER --finetune --save NEW", paths))
  t.contains(said, "the tokenizer's ids differ")
end)

t.test("a typed flag is obeyed or refused, whatever was saved", function()
  local paths, flags = { DIR = t.path() }, SIZES .. RESUME .. "--train-iters 3 --exit-interval 1 --fp16 "
  local function scale(more)
    launch(flags .. more, paths)
    local source <close> = ms.checkpoint.open(paths.DIR)
    return source.state.optimizer.loss_scale, source.model.init_std
  end
  t.equal({ scale "--initial-loss-scale 16 --loss-scale-window 1" }, { 32, 0.02 })
  t.equal({ scale "--initial-loss-scale 16 --loss-scale-window 1" }, { 64, 0.02 })
  t.equal({ scale "--initial-loss-scale 4 --loss-scale-window 1 --init-method-std 0.5" }, { 8, 0.5 })
  for more, reason in pairs {
    ["--optimizer sgd"] = "was trained with adamw",
    ["--train-iters 9 --use-checkpoint-opt_param-scheduler"] = "has ended at a learning rate of 0",
    ["--muon-momentum 0.5"] = "--muon-momentum has no effect with --optimizer adam",
  } do
    t.fails(function()
      launch(flags .. more, paths)
    end, reason)
  end
  t.fails(function()
    launch(SIZES .. "--save-interval 5")
  end, "--save-interval needs --save")
end)

t.test("an alpha that contradicts loaded adapters is refused", function()
  local support = require "tests.checkpoint.support"
  local dir, first <close> = t.path(), support.trainer { lora = { rank = 3, alpha = 7 }, dtype = "bfloat16" }
  support.train(first, 1)
  first:save(dir)
  local function load(alpha)
    local trainer <close> = support.trainer { lora = { rank = 3, alpha = alpha } }
    trainer:load(dir, { weights_only = true })
  end
  load(7)
  load(nil)
  t.fails(function()
    load(70)
  end, "not 70", "--lora-alpha")
end)

local RELEASED = "tests/checkpoint/fixtures/released/"

t.test("a run that the first release saved goes on with that release's defaults", function()
  local commands, names, folders = {}, {}, {}
  for line in io.lines(RELEASED .. "commands") do
    local name, command = line:match "^(%S+) (.*)"
    local dir = t.path()
    assert(os.execute(("cp -r %s '%s'"):format(RELEASED .. name, dir)))
    table.insert(commands, ("%s --load %s --save %s --keep-last 1"):format(command, dir, dir))
    names[#commands], folders[#commands] = name, dir
  end
  local runs, _, notices = models.run_all(1, commands)
  for i, name in ipairs(names) do
    local want = {}
    for line in io.lines(RELEASED .. name .. ".jsonl") do
      want[#want + 1] = ms.json.decode(line).step > 3 and ms.json.decode(line) or nil
    end
    t.equal(models.column(runs[i], "samples"), models.column(want, "samples"), name)
    t.close(models.column(runs[i], "loss"), models.column(want, "loss"), { rtol = 1e-5 }, name)
    -- Of saves that name no run, only the one that was resumed is known to be this run's.
    t.equal(core.list_folder(folders[i]), { ".lock", "save-0001-step-2", "save-0003-step-" .. want[#want].step })
  end
  assert(not notices:find "differs", notices)
end)
