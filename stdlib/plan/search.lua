-- Finds the fastest layouts that fit. There are too many to compile each, so they are put in order by estimates from a
-- few compiled programs. Only those that are then planned in full are reported.
local Costs = require "moonshard.plan.costs"
local attention = require "moonshard.plan.attention"
local core = require "moonshard.core"
local cut = require "moonshard.pipeline.cuts"
local layouts = require "moonshard.layouts"
local outlines = require "moonshard.plan.outline"
local predict = require "moonshard.plan.predict"

local MOST_PP, MOST_MICRO_BATCH = 64, 64
local MOST_PLANS, MOST_COMPILES = 40, 360 -- a plan compiles once for each pipeline rank

-- `bubble` is the time that the pipeline takes to fill and drain, in microbatches of one rank for each other rank.
local SCHEDULES = {
  { "1f1b", chunks = 1, bubble = 1 },
  { "zb-h1", chunks = 1, bubble = 1 / 3 },
  { "zb-v", chunks = 2, bubble = 1 / 6 },
}
for _, chunks in ipairs { 2, 3, 4, 6, 8 } do
  SCHEDULES[#SCHEDULES + 1] = { "interleaved", chunks = chunks, bubble = 1 / chunks }
end

---@class ms.plan.Search
---@field private work ms.plan.Work
---@field private hardware ms.plan.Hardware
---@field private probes table<string, table|false>
---@field private boxes table<string, integer>
---@field private replicas table<string, integer[][]>
---@field private cuts table<integer, integer[]|false> by the count of stages
---@field private has_rule? boolean a user's, whose state is only sharded with the parameters
---@field problem? string the first reason why a layout could not be compiled
local Search = {}
Search.__index = Search

---@param work ms.plan.Work
---@param hardware ms.plan.Hardware
---@return ms.plan.Search
function Search.new(work, hardware)
  local has_rule = work.options.optimizer and work.options.optimizer.options.update ~= nil
  local self = { work = work, hardware = hardware, probes = {}, boxes = {}, replicas = {}, cuts = {} }
  self.has_rule = has_rule
  return setmetatable(self, Search)
end

---A layout that the model refuses is left out.
---@private
---@param f function
---@return any result or false
function Search:attempt(f, ...)
  local done, result = pcall(f, ...)
  if not done and core.error_code(result) == "interrupt" then
    error(result, 0)
  end
  self.problem = self.problem or not done and tostring(result) or nil
  return done and result
end

---@param sizes table with tp, cp and ep
---@param dp integer the fewest wanted
---@return integer ranks of one stage
local function stage_ranks(sizes, dp)
  return sizes.tp * sizes.cp * sizes.ep * math.max(-(-dp // sizes.ep), 1)
end

---The model in one stage, in microbatches of one row.
---@private
---@param choice { tp: integer, cp: integer, ep: integer, sequence_parallel: boolean, recompute: string? }
---@return table|false
function Search:probe(choice)
  local key = ("%d %d %d %s %s"):format(choice.tp, choice.cp, choice.ep, choice.sequence_parallel, choice.recompute)
  if self.probes[key] == nil then
    local layout = setmetatable({ pp = 1, micro_batch_size = 1 }, { __index = choice })
    layout.ranks = stage_ranks(choice, (self.work.batch.rows or 0) // 2)
    layout.shard_optimizer, layout.shard_parameters = false, false
    local outline = self:attempt(outlines.make, self.work, layout)
    local costs = Costs.new(self.hardware, layout)
    self.probes[key] = outline and { outline = outline, costs = costs, times = {}, scratch = {} }
  end
  return self.probes[key]
end

---What crosses a cut for one row.
---@private
---@param choice { tp: integer, cp: integer, sequence_parallel: boolean }
---@return integer bytes
function Search:box(choice)
  local key = ("%d %d %s"):format(choice.tp, choice.cp, choice.sequence_parallel)
  if not self.boxes[key] then
    local layout = layouts.sizes { tp = choice.tp, cp = choice.cp, pp = 2 } --[[@as table]]
    layout.micro_batch_size, layout.sequence_parallel = 1, choice.sequence_parallel
    layout.ranks = 2 * stage_ranks(layout, self.work.batch.rows or 0)
    local outline = self:attempt(outlines.make, self.work, layout)
    self.boxes[key] = outline and outline.ranks[1].summary.box_bytes[1] or 0
  end
  return self.boxes[key]
end

---@param probe table
---@param rows integer
---@return number[] seconds of a microbatch, in the order of layer_flops
local function layer_times(probe, rows)
  if not probe.times[rows] then
    local times, rank = {}, probe.outline.ranks[1]
    for i in ipairs(probe.outline.layer_flops) do
      times[i] = 0
    end
    for i, seconds in ipairs(probe.costs:sequence(rank.ops, rows)) do
      local op = rank.ops[i]
      if op.part >= 0 or rank.summary.microbatches == 1 then
        times[op.layer + 1] = times[op.layer + 1] + seconds
      end
    end
    probe.times[rows] = times
  end
  return probe.times[rows]
end

---@param amounts number[] by layer
---@param cuts integer[]
---@param layout ms.plan.Layout
---@return number most on one pipeline rank
---@return number total
local function spread(amounts, cuts, layout)
  local loads, most, total, pp = {}, 0, 0, layout.pp
  for i, amount in ipairs(amounts) do
    local stage = cuts[i] or 0
    local rank = layout.schedule == "zb-v" and stage >= pp and 2 * pp - 1 - stage or stage % pp
    loads[rank] = (loads[rank] or 0) + amount
    most, total = math.max(most, loads[rank]), total + amount
  end
  return most, total
end

---@private
---@param layout ms.plan.Layout
---@return integer[][] groups that hold the same dense weights, and the same experts
function Search:replica_groups(layout)
  local key = layouts.text(layout.ranks, layout)
  self.replicas[key] = self.replicas[key]
    or { layouts.first_group("dp_cp", layout.ranks, layout), layouts.first_group("expert_dp_cp", layout.ranks, layout) }
  return self.replicas[key]
end

---Both figures err on the low side: no rank waits for a transfer's other end, and activations are shared evenly.
---@private
---@param probe table
---@param layout ms.plan.Layout
---@param bubble number
---@return number? seconds nil if the layers cannot be cut so
---@return number? bytes
function Search:estimate(probe, layout, bubble)
  local outline, pp, size = probe.outline, layout.pp, layout.micro_batch_size --[[@as integer]]
  local stages, dp = pp * (layout.chunks or 1), layouts.dp(layout.ranks, layout)
  if self.cuts[stages] == nil then
    self.cuts[stages] = stages == 1 and {} or self:attempt(cut, outline.marks, outline.layer_flops, stages)
  end
  local cuts, memory = self.cuts[stages], outline.ranks[1].memory
  if not cuts then
    return nil
  end
  local microbatches = math.max(-(-outline.rows // dp // size), 1)
  local slowest, whole = spread(layer_times(probe, size), cuts, layout)
  local largest, elements = spread(outline.layer_elements, cuts, layout)
  local share, is_sharded = largest / math.max(elements, 1), layout.shard_optimizer or layout.shard_parameters
  local parameters, gradients = share * memory.parameters, share * memory.gradients

  local costs = Costs.new(self.hardware, layout)
  local sums, gathers, kept = 0, 0, 0 -- `kept` is the share of the stage's state that a rank has
  for i, group in ipairs(self:replica_groups(layout)) do
    local part = i == 1 and 1 - outline.expert_share or outline.expert_share
    if part > 0 then
      sums = sums + costs:collective(is_sharded and "reduce_scatter" or "all_reduce", group, part * gradients)
      gathers = gathers + (is_sharded and costs:collective("all_gather", group, part * parameters) or 0)
      kept = kept + (is_sharded and part / #group or part)
    end
  end
  local update = 0
  for _, op in ipairs(outline.ranks[1].update.ops) do
    update = update + (op.ring and 0 or costs:memory(share * op.bytes * kept))
  end
  if layout.shard_parameters then -- each microbatch gathers for forward and for backward, and sums
    local traffic = 2 * gathers + sums
    slowest = self.hardware.overlap and math.max(slowest, traffic) or slowest + traffic
    local one_layer = (outline.layer_elements[2] or 0) / math.max(elements, 1) * memory.parameters
    parameters, gradients = parameters * kept + 2 * one_layer, gradients * kept + one_layer -- whole for a while
  else
    update = update + gathers + (self.hardware.overlap and math.max(sums - slowest * 2 / 3, 0) or sums)
  end
  if pp > 1 then -- a stage receives from both sides, but those at the ends only from one. It sends as much
    local received = 2 * (stages - 1) / pp * costs:transfer(0, 1, size * self:box(layout))
    slowest = self.hardware.overlap and math.max(slowest, 2 * received) or slowest + received
  end
  local seconds = microbatches * slowest + bubble * (pp - 1) * whole / pp + update

  local in_flight = math.min(microbatches, layout.schedule == "interleaved" and pp + (pp - 1) / layout.chunks or pp)
  local activations = memory.activations * size * in_flight / pp
  probe.scratch[size] = probe.scratch[size] or attention.scratch(outline.ranks[1].ops, self.hardware, size)
  return seconds, parameters + gradients + share * memory.optimizer * kept + 0.95 * activations + probe.scratch[size]
end

---The choices that trade time for memory, for one shape of the job, the fastest first.
---@private
---@param shape table
---@param bubble number
---@return table[] variants those that may fit, each with its `seconds`
function Search:variants(shape, bubble)
  local variants, training, room = {}, self.work.use == "step", self.hardware.memory - self.hardware.reserved
  local has_replicas = shape.ranks > shape.tp * shape.pp
  for choice = 0, 17 do
    local sharded = ({ "state", "nothing", "all" })[choice // 2 % 3 + 1]
    local layout = { sequence_parallel = choice % 2 == 0, recompute = ({ nil, "selective", "full" })[choice // 6 + 1] }
    layout.shard_optimizer, layout.shard_parameters = sharded == "state", sharded == "all"
    setmetatable(layout, { __index = shape })
    local applies = (shape.tp > 1 and not self.work.batch.capacity or not layout.sequence_parallel)
      and (training and has_replicas or sharded == "nothing")
      and not (self.has_rule and sharded == "state")
      and (training or not layout.recompute)
    local probe = applies and self:probe(layout) or nil
    if probe then
      local seconds, bytes = self:estimate(probe, layout --[[@as ms.plan.Layout]], bubble)
      layout.seconds = seconds and seconds * (1 + 1e-9 * choice) -- a tie goes to the first
      variants[#variants + 1] = seconds and bytes <= room and layout or nil
    end
  end
  table.sort(variants, function(a, b)
    return a.seconds < b.seconds
  end)
  return variants
end

---Adds the variants of each pipeline and microbatch size.
---@private
---@param queues table[][]
---@param ranks integer
---@param sizes { tp: integer, cp: integer, ep: integer }
---@param marks integer the model's layers
function Search:add_shapes(queues, ranks, sizes, marks)
  local rows = math.max(self.work.batch.rows or 1, 1)
  local schedules = self.work.use == "step" and SCHEDULES or { SCHEDULES[1] } -- forward alone has one order
  for _, pp in ipairs(layouts.divisors(ranks // stage_ranks(sizes, 1), math.min(MOST_PP, math.max(marks, 1)))) do
    local dp, size = ranks // (sizes.tp * sizes.cp * pp), 1
    while dp <= rows and size <= math.min(-(-rows // dp), MOST_MICRO_BATCH) do
      for _, schedule in ipairs(pp > 1 and schedules or { { bubble = 0 } }) do
        local shape = { ranks = ranks, tp = sizes.tp, cp = sizes.cp, ep = sizes.ep, pp = pp, micro_batch_size = size }
        shape.schedule, shape.chunks = schedule[1], schedule.chunks
        local whole_rounds = schedule[1] ~= "interleaved" or -(-rows // dp // size) % pp == 0
        local fills = pp == 1 or pp * schedule.chunks <= marks
        queues[#queues + 1] = whole_rounds and fills and self:variants(shape, schedule.bubble) or nil
      end
      size = size < -(-rows // dp) and math.min(2 * size, -(-rows // dp)) or math.huge
    end
  end
end

---@param queues table[][]
---@return table[]? queue whose first variant is the fastest
local function fastest(queues)
  local first
  for _, queue in ipairs(queues) do
    if queue[1] and (not first or queue[1].seconds < first[1].seconds) then
      first = queue
    end
  end
  return first
end

---cp only adds traffic, so it grows only while that spares a layout something that costs more.
---@private
---@param ranks integer
---@return table[][] queues the variants of each shape
function Search:shapes(ranks)
  local queues, best = {}, nil
  for _, cp in ipairs(layouts.divisors(ranks, self.work.batch.capacity and 1 or ranks)) do
    for _, tp in ipairs(layouts.divisors(ranks // cp, math.max(self.hardware.ranks_per_node, 1))) do
      local probe = self:probe { tp = tp, cp = cp, ep = 1, sequence_parallel = false }
      local experts = probe and probe.outline.experts or 1
      for _, ep in ipairs(layouts.divisors(ranks // (cp * tp), experts)) do
        if probe then
          self:add_shapes(queues, ranks, { tp = tp, cp = cp, ep = ep }, #probe.outline.marks)
        end
      end
    end
    local first = (fastest(queues) or {})[1]
    if first and (first == best or first.tp * first.pp == 1 and not first.recompute) then
      break
    end
    best = first
  end
  return queues
end

---@param layout ms.plan.Layout
---@return string key equal for layouts that differ only in the size of their microbatches
local function kind_of(layout)
  local words = { layouts.text(layout.ranks, layout) }
  for key in ("schedule chunks sequence_parallel recompute shard_optimizer shard_parameters"):gmatch "%S+" do
    words[#words + 1] = tostring(layout[key])
  end
  return table.concat(words, " ")
end

---Estimates flatter sharded parameters, so after such a variant, the best one without them is planned too.
---@param queue table[] emptied of the others
---@param fitting ms.plan.Layout
local function keep_rival(queue, fitting)
  local rival
  for _, variant in ipairs(queue) do
    if fitting.shard_parameters and not variant.shard_parameters and not rival then
      rival = variant
    end
  end
  table.move({ rival }, 1, #queue, 1, queue)
end

---@param best ms.plan.Prediction[] the fastest first
---@param plan ms.plan.Prediction
---@param most integer
local function insert(best, plan, most)
  local place = #best + 1
  for i = #best, 1, -1 do
    if best[i].flags == plan.flags then
      return
    elseif plan.step_ms < best[i].step_ms then
      place = i
    end
  end
  table.insert(best, place, plan)
  best[most + 1] = nil
end

---@param ranks integer
---@param wanted integer
---@param given? ms.plan.Prediction the user's own layout, which the list must not be slower than
---@return ms.plan.Prediction[] best at most `wanted`, the fastest first
---@return integer estimated how many layouts may fit
---@return integer planned how many of those were planned in full
function Search:run(ranks, wanted, given)
  local queues, best, estimated, planned, compiles = self:shapes(ranks), {}, 0, 0, 0
  for _, queue in ipairs(queues) do
    estimated = estimated + #queue
  end
  best[1] = given and given.fits and given or nil
  local too_large = {} -- by kind: a microbatch that did not fit, so that no larger one is planned
  while planned < MOST_PLANS and compiles < MOST_COMPILES do
    local first = fastest(queues)
    if not first or best[wanted] and best[wanted].step_ms <= 1000 * first[1].seconds then
      break
    end
    local layout = table.remove(first, 1)
    local kind, plan = kind_of(layout), nil
    if layout.micro_batch_size < (too_large[kind] or math.huge) then
      plan = self:attempt(predict, self.work, layout, self.hardware)
      planned, compiles = planned + 1, compiles + layout.pp
    end
    if plan and not plan.fits then
      too_large[kind] = layout.micro_batch_size
    elseif plan then
      keep_rival(first, layout)
      insert(best, plan, wanted)
    end
  end
  return best, estimated, planned
end

return Search
