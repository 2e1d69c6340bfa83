-- Sums that take several ops, or run along an axis. They compute in float32, and give x's dtype if it is a float.
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"

local statistics = {}

local KEEP = { keepdim = true }

---@param result ms.Value float32
---@param x ms.Value
---@return ms.Value
local function like(result, x)
  return check.FLOATS[x.dtype] and functions.cast(result, x.dtype) or result
end

---Running sums along an axis. Integers and bools give int64.
---@param x ms.Value
---@param axis? integer the last by default
---@param options? { reverse: boolean? } from the end
---@return ms.Value
function statistics.cumsum(x, axis, options)
  local attrs = check.options("cumsum", options, { reverse = { "boolean" } })
  attrs.axis = axis
  return ops.apply("cumsum", { x }, attrs)
end

---log(sum(exp(x))), without overflow.
---@param x ms.Value
---@param along? integer|integer[] all axes by default
---@param given? { keepdim: boolean? }
---@return ms.Value
function statistics.logsumexp(x, along, given)
  local options = check.options("logsumexp", given, { keepdim = { "boolean" } })
  axes.set("logsumexp", x, along)
  local wide = functions.cast(x, "float32")
  local top = wide:detach():max(along, KEEP)
  top = functions.where(top:abs():eq(math.huge), 0.0, top)
  local total = (wide - top):exp():sum(along, options)
  return like(total:log() + top:reshape(total.shape), x)
end

local SPREAD = { correction = { "number", 1 }, keepdim = { "boolean" } }

---@param what string
---@param x ms.Value
---@param along? integer|integer[]
---@param given? table
---@return ms.Value float32
local function variance(what, x, along, given)
  local options, count = check.options(what, given, SPREAD), 1
  for axis in pairs(axes.set(what, x, along)) do
    count = count * axes.known_size(what, x, axis)
  end
  local wide = functions.cast(x, "float32")
  local squares = (wide - wide:mean(along, KEEP)):square()
  return squares:sum(along, { keepdim = options.keepdim }) / math.max(count - options.correction + 0.0, 0.0)
end

---The variance: the sum of squared deviations, divided by their number less `correction`.
---@param x ms.Value
---@param along? integer|integer[] all axes by default
---@param options? { correction: number?, keepdim: boolean? } the correction is 1 by default
---@return ms.Value
function statistics.var(x, along, options)
  return like(variance("var", x, along, options), x)
end

---The square root of `var`. Where that is 0, so is the gradient.
---@param x ms.Value
---@param along? integer|integer[] all axes by default
---@param options? { correction: number?, keepdim: boolean? } the correction is 1 by default
---@return ms.Value
function statistics.std(x, along, options)
  local squared = variance("std", x, along, options)
  local flat = squared:eq(0)
  return like(functions.where(flat, 0.0, functions.where(flat, 1.0, squared):sqrt()), x)
end

return statistics
