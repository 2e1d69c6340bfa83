-- The built-in pipeline schedules. Each is an ordinary schedule function: it returns one rank's actions, and the engine
-- adds the communication.
local check = require "moonshard.check"

---@class ms.ScheduleInput
---@field rank integer from 0
---@field size integer ranks in the pipeline
---@field chunks integer stages on each rank
---@field microbatches integer

---An action as a schedule writes it: its kind, its microbatch and its chunk.
---@class ms.WrittenAction
---@field [1] "forward"|"backward"|"backward_input"|"backward_weight"
---@field [2] integer
---@field [3]? integer

---The second result, if any, says which rank owns each stage. By default that is stage % size.
---@alias ms.PipelineSchedule fun(p: ms.ScheduleInput): ms.WrittenAction[], (fun(stage: integer): integer)?

---@type table<string, ms.PipelineSchedule>
local schedules = {}

---@param p ms.ScheduleInput
---@return ms.WrittenAction[] actions
---@return fun(kind: string, microbatch: integer, chunk: integer?) add leaves out microbatches past the last
local function new_list(p)
  local actions = {}
  return actions, function(kind, microbatch, chunk)
    if microbatch <= p.microbatches then
      actions[#actions + 1] = { kind, microbatch, chunk }
    end
  end
end

---@param name string
---@param p ms.ScheduleInput
---@param chunks integer
local function need_chunks(name, p, chunks)
  if p.chunks ~= chunks then
    check.fail("the schedule '%s' needs chunks = %d, not %d; or use 'interleaved'", name, chunks, p.chunks)
  end
end

---`warmup` forwards, then one forward and one backward in turn, then the remaining backwards.
---@param count integer
---@param warmup integer
---@param forward fun(k: integer)
---@param backward fun(k: integer)
local function alternate(count, warmup, forward, backward)
  for k = 1, count + warmup do
    if k <= count then
      forward(k)
    end
    if k > warmup then
      backward(k - warmup)
    end
  end
end

---One microbatch at a time, with no overlap.
function schedules.none(p)
  local actions, add = new_list(p)
  for m = 1, p.microbatches do
    for chunk = 1, p.chunks do
      add("forward", m, chunk)
    end
    for chunk = p.chunks, 1, -1 do
      add("backward", m, chunk)
    end
  end
  return actions
end

---All forwards, then all backwards.
function schedules.gpipe(p)
  local actions, add = new_list(p)
  for chunk = 1, p.chunks do
    for m = 1, p.microbatches do
      add("forward", m, chunk)
    end
  end
  for chunk = p.chunks, 1, -1 do
    for m = 1, p.microbatches do
      add("backward", m, chunk)
    end
  end
  return actions
end

---As idle as GPipe, but a rank holds at most size - rank microbatches.
schedules["1f1b"] = function(p)
  need_chunks("1f1b", p, 1)
  local actions, add = new_list(p)
  alternate(p.microbatches, p.size - 1 - p.rank, function(m)
    add("forward", m)
  end, function(m)
    add("backward", m)
  end)
  return actions
end

---1F1B over several chunks on each rank, which take turns at groups of `size` microbatches.
function schedules.interleaved(p)
  local planned = p.microbatches + -p.microbatches % p.size -- the pattern needs whole groups
  local function turn(k)
    return p.size * ((k - 1) // (p.size * p.chunks)) + (k - 1) % p.size + 1, (k - 1) // p.size % p.chunks + 1
  end
  local actions, add = new_list(p)
  alternate(planned * p.chunks, 2 * (p.size - 1 - p.rank) + (p.chunks - 1) * p.size, function(k)
    add("forward", turn(k))
  end, function(k)
    local m, chunk = turn(k)
    add("backward", m, p.chunks + 1 - chunk)
  end)
  return actions
end

---1F1B with each weight gradient put off by `rank` microbatches, to fill the wait at the end.
schedules["zb-h1"] = function(p)
  need_chunks("zb-h1", p, 1)
  local actions, add = new_list(p)
  alternate(p.microbatches, p.size - 1 - p.rank, function(m)
    add("forward", m)
  end, function(m)
    add("backward_input", m)
    if m > p.rank then
      add("backward_weight", m - p.rank)
    end
  end)
  for m = math.max(p.microbatches - p.rank, 0) + 1, p.microbatches do
    add("backward_weight", m)
  end
  return actions
end

---Stages run down the ranks and back up, so that the first and the last share rank 0.
schedules["zb-v"] = function(p)
  need_chunks("zb-v", p, 2)
  local KINDS, CHUNKS = { F = "forward", I = "backward_input", W = "backward_weight" }, { a = 1, b = 2 }
  local planned = math.max(p.microbatches, 2 * p.size - 1) -- the pattern needs this many
  local issued = { Fa = 0, Ia = 0, Wa = 0, Fb = 0, Ib = 0, Wb = 0 }
  local actions, add = new_list(p)
  local function play(times, pattern)
    for _ = 1, times do
      for kind, chunk in pattern:gmatch "(%u)(%l)" do
        issued[kind .. chunk] = issued[kind .. chunk] + 1
        add(KINDS[kind], issued[kind .. chunk], CHUNKS[chunk])
      end
    end
  end
  play(2 * (p.size - p.rank) - 1, "Fa")
  play(p.rank, "Fb Fa")
  play(p.size - p.rank, "Fb Ib Wb")
  play(planned - issued.Fb, "Fa Ia Wa Fb Ib Wb")
  play(p.rank, "Ia Ib")
  play(p.size - p.rank, "Ia Wa")
  play(planned - issued.Wb, "Wb")
  play(planned - issued.Wa, "Wa")
  return actions, function(stage)
    return stage < p.size and stage or 2 * p.size - 1 - stage
  end
end

return schedules
