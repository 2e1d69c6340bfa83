-- Losses, in float32. A mean is one sum over the whole batch, divided once by the count of scored items.
local absent = require "moonshard.absent"
local building = require "moonshard.building"
local check = require "moonshard.check"
local functions = require "moonshard.functions"
local ops = require "moonshard.ops"
local sizes = require "moonshard.sizes"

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
---@return ms.Value
local function reduce(items, count, reduction)
  local model = building.frame.model
  if model and check.is_variable(items) then
    model:add_loss(items --[[@as ms.Variable]], count)
  end
  if reduction == "none" then
    return items
  elseif reduction == "sum" then
    return functions.sum(items)
  end
  local divisor = type(count) == "number" and math.max(count, 1) or functions.clamp(count --[[@as ms.Value]], 1)
  return functions.div(functions.sum(items), divisor)
end

local MISMATCH = "mse_loss: the prediction is %s, but the target is %s; reshape one to match the other"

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
  if type(check.argument("mse_loss", "the target", target, "value|number")) ~= "number" then
    local have, want = check.shape_text(y.shape or {}), check.shape_text(target.shape or {})
    if have ~= want then
      check.fail(MISMATCH, have, want)
    end
  end
  local items = functions.square(functions.sub(functions.cast(y, "float32"), target))
  if math.min(0, table.unpack(items.shape)) == -1 then -- the feed gives the count, and no square equals -1
    if check.is_variable(target) then
      sizes.keep_equal(y --[[@as ms.Variable]], target --[[@as ms.Variable]], MISMATCH)
    end
    return reduce(items, functions.sum(functions.ne(items, -1)), reduction)
  end
  return reduce(items, functions.numel(items) + 0.0, reduction)
end

local CROSS_ENTROPY = {
  ignore_index = { "integer", -100 },
  label_smoothing = { "number", 0, min = 0, max = 1 },
  reduction = REDUCTION,
}

---Softmax cross-entropy over the last axis. Labels count from 0, and those equal to `ignore_index` are not scored.
---@param logits ms.Value [..., classes]
---@param labels ms.Value [...]
---@param options? { ignore_index: integer?, label_smoothing: number?, reduction: "mean"|"sum"|"none"? }
---@return ms.Value
function losses.cross_entropy(logits, labels, options)
  local attrs = check.options("cross_entropy", options, CROSS_ENTROPY)
  local reduction = attrs.reduction
  attrs.reduction = nil
  if is_lacking(labels) then
    return absent.value
  end
  local items = ops.apply("cross_entropy", { logits, labels }, attrs)
  return reduce(items, functions.sum(functions.cast(functions.ne(labels, attrs.ignore_index), "float32")), reduction)
end

return losses
