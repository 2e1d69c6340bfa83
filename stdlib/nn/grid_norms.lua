-- The layers nn.group_norm and nn.batch_norm. Their statistics are sums, so a split grid or batch is never gathered.
local ms = require "moonshard.base"
local Carried = require "moonshard.engine.carried"
local building = require "moonshard.building"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"
local tables = require "moonshard.tables"

local norms = {}

local KEEP = { keepdim = true }

---@class ms.nn.GroupNormOptions
---@field epsilon? number
---@field affine? boolean false for no weight and no bias
---@field dtype? string of the parameters

local GROUP = { epsilon = common.EPSILON, affine = { "boolean", true }, dtype = { "dtype" } }

---@class ms.nn.BatchNormOptions: ms.nn.GroupNormOptions
---@field momentum? number the share of each step in the running statistics

local BATCH = tables.merged(GROUP, { momentum = { "number", 0.1, min = 0, max = 1 } })

---@param title string
---@param x ms.Value
---@return integer[] spatial its axes after the channels
local function spatial_axes(title, x)
  common.width(title, x)
  if x.ndim < 2 then
    check.fail("%s: x is %s; give [batch, channels, ...]", title, check.shape_text(x.shape))
  end
  local axes = {}
  for axis = 3, x.ndim do
    axes[axis - 2] = axis
  end
  return axes
end

---The mean and the variance. Deviations are taken from a centre without a gradient, which saves a pass over x. The
---last term is 0, and keeps higher derivatives right.
---@param x ms.Value float32
---@param average fun(x: ms.Value): ms.Value broadcasts against x
---@return ms.Value mean
---@return ms.Value variance
local function moments(x, average)
  local mean = average(x)
  local centre = mean:detach()
  return mean, average((x - centre):square()) - (mean - centre):square()
end

---A number for each channel, shaped to broadcast against x.
---@param vector ms.Value
---@param x ms.Value
---@return ms.Value
local function per_channel(vector, x)
  local shape = { x.shape[2] }
  for axis = 2, x.ndim - 1 do
    shape[axis] = 1
  end
  return vector:cast("float32"):reshape(shape)
end

---@param x ms.Value
---@param mean ms.Value
---@param variance ms.Value
---@param options ms.nn.GroupNormOptions
---@return ms.Value y
---@return ms.Variable? weight
local function normalise(x, mean, variance, options)
  local scale, weight, shift = (variance + options.epsilon):rsqrt(), nil, 0 ---@type ms.Value, ms.Variable?, ms.Operand
  if options.affine then
    weight = ms.param("weight", { x.shape[2] }, { init = 1, dtype = options.dtype })
    scale = scale * per_channel(weight, x)
    shift = per_channel(ms.param("bias", { x.shape[2] }, { init = 0, dtype = options.dtype }), x)
  end
  local centre = mean:detach()
  return ((x:cast "float32" - centre) * scale + (shift - (mean - centre) * scale)):cast(x.dtype), weight
end

---Normalises each group of channels of each row, over all of its positions.
---@param name string scopes `weight` and `bias`, [channels], which start at 1 and 0
---@param x ms.Value [batch, channels, ...]
---@param groups integer
---@param given? ms.nn.GroupNormOptions
---@return ms.Value y
function norms.group_norm(name, x, groups, given)
  local title = common.title("group_norm", name)
  local options, spatial = check.options(title, given, GROUP), spatial_axes(title, x)
  local channels = x.shape[2]
  groups = check.argument(title, "groups", groups, common.SIZE)
  if channels % groups ~= 0 then
    local message = "%s: groups = %d must divide the %d channels of x %s"
    check.fail(message, title, groups, channels, check.shape_text(x.shape))
  end
  local function average(values)
    local each = #spatial > 0 and values:mean(spatial, KEEP) or values
    local size = channels // groups
    local shared = each:reshape({ -1, groups, size }):mean(3, KEEP) * ms.ones({ size }, { dtype = "float32" })
    return shared:reshape(each.shape)
  end
  local _ <close> = ms.name_scope(name)
  local mean, variance = moments(x:cast "float32", average)
  return (normalise(x, mean, variance, options))
end

---Moves a running statistic towards a step's, from where an earlier call of the layer left it.
---@param running ms.Variable
---@param value ms.Value
---@param momentum number
---@param weight? ms.Variable
local function follow(running, value, momentum, weight)
  local moved = building.frame.model.moved[running.name]
  Carried.move(running, momentum * (value:detach():reshape(running.shape) - (moved and moved.next or running)), weight)
end

---Normalises each channel over all the rows and positions of the global batch. Outside training, and in a frozen model,
---it uses the running statistics, which each update moves.
---@param name string scopes `weight`, `bias`, `running_mean` and `running_var`, all [channels]
---@param x ms.Value [batch, channels, ...]
---@param given? ms.nn.BatchNormOptions
---@return ms.Value y
function norms.batch_norm(name, x, given)
  local title, frame = common.title("batch_norm", name), building.frame
  local options, across = check.options(title, given, BATCH), { 1, table.unpack(spatial_axes(title, x)) }
  if not frame.model then
    check.fail("%s: its running statistics belong to a model; call this inside a Trainer's model", title)
  end
  local _ <close> = ms.name_scope(name)
  local channels = x.shape[2]
  local running_mean = ms.param("running_mean", { channels }, { init = 0, dtype = "float32", trainable = false })
  local running_var = ms.param("running_var", { channels }, { init = 1, dtype = "float32", trainable = false })
  if not building.is_training() or frame.frozen or frame.adapters then -- LoRA leaves its base as it is
    return (normalise(x, per_channel(running_mean, x), per_channel(running_var, x), options))
  end
  local count = ms.numel(x) // channels
  if frame.model.microbatches then
    local message = "%s: it trains on statistics of the whole batch, but %s runs that in microbatches; use "
      .. "nn.group_norm, which does not depend on the batch"
    check.fail(message, title, frame.model.microbatches)
  elseif count < 2 then
    local message = "%s: x %s has only one value per channel, too few to train on; use a larger batch, or nn.group_norm"
    check.fail(message, title, check.shape_text(x.shape))
  end
  local mean, variance = moments(x:cast "float32", function(values)
    return values:mean(across, KEEP)
  end)
  local y, weight = normalise(x, mean, variance, options)
  follow(running_mean, mean, options.momentum, weight)
  follow(running_var, variance * (count / (count - 1)), options.momentum, weight)
  return y
end

return norms
