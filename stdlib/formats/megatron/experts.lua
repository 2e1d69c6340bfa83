-- Megatron Core's mixtures of experts, as the options of nn.moe.
local check = require "moonshard.check"
local mapping = require "moonshard.formats.mapping"
local rules = require "moonshard.formats.rules"

local experts = {}

local MLP = "layers.#.mlp."

---@type ms.formats.Row[]
experts.names = {
  { MLP .. "router", "block#.mlp.router" },
  { MLP .. "experts.*.dense_h_to_4h", "block#.mlp.experts.gate", "block#.mlp.experts.up", split = 1 },
  { MLP .. "experts.*.dense_4h_to_h", "block#.mlp.experts.down", split = 2 },
  { MLP .. "shared_experts.dense_h_to_4h", "block#.mlp.shared.gate", "block#.mlp.shared.up", split = 1 },
  { MLP .. "shared_experts.dense_4h_to_h", "block#.mlp.shared.down", split = 2 },
}

-- As in saved.lua: the one value of each that is implemented.
local FIXED = {
  moe_apply_probs_on_input = false,
  moe_expert_capacity_factor = false,
  moe_input_jitter_eps = false,
  moe_latent_size = false,
  moe_mlp_glu_interleave_size = false,
  moe_num_hash_layers = 0,
  moe_router_force_biased = false,
  moe_router_force_load_balancing = false,
  moe_router_group_topk = false,
  moe_router_topk_limited_devices = false,
  moe_router_topk_scaling_factor = 1,
  moe_shared_expert_gate = false,
  moe_shared_expert_glu_interleave_size = false,
  moe_shortcut_connection = false,
  moe_token_dropping = false,
  moe_use_norm_before_up_proj = false,
}

local BALANCES = { none = "batch", aux_loss = "batch", global_aux_loss = "batch", seq_aux_loss = "sequence" }

---Some releases keep one value as a list of one.
---@param value any
---@return any
local function single(value)
  local inner = type(value) == "string" and value:match "^%[([^,]*)%]$"
  return inner and (tonumber(inner) or inner) or value
end

---Adds the options of the saved mixture.
---@param saved ms.formats.Saved
---@param o table a GPT's, so far
function experts.read(saved, o)
  local args, problems = saved.args, saved:differences(FIXED)
  local balancing = single(args.moe_router_load_balancing_type) or "aux_loss"
  local score = args.moe_router_score_function or "softmax"
  if not BALANCES[balancing] then
    problems[#problems + 1] = ("moe_router_load_balancing_type = %s"):format(balancing)
  end
  if score ~= "softmax" and score ~= "sigmoid" then
    problems[#problems + 1] = ("moe_router_score_function = %s"):format(score)
  end
  o.experts, o.dense_layers = saved:get("num_experts", rules.count()), {}
  mapping.check_experts(saved.where, o.layers, o.experts)
  local first
  for i = 1, o.layers do
    local mlp = MLP:gsub("#", i - 1)
    if saved.tensors[mlp .. "dense_4h_to_h.weight"] then
      table.insert(o.dense_layers, i)
      o.hidden = saved:size(mlp .. "dense_4h_to_h.weight", 2) * saved.tp
    else
      first = first or mlp
    end
  end
  first = first or check.fail("%s has num_experts = %d, but no layer of experts", saved.where, o.experts)
  if saved.tensors[first .. "router.bias"] then
    problems[#problems + 1] = "add_bias_linear = true, which gives the routers a bias"
  end
  saved:refuse(problems)
  o.expert_hidden = saved:size(first .. "experts.0.dense_4h_to_h.weight", 2) * saved.tp
  o.hidden = o.hidden or o.expert_hidden
  o.shared_hidden = saved:get("moe_shared_expert_intermediate_size", rules.size())
  o.top_k, o.router_score = saved:get("moe_router_topk", rules.count(2)), score
  if score == "softmax" then -- one over the chosen logits is one over all of them, renormalised
    o.renormalize = not args.moe_router_pre_softmax
  else
    o.renormalize = o.top_k > 1
  end
  args.moe_aux_loss_coeff = single(args.moe_aux_loss_coeff)
  o.balance = BALANCES[balancing]
  o.balance_loss = balancing == "none" and 0 or saved:get("moe_aux_loss_coeff", rules.amount(0))
  o.z_loss = saved:get("moe_z_loss_coeff", rules.amount(0))
  if args.moe_router_enable_expert_bias then
    o.bias_rate = saved:get("moe_router_bias_update_rate", rules.amount(1e-3))
  end
end

return experts
