-- How far a value on the layout may be from one rank's, and how far it is.
local ms = require "moonshard"
local mesh = require "moonshard.mesh"

local measure = {}

---@class ms.Tolerance all are relative
---@field dtype string
---@field loss number
---@field norm number of all gradients together
---@field tensor number the norm of a difference, over that of the tensor
---@field floor number what any gradient may differ by besides, over the norm of all

---@type ms.Tolerance[] coarsest first
local TOLERANCES = {
  { dtype = "bfloat16", loss = 5e-3, norm = 2e-2, tensor = 5e-2, floor = 2e-3 },
  { dtype = "float16", loss = 1e-3, norm = 5e-3, tensor = 1e-2, floor = 3e-4 },
  { dtype = "float32", loss = 1e-5, norm = 1e-4, tensor = 1e-3, floor = 1e-6 },
}

-- Where the layouts round a sum differently, a cast may round the other way, by an eighth or a quarter.
local FP8 = { dtype = "fp8", loss = 1e-2, norm = 5e-2, tensor = 0.3, floor = 1e-2 }

local EXACT = { dtype = "exact", loss = 0, norm = 0, tensor = 0, floor = 0 }

---That of the coarsest type that a step rounds to. A reproducible run has none, unless tp, cp or ep cut its sums.
---@param trainer ms.Trainer
---@param graph ms.Graph
---@return ms.Tolerance
function measure.tolerance(trainer, graph)
  local groups = trainer.mesh
  if trainer.options.reproducible and groups.tp.size * groups.cp.size * groups.ep.size == 1 then
    return EXACT
  elseif trainer.fp8 then
    return FP8
  end
  local used = { [trainer.options.optimizer.options.reduce_dtype or "float32"] = true }
  used.float16 = used.float16 or mesh.tf32 -- TF32 has as many digits
  for _, variable in ipairs(graph.program.handle:variables()) do
    used[variable.dtype or "float32"] = true
  end
  if used.bfloat16 then
    return TOLERANCES[1]
  end
  return TOLERANCES[used.float16 and 2 or 3]
end

---The largest of the ranks' numbers, with NaN as infinity. Each rank judges its own copies, and all decide alike.
---@param x number
---@return number
function measure.worst(x)
  return ms.all_reduce(ms.tensor(x == x and x + 0.0 or math.huge), { op = "max" }):item()
end

---@class ms.Gap
---@field distance number
---@field size number of one rank's value
---@field allowed number
---@field share number of what is allowed, on the worst rank; above 1 is a difference

---Every rank calls it.
---@param got number|ms.Tensor
---@param wanted number|ms.Tensor
---@param relative number
---@param absolute number
---@return ms.Gap
function measure.gap(got, wanted, relative, absolute)
  local distance, size
  if type(got) == "number" then
    distance, size = math.abs(got - wanted), math.abs(wanted --[[@as number]])
  else
    got, wanted = ms.tensor(got, "float32"), ms.tensor(wanted, "float32")
    distance = ms.norm(ms.where(ms.eq(got, wanted), 0, got - wanted)):item() -- a mask's infinities are equal
    size = ms.norm(wanted):item()
    if distance == 0 and relative == 0 then -- the square of a tiny difference is 0
      distance = ms.sum(ms.abs(ms.where(ms.eq(got, wanted), 0, got - wanted))):item()
    end
  end
  local allowed = relative * size + absolute
  local share = measure.worst(distance == 0 and 0 or distance / allowed)
  return { distance = measure.worst(distance), size = size, allowed = allowed, share = share }
end

---@param gap ms.Gap between tensors
---@return string
function measure.describe(gap)
  if gap.distance == math.huge then
    return "it is not finite on one side or both"
  end
  return ("its norm on one rank is %.3g, and that of the difference is %.3g, where %.2g is allowed"):format(
    gap.size,
    gap.distance,
    gap.allowed
  )
end

return measure
