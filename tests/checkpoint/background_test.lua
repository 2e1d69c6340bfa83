local background = require "moonshard.checkpoint.background"
local core = require "moonshard.core"
local launch = require "tests.checkpoint.launch"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"
local twins = require "tests.checkpoint.twins"

t.test("a background save has the files of a blocking one, though training goes on", { ranks = { 1, 2 } }, function()
  twins.compare(twins.CASES.sharded)
end)

t.test("so it has with every feature", { ranks = 2, slow = true }, function()
  for _, case in ms.sorted_pairs(twins.CASES) do
    twins.compare(case)
  end
end)

t.test("a step commits it, and only then are older saves removed", { ranks = 2 }, function()
  ms.init {}
  local dir = support.folder()
  local trainer <close> = support.trainer()
  support.train(trainer, 1)
  local first = trainer:save(dir)
  local second = trainer:save(dir, { async = true, keep = 1 })
  t.equal(ms.checkpoint.saves(dir), { first })
  while background.is_pending() do
    t.equal(ms.checkpoint.saves(dir), { first })
    ms.barrier()
    support.train(trainer, trainer.steps + 1)
  end
  t.equal(ms.checkpoint.saves(dir), { second })
  ms.checkpoint.wait()
  ms.barrier()
  t.equal(#core.list_folder(dir), 2) -- with the lock
  ms.barrier()
end)

local function tensor_bytes()
  collectgarbage()
  collectgarbage()
  return ms.usage().tensor_bytes
end

t.test("a later save, a load and a close wait for it", { ranks = { 1, 2 } }, function()
  ms.init {}
  local dir, trainer = support.folder(), support.trainer { shard_optimizer = true }
  support.train(trainer, 1)
  local first = trainer:save(dir, { async = true })
  local held = tensor_bytes()
  support.train(trainer, 2)
  local saved, second = support.state(trainer), trainer:save(dir, { async = true })
  t.equal(ms.checkpoint.saves(dir), { first })
  t.equal(tensor_bytes(), held, "the staging is reused")
  ms.barrier()
  local other <close> = support.trainer { shard_optimizer = true }
  t.equal(select(2, other:load(dir)), second)
  other:prepare(support.batch(0))
  t.equal(support.state(other), saved)
  local third = trainer:save(dir, { async = true, keep = 1 })
  if ms.rank() == 0 then -- as when an error unwinds one rank's script
    trainer:close()
    t.equal(ms.checkpoint.saves(dir), { third })
    ms.checkpoint.open(dir):verify()
  end
  support.train(other, 3)
  ms.checkpoint.wait()
  t.equal(ms.checkpoint.saves(dir), { third })
  ms.barrier()
  trainer:close()
end)

t.test("a removed folder is an error of the next step on every rank, which changes nothing", { ranks = 2 }, function()
  ms.init {}
  local dir = support.folder()
  local trainer <close> = support.trainer()
  support.train(trainer, 1)
  local first = trainer:save(dir)
  local name = trainer:save(dir, { async = true, keep = 1 }):match "[^/]*$"
  support.once(function(elsewhere)
    local draft = table.concat(core.list_folder(dir), " "):match(name:gsub("%-", "%%-") .. "%S+")
    core.rename(dir .. "/" .. draft, elsewhere)
  end, t.path())
  local steps
  t.fails(function()
    while background.is_pending() do
      steps = trainer.steps
      support.train(trainer, steps + 1)
    end
  end, "saving step 1 to", "failed in the background", "No such file or directory")
  t.equal({ trainer.steps, ms.checkpoint.saves(dir) }, { steps, { first } })
  ms.barrier()
  local later = trainer:save(dir, { async = true, keep = 1 })
  ms.checkpoint.wait()
  t.equal(ms.checkpoint.saves(dir), { later })
  ms.barrier()
end)

t.test("weights that are not finite go only to an empty folder", { ranks = 2 }, function()
  ms.init {}
  local dir, empty = support.folder(), support.folder()
  local trainer <close> = support.trainer()
  support.train(trainer, 1)
  local good, name = trainer:save(dir), trainer:params()[3].name
  trainer:set_param(name, trainer:param(name) + math.huge)
  trainer:save(dir, { async = true, keep = 1 })
  t.fails(ms.checkpoint.wait, ("'%s' is not finite, and this save would replace"):format(name))
  local spoiled = trainer:save(empty, { async = true })
  ms.checkpoint.wait()
  t.equal({ ms.checkpoint.saves(dir), ms.checkpoint.saves(empty) }, { { good }, { spoiled } })
end)

local ENDING = [[
local ms, support = require "moonshard", require "tests.checkpoint.support"
local trainer = support.trainer { shard_optimizer = true }
support.train(trainer, 1)
trainer:save(arg[1], { async = true, extra = ms.zeros { 1 << 20 } })
]]

local function ends(ranks)
  for ending, code in ms.sorted_pairs { [""] = 0, ["os.exit(0)"] = 0, ["error 'a mistake'"] = 1 } do
    local dir = t.path()
    local result = t.run { "run", "-n", ranks, "--threads", 1, t.file(ENDING .. ending), dir }
    t.equal(result.code, code, result.stderr)
    t.equal(core.list_folder(dir), { ".lock", "save-0001-step-1" }, ending)
    ms.checkpoint.open(dir):verify()
  end
end

t.test("an exit waits for it, and so does the closing of an interpreter after an error", function()
  ends(1)
end)

t.test("that needs no message between the ranks", { slow = true }, function()
  ends(2)
end)

t.test("a write that fails at the exit fails the job, and its signal is not taken", function()
  local dir = t.path()
  local words = { "-c", 'ulimit -f 1024; exec "$@"', "bash", t.program, "run", t.file(ENDING), dir }
  local result = t.run(words, { program = "bash" })
  t.equal(result.code, 1, result.stderr)
  t.contains(result.stderr, "failed in the background", "rank-00000.safetensors': File too large")
  t.equal(core.list_folder(dir), { ".lock" })
end)

t.test("the ranks of a host that has no room for their copies together are refused", { ranks = 2 }, function()
  ms.init {}
  local dir, host_room, bytes = support.folder(), core.host_room, 0
  local trainer <close> = support.trainer()
  support.train(trainer, 1)
  for _, param in ipairs(trainer:params()) do
    bytes = bytes + 3 * #trainer:param(param.name):bytes() -- with two moments
  end
  function core.host_room()
    return bytes - 1
  end
  local done, failure = pcall(trainer.save, trainer, dir, { async = true })
  core.host_room = host_room
  t.equal(done, false)
  t.contains(failure, "background saves need", "is free; leave out --async-save")
  t.equal(ms.checkpoint.saves(dir), {})
end)

t.test("--async-save announces each save, and resumes with the same bits", function()
  local flags = "--num-layers 1 --hidden-size 8 --seq-length 4 --train-iters 6 --save DIR --save-interval 2 "
  local dir = t.path()
  local whole, _, said = launch(flags .. "--async-save", { DIR = dir })
  t.contains(said, "step-2' in the background", "step-4' in the background", "saved step 6 to")
  local resumed = launch(flags .. "--load SAVE", { DIR = t.path(), SAVE = ms.checkpoint.saves(dir)[3] })
  t.equal({ resumed[2], resumed[6] }, { nil, whole[6] })
  t.fails(function()
    launch "--async-save"
  end, "--async-save needs --save")
end)

t.test("plan counts the staging that a run takes", { slow = true }, function()
  local flags = "--num-layers 2 --hidden-size 16 --seq-length 4 --train-iters 2 --bf16 --save-interval 1 --async-save"
  local function planned(ranks, more)
    local words = { "plan", "--json", "--hardware", "h100", "-n", ranks, "pretrain_gpt", "--save", t.path() }
    for word in (flags .. more):gmatch "%S+" do
      words[#words + 1] = word
    end
    local result = t.run(words)
    return ms.json.decode(result.stdout, result.stderr)
  end
  local dir, bytes = t.path(), 0
  launch(flags .. " --save DIR", { DIR = dir })
  for _, tensor in pairs(ms.json.read(ms.checkpoint.saves(dir)[2] .. "/manifest.json").tensors) do
    bytes = bytes + tensor.pieces[1].count * (tensor.dtype == "bfloat16" and 2 or 4)
  end
  t.equal(planned(1, "").staging_bytes, bytes)
  local stages = planned(4, " --pp 2").stages
  t.equal(2 * (stages[1].staging + stages[2].staging), bytes)
end)

t.test("kills at random moments of background saves lose nothing", { slow = true, timeout = 120 }, function()
  local result = t.run({ "run", "tests/checkpoint/kills.lua", t.program, t.path(), 10 }, { timeout = 120 })
  t.equal(result.code, 0, result.stderr)
  t.contains(result.stdout, "10 kills during background saves lost nothing")
end)
