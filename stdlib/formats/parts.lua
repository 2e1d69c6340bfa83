-- Tensors that are not read yet. Formats differ in how they cut, join and turn matrices, and these compose those steps
-- so that a read fetches only the slice that was asked for.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"

local parts = {}

---@class ms.formats.Part
---@field shape integer[]
---@field dtype string
---@field read fun(axis: integer?, first: integer?, last: integer?): ms.Tensor a scalar has no axis
---@field at_once? boolean a slice of it costs as much as the whole

local BLOCK_BYTES = 4 << 20

---@param shape integer[]
---@param axis integer
---@param size integer
---@return integer[] copy
function parts.resized(shape, axis, size)
  local copy = { table.unpack(shape) }
  copy[axis] = size
  return copy
end

---@param shape integer[]
---@return integer
function parts.elements(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

---@param part { shape: integer[], dtype: string }
---@return integer
function parts.bytes(part)
  return parts.elements(part.shape) * check.DTYPE_BYTES[part.dtype]
end

---@param source ms.Source|table or a safetensors file
---@param name string
---@return ms.formats.Part? nil if there is no such tensor
function parts.of(source, name)
  local about = source:describe(name)
  local function read(axis, first, last)
    return source:read(name, axis, first, last)
  end
  return about and { shape = about.shape, dtype = about.dtype, read = read }
end

---A view that reads a 16-bit parameter's float32 master where there is one, for a copy in another dtype.
---@param source ms.Source
---@return ms.Source
function parts.precise(source)
  return setmetatable({ precise = true }, { __index = source })
end

---@param part ms.formats.Part
---@param along integer an axis
---@param skip integer
---@param size integer
---@return ms.formats.Part
function parts.narrowed(part, along, skip, size)
  local function read(axis, first, last)
    if axis == along then
      return part.read(axis, skip + first, skip + last)
    end
    return ms.slice(part.read(axis, first, last), along, skip + 1, skip + size)
  end
  return size == part.shape[along] and part
    or { shape = parts.resized(part.shape, along, size), dtype = part.dtype, read = read }
end

---@param part ms.formats.Part a matrix, or a vector, which stays as it is
---@return ms.formats.Part
function parts.transposed(part)
  local function read(axis, first, last)
    return ms.transpose(part.read(3 - axis, first, last), 1, 2)
  end
  return #part.shape == 1 and part or { shape = { part.shape[2], part.shape[1] }, dtype = part.dtype, read = read }
end

---@param part ms.formats.Part
---@param shape integer[] its own, give or take a last axis of size 1
---@return ms.formats.Part
function parts.reshaped(part, shape)
  local function read(axis, first, last)
    return ms.reshape(part.read(axis, first, last), parts.resized(shape, axis, last - first + 1))
  end
  return #shape == #part.shape and part or { shape = shape, dtype = part.dtype, read = read }
end

---Of items that lie end to end on an axis, those that a range meets.
---@generic T
---@param items T[] each has a `shape`
---@param along integer the axis that they are joined on
---@param axis integer that of the range
---@param first integer
---@param last integer
---@param take fun(item: T, axis: integer, first: integer, last: integer): any gets the range within an item
---@return any[] taken
function parts.pick(items, along, axis, first, last, take)
  local taken, before = {}, 0
  for _, item in ipairs(items) do
    local size = item.shape[along]
    if axis ~= along then
      taken[#taken + 1] = take(item, axis, first, last)
    elseif first <= before + size and last > before then
      taken[#taken + 1] = take(item, axis, math.max(first - before, 1), math.min(last - before, size))
    end
    before = before + size
  end
  return taken
end

---@param items { shape: integer[] }[]
---@param along integer
---@return integer[] shape of them end to end
function parts.joined_shape(items, along)
  local size = 0
  for _, item in ipairs(items) do
    size = size + item.shape[along]
  end
  return parts.resized(items[1].shape, along, size)
end

---@param list ms.formats.Part[] of one dtype
---@return ms.formats.Part rows of each in turn
function parts.stacked(list)
  local function read(axis, first, last)
    local pieces = parts.pick(list, 1, axis, first, last, function(part, ...)
      return part.read(...)
    end)
    return #pieces == 1 and pieces[1] or ms.concat(pieces, 1)
  end
  return { shape = parts.joined_shape(list, 1), dtype = list[1].dtype, read = read }
end

---@param list ms.formats.Part[] of one shape
---@return ms.formats.Part pile [#list, ...], which is float32 if their types differ
function parts.piled(list)
  local shape, dtype = { #list, table.unpack(list[1].shape) }, list[1].dtype
  for _, part in ipairs(list) do
    dtype = part.dtype == dtype and dtype or "float32"
  end
  local function read(axis, first, last)
    local pieces = {}
    for i = axis == 1 and first or 1, axis == 1 and last or #list do
      local piece = axis == 1 and list[i].read(1, 1, shape[2]) or list[i].read(axis - 1, first, last)
      pieces[#pieces + 1] = ms.reshape(ms.cast(piece, dtype), { 1, table.unpack(piece.shape) })
    end
    return #pieces == 1 and pieces[1] or ms.concat(pieces, 1)
  end
  return { shape = shape, dtype = dtype, read = read }
end

---The reverse. Reading one leaves the others alone.
---@param pile ms.formats.Part
---@param i integer
---@return ms.formats.Part
function parts.member(pile, i)
  local shape = { table.unpack(pile.shape, 2) }
  local function read(axis, first, last)
    local whole = ms.reshape(pile.read(1, i, i), shape)
    return last - first + 1 == shape[axis] and whole or ms.slice(whole, axis, first, last)
  end
  return { shape = shape, dtype = pile.dtype, read = read, at_once = true }
end

---A matrix with a low-rank adapter added. It is float32, since the change is often below a 16-bit weight's last digit.
---@param weight ms.formats.Part [..., rows, columns]
---@param left ms.formats.Part [..., rows, rank]
---@param right ms.formats.Part [..., rank, columns]
---@param scale fun(): number
---@return ms.formats.Part sum weight + scale * left right
function parts.adapted(weight, left, right, scale)
  local function read(axis, first, last)
    local function wide(part, rank_axis)
      local values = axis ~= rank_axis and part.read(axis, first, last) or part.read(1, 1, part.shape[1])
      return ms.cast(values, "float32")
    end
    return wide(weight) + ms.matmul(wide(left, #left.shape) * scale(), wide(right, #right.shape - 1))
  end
  return { shape = weight.shape, dtype = "float32", read = read }
end

---@param values ms.Tensor
---@return number size of the largest, or NaN if any is
local function largest(values)
  return math.max(values:max():item(), -values:min():item())
end

-- The least values that round to infinity.
local OVERFLOWS = { float16 = 65520, bfloat16 = 0x1.ffp127 }

---@param part ms.formats.Part
---@param dtype? string nil keeps its own
---@param name string for the message, if a value does not fit
---@return ms.formats.Part
function parts.cast(part, dtype, name)
  local function read(...)
    local wide = part.read(...)
    local size = OVERFLOWS[dtype] and largest(wide)
    if size and size >= OVERFLOWS[dtype] and size < math.huge then
      check.fail("'%s' holds a value of magnitude %g, which overflows %s; use float32", name, size, dtype)
    end
    return ms.tensor(wide, dtype)
  end
  return (dtype or part.dtype) == part.dtype and part or { shape = part.shape, dtype = dtype, read = read }
end

---@param part ms.formats.Part
---@param message string the error, if a value that is read is NaN or infinite
---@return ms.formats.Part
function parts.finite(part, message)
  local function read(...)
    local values = part.read(...)
    return largest(values) < math.huge and values or check.fail("%s", message)
  end
  return { shape = part.shape, dtype = part.dtype, read = read }
end

---@param a ms.formats.Part
---@param b ms.formats.Part
---@return boolean same after b is rounded to a's dtype
function parts.same(a, b)
  if check.shape_text(a.shape) ~= check.shape_text(b.shape) then
    return false
  end
  local _ <close> = ms.eager()
  for first, last in parts.blocks(a) do
    if a.read(1, first, last):bytes() ~= ms.tensor(b.read(1, first, last), a.dtype):bytes() then
      return false
    end
  end
  return true
end

local uncollected = 0 -- bytes in the blocks since the last collection

---Ranges of rows that cover a part, each a small share of it, so that a few copies of one take less than the whole.
---@param part ms.formats.Part
---@return fun(): integer?, integer? first and last
function parts.blocks(part)
  local rows, last = part.shape[1], 0
  local step = math.max(BLOCK_BYTES * rows // math.max(parts.bytes(part), 1), rows // 16, part.at_once and rows or 1)
  return function()
    core.check_interrupt()
    if uncollected > collectgarbage "count" * 1024 then -- its time grows with the heap, so with the number of tensors
      uncollected = 0
      collectgarbage()
    end
    if last < rows then
      local first = last + 1
      last = math.min(last + step, rows)
      uncollected = uncollected + parts.bytes(part) // rows * (last - first + 1)
      return first, last
    end
  end
end

return parts
