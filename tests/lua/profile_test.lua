local ms = require "moonshard"
local t = require "tests.support"

local LINE = debug.getinfo(1, "l").currentline + 5
local function model(batch)
  local x = batch.x
  for i = 1, 2 do
    local _ <close> = ms.layer("block" .. i)
    x = ms.nn.linear('a "wide" one', x, 6, { bias = false })
  end
  return ms.mse_loss(x, batch.x)
end

local function train(steps)
  local trainer = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0.1 }, micro_batch_size = 2 }
  for _ = 1, steps do
    trainer:step { x = ms.randn({ 8, 6 }, { seed = 1 }) }
  end
  return trainer
end

local function row(rows, name)
  for _, found in ipairs(rows) do
    if found.name == name then
      return found
    end
  end
  error("no row for " .. name)
end

t.test("a profile counts each launch and its work, and changes no result", function()
  local want = train(3).losses
  ms.profile.start()
  local got = train(3).losses
  local profile = ms.profile.finish { quiet = true }
  t.equal({ got, profile.runs }, { want, 2 })
  local forward = row(profile.by_op, "matmul")
  t.equal({ forward.calls, forward.flops }, { 2 * 4 * 2, 2 * 2 * (2 * 8 * 6 * 6) }) -- runs, microbatches, layers
  local line = row(profile.by_line, "tests/lua/profile_test.lua:" .. LINE .. ' blockN.a "wide" one')
  assert(line.flops >= 2.5 * forward.flops, "the line also has two weight gradients and one input gradient")
  t.equal(row(profile.by_op, "(optimizer)").calls, 2)
  local sum = 0
  for _, each in ipairs(profile.by_op) do
    sum = sum + each.seconds
  end
  t.close(sum, profile.seconds)
end)

t.test("a trace has a track for each rank, with events that follow each other", { ranks = { 2 } }, function()
  ms.init { pp = 2 }
  local path = require("moonshard.core").gather_strings(t.path ".json", "naming a file")[1]
  ms.profile.start(path)
  train(2)
  ms.profile.finish { quiet = true }
  local names, ends, receives = {}, { 0, 0 }, { 0, 0 }
  for _, event in ipairs(ms.json.read(path).traceEvents) do
    local track = event.pid + 1
    if event.ph == "M" then
      names[track] = event.args.name
    else
      assert(event.ts >= ends[track] - 2e-3 and event.dur >= 0, event.name)
      ends[track] = event.ts + event.dur
      receives[track] = receives[track] + (event.name == "(pipeline receive)" and 1 or 0)
    end
  end
  t.equal({ names, receives }, { { "rank 0", "rank 1" }, { 8, 8 } })
end)

t.test("a trace replaces only a trace, and a bad path fails at once", function()
  local script = t.file "print 'mine'"
  t.fails(function()
    ms.profile.start(script)
  end, "is not a trace")
  t.equal(t.read(script), "print 'mine'")
  t.fails(function()
    ms.profile.start(t.path() .. "/missing/trace.json")
  end, "missing")
  t.fails(ms.profile.finish, "no profile is running")
end)

t.test("run --profile prints both tables once and writes the trace", function()
  local path = t.path " it's.json"
  local result = t.run { "run", "--profile", path, "pretrain_gpt", "--train-iters", 2, "--eval-iters", 0,
    "--num-layers", 1, "--micro-batch-size", 1, "--sample-length", 0 }
  t.equal(result.code, 0, result.stderr)
  t.contains(result.stdout, "profile of rank 0: 1 run,", "matmul, backward", "blockN.mlp.up")
  assert(#ms.json.read(path).traceEvents > 100)
end)
