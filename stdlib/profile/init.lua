-- Where the time of a run goes: tables by op and by line, and a trace for Perfetto.
local ms = require "moonshard.base"
local Recording = require "moonshard.profile.recording"
local check = require "moonshard.check"
local core = require "moonshard.core"
local together = require "moonshard.together"

local MOST_EVENTS = 400000 -- of all ranks together; about 60 MB
local ROWS = 20

local profile = {}

---@type ms.profile.Recording?, string?
local recording, trace_path
local pauses = 0

---Raises if the path leads to anything but a trace.
---@param path string
---@return boolean exists
local function replaces_trace(path)
  local old = core.stat(path)
  if old and (old.kind ~= "file" or old.size > 0 and not core.read_file(path):find '^{"displayTimeUnit"') then
    check.fail("profile: '%s' exists and is not a trace; name another file", path)
  end
  return old ~= nil
end

---@param path string
---@param events string[]
local function write_trace(path, events)
  replaces_trace(path) -- the run may have written something there
  core.write_file(path, ('{"displayTimeUnit":"ms","traceEvents":[\n%s\n]}\n'):format(table.concat(events, ",\n")))
end

---Times every op of every program from now on. Every rank calls it.
---@param path? string gets the trace, at the end
function profile.start(path)
  if recording then
    check.fail "profile.start: a profile is running; end it with ms.profile.finish()"
  end
  path = path and check.argument("profile.start", "the path", path, "string")
  together("starting a profile", function()
    if path and ms.rank() == 0 and not replaces_trace(path) then
      write_trace(path, {}) -- a path that cannot be written should fail before the run, not after it
    end
  end)
  local new = Recording.new(ms.rank(), ms.time(), path and MOST_EVENTS // ms.world_size() or 0)
  recording, trace_path = new, path
  core.set_profiler(function(job, events)
    if pauses == 0 then
      new:add(job, events)
    end
  end)
end

---Leaves what runs until the guard is closed out of any profile.
---@return any guard for a `<close>` variable
function profile.pause()
  pauses = pauses + 1
  return setmetatable({}, {
    __close = function()
      pauses = pauses - 1
    end,
  })
end

---@param by_name table<string, ms.profile.Row>
---@return ms.profile.Row[] rows the longest first
local function ranked(by_name)
  local rows = {}
  for _, row in pairs(by_name) do
    rows[#rows + 1] = row
  end
  table.sort(rows, function(a, b)
    return a.seconds > b.seconds or a.seconds == b.seconds and a.name < b.name
  end)
  return rows
end

---@param title string
---@param rows ms.profile.Row[]
---@param total number seconds
---@return string
local function tabulate(title, rows, total)
  local lines, rest = { ("%10s %6s %8s %9s %8s  %s"):format("ms", "share", "calls", "GFLOP/s", "GB/s", title) }, total
  for i = 1, math.min(#rows, ROWS) do
    local row = rows[i]
    local function rate(amount)
      return amount > 0 and row.seconds > 0 and ("%.1f"):format(amount / row.seconds / 1e9) or ""
    end
    local format, share = "%10.2f %5.1f%% %8d %9s %8s  %s", 100 * row.seconds / total
    lines[i + 1] = format:format(1000 * row.seconds, share, row.calls, rate(row.flops), rate(row.bytes), row.name)
    rest = rest - row.seconds
  end
  if #rows > ROWS then
    lines[#lines + 1] = ("%10.2f %5.1f%% %29s%d more"):format(1000 * rest, 100 * rest / total, "", #rows - ROWS)
  end
  return table.concat(lines, "\n")
end

---Ends the profile, writes the trace, and prints rank 0's tables. Every rank calls it.
---@param given? { quiet: boolean? } quiet prints nothing
---@return { runs: integer, seconds: number, by_op: ms.profile.Row[], by_line: ms.profile.Row[] } own this rank's
function profile.finish(given)
  local quiet = check.options("profile.finish", given, { quiet = { "boolean" } }).quiet
  local done, path = recording, trace_path
  if not done then
    check.fail "profile.finish: no profile is running; begin one with ms.profile.start(path)"
  end
  ---@cast done ms.profile.Recording
  recording = nil
  core.set_profiler(nil)
  if path then
    local name = '{"ph":"M","pid":%d,"name":"process_name","args":{"name":"rank %d"}}'
    table.insert(done.events, name:format(ms.rank(), ms.rank()))
    local tracks = core.gather_strings(table.concat(done.events, ",\n"), "finishing a profile")
    together("writing a profile", function()
      return ms.rank() == 0 and write_trace(path, tracks) or nil
    end)
  end

  local totals = done.later.runs > 0 and done.later or done.first
  local own = { runs = totals.runs, seconds = totals.seconds }
  own.by_op, own.by_line = ranked(totals.by_op), ranked(totals.by_line)
  if not quiet then
    local runs = check.counted(own.runs, "run")
    local warm = totals == done.later and ", not counting warm-up runs" or ""
    ms.print(("profile of rank 0: %s%s, in %.1f ms\n"):format(runs, warm, 1000 * own.seconds))
    ms.print(tabulate("op", own.by_op, own.seconds) .. "\n\n" .. tabulate("line and scope", own.by_line, own.seconds))
  end
  return own
end

return check.entries(profile)
