-- The layers nn.conv and nn.conv_transpose. Their parameters have PyTorch's shapes and first values.
local ms = require "moonshard.base"
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"
local tables = require "moonshard.tables"

local convolution = {}

---@class ms.nn.ConvOptions
---@field stride? ms.PerAxis
---@field padding? ms.PerAxis|"same"|"valid"
---@field padding_mode? "zeros"|"circular"|string[]
---@field dilation? ms.PerAxis
---@field groups? integer
---@field output_padding? ms.PerAxis only for conv_transpose
---@field init? number|ms.Tensor|function for the weight, and then the bias starts at 0
---@field weight? ms.Value an existing parameter to use
---@field bias? boolean|ms.Value false for none, or an existing parameter
---@field dtype? string of the parameters; the trainer's by default
---@field split? "outputs"|"inputs" the channels that tp splits, as in column_linear and row_linear

local OWN = {
  init = common.INIT,
  weight = { "value" },
  bias = { "boolean|value", true },
  dtype = { "dtype" },
  split = { "string", choices = { "outputs", "inputs" } },
}

local OPTIONS = tables.merged(OWN, { groups = { "integer", 1, min = 1 } })
for name in ("stride padding padding_mode dilation output_padding"):gmatch "%S+" do
  OPTIONS[name] = { "any" }
end

---@param title string
---@param x ms.Value
---@param sides integer[] the channels that the weight's first two axes count
---@param kernel ms.PerAxis
---@param groups integer
---@return integer[]
local function weight_shape(title, x, sides, kernel, groups)
  if sides[1] % groups ~= 0 or sides[2] % groups ~= 0 then
    check.fail("%s: groups = %d must divide both %d and %d channels", title, groups, sides[1], sides[2])
  end
  return { sides[1], sides[2] // groups, table.unpack(axes.per_spatial(title, "the kernel", kernel, x, common.SIZE)) }
end

---@param kind "conv"|"conv_transpose"
---@param name string
---@param x ms.Value
---@param outputs integer
---@param kernel ms.PerAxis
---@param given? ms.nn.ConvOptions
---@return ms.Value
local function layer(kind, name, x, outputs, kernel, given)
  local title = common.title(kind, name)
  if type(given) == "number" then
    check.fail("%s: it takes (name, x, outputs, kernel, options); x gives the input channels", title)
  end
  local options = check.options(title, given, OPTIONS)
  outputs = check.argument(title, "outputs", outputs, common.SIZE)
  common.width(title, x)
  axes.check_grid(title, "x", x)
  local sides, axis_of = { outputs, x.shape[2] }, { outputs = 1, inputs = 2 }
  if kind == "conv_transpose" then
    sides, axis_of = { x.shape[2], outputs }, { inputs = 1, outputs = 2 }
  end
  local groups, split = options.groups, options.split
  local shape, fan = weight_shape(title, x, sides, kernel, groups), 1
  for axis = 2, #shape do
    fan = fan * shape[axis]
  end
  local bound = 1 / math.sqrt(math.max(fan, 1))
  local uniform = ms.initializers.uniform { low = -bound, high = bound }

  local placement, bias_placement
  if split and groups > 1 then
    placement, bias_placement = { tp = ms.split(1, shape[1] // groups) }, { tp = ms.split(1, outputs // groups) }
  elseif split then
    placement, bias_placement = { tp = ms.split(axis_of[split]) }, split == "outputs" and { tp = ms.split(1) } or nil
  end

  local _ <close> = ms.name_scope(name)
  local weight = common.parameter(title, "weight", options.weight, shape, {
    init = options.init or uniform,
    dtype = options.dtype,
    placement = placement,
  })
  local dtype, passed = options.dtype or weight.dtype, {}
  for key, value in pairs(options) do
    if not OWN[key] then
      passed[key] = value
    end
  end
  if options.bias then
    local bias = { init = options.init and 0 or uniform, dtype = dtype, placement = bias_placement }
    passed.bias = ms.cast(common.parameter(title, "bias", options.bias, { outputs }, bias), dtype)
  end
  local y = ms[kind](ms.cast(x, dtype), ms.cast(weight, dtype), passed)
  return split == "inputs" and ms.place(y, { tp = "replicated" }) or y
end

---A convolution with a bias. Both start uniform within 1 / sqrt(inputs / groups * taps).
---@param name string scopes `weight`, [outputs, inputs / groups, ...], and `bias`
---@param x ms.Value [batch, inputs, ...] with 1 to 3 spatial axes
---@param outputs integer
---@param kernel ms.PerAxis its size
---@param options? ms.nn.ConvOptions
---@return ms.Value y [batch, outputs, ...]
function convolution.conv(name, x, outputs, kernel, options)
  return layer("conv", name, x, outputs, kernel, options)
end

---A transposed convolution with a bias. Both start uniform within 1 / sqrt(outputs / groups * taps).
---@param name string scopes `weight`, [inputs, outputs / groups, ...], and `bias`
---@param x ms.Value [batch, inputs, ...] with 1 to 3 spatial axes
---@param outputs integer
---@param kernel ms.PerAxis its size
---@param options? ms.nn.ConvOptions
---@return ms.Value y [batch, outputs, ...]
function convolution.conv_transpose(name, x, outputs, kernel, options)
  return layer("conv_transpose", name, x, outputs, kernel, options)
end

return convolution
