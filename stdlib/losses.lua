-- Losses, in float32. A mean is one sum over the whole batch, divided once by the count of scored items.
local absent = require "moonshard.absent"
local axes = require "moonshard.check_axes"
local building = require "moonshard.building"
local check = require "moonshard.check"
local dynamic_shapes = require "moonshard.dynamic_shapes"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"

local losses = {}

local REDUCTION = { "string", "mean", choices = { "mean", "sum", "none" } }

---Whether a model that is not training passed on a feed that its batch lacks.
---@param target any
local function is_lacking(target)
  local model = building.frame.model
  return target == nil and model and not model.training and #model.lacking > 0
end

---@param items ms.Value the loss of each item
---@param count ms.Operand how many are scored
---@param reduction string
---@param weight? ms.Value what a mean divides by, if not by the count
---@return ms.Value
local function reduce(items, count, reduction, weight)
  local model = building.frame.model
  if model and check.is_variable(items) then
    model:add_loss(items --[[@as ms.Variable]], count)
  end
  if reduction == "none" then
    return items
  elseif reduction == "sum" then
    return functions.sum(items)
  elseif weight then
    return functions.div(functions.sum(items), functions.where(weight:eq(0), 1.0, weight))
  end
  local divisor = type(count) == "number" and math.max(count, 1) or functions.clamp(count --[[@as ms.Value]], 1)
  return functions.div(functions.sum(items), divisor)
end

---@param x ms.Value
local function has_open_size(x)
  return math.min(0, table.unpack(x.shape)) == -1
end

---For a loss that scores every item.
---@param items ms.Value
---@param reduction string
---@return ms.Value
local function reduce_all(items, reduction)
  if has_open_size(items) then -- the feed gives the count, and no magnitude equals -1
    return reduce(items, items:abs():ne(-1):sum(), reduction)
  end
  return reduce(items, functions.numel(items) + 0.0, reduction)
end

---The shapes must be equal, since broadcasting [n, 1] against [n] is a silent mistake.
---@param what string
---@param y ms.Value
---@param target ms.Operand
---@return ms.Value y float32
---@return any target float32, or the number
local function paired(what, y, target)
  if type(check.argument(what, "the target", target, "value|number")) == "number" then
    return functions.cast(y, "float32"), target
  end
  ---@cast target ms.Value
  local mismatch = what .. ": the prediction is %s, but the target is %s; reshape one to match the other"
  local have, want = check.shape_text(y.shape or {}), check.shape_text(target.shape or {})
  if have ~= want then
    check.fail(mismatch, have, want)
  end
  if y.shape and has_open_size(y) and check.is_variable(target) then
    dynamic_shapes.keep_equal(y --[[@as ms.Variable]], target --[[@as ms.Variable]], mismatch)
  end
  return functions.cast(y, "float32"), functions.cast(target, "float32")
end

---The mean squared error. The shapes must be equal, since broadcasting [n, 1] against [n] is a silent mistake.
---@param y ms.Value
---@param target ms.Operand
---@param options? { reduction: "mean"|"sum"|"none"? }
---@return ms.Value
function losses.mse_loss(y, target, options)
  local reduction = check.options("mse_loss", options, { reduction = REDUCTION }).reduction
  check.argument("mse_loss", "the prediction", y, "value")
  if is_lacking(target) then
    return absent.value
  end
  return reduce_all(functions.square(functions.sub(paired("mse_loss", y, target))), reduction)
end

---log(p), but at least -100, as in PyTorch. Where p is 0, so is the gradient.
---@param p ms.Value
---@return ms.Value
local function bounded_log(p)
  local zero = p:eq(0)
  return functions.where(zero, -100.0, functions.where(zero, 1.0, p):log():clamp(-100))
end

---shares * logs, with 0 for a share of 0 in -infinity.
---@param shares ms.Operand
---@param logs ms.Value
---@return ms.Value
local function weighted(shares, logs)
  return shares * functions.where(functions.eq(shares, 0) & logs:eq(-math.huge), 0.0, logs)
end

local BCE = {
  logits = { "boolean" },
  weight = { "value|number" },
  pos_weight = { "value|number" },
  reduction = REDUCTION,
}

---Binary cross-entropy of each element. `weight` multiplies it, and `pos_weight` its term for a target of 1.
---@param y ms.Value probabilities, or with `logits` what a sigmoid would turn into them, which is more exact
---@param target ms.Operand from 0 to 1, with the shape of y
---@param given? { logits: boolean?, weight: ms.Operand?, pos_weight: ms.Operand?, reduction: "mean"|"sum"|"none"? }
---@return ms.Value
function losses.bce_loss(y, target, given)
  local options = check.options("bce_loss", given, BCE)
  check.argument("bce_loss", "the prediction", y, "value")
  if is_lacking(target) then
    return absent.value
  end
  y, target = paired("bce_loss", y, target)
  local log_yes, log_no
  if options.logits then
    log_yes, log_no = functions.neg(y):softplus():neg(), y:softplus():neg()
  else
    log_yes, log_no = bounded_log(y), bounded_log(1 - y)
  end
  local yes = options.pos_weight and options.pos_weight * target or target
  local items = functions.neg(functions.add(weighted(yes, log_yes), weighted(1 - target, log_no)))
  items = options.weight and items * options.weight or items
  if check.shape_text(items.shape) ~= check.shape_text(y.shape) then
    local message = "bce_loss: the weights must broadcast to the prediction's %s, but they would expand it to %s"
    check.fail(message, check.shape_text(y.shape), check.shape_text(items.shape))
  end
  return reduce_all(items, options.reduction)
end

local KL = { log_target = { "boolean" }, reduction = REDUCTION }

---The Kullback-Leibler divergence sum(target * (log(target) - log_q)) over the last axis. Each distribution is one
---item, so the mean is PyTorch's "batchmean".
---@param log_q ms.Value [..., classes], from log_softmax
---@param target ms.Value probabilities of that shape, or with `log_target` their logarithms
---@param given? { log_target: boolean?, reduction: "mean"|"sum"|"none"? }
---@return ms.Value
function losses.kl_loss(log_q, target, given)
  local options = check.options("kl_loss", given, KL)
  axes.resolve("kl_loss", log_q, -1)
  if is_lacking(target) then
    return absent.value
  end
  log_q, target = paired("kl_loss", log_q, check.argument("kl_loss", "the target", target, "value"))
  local p = options.log_target and target:exp() or target
  local never = p:eq(0)
  local log_p = options.log_target and target or functions.where(never, 1.0, p):log()
  return reduce_all((p * functions.where(never, 0.0, log_p - log_q)):sum(-1), options.reduction)
end

local CROSS_ENTROPY = {
  ignore_index = { "integer" },
  label_smoothing = { "number", 0, min = 0, max = 1 },
  weight = { "value" },
  reduction = REDUCTION,
}

---@param logits ms.Value
---@param weight ms.Value
---@return ms.Value weight float32 and detached
local function class_weights(logits, weight)
  local classes = logits.shape[axes.resolve("cross_entropy", logits, -1)]
  if weight.ndim ~= 1 or weight.shape[1] ~= classes then
    local message = "cross_entropy: the weight must be [%d], one for each class of the logits, not %s"
    check.fail(message, classes, check.shape_text(weight.shape or {}))
  end
  return functions.cast(weight, "float32"):detach()
end

---@param logits ms.Value
---@param target ms.Value
---@param options table
---@return ms.Value
local function with_soft_labels(logits, target, options)
  if options.ignore_index then
    check.fail "cross_entropy: ignore_index is for class indices; with probabilities, mask the items yourself"
  end
  logits, target = paired("cross_entropy", logits, target)
  local smoothing = options.label_smoothing
  if smoothing > 0 then
    target = functions.add(target * (1 - smoothing), smoothing / functions.size(logits, -1))
  end
  target = options.weight and target * options.weight or target
  return reduce_all(functions.neg(weighted(target, logits:log_softmax()):sum(-1)), options.reduction)
end

---@class ms.CrossEntropyOptions
---@field ignore_index? integer -100 by default
---@field label_smoothing? number
---@field weight? ms.Value [classes]
---@field reduction? "mean"|"sum"|"none"

---Softmax cross-entropy over the last axis. Labels count from 0, and those equal to `ignore_index` are not scored.
---With `weight`, a mean over such labels divides by the sum of their weights, as in PyTorch.
---@param logits ms.Value [..., classes]
---@param labels ms.Value [...] class numbers, or [..., classes] probabilities
---@param given? ms.CrossEntropyOptions
---@return ms.Value
function losses.cross_entropy(logits, labels, given)
  local options = check.options("cross_entropy", given, CROSS_ENTROPY)
  if is_lacking(labels) then
    return absent.value
  end
  options.weight = options.weight and class_weights(logits, options.weight)
  local are_values = check.is_value(logits) and check.is_value(labels)
  if are_values and check.FLOATS[labels.dtype] and labels.ndim == logits.ndim then
    return with_soft_labels(logits, labels, options)
  end
  local ignore, smoothing, weight = options.ignore_index or -100, options.label_smoothing, options.weight
  local attrs = { ignore_index = ignore, label_smoothing = weight and 0 or smoothing }
  local items = ops.apply("cross_entropy", { logits, labels }, attrs)
  local scored = functions.ne(labels, ignore)
  local count = scored:cast("float32"):sum()
  if not weight then
    return reduce(items, count, options.reduction)
  end
  -- A label out of range is left for the loss to report.
  local own = functions.where(scored, functions.embedding(weight, functions.clamp(labels, 0, #weight - 1)), 0.0)
  items = items * own
  if smoothing > 0 then
    local spread = weighted(weight, functions.cast(logits, "float32"):log_softmax()):mean(-1)
    items = (1 - smoothing) * items - smoothing * functions.where(scored, spread, 0.0)
  end
  return reduce(items, count, options.reduction, own:sum())
end

return losses
