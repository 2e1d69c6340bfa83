-- The plan of one layout, as plain data: what --json prints.
local Stages = require "moonshard.engine.stages"
local attention = require "moonshard.plan.attention"
local flops = require "moonshard.plan.flops"
local json = require "moonshard.json"
local outlines = require "moonshard.plan.outline"
local pace = require "moonshard.plan.pace"
local printable = require "moonshard.data.printable"
local replay = require "moonshard.plan.replay"
local sorted = require "moonshard.sorted"

---@class ms.plan.Stage one pipeline rank
---@field rank integer
---@field layers string[] each run of them, such as "block1 to block6"
---@field memory table<string, integer>
---@field bytes integer
---@field scratch integer besides those, for attention and a reproducible run's sums
---@field staging integer of the host's memory, for background saves: the mean of its ranks
---@field idle number
---@field collectives { ring: string, kind: string, calls: integer, bytes: integer }[]

---@class ms.plan.Prediction: ms.plan.Pace
---@field use ms.Use
---@field layout table
---@field flags string that choose it in a training script
---@field parameters integer
---@field peak_bytes integer
---@field scratch_bytes integer the most that a rank needs besides, for attention
---@field reproducible? boolean and for the sums of such a run
---@field staging_bytes integer the most of any stage
---@field fits boolean
---@field step_ms number
---@field mfu number
---@field idle number
---@field stages ms.plan.Stage[]
---@field gathers string[]
---@field attention string[] the paths that a GPU takes
---@field plain_attention boolean

---@param text string from a script
---@return string text that JSON can hold, and that a terminal or a page shows as it is
local function readable(text)
  return (printable(text):gsub("%c", "?"))
end

---@param outline ms.plan.Outline
---@return table layout with nothing left to a default
local function describe_layout(outline)
  local given, summary = outline.layout, outline.ranks[1].summary
  local layout = { ranks = given.ranks, tp = given.tp, pp = given.pp, dp = outline.dp, batch_size = outline.rows }
  layout.cp, layout.ep = given.cp, given.ep
  layout.micro_batch_size, layout.microbatches = summary.micro_rows, summary.microbatches
  layout.sequence_parallel = given.sequence_parallel and given.tp > 1
  layout.shard_optimizer = given.shard_optimizer and outline.dp * given.cp > 1 and outline.shards == 1
  layout.shard_parameters = outline.shards > 1 and outline.shards
  layout.recompute, layout.chunks = given.recompute, #outline.owners // given.pp
  layout.recompute_layers = given.recompute == "full" and given.recompute_layers or nil
  if given.pp > 1 then
    local schedule = Stages.choose(given)
    layout.schedule = type(schedule) == "string" and schedule or "custom"
  end
  return layout
end

---Leaves out those that make no difference to this use, since a script for it may not take them.
---@param layout table
---@param use ms.Use
---@return string
local function flags_of(layout, use)
  local words = { ("--tp %d --pp %d"):format(layout.tp, layout.pp) }
  local function add(wanted, ...)
    words[#words + 1] = wanted and table.concat({ ... }, " ") or nil
  end
  add(layout.cp > 1, "--cp", layout.cp)
  add(layout.ep > 1, "--ep", layout.ep)
  add(layout.chunks > 1, "--vpp", layout.chunks)
  add(use == "step" and layout.schedule and layout.schedule ~= "custom", "--schedule", layout.schedule)
  local sized = layout.batch_size > 0 and (use ~= "predict" or layout.microbatches > 1)
  add(sized, "--micro-batch-size", layout.micro_batch_size, "--global-batch-size", layout.batch_size)
  add(layout.sequence_parallel, "--sequence-parallel")
  add(layout.recompute, "--recompute-granularity", layout.recompute)
  add((layout.recompute_layers or 1) > 1, "--recompute-num-layers", layout.recompute_layers)
  add(layout.shard_optimizer, "--use-distributed-optimizer")
  add(layout.shard_parameters == layout.dp * layout.cp, "--fsdp")
  add((layout.shard_parameters or math.huge) < layout.dp * layout.cp, "--fsdp-size", layout.shard_parameters)
  return table.concat(words, " ")
end

---@param outline ms.plan.Outline
---@param rank integer
---@return string[]
local function layers_of(outline, rank)
  local runs, first = json.array(), 1
  for i, mark in ipairs(outline.marks) do
    local stage = outline.cuts[i + 1] or 0
    if i == #outline.marks or stage ~= (outline.cuts[i + 2] or 0) then
      local run = first < i and outline.marks[first].name .. " to " .. mark.name or mark.name
      runs[#runs + 1], first = outline.owners[stage + 1] == rank and readable(run) or nil, i + 1
    end
  end
  return runs
end

---@param ops ms.OpCost[]
---@param hardware ms.plan.Hardware
---@param paths table<string, boolean> gets those that their attention takes
local function add_paths(ops, hardware, paths)
  for _, op in ipairs(ops) do
    local path = op.attention and attention.path(op.attention, hardware)
    if path then
      paths[path] = true
    end
  end
end

---A GPU takes a reproducible sum itself, so each group keeps room for the terms of its largest.
---@param rank ms.plan.Rank
---@return integer bytes
local function gathered_terms(rank)
  local largest, bytes = {}, 0
  for _, ops in ipairs { rank.ops, rank.update.ops } do
    for _, op in ipairs(ops) do
      if op.ring and op.type:find "reduce" then
        largest[op.ring] = math.max(largest[op.ring] or 0, op.payload or op.bytes)
      end
    end
  end
  for _, size in pairs(largest) do
    bytes = bytes + size
  end
  return bytes
end

---@param work ms.plan.Work
---@param layout ms.plan.Layout
---@param hardware ms.plan.Hardware
---@return ms.plan.Prediction
---@return ms.plan.Track[]
return function(work, layout, hardware)
  local outline, paths = outlines.make(work, layout), {}
  local tracks, seconds, passes = replay(outline, hardware)
  local plan = { layout = describe_layout(outline), parameters = outline.parameters, step_ms = 1000 * seconds }
  plan.use, plan.flags, plan.scratch_bytes, plan.fits = work.use, flags_of(plan.layout, work.use), 0, true
  plan.stages, plan.gathers, plan.peak_bytes, plan.idle, plan.staging_bytes = {}, json.array(), 0, 0, 0
  for r, track in ipairs(tracks) do
    local stage = { rank = r - 1, layers = layers_of(outline, r - 1), memory = track.rank.memory }
    stage.bytes, stage.idle = track.rank.bytes, #tracks > 1 and 1 - track.busy / passes or 0
    stage.collectives = json.array()
    for _, row in sorted.pairs(track.traffic) do
      table.insert(stage.collectives, row)
    end
    add_paths(track.rank.ops, hardware, paths)
    stage.scratch = attention.scratch(track.rank.ops, hardware, 1)
    if work.options.reproducible and not hardware.is_host then
      stage.scratch, plan.reproducible = stage.scratch + gathered_terms(track.rank), true
    end
    plan.scratch_bytes = math.max(plan.scratch_bytes, stage.scratch)
    stage.staging, plan.staging_bytes = track.rank.staging, math.max(plan.staging_bytes, track.rank.staging)
    local besides = stage.scratch + (hardware.is_host and stage.staging or 0)
    plan.fits = plan.fits and stage.bytes + besides <= hardware.memory - hardware.reserved
    plan.stages[r], plan.idle = stage, plan.idle + stage.idle / #tracks
    plan.peak_bytes = math.max(plan.peak_bytes, stage.bytes)
  end
  for i, warning in ipairs(outline.ranks[1].summary.warnings) do
    plan.gathers[i] = readable(warning)
  end
  plan.attention, plan.plain_attention = json.array(sorted.keys(paths)), paths.plain == true
  local peak = work.options.dtype == "float32" and hardware.fp32_flops or hardware.flops
  local arithmetic = flops.total(outline.layer_flops, flops.backward_share(work, outline.has_frozen))
  plan.mfu = arithmetic / (seconds * layout.ranks * peak)
  pace.add(plan, work, seconds)
  return plan, tracks
end
