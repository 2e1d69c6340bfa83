-- One rank's optimizer in a plan: its buffers as the real one lays them out, and the collectives of its step.
local Rule = require "moonshard.optim.rule"
local check = require "moonshard.check"
local core = require "moonshard.core"
local mesh = require "moonshard.mesh"

---@class ms.plan.Call
---@field kind string a collective
---@field ring string
---@field ranks integer[] its members
---@field bytes integer
---@field overlaps? boolean it starts during backward

---@class ms.plan.Update
---@field gradient_bytes integer
---@field state_bytes integer moments and masters
---@field flat_bytes integer a sharded optimizer's buffer of parameters
---@field table_bytes integer
---@field arena_bytes integer of a user's rule
---@field ops ms.OpCost[] likewise
---@field moved number bytes that the kernels read and write
---@field calls ms.plan.Call[]

---@param trainer ms.Trainer
---@param params ms.TrainedParam[]
---@return table[] tensors as the native layout takes them
local function flat_tensors(trainer, params)
  local tensors, tp = {}, trainer.mesh.tp.size
  for i, param in ipairs(params) do
    local spec = param.spec
    local split, whole, own = tp > 1 and spec.split ~= nil, trainer.store:elements(spec)
    local holders = (split and tp or 1) * (spec.shard and trainer.store.sharding.within.size or 1)
    tensors[i] = { count = own, mean_count = holders > 1 and whole // holders or own, dtype = spec.dtype, split = split }
    tensors[i].holders, tensors[i].decayed = spec.holders, param.decay_mult ~= 0
  end
  return tensors
end

---In the order of vm/run/optimizer_step.c.
---@param trainer ms.Trainer
---@param settings ms.OptimizerSettings
---@param buckets table[]
---@param tensors integer
---@param sum_over_tp boolean
---@return ms.plan.Call[]
local function list_calls(trainer, settings, buckets, tensors, sum_over_tp)
  local groups, calls, wire = trainer.mesh, {}, check.DTYPE_BYTES[settings.reduce_dtype]
  local function add(kind, group, bytes, overlaps)
    if #group.ranks > 1 then
      local ring = mesh.ring_name(group.ring_id)
      calls[#calls + 1] = { kind = kind, ring = ring, ranks = group.ranks, bytes = bytes, overlaps = overlaps }
    end
  end
  local data = settings.sharding and settings.sharding.across or groups.dp
  local shard, across = settings.shards > 1 and (settings.rings[1] or groups.dp), settings.rings[2]
  local scatters = shard and (across or settings.shards == groups.dp.size)
  local clips_early = settings.clip_each_rank and settings.clip > 0
  for _, bucket in ipairs(buckets) do
    if bucket.count > 0 then
      local tied = { ring_id = math.mininteger, ranks = {} }
      for i, rank in ipairs(bucket.holders ~= 0 and trainer.store:ranks(bucket.holders) or {}) do
        tied.ranks[i] = groups.pp.ranks[rank + 1]
      end
      if sum_over_tp and not bucket.split then
        add("all_reduce", groups.tp, 4 * bucket.count)
      end
      add("all_reduce", tied, 4 * bucket.count)
      local overlaps = #tied.ranks < 2 and not clips_early
      add(scatters and "reduce_scatter" or "all_reduce", scatters and shard or data, wire * bucket.count, overlaps)
      if shard and across then
        add("all_reduce", across, wire * bucket.piece)
      end
      if shard then
        add("all_gather", shard, bucket.count * check.DTYPE_BYTES[bucket.dtype])
      end
    end
  end
  if clips_early then
    add("all_reduce", groups.pp.size > 1 and groups.model or groups.tp, 4 * tensors)
  end
  add("all_reduce", groups.world, 4 * (tensors + 1))
  if settings.method == "lamb" then
    add("all_reduce", groups.world, 8 * tensors)
  end
  return calls
end

---Bytes for each element: its gradient is measured, then read again with the weight and the moments, which are written.
---LAMB reads those once more, and writes the weight only then.
---@param method string
---@param moments integer
---@param dtype string
---@return integer
local function bytes_moved(method, moments, dtype)
  return method == "custom" and 4 or 16 + 8 * moments + (method == "lamb" and 12 or 0) + (dtype == "float32" and 0 or 2)
end

---@param trainer ms.Trainer as the rank in question
---@param settings? ms.OptimizerSettings nil if nothing is trained
---@param params ms.TrainedParam[]
---@param sum_over_tp boolean
---@return ms.plan.Update
return function(trainer, settings, params, sum_over_tp)
  local update = { gradient_bytes = 0, state_bytes = 0, flat_bytes = 0, table_bytes = 0, arena_bytes = 0, moved = 0.0 }
  update.ops, update.calls = {}, {}
  if not settings then
    return update
  end
  local layout = core.outline_optimizer(flat_tensors(trainer, params), settings, settings.shards)
  local has_wire = (settings.sharding and settings.sharding.across or trainer.mesh.dp).size > 1 and settings.reduce_dtype ~= "float32"
  update.gradient_bytes, update.state_bytes = layout.gradients * (has_wire and 6 or 4), layout.state_bytes
  update.flat_bytes, update.table_bytes = layout.flat_bytes, layout.table_bytes
  update.calls = list_calls(trainer, settings, layout.buckets, #params, sum_over_tp)
  for _, bucket in ipairs(layout.buckets) do
    update.moved = update.moved + bucket.piece * bytes_moved(settings.method, layout.moments, bucket.dtype)
  end
  if settings.update then
    local rule <close> = Rule.compile(settings, params, trainer.mesh)
    local summary = rule:summary()
    update.arena_bytes, update.ops = summary.arena_bytes, rule:costs()
    update.table_bytes = update.table_bytes + summary.constant_bytes
  end
  return update
end
