-- The examples that reference pages open with, run from their own text.
local Reader = require "tests.manual.reader"
local page = require "tests.manual.page"
local t = require "tests.support"

local MODEL = page.block("docs/lua.md", "ms.Trainer")

local function run(ranks, script)
  local result = t.run { "run", "-n", ranks, t.file(script, ".lua") }
  t.equal({ result.code, result.stderr }, { 0, "" })
  return result.stdout
end

local function losses_of(output)
  return Reader.numbers("\n" .. output, "\n%d+\t([^\t\n]+)%f[\n]")
end

t.test("the model example trains on tp = 2 x pp = 2, and prints once", function()
  local output = run(4, MODEL)
  local losses = losses_of(output)
  t.equal(#losses, 100)
  assert(losses[100] < losses[1] / 20, output)
  assert(output:match "\n{256, 64}\t[%d.]+\t256\n$", output)
end)

t.test("it trains under the manual's own schedule as on one rank", function()
  local gpipe = page.block("docs/pipeline.md", "local function gpipe")
  local function losses(ranks, from, to)
    local script, found = MODEL:gsub("1, 100 do", "1, 20 do"):gsub(from, to)
    t.equal(found, 1)
    return losses_of(run(ranks, gpipe .. script))
  end
  local expected = losses(1, "tp = 2, pp = 2, ", "")
  assert(expected[20] < expected[1])
  t.close(losses(4, '"1f1b"', "gpipe"), expected, { atol = 1e-5, rtol = 1e-5 })
end)

t.test("the block example sums over two ranks, and lists its program", function()
  local output = run(2, page.block("docs/block-api.md", "ms.Program"))
  t.equal(tonumber(output:match "[^\n]*"), 3)
  t.contains(output, "fill_constant", "all_reduce", "float32[2]")
end)

t.test("the first plan has the text and the picture that the page shows", function()
  local reader = Reader.new()
  page.shows(reader:run(page.block("docs/planning.md", "moonshard plan")), page.block("docs/planning.md", "memory:"))
  t.contains(reader:read "plan.html", t.read "docs/schedule.svg")
end)
