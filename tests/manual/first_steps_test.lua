-- The README and the tutorial.
local guide = require "tests.manual.guide"
local page = require "tests.manual.page"
local t = require "tests.support"

local numbers = require("tests.manual.reader").numbers

local LOSS, AGREES = "step +%d+/%d+  loss (%S+)", "the layout agrees with one rank"

guide("README.md", {
  { "make run", function(reader, commands)
    local output = reader:run(commands, { flags = { pretrain_gpt = "--train-iters 40 --sample-length 20" } })
    local losses = numbers(output, LOSS)
    assert(losses[#losses] < losses[1] - 1, output)
    t.contains(output, "ranks: 2", "sample:", " passed, 0 failed")
  end },
  { "ms.Trainer", "run -n 4 train.lua", function(reader, script, commands)
    reader:save("train.lua", script)
    local output = reader:run(commands)
    local losses = numbers(output:match "^.-\n100\t%S+\n", "%d+\t(%S+)\n")
    t.equal(#losses, 100)
    assert(losses[100] < losses[1] / 10, output)
    t.contains(output, AGREES, "64 ranks on", "tp 2 x pp 2 x dp 16")
  end },
})

local STEP, alone = "step %d+: loss (%S+)", {} -- the losses on one rank

guide("docs/tutorial.md", {
  { "mkdir -p build/tutorial", function(reader, commands)
    reader:run(commands)
    t.contains(reader:read "input.txt", "# Tutorial")
  end },
  { "run -n 2 pretrain_gpt", function(reader, commands)
    local output = reader:run(commands, { flags = { pretrain_gpt = "--train-iters 20 --eval-iters 1" } })
    local losses = numbers(output, LOSS)
    t.close(losses[1], 5.5, { atol = 0.1 })
    assert(losses[#losses] < (reader.real and 2.8 or 4.5), output)
    assert(output:find "saved step %d+ to 'gpt/.*\nThe model.", output)
  end },
  { "local function model", "moonshard run train.lua", "step 100", function(reader, script, command, shown)
    reader:save("train.lua", script)
    local output = reader:run(command)
    t.equal((output:gsub("loss %S+", "")), (shown:gsub("loss %S+", "")))
    alone = numbers(output, STEP)
    t.close(alone, numbers(shown, STEP), { atol = 0.5 }) -- the text is the manual, so it changes
  end },
  { "train.lua:13:", function(reader, shown)
    local script = reader:read "train.lua"
    reader:save("train.lua", (script:gsub("^" .. ("[^\n]*\n"):rep(12) .. "[^\n]*", "%0:sum(3)")))
    page.shows(select(2, reader:run "moonshard run train.lua || [ $? = 1 ]"), shown)
    reader:save("train.lua", script)
  end },
  { "run -n 4 train.lua 2 2", function(reader, commands)
    t.close(numbers(reader:run(commands), STEP), alone, { atol = 2e-3 })
  end },
  { "check -n 4", function(reader, command)
    t.contains(reader:run(command), AGREES)
  end },
  { "inspect mine", function(reader, commands)
    local output = reader:run(commands)
    t.equal(numbers(output, "step (%d+): loss"), { 400, 500, 600 })
    assert(numbers(output, STEP)[3] < alone[1], output)
    t.contains(output, "step 600, 19200 samples")
  end },
  { "moonshard plan", function(reader, command)
    t.contains(reader:run(command), "does NOT fit", "layouts that fit")
    t.contains(reader:read "plan.html", "<svg")
  end },
})
