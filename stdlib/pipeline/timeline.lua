-- Adds the communication to a schedule. Every transfer gets a place in one order for the whole pipeline, and each rank
-- follows that order, so sends need no buffering and cannot deadlock.

---What the executor does next. All of these count from 0, and -1 is no box.
---@class ms.Move
---@field kind string an action's, or "send_forward", "recv_forward", "send_backward" or "recv_backward"
---@field stage integer
---@field microbatch integer
---@field frame integer
---@field inbox integer
---@field outbox integer

---Small numbers that are reused as soon as they are given back.
---@return { take: (fun(): integer), give: fun(slot: integer) }
local function new_slots()
  local free, count = {}, 0
  return {
    take = function()
      if #free > 0 then
        return table.remove(free)
      end
      count = count + 1
      return count - 1
    end,
    give = function(slot)
      free[#free + 1] = slot
    end,
  }
end

---Plays the schedule again, now with transfers, each of which waits for a moment at which neither end is in the middle
---of a task. Ranks that wait for one fall into step, where an order from the free-running times would make them wait
---again in every round.
---@param lists ms.Task[][]
local function set_moments(lists)
  local done, free_at, unsent, now = {}, {}, {}, 0
  for r = 1, #lists do
    done[r], free_at[r], unsent[r] = 0, 0, {}
  end
  repeat
    for r, readers in ipairs(unsent) do
      for i = free_at[r] <= now and #readers or 0, 1, -1 do
        if free_at[readers[i].rank + 1] <= now then
          table.remove(readers, i).received = now
        end
      end
    end
    local left = false
    for r, tasks in ipairs(lists) do
      local task = tasks[done[r] + 1]
      if task and free_at[r] <= now and (task.received or not task.source) then
        task.begun, done[r], free_at[r] = now, done[r] + 1, now + task.finish - task.start
        unsent[r][#unsent[r] + 1] = task.reader
      end
      left = left or task ~= nil
    end
    now = now + 1
  until not left
end

---This rank's tasks and transfers, in the pipeline's order.
---@param simulation ms.Simulation
---@param rank integer
---@return { task: ms.Task, transfer: boolean }[] events a transfer's task is its reader
local function order(simulation, rank)
  local events, stages = {}, #simulation.owners
  local function add_transfer(reader)
    if reader and reader.source and reader.source.rank ~= reader.rank then
      -- Even cuts go first, so that transfers at one moment pair off rather than ripple down the pipeline.
      local cut = math.min(reader.stage, reader.source.stage)
      local turn = 2 * (cut % 2 * stages + cut) + (reader.kind == "forward" and 0 or 1)
      events[#events + 1] = { task = reader, transfer = true, time = reader.received, turn = turn }
    end
  end
  for _, task in ipairs(simulation.tasks[rank + 1]) do
    events[#events + 1] = { task = task, time = task.begun, turn = math.huge }
    add_transfer(task)
    add_transfer(task.reader)
  end
  table.sort(events, function(a, b)
    if a.time ~= b.time then
      return a.time < b.time
    end
    return a.turn < b.turn or a.turn == b.turn and a.task.microbatch < b.task.microbatch
  end)
  return events
end

---@param simulation ms.Simulation
---@param rank integer
---@param forward_only? boolean
---@return ms.Move[]
return function(simulation, rank, forward_only)
  if not simulation.tasks[1][1].begun then
    set_moments(simulation.tasks)
  end
  local events = order(simulation, rank)
  local moves, boxes, box_for, frames, frame_of = {}, new_slots(), {}, {}, {}
  for i, event in ipairs(events) do
    local task = event.task
    local move =
      { kind = task.kind, stage = task.stage, microbatch = task.microbatch - 1, frame = 0, inbox = -1, outbox = -1 }
    local direction = task.kind == "forward" and "forward" or "backward"
    if event.transfer and task.rank == rank then
      box_for[task] = boxes.take()
      move.kind, move.inbox = "recv_" .. direction, box_for[task]
    elseif event.transfer then
      move.kind, move.stage, move.outbox = "send_" .. direction, task.source.stage, box_for[task]
      boxes.give(move.outbox)
    else
      local key, reader = task.stage .. " " .. task.microbatch, task.reader
      frames[task.stage] = frames[task.stage] or new_slots()
      frame_of[key] = frame_of[key] or frames[task.stage].take()
      move.frame = frame_of[key]
      if reader then
        box_for[reader] = boxes.take()
        move.outbox = box_for[reader]
      end
      if task.source then
        move.inbox = box_for[task]
        boxes.give(move.inbox)
      end
      if forward_only or task.kind == "backward" or task.kind == "backward_weight" then
        frames[task.stage].give(move.frame)
      end
    end
    moves[i] = move
  end
  return moves
end
