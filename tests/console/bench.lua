-- The prompt's figures in docs/repl.md. Fails if one misses its target.
local Process = require "tests.console.process"
local ms = require "moonshard"
local t = require "tests.support"

local RANKS, IDLE_SECONDS, ENTRIES, TENSORS = 8, 20, 30, math.tointeger(arg[1])
local missed = false

local function report(value, target, format, ...)
  print(format:format(...) .. (value < target and "" or "  MISSES " .. target))
  missed = missed or value >= target
end

-- Of a process and all of its descendants.
local function cpu_seconds(pid)
  local seconds = 0
  for task in t.run({ ("/proc/%s/task"):format(pid) }, { program = "ls" }).stdout:gmatch "%d+" do
    local folder = ("/proc/%s/task/%s/"):format(pid, task)
    seconds = seconds + t.read(folder .. "schedstat"):match "%d+" / 1e9
    for child in t.read(folder .. "children"):gmatch "%d+" do
      seconds = seconds + cpu_seconds(child)
    end
  end
  return seconds
end

do
  local term <close> = Process.terminal { "repl", "-n", RANKS }
  term:prompt()
  local _ <close> = term:guard_job()
  os.execute "sleep 1"
  local before, since = cpu_seconds(term.pid), ms.time()
  os.execute("sleep " .. IDLE_SECONDS)
  local share = 100 * (cpu_seconds(term.pid) - before) / (ms.time() - since)
  report(share, 5, "idle, %d ranks with their launcher and front end: %.1f%% of a core", RANKS, share)

  for _, entry in ipairs { "1 + 1", "ms.all_reduce(ms.ones { 4 })" } do
    local times = {}
    for i = 1, ENTRIES do
      os.execute "sleep 0.5" -- until the ranks sleep their longest
      since = ms.time()
      term:enter(entry)
      times[i] = 1000 * (ms.time() - since)
    end
    table.sort(times)
    local median = times[ENTRIES // 2]
    report(median, 100, "%s, from Enter to the prompt: median %.1f ms, slowest %.1f", entry, median, times[ENTRIES])
  end
  term:type "\4"
  term:finish()
end

-- Half of them in loops, and half as entries' values.
local PEAK = "print('peak', io.open('/proc/self/status'):read('a'):match 'VmHWM:%s*(%d+)' // 1024)\n"
local hundred = "for _ = 1, 50 do ms.ones { 10000000 } end\n" .. ("ms.ones { 10000000 }\n"):rep(50) .. PEAK
local peaks = {}
for peak in t.run({ "repl" }, { stdin = hundred:rep(TENSORS // 100), timeout = 3000 }).stdout:gmatch "peak\t(%d+)" do
  peaks[#peaks + 1] = tonumber(peak)
end
assert(#peaks == TENSORS // 100)
local format = "peak memory: %d MB after 100 tensors of 40 MB, %d MB after %d"
report(peaks[#peaks] - peaks[1], 40, format, peaks[1], peaks[#peaks], TENSORS)
os.exit(not missed)
