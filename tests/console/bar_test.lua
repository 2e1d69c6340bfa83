-- The progress bar, as a terminal would show it.
local Process = require "tests.console.process"
local SIGN_IN = require("tests.check.processes").SIGN_IN
local shell = require "tests.shell"
local t = require "tests.support"

local PROGRAM = shell.quote(t.program)

-- What is left on a screen after these bytes, and each line that was ever drawn without a newline.
local function screen(bytes)
  local lines, line, column, bars = {}, "", 0, {}
  for text, control in (bytes:gsub("\27%[J", "\f") .. "\0"):gmatch "([^%c]*)(%c)" do
    line, column = line:sub(1, column) .. text .. line:sub(column + #text + 1), column + #text
    if control == "\n" then
      table.insert(lines, line .. "\n")
      line = ""
    elseif control == "\r" then
      column = 0
    elseif control == "\f" then
      line = line:sub(1, column)
      table.insert(bars, line ~= "" and line or nil)
    else
      assert(control == "\0", ("a control character, %q"):format(control))
    end
  end
  return table.concat(lines) .. line, bars
end

local function on_terminal(line, ...)
  local code, _, bytes = Process.shell(line:format(...)):finish()
  local text, bars = screen(bytes)
  return text, bars, code, bytes
end

-- Takes two of four steps, each long enough to be drawn, and then runs its argument as code.
local WORK = t.file [[
  local ms, progress = require "moonshard", require "moonshard.progress"
  local task <close> = progress.start { title = "work on a\27[31m long name", unit = "steps", total = 4 }
  for step = 1, 2 do
    local since = ms.time()
    repeat until ms.time() - since > 0.11
    task:update(step)
    ms.print("step " .. step)
  end
  assert(load(... or ""))()
]]

t.test("a bar shows the share, the rate and the time left, and output goes above it", function()
  local code = [[io.write "a" io.stdout:flush() io.stderr:write "b\n" os.execute "echo c" print "d" error("e", 0)]]
  local text, bars, status = on_terminal("%s run %s %s", PROGRAM, WORK, shell.quote(code))
  t.equal({ (text:gsub("\n[^\n]*: e\n$", "\ne")), status }, { "step 1\nstep 2\nab\nc\nd\ne", 1 })
  t.equal(bars[1], "work on a?[31m long name   0% [" .. (" "):rep(40) .. "] 0/4 steps")
  local half = "^work.*  50%% %[" .. ("#"):rep(20) .. (" "):rep(20) .. "%] 2/4 steps, [%d.]+ s%w*/s%w*, 0:00:%d%d left$"
  assert(bars[#bars]:find(half), bars[#bars])
end)

t.test("a bar fits a narrow terminal, and keeps the share and the time left", function()
  for columns, pattern in pairs { [44] = "^work on a.*  50%% 2/4 steps, 0:00:%d%d left$", [9] = "^work on $" } do
    local text, bars = on_terminal("stty cols %d; %s run %s", columns, PROGRAM, WORK)
    t.equal(text, "step 1\nstep 2\n")
    assert(bars[#bars]:find(pattern) and #bars[#bars] < columns, bars[#bars])
  end
end)

t.test("os.exit and signals leave a clean screen", function()
  t.equal(on_terminal("%s run %s 'os.exit(0)'", PROGRAM, WORK), "step 1\nstep 2\n")
  local kill = [[local stat = io.open("/proc/self/stat"):read "n"
    local waiting = io.popen(("read line; kill -TERM %d"):format(stat), "w")
    print "ready"
    waiting:write("\n"):flush()
    repeat until false]]
  local text, _, code = on_terminal("exec %s run %s %s", PROGRAM, WORK, shell.quote(kill))
  t.equal({ text, code }, { "step 1\nstep 2\nready\n", 143 })
end)

t.test("a file, a pipe and a dumb terminal get plain lines", function()
  local log = t.path()
  for _, line in ipairs { "TERM=dumb %s run %s", "%s run %s | cat", "%s run %s 2>&1 | cat", "%s run %s 2>/dev/null" } do
    t.equal(select(4, on_terminal(line, PROGRAM, WORK)), "step 1\r\nstep 2\r\n", line)
  end
  local text, bars = on_terminal("%s run %s >%s", PROGRAM, WORK, log)
  t.equal({ text, #bars > 0, t.read(log) }, { "", true, "step 1\nstep 2\n" })
end)

t.test("the supervisor of -n draws rank 0's bar, below any rank's output", function()
  local code = [[local ms = require "moonshard" ms.barrier() if ms.rank() == 1 then io.stderr:write "one\n" end]]
  local text, bars = on_terminal("%s run -n 2 %s %s", PROGRAM, WORK, shell.quote(code))
  t.equal({ text:gsub("one\n", "") }, { "step 1\nstep 2\n", 1 })
  t.contains(bars[1], "0/4 steps")
end)

local TINY = "--num-layers 1 --hidden-size 16 --seq-length 8 --sample-length 0 --eval-iters 1"

t.test("the logs of -n hold no bar, though mpirun gives each rank a terminal", { slow = true }, function()
  for _, sink in ipairs { ">%s", ">%s 2>&1", "| tee %s", "2>&1 | tee %s" } do
    local log = t.path()
    local _, bars = on_terminal("%s run -n 2 pretrain_gpt %s --train-iters 3 " .. sink, PROGRAM, TINY, log)
    t.contains(t.read(log), "\nstep 3/3  loss ")
    t.equal({ t.read(log):find "[\0-\9\11-\31]" ~= nil, #bars > 0 }, { false, sink == ">%s" }, sink)
  end
end)

t.test("training has a bar across a restart, and Ctrl-C leaves only lines", { slow = true }, function()
  local ids, script = t.file "", t.file(SIGN_IN .. "table.remove(arg, 1) dofile 'scripts/pretrain_gpt.lua'")
  local line = "exec %s run -n 2 --restarts 1 %s %s %s --train-iters 1000000 --save %s"
  local job <close> = Process.shell(line:format(PROGRAM, script, ids, TINY, t.path()))
  job:await "training +0%% %[ *%] %d+/1000000 steps, "
  assert(os.execute("kill -KILL " .. t.read(ids):match "%d+"))
  job:await "restart 1 of 1"
  job:await "training +0%% %[ *%] %d+/1000000 steps, "
  job:type "\3"
  local text = screen((select(3, job:finish())))
  t.contains(text, "\nmoonshard: rank ", "\nmoonshard: restart 1 of 1", "\nstopping after step ")
  t.equal({ text:find "1000000 steps" or false, text:find "moonshard-note" or false }, { false, false })
end)

t.test("tokenizing, converting and evaluating each have a bar, and leave their lines", { slow = true }, function()
  local text, model = t.file(("abc "):rep(512), ".txt"), "tests/formats/fixtures/hf-gpt2"
  local evaluate = "run evaluate --load %s --data-path %s --data-cache-path %s --eval-iters 1 --micro-batch-size 2"
  for line, pattern in pairs {
    [("tokenize --input %s --output-prefix %s"):format(text, t.path())] = "tokenizing   0%% %[ +%] 0 bytes/2.0 KiB",
    [("convert %s %s --to hf"):format(model, t.path())] = "writing .*  0%% %[ +%] 0 bytes/[%d.]+ KiB",
    [("convert %s %s --to moonshard"):format(model, t.path())] = "saving   0%% %[ +%] 0 bytes/[%d.]+ KiB",
    [evaluate:format(model, text, t.path())] = "evaluating   0%% %[ +%] 0/2 samples",
  } do
    local left, bars, code = on_terminal("%s %s", PROGRAM, line)
    assert(code == 0 and table.concat(bars, "\n"):find(pattern), left .. table.concat(bars, "\n"))
    t.equal({ left:find "%% %[" or false, left:sub(-1) }, { false, "\n" }, left)
  end
end)

t.test("without a terminal, a line for the log is due after each interval", function()
  local task <close> = require("moonshard.progress").start { title = "work", unit = "bytes", log_seconds = 0.2 }
  local clock, due = require("moonshard").time, 0
  local since = clock()
  while due < 2 do
    due = due + (task:update(1000) and 1 or 0)
  end
  local seconds = clock() - since
  assert(seconds > 0.3 and task:rate() <= 1000 / seconds, seconds)
end)

t.test("the prompt has no bar", function()
  local term <close> = Process.terminal { "repl", WORK }
  term:prompt()
  term:type "\4"
  local _, text = term:finish()
  t.contains(text, "\nstep 1\nstep 2\n")
  t.equal(text:find "steps", nil)
end)
