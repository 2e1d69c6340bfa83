-- Checks a schedule for all ranks before any of them runs it, by playing it with unit costs.
local check = require "moonshard.check"

local MOST_PASSES = 1 << 20 -- every rank plays the whole schedule, at about 1 KB for each
local KINDS = { "forward", "backward", "backward_input", "backward_weight" }
local COST = { forward = 1, backward = 2, backward_input = 1, backward_weight = 1 }

---An action, once checked.
---@class ms.Task
---@field kind string
---@field microbatch integer from 1
---@field chunk integer from 1
---@field stage integer from 0
---@field rank integer
---@field start integer
---@field finish integer
---@field source? ms.Task the neighbouring stage's task whose result it reads
---@field reader? ms.Task the one that reads its own
---@field received? integer when its source's result comes, once transfers have to wait for both ends
---@field begun? integer when it then starts

---@class ms.Simulation
---@field tasks ms.Task[][] by rank + 1
---@field owners integer[] by stage + 1
---@field span integer the time that a step takes
---@field idle number the share of it that ranks wait
---@field peaks integer[] by rank + 1: the most microbatches held at once, summed over the chunks

---@class ms.ScheduleShape
---@field size integer
---@field chunks integer
---@field microbatches integer
---@field forward_only? boolean

---@param task { kind: string, microbatch: integer, chunk: integer }
---@param chunks integer
---@return string
local function describe(task, chunks)
  return ("%s %d%s"):format(task.kind, task.microbatch, chunks > 1 and " of chunk " .. task.chunk or "")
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

---@param action any
---@param where string
---@param shape ms.ScheduleShape
---@param fail fun(format: string, ...)
local function check_action(action, where, shape, fail)
  if type(action) ~= "table" or type(action[1]) ~= "string" then
    fail('%s is %s; write it as { "forward", microbatch, chunk }', where, check.describe(action))
  elseif not COST[action[1]] then
    fail("%s is '%s'%s", where, action[1], check.nearest(action[1], KINDS, "; use " .. table.concat(KINDS, ", ")))
  elseif not within(action[2], 1, shape.microbatches) then
    fail("%s has %s as its microbatch; they are 1 to %d", where, check.describe(action[2]), shape.microbatches)
  elseif not within(action[3] or 1, 1, shape.chunks) then
    fail("%s has %s as its chunk; they are 1 to %d", where, check.describe(action[3]), shape.chunks)
  end
end

-- What each kind of action needs to have happened last to its microbatch on its stage.
local FOLLOWS =
  { forward = "nothing", backward = "forward", backward_input = "forward", backward_weight = "backward_input" }
local ENDS = { backward = true, backward_weight = true }

---One rank's tasks, each of which happens once and in a possible order.
---@param actions any
---@param rank integer
---@param stages integer[]
---@param shape ms.ScheduleShape
---@param fail fun(format: string, ...)
---@return ms.Task[] tasks
---@return integer peak
local function read_actions(actions, rank, stages, shape, fail)
  if type(actions) ~= "table" then
    fail("it returned %s for rank %d, not a list of actions", check.describe(actions), rank)
  end
  local tasks, latest, live, peak = {}, {}, 0, 0
  for i, action in ipairs(actions) do
    check_action(action, ("action %d of rank %d"):format(i, rank), shape, fail)
    local task = { kind = action[1], microbatch = action[2], chunk = action[3] or 1, rank = rank }
    local key = (task.chunk - 1) * shape.microbatches + task.microbatch
    if (latest[key] or "nothing") ~= FOLLOWS[task.kind] then
      local cause = latest[key] and "after its " .. latest[key] or "before its forward"
      local rule = "each microbatch takes forward, then backward or backward_input and backward_weight"
      fail("rank %d has %s %s; %s", rank, describe(task, shape.chunks), cause, rule)
    end
    task.stage, latest[key], tasks[i] = stages[task.chunk], task.kind, task
    live = live + (task.kind == "forward" and 1 or ENDS[task.kind] and -1 or 0)
    peak = math.max(peak, live)
  end
  for key = 1, shape.chunks * shape.microbatches do
    if not (ENDS[latest[key]] or shape.forward_only and latest[key]) then
      local kind = ({ forward = "backward", backward_input = "backward_weight" })[latest[key]] or "forward"
      local microbatch, chunk = (key - 1) % shape.microbatches + 1, (key - 1) // shape.microbatches + 1
      fail("rank %d has no %s", rank, describe({ kind = kind, microbatch = microbatch, chunk = chunk }, shape.chunks))
    end
  end
  return tasks, peak
end

---Points each task at the neighbour's task that it waits for.
---@param lists ms.Task[][]
---@param microbatches integer
local function link(lists, microbatches)
  local forwards, backwards = {}, {}
  for _, tasks in ipairs(lists) do
    for _, task in ipairs(tasks) do
      local made = task.kind == "forward" and forwards or task.kind ~= "backward_weight" and backwards or {}
      made[task.stage * microbatches + task.microbatch] = task
    end
  end
  for _, tasks in ipairs(lists) do
    for _, task in ipairs(tasks) do
      if task.kind == "forward" then
        task.source = forwards[(task.stage - 1) * microbatches + task.microbatch]
      elseif task.kind ~= "backward_weight" then
        task.source = backwards[(task.stage + 1) * microbatches + task.microbatch]
      end
      if task.source then
        task.source.reader = task
      end
    end
  end
end

---@param lists ms.Task[][]
---@param done integer[] by rank + 1: how many of its tasks could run
---@param stuck integer a rank + 1 that has tasks left
---@param chunks integer
---@return string
local function describe_cycle(lists, done, stuck, chunks)
  local seen, waits = {}, {}
  while not seen[stuck] do
    local task = lists[stuck][done[stuck] + 1]
    local source = task.source --[[@as ms.Task]]
    local wait = "rank %d, at %s, waits for rank %d's %s"
    waits[#waits + 1] = wait:format(task.rank, describe(task, chunks), source.rank, describe(source, chunks))
    seen[stuck], stuck = #waits, source.rank + 1
  end
  return table.concat(waits, "; ", seen[stuck])
end

---Gives each task its times.
---@param lists ms.Task[][]
---@param chunks integer
---@param fail fun(format: string, ...)
---@return integer span
---@return integer busy
local function play(lists, chunks, fail)
  local done, clock, busy = {}, {}, 0
  for r = 1, #lists do
    done[r], clock[r] = 0, 0
  end
  repeat
    local moved, stuck = false, nil
    for r, tasks in ipairs(lists) do
      local task = tasks[done[r] + 1]
      while task and (not task.source or task.source.finish) do
        task.start = math.max(clock[r], task.source and task.source.finish or 0)
        task.finish = task.start + COST[task.kind]
        done[r], clock[r], busy, moved = done[r] + 1, task.finish, busy + COST[task.kind], true
        task = tasks[done[r] + 1]
      end
      stuck = stuck or task and r
    end
    if stuck and not moved then
      fail("it deadlocks: %s", describe_cycle(lists, done, stuck, chunks))
    end
  until not stuck
  return math.max(table.unpack(clock)), busy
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
    local message = "%d microbatches on %d stages pass the limit of %d for their product; use larger microbatches"
    check.fail(message, shape.microbatches, stage_count, MOST_PASSES)
  end
  local lists, peaks, owners, stages = {}, {}, nil, nil
  for rank = 0, shape.size - 1 do
    local actions, owner =
      schedule { rank = rank, size = shape.size, chunks = shape.chunks, microbatches = shape.microbatches }
    local its_owners, its_stages = read_owners(owner, shape, fail)
    owners, stages = owners or its_owners, stages or its_stages
    if table.concat(its_owners, " ") ~= table.concat(owners, " ") then
      fail("ranks 0 and %d disagree on who owns the stages", rank)
    end
    lists[rank + 1], peaks[rank + 1] = read_actions(actions, rank, stages[rank + 1], shape, fail)
  end
  link(lists, shape.microbatches)
  local span, busy = play(lists, shape.chunks, fail)
  return { tasks = lists, owners = owners, span = span, idle = 1 - busy / (span * shape.size), peaks = peaks }
end
