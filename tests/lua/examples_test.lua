-- The two examples that the manual opens with, run from its own text.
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
