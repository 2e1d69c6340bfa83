-- The examples that the manual opens with, run from its own text.
local t = require "tests.support"

local function first_example(page)
  return t.file(t.read(page):match "```lua\n(.-)```", ".lua")
end

local function run(ranks, script)
  local result = t.run { "run", "-n", ranks, script }
  t.equal({ result.code, result.stderr }, { 0, "" })
  return result.stdout
end

t.test("the model example trains on tp = 2 x pp = 2, and prints once", function()
  local output, losses = run("4", first_example "docs/lua.md"), {}
  for step, loss in output:gmatch "(%d+)\t([^\t\n]+)\n" do
    losses[#losses + 1] = tonumber(step) == #losses + 1 and tonumber(loss) or nil
  end
  t.equal(#losses, 100)
  assert(losses[100] < losses[1] / 20, output)
  assert(output:match "\n{256, 64}\t[%d.]+\t256\n$", output)
end)

t.test("the block example sums over two ranks, and lists its program", function()
  local output = run("2", first_example "docs/block-api.md")
  t.equal(tonumber(output:match "[^\n]*"), 3)
  t.contains(output, "fill_constant", "all_reduce", "float32[2]")
end)

-- Runs commands in a new folder, with the program on the path.
local function in_folder(folder, commands)
  local start = ("set -e; PATH=$(cd '%s' && pwd):$PATH; mkdir '%s'; cat docs/*.md > '%s/input.txt'; cd '%s'\n")
  local script = start:format(t.build, folder, folder, folder) .. commands
  local result = t.run({ "-c", script }, { program = "sh", timeout = 500 })
  t.equal(result.code, 0, result.stderr)
  return result.stdout
end

t.test("the first plan in the manual has the text and the picture that it shows", function()
  local folder, page = t.path "", t.read "docs/planning.md"
  local output = in_folder(folder, page:match "```sh\n(.-)```")
  for line in page:match "```\n\n```\n(.-)```":gmatch "[^\n]+" do
    t.contains(output, line == "..." and "" or line)
  end
  t.contains(t.read(folder .. "/plan.html"), t.read "docs/schedule.svg")
end)

t.test("the tutorial's commands do what it says", { slow = true }, function()
  local commands = {}
  for block in t.read("docs/tutorial.md"):gmatch "```sh\n(.-)```" do
    commands[#commands + 1] = block
  end
  commands[1] = ("cp '%s' train.lua\n"):format(first_example "docs/tutorial.md") -- in place of the set-up
  local output, losses = in_folder(t.path "", table.concat(commands)), {}
  for loss in output:gmatch "\nstep %d+: loss (%S+)" do
    losses[#losses + 1] = tonumber(loss)
  end
  t.equal(#losses, 9)
  t.close({ table.unpack(losses, 4, 6) }, { table.unpack(losses, 1, 3) }, { atol = 2e-3 })
  assert(losses[9] < losses[1], output)
  t.contains(output, "the layout agrees with one rank", "step 600, 19200 samples", "does NOT fit", "layouts that fit")
end)
