-- Plays a step of an outline against the clock, as the executor would, and counts its traffic.
local Costs = require "moonshard.plan.costs"
local mesh = require "moonshard.mesh"
local play = require "moonshard.pipeline.play"

local BEFORE, AFTER = -1, -2
local PARTS = { forward = { 0 }, backward = { 1, 2 }, backward_input = { 1 }, backward_weight = { 2 } } -- of a stage

---@class ms.plan.Span
---@field kind string an action's, "update", or "before" or "after" the microbatches
---@field start number
---@field finish number
---@field microbatch? integer from 1
---@field stage? integer
---@field held? integer bytes of the frames in use

---@class ms.plan.Track one pipeline rank's step
---@field rank ms.plan.Rank
---@field spans ms.plan.Span[]
---@field arrivals ms.Action[] the transfers that it receives
---@field clock number
---@field busy number in its passes
---@field traffic table<string, { ring: string, kind: string, calls: integer, bytes: integer }>
---@field parts table<integer, ms.OpCost[]>
---@field times table<integer, table<integer, ms.plan.PartTime>> by part, then by rows

---@alias ms.plan.PartTime { forward: number, backward: number, all: number } seconds in its ops of each kind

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
      local bytes = op.payload * calls
      if op.batched_bytes > 0 then
        bytes = op.payload // summary.micro_rows * summary.rows
      end
      count(track, mesh.ring_name(op.ring_id), op.type, calls, bytes)
    end
  end
end

---@param rank ms.plan.Rank
---@return ms.plan.Track
local function new_track(rank)
  local track = { rank = rank, spans = {}, arrivals = {}, traffic = {}, parts = {}, times = {}, clock = 0, busy = 0 }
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

---The last microbatches may be short or empty.
---@param summary ms.JobSummary
---@param microbatch integer from 1
---@return integer
local function rows_of(summary, microbatch)
  local left = summary.rows - (microbatch - 1) * summary.micro_rows
  return math.max(math.min(left, summary.micro_rows), 0)
end

---@param track ms.plan.Track
---@param costs ms.plan.Costs
---@param part integer
---@param rows integer
---@return ms.plan.PartTime
local function time_of(track, costs, part, rows)
  track.times[part] = track.times[part] or {}
  if not track.times[part][rows] then
    local ops, full = track.parts[part] or {}, track.rank.summary.micro_rows
    local time = { forward = 0, backward = 0, all = 0 }
    for i, seconds in ipairs(costs:sequence(ops, full > 0 and rows / full or 1)) do
      local kind = ops[i].backward and "backward" or "forward"
      time[kind], time.all = time[kind] + seconds, time.all + seconds
    end
    track.times[part][rows] = time
  end
  return track.times[part][rows]
end

---@param track ms.plan.Track
---@param span table its kind, and any microbatch and stage
---@param seconds number
local function spend(track, span, seconds)
  span.start, span.finish, span.held = track.clock, track.clock + seconds, 0
  track.spans[#track.spans + 1], track.clock = span, span.finish
end

---@param track ms.plan.Track
---@param costs ms.plan.Costs
---@param kind "before"|"after"
local function play_outside_loop(track, costs, kind)
  local part = kind == "before" and BEFORE or AFTER
  spend(track, { kind = kind }, time_of(track, costs, part, track.rank.summary.micro_rows).all)
end

---With one microbatch and no pipeline, all ops run once, in the part before the loop.
---@param track ms.plan.Track
---@param costs ms.plan.Costs
local function play_alone(track, costs)
  local summary, part = track.rank.summary, BEFORE
  if track.parts[0] then
    play_outside_loop(track, costs, "before")
    part = 0
  end
  for m = 1, summary.microbatches do
    local time = time_of(track, costs, part, rows_of(summary, m))
    spend(track, { kind = "forward", microbatch = m, stage = 0 }, time.forward)
    spend(track, { kind = "backward", microbatch = m, stage = 0 }, time.backward)
    track.busy = track.busy + time.all
  end
end

---@param track ms.plan.Track
---@param costs ms.plan.Costs
---@param pass ms.Action
---@return number seconds
local function pass_time(track, costs, pass)
  local seconds, parts, rows = 0, PARTS[pass.kind], rows_of(track.rank.summary, pass.microbatch)
  for i = 1, #parts do
    seconds = seconds + time_of(track, costs, 3 * pass.stage + parts[i], rows).all
  end
  return seconds
end

---@param track ms.plan.Track of either end
---@param transfer ms.Action
---@return integer
local function box_bytes(track, transfer)
  local from, to, sizes = transfer.source.stage, transfer.reader.stage, track.rank.summary.box_bytes
  if from < to then
    return sizes[2 * from + 1]
  end
  return sizes[2 * to + 2]
end

---@param track ms.plan.Track
---@param costs ms.plan.Costs
---@param transfer ms.Action
---@return number seconds
local function transfer_time(track, costs, transfer)
  local bytes = box_bytes(track, transfer)
  return bytes > 0 and costs:transfer(transfer.source.rank, transfer.reader.rank, bytes) or 0
end

---Makes the passes that have been played the track's spans, and counts what it sends and receives.
---@param track ms.plan.Track
---@param rank integer
---@param training boolean
local function record(track, rank, training)
  local held, calls, bytes = 0, { send = 0, recv = 0 }, { send = 0, recv = 0 }
  for _, action in ipairs(track.rank.actions) do
    if action.kind ~= "transfer" then
      local frame = track.rank.summary.frame_bytes[action.stage + 1]
      if action.kind == "forward" then
        held = held + frame
      end
      track.spans[#track.spans + 1], action.held = action, held
      track.busy = track.busy + action.finish - action.start
      if action.kind == "backward" or action.kind == "backward_weight" or not training then
        held = held - frame
      end
    elseif box_bytes(track, action) > 0 then
      local kind = action.source.rank == rank and "send" or "recv"
      calls[kind], bytes[kind] = calls[kind] + 1, bytes[kind] + box_bytes(track, action)
      if kind == "recv" then
        track.arrivals[#track.arrivals + 1] = action
      end
    end
    track.clock = math.max(track.clock, action.finish)
  end
  for kind, made in pairs(calls) do
    if made > 0 then
      count(track, "pp", kind, made, bytes[kind])
    end
  end
end

---Where nothing overlaps, the reader copies a box in before its pass. This moves that time from it to the transfer.
---@param track ms.plan.Track
---@param costs ms.plan.Costs
local function separate_copies(track, costs)
  for _, transfer in ipairs(track.arrivals) do
    local reader, seconds = transfer.reader --[[@as ms.Action]], transfer_time(track, costs, transfer)
    transfer.start, transfer.finish = reader.start, reader.start + seconds
    reader.start, track.busy = transfer.finish, track.busy - seconds
  end
end

---@param tracks ms.plan.Track[]
---@param costs ms.plan.Costs
---@param overlap boolean
---@param training boolean
local function play_pipeline(tracks, costs, overlap, training)
  local lists, starts = {}, {}
  for r, track in ipairs(tracks) do
    play_outside_loop(track, costs, "before")
    lists[r], starts[r] = track.rank.actions, track.clock
  end
  play(lists, function(action)
    if action.kind == "transfer" then
      return overlap and transfer_time(tracks[action.source.rank + 1], costs, action) or 0
    end
    local track = tracks[action.rank + 1]
    if action.arrival and not overlap then
      return transfer_time(track, costs, action.arrival) + pass_time(track, costs, action)
    end
    return pass_time(track, costs, action)
  end, { starts = starts })
  for r, track in ipairs(tracks) do
    record(track, r - 1, training)
    if not overlap then
      separate_copies(track, costs)
    end
  end
end

---The time that the last microbatch's backward takes, during which gradients can be summed.
---@param track ms.plan.Track
---@return number seconds
local function last_backward(track)
  local seconds, last = 0, track.rank.summary.microbatches
  for _, span in ipairs(track.spans) do
    if span.microbatch == last and span.kind ~= "forward" then
      seconds = seconds + span.finish - span.start
    end
  end
  return seconds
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
    play_pipeline(tracks, costs, hardware.overlap, training)
  end
  for _, track in ipairs(tracks) do
    passes = math.max(passes, track.clock)
  end
  for _, track in ipairs(tracks) do
    local backward = last_backward(track) + passes - track.clock -- its sums go on while it waits for the others
    track.clock = passes -- for the loss, which every rank gets
    play_outside_loop(track, costs, "after")
    spend(track, { kind = "update" }, costs:update(track.rank.update, backward))
    seconds = math.max(seconds, track.clock)
  end
  return tracks, seconds, passes
end
