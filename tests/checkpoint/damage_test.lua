local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local FIXTURE = "tests/checkpoint/fixtures/format-1"

t.test("damage is reported by file name, and the fallback is announced", { ranks = { 1, 2 } }, function()
  local dir = support.folder()
  local trainer <close> = support.trainer { shard_optimizer = true, files = { ["vocab.txt"] = t.file "words" } }
  support.train(trainer, 1)
  local older, before = trainer:save(dir), support.state(trainer)
  local shard = ("rank-%05d.safetensors"):format(ms.world_size() - 1)
  for _, case in ipairs {
    { shard, "do not match their checksum", support.flip, -1 },
    { shard, "damaged", support.flip, 14 },
    { shard, "No such file", os.remove },
    { shard, "cut short", core.truncate, core.stat(older .. "/" .. shard).size - 1 },
    { "manifest.json", "does not match its checksum", support.flip, 300 },
    { "manifest.json", "No such file", os.remove },
    { "vocab.txt", "does not match its checksum", support.flip, 2 },
  } do
    support.train(trainer, 2)
    local newer, now = trainer:save(dir), support.state(trainer)
    local file = newer .. "/" .. case[1]
    support.once(case[3], file, case[4])
    if core.stat(newer .. "/manifest.json") then
      t.fails(function()
        trainer:load(newer)
      end, file, case[2])
      t.equal(support.state(trainer), now)
    end
    t.contains(support.notices(function()
      t.equal(select(2, trainer:load(dir)), older)
    end), file, case[2], ("falling back to the older save '%s'"):format(older))
    t.equal(support.state(trainer), before)
  end
  support.once(support.flip, older .. "/" .. shard, -1)
  t.fails(function()
    trainer:load(dir)
  end, "none of the 8 saves", older .. "/" .. shard)
end)

t.test("a damaged save is neither counted among those to keep nor removed", function()
  local dir, trainer <close> = t.path(), support.trainer()
  support.train(trainer, 1)
  local whole, damaged = trainer:save(dir), trainer:save(dir)
  support.flip(damaged .. "/rank-00000.safetensors", -1)
  support.notices(function()
    trainer:load(dir)
  end)
  local third = trainer:save(dir .. "/.", { keep = 2 }):gsub("/%./", "/")
  t.equal(ms.checkpoint.saves(dir), { third, damaged, whole })
  t.equal({ trainer:save(dir, { keep = 2 }), third, damaged }, ms.checkpoint.saves(dir))
end)

t.test("no flipped bit of a save goes unseen", function()
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd { momentum = 0.9 },
    model = function(batch)
      return ms.mean(batch.x * ms.param("w", { 2 }, { init = 1 }))
    end,
  }
  trainer:step { x = ms.ones { 1, 2 } }
  local path = trainer:save(t.path(), { extra = ms.ones { 1 } })
  for _, name in ipairs(core.list_folder(path)) do
    local file = path .. "/" .. name
    for at = 1, core.stat(file).size do
      support.flip(file, at, 1 << at % 8)
      t.fails(function()
        trainer:load(path)
      end, file)
      support.flip(file, at, 1 << at % 8)
    end
  end
end)

t.test("a load that is cut short is finished before the next step", function()
  local dir, trainer <close> = t.path(), support.trainer()
  support.train(trainer, 1)
  trainer:save(dir)
  local rest, describe, calls = support.train(trainer, 3), core.describe_part, 0
  function core.describe_part(part)
    calls = calls + 1
    return calls == 5 and error "interrupted" or describe(part)
  end
  local done = pcall(trainer.load, trainer, dir)
  core.describe_part = describe
  t.equal({ done, support.train(trainer, 3) }, { false, rest })
end)

t.test("a newer format is refused, and is no reason to fall back", function()
  local dir, trainer <close> = t.path(), support.trainer()
  support.train(trainer, 1)
  trainer:save(dir)
  local manifest = trainer:save(dir) .. "/manifest.json"
  local body = t.read(manifest):match("\n(.*)"):gsub('"version": 1', '"version": 3')
  core.write_file(manifest, ('{"checksum": "%016x",\n%s'):format(core.hash(body), body))
  t.fails(function()
    trainer:load(dir)
  end, "has format version 3, but this Moonshard reads versions 1 to 2")
end)

t.test("the checkpoint of format 1 still loads", { ranks = { 1, 2 } }, function()
  local expected, fixture = require "tests.checkpoint.format_1_expected", require "tests.checkpoint.format_1"
  ms.init { tp = ms.world_size(), seed = fixture.SEED }
  local resumed <close> = fixture.trainer()
  local extra = resumed:load(FIXTURE)
  resumed:prepare(fixture.batch())
  t.equal({ resumed.steps, resumed.samples, resumed.updates, extra }, { 3, 12, 3, fixture.extra() })
  t.equal(t.read(resumed.files["vocab.txt"]), "moon\nshard\n")
  t.equal(#resumed:params(), #expected)
  for _, want in ipairs(expected) do
    local name, optimizer = want.name, resumed.optimizer
    local got = { name = name, value = resumed:source():read(name), master = resumed:param(name) }
    got.moment1, got.moment2 = optimizer:moment(name, 1), optimizer:moment(name, 2)
    t.equal(got, want)
  end
  t.close(resumed.optimizer:counters().beta1_power, 0.9 ^ 3)
  t.equal(resumed:step(fixture.batch()).lr, 0.02)
end)
