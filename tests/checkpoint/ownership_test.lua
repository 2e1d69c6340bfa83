-- A run removes or overwrites only what its own line of saves wrote.
local Process = require "tests.console.process"
local core = require "moonshard.core"
local launch = require "tests.checkpoint.launch"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local SIZES = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 5 "
local FOREIGN = "holds the saves of another run"

local function steps_in(dir)
  local steps = {}
  for i, save in ipairs(ms.checkpoint.saves(dir)) do
    steps[i] = tonumber(save:match "%d+$")
  end
  return steps
end

local function trained(last, from)
  local trainer = support.trainer()
  if from then
    trainer:load(from)
  end
  support.train(trainer, last)
  return trainer
end

t.test("trainer:save refuses another run's folder, and a resume inherits it", { ranks = { 1, 2 } }, function()
  local dir, first <close> = support.folder(), trained(2)
  first:save(dir)
  local second <close> = trained(1)
  local function refused()
    second:save(dir, { keep = 1 })
  end
  t.fails(refused, FOREIGN, "save-0001-step-2")
  second:load(dir, { weights_only = true })
  t.fails(refused, FOREIGN)
  t.fails(function()
    ms.checkpoint.check_writable(dir, second)
  end, FOREIGN)
  t.fails(function()
    ms.checkpoint.write(ms.checkpoint.open(dir), dir)
  end, FOREIGN)
  t.equal(steps_in(dir), { 2 })
  local resumed <close> = trained(3, dir)
  resumed:save(dir, { keep = 1 })
  t.equal(steps_in(dir), { 3 })
end)

t.test("training.run is refused before its first step", function()
  local dir, data = t.path(), ms.data.arrays(support.batch(0))
  local function run(steps)
    local trainer <close> = support.trainer()
    local done, problem = pcall(ms.training.run, trainer, { train = data }, {
      steps = steps,
      batch_size = 2,
      save = dir,
      save_interval = 1,
      keep = 2,
    })
    return done or problem, trainer.steps
  end
  t.equal({ run(4) }, { true, 4 })
  local problem, steps = run(2)
  t.contains(problem, FOREIGN)
  t.equal({ steps, steps_in(dir) }, { 0, { 4, 3 } })
end)

t.test("a forgotten --load costs neither saves nor metrics", function()
  local paths, flags = { DIR = t.path(), LOG = t.path() }, SIZES .. "--train-iters 4 --save DIR --metrics LOG "
  launch(flags, paths)
  local metrics = t.read(paths.LOG)
  t.fails(function()
    launch(flags .. "--exit-interval 1", paths)
  end, FOREIGN, "--load")
  t.equal({ steps_in(paths.DIR), t.read(paths.LOG) }, { { 4 }, metrics })
end)

t.test("going back to an earlier save prunes none of the later ones", function()
  local paths, flags = { DIR = t.path(), OTHER = t.path() }, SIZES .. "--train-iters 6 --save-interval 2 "
  launch(flags .. "--save DIR", paths)
  paths.EARLY = ms.checkpoint.saves(paths.DIR)[3]
  launch(flags .. "--load EARLY --save DIR --keep-last 1 --exit-interval 3", paths)
  launch(flags .. "--load DIR --save DIR --keep-last 1 --exit-interval 5", paths)
  t.equal(steps_in(paths.DIR), { 5, 6, 4 })

  flags = flags .. "--load DIR --save OTHER "
  launch(flags, paths)
  t.fails(function()
    launch(flags, paths)
  end, "but this launch did not resume from it")
end)

t.test("a folder for the best save outlasts a crash that came after it", function()
  local latest, best, first <close> = t.path(), t.path(), trained(1)
  first:save(latest)
  support.train(first, 2)
  first:save(best, { keep = 1 })
  local resumed <close> = trained(3, latest)
  resumed:save(best, { keep = 1 })
  t.equal(steps_in(best), { 3, 2 })
end)

t.test("one Trainer of a save does not prune the other's weights", function()
  local dir, g <close> = t.path(), trained(1)
  local c <close> = trained(1)
  ms.checkpoint.save(dir, { g = g, c = c })
  support.train(g, 2)
  g:save(dir, { keep = 1 })
  t.equal(steps_in(dir), { 2, 1 })
  ms.checkpoint.save(dir, { g = g, c = c }, { keep = 1 })
  t.equal(#steps_in(dir), 1)
end)

t.test("a second job is refused from the first one's start until it dies, but may load", function()
  local dir, first = t.path(), trained(1)
  first:save(dir)
  first:close()
  local script = t.file [[
    local ms, trainer = require "moonshard", require("tests.checkpoint.support").trainer()
    trainer:load(...)
    ms.checkpoint.check_writable(..., trainer)
    ms.print "started"
    io.stdout:flush()
    while true do end]]
  local job <close> = Process.piped { "run", script, dir }
  job:await "started\n"
  t.fails(function()
    launch(SIZES .. "--save DIR", { DIR = dir })
  end, "another job is saving to")
  local second <close> = trained(2, dir)
  t.fails(function()
    second:save(dir)
  end, "another job is saving to")
  job:signal "KILL"
  job:finish()
  second:save(dir)
  t.equal(steps_in(dir), { 2, 1 })
end)

t.test("where there are no locks, a run says so once and saves", function()
  local dir, trainer <close>, lock_file = t.path(), trained(1), core.lock_file
  function core.lock_file(path)
    return lock_file(path), "unsupported"
  end
  local done, said = pcall(support.notices, function()
    trainer:save(dir)
    trainer:save(dir)
  end)
  core.lock_file = lock_file
  t.equal({ done, select(2, said:gsub("has no locks", "")), steps_in(dir) }, { true, 1, { 1, 1 } })
end)

t.test("a folder with weights that we cannot read is not a fresh start, and one with logs is", function()
  local paths, flags = { DIR = t.path() }, SIZES .. "--train-iters 1 --save DIR --load DIR"
  core.make_folders(paths.DIR .. "/inner")
  core.write_file(paths.DIR .. "/job.out", "started\n")
  core.write_file(paths.DIR .. "/inner/shard.xyz", "\0\1\2")
  t.fails(function()
    launch(flags, paths)
  end, "inner/shard.xyz", "not empty")
  core.remove(paths.DIR .. "/inner/shard.xyz")
  t.contains(select(3, launch(flags, paths)), "starts fresh")
end)

t.test("metrics replace no other kind of file, however its path is spelled", function()
  local folder = t.path()
  core.make_folders(folder .. "/inner")
  local texts = { "to be", '{"text": "a"}\n', '{"step": 1, "text": "a"}\n', '{"step": 1, "loss": 2}\nnotes\n' }
  for _, text in ipairs(texts) do
    core.write_file(folder .. "/mine", text)
    os.execute(("ln -sf mine '%s/link' && ln -f '%s/mine' '%s/hard'"):format(folder, folder, folder))
    for _, name in ipairs { "/inner/../mine", "/link", "/hard" } do
      t.fails(function()
        launch(SIZES .. "--train-iters 1 --metrics LOG", { LOG = folder .. name })
      end, "holds something else")
      t.equal(t.read(folder .. "/mine"), text)
    end
  end
  core.write_file(folder .. "/mine", '{"step": 1, "loss": 2}\n{"step": 1, "val_loss": 2}\n{"ste')
  launch(SIZES .. "--train-iters 1 --metrics LOG", { LOG = folder .. "/link" })
  t.equal(ms.json.decode(t.read(folder .. "/mine")).samples, 1)
end)

t.test("metrics that a run would overwrite move to a numbered file", function()
  local folder, earlier = t.path(), '{"step": 1, "loss": 2}\n{"step": 1, "val_loss": 2}\n{"step": 2, "loss": 3}\n'
  local paths = { LOG = folder .. "/m.jsonl", DIR = t.path() }
  local flags = SIZES .. "--train-iters 2 --exit-interval 1 --metrics LOG --save DIR --load DIR"
  core.make_folders(folder)
  core.write_file(paths.LOG, earlier)
  t.contains(select(3, launch(flags, paths)), "held earlier metrics", "/m.1.jsonl'")
  local own, later = t.read(paths.LOG), '{"step": 2, "loss": 4}\n'
  core.write_file(paths.LOG, own .. later)
  t.contains(select(3, launch(flags, paths)), "after step 1", "/m.2.jsonl'")
  t.equal({ t.read(folder .. "/m.1.jsonl"), t.read(folder .. "/m.2.jsonl") }, { earlier, later })
  t.equal({ ms.json.decode(own).samples, t.read(paths.LOG):sub(1, #own) }, { 1, own })
  launch(flags, paths)
  t.equal(#core.list_folder(folder), 3, "a resume that takes no step again moves nothing")
end)

t.test("a trace replaces neither a pipe nor what the run has written there", function()
  local pipe, path = t.path(), t.path()
  os.execute(("mkfifo '%s'"):format(pipe))
  t.fails(function()
    ms.profile.start(pipe)
  end, "is not a trace")
  ms.profile.start(path)
  core.write_file(path, "results")
  t.fails(function()
    ms.profile.finish { quiet = true }
  end, "is not a trace")
  t.equal({ core.stat(pipe).kind, t.read(path) }, { "other", "results" })
end)

t.test("a save carries the files as they were at the run's start", function()
  local dir, path = t.path(), t.file "a\nb\n"
  local trainer <close> = support.trainer { files = { ["templates/vocab.txt"] = path } }
  ms.checkpoint.check_writable(dir, trainer)
  core.write_file(path, "b\na\n")
  support.train(trainer, 1)
  t.equal(t.read(trainer:save(dir) .. "/templates/vocab.txt"), "a\nb\n")
end)
