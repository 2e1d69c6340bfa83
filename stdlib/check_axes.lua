-- Checks the axes that a function over values is given. `what` names that function in errors.
local check = require "moonshard.check"

local axes = {}

---For the functions that look at their operand's shape or dtype.
---@param what string
---@param x any
---@return integer ndim
function axes.rank(what, x)
  if not check.argument(what, "x", x, "value").ndim then
    local message = "%s: the variable '%s' has no shape yet; give it one, or append the op that writes it first"
    check.fail(message, what, x.name)
  end
  return x.ndim
end

---@param what string
---@param x ms.Value
---@param axis any
---@return integer axis from 1
function axes.resolve(what, x, axis)
  local ndim = axes.rank(what, x)
  if type(axis) == "table" and not getmetatable(axis) then
    check.fail("%s: the axis must be an integer, not a table; give it before any options, as -1 for the last", what)
  end
  axis = check.argument(what, "the axis", axis, "integer")
  if axis == 0 or axis > ndim or axis < -ndim then
    local message = "%s: there is no axis %d in shape %s; axes count from 1, or from -1 at the end"
    check.fail(message, what, axis, check.shape_text(x.shape))
  end
  return axis < 0 and ndim + 1 + axis or axis
end

---@param what string
---@param x ms.Value
---@param given? integer|integer[] all by default
---@return table<integer, true> chosen by axis, from 1
function axes.set(what, x, given)
  local chosen = {}
  for axis = 1, axes.rank(what, x) do
    chosen[axis] = given == nil or nil
  end
  for _, axis in ipairs(type(given) == "table" and given or { given }) do
    chosen[axes.resolve(what, x, axis)] = true
  end
  return chosen
end

---A size of -1 is refused, since arithmetic with it would be silently wrong.
---@param what string
---@param x ms.Value
---@param axis integer from 1
---@return integer
function axes.known_size(what, x, axis)
  local shape = x.shape
  if shape[axis] == -1 then
    local message = "%s: axis %d of '%s' %s is not known until it is fed; use ms.mean, or -1 in a reshape"
    check.fail(message, what, axis, x.name, check.shape_text(shape))
  end
  return shape[axis]
end

---Refuses all but [batch, channels] and then 1 to 3 spatial axes.
---@param what string
---@param name string
---@param x any
function axes.check_grid(what, name, x)
  local ndim = axes.rank(what, check.argument(what, name, x, "value"))
  if ndim < 3 or ndim > 5 then
    local message = "%s: %s is %s; give [batch, channels] and then 1 to 3 spatial axes"
    check.fail(message, what, name, check.shape_text(x.shape))
  end
end

---A setting for each axis after the batch and the channels.
---@param what string
---@param name string
---@param value any one for all spatial axes, or a list
---@param x ms.Value
---@param rule ms.Rule
---@return any[]
function axes.per_spatial(what, name, value, x, rule)
  if type(value) ~= "table" then
    local list = {}
    for axis = 1, x.ndim - 2 do
      list[axis] = check.argument(what, name, value, rule)
    end
    return list
  elseif #value ~= x.ndim - 2 then
    local message = "%s: %s has %d entries, but x %s has %d spatial axes; give one for each, or a single value"
    check.fail(message, what, name, #value, check.shape_text(x.shape), x.ndim - 2)
  end
  return check.list(what, name, value, rule)
end

return axes
