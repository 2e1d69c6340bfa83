-- For tests that make sure a job leaves nothing running.
local t = require "tests.support"

local processes = {}

-- Lua for a script's first line: each rank adds its process id and its parent's to the file arg[1].
processes.SIGN_IN = [[do local stat <close> = io.open "/proc/self/stat" local list <close> = io.open(arg[1], "a") ]]
  .. [[list:write(("%s %s\n"):format(stat:read("a"):match "^(%d+) .*%) %a (%d+)")) end ]]

local function is_alive(id)
  local stat <close> = io.open(("/proc/%s/stat"):format(id))
  return stat ~= nil and (stat:read "a" or ""):find "%) [^ZX] " ~= nil
end

-- Fails unless all of them end within some seconds, and then ends them.
function processes.all_end(path, ranks, seconds)
  local ids, left = t.read(path), {}
  t.equal(select(2, ids:gsub("\n", "")), ranks, "ranks that started")
  for _ = 1, 10 * seconds do
    left = {}
    for id in ids:gmatch "%d+" do
      left[#left + 1] = is_alive(id) and id or nil
    end
    if #left == 0 then
      return
    end
    os.execute "sleep 0.1"
  end
  os.execute("kill -KILL " .. table.concat(left, " "))
  error("still running: " .. table.concat(left, " "), 2)
end

-- How a job ends when a rank gets SIGKILL. MPICH's launcher words that itself, and exits with the signal's number.
function processes.check_killed(result)
  local mpich = t.run({ t.program }, { program = "ldd" }).stdout:find "libmpich"
  t.contains(mpich and result.stdout or result.stderr, mpich and "Killed (signal 9)" or "killed by signal 9")
  t.equal(result.code, mpich and 9 or 137)
end

return processes
