-- What each pipeline rank of a layout would hold and do. It comes from the Trainer's own graph and passes, and nothing
-- is allocated or run. The first tp and dp rank stands for the others, since none has more.
local Carried = require "moonshard.engine.carried"
local Executable = require "moonshard.engine.executable"
local Graph = require "moonshard.engine.graph"
local Stages = require "moonshard.engine.stages"
local State = require "moonshard.optim.state"
local Store = require "moonshard.engine.store"
local attention = require "moonshard.plan.attention"
local building = require "moonshard.building"
local check = require "moonshard.check"
local copy = require("moonshard.tables").merged
local core = require "moonshard.core"
local feeds = require "moonshard.engine.feeds"
local frozen = require "moonshard.checkpoint.frozen"
local layouts = require "moonshard.layouts"
local mesh = require "moonshard.mesh"
local trainable = require "moonshard.engine.trainable"
local updates = require "moonshard.optim.outline"

---@class ms.plan.Work what is to be done, on whatever layout
---@field options ms.TrainerOptions
---@field batch ms.Batch
---@field use ms.Use
---@field outputs? string[] of a prediction
---@field steps? integer that the whole run takes
---@field async_save? boolean

---@class ms.plan.Layout: ms.MeshSizes
---@field ranks integer
---@field micro_batch_size? integer
---@field schedule? string|function
---@field chunks? integer
---@field sequence_parallel boolean
---@field recompute? "selective"|"full"
---@field recompute_layers? integer
---@field shard_optimizer boolean
---@field shard_parameters? boolean|integer

---@class ms.JobSummary
---@field microbatches integer
---@field rows integer this rank's
---@field micro_rows integer those of a full microbatch
---@field arena_bytes integer
---@field workspace_bytes integer the most that one op takes of the arena for itself
---@field constant_bytes integer
---@field frame_bytes integer[] by stage + 1: what a microbatch keeps from forward to backward
---@field box_bytes integer[] what crosses the cut after each stage, forward and then back
---@field sums_copies boolean
---@field warnings string[]

---@class ms.OpCost for a full microbatch
---@field type string
---@field backward boolean
---@field layer integer
---@field part integer -1 before the microbatches, -2 after them, or else 3 * stage + the part of its pass
---@field flops number
---@field bytes integer read and written
---@field batched_bytes integer those that grow with the microbatch
---@field in_use integer bytes of the arena
---@field dtype? string only products and attention have one
---@field attention? ms.AttentionFacts
---@field ring_id? integer of a collective
---@field ring? string its group's name
---@field ranks? integer[] and members
---@field payload? integer its bytes
---@field folds? boolean it only swaps half of them between the first member and the last, and so on inwards
---@field starts? boolean the collective runs beside the ops up to its wait
---@field waits_for? integer a wait: the index of its collective

---@class ms.plan.Rank
---@field summary ms.JobSummary
---@field ops ms.OpCost[]
---@field update ms.UpdateOutline
---@field memory table<"parameters"|"gradients"|"optimizer"|"activations"|"workspace", integer>
---@field bytes integer their sum
---@field staging integer bytes of its host's memory, for background saves

---@class ms.plan.Outline
---@field layout ms.plan.Layout
---@field dp integer
---@field shards integer the ranks that hold one copy of the parameters' tp slices
---@field rows integer of the global batch
---@field parameters integer
---@field experts? integer the most that ep can be
---@field expert_share number of the parameters that a rank holds, those that are experts'
---@field has_frozen? boolean some of them are not trained
---@field marks ms.LayerMark[]
---@field layer_flops number[] forward, of the whole batch: before the first mark, then of each layer
---@field layer_elements integer[] likewise: the parameters that this tp rank holds
---@field cuts integer[] likewise: the stage
---@field owners integer[] by stage + 1
---@field schedule? ms.PipelineActions of a pipeline
---@field ranks ms.plan.Rank[] by pp rank + 1

local outline = {}

local OF_A_LAYOUT = "micro_batch_size schedule chunks sequence_parallel recompute recompute_layers shard_optimizer "
  .. "shard_parameters"

---@param trainer ms.Trainer
---@return ms.plan.Layout
function outline.layout_of(trainer)
  local layout = layouts.of_mesh(trainer.mesh) --[[@as table]]
  layout.ranks = trainer.mesh.world.size
  for key in OF_A_LAYOUT:gmatch "%S+" do
    layout[key] = trainer.options[key]
  end
  return layout
end

---Enough of a Trainer to build and compile with. Its parameters get no values, and no programs to make them.
---@param work ms.plan.Work
---@param layout ms.plan.Layout
---@return any
local function stand_in(work, layout)
  local options, groups = copy(work.options), mesh.current()
  for key in OF_A_LAYOUT:gmatch "%S+" do
    options[key] = layout[key]
  end
  local store = Store.new(core.new_scope(), groups, options)
  store.admit = store.review
  return { options = options, mesh = groups, store = store, stages = Stages.new(groups.pp, options) }
end

---@param batch ms.Batch
---@param groups ms.Mesh
---@param options ms.TrainerOptions
---@return ms.Batch
local function shared_over(batch, groups, options)
  local dp, unit = groups.dp.size, feeds.unit(options)
  if not unit and (not batch.rows or #batch.first_row == dp + 1) then
    return batch
  end
  local first_row = batch.rows and feeds.share_rows(batch.rows, dp, unit, groups.ep.size)
  return setmetatable({ first_row = first_row, alone = false, reproducible = unit ~= nil }, { __index = batch })
end

---@param store ms.ParamStore
---@param specs ms.ParamSpec[]
---@return integer bytes on this rank
local function bytes_of(store, specs)
  local bytes = 0
  for _, spec in ipairs(specs) do
    bytes = bytes + select(2, store:elements(spec)) * check.DTYPE_BYTES[spec.dtype]
  end
  return bytes
end

---@param trainer any
---@return integer bytes of the weights' average and its 16-bit copies, on this rank
local function average_bytes(trainer)
  local bytes = 0
  for _, spec in ipairs(trainer.options.ema and trainer.trained or {}) do
    bytes = bytes + select(2, trainer.store:elements(spec)) * (spec.dtype == "float32" and 4 or 6)
  end
  return bytes
end

---@param trainer any
---@param graph ms.Graph
---@param batch ms.Batch
---@param rank ms.plan.Rank
local function weigh(trainer, graph, batch, rank)
  local summary, update, store = rank.summary, rank.update, trainer.store
  local parameters = bytes_of(store, graph.params)
  if update.flat_bytes > 0 then -- the trained ones move to one buffer
    parameters = parameters - bytes_of(store, trainer.trained) + update.flat_bytes
  end
  local by_rows, kept = bytes_of(store, graph.cached), 0
  for _, spec in ipairs(graph.states) do
    local both_copies = 2 * bytes_of(store, { spec })
    if spec.by_rows then
      by_rows = by_rows + both_copies
    else
      kept = kept + both_copies
    end
  end
  for _, moved in ipairs(graph.moved) do -- its next value
    kept = kept + bytes_of(store, { moved.spec })
  end
  kept = kept + (by_rows > 0 and by_rows // batch.rows * summary.rows or 0)
  rank.memory = {
    parameters = parameters,
    gradients = update.gradient_bytes,
    optimizer = update.state_bytes + average_bytes(trainer),
    activations = math.max(summary.arena_bytes, update.arena_bytes) - summary.workspace_bytes + kept,
    workspace = summary.workspace_bytes + summary.constant_bytes + update.table_bytes,
  }
  rank.bytes = 0
  for _, bytes in pairs(rank.memory) do
    rank.bytes = rank.bytes + bytes
  end
end

---What a save has of this stage, which its ranks share out between them.
---@param trainer any
---@param graph ms.Graph
---@param moments integer
---@return integer bytes
local function saved_bytes(trainer, graph, moments)
  local bytes = 0
  local function add(spec, each)
    local whole = trainer.store:elements(spec)
    local leads = trainer.store:holds(spec) and (spec.holders or 0) & ((1 << trainer.mesh.pp.rank) - 1) == 0
    bytes = bytes + (leads and whole * each or 0)
  end
  for _, specs in ipairs { graph.params, graph.states } do
    for _, spec in ipairs(specs) do
      add(spec, specs == graph.params and frozen.takes(trainer.options, spec) and 0 or check.DTYPE_BYTES[spec.dtype])
    end
  end
  for _, spec in ipairs(trainer.trained or {}) do
    add(spec, 4 * (moments + (spec.dtype == "float32" and 0 or 1) + (trainer.options.ema and 1 or 0)))
  end
  return bytes
end

---@param graph ms.Graph
---@param store ms.ParamStore
---@param made table
local function count_layers(graph, store, made)
  made.marks, made.parameters, made.layer_elements = graph.program.marks, 0, {}
  made.layer_flops = core.layer_flops(graph.program.handle, #made.marks + 1)
  for i in ipairs(made.layer_flops) do
    made.layer_elements[i] = 0
  end
  local held, of_experts = 0, 0
  for _, spec in ipairs(graph.params) do
    local whole, own = store:elements(spec)
    held, of_experts = held + own, of_experts + (spec.experts and own or 0)
    made.experts = spec.experts and math.min(spec.experts, made.experts or spec.experts) or made.experts
    made.parameters = made.parameters + whole
    made.layer_elements[spec.layer + 1] = made.layer_elements[spec.layer + 1] + own
  end
  made.expert_share = of_experts / math.max(held, 1)
end

---Gives collectives their groups, which only the pretended mesh knows.
---@param ops ms.OpCost[]
---@param rings table<integer, integer[]> the members of those met so far
local function note_rings(ops, rings)
  for _, op in ipairs(ops) do
    if op.ring_id then
      rings[op.ring_id] = rings[op.ring_id] or mesh.members(op.ring_id)
      op.ring, op.ranks = mesh.ring_name(op.ring_id), rings[op.ring_id]
    end
  end
end

---The first rank has the largest slices, but only one neighbour. So where blocks get halos, the next may need more.
---@param groups ms.Mesh
---@param rank ms.plan.Rank
---@param compile fun(): ms.plan.Rank
local function count_inner_halos(groups, rank, compile)
  for _, op in ipairs(rank.ops) do
    if op.type == "halo" or op.type == "pack_halo" then
      groups.tp.rank, groups.cp.rank = math.min(groups.tp.size - 1, 1), math.min(groups.cp.size - 1, 1)
      local inner = compile()
      groups.tp.rank, groups.cp.rank = 0, 0
      if inner.bytes > rank.bytes then
        rank.memory, rank.bytes = inner.memory, inner.bytes
      end
      return
    end
  end
end

---Raises whatever a real run's first `prepare` would, the schedule's deadlock too.
---@param work ms.plan.Work
---@param layout ms.plan.Layout
---@return ms.plan.Outline
function outline.make(work, layout)
  local _ <close> = mesh.pretend(layout.ranks, layout)
  local _ <close> = building.eager()
  local trainer, training = stand_in(work, layout), work.use == "step"
  local batch = shared_over(work.batch, trainer.mesh, trainer.options)
  local graph = Graph.build(trainer, batch, training)
  local _ <close> = graph.program.handle
  local made = { layout = layout, dp = trainer.mesh.dp.size, rows = batch.rows or 0, ranks = {}, cuts = {} }
  made.shards = trainer.store.sharding and trainer.store.sharding.within.size or 1
  count_layers(graph, trainer.store, made)

  local pipeline, settings, params, scaler
  if trainer.stages then
    pipeline = trainer.stages:request(graph, batch, training)
    trainer.store:distribute(graph, pipeline)
    Carried.distribute(graph, pipeline)
    for _, spec in ipairs(graph.cached) do
      spec.holders = 1 << pipeline.layer_ranks[spec.layer]
    end
    made.cuts, made.schedule = pipeline.cuts, pipeline.schedule
  end
  made.owners = pipeline and pipeline.owners or { 0 }
  if training then
    local binding = trainable.binding(trainer.options, graph, trainer.store)
    settings, params, scaler = State.describe(trainer.options.optimizer, binding)
    made.has_frozen = #binding.params < #graph.params
    trainer.trained, trainer.optimizer = binding.params, { scales_loss = scaler ~= nil }
  end
  local shared <close>, seen, rings = core.new_shared_passes(), attention.seen_in(batch), {}
  local function compile()
    local job <close> = Executable.compile(trainer, graph, batch, work.use, work.outputs, pipeline).job
    local rank = { summary = job:summary(), ops = job:costs() }
    rank.update = training and updates.make(trainer, settings, params, rank.summary.sums_copies) or updates.none()
    weigh(trainer, graph, batch, rank)
    return rank
  end
  for r = 0, layout.pp - 1 do
    core.check_interrupt()
    trainer.mesh.pp.rank = r
    if pipeline then
      pipeline.rank, pipeline.shared = r, shared
    end
    local rank = compile()
    if pipeline then
      pipeline.shared = nil -- those passes ran for the first rank of tp and cp
    end
    count_inner_halos(trainer.mesh, rank, compile)
    for _, op in ipairs(rank.ops) do
      if op.attention then
        op.attention.seen = seen
      end
    end
    note_rings(rank.ops, rings)
    note_rings(rank.update.rule_ops, rings)
    rank.staging = work.async_save and saved_bytes(trainer, graph, rank.update.moments) * layout.pp // layout.ranks or 0
    made.ranks[r + 1] = rank
  end
  return made
end

return outline
