-- Checks a schedule for all ranks before any of them runs it, by playing it with unit costs.
local check = require "moonshard.check"
local core = require "moonshard.core"

local MOST_PASSES = 1 << 20 -- every rank plays the whole schedule, at about 1 KB for each
local KINDS = { "forward", "backward", "backward_input", "backward_weight" }
local COST = { forward = 1, backward = 2, backward_input = 1, backward_weight = 1 }

---One entry of a rank's list: a pass over a stage, or its end of a transfer.
---@class ms.Action
---@field kind string forward, backward, backward_input, backward_weight, or send_ or recv_ before the first two
---@field rank integer
---@field stage integer from 0
---@field microbatch integer from 1
---@field frame integer from 0, as vm/passes/pipeline.h describes
---@field inbox integer likewise; -1 is none
---@field outbox integer
---@field start number
---@field finish number
---@field chunk? integer from 1, in the tasks of `ms.pipeline.simulate`

---How long an action takes. It stands for `count` of its kind and stage.
---@alias ms.Duration fun(action: ms.Action, count: integer): number

---Every rank's actions; see vm/passes/schedule.h.
---@class ms.PipelineActions
---@field add_pass fun(self, rank: integer, kind: string, stage: integer, microbatch: integer)
---@field add_transfers fun(self, forward_only: boolean?, in_series: boolean?)
---@field actions fun(self, rank: integer): ms.Action[]
---@field play fun(self, duration: ms.Duration, alike: integer, starts: number[]?): number[]?, table[]?

---@class ms.Simulation
---@field schedule ms.PipelineActions with no transfers yet
---@field chunks integer[] by stage + 1: which of its rank's it is
---@field owners integer[] by stage + 1
---@field span integer the time that a step takes
---@field idle number the share of it that ranks wait
---@field peaks integer[] by rank + 1: the most microbatches held at once, summed over the chunks

---@class ms.ScheduleShape
---@field size integer
---@field chunks integer
---@field microbatches integer
---@field forward_only? boolean

---@param kind string
---@param microbatch integer
---@param chunk integer
---@param shape ms.ScheduleShape
---@return string
local function describe(kind, microbatch, chunk, shape)
  return ("%s %d%s"):format(kind, microbatch, shape.chunks > 1 and " of chunk " .. chunk or "")
end

---@param value any
---@param first integer
---@param last integer
---@return boolean
local function within(value, first, last)
  return math.type(value) == "integer" and first <= value and value <= last
end

---@param owner any
---@param shape ms.ScheduleShape
---@param fail fun(format: string, ...)
---@return integer[] owners
---@return integer[][] stages by rank + 1 and chunk
local function read_owners(owner, shape, fail)
  if owner ~= nil and type(owner) ~= "function" then
    fail("its second result must be a function from a stage to its rank, not %s", check.describe(owner))
  end
  local owners, stages = {}, {}
  for rank = 1, shape.size do
    stages[rank] = {}
  end
  for stage = 0, shape.size * shape.chunks - 1 do
    local rank = stage % shape.size
    if owner then
      rank = owner(stage)
    end
    if not within(rank, 0, shape.size - 1) then
      fail("stage %d is given to %s; the ranks are 0 to %d", stage, check.describe(rank), shape.size - 1)
    elseif #stages[rank + 1] == shape.chunks then
      fail("rank %d is given more than chunks = %d stages", rank, shape.chunks)
    end
    owners[stage + 1] = rank
    table.insert(stages[rank + 1], stage)
  end
  return owners, stages
end

-- What each kind of pass needs to have happened last to its microbatch on its stage.
local FOLLOWS =
  { forward = "nothing", backward = "forward", backward_input = "forward", backward_weight = "backward_input" }
local ENDS = { backward = true, backward_weight = true }

---@param written any
---@param shape ms.ScheduleShape
---@return string? mistake
local function find_mistake(written, shape)
  if type(written) ~= "table" or type(written[1]) ~= "string" then
    return ('is %s; write it as { "forward", microbatch, chunk }'):format(check.describe(written))
  elseif not FOLLOWS[written[1]] then
    return ("is '%s'%s"):format(written[1], check.nearest(written[1], KINDS, "; use " .. table.concat(KINDS, ", ")))
  elseif not within(written[2], 1, shape.microbatches) then
    return ("has %s as its microbatch; they are 1 to %d"):format(check.describe(written[2]), shape.microbatches)
  elseif written[3] and not within(written[3], 1, shape.chunks) then
    return ("has %s as its chunk; they are 1 to %d"):format(check.describe(written[3]), shape.chunks)
  end
end

---@param latest table<integer, string>[] by chunk and microbatch: the kind of its last pass
---@param shape ms.ScheduleShape
---@return string? pass the first that is missing
local function find_missing(latest, shape)
  local NEXT = { nothing = "forward", backward_input = "backward_weight" }
  if not shape.forward_only then
    NEXT.forward = "backward"
  end
  for chunk, kinds in ipairs(latest) do
    for microbatch = 1, shape.microbatches do
      local kind = NEXT[kinds[microbatch] or "nothing"]
      if kind then
        return describe(kind, microbatch, chunk, shape)
      end
    end
  end
end

---Adds one rank's passes, each of which must happen once and in a possible order.
---@param schedule ms.PipelineActions
---@param list any what the schedule returned
---@param rank integer
---@param stages integer[]
---@param shape ms.ScheduleShape
---@param fail fun(format: string, ...)
---@return integer peak
local function add_passes(schedule, list, rank, stages, shape, fail)
  if type(list) ~= "table" then
    fail("it returned %s for rank %d, not a list of actions", check.describe(list), rank)
  end
  local latest, live, peak = {}, 0, 0
  for chunk = 1, shape.chunks do
    latest[chunk] = {}
  end
  for i, written in ipairs(list) do
    local mistake = find_mistake(written, shape)
    if mistake then
      fail("action %d of rank %d %s", i, rank, mistake)
    end
    local kind, microbatch, chunk = written[1], written[2], written[3] or 1
    local before = latest[chunk][microbatch]
    if (before or "nothing") ~= FOLLOWS[kind] then
      local cause = before and "after its " .. before or "before its forward"
      local rule = "each microbatch takes forward, then backward or backward_input and backward_weight"
      fail("rank %d has %s %s; %s", rank, describe(kind, microbatch, chunk, shape), cause, rule)
    end
    latest[chunk][microbatch] = kind
    schedule:add_pass(rank, kind, stages[chunk], microbatch)
    if kind == "forward" then
      live = live + 1
      peak = math.max(peak, live)
    elseif ENDS[kind] then
      live = live - 1
    end
  end
  local missing = find_missing(latest, shape)
  if missing then
    fail("rank %d has no %s", rank, missing)
  end
  return peak
end

---@param circle { action: ms.Action, awaited: ms.Action }[]
---@param chunks integer[] by stage + 1
---@param shape ms.ScheduleShape
---@return string
local function describe_circle(circle, chunks, shape)
  local function name(pass)
    return describe(pass.kind, pass.microbatch, chunks[pass.stage + 1], shape)
  end
  local waits = {}
  for i, wait in ipairs(circle) do
    local format = "rank %d, at %s, waits for rank %d's %s"
    waits[i] = format:format(wait.action.rank, name(wait.action), wait.awaited.rank, name(wait.awaited))
  end
  return table.concat(waits, "; ")
end

---@param pass ms.Action
---@return integer
local function unit_cost(pass)
  return COST[pass.kind]
end

---Calls `schedule` for every rank, and raises an error if the ranks could not carry it out.
---@param schedule ms.PipelineSchedule
---@param shape ms.ScheduleShape
---@return ms.Simulation
return function(schedule, shape)
  local function fail(format, ...)
    local defined = debug.getinfo and debug.getinfo(schedule, "S") -- a restricted interpreter has none
    local place = defined and (" (%s:%d)"):format(defined.short_src, defined.linedefined) or ""
    local title = "the schedule%s, for %d microbatches on pp = %d: "
    check.fail(title .. format, place, shape.microbatches, shape.size, ...)
  end
  local stage_count = shape.size * shape.chunks
  if shape.microbatches > MOST_PASSES // stage_count then
    local message = "%d microbatches x %d stages is above the limit of %d; use larger microbatches"
    check.fail(message, shape.microbatches, stage_count, MOST_PASSES)
  end
  local made, peaks, chunks, owners = core.new_schedule(shape.size, stage_count, shape.microbatches), {}, {}, nil
  for rank = 0, shape.size - 1 do
    local list, owner =
      schedule { rank = rank, size = shape.size, chunks = shape.chunks, microbatches = shape.microbatches }
    local its_owners, stages = read_owners(owner, shape, fail)
    owners = owners or its_owners
    if table.concat(its_owners, " ") ~= table.concat(owners, " ") then
      fail("ranks 0 and %d disagree on who owns the stages", rank)
    end
    peaks[rank + 1] = add_passes(made, list, rank, stages[rank + 1], shape, fail)
    for chunk, stage in ipairs(stages[rank + 1]) do
      chunks[stage + 1] = chunk
    end
  end
  local ends, circle = made:play(unit_cost, shape.microbatches)
  if not ends then
    fail("it deadlocks: %s", describe_circle(circle, chunks, shape))
  end
  local span = math.floor(math.max(table.unpack(ends)))
  local busy = shape.chunks * shape.microbatches * (shape.forward_only and 1 or 3)
  return { schedule = made, chunks = chunks, owners = owners, span = span, idle = 1 - busy / span, peaks = peaks }
end
