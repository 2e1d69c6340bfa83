-- Collectives: at once on tensors, or appended to a hand-built program. A model needs none; its placements give them.
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local ops = require "moonshard.ops"
local sorted = require "moonshard.sorted"

local collectives = {}

---@class ms.GroupOptions
---@field group? ms.Group|integer a group or a ring's id; all ranks by default. Roots and peers are ranks within it

---Checks the options, which become the op's attributes.
---@param what string
---@param given? table
---@param spec table<string, ms.Rule>
---@return table
local function attributes(what, given, spec)
  if building.frame.model and building.frame.program then
    check.fail("%s: a model describes the whole batch on one device, so it has no collectives; use ms.place", what)
  end
  spec.group = { "table|integer", 0 }
  local attrs = check.options(what, given, spec)
  attrs.ring_id, attrs.group = attrs.group, nil
  return attrs
end

local INTEGER, LIST = { "integer" }, { "table" }

---Combines the members' values, by default as their sum, and gives each the result.
---@param x ms.Operand
---@param options? { group: ms.Group|integer?, op: "sum"|"max"|"min"|"product"|"mean"? }
---@return ms.Value
function collectives.all_reduce(x, options)
  local op = { "string", "sum", choices = { "sum", "max", "min", "product", "mean" } }
  local attrs = attributes("all_reduce", options, { op = op })
  attrs.reduce_type, attrs.op = attrs.op, nil
  return ops.apply("all_reduce", { x }, attrs)
end

---Joins the members' values along an axis. `sizes` gives each one's extent, where they differ.
---@param x ms.Value
---@param options? { group: ms.Group|integer?, axis: integer?, sizes: integer[]? }
---@return ms.Value
function collectives.all_gather(x, options)
  return ops.apply("all_gather", { x }, attributes("all_gather", options, { axis = INTEGER, sizes = LIST }))
end

---Sums the members' values, and gives each its slice along an axis.
---@param x ms.Value
---@param options? { group: ms.Group|integer?, axis: integer?, sizes: integer[]? }
---@return ms.Value
function collectives.reduce_scatter(x, options)
  return ops.apply("reduce_scatter", { x }, attributes("reduce_scatter", options, { axis = INTEGER, sizes = LIST }))
end

---Sends slice i along `split_axis` to member i, and joins what arrives along `concat_axis`.
---@param x ms.Value
---@param options? { group: ms.Group|integer?, split_axis: integer?, concat_axis: integer? }
---@return ms.Value
function collectives.all_to_all(x, options)
  local spec = { split_axis = INTEGER, concat_axis = INTEGER, split_sizes = LIST, concat_sizes = LIST }
  return ops.apply("all_to_all", { x }, attributes("all_to_all", options, spec))
end

---The root's value. The others pass one of the same shape and dtype.
---@param x ms.Operand
---@param options? { group: ms.Group|integer?, root: integer? }
---@return ms.Value
function collectives.broadcast(x, options)
  return ops.apply("broadcast", { x }, attributes("broadcast", options, { root = INTEGER }))
end

---Waits until the peer receives.
---@param x ms.Operand
---@param peer integer
---@param options? ms.GroupOptions
function collectives.send(x, peer, options)
  local attrs = attributes("send", options, {})
  attrs.peer = check.argument("send", "the peer", peer, "integer")
  ops.apply("send", { x }, attrs)
end

---Waits for what the peer sends.
---@param shape integer[]
---@param peer integer
---@param options? { group: ms.Group|integer?, dtype: string? }
---@return ms.Value
function collectives.recv(shape, peer, options)
  local attrs = attributes("recv", options, { dtype = { "dtype", "float32" } })
  attrs.shape = check.argument("recv", "the shape", shape, "shape")
  attrs.peer = check.argument("recv", "the peer", peer, "integer")
  return ops.apply("recv", nil, attrs)
end

---Waits until every member has called it.
---@param options? ms.GroupOptions
function collectives.barrier(options)
  ops.apply("barrier", nil, attributes("barrier", options, {}))
end

---The keys, dtypes and shapes of a table of tensors, as bytes.
---@param tensors table<string|integer, ms.Tensor>
---@return string
local function pack_header(tensors)
  local parts = {}
  for key, tensor in sorted.pairs(check.argument("broadcast_table", "the root's value", tensors, "table")) do
    check.argument("broadcast_table", "each key", key, "string|integer")
    check.argument("broadcast_table", ("'%s'"):format(key), tensor, "tensor")
    parts[#parts + 1] = string.pack("zszz", type(key), key, tensor.dtype, table.concat(tensor.shape, " "))
  end
  return table.concat(parts)
end

---Gives every member the root's table of tensors. The others need not know its keys or shapes, and may pass nil.
---@param tensors? table<string|integer, ms.Tensor>
---@param options? { group: ms.Group|integer?, root: integer? }
---@return table<string|integer, ms.Tensor>
function collectives.broadcast_table(tensors, options)
  local _ <close> = building.eager()
  local attrs = attributes("broadcast_table", options, { root = { "integer", 0 } })
  local ring_id = type(attrs.ring_id) == "table" and attrs.ring_id.ring_id or attrs.ring_id
  local is_root = core.group(ring_id).rank == attrs.root

  ---@param tensor? ms.Tensor the root's
  ---@param shape integer[]
  ---@param dtype string
  local function share(tensor, shape, dtype)
    tensor = tensor or ops.apply("fill_constant", nil, { shape = shape, dtype = dtype }) --[[@as ms.Tensor]]
    return ops.apply("broadcast", { tensor }, attrs) --[[@as ms.Tensor]]
  end

  local own = is_root and tensors or {}
  local header = is_root and pack_header(tensors --[[@as table]]) or ""
  local length = share(core.tensor(#header, "int64"), {}, "int64"):item()
  local words = (length + 7) // 8
  header = share(core.from_bytes(header .. ("\0"):rep(8 * words - #header), nil, "int64"), { words }, "int64"):bytes()

  local result, at = {}, 1
  while at <= length do
    local kind, key, dtype, sizes
    kind, key, dtype, sizes, at = string.unpack("zszz", header, at)
    key = kind == "number" and tonumber(key) or key
    local shape = {}
    for size in sizes:gmatch "%d+" do
      shape[#shape + 1] = tonumber(size)
    end
    result[key] = share(own[key], shape, dtype)
  end
  return result
end

return collectives
