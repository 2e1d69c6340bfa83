-- One rank's optimizer without its memory: the sizes of its buffers, and the ops that it runs in a step.
local Rule = require "moonshard.optim.rule"
local core = require "moonshard.core"
local mesh = require "moonshard.mesh"

---@class ms.UpdateOp one op of the optimizer's update
---@field type string a collective or a fused kernel
---@field when "ready"|"early"|"late"|"updating"
---@field bytes integer
---@field bucket? integer
---@field ring? string the rest are a collective's
---@field ranks? integer[]
---@field buffer? string
---@field dtype? string

---@class ms.UpdateOutline
---@field gradient_bytes integer
---@field state_bytes integer moments and masters
---@field moments integer for each trained element
---@field flat_bytes integer a sharded optimizer's buffer of parameters
---@field table_bytes integer
---@field ops ms.UpdateOp[]
---@field arena_bytes integer of a user's rule
---@field rule_ops ms.OpCost[] likewise

local outline = {}

---@param store ms.ParamStore
---@param params ms.TrainedParam[]
---@param tp integer
---@return table[] tensors as the native layout takes them
local function flat_tensors(store, params, tp)
  local tensors = {}
  for i, param in ipairs(params) do
    local spec = param.spec
    local split, whole, own = tp > 1 and spec.split ~= nil, store:elements(spec)
    local slices = store:slices(spec)
    tensors[i] = { count = own, mean_count = slices > 1 and whole // slices or own, dtype = spec.dtype, split = split }
    tensors[i].holders, tensors[i].decayed = spec.holders, param.decay_mult ~= 0
    tensors[i].team, tensors[i].experts = param.team, param.experts
  end
  return tensors
end

---@param groups ms.Mesh
---@return table<string, ms.Group> rings those of no team, by their part in the update
local function rings_of(groups)
  return { tensor = groups.tp, all = groups.world, model = groups.pp.size > 1 and groups.model or groups.tp }
end

---@param trainer ms.Trainer as the rank in question
---@param settings ms.OptimizerSettings
---@param params ms.TrainedParam[]
---@param sums_copies boolean of the step's summary
---@return ms.UpdateOutline
function outline.make(trainer, settings, params, sums_copies)
  local groups, rings, sizes = trainer.mesh, rings_of(trainer.mesh), {}
  for part, ring in pairs(rings) do
    sizes[part] = #ring.ranks
  end
  local made = core.outline_optimizer(flat_tensors(trainer.store, params, groups.tp.size), settings, sizes, sums_copies)
  for _, op in ipairs(made.ops) do
    if op.over == "tied" then
      op.ring, op.ranks = "tied", {}
      for i, rank in ipairs(trainer.store:ranks(op.holders)) do
        op.ranks[i] = groups.pp.ranks[rank + 1]
      end
    elseif op.over then
      local ring = rings[op.over] or settings.teams[op.team][op.over]
      op.ring, op.ranks = mesh.ring_name(ring.ring_id), ring.ranks
    end
  end
  made.arena_bytes, made.rule_ops = 0, {}
  if settings.update then
    local rule <close> = Rule.compile(settings, params, groups)
    local summary = rule:summary()
    made.arena_bytes, made.rule_ops = summary.arena_bytes, rule:costs()
    made.table_bytes = made.table_bytes + summary.constant_bytes
  end
  return made
end

---For a use that trains nothing.
---@return ms.UpdateOutline
function outline.none()
  local made = { moments = 0, gradient_bytes = 0, state_bytes = 0, flat_bytes = 0, table_bytes = 0, arena_bytes = 0 }
  made.ops, made.rule_ops = {}, {}
  return made
end

---@param ops ms.UpdateOp[]
---@return string
function outline.listing(ops)
  local lines, heading = { "update" }, nil
  for _, op in ipairs(ops) do
    local is_early = op.when == "ready" or op.when == "early"
    local wanted = is_early and "as each bucket's gradients are final" or "after backward, and a wait for those started"
    if wanted ~= heading then
      lines[#lines + 1], heading = wanted, wanted
    end
    local operands = { op.buffer }
    operands[#operands + 1] = op.bucket and "bucket = " .. op.bucket
    operands[#operands + 1] = op.ring and ("ring = %s, dtype = %s"):format(op.ring, op.dtype)
    local start = op.ring and op.when == "early" and "start " or ""
    lines[#lines + 1] = ("  %s%s(%s)  -- %d bytes"):format(start, op.type, table.concat(operands, ", "), op.bytes)
  end
  return table.concat(lines, "\n") .. "\nend"
end

return outline
