local ms = require "moonshard"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"
local column_linear = require "moonshard.nn.column_linear"
local row_linear = require "moonshard.nn.row_linear"

---@class ms.nn.AttentionOptions: ms.nn.MlpOptions
---@field causal? boolean a position sees only itself and those before it
---@field dropout? number the rate, on the attention weights

local OPTIONS = {
  causal = { "boolean", false },
  dropout = common.RATE,
  bias = { "boolean", true },
  init = common.INIT,
  output_init = common.INIT,
}

---@param n integer
---@return string list such as "1, 2, 4 or 8"
local function divisors(n)
  local list = {}
  for d = 1, math.floor(math.sqrt(n)) do
    if n % d == 0 then
      list[#list + 1] = d
      list[#list + 1] = d * d < n and n // d or nil
    end
  end
  table.sort(list)
  return (table.concat(list, ", "):gsub(", (%d+)$", " or %1"))
end

---Multi-head self-attention with the heads split over tp; one all-reduce each way.
---@param name string scopes the linears query, key, value and out
---@param x ms.Value [..., length, width]
---@param heads integer
---@param given? ms.nn.AttentionOptions
---@return ms.Value y [..., length, width]
return function(name, x, heads, given)
  local title = common.title("attention", name)
  local options = check.options(title, given, OPTIONS)
  check.argument(title, "heads", heads, common.SIZE)
  local width, ranks = common.width(title, x), ms.mesh().tp.size
  if width % heads ~= 0 then
    check.fail("%s: a width of %d does not divide into %d heads; use %s heads", title, width, heads, divisors(width))
  elseif heads % ranks ~= 0 then
    check.fail("%s: %d heads do not split over tp = %d; use tp = %s", title, heads, ranks, divisors(heads))
  end

  local _ <close> = ms.name_scope(name)
  local input = { init = options.init, bias = options.bias, unit = width // heads }
  local output = { init = options.output_init or options.init, bias = options.bias, unit = width // heads }
  local q = column_linear("query", x, width, input)
  local k = column_linear("key", x, width, input)
  local v = column_linear("value", x, width, input)
  local mixed = ms.attention(q, k, v, { heads = heads, causal = options.causal, dropout = options.dropout })
  return row_linear("out", mixed, width, output)
end
