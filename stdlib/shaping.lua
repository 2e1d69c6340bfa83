-- The functions that add, drop, pad or reverse axes.
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local creation = require "moonshard.creation"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"

local shaping = {}

---@param what string
---@param x ms.Value
---@param axis any
---@return ms.Value
local function with_new_axis(what, x, axis)
  local count = axes.rank(what, x) + 1
  local shape = x.shape
  axis = check.argument(what, "the axis", axis, "integer")
  if axis == 0 or math.abs(axis) > count then
    local message = "%s: for shape %s the new axis must be 1 to %d, or -1 to -%d from the end, not %d"
    check.fail(message, what, check.shape_text(shape), count, count, axis)
  end
  table.insert(shape, axis < 0 and count + 1 + axis or axis, 1)
  return functions.reshape(x, shape)
end

---Adds an axis of size 1.
---@param x ms.Value
---@param axis integer its place in the result
---@return ms.Value
function shaping.unsqueeze(x, axis)
  return with_new_axis("unsqueeze", x, axis)
end

---Drops those of the axes that have size 1.
---@param x ms.Value
---@param along? integer|integer[] all by default
---@return ms.Value
function shaping.squeeze(x, along)
  local chosen, shape = axes.set("squeeze", x, along), {}
  for axis, size in ipairs(x.shape) do
    if size ~= 1 or not chosen[axis] then
      shape[#shape + 1] = size
    end
  end
  return functions.reshape(x, shape)
end

---Joins values of one shape along a new axis.
---@param values ms.Value[]
---@param axis? integer its place in the result, the first by default
---@return ms.Value
function shaping.stack(values, axis)
  local parts = check.list("stack", "the values", check.argument("stack", "the values", values, "table"), "value")
  if #parts == 0 then
    check.fail "stack: the list of values is empty"
  end
  for i, value in ipairs(values) do
    parts[i] = with_new_axis("stack", value, axis or 1)
    local first, own = check.shape_text(values[1].shape), check.shape_text(value.shape)
    if own ~= first then
      check.fail("stack: value %d has shape %s, but the first has %s; pad them, or use concat", i, own, first)
    end
  end
  return functions.concat(parts, axis)
end

---Reverses the order of the elements along some axes.
---@param x ms.Value
---@param along integer|integer[]
---@return ms.Value
function shaping.flip(x, along)
  return ops.apply("flip", { x }, { axes = check.argument("flip", "the axes", along, "integer|table") })
end

---@param x ms.Value
---@param axis integer
---@param size integer
---@return integer[] shape x's, with that size along the axis
local function resized(x, axis, size)
  local shape = {}
  for other = 1, x.ndim do
    shape[other] = other == axis and size or axes.known_size("pad", x, other)
  end
  return shape
end

---What each mode puts before x along an axis, or after it.
---@type table<string, fun(x: ms.Value, axis: integer, count: integer, before: boolean, value: number): ms.Value>
local BORDERS = {}

function BORDERS.constant(x, axis, count, _, value)
  return creation.full(resized(x, axis, count), value, { dtype = x.dtype })
end

function BORDERS.replicate(x, axis, count, before)
  local edge = before and 1 or -1
  return functions.expand(functions.slice(x, axis, edge, edge), resized(x, axis, count))
end

function BORDERS.reflect(x, axis, count, before)
  local first = before and 2 or -count - 1
  return shaping.flip(functions.slice(x, axis, first, first + count - 1), axis)
end

function BORDERS.circular(x, axis, count, before)
  return before and functions.slice(x, axis, -count, -1) or functions.slice(x, axis, 1, count)
end

local PAD = {
  mode = { "string", "constant", choices = { "constant", "reflect", "replicate", "circular" } },
  value = { "number" },
}

---@param x ms.Value
---@param axis integer
---@param before integer
---@param after integer
---@param options { mode: string, value: number? }
---@return ms.Value
local function pad_axis(x, axis, before, after, options)
  local size, mode = axes.known_size("pad", x, axis), options.mode
  local first, last = 1 - math.min(before, 0), size + math.min(after, 0)
  local most = ({ reflect = size - 1, circular = size })[mode]
  if first > last + 1 then
    check.fail("pad: %d and %d would remove more than the %d elements along axis %d", before, after, size, axis)
  elseif most and math.max(before, after) > most then
    check.fail("pad: '%s' adds at most %d to each end of axis %d, not %d", mode, most, axis, math.max(before, after))
  end
  local parts = { last - first + 1 == size and x or functions.slice(x, axis, first, last) }
  if before > 0 then
    table.insert(parts, 1, BORDERS[mode](x, axis, before, true, options.value or 0))
  end
  if after > 0 then
    table.insert(parts, BORDERS[mode](x, axis, after, false, options.value or 0))
  end
  return #parts == 1 and parts[1] or functions.concat(parts, axis)
end

---Adds elements at the ends of the last axes. A negative count removes them.
---@param x ms.Value
---@param counts integer[] before and after the last axis, then before and after the one before it, and so on
---@param given? { mode: "constant"|"reflect"|"replicate"|"circular"?, value: number? } zeros by default
---@return ms.Value
function shaping.pad(x, counts, given)
  local options, ndim = check.options("pad", given, PAD), axes.rank("pad", x)
  counts = check.list("pad", "the counts", check.argument("pad", "the counts", counts, "table"), "integer")
  if #counts % 2 ~= 0 or #counts > 2 * ndim then
    local message = "pad: the counts are pairs, from the last axis back; shape %s takes up to %d numbers, not %d"
    check.fail(message, check.shape_text(x.shape), 2 * ndim, #counts)
  elseif options.value and options.mode ~= "constant" then
    check.fail("pad: the mode '%s' takes no value; leave out one of them", options.mode)
  end
  for pair = 1, #counts // 2 do
    local before, after = counts[2 * pair - 1], counts[2 * pair]
    if before ~= 0 or after ~= 0 then
      x = pad_axis(x, ndim + 1 - pair, before, after, options)
    end
  end
  return x
end

return shaping
