-- The signals that ask a job to stop. What a training loop then saves is tested with the checkpoints.
local Process = require "tests.console.process"
local processes = require "tests.check.processes"
local shell = require "tests.shell"
local t = require "tests.support"

local SCRIPT = [[
  local ms, core = require "moonshard", require "moonshard.core"
  local _ <close> = ... and core.stoppable()
  ms.barrier()
  ms.print "started"
  repeat until ... and core.stop_requested()
  ms.barrier()
  ms.print "stopped"
  os.exit(... == "75" and 75 or 0)
]]

-- `stoppable` may be "75", to exit with that.
local function signalled(ranks, signal, stoppable)
  local job <close> = Process.piped { "run", "-n", ranks, t.file(SCRIPT), stoppable }
  job:await "started\n"
  job:signal(signal)
  local code, output = job:finish()
  return { code, (output:gsub("%[mpiexec@[^\n]*\n", ""):gsub("\n=====.*", "")) } -- without what MPICH's launcher adds
end

t.test("SIGUSR1, SIGTERM and Ctrl-C let a loop that saves end by itself", function()
  for ranks = 1, 2 do
    for _, signal in ipairs { "USR1", "TERM", "INT" } do
      t.equal(signalled(ranks, signal, "yes"), { 0, "started\nstopped\n" }, signal)
    end
  end
end)

t.test("SIGTERM ends any other script at once", function()
  for ranks = 1, 2 do
    t.equal(signalled(ranks, "TERM"), { 143, "started\n" })
  end
end)

t.test("SIGTERM to the whole process group does not cut the stop short", { slow = true }, function()
  local kill = 'if ms.rank() == 0 then os.execute("kill -TERM -" .. ...) end'
  local script = t.file((SCRIPT:gsub('ms.print "started"', kill)))
  local result = t.run({ "-w", "sh", "-c", 'exec "$0" run -n 2 "$1" $$', t.program, script }, { program = "setsid" })
  t.equal(result, { code = 0, stdout = "stopped\n", stderr = "" })
end)

t.test("a stop may end with 75 on every rank, which is no failure", function()
  t.equal(signalled(1, "TERM", "75"), { 75, "started\nstopped\n" })
  t.equal(signalled(2, "HUP", "75"), { 75, "started\nstopped\n" })
end)

-- Its loop goes on printing after the request, and then each rank adds a line to the file arg[2].
local SAVER = processes.SIGN_IN .. [[
  local ms, core = require "moonshard", require "moonshard.core"
  local _ <close> = core.stoppable()
  ms.barrier()
  ms.print "started"
  repeat ms.print "step" os.execute "sleep 0.02" until core.stop_requested()
  for _ = 1, 5 do print "saving" io.stderr:write "saving\n" os.execute "sleep 0.02" end
  io.open(arg[2], "a"):write("saved\n"):close()
]]

t.test("a loop saves when its terminal closes", function()
  local ids, saves = t.file "", t.file ""
  local job <close> = Process.terminal { "run", "-n", 2, t.file(SAVER), ids, saves }
  job:await "started\n"
  job:drop()
  processes.all_end(ids, 2, 60)
  t.equal(t.read(saves), "saved\nsaved\n")
end)

t.test("a loop saves when the reader of its output leaves", function()
  for ranks = 1, 2 do
    local saves, code = t.file "", t.path()
    local line = '{ "$0" run -n "$1" "$2" /dev/null "$3"; echo $? >"$4"; } 2>&1 | head -n 1'
    t.run({ "-c", line, t.program, ranks, t.file(SAVER), saves, code }, { program = "sh" })
    t.equal({ t.read(saves), t.read(code) }, { ("saved\n"):rep(ranks), "141\n" })
  end
end)

-- Rank 0 signals the job's process group, and then looks for a request for a second and a half.
local function hang_up(prefix, command)
  local script = t.file [[
    local ms, core = require "moonshard", require "moonshard.core"
    local _ <close> = core.stoppable()
    ms.barrier()
    if ms.rank() == 0 then os.execute("kill -HUP -" .. ...) end
    for _ = 1, 15 do
      os.execute "sleep 0.1"
      if core.stop_requested() then return ms.print "stopped" end
    end
    ms.print "finished"]]
  local line = ('exec %s "$0" %s "$1" $$'):format(prefix, command)
  return t.run({ "-w", "sh", "-c", line, t.program, script }, { program = "setsid" })
end

t.test("SIGHUP to the whole process group is a request to stop, unless under nohup", { slow = true }, function()
  t.equal(hang_up("", "run -n 2"), { code = 0, stdout = "stopped\n", stderr = "" })
  for _, command in ipairs { "run -n 2", "launch -n 2 " .. shell.quote(t.program) .. " run" } do
    t.equal(hang_up("nohup", command), { code = 0, stdout = "finished\n", stderr = "" })
  end
end)

t.test("a second Ctrl-C, or SIGKILL, leaves no rank behind", { slow = true }, function()
  local script = t.file(processes.SIGN_IN .. [[
    local ms, core = require "moonshard", require "moonshard.core"
    local _ <close> = core.stoppable()
    ms.barrier()
    ms.print "started"
    repeat until core.stop_requested()
    ms.print "saving"
    while true do end]])
  for signal, code in pairs { INT = 130, KILL = 137 } do
    local ids = t.file ""
    local job <close> = Process.piped { "run", "-n", 2, script, ids }
    job:await "started\n"
    job:signal "INT"
    job:await "saving\n"
    job:signal(signal)
    processes.all_end(ids, 2, 10)
    t.equal((job:finish()), code)
  end
end)
