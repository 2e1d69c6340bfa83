-- Convolution and its transpose over 1 to 3 spatial axes, with PyTorch's layouts and options.
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"
local tables = require "moonshard.tables"

local convolution = {}

---@alias ms.PerAxis integer|integer[] one for all spatial axes, or one for each

---@class ms.ConvOptions
---@field bias? ms.Value [outputs]
---@field stride? ms.PerAxis 1
---@field padding? ms.PerAxis|"same"|"valid" 0; "same" makes the result the input's size over the stride, rounded up
---@field padding_mode? "zeros"|"circular"|string[] "circular" is periodic; a list has one for each spatial axis
---@field dilation? ms.PerAxis 1
---@field groups? integer 1

---@class ms.ConvTransposeOptions: ms.ConvOptions
---@field output_padding? ms.PerAxis 0; more positions at the high end, where "same" gives x's size times the stride

local STEP = { "integer", min = 1, max = 1 << 24 }
local MARGIN = { "integer", min = 0, max = 1 << 24 }
local MODE = { "string", choices = { "zeros", "circular" } }

local CONV = {
  bias = { "value" },
  stride = { "integer|table", 1 },
  padding = { "integer|table|string", 0, choices = { "same", "valid" } },
  padding_mode = { "string|table", "zeros" },
  dilation = { "integer|table", 1 },
  groups = { "integer", 1, min = 1 },
}

local TRANSPOSE = tables.merged(CONV, { output_padding = { "integer|table", 0 } })

---The attributes that both ops have. `same` gives an axis's whole padding for the option "same".
---@param what string
---@param x ms.Value
---@param weight ms.Value
---@param options table
---@param same fun(size: integer, reach: integer, stride: integer): integer
---@return table
local function attributes(what, x, weight, options, same)
  check.argument(what, "x", x, "value")
  check.argument(what, "the weight", weight, "value")
  if x.ndim < 3 or x.ndim > 5 or weight.ndim ~= x.ndim then
    local message = "%s: x %s must be [batch, channels] and then 1 to 3 spatial axes, and weight %s must have as many"
    check.fail(message .. " dimensions", what, check.shape_text(x.shape), check.shape_text(weight.shape))
  end
  local attrs = { groups = options.groups, low = {}, high = {}, circular = {} }
  attrs.stride = axes.per_spatial(what, "stride", options.stride, x, STEP)
  attrs.dilation = axes.per_spatial(what, "dilation", options.dilation, x, STEP)
  local margins = type(options.padding) == "string" and 0 or options.padding
  local padding = axes.per_spatial(what, "padding", margins, x, MARGIN)
  for axis, mode in ipairs(axes.per_spatial(what, "padding_mode", options.padding_mode, x, MODE)) do
    local whole = 2 * padding[axis]
    if options.padding == "same" then
      local reach = (weight.shape[axis + 2] - 1) * attrs.dilation[axis] + 1
      whole = same(x.shape[axis + 2], reach, attrs.stride[axis])
    end
    attrs.low[axis] = math.max(whole, 0) // 2
    attrs.high[axis] = whole - attrs.low[axis]
    attrs.circular[axis] = mode == "circular" and 1 or 0
  end
  return attrs
end

---The compiler joins the addition to the convolution, unless that gives partial sums. So the bias is shaped first.
---@param what string the op
---@param x ms.Value
---@param weight ms.Value
---@param attrs table
---@param bias? ms.Value
---@return ms.Value
local function apply(what, x, weight, attrs, bias)
  if not bias then
    return (ops.apply(what, { x, weight }, attrs))
  end
  local shape = { functions.numel(bias) }
  for axis = 2, x.ndim - 1 do
    shape[axis] = 1
  end
  local by_channel = functions.reshape(bias, shape)
  local y = ops.apply(what, { x, weight }, attrs)
  if bias.ndim ~= 1 or shape[1] ~= y.shape[2] or bias.dtype ~= y.dtype then
    local message = "%s: the bias must be %s[%d], one for each channel of the result, but is %s%s"
    check.fail(message, what, y.dtype, y.shape[2], bias.dtype, check.shape_text(bias.shape))
  end
  return functions.add(y, by_channel)
end

---Slides the weight over x, without flipping it.
---@param x ms.Value [batch, inputs, ...] with 1 to 3 spatial axes
---@param weight ms.Value [outputs, inputs / groups, ...]
---@param given? ms.ConvOptions
---@return ms.Value y [batch, outputs, ...]
function convolution.conv(x, weight, given)
  local options = check.options("conv", given, CONV)
  local attrs = attributes("conv", x, weight, options, function(size, reach, stride)
    return math.max(reach - 1 - (size - 1) % stride, 0)
  end)
  return apply("conv", x, weight, attrs, options.bias)
end

---The transpose of `conv` with the same options, which a stride makes larger than x.
---@param x ms.Value [batch, inputs, ...] with 1 to 3 spatial axes
---@param weight ms.Value [inputs, outputs / groups, ...]
---@param given? ms.ConvTransposeOptions
---@return ms.Value y [batch, outputs, ...]
function convolution.conv_transpose(x, weight, given)
  local what = "conv_transpose"
  local options = check.options(what, given, TRANSPOSE)
  local attrs = attributes(what, x, weight, options, function(_, reach, stride)
    return reach - stride
  end)
  for axis, more in ipairs(axes.per_spatial(what, "output_padding", options.output_padding, x, MARGIN)) do
    local limit = math.max(attrs.stride[axis], attrs.dilation[axis])
    if more >= limit then
      check.fail("%s: output_padding must be below the stride or the dilation, %d, not %d", what, limit, more)
    end
    attrs.high[axis] = attrs.high[axis] - more
  end
  return apply(what, x, weight, attrs, options.bias)
end

return convolution
