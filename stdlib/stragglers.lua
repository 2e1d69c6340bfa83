-- Finds a rank that holds the others up. They wait for it, so a step takes equally long everywhere, and only the time
-- outside waits tells them apart.
local check = require "moonshard.check"
local core = require "moonshard.core"
local ms = require "moonshard.base"

local WINDOW = 20 -- steps
local MARGIN, LEAST_SECONDS = 0.25, 0.01 -- by which a slow rank exceeds its peers
local RECORD = "s4s4dd" -- work, host, and the lower and upper quartiles of its seconds
local NOTICE = "rank %d on %s is slow: it computes for at least %.0f ms a step; ranks with the same work take %.0f ms"

---@class ms.SlowRank
---@field rank integer
---@field host string
---@field seconds number that it exceeds in three steps of four
---@field usual number that its median peer stays below in three steps of four

---@param records string[] of each rank
---@return ms.SlowRank[]
local function find_slow(records)
  local uppers, slow = {}, {}
  for _, record in ipairs(records) do
    local work, _, _, upper = RECORD:unpack(record)
    uppers[work] = uppers[work] or {}
    table.insert(uppers[work], upper)
  end
  for _, list in pairs(uppers) do
    table.sort(list)
  end
  for i, record in ipairs(records) do
    local work, host, lower = RECORD:unpack(record)
    local usual = uppers[work][(#uppers[work] + 1) // 2]
    if lower - usual > math.max(MARGIN * usual, LEAST_SECONDS) then
      slow[#slow + 1] = { rank = i - 1, host = host, seconds = lower, usual = usual }
    end
  end
  return slow
end

---Gives a function for every rank to call after each step, with its own rows if ranks may differ in those. Each 20th
---call lists the slow ranks, and gives a notice of any that were not slow the time before.
---@return fun(rows: integer?): ms.SlowRank[]?
return function()
  local latest, times, total_rows, named = ms.time() - core.waits(), {}, 0, {}
  return check.entry(function(rows)
    total_rows = total_rows + check.argument("timers.watch", "the rows", rows or 0, "integer")
    local now = ms.time() - core.waits()
    times[#times + 1], latest = now - latest, now
    if #times < WINDOW then
      return nil
    end
    table.sort(times)
    local mesh = ms.mesh() -- stages, parts of a sequence and experts need not be even
    local work = ("%d %d %d %d"):format(mesh.pp.rank, mesh.cp.rank, mesh.ep.rank, total_rows)
    local own = RECORD:pack(work, core.host_name(), times[WINDOW // 4 + 1], times[WINDOW - WINDOW // 4])
    local slow, before = find_slow(core.gather_strings(own, "looking for a slow rank")), named
    times, total_rows, named = {}, 0, {}
    for _, found in ipairs(slow) do
      named[found.rank] = true
      if not before[found.rank] then
        core.notice(NOTICE:format(found.rank, found.host, 1e3 * found.seconds, 1e3 * found.usual))
      end
    end
    return slow
  end)
end
