-- The policy of a Trainer: which axes its programs are compiled for, and what is split over each. The passes know no
-- axis by name.
local check = require "moonshard.check"
local mesh = require "moonshard.mesh"

---@class ms.Axis one of a program's mesh
---@field name string
---@field factor_of string the name by which ms.place knows it
---@field kind "model"|"batch"|"storage"|"time"
---@field gradient "whole"|"partial"|"either" what a step leaves to the optimizer
---@field size? integer
---@field rank? integer
---@field ring_id? integer

---@class ms.Sharding the ranks that would hold the same slice of a parameter, as two factors
---@field name string of its axis
---@field within ms.Group the ranks that hold one copy of the parameters between them
---@field across ms.Group those that hold the same shard
---@field experts? ms.Sharding that of the parameters which ep splits, if that leaves them anything to shard over

local axes = {}

---@param name string
---@param group ms.Group
---@param kind "model"|"batch"|"storage"
---@param gradient "whole"|"partial"|"either"
---@param factor_of? string
---@return ms.Axis
function axes.over(name, group, kind, gradient, factor_of)
  local axis = { name = name, factor_of = factor_of or name, kind = kind, gradient = gradient }
  axis.size, axis.rank, axis.ring_id = group.size, group.rank, group.ring_id
  return axis
end

---Of a block of this many consecutive ranks of dp_cp, how many shard one expert between them. They lie in that block.
---@param groups ms.Mesh
---@param size integer
---@return integer
function axes.expert_block(groups, size)
  if size % (groups.ep.size * groups.cp.size) == 0 then
    return size // groups.ep.size
  end
  local common = groups.cp.size
  while size > 0 do
    common, size = size, common % size
  end
  return common
end

---@param name string
---@param whole ms.Group
---@param size integer
---@return ms.Sharding?
local function shards_of(name, whole, size)
  if size > 1 then
    local within, across = mesh.factor(whole, size)
    return { name = name, within = within, across = across }
  end
end

---The groups of the option shard_parameters, or nil if there is nothing to shard over. Every rank calls it.
---@param groups ms.Mesh
---@param option? boolean|integer
---@return ms.Sharding?
function axes.sharding(groups, option)
  local all = groups.dp_cp
  local size = option == true and all.size or option or 1 ---@cast size integer
  if all.size % size ~= 0 then
    local message = "Trainer: shard_parameters = %d (--fsdp-size) does not divide %s = %d; give a divisor"
    check.fail(message, size, groups.cp.size > 1 and "dp x cp" or "dp", all.size)
  end
  local sharding = shards_of("fsdp", all, size)
  if sharding and groups.ep.size > 1 then
    sharding.experts = shards_of("expert_fsdp", groups.expert_dp_cp, axes.expert_block(groups, size))
  end
  return sharding
end

---The ranks that tp, ep and pp give the same slice of a parameter, and how they would shard it.
---@param groups ms.Mesh
---@param sharding? ms.Sharding
---@param spec ms.ParamSpec
---@return ms.Group
---@return ms.Sharding?
function axes.replicas(groups, sharding, spec)
  if spec.experts and groups.ep.size > 1 then
    return groups.expert_dp_cp, sharding and sharding.experts
  end
  return groups.dp_cp, sharding
end

---Whether a pipeline rank has a parameter or a state.
---@param spec ms.ParamSpec
---@param rank integer
---@return boolean
function axes.is_held(spec, rank)
  return not spec.holders or spec.holders >> rank & 1 == 1
end

---The axis along which a parameter is sharded: its first, which needs no repacking, unless that is too short.
---@param spec ms.ParamSpec
---@param groups ms.Mesh
---@param shards integer
---@return integer? axis nil for one with nothing to split
function axes.shard_axis(spec, groups, shards)
  local best, longest = nil, 0
  for axis, size in ipairs(spec.shape) do
    local own = axis == spec.split and size // groups.tp.size or size
    if axis == 1 and spec.experts then -- whole experts would be too uneven a share
      own = size % (groups.ep.size * shards) == 0 and size // groups.ep.size or 0
    end
    if size == 0 then
      return nil
    elseif own >= shards then
      return axis
    elseif own > longest then
      best, longest = axis, own
    end
  end
  return best
end

---The axes that split the model's own tensors.
---@param groups ms.Mesh
---@return ms.Axis[]
local function of_model(groups)
  local list = { axes.over("tp", groups.tp, "model", "either") }
  list[#list + 1] = groups.cp.size > 1 and axes.over("cp", groups.cp, "model", "partial") or nil
  return list
end

---@param list ms.Axis[]
---@param sharding? ms.Sharding
---@param kind "model"|"storage"
local function add_shards(list, sharding, kind)
  for _, each in ipairs { sharding, sharding and sharding.experts } do
    list[#list + 1] = axes.over(each.name, each.within, kind, "whole")
  end
end

---For a program that works on stored variables as they lie, such as an initializer or an update rule.
---@param groups ms.Mesh
---@param sharding? ms.Sharding
---@param reproducible? boolean shards are then gathered, so that sums over a tensor do not depend on them
---@return table layout
function axes.stored(groups, sharding, reproducible)
  local list = of_model(groups)
  list[#list + 1] = groups.ep.size > 1 and axes.over("ep", groups.ep, "model", "whole") or nil
  add_shards(list, sharding, reproducible and "storage" or "model")
  return { axes = list, ring_id = groups.tp.ring_id, reproducible = reproducible }
end

---@param groups ms.Mesh
---@param shares_rows boolean
---@return ms.Group
local function running_together(groups, shares_rows)
  if groups.cp.size > 1 then
    return groups.world
  elseif shares_rows then
    return groups.model.size > 1 and groups.world or groups.dp
  end
  return groups.pp.size > 1 and groups.model or groups.tp
end

---For a model on a batch.
---@param groups ms.Mesh
---@param sharding? ms.Sharding
---@param batch ms.Batch
---@param micro_batch_size? integer
---@return table layout
function axes.batched(groups, sharding, batch, micro_batch_size)
  local list = of_model(groups)
  if groups.ep.size > 1 then
    list[#list + 1] = axes.over("dp", groups.expert_dp, "batch", "partial")
    -- A reproducible run cuts the batch for ep first: see feeds.share_rows.
    table.insert(list, #list + (batch.reproducible and 0 or 1), axes.over("ep", groups.ep, "batch", "partial", "dp"))
  elseif not batch.alone then
    list[#list + 1] = axes.over("dp", groups.dp, "batch", "partial")
  end
  add_shards(list, sharding, "storage")
  list[#list + 1] = { name = "mb", factor_of = "dp", kind = "time", gradient = "partial" }
  local ring_id = running_together(groups, groups.dp.size > 1 and not batch.alone).ring_id
  local layout = { axes = list, ring_id = ring_id, first_row = batch.first_row, micro_batch_size = micro_batch_size }
  layout.reproducible = batch.reproducible
  return layout
end

return axes
