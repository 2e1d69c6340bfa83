-- Real Fourier transforms over several axes, as PyTorch's rfftn and irfftn. A spectrum has one more axis at its end,
-- for the real and imaginary parts. Each axis is an op, so a split grid is transposed between them.
local check = require "moonshard.check"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"

local fourier = {}

---@alias ms.FftNorm "backward"|"forward"|"ortho" the direction that divides by the size; "ortho" shares that

local NORM = { "string", "backward", choices = { "backward", "forward", "ortho" } }

---@param what string
---@param axes? integer|integer[]
---@param grid integer[] the shape that they count in
---@return integer[] axes from 1
local function resolve(what, axes, grid)
  axes = check.argument(what, "the axes", axes or -1, "integer|table")
  local list, seen = {}, {}
  for i, axis in ipairs(check.list(what, "the axes", type(axes) == "table" and axes or { axes }, "integer")) do
    list[i] = axis < 0 and #grid + 1 + axis or axis
    if not grid[list[i]] or seen[list[i]] then
      check.fail("%s: axis %d is not in %s, or is listed twice", what, axis, check.shape_text(grid))
    end
    seen[list[i]] = true
  end
  if #list == 0 then
    check.fail("%s: no axis is listed; give one or more", what)
  end
  return list
end

---@param norm ms.FftNorm
---@param direction "forward"|"backward"
---@param size integer
---@return number
local function scale(norm, direction, size)
  if norm == "ortho" then
    return size ^ -0.5
  end
  return norm == direction and 1 / size or 1
end

---The spectrum of a real array. The last of the axes keeps only its size // 2 + 1 modes from 0 up.
---@param x ms.Value
---@param axes? integer|integer[] the last by default
---@param given? { norm: ms.FftNorm? }
---@return ms.Value spectrum [..., 2]
function fourier.rfft(x, axes, given)
  local norm = check.options("rfft", given, { norm = NORM }).norm
  local grid, dtype = check.argument("rfft", "x", x, "value").shape, x.dtype
  local list = resolve("rfft", axes, grid)
  if #list > 1 and (dtype == "float16" or dtype == "bfloat16") then
    return functions.cast(fourier.rfft(functions.cast(x, "float32"), list, given), dtype)
  end
  for i = #list, 1, -1 do
    local attrs = { axis = list[i], scale = scale(norm, "forward", grid[list[i]]) }
    x = ops.apply_as("rfft", i == #list and "rfft" or "fft", { x }, attrs)
  end
  return x
end

---The real array with this spectrum. Along the last of the axes it has `size` positions, by default 2 * (modes - 1):
---modes that those lack are dropped, and missing ones are 0.
---@param spectrum ms.Value [..., 2]
---@param axes? integer|integer[] of the result; the last by default
---@param given? { size: integer?, norm: ms.FftNorm? }
---@return ms.Value
function fourier.irfft(spectrum, axes, given)
  local options = check.options("irfft", given, { size = { "integer", min = 1 }, norm = NORM })
  local x = check.argument("irfft", "the spectrum", spectrum, "value")
  local grid, dtype = x.shape, x.dtype
  if #grid < 2 or table.remove(grid) ~= 2 then
    local message = "irfft: the spectrum is %s; give it a last axis of 2, for real and imaginary parts"
    check.fail(message, check.shape_text(x.shape))
  end
  local list = resolve("irfft", axes, grid)
  if #list > 1 and (dtype == "float16" or dtype == "bfloat16") then
    return functions.cast(fourier.irfft(functions.cast(x, "float32"), list, given), dtype)
  end
  local last = table.remove(list)
  local size = options.size or (2 * grid[last] - 2)
  if size < 1 then
    local message = "irfft: the spectrum %s has %d modes on axis %d; give `size`"
    check.fail(message, check.shape_text(x.shape), grid[last], last)
  elseif grid[last] > size // 2 + 1 then
    x = functions.slice(x, last, 1, size // 2 + 1)
  end
  for _, axis in ipairs(list) do
    local attrs = { axis = axis, inverse = true, scale = scale(options.norm, "backward", grid[axis]) }
    x = ops.apply_as("irfft", "fft", { x }, attrs)
  end
  return (ops.apply("irfft", { x }, { axis = last, size = size, scale = scale(options.norm, "backward", size) }))
end

return fourier
