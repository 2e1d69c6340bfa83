-- The options that several optimizers share, and the loss scale's.
local check = require "moonshard.check"

local options = {}

---@alias ms.Rate number|fun(step: integer, samples: integer): number
---@alias ms.ParamInfo { name: string, shape: integer[], experts: integer? }

---@class ms.LossScale Megatron's dynamic scaler
---@field initial? number
---@field minimum? number
---@field interval? integer clean steps after which the scale grows
---@field hysteresis? integer overflows since it last grew, at which it starts to fall
---@field growth? number
---@field backoff? number

local LARGEST_FLOAT, LARGEST_COUNT = 2.0 ^ 127, (1 << 31) - 1

---@param default number
---@return table rule for a rate or a weight decay
function options.rate(default)
  return { "number|function", default, min = 0, max = LARGEST_FLOAT }
end

---@param default? number
---@return table rule
function options.beta(default)
  return { "number", default, min = 0, below = 1 }
end

---It must outlast rounding to fp32, or a gradient of zero would give 0 / 0.
---@param default? number
---@return table rule
function options.epsilon(default)
  return { "number", default, min = 1e-37, max = LARGEST_FLOAT }
end

---Checks `given` against an optimizer's own rules and those that all of them have.
---@param what string
---@param given table?
---@param rules table<string, table>
---@return table
function options.check(what, given, rules)
  rules.no_wd_decay_cond = { "function" }
  rules.scale_lr_cond = { "function" }
  rules.lr_mult = { "number", 1, min = 0, max = LARGEST_FLOAT }
  rules.scaled_lr = { "number|function", min = 0, max = LARGEST_FLOAT }
  rules.reduce_dtype = { "string", "float32", choices = { "float32", "bfloat16", "float16" } }
  rules.bucket_size = { "integer", min = 1 }
  rules.max_skips = { "integer", 10, min = 0, max = LARGEST_COUNT }
  local checked = check.options(what, given, rules)
  if checked.lr_mult ~= 1 and not checked.scale_lr_cond then
    check.fail("%s: lr_mult = %s applies to no parameter; choose them with scale_lr_cond", what, checked.lr_mult)
  elseif checked.scaled_lr and not checked.scale_lr_cond then
    check.fail("%s: scaled_lr applies to no parameter; choose them with scale_lr_cond", what)
  end
  return checked
end

local SCALE = { "number", min = 2.0 ^ -64, max = 2.0 ^ 64 }

local SCALER = {
  initial = { "number", 2.0 ^ 16, min = SCALE.min, max = SCALE.max },
  minimum = { "number", 1, min = SCALE.min, max = SCALE.max },
  interval = { "integer", 1000, min = 1, max = LARGEST_COUNT },
  hysteresis = { "integer", 2, min = 1, max = LARGEST_COUNT },
  growth = { "number", 2, min = 1, max = SCALE.max },
  backoff = { "number", 0.5, above = 0, below = 1 },
}

---@param what string
---@param given false|number|"dynamic"|ms.LossScale|nil
---@return ms.LossScale? scaler a static one has only `initial`
function options.scaler(what, given)
  if not given then
    return nil
  elseif type(given) == "number" then
    check.argument(what, "loss_scale", given, SCALE)
    return { initial = given }
  elseif given ~= "dynamic" and type(given) ~= "table" then
    check.fail('%s: loss_scale must be a number, "dynamic", a table or false, not %s', what, check.describe(given))
  end
  local scaler = check.options(what .. ": loss_scale", given ~= "dynamic" and given or nil, SCALER)
  if scaler.minimum > scaler.initial then
    check.fail("%s: the loss scale's minimum, %s, is above its initial value, %s", what, scaler.minimum, scaler.initial)
  end
  return scaler
end

return options
