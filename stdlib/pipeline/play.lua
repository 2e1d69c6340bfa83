-- Plays every rank's actions against a clock. The check of a schedule, the order of its transfers and a plan's step
-- all come from here.
--
-- No rank gets past a transfer until its other end has come to it, so what plays to the end cannot deadlock even where
-- a start blocks. The clocks do not stop for it, though: a rank's transfers run beside its passes, one after another.

---A pass over a stage, or a transfer between two passes, which is in the lists of both of their ranks.
---@class ms.Action
---@field kind "forward"|"backward"|"backward_input"|"backward_weight"|"transfer"
---@field start number
---@field finish number
---@field source? ms.Action the neighbouring stage's pass whose result it reads or carries
---@field reader? ms.Action the pass that reads its own result, or what it carries
---@field microbatch integer from 1. Only passes have this field and the rest
---@field chunk integer from 1
---@field stage integer from 0
---@field rank integer
---@field frame integer from 0, as vm/passes/pipeline.h describes
---@field inbox integer likewise; -1 is none
---@field outbox integer
---@field arrival? ms.Action the transfer that fills its inbox
---@field departure? ms.Action the one that has to empty its outbox first
---@field held? integer in a plan: bytes of the frames in use

---@class ms.Player one rank
---@field actions ms.Action[]
---@field at integer the next of them
---@field clock number when its last pass ends
---@field link number when its last transfer does

---@class ms.Playback
---@field players ms.Player[] by rank + 1
---@field duration fun(action: ms.Action): number
---@field latency number

---@param playback ms.Playback
---@param player ms.Player
---@param pass ms.Action
---@return integer? awaited the rank that has to go on first
local function run_pass(playback, player, pass)
  local start, input, departure = player.clock, pass.arrival or pass.source, pass.departure
  if input then
    local ready = input.finish
    if not ready then
      return pass.source.rank
    elseif input.rank ~= pass.rank then
      ready = ready + playback.latency
    end
    start = ready > start and ready or start
  end
  if departure and departure.finish > start then
    start = departure.finish
  end
  local finish = start + playback.duration(pass)
  pass.start, pass.finish, player.at, player.clock = start, finish, player.at + 1, finish
end

---@param playback ms.Playback
---@param transfer ms.Action
---@return integer? awaited likewise
local function run_transfer(playback, transfer)
  local from, to = transfer.source.rank, transfer.reader.rank
  local sender, receiver = playback.players[from + 1], playback.players[to + 1]
  if sender.actions[sender.at] ~= transfer or not transfer.source.finish then
    return from
  elseif receiver.actions[receiver.at] ~= transfer then
    return to
  end
  local start = math.max(sender.clock, sender.link, receiver.clock, receiver.link)
  local finish = start + playback.duration(transfer)
  transfer.start, transfer.finish = start, finish
  sender.at, sender.link, receiver.at, receiver.link = sender.at + 1, finish, receiver.at + 1, finish
end

---@param playback ms.Playback
---@param player ms.Player
---@return integer? awaited nil once it has no action left
local function advance(playback, player)
  local action, awaited = player.actions[player.at], nil
  while action and not awaited do
    if action.kind == "transfer" then
      awaited = run_transfer(playback, action)
    else
      awaited = run_pass(playback, player, action)
    end
    action = player.actions[player.at]
  end
  return awaited
end

---@class ms.Wait
---@field rank integer
---@field action ms.Action that it cannot carry out
---@field awaited integer the rank that it waits for

---@param playback ms.Playback in which no rank can go on
---@param rank integer one that has actions left
---@return ms.Wait[]
local function find_cycle(playback, rank)
  local waits, place = {}, {}
  while not place[rank] do
    local player = playback.players[rank + 1]
    local awaited = advance(playback, player) or rank
    waits[#waits + 1] = { rank = rank, action = player.actions[player.at], awaited = awaited }
    place[rank], rank = #waits, awaited
  end
  return table.move(waits, place[rank], #waits, 1, {})
end

---@class ms.PlayOptions
---@field starts? number[] by rank + 1: when it begins
---@field latency? number for lists without transfers: the time that a result takes to reach another rank

---Sets each action's start and finish.
---@param lists ms.Action[][] by rank + 1
---@param duration fun(action: ms.Action): number
---@param options? ms.PlayOptions
---@return ms.Wait[]? cycle nil unless they deadlock
return function(lists, duration, options)
  options = options or {}
  local players, starts = {}, options.starts or {}
  for r, actions in ipairs(lists) do
    players[r] = { actions = actions, at = 1, clock = starts[r] or 0, link = 0 }
    for i = 1, #actions do
      actions[i].finish = nil
    end
  end
  local playback = { players = players, duration = duration, latency = options.latency or 0 }
  repeat
    local moved, waiting = false, nil
    for r = 1, #players do
      local player = players[r]
      local before = player.at
      if advance(playback, player) then
        waiting = waiting or r - 1
      end
      moved = moved or player.at > before
    end
    if waiting and not moved then
      return find_cycle(playback, waiting)
    end
  until not waiting
end
