-- The flags for a mixture of experts, as a group.
local check = require "moonshard.check"
local core = require "moonshard.core"
local groups = require "moonshard.training.flags.groups"
local mixture = require "moonshard.nn.mixture"
local rules = require "moonshard.training.flags.rules"

local SWITCH = rules.SWITCH

---Reads a sum of repeated lists as Python writes it, such as "([0]*3+[1]*58)". Lists do not nest.
---@param text string
---@param most integer entries
---@return string? digits one for each entry
local function expand(text, most)
  local function repeated(digits, times)
    times = math.tointeger(tonumber(times)) or math.maxinteger
    return ("<%s>"):format(digits:rep(math.min(times, most + 1)):sub(1, most + 1))
  end
  local rest = not text:find "[<>]" and text:gsub("%s", "") or ""
  rest = rest:gsub("%[([01,]*)%]", function(items)
    return (items .. ","):gsub("[01],", "") == "" and ("<%s>"):format((items:gsub(",", ""))) or nil
  end)
  repeat
    local before = rest
    rest = rest:gsub("%((<[01]*>)%)", "%1"):gsub("<([01]*)>%*(%d+)", repeated)
    if rest == before then -- a product binds more tightly than a sum
      rest = (rest .. " "):gsub("<([01]*)>%+<([01]*)>([^*])", "<%1%2>%3"):sub(1, -2)
    end
  until rest == before
  return rest:match "^<([01]*)>$"
end

---@param frequency string N for every N-th layer from the first on, or a list with 1 for each layer that has experts
---@param args table
---@return integer[]?
local function dense_layers(frequency, args)
  local layers = args.loaded and args.loaded.model and args.loaded.model.layers or args.num_layers
  local every, dense = math.tointeger(tonumber(frequency:match "^[1-9]%d*$")), {}
  local digits = not every and expand(frequency, layers) or ""
  if not every and (#digits ~= layers or not digits:find "1") then
    local message = "--moe-layer-freq %s must be a count, or a list with a 0 or 1 for each of the %d layers and some "
      .. "1, such as '[0]*1+[1]*%d'"
    check.fail(message, frequency, layers, layers - 1)
  end
  for i = 1, layers do
    local is_dense = every and (i - 1) % every ~= 0 or digits:sub(i, i) == "0"
    dense[#dense + 1] = is_dense and i or nil
  end
  return dense[1] and dense
end

---@param kind string
---@return "batch"|"sequence"
local function balance_of(kind)
  return kind == "seq_aux_loss" and "sequence" or "batch"
end

local BALANCING = { "string", choices = { "aux_loss", "global_aux_loss", "seq_aux_loss", "none" } }
local SCORES = { "string", choices = { "softmax", "sigmoid" } }

local group = {
  "Mixture of experts",
  { "--num-experts", { "integer", min = 1, max = 1 << 16 }, "Experts in each MoE layer", sets = "experts" },
  { "--moe-router-topk", rules.count(), "Experts that each token is routed to (2)", sets = "top_k" },
  { "--moe-ffn-hidden-size", rules.count(), "Hidden size of each expert (--ffn-hidden-size)", sets = "expert_hidden" },
  { "--moe-shared-expert-intermediate-size", rules.count(), "Size of a shared expert", sets = "shared_hidden" },
  {
    "--moe-layer-freq",
    rules.TEXT,
    "Experts in every N-th layer, or in those marked 1 in a list such as '[0]*2+[1]*6' (1)",
    sets = "dense_layers",
    to = dense_layers,
  },
  { "--moe-router-score-function", SCORES, "Score function of the router (softmax)", sets = "router_score" },
  { "--moe-router-pre-softmax", SWITCH, "Do not renormalize the top-k scores", sets = "renormalize", to = false },
  { "--moe-router-dtype", { "string", choices = { "fp32" } }, "Data type of the router", neutral = true },
  {
    "--moe-router-load-balancing-type",
    BALANCING,
    "Load-balancing loss; seq_aux_loss balances each sample, the others each step",
    sets = "balance",
    to = balance_of,
  },
  { "--moe-aux-loss-coeff", rules.amount(), "Weight of that loss (0.001; 0.01 per sample)", sets = "balance_loss" },
  { "--moe-z-loss-coeff", rules.amount(), "Coefficient of the router's z-loss (0)", sets = "z_loss" },
  { "--moe-router-enable-expert-bias", SWITCH, "Balance with a routing bias, by default in place of the loss" },
  { "--moe-router-bias-update-rate", rules.amount(), "Update rate of the routing bias (0.001)", sets = "bias_rate" },
}

---Gives a flag the value that a typed one implies.
---@param args table
---@param key string
---@param value any
local function imply(args, key, value)
  args[key], args.given[key] = value, value ~= nil or nil
end

---@param args table
---@param loaded table the configuration of a loaded model, or an empty one
local function settle_balancing(args, loaded)
  local kind, coefficient = args.moe_router_load_balancing_type, args.moe_aux_loss_coeff
  if args.moe_router_bias_update_rate and not (args.moe_router_enable_expert_bias or loaded.bias_rate) then
    check.fail "--moe-router-bias-update-rate has no effect without --moe-router-enable-expert-bias; add it"
  elseif args.moe_router_enable_expert_bias and not args.moe_router_bias_update_rate then
    imply(args, "moe_router_bias_update_rate", loaded.bias_rate or 0.001)
  end
  local balance = kind and balance_of(kind) or loaded.balance or "batch"
  if kind == "none" and (coefficient or 0) > 0 then
    check.fail "--moe-aux-loss-coeff has no effect with --moe-router-load-balancing-type none; leave one out"
  elseif kind == "none" then
    imply(args, "moe_aux_loss_coeff", 0)
  elseif kind and not coefficient then
    local is_kept = loaded.balance == balance and (loaded.balance_loss or 0) > 0
    imply(args, "moe_aux_loss_coeff", is_kept and loaded.balance_loss or mixture.BALANCE_LOSS[balance])
  end
  if (args.moe_aux_loss_coeff or 0) > 0 and balance == "batch" then
    local message = "%s uses the experts' loads of the previous step, so that it is the same on any layout. A "
      .. "coefficient above %g may slow the first steps; seq_aux_loss is exactly Megatron's"
    core.notice(message:format(kind or "aux_loss", mixture.BALANCE_LOSS.batch))
  end
end

---Checks the flags together, before they set a model's options.
---@param args table
function group.settle(args)
  local loaded = args.loaded and args.loaded.model or {}
  for key in groups.each { group } do
    if args.given[key] and not (args.num_experts or loaded.experts) then
      check.fail("%s has no effect without experts; add --num-experts, or leave it out", groups.spelled(key))
    end
  end
  if args.moe_router_pre_softmax and (args.moe_router_score_function or loaded.router_score) == "sigmoid" then
    core.notice "--moe-router-pre-softmax is skipped, since sigmoid scores have no softmax"
    imply(args, "moe_router_pre_softmax", nil)
  end
  settle_balancing(args, loaded)
end

return group
