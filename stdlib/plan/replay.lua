-- Plays a step of an outline against the clock, as the executor would: every rank follows its own moves, and a transfer
-- holds both of its ends until it is done.
local Costs = require "moonshard.plan.costs"
local mesh = require "moonshard.mesh"

local BEFORE, AFTER = -1, -2
local PARTS = { forward = { 0 }, backward = { 1, 2 }, backward_input = { 1 }, backward_weight = { 2 } }

---@class ms.plan.Span
---@field kind string an action's, "transfer", "update", or "before" or "after" the microbatches
---@field start number
---@field finish number
---@field microbatch? integer from 1
---@field stage? integer
---@field held? integer bytes of the frames in use

---@class ms.plan.Track one pipeline rank's step
---@field rank ms.plan.Rank
---@field spans ms.plan.Span[]
---@field clock number
---@field busy number in its passes
---@field traffic table<string, { ring: string, kind: string, calls: integer, bytes: integer }>
---@field parts table<integer, ms.OpCost[]>
---@field times table<integer, number> those of parts, by part and rows
---@field done integer moves
---@field held integer

---@param track ms.plan.Track
---@param ring string
---@param kind string
---@param calls integer
---@param bytes integer
local function count(track, ring, kind, calls, bytes)
  local key = ring .. " " .. kind
  local row = track.traffic[key] or { ring = ring, kind = kind, calls = 0, bytes = 0 }
  track.traffic[key], row.calls, row.bytes = row, row.calls + calls, row.bytes + bytes
end

---@param track ms.plan.Track
---@param ops ms.OpCost[]
local function count_ops(track, ops)
  local summary = track.rank.summary
  for _, op in ipairs(ops) do
    if op.ring_id then
      local calls = op.part >= 0 and summary.microbatches or 1
      local bytes = op.batched_bytes > 0 and op.payload // summary.micro_rows * summary.rows or op.payload * calls
      count(track, mesh.ring_name(op.ring_id), op.type, calls, bytes)
    end
  end
end

---@param rank ms.plan.Rank
---@return ms.plan.Track
local function new_track(rank)
  local track = { rank = rank, spans = {}, traffic = {}, parts = {}, times = {} }
  track.clock, track.busy, track.done, track.held = 0, 0, 0, 0
  for _, op in ipairs(rank.ops) do
    track.parts[op.part] = track.parts[op.part] or {}
    table.insert(track.parts[op.part], op)
  end
  count_ops(track, rank.ops)
  count_ops(track, rank.update.ops)
  for _, call in ipairs(rank.update.calls) do
    count(track, call.ring, call.kind, 1, call.bytes)
  end
  return track
end

---@param track ms.plan.Track
---@param costs ms.plan.Costs
---@param part integer
---@param microbatch? integer from 0
---@param backward? boolean only the ops that are, or are not
---@return number seconds
local function time_of(track, costs, part, microbatch, backward)
  local summary = track.rank.summary
  local full = math.max(summary.micro_rows, 1)
  local rows = microbatch and math.max(math.min(summary.rows - microbatch * full, full), 0) or full
  local key = (part * 3 + (backward and 2 or backward == false and 1 or 0)) * (full + 1) + rows
  if not track.times[key] then
    local seconds = 0
    for _, op in ipairs(track.parts[part] or {}) do
      seconds = seconds + ((backward == nil or op.backward == backward) and costs:op(op, rows / full) or 0)
    end
    track.times[key] = seconds
  end
  return track.times[key]
end

---@param track ms.plan.Track
---@param span table its kind, and any microbatch and stage
---@param seconds number
local function spend(track, span, seconds)
  span.start, span.finish, span.held = track.clock, track.clock + seconds, track.held
  track.spans[#track.spans + 1], track.clock = span, span.finish
  track.busy = track.busy + (PARTS[span.kind] and seconds or 0)
end

---With one microbatch and no pipeline, all ops run once, in the part before the loop.
---@param track ms.plan.Track
---@param costs ms.plan.Costs
local function play_alone(track, costs)
  local part = track.parts[0] and 0 or BEFORE
  if part == 0 then
    spend(track, { kind = "before" }, time_of(track, costs, BEFORE))
  end
  for m = 0, track.rank.summary.microbatches - 1 do
    spend(track, { kind = "forward", microbatch = m + 1, stage = 0 }, time_of(track, costs, part, m, false))
    spend(track, { kind = "backward", microbatch = m + 1, stage = 0 }, time_of(track, costs, part, m, true))
  end
end

---@param track ms.plan.Track
---@param costs ms.plan.Costs
---@param move ms.Move
---@param training boolean
local function pass(track, costs, move, training)
  local seconds, frame = 0, track.rank.summary.frame_bytes[move.stage + 1]
  for _, part in ipairs(PARTS[move.kind]) do
    seconds = seconds + time_of(track, costs, 3 * move.stage + part, move.microbatch)
  end
  track.held = track.held + (move.kind == "forward" and frame or 0)
  spend(track, { kind = move.kind, microbatch = move.microbatch + 1, stage = move.stage }, seconds)
  track.held = track.held - ((move.kind == "backward" or move.kind == "backward_weight" or not training) and frame or 0)
end

---Carries out a send, if its receiver has come to it.
---@param tracks ms.plan.Track[]
---@param costs ms.plan.Costs
---@param owners integer[]
---@param move ms.Move
---@return boolean done
local function send(tracks, costs, owners, move)
  local back = move.kind == "send_backward"
  local stage = move.stage + (back and -1 or 1)
  local from, to = owners[move.stage + 1], owners[stage + 1]
  local sender, receiver = tracks[from + 1], tracks[to + 1]
  local waiting = receiver.rank.moves[receiver.done + 1]
  local kind = back and "recv_backward" or "recv_forward"
  if waiting.kind ~= kind or waiting.stage ~= stage or waiting.microbatch ~= move.microbatch then
    return false
  end
  local bytes = sender.rank.summary.box_bytes[2 * math.min(stage, move.stage) + (back and 2 or 1)]
  local start = math.max(sender.clock, receiver.clock)
  for _, track in ipairs(bytes > 0 and { sender, receiver } or {}) do
    track.clock = start
    spend(track, { kind = "transfer" }, costs:transfer(from, to, bytes))
    count(track, "pp", track == sender and "send" or "recv", 1, bytes)
  end
  receiver.done = receiver.done + 1
  return true
end

---@param tracks ms.plan.Track[]
---@param costs ms.plan.Costs
---@param owners integer[]
---@param training boolean
local function play_pipeline(tracks, costs, owners, training)
  for _, track in ipairs(tracks) do
    spend(track, { kind = "before" }, time_of(track, costs, BEFORE))
  end
  repeat
    local moved = false
    for _, track in ipairs(tracks) do
      local move = track.rank.moves[track.done + 1]
      while move and (PARTS[move.kind] or move.kind:find "^send" and send(tracks, costs, owners, move)) do
        if PARTS[move.kind] then
          pass(track, costs, move, training)
        end
        track.done, moved = track.done + 1, true
        move = track.rank.moves[track.done + 1]
      end
    end
  until not moved
end

---@param outline ms.plan.Outline
---@param hardware ms.plan.Hardware
---@param training boolean
---@return ms.plan.Track[] tracks
---@return number seconds of the step
---@return number passes seconds, until the last pass has ended
return function(outline, hardware, training)
  local costs, tracks, passes, seconds = Costs.new(hardware, outline.layout), {}, 0, 0
  for r, rank in ipairs(outline.ranks) do
    tracks[r] = new_track(rank)
  end
  if #tracks == 1 then
    play_alone(tracks[1], costs)
  else
    play_pipeline(tracks, costs, outline.owners, training)
  end
  for _, track in ipairs(tracks) do
    passes = math.max(passes, track.clock)
  end
  for _, track in ipairs(tracks) do
    local backward = 0
    for _, span in ipairs(track.spans) do
      local is_last = span.microbatch == track.rank.summary.microbatches and span.kind ~= "forward"
      backward = backward + (is_last and span.finish - span.start or 0)
    end
    backward = backward + passes - track.clock -- its sums go on while it waits for the others
    track.clock = passes -- for the loss, which every rank gets
    spend(track, { kind = "after" }, time_of(track, costs, AFTER))
    spend(track, { kind = "update" }, costs:update(track.rank.update, backward))
    seconds = math.max(seconds, track.clock)
  end
  return tracks, seconds, passes
end
