-- `moonshard repl` on a real pseudo-terminal.
local Process = require "tests.console.process"
local t = require "tests.support"

local CTRL_A, CTRL_C, CTRL_D, CTRL_U, UP, LEFT = "\1", "\3", "\4", "\21", "\27[A", "\27[D"

-- Gives `body` a prompt on four ranks, and checks that they are in step afterwards.
local function on_four_ranks(body, ...)
  local term <close> = Process.terminal { "repl", "-n", "4", ... }
  term:prompt()
  local _ <close> = term:guard_job()
  body(term)
  t.equal(term:enter "ms.all_reduce(ms.ones({})):item()", "4.0\n")
  term:type(CTRL_D)
  t.equal(term:finish(), 0)
end

-- Presses Ctrl-C once every rank is inside the entry.
local function interrupt(term, code)
  term:start("print 'going' " .. code)
  term:await "\ngoing\n"
  term:type(CTRL_C)
  return (term:prompt())
end

local TRAINER = [[
  local ms = require "moonshard"
  ms.init { tp = 2, pp = 2, seed = 3 }
  local function model(batch)
    local x = batch.x
    for i = 1, 2 do
      local _ <close> = ms.layer("block" .. i)
      x = ms.nn.row_linear("down", ms.gelu(ms.nn.column_linear("up", x, 6)), 3)
    end
    return ms.mse_loss(x, batch.y)
  end
  local function new_trainer()
    return ms.Trainer { model = model, optimizer = ms.optim.lamb { lr = 1e-2 }, micro_batch_size = 2 }
  end
  local trainer, batch = new_trainer(), { x = ms.randn { 5, 3 }, y = ms.randn { 5, 3 } }
  trainer:prepare(batch)
]]

t.test("the prompt edits, recalls, continues and completes lines, and keeps locals", function()
  on_four_ranks(function(term)
    t.equal(term:enter("* 7" .. CTRL_A .. "6 "), "42\n")
    t.equal(term:enter(UP .. " + 1"), "43\n")
    t.equal(term:enter("utf8.len 'aé'" .. LEFT .. LEFT .. "ß"), "3\n")
    t.equal({ term:enter "local function twice(x)" }, { "", ">> " })
    term:enter "\treturn 2 * x"
    t.equal({ term:enter "end" }, { "", "> " })
    t.equal(term:enter "twi\t(21), _G.twice", "42\tnil\n")
    t.equal(term:enter "ms.world_s\t()", "4\n")
    term:enter "local tensor = ms.ones { 2 }"
    t.equal(term:enter "tens\t:tota\t()", "{1.0, 1.0}\n")
    t.equal(term:enter "type(ms.opti\t.lam\t)", "function\n")
    term:type "ms.all_\t"
    term:await "all_gather +all_reduce +all_to_all *\n"
    term:await "ms.all_"
    t.equal(term:enter(CTRL_U .. "1"), "1\n")

    term:enter "if true then"
    term:type("error()" .. CTRL_C)
    t.equal(select(2, term:prompt()), "> ")
    t.contains(term:enter "help(ms.all_reduce)", "ms.all_reduce(x, options?)")

    t.equal(term:enter "ms.rank() // 2", "[ranks 0-1] 0\n[ranks 2-3] 1\n")
    t.equal(term:enter "@1,3 ms.rank() % 2", "[ranks 1, 3] 1\n")
    t.equal(term:enter "io.write 'no newline';", "no newline\n")
    t.equal(term:enter "tensor", "float32[2] (cpu, replicated) {1, 1}\n")
  end)
end)

t.test("errors, lone collectives and Ctrl-C bring every rank back, between two steps", function()
  on_four_ranks(function(term)
    t.equal(term:enter "x = = 1", "stdin:1: unexpected symbol near '='\n")
    t.equal(term:enter "if ms.rank() % 2 == 1 then error 'odd' end ms.barrier()", "[ranks 1, 3] stdin:1: odd\n")
    t.contains(term:enter "@2 ms.barrier()", "[rank 2] stdin:1:", "has ended the entry while rank 2 waits for it")
    t.contains(term:enter "@0-1 trainer:step(batch)", "has ended the entry")
    t.contains(term:enter "if ms.rank() == 0 then ms.barrier() else ms.all_reduce(1) end", "barrier", "all_reduce")
    t.equal(interrupt(term, "while true do end"), "^C\nstdin:1: interrupted\n")
    t.equal(interrupt(term, "while ms.rank() == 3 do end ms.barrier()"), "^C\nstdin:1: interrupted\n")
    t.equal(interrupt(term, "while ms.rank() == 1 do end"), "^C\n[rank 1] stdin:1: interrupted\n")
    term:enter "spin = coroutine.wrap(function() coroutine.yield() while true do end end) spin()"
    t.contains(interrupt(term, "spin()"), "interrupted")

    interrupt(term, "for _ = 0, ms.rank() do ms.randn { 1 } math.random() end while true do end")
    term:enter "@1 ms.randn { 1 }, math.random()"
    assert(not term:enter("ms.randn { 1 }, math.random()"):find "rank", "the ranks draw alike again")

    for _ = 1, 3 do
      t.contains(interrupt(term, "while true do trainer:step(batch) end"), "interrupted")
    end
    t.contains(interrupt(term, "while true do pcall(trainer.step, trainer, batch) end"), "interrupted")
    assert(term:enter("trainer.steps"):find "^%d+\n$", "all ranks have taken the same steps")
    term:enter "local twin = new_trainer() for _ = 1, trainer.steps do twin:step(batch) end"
    t.equal(term:enter "twin:step(batch).loss == trainer:step(batch).loss", "true\n")
    term:enter "local function bytes(of) return of:param('block2.up.weight'):bytes() end"
    t.equal(term:enter "bytes(twin) == bytes(trainer)", "true\n")
    t.contains(term:enter "trainer:step { x = batch.x + ms.rank(), y = batch.y }", "a feed is the global batch")
    t.contains(term:enter "trainer", "tp 2 x pp 2 x dp 1: 90 parameters", "float32[3, 6]  split(2) over tp, pp 1\n")
  end, t.file(TRAINER))
end)

t.test("no pcall, coroutine or endless loop keeps a rank from the prompt", { slow = true }, function()
  on_four_ranks(function(term)
    term:enter "function spin() while true do end end"
    for _, loop in ipairs {
      "while true do pcall(spin) end",
      "while true do xpcall(spin, debug.traceback) end",
      "while true do coroutine.resume(coroutine.create(spin)) end",
      "coroutine.wrap(function() while true do pcall(spin) end end)()",
      "local _ <close> = setmetatable({}, { __close = spin }) spin()",
      "while true do print(ms.rank()) io.write(('x'):rep(50), '\\n') end",
    } do
      t.contains(interrupt(term, loop), "interrupted")
    end
    local busy = term:enter "if ms.rank() == 2 then error 'alone' end spin()"
    t.equal(busy, "[ranks 0-1, 3] stdin:1: interrupted\n[rank 2] stdin:1: alone\n")
    term:enter "ms.init { deadline = 0.5 }"
    t.contains(term:enter "while ms.rank() == 1 do end ms.barrier()", "has waited 0.5 s for rank 1")
    term:enter "ms.init { deadline = 100 }"
  end)
end)

t.test("a dropped terminal leaves the ranks, their entry and the history for the next one", function()
  local history = t.path()
  local first <close> = Process.terminal({ "repl", "-n", "4" }, history)
  local _, socket = first:await "moonshard attach (%S+)\n"
  first:prompt()
  local _ <close> = first:guard_job()
  first:enter "local kept = ms.arange(5)"
  first:enter "kept:sum():item()"
  first:start "print 'going' while true do ms.barrier() end"
  first:await "\ngoing\n"
  first:drop()
  t.contains(t.run({ "attach" }, { env = { TMPDIR = socket:match "^(.*)/moonshard%-" } }).stderr, "attach " .. socket)

  local second <close> = Process.terminal({ "attach", socket }, history)
  second:await "ends the job.\n"
  second:type(CTRL_C)
  t.contains(second:prompt(), "interrupted")
  t.equal(second:enter(UP .. UP), "10\n")
  second:drop()

  local third <close> = Process.terminal { "attach", socket }
  third:prompt()
  t.equal(t.run({ "attach", socket }, { stdin = "#kept" }), { code = 0, stdout = "5\n", stderr = "" })
  t.contains(select(2, third:finish()), "another prompt has attached")
  t.equal(t.run({ "attach", socket }, { stdin = "os.exit()" }).code, 0)
  t.contains(t.run({ "attach", socket }).stderr, "No such file")
end)

t.test("Ctrl-C in a script opens the prompt with its locals, and a killed rank is reported", function()
  local script = t.file "local count = ... print 'going' while true do end"
  local term <close> = Process.terminal { "repl", "-n", "4", script, "seven" }
  term:await "\ngoing\n"
  term:type(CTRL_C)
  t.contains(term:prompt(), ":1: interrupted")
  local _ <close> = term:guard_job()
  t.equal(term:enter "count", "seven\n")
  term:start "@3 os.execute 'kill -KILL $PPID'"
  local code, text = term:finish()
  require("tests.check.processes").check_killed { code = code, stdout = text, stderr = text }
end)
