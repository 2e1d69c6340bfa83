-- A Trainer's pipeline: which stage each layer is on, which ranks hold each parameter, and every rank's actions.
local check = require "moonshard.check"
local core = require "moonshard.core"
local cut = require "moonshard.pipeline.cuts"
local mesh = require "moonshard.mesh"
local schedules = require "moonshard.pipeline.schedules"
local simulate = require "moonshard.pipeline.simulate"

local MOST_RANKS = 64 -- a parameter's holders are the bits of one integer
local SHARING_AXIS = 0 -- tp, whose ranks each send a share of what they all have

---@class ms.Stages
---@field private pp ms.Group
---@field private sharers integer the size of SHARING_AXIS
---@field private schedule ms.PipelineSchedule
---@field private chunks integer
---@field private micro_batch_size? integer
---@field private owners? integer[] by stage + 1. The first batch fixes them
---@field private stage_of? table<string, integer> by layer. So does the first graph
local Stages = {}
Stages.__index = Stages

---Each of the two options defaults to what suits the other.
---@param options ms.TrainerOptions|ms.plan.Layout
---@return string|function schedule
---@return integer chunks
function Stages.choose(options)
  local chunks = options.chunks or 1
  if options.schedule == "zb-v" then
    return "zb-v", options.chunks or 2
  elseif options.schedule then
    return options.schedule, chunks
  end
  return chunks > 1 and "interleaved" or "1f1b", chunks
end

---@param pp ms.Group
---@param options ms.TrainerOptions
---@return ms.Stages? stages nil on one stage
function Stages.new(pp, options)
  if pp.size == 1 then
    return nil
  elseif pp.size > MOST_RANKS then
    check.fail("Trainer: pp = %d is beyond the limit of %d; use chunks for more stages", pp.size, MOST_RANKS)
  end
  local schedule, chunks = Stages.choose(options)
  return setmetatable({
    pp = pp,
    sharers = mesh.current().tp.size,
    schedule = schedules[schedule] or schedule,
    chunks = chunks,
    micro_batch_size = options.micro_batch_size,
  }, Stages)
end

---Those of the dp rank with the most rows, so that every replica follows one schedule.
---@private
---@param batch ms.Batch
---@return integer
function Stages:microbatches(batch)
  local count, first_row = 1, batch.first_row or {}
  for d = 2, self.micro_batch_size and #first_row or 0 do
    count = math.max(count, -((first_row[d - 1] - first_row[d]) // self.micro_batch_size))
  end
  return count
end

---Each microbatch follows the one before it down the stages.
---@private
---@return ms.PipelineSchedule
function Stages:forward_only()
  local owners = self.owners --[[@as integer[] ]]
  return function(p)
    local actions = {}
    for wave = 1, p.microbatches + #owners - 1 do
      local chunk = 0
      for stage, owner in ipairs(owners) do
        local m = wave - stage + 1
        chunk = chunk + (owner == p.rank and 1 or 0)
        if owner == p.rank and m >= 1 and m <= p.microbatches then
          actions[#actions + 1] = { "forward", m, chunk }
        end
      end
    end
    return actions, function(stage)
      return owners[stage + 1]
    end
  end
end

---@private
---@param batch ms.Batch
---@param training boolean
---@return ms.Simulation
function Stages:simulate(batch, training)
  local shape = { size = self.pp.size, chunks = self.chunks, microbatches = self:microbatches(batch) }
  if not training then
    -- A schedule may refuse an evaluation's count of microbatches, so it is asked for its owners with one that suits.
    local sample = { size = shape.size, chunks = shape.chunks, microbatches = shape.size }
    self.owners = self.owners or simulate(self.schedule, sample).owners
    shape.forward_only = true
  end
  local simulation = simulate(training and self.schedule or self:forward_only(), shape)
  self.owners = self.owners or simulation.owners
  if table.concat(simulation.owners, " ") ~= table.concat(self.owners, " ") then
    local message = "the schedule puts the stages on different ranks for %d microbatches; they must stay in place"
    check.fail(message, shape.microbatches)
  end
  return simulation
end

---A later graph keeps each layer where the first had it, since that is where its parameters are.
---@private
---@param graph ms.Graph
---@return integer[] cuts the stage of what comes before the first mark, then of each layer
function Stages:cuts(graph)
  local marks, keys, seen = graph.program.marks, {}, {}
  for layer, mark in ipairs(marks) do
    seen[mark.name] = (seen[mark.name] or 0) + 1
    keys[layer] = mark.name .. "@" .. seen[mark.name]
  end
  if not self.stage_of then
    local balanced = cut(marks, core.layer_flops(graph.program.handle, #marks + 1), self.pp.size * self.chunks)
    self.stage_of = {}
    for layer, key in ipairs(keys) do
      self.stage_of[key] = balanced[layer + 1]
    end
  end
  local cuts = { 0 }
  for layer, key in ipairs(keys) do
    cuts[layer + 1] = math.max(cuts[layer], self.stage_of[key] or 0)
  end
  return cuts
end

---@class ms.PipelineRequest
---@field rank integer
---@field owners integer[]
---@field cuts integer[]
---@field layer_ranks table<integer, integer> the pp rank of each layer; 0 is what comes before the first
---@field schedule ms.PipelineActions
---@field sharing_axis integer
---@field sharers integer
---@field shared? any from core.new_shared_passes, to compile for one rank after another
---@field holders table<string, integer> by parameter, a bit for each pp rank that needs it

---Checks the schedule for this batch, and gives what the compiler needs.
---@param graph ms.Graph
---@param batch ms.Batch
---@param training boolean
---@return ms.PipelineRequest
function Stages:request(graph, batch, training)
  local schedule = self:simulate(batch, training).schedule
  schedule:add_transfers(not training, self.pp.in_series)
  local request = {
    rank = self.pp.rank,
    owners = self.owners,
    cuts = self:cuts(graph),
    layer_ranks = {},
    schedule = schedule,
    sharing_axis = SHARING_AXIS,
    sharers = self.sharers,
  }
  for i, stage in ipairs(request.cuts) do
    request.layer_ranks[i - 1] = self.owners[stage + 1]
  end
  request.holders = core.holders(graph.program.handle, request)
  return request
end

---What this rank sends and receives, to follow a job's listing.
---@param summary ms.JobSummary
---@return string
function Stages:listing(summary)
  local owners, lines = self.owners --[[@as integer[] ]], { "transfers", "for each microbatch" }
  local function add(what, from, to, bytes)
    local format = "  start %s(%s from stage %d to %d, ring = pp, peer = %d)  -- %d bytes"
    local sender, receiver = owners[from + 1], owners[to + 1]
    if bytes == 0 or sender == receiver then
      return
    elseif sender == self.pp.rank then
      lines[#lines + 1] = format:format("send", what, from, to, receiver, bytes)
    elseif receiver == self.pp.rank then
      lines[#lines + 1] = format:format("recv", what, from, to, sender, bytes)
    end
  end
  for after = 0, #owners - 2 do
    add("activations", after, after + 1, summary.box_bytes[2 * after + 1])
    add("gradients", after + 1, after, summary.box_bytes[2 * after + 2])
  end
  return table.concat(lines, "\n") .. "\nend"
end

return Stages
