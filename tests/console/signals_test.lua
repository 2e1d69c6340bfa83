-- The signals that ask a job to stop. What a training loop then saves is tested with the checkpoints.
local Process = require "tests.console.process"
local t = require "tests.support"

local SCRIPT = [[
  local ms, core = require "moonshard", require "moonshard.core"
  local _ <close> = ... and core.stoppable()
  ms.barrier()
  ms.print "started"
  repeat until ... and core.stop_requested()
  ms.barrier()
  ms.print "stopped"
]]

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
