local ms = require "moonshard.base"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"
local column_linear = require "moonshard.nn.column_linear"
local context_parallel = require "moonshard.context_parallel"
local layouts = require "moonshard.layouts"
local relative = require "moonshard.nn.relative"
local rms_norm = require "moonshard.nn.rms_norm"
local row_linear = require "moonshard.nn.row_linear"

---@class ms.nn.AttentionOptions: ms.nn.MlpOptions
---@field causal? boolean a position sees only itself and those before it
---@field window? integer with causal: a position sees only this many, itself included
---@field kv_heads? integer each serves heads / kv_heads queries; as many as `heads` by default
---@field head_size? integer width / heads by default
---@field rotary? ms.Value turns queries and keys; from ms.rotary_table
---@field key_start? ms.Value [..., length] integers: the first position, from 0, that each one sees
---@field positions? ms.Value [batch, length] integers: each token's place in a key-value cache, if there is one
---@field dropout? number the rate, on the attention weights
---@field keys? ms.Value [..., key length, any width] that the keys are made from, in place of x
---@field values? ms.Value likewise for the values; `keys` by default
---@field key_mask? ms.Value [..., key length]: 0 or false for keys that no query sees
---@field scale? number of the scores; 1 / sqrt(head_size) by default
---@field soft_cap? number a scaled score s becomes soft_cap * tanh(s / soft_cap)
---@field distance_bias? ms.Value added to the scores; from nn.relative_bias
---@field relative? ms.nn.RelativeEncoding from nn.relative_encoding
---@field query_init? number|ms.Tensor|function where it differs from `init`
---@field output_bias? boolean where it differs from `bias`
---@field qk_norm? "head"|"whole" RMS norms on queries and keys before they turn: on each head, or on all heads as one
---@field norm? { epsilon?: number, zero_centered?: boolean } the options of those norms

local OPTIONS = {
  causal = { "boolean", false },
  window = common.SIZE,
  kv_heads = common.SIZE,
  head_size = common.SIZE,
  rotary = { "value" },
  key_start = { "value" },
  positions = { "value" },
  dropout = common.RATE,
  keys = { "value" },
  values = { "value" },
  key_mask = { "value" },
  scale = { "number" },
  soft_cap = { "number", above = 0 },
  distance_bias = { "value" },
  relative = { "table" },
  bias = { "boolean", true },
  output_bias = { "boolean" },
  qk_norm = { "string", choices = { "head", "whole" } },
  norm = { "table" },
  query_init = common.INIT,
  init = common.INIT,
  output_init = common.INIT,
}

local NORM = { epsilon = common.EPSILON, zero_centered = { "boolean", false } }

---@param n integer
---@return string list such as "1, 2, 4 or 8"
local function divisors(n)
  return check.either(layouts.divisors(n))
end

---@param title string
---@param name string
---@param x ms.Value [..., heads * size]
---@param size integer
---@param options ms.nn.AttentionOptions
---@return ms.Value
local function normalized(title, name, x, size, options)
  local norm, by_head = check.options(title .. ": norm", options.norm, NORM), x.shape
  if options.qk_norm == "whole" then
    norm.unit = size
    return rms_norm(name, x, norm)
  end
  by_head[x.ndim], by_head[x.ndim + 1] = by_head[x.ndim] // size, size
  return ms.reshape(rms_norm(name, ms.reshape(x, by_head), norm), x.shape)
end

---@param x ms.Value [..., length, width]
---@return ms.Value
local function by_position(x)
  return check.is_variable(x) and x.ndim > 2 and context_parallel.split(x, -2) or x
end

---Multi-head attention with the heads split over tp; one all-reduce each way.
---@param name string scopes the linears query, key, value and out, and the norms query_norm and key_norm
---@param x ms.Value [..., length, width]
---@param heads integer
---@param given? ms.nn.AttentionOptions
---@return ms.Value y [..., length, width]
return function(name, x, heads, given)
  local title = common.title("attention", name)
  local options = check.options(title, given, OPTIONS)
  check.argument(title, "heads", heads, common.SIZE)
  local width, ranks, kv_heads = common.width(title, x), common.tp_size(), options.kv_heads or heads
  if not options.head_size and width % heads ~= 0 then
    check.fail("%s: a width of %d does not divide into %d heads; use %s heads", title, width, heads, divisors(width))
  elseif heads % kv_heads ~= 0 then
    local message = "%s: %d heads cannot share %d key-value heads; use kv_heads = %s"
    check.fail(message, title, heads, kv_heads, divisors(heads))
  elseif kv_heads % ranks ~= 0 then
    local what = kv_heads == heads and "heads" or "key-value heads"
    check.fail("%s: %d %s do not split over tp = %d; use tp = %s", title, kv_heads, what, ranks, divisors(kv_heads))
  end
  local size, rotary = options.head_size or width // heads, options.rotary
  if rotary and rotary.shape[rotary.ndim] ~= size then
    local message = "%s: the rotary table is %s, but heads have size %d; make it with ms.rotary_table(positions, %d)"
    check.fail(message, title, check.shape_text(rotary.shape), size, size)
  elseif options.relative and (options.distance_bias or not options.causal) then
    check.fail("%s: a relative encoding needs causal = true, and no distance_bias", title)
  elseif options.window and not options.causal then
    check.fail("%s: a window needs causal = true", title)
  elseif options.norm and not options.qk_norm then
    check.fail('%s: `norm` has the options of the QK norms; add qk_norm = "head" or "whole"', title)
  end

  local _ <close> = ms.name_scope(name)
  local input = { init = options.init, bias = options.bias, unit = size }
  local output = { init = options.output_init or options.init, bias = options.output_bias, unit = size }
  if output.bias == nil then
    output.bias = options.bias
  end
  local query = { init = options.query_init or options.init, bias = options.bias, unit = size }
  x = by_position(x)
  local keys = options.keys and by_position(options.keys) or x
  local q = column_linear("query", x, heads * size, query)
  local k = column_linear("key", keys, kv_heads * size, input)
  local v = column_linear("value", options.values and by_position(options.values) or keys, kv_heads * size, input)
  if options.qk_norm then
    q, k = normalized(title, "query_norm", q, size, options), normalized(title, "key_norm", k, size, options)
  end
  if rotary then
    q, k = ms.rotary(q, rotary), ms.rotary(k, rotary)
  end
  local mixing = { heads = heads, causal = options.causal, key_start = options.key_start, dropout = options.dropout }
  mixing.key_mask, mixing.scale, mixing.distance_bias = options.key_mask, options.scale, options.distance_bias
  mixing.window, mixing.soft_cap = options.window, options.soft_cap
  if options.relative then
    q, mixing.distance_bias = relative.score(q, heads, options.relative, options.scale or size ^ -0.5, input)
  end
  if ms.is_caching() then
    if not options.causal or options.keys or mixing.key_mask or mixing.distance_bias then
      check.fail("%s: only plain causal attention can use a key-value cache; predict without one", title)
    end
    k = ms.remember("key", k, options.positions, { unit = size })
    v = ms.remember("value", v, options.positions, { unit = size })
    mixing.causal, mixing.key_end = false, options.positions + 1
  end
  return row_linear("out", ms.attention(q, k, v, mixing), width, output)
end
