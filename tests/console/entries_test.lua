-- What entries mean and how they print, through a pipe.
local Merge = require "moonshard.console.merge"
local t = require "tests.support"

local function piped(lines, ...)
  return t.run({ "repl", ... }, { stdin = table.concat(lines, "\n") })
end

local function printed(lines, ...)
  local result = piped(lines, ...)
  t.equal({ result.stderr, result.code }, { "", 0 })
  return result.stdout
end

t.test("top-level locals last as they would in one file", function()
  t.equal(printed {
    "local x, y <const>, z <const> = 1, 2, {}",
    "local function old() return x end",
    "x = 5",
    "old(), y, z, _G.x",
    "local x = 'new' -- a comment at the end",
    "old(), x",
    "do local inner = 1 end",
    "local unset",
    "_G.unset = 1",
    "inner, unset",
  }, "5\t2\t{}\tnil\n5\tnew\nnil\tnil\n")
  local many = {}
  for i = 1, 300 do
    many[i] = ("local v%d = (v%d or 0) + 1"):format(i, i - 1)
  end
  t.equal(printed { table.concat(many, "\n"), "v300" }, "300\n")
end)

t.test("a model sees the present value of what it reads, also within an entry", function()
  t.equal(printed({
    "beta = 1",
    "local gain = 1",
    "t = ms.Trainer { model = function(b) return beta * gain * b.x:mean() end }",
    "function loss() return t:evaluate({ x = ms.ones { 2, 1 } }).loss end",
    "loss()",
    "beta = 100",
    "loss()",
    "for i = 2, 3 do gain = i ms.print(loss()) end",
  }, "-n", "2"), "1.0\n100.0\n200.0\n300.0\n")
end)

t.test("each entry that steps at rate 0 says so", function()
  local result = piped {
    "sgd = ms.optim.sgd { lr = ms.schedules.decay { lr = 0.1, total = 1 } }",
    "t = ms.Trainer { optimizer = sgd, model = function(b) return ms.nn.linear('f', b.x, 1):mean() end }",
    "function train(steps) for _ = 1, steps do t:step { x = ms.ones { 2, 1 } } end end",
    "train(3)",
    "train(1)",
  }
  local steps = {}
  for step in (result.stdout .. result.stderr):gmatch "step (%d) has a learning rate of 0" do
    steps[#steps + 1] = step
  end
  t.equal(steps, { "2", "4" })
end)

t.test("an entry that fails keeps the locals that it had made, and not those of its blocks", function()
  local failing = "local a, c <const> = 1, {} if a then local x = 2 error 'no' end"
  local result = piped { "x = 'global'", failing, "a, c, x", "local b = a + {}", "b" }
  t.equal({ result.stdout, result.code }, { "1\t{}\tglobal\nnil\n", 1 })
  result = piped { "local function deep() return 1 + deep() end deep()", "type(deep)" }
  t.contains(result.stderr, "stdin:1:", "stack overflow")
  t.equal(result.stdout, "function\n")
end)

t.test("a script's locals and arguments are at the prompt, also if it fails", function()
  local script = t.file "\u{FEFF}#!/usr/bin/env moonshard\r\nlocal word = ... function get() return word end\r\n"
  t.equal(printed({ "word = word .. arg[1]", "get()" }, script, "ab"), "abab\n")
  local result = piped({ "made" }, t.file "local made = 1\nerror 'late'")
  t.contains(result.stderr, ":2: late")
  t.equal({ result.stdout, result.code }, { "1\n", 1 })
  t.contains(piped({}, "pretrain_gtp").stderr, "did you mean 'pretrain_gpt'?")
  t.contains(printed({ "arg[0]" }, "pretrain_gpt", "--help"), "--sample-length", "\npretrain_gpt\n")
end)

t.test("a script's top-level <close> locals are closed, but not its Trainer", function()
  local script = t.file [[
    local file <close> = io.tmpfile()
    local trainer <close> = ms.Trainer { model = function() return ms.param("w", { 1 }, { init = 3 }):sum() end }
    trainer:prepare {}
    assert(not ...)]]
  for _, failing in ipairs { {}, { "fail" } } do
    local result = piped({ "io.type(file), trainer:param('w'):item()" }, script, table.unpack(failing))
    t.equal({ result.stdout, result.code }, { "closed file\t3.0\n", #failing })
  end
end)

local function check_early_signal(setup)
  local folder = t.path()
  local mpirun = t.file("#!/bin/sh\n" .. setup .. "kill -INT $(cut -d ' ' -f 4 /proc/$PPID/stat)\nexec sleep 1000\n")
  t.run({ folder }, { program = "mkdir" })
  t.run({ "+x", mpirun }, { program = "chmod" })
  t.equal(t.run({ "repl", "-n", "2" }, { env = { MOONSHARD_MPIRUN = mpirun, TMPDIR = folder } }).code, 130)
  t.equal(t.run({ folder }, { program = "ls" }).stdout, "")
end

t.test("a signal while the ranks start leaves neither them nor their folder", function()
  check_early_signal ""
end)

t.test("nor does it wait for a launcher that hangs", { slow = true }, function()
  check_early_signal "trap '' HUP\n"
end)

t.test("a large table shows its first keys, and a wide and deep one only its start", function()
  local text = printed { "local t = { [false] = 0, [0.5] = 0 } for i = 99999, 10000, -1 do t['k' .. i] = i end", "t" }
  t.contains(text, "{\n  [0.5] = 0,\n  k10000 = 10000,\n", "k10038 = 10038,\n  ... 89962 more\n}")
  t.equal(printed { "{ [true] = 1, [false] = 2, a = 3 }" }, "{a = 3, [false] = 2, [true] = 1}\n")
  t.equal(#printed { "ms.zeros({ 30, 30, 30, 30 }):totable()" } < 20000, true)
end)

t.test("a slip with Lua's own globals is undone", function()
  local result = piped {
    "table, type = {}, 1",
    "pairs = nil error 'too'",
    "string.match = nil",
    "function tostring() end function pairs() end",
    "ms.ones({ 2 }):totable()",
    "error 'last'",
  }
  t.contains(result.stderr, "global 'table' has been restored", "global 'pairs'", "stdin:1: too", "string.match has")
  t.contains(result.stderr, "stdin:1: last")
  t.equal(result.stdout, "{1.0, 1.0}\n")
end)

t.test("input as users save it runs, and its failures give the exit code", function()
  t.equal(printed { "\u{FEFF}1 +\r", "2\r4\r", "\r", "[[é\r", "]]" }, "3\n4\né\n\n")
  t.equal(piped({ "1", "error 'a'", "2" }, "-n", "2"), { code = 1, stdout = "1\n2\n", stderr = "stdin:1: a\n" })
  t.equal(piped({ "@1 pcall(os.exit, 9) print 'not reached'", "1" }, "-n", "2"), { code = 9, stdout = "", stderr = "" })
  t.contains(piped({ "@1 x", "@a x" }).stderr, "but this job has ranks 0 to 0", "is not a choice of ranks")
  local unprintable = piped { "setmetatable({}, { __tostring = function() error 'no text' end })", "1" }
  t.equal(unprintable, { code = 1, stdout = "1\n", stderr = "stdin:1: no text\n" })
end)

t.test("values print alike on every rank, and tensors that only look alike do not", function()
  local text = printed({
    "ms.arange(1000)",
    "ms.where(ms.arange(1000):eq(500), ms.rank(), 0)",
    "local loop = { 1, f = ms.rank, g = function() end, ['a b'] = 'c\\n' } loop.loop = loop",
    "loop",
    "ms.init { tp = 2 }",
    "local program = ms.Program() program:global_block():create_var { name = 'x', shape = { 2 }, dtype = 'float32' }",
    "program",
    "os.execute 'echo child';",
  }, "-n", "2")
  t.contains(text, "int64[1000] (cpu, replicated) {0, 1, 2, ..., 997, 998, 999}\n")
  t.contains(text, "[rank 0] int64[1000] (cpu, local) {0, 0, 0, ..., 0, 0, 0}\n[rank 1] int64[1000] (cpu, local) {0,")
  t.contains(text, '\n{1, ["a b"] = "c\\n", f = <function>, g = <function at stdin:1>, loop = {...}}\n')
  t.contains(text, "\nmesh of tp 2 x pp 1 x dp 1 on cpu", "\n  rank 1: tp 1, pp 0, dp 0\nprogram", "\nchild\n")
end)

t.test("output shows once where ranks agree, in any order of arrival", function()
  local function merged(events)
    local out = {}
    local merge = Merge.new(3, function(_, text)
      out[#out + 1] = text
    end)
    for _, event in ipairs(events) do
      merge:add(table.unpack(event))
    end
    out[#out + 1] = "|"
    merge:finish()
    return table.concat(out)
  end
  local whole = { { "stdout", "a\n1\nb\n", 2 }, { "stdout", "a\n0\nb\n", 0 }, { "stdout", "a\n1\nb\n", 1 } }
  t.equal(merged(whole), "a\n|[rank 0] 0\n[ranks 1-2] 1\nb\n")
  local pieces = { { "stdout", "a", 0 }, { "print", "ab\n", 1 }, { "stdout", "b\n", 0 }, { "stdout", "ab\n", 2 } }
  t.equal(merged(pieces), "ab\n|")
  t.equal(merged { { "once", "s\n", 0 }, { "print", "x\ny\n", 0 }, { "once", "t\n", 0 }, { "stdout", "%1", 2 } },
    "s\n|[rank 0] x\n[rank 0] y\n[rank 2] %1\nt\n")
  local crossed = { { "stdout", "a\nb\n", 0 }, { "stdout", "b\na\n", 1 }, { "stdout", "b\na\n", 2 } }
  t.equal(merged(crossed), "|[ranks 1-2] b\na\n[rank 0] b\n")
end)

t.test("no output is lost when every rank writes much", { slow = true }, function()
  local text = printed({ "for i = 1, 30000 do print(i) end", "@2 ('x'):rep(3000000)" }, "-n", "3")
  local counts = {}
  for label, line in ("\n" .. text):gmatch "\n([^\n]-)(%d+)%f[\n]" do
    local first, last = label:match "(%d)%-(%d)"
    counts[line] = (counts[line] or 0) + (label == "" and 3 or first and last - first + 1 or #label:gsub("%D", ""))
  end
  for i = 1, 30000 do
    t.equal(counts[tostring(i)], 3, "ranks that wrote " .. i)
  end
  t.equal(#text:match "%[rank 2%] (x+)\n$", 3000000)
end)

t.test("temporary tensors leave memory flat with no collection by hand", function()
  if t.sanitized then
    t.skip "ASan keeps freed memory"
  end
  local peak = "tonumber(io.open('/proc/self/status'):read('a'):match 'VmHWM:%s*(%d+)') // 1024"
  local megabytes = printed { ("ms.ones({ 10000000 }).shape[1] > 0 or print()\n"):rep(25), peak }:match "(%d+)\n$"
  assert(tonumber(megabytes) < 250, megabytes .. " MB after 1000 MB of tensors")
end)
