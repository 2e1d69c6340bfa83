-- `make test-tensorboard` loads such files in TensorBoard itself.
local core = require "moonshard.core"
local expected = require "tests.reports.events_expected"
local ms = require "moonshard"
local t = require "tests.support"

local function hex(bytes)
  return (bytes:gsub(".", function(byte)
    return ("%02x"):format(byte:byte())
  end))
end

t.test("an event file has the bytes that TensorBoard's own writer gives", { ranks = { 1, 2 } }, function()
  local folder, wall_time = t.path "/new folder", core.wall_time
  function core.wall_time()
    return 1.0
  end
  local writer = ms.tensorboard.open(folder, { first_step = 3 })
  writer:scalars(3, { loss = 0.5 })
  writer:scalars(1 << 40, { ["\u{E9}/a"] = ms.tensor { -2 }, b = true, c = false, d = math.huge, reason = "left out" })
  core.wall_time = wall_time
  if ms.rank() == 0 then
    t.equal(hex(t.read(writer.path)), expected)
    assert(writer.path:find "/events%.out%.tfevents%.0000000001%..+%.%d+%.0$", writer.path)
  else
    t.equal(core.stat(folder), nil)
  end
  writer:close()
end)

t.test("a new file sorts after the folder's others, whatever the clock says", function()
  local folder = t.path()
  core.make_folders(folder)
  core.write_file(folder .. "/events.out.tfevents.9000000000.zzz.1.0", "")
  local writer <close> = ms.tensorboard.open(folder)
  t.contains(writer.path, "tfevents.9000000001.")
end)

t.test("what cannot be recorded is an error", function()
  local writer = ms.tensorboard.open(t.path())
  for part, call in pairs {
    ["at least 0"] = { -1, {} },
    ["'loss' must be a number"] = { 1, { loss = {} } },
    ["not UTF-8"] = { 1, { ["\xff"] = 1 } },
    ["each name must be a string"] = { 1, { 5 } },
  } do
    t.fails(function()
      writer:scalars(table.unpack(call))
    end, "tensorboard_test.lua:", part)
  end
  writer:close()
  t.fails(function()
    writer:scalars(1, {})
  end, "needs an open writer")
  t.fails(function()
    ms.tensorboard.open(t.file "" .. "/inside")
  end, "cannot make the folder")
end)

t.test("a resumed run records each step once, and prints its timers", function()
  local folder = t.path()
  local function train(metrics, ...)
    local result = t.run { "run", "--threads", 1, "pretrain_gpt", "--num-layers", 1, "--seq-length", 8,
      "--train-iters", 4, "--sample-length", 0, "--eval-iters", 1, "--metrics", metrics, ... }
    t.equal(result.code, 0, result.stderr)
    return result.stdout
  end
  local function without_times(path)
    return (t.read(path):gsub('"step_ms": [^,]*', ""))
  end
  local metrics = t.path()
  train(t.path(), "--save", folder .. "/save", "--exit-interval", 2)
  train(metrics)
  local whole = without_times(metrics)
  require("tests.shell").write(metrics, '{"step": 5, "lo', "a")
  local out = train(metrics, "--load", folder .. "/save", "--tensorboard-dir", folder .. "/tb", "--timing-log-level=1")
  t.contains(out, "step 3/4", "(min, max) time across ranks (ms):\n    batch ...: (", "\n    step ....: (")
  t.equal(without_times(metrics), whole)
  local events = t.read(folder .. "/tb/" .. core.list_folder(folder .. "/tb")[1])
  t.equal(select(2, events:gsub("\n\4loss", "")), 2)
  t.contains(events, "val_loss", "grad_norm")
end)

t.test("moonshard check leaves the metrics file and the events' folder alone", { slow = true }, function()
  local metrics, folder = t.file '{"step": 1}\n', t.path()
  local result = t.run { "check", "-n", 2, "--steps", 1, "pretrain_gpt", "--num-layers", 1, "--seq-length", 8,
    "--metrics", metrics, "--tensorboard-dir", folder }
  t.equal(result.code, 0, result.stderr)
  t.equal({ t.read(metrics), core.stat(folder) }, { '{"step": 1}\n' })
end)
