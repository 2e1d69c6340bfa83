-- Arrays of doubles in plain Lua, for references: { shape = { ... }, element, element, ... } in row-major order.
-- An index is a list that counts from 1. Bools are 0 and 1.
local array = {}

function array.count(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

-- A copy of a list, with `value` at `position` if that is given.
function array.with(list, position, value)
  local copy = table.move(list, 1, #list, 1, {})
  if position then
    copy[position] = value
  end
  return copy
end

function array.part(list, first, last)
  return table.move(list, first, last, 1, {})
end

-- element(index, position) gives each one; it must not keep the index.
function array.make(shape, element)
  local out, index = { shape = shape }, {}
  for d = 1, #shape do
    index[d] = 1
  end
  for position = 1, array.count(shape) do
    out[position] = element(index, position)
    local d = #shape
    while d > 0 and index[d] == shape[d] do
      index[d], d = 1, d - 1
    end
    index[d] = d > 0 and index[d] + 1 or nil
  end
  return out
end

-- The element at an index, broadcasting: the index may be longer than the shape, and a size of 1 stretches.
function array.at(x, index)
  local shape, position = x.shape, 0
  local skip = #index - #shape
  for d = 1, #shape do
    position = position * shape[d] + (shape[d] == 1 and 0 or index[skip + d] - 1)
  end
  return x[position + 1]
end

-- The elements of x along an axis, through an index.
function array.line(x, axis, index)
  local line, at = {}, array.with(index)
  for i = 1, x.shape[axis] do
    at[axis] = i
    line[i] = array.at(x, at)
  end
  return line
end

function array.sum(count, term)
  local sum = 0
  for i = 1, count do
    sum = sum + term(i)
  end
  return sum
end

function array.map(fn, ...)
  local operands, shape, values = { ... }, {}, {}
  for _, x in ipairs(operands) do
    while #shape < #x.shape do
      table.insert(shape, 1, 1)
    end
    for d, size in ipairs(x.shape) do
      local at = #shape - #x.shape + d
      shape[at] = size == 1 and shape[at] or size
    end
  end
  return array.make(shape, function(index)
    for i, x in ipairs(operands) do
      values[i] = array.at(x, index)
    end
    local result = fn(table.unpack(values))
    return result == true and 1 or result or 0
  end)
end

-- fn(list) gives one number for each group of elements that differ only along `axes`.
function array.reduce(fn, x, axes, keepdim)
  local kept, shape = array.with(x.shape), {}
  for d, size in ipairs(x.shape) do
    local reduced = not axes
    for _, axis in ipairs(axes or {}) do
      reduced = reduced or axis == d or axis == d - #kept - 1
    end
    kept[d] = reduced and 1 or size
    shape[#shape + 1] = (keepdim or not reduced) and kept[d] or nil
  end
  local groups = array.make(kept, function()
    return {}
  end)
  array.make(x.shape, function(index, position)
    table.insert(array.at(groups, index), x[position])
  end)
  return array.make(shape, function(_, position)
    return fn(groups[position])
  end)
end

function array.slice(x, axis, first, count, step)
  return array.make(array.with(x.shape, axis, count), function(index)
    return array.at(x, array.with(index, axis, first + (index[axis] - 1) * (step or 1)))
  end)
end

function array.concat(list, axis)
  local sources = {}
  for _, x in ipairs(list) do
    for i = 1, x.shape[axis] do
      sources[#sources + 1] = { x, i }
    end
  end
  return array.make(array.with(list[1].shape, axis, #sources), function(index)
    local x, i = table.unpack(sources[index[axis]])
    return array.at(x, array.with(index, axis, i))
  end)
end

return array
