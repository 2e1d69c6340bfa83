-- Adds the transfers to a schedule that has been checked, and gives each pass its boxes and its frame.
--
-- All the actions of a pipeline get one order, and each rank keeps its own in that order, so they cannot deadlock.
-- Passes are in the order in which they end, and a transfer follows its source. A send thus starts as soon as its box
-- is full, and its receive before the pass that the receiver is in at that moment.
local check = require "moonshard.check"
local play = require "moonshard.pipeline.play"

-- The order comes from these times. With free transfers, neighbours would end their passes together, and a receive
-- would start only after the pass that could have hidden it.
local TICKS = { forward = 16, backward = 32, backward_input = 16, backward_weight = 16, transfer = 1 }
local OUTBOXES = 2 -- that take turns, so that a pass can fill one while the other is sent

---@param pass ms.Action
---@return boolean
local function sends(pass)
  return pass.reader ~= nil and pass.reader.rank ~= pass.rank
end

---@param action ms.Action
---@return integer
local function ticks(action)
  return TICKS[action.kind]
end

---@param lists ms.Action[][] of passes
---@return table<integer, ms.Action[]> endings the passes that end at each tick, if any do
---@return integer last
local function by_finish(lists)
  local endings, last = {}, 0
  play(lists, ticks, { latency = TICKS.transfer })
  for _, passes in ipairs(lists) do
    for i = 1, #passes do
      local pass = passes[i]
      local ending = endings[pass.finish]
      if ending then
        ending[#ending + 1] = pass
      else
        endings[pass.finish] = { pass }
      end
    end
    last = math.max(last, passes[#passes].finish)
  end
  return endings, last
end

---@param lists ms.Action[][]
---@param rank integer
---@param action ms.Action
local function append(lists, rank, action)
  local actions = lists[rank + 1]
  actions[#actions + 1] = action
end

---@param lists ms.Action[][]
---@param source ms.Action
local function append_transfer(lists, source)
  local reader = source.reader --[[@as ms.Action]]
  reader.arrival = { kind = "transfer", source = source, reader = reader, start = 0, finish = 0 }
  append(lists, source.rank, reader.arrival)
  append(lists, reader.rank, reader.arrival)
end

---@param lists ms.Action[][]
---@param passes ms.Action[] that end at one moment
local function append_moment(lists, passes)
  for i = 1, #passes do
    append(lists, passes[i].rank, passes[i])
  end
  -- Even cuts go first, so that transfers at one moment pair off rather than ripple down the pipeline.
  for parity = 0, 1 do
    for i = 1, #passes do
      local pass = passes[i]
      if sends(pass) and (pass.stage + pass.reader.stage) // 2 % 2 == parity then
        append_transfer(lists, pass)
      end
    end
  end
end

---Small numbers that are used again as soon as they are given back.
---@class ms.Slots
---@field count integer
---@field [integer] integer the free ones

---@param slots ms.Slots
---@return integer
local function take(slots)
  if #slots > 0 then
    return table.remove(slots)
  end
  slots.count = slots.count + 1
  return slots.count - 1
end

---Outboxes never become inboxes, so a receive never has to wait for a send.
---@param actions ms.Action[]
---@param rank integer
local function assign_boxes(actions, rank)
  local boxes, senders = { count = 0 }, {}
  for i = 1, #actions do
    local action = actions[i]
    if action.kind == "transfer" then
      if action.reader.rank == rank then
        action.reader.inbox = take(boxes)
      end
    else
      local earlier = senders[#senders + 1 - OUTBOXES]
      if sends(action) and earlier then
        senders[#senders + 1], action.outbox, action.departure = action, earlier.outbox, earlier.reader.arrival
      elseif sends(action) then
        senders[#senders + 1], action.outbox = action, take(boxes)
      elseif action.reader then
        action.outbox = take(boxes)
        action.reader.inbox = action.outbox
      end
      if action.source then
        boxes[#boxes + 1] = action.inbox
      end
    end
  end
end

---@param passes ms.Action[] one rank's
---@param forward_only? boolean
local function assign_frames(passes, forward_only)
  local chunks = {}
  for i = 1, #passes do
    local pass = passes[i]
    chunks[pass.chunk] = chunks[pass.chunk] or { slots = { count = 0 }, frames = {} }
    local slots, frames = chunks[pass.chunk].slots, chunks[pass.chunk].frames
    if pass.kind == "forward" then
      frames[pass.microbatch] = take(slots)
    end
    pass.frame = frames[pass.microbatch]
    if forward_only or pass.kind == "backward" or pass.kind == "backward_weight" then
      slots[#slots + 1] = pass.frame
    end
  end
end

---@param passes ms.Action[][] by rank + 1. Their times change
---@param forward_only? boolean
---@return ms.Action[][] lists each rank's passes and transfers
return function(passes, forward_only)
  local lists, endings, last = {}, by_finish(passes)
  for r = 1, #passes do
    lists[r] = {}
  end
  for tick = 1, last do
    if endings[tick] then
      append_moment(lists, endings[tick])
    end
  end
  for r, actions in ipairs(lists) do
    assign_boxes(actions, r - 1)
    assign_frames(passes[r], forward_only)
  end
  local cycle = play(lists, ticks)
  if cycle then
    check.fail("the schedule's transfers deadlock: rank %d waits for rank %d", cycle[1].rank, cycle[1].awaited)
  end
  return lists
end
