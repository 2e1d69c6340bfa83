-- Pooling and interpolation over 1 to 3 spatial axes, with PyTorch's layouts and options. Each goes one axis at a time,
-- from the last, which gives a tie to the first position in memory.
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local ops = require "moonshard.ops"

local pooling = {}

local STEP = { "integer", min = 1, max = 1 << 30 }
local MARGIN = { "integer", min = 0, max = 1 << 30 }

---@class ms.PoolOptions
---@field stride? ms.PerAxis the kernel's size by default
---@field padding? ms.PerAxis 0; at most half the kernel
---@field ceil_mode? boolean keeps a last window that is cut short
---@field dilation? ms.PerAxis 1; only for max_pool
---@field count_include_pad? boolean true; only for avg_pool

local STRIDE, PADDING, CEIL = { "integer|table" }, { "integer|table", 0 }, { "boolean", false }
local MAX = { stride = STRIDE, padding = PADDING, ceil_mode = CEIL, dilation = { "integer|table" } }
local AVERAGE = { stride = STRIDE, padding = PADDING, ceil_mode = CEIL, count_include_pad = { "boolean", true } }

---@param what string
---@param x ms.Value
local function check_grid(what, x)
  axes.check_grid(what, "x", x)
  if not check.FLOATS[x.dtype] then
    check.fail("%s: x is %s, not a float type; cast it", what, x.dtype)
  end
end

---@param what string
---@param op string
---@param x ms.Value
---@param kernel ms.PerAxis
---@param options ms.PoolOptions
---@param mode? string
---@return ms.Value
local function pool(what, op, x, kernel, options, mode)
  check_grid(what, x)
  local windows = axes.per_spatial(what, "the kernel", kernel, x, STEP)
  local strides = axes.per_spatial(what, "stride", options.stride or kernel, x, STEP)
  local dilations = axes.per_spatial(what, "dilation", options.dilation or 1, x, STEP)
  local paddings, y = axes.per_spatial(what, "padding", options.padding, x, MARGIN), x
  for i = #windows, 1, -1 do
    local window, stride, padding, count = windows[i], strides[i], paddings[i], axes.known_size(what, x, i + 2)
    local reach = (window - 1) * dilations[i] + 1
    local size = (count + 2 * padding - reach + (options.ceil_mode and stride - 1 or 0)) // stride + 1
    if 2 * padding > window then
      check.fail("%s: padding = %d is more than half of the kernel size %d; pad less", what, padding, window)
    elseif size < 1 then
      local message = "%s: the kernel spans %d positions along axis %d, but x %s has %d there with its padding; pad "
        .. "more, or use a smaller kernel or a larger input"
      check.fail(message, what, reach, i + 2, check.shape_text(x.shape), count + 2 * padding)
    end
    size = math.min(size, (count + padding - 1) // stride + 1) -- no window starts in the high padding
    local attrs = { axis = i + 2, size = size, window = window, stride = stride, padding = padding, mode = mode }
    attrs.dilation = dilations[i]
    y = (window > 1 or stride > 1) and ops.apply_as(what, op, { y }, attrs) or y
  end
  return y
end

---The largest of each window. The first of equals gets the gradient, and NaN wins.
---@param x ms.Value [batch, channels, ...] with 1 to 3 spatial axes
---@param kernel ms.PerAxis
---@param options? ms.PoolOptions
---@return ms.Value
function pooling.max_pool(x, kernel, options)
  return pool("max_pool", "window_max", x, kernel, check.options("max_pool", options, MAX))
end

---The mean of each window.
---@param x ms.Value [batch, channels, ...] with 1 to 3 spatial axes
---@param kernel ms.PerAxis
---@param given? ms.PoolOptions
---@return ms.Value
function pooling.avg_pool(x, kernel, given)
  local options = check.options("avg_pool", given, AVERAGE)
  return pool("avg_pool", "resample", x, kernel, options, options.count_include_pad and "mean" or "inner_mean")
end

---@class ms.InterpolateOptions
---@field size? ms.PerAxis
---@field scale_factor? number|number[] in place of `size`; it must give whole sizes
---@field mode? "nearest"|"linear"|"bilinear"|"trilinear" the last three are the same
---@field align_corners? boolean for "linear": the first and the last positions stay where they are

local INTERPOLATE = {
  size = { "integer|table" },
  scale_factor = { "number|table" },
  mode = { "string", "nearest", choices = { "nearest", "linear", "bilinear", "trilinear" } },
  align_corners = { "boolean", false },
}

---@param x ms.Value
---@param options ms.InterpolateOptions
---@return integer[]
local function new_sizes(x, options)
  if (options.size == nil) == (options.scale_factor == nil) then
    check.fail "interpolate: give either `size` or `scale_factor`, as in ms.interpolate(x, { scale_factor = 2 })"
  elseif options.size then
    return axes.per_spatial("interpolate", "size", options.size, x, STEP)
  end
  local sizes = {}
  for i, factor in ipairs(axes.per_spatial("interpolate", "scale_factor", options.scale_factor, x, { "number" })) do
    local size = axes.known_size("interpolate", x, i + 2) * (factor + 0.0)
    sizes[i] = math.tointeger((size + 0.5) // 1)
    if not sizes[i] or sizes[i] < 1 or math.abs(size - sizes[i]) > 1e-6 then
      local message = "interpolate: scale_factor = %g gives %g positions along axis %d of x %s; give `size` instead"
      check.fail(message, factor, size, i + 2, check.shape_text(x.shape))
    end
  end
  return sizes
end

---The same field on a finer or a coarser grid.
---@param x ms.Value [batch, channels, ...] with 1 to 3 spatial axes
---@param given ms.InterpolateOptions
---@return ms.Value
function pooling.interpolate(x, given)
  check_grid("interpolate", x)
  local options = check.options("interpolate", given, INTERPOLATE)
  local sizes, mode = new_sizes(x, options), options.align_corners and "corners" or "linear"
  if options.mode == "nearest" then
    if options.align_corners then
      check.fail 'interpolate: align_corners needs mode = "linear"'
    end
    mode = "nearest"
  end
  for axis = x.ndim, 3, -1 do
    if sizes[axis - 2] ~= x.shape[axis] then
      x = ops.apply_as("interpolate", "resample", { x }, { axis = axis, size = sizes[axis - 2], mode = mode })
    end
  end
  return x
end

return pooling
