-- Context parallelism: the policy that splits a model's positions over cp, and lets attention see all of them.
local building = require "moonshard.building"
local check = require "moonshard.check"
local ops = require "moonshard.ops"

local context_parallel = {}

---How many ranks share each sequence. A run with a key-value cache adds a few positions at a time, so each rank runs
---all of it.
---@return integer
function context_parallel.size()
  local model = building.frame.model
  return model and not model.capacity and model.cp_size or 1
end

---@param x ms.Value
---@param attrs table those of `place`, other than its axis of the mesh
---@return ms.Value
local function place(x, attrs)
  if context_parallel.size() == 1 or not check.is_variable(x) then
    return x
  end
  local model = building.frame.model --[[@as ms.Graph]]
  attrs.over, attrs.to = "cp", attrs.to or "split"
  model.uses_cp = model.uses_cp or attrs.to == "split"
  return (ops.apply("place", { x }, attrs))
end

---Gives each rank a run of the positions. Sequence parallelism splits that run further, so its gathers stay within it.
---@param x ms.Value
---@param axis integer
---@param unit? integer
---@return ms.Value
function context_parallel.split(x, axis, unit)
  return place(x, { axis = axis, unit = unit, outermost = true })
end

---@param x ms.Value
---@return ms.Value
function context_parallel.gather(x)
  return place(x, { to = "replicated" })
end

---@param x ms.Variable [..., heads * size]
---@param size integer
---@param copies integer
---@return ms.Variable repeated [..., heads * copies * size]
local function repeat_heads(x, size, copies)
  if copies == 1 then
    return x
  end
  local last, apart, joined = x.ndim, x.shape, x.shape
  apart[last], apart[last + 1], apart[last + 2] = joined[last] // size, 1, size
  x = ops.apply("reshape", { x }, { shape = apart })
  apart[last + 1], joined[last] = copies, joined[last] * copies
  return (ops.apply("reshape", { (ops.apply("expand", { x }, { shape = apart })) }, { shape = joined }))
end

---How often each key head has to be repeated for every rank to get whole groups of heads.
---@param heads integer
---@param kv_heads integer
---@return integer? copies nil if the query heads do not divide among the ranks
local function copies_needed(heads, kv_heads)
  local tp = building.frame.model.tp_size
  local ranks = context_parallel.size() * (kv_heads % tp == 0 and tp or 1)
  for copies = 1, context_parallel.size() do
    if kv_heads * copies % ranks == 0 then
      return heads % (kv_heads * copies) == 0 and copies or nil
    end
  end
end

---The size of a head, unless the operands are no batch of sequences, or are ones that the op will refuse.
---@param inputs ms.Value[]
---@param heads integer
---@return integer?
local function head_size(inputs, heads)
  local q, k, v = inputs[1], inputs[2], inputs[3]
  for i = 1, 3 do
    if not check.is_variable(inputs[i]) or inputs[i].ndim < 3 or inputs[i].ndim ~= q.ndim then
      return nil
    end
  end
  local width, kv_width = q.shape[q.ndim], k.shape[k.ndim]
  local fits = heads > 0 and kv_width > 0 and width >= kv_width and width % heads == 0 and width % kv_width == 0
  return fits and v.shape[v.ndim] == kv_width and kv_width % (width // heads) == 0 and width // heads or nil
end

---The op `attention`, from and to split positions. Where the heads divide, each rank takes all the positions of some
---heads. Otherwise it takes its own queries and all the keys, and a fold evens out the causal work.
---@param inputs ms.Value[] q, k, v and the optional ones
---@param attrs table
---@return ms.Value
function context_parallel.attention(inputs, attrs)
  local size = context_parallel.size() > 1 and head_size(inputs, attrs.heads)
  if not size then
    return (ops.apply("attention", inputs, attrs))
  end
  local last = inputs[1].ndim
  local kv_heads = inputs[2].shape[last] // size
  local copies = copies_needed(attrs.heads, kv_heads)
  if copies then
    inputs[1] = place(inputs[1], { axis = last, unit = attrs.heads // (kv_heads * copies) * size })
    for i = 2, 3 do
      inputs[i] = place(repeat_heads(inputs[i] --[[@as ms.Variable]], size, copies), { axis = last, unit = size })
    end
  else
    inputs[1] = place(inputs[1], { axis = last - 1, outermost = true, folded = attrs.causal })
    inputs[2], inputs[3] = context_parallel.gather(inputs[2]), context_parallel.gather(inputs[3])
  end
  return context_parallel.split(ops.apply("attention", inputs, attrs), last - 1, 1)
end

return context_parallel
