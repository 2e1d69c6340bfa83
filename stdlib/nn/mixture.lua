-- The options of nn.moe. A decoder's configuration has those about routing too.
local building = require "moonshard.building"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"
local layouts = require "moonshard.layouts"
local tables = require "moonshard.tables"

---@class ms.nn.RoutingOptions
---@field experts? integer
---@field top_k? integer how many each token chooses; 2 by default
---@field shared_hidden? integer the width of an MLP that every token also runs through
---@field renormalize? boolean a token's weights add up to 1; by default, unless it chooses only one
---@field balance_loss? number the coefficient of the balancing loss; by default 0 with only `bias_rate`
---@field balance? "batch"|"sequence" what that loss evens the loads over
---@field z_loss? number the coefficient of a loss that keeps the router's logits small
---@field bias_rate? number how far each update moves a bias that steers the choices to experts with less load

---@class ms.nn.MoeOptions: ms.nn.RoutingOptions, ms.nn.MlpOptions
---@field experts integer
---@field score? "softmax"|"sigmoid"
---@field mask? ms.Value x's shape without the width; false or 0 for padding, which is neither counted nor balanced
---@field gated? boolean
---@field activation? function

local mixture = { TINY = 1e-20 } -- sigmoids may all be 0

-- The batch's counts come a step late. With more than this, the loads swing from side to side early in a run.
mixture.BALANCE_LOSS = { batch = 0.001, sequence = 0.01 }

local COEFFICIENT = { "number", min = 0, below = math.huge }

mixture.SCORE = { "string", choices = { "softmax", "sigmoid" } }
mixture.ROUTING = {
  experts = { "integer", min = 1, max = 1 << 16 },
  top_k = common.SIZE,
  shared_hidden = common.SIZE,
  renormalize = { "boolean" },
  balance_loss = COEFFICIENT,
  balance = { "string", choices = { "batch", "sequence" } },
  z_loss = COEFFICIENT,
  bias_rate = COEFFICIENT,
}

local OPTIONS = tables.merged(mixture.ROUTING, {
  score = mixture.SCORE,
  mask = { "value" },
  activation = { "function" },
  gated = { "boolean", false },
  bias = { "boolean", true },
  init = common.INIT,
  output_init = common.INIT,
})

---Checks the options about routing together, and fills in their defaults.
---@param title string
---@param o ms.nn.RoutingOptions with `experts`
function mixture.settle(title, o)
  o.top_k = o.top_k or math.min(2, o.experts)
  if o.top_k > o.experts then
    check.fail("%s: a token cannot choose %d of %d experts; lower top_k (--moe-router-topk)", title, o.top_k, o.experts)
  end
  if o.renormalize == nil then -- a lone weight of 1 would teach the router nothing
    o.renormalize = o.top_k > 1
  end
  if o.bias_rate and not o.balance then
    o.balance_loss = o.balance_loss or 0
  end
  o.balance, o.z_loss = o.balance or "batch", o.z_loss or 0
  o.balance_loss = o.balance_loss or mixture.BALANCE_LOSS[o.balance]
end

---@param title string
---@param hidden integer
---@param o ms.nn.MoeOptions
local function check_layout(title, hidden, o)
  local model, tp = building.frame.model, common.tp_size()
  if hidden < tp then
    check.fail("%s: hidden = %d cannot be split over tp = %d; use tp = %d or less", title, hidden, tp, hidden)
  elseif model and o.experts < model.ep_size then
    local message = "%s: ep = %d ranks need an expert each, but experts = %d; use ep = %s, or more experts"
    local sizes = check.either(layouts.divisors(model.ep_size, o.experts))
    check.fail(message, title, model.ep_size, o.experts, sizes)
  elseif not model and (o.balance_loss > 0 or o.z_loss > 0 or o.bias_rate) then
    local message = "%s: only a Trainer balances the experts; outside one, set balance_loss = 0 and leave out z_loss "
      .. "and bias_rate"
    check.fail(message, title)
  end
end

---Checks the arguments of nn.moe.
---@param title string
---@param x ms.Value
---@param hidden integer
---@param given any
---@return ms.nn.MoeOptions
function mixture.options(title, x, hidden, given)
  local o, shape = check.options(title, given, OPTIONS), check.shape_text(x.shape)
  if not o.experts then
    check.fail("%s: say how many experts there are, as in { experts = 8 }", title)
  end
  mixture.settle(title, o)
  local tokens = check.shape_text { table.unpack(x.shape, 1, x.ndim - 1) }
  if x.ndim < 2 then
    check.fail("%s: x is %s; give [batch, ..., width]", title, shape)
  elseif o.balance == "sequence" and x.ndim ~= 3 then
    check.fail("%s: x is %s, but balancing by sequence needs [batch, length, width]", title, shape)
  elseif o.mask and (check.shape_text(o.mask.shape) ~= tokens or check.FLOATS[o.mask.dtype]) then
    local message = "%s: the mask is %s%s; give bools or integers, one for each token: %s"
    check.fail(message, title, o.mask.dtype, check.shape_text(o.mask.shape), tokens)
  end
  check_layout(title, hidden, o)
  return o
end

return mixture
