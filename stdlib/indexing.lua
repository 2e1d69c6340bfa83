-- The functions that order elements, or place them by index. Indices count from 0.
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"

local indexing = {}

---The k largest elements along an axis, or the smallest, in order. Of equal ones the first wins, and NaN is largest.
---@param x ms.Value
---@param k integer
---@param axis? integer the last by default
---@param options? { largest: boolean? }
---@return ms.Value values
---@return ms.Value indices int64, from 0
function indexing.topk(x, k, axis, options)
  local attrs = check.options("topk", options, { largest = { "boolean" } })
  attrs.k, attrs.axis = check.argument("topk", "k", k, "integer"), axis
  return ops.apply("topk", { x }, attrs)
end

---Sorts along an axis. Equal elements keep their order, and NaN is largest.
---@param x ms.Value
---@param axis? integer the last by default
---@param options? { descending: boolean? }
---@return ms.Value values
---@return ms.Value indices int64, from 0
function indexing.sort(x, axis, options)
  local descending = check.options("sort", options, { descending = { "boolean", false } }).descending
  return ops.apply_as("sort", "topk", { x }, { axis = axes.resolve("sort", x, axis or -1), largest = descending })
end

---1 at each id, from 0, along a new last axis, and 0 elsewhere.
---@param ids ms.Value
---@param classes integer
---@param options? { dtype: string? } int64 by default
---@return ms.Value
function indexing.one_hot(ids, classes, options)
  local attrs = check.options("one_hot", options, { dtype = { "dtype" } })
  attrs.classes = check.argument("one_hot", "the number of classes", classes, "integer")
  return ops.apply("one_hot", { ids }, attrs)
end

---x, with each element of `source` added where `index`, from 0, points along an axis.
---@param x ms.Value floats
---@param axis integer
---@param index ms.Value with the shape of x along the other axes
---@param source ms.Operand with the shape of `index`, or one that broadcasts to it
---@return ms.Value
function indexing.scatter_add(x, axis, index, source)
  axis = axes.resolve("scatter_add", x, axis)
  if not check.FLOATS[x.dtype] then
    check.fail("scatter_add: x must be a float type, not %s; cast it, or count with one_hot and sum", x.dtype)
  end
  local shape, across = check.argument("scatter_add", "the index", index, "value").shape, x.shape
  across[axis] = shape[axis] or 0
  if check.shape_text(across) ~= check.shape_text(shape) then
    local message = "scatter_add: x %s and the index %s may differ only along axis %d; reshape or expand the index"
    check.fail(message, check.shape_text(x.shape), check.shape_text(shape), axis)
  end
  if type(check.argument("scatter_add", "the source", source, "value|number")) == "number" then
    source = ops.apply("cast", { source }, { dtype = x.dtype })
  end
  ---@cast source ms.Value
  if check.shape_text(source.shape) ~= check.shape_text(shape) then
    source = functions.expand(source, shape)
  end
  local attrs = { axis = axis, size = axes.known_size("scatter_add", x, axis) }
  return functions.add(x, ops.apply_as("scatter_add", "scatter_sum", { functions.cast(source, x.dtype), index }, attrs))
end

return indexing
