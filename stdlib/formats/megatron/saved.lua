-- What a Megatron checkpoint says of its model, in its arguments and its shapes, as far as the families share it.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local mapping = require "moonshard.formats.mapping"
local rules = require "moonshard.formats.rules"

---@class ms.formats.Saved
---@field where string
---@field args table<string, any>
---@field tensors table<string, ms.formats.Found> one tensor rank's
---@field tp integer
---@field layers table<string, integer> that were found, by the prefix of their stack
---@field heads? integer that the caller gave
local Saved = {}
Saved.__index = Saved

local DOWN, POSITIONS = "layers.0.mlp.dense_4h_to_h.weight", "embedding.position_embeddings.weight"

-- The arguments that change the model, each with the one value that is implemented. false also stands for None.
local FIXED = {
  apply_residual_connection_post_layernorm = false,
  attention_output_gate = false,
  enable_mhc_connections = false,
  experimental_attention_variant = false,
  glu_linear_offset = 0,
  heterogeneous_layers_config_encoded_json = false,
  heterogeneous_layers_config_path = false,
  hybrid_layer_pattern = false,
  hybrid_override_pattern = false,
  is_hybrid_model = false,
  mrope_section = false,
  mtp_num_layers = false,
  multi_latent_attention = false,
  no_rope_freq = false,
  qk_l2_norm = false,
  quick_geglu = false,
  retro_add_retriever = false,
  rope_type = "rope",
  rotary_base_per_layer = false,
  rotary_interleaved = false,
  softmax_scale = false,
  softmax_type = "vanilla",
  spec = "[local]", -- any other is a function that builds any layers it likes
  squared_relu = false,
  use_mup = false,
  wide_residual_num_streams = false,
  window_size = false,
  yaml_cfg = false, -- the model's arguments are then under other names
}

-- Any argument with such a name changes the model unless it is off, so new ones and those of forks are refused too.
local SUSPECTS = { "softcap", "^activation_func_.*clamp", "alibi", "sliding_window", "^parallel_attn", "^geglu$" }

---@param fixed table<string, any> arguments, each with the one value that it may have besides None and False
---@return string[] problems
function Saved:differences(fixed)
  local problems = {}
  for name, only in ms.sorted_pairs(fixed) do
    local value = self.args[name]
    problems[#problems + 1] = value and value ~= only and ("%s = %s"):format(name, value) or nil
  end
  return problems
end

---@param problems string[]
function Saved:refuse(problems)
  mapping.report(self.where .. " was saved with arguments that are not implemented", problems)
end

---@param saved ms.formats.Saved
---@param rotary boolean
---@return string[] problems
local function unimplemented(saved, rotary)
  local args, problems = saved.args, saved:differences(FIXED)
  local function refuse(name, condition)
    problems[#problems + 1] = condition and ("%s = %s"):format(name, args[name]) or nil
  end
  for name, value in ms.sorted_pairs(args) do
    for _, pattern in ipairs(SUSPECTS) do
      refuse(name, value and value ~= 0 and name:find(pattern))
    end
  end
  local kind = args.position_embedding_type
  refuse("position_embedding_type", kind and kind ~= "learned_absolute" and kind ~= "rope")
  -- Before that argument came, learned and rotary positions could be had together, or neither.
  refuse("add_position_embedding", not kind and args.add_position_embedding == rotary)
  refuse("num_experts", saved:has_experts() and not saved:is_core())
  if args.qk_layernorm and args.normalization ~= "RMSNorm" then
    problems[#problems + 1] = "qk_layernorm = true, without normalization = RMSNorm"
  end
  refuse("add_qkv_bias", args.add_qkv_bias and args.add_bias_linear == false)
  refuse("normalization", args.normalization and args.normalization ~= "LayerNorm" and args.normalization ~= "RMSNorm")
  refuse("use_rope_scaling", args.use_rope_scaling and args.rotary_seq_len_interpolation_factor)
  return problems
end

---The fused kernel, Transformer Engine and the earliest releases use the tanh form of GELU.
---@param args table<string, any>
---@param is_core boolean whether the model is Megatron Core's, which does not read openai_gelu
---@return string
local function activation(args, is_core)
  local tanh = args.bias_gelu_fusion or args.bias_gelu_fusion == nil and args.openai_gelu == nil
  if is_core then
    tanh = tanh or args.use_te_activation_func or args.use_transformer_engine_op_fuser
  else
    tanh = tanh or args.openai_gelu
  end
  if args.swiglu then
    return "swiglu"
  end
  return tanh and "gelu" or "gelu_exact"
end

---An argument, or the rule's default.
---@param name string
---@param rule ms.Rule
---@return any
function Saved:get(name, rule)
  return self.args[name] and check.argument(self.where, name, self.args[name], rule) or rule[2]
end

---@param name string
---@param axis integer
---@return integer size in one tensor rank's share
function Saved:size(name, axis)
  local found = self.tensors[name]
    or check.fail("%s has no tensor '%s', so it is not Megatron's GPT, BERT or T5", self.where, name)
  return found.shape[axis] or 1
end

---@return boolean is_core whether the model is Megatron Core's
function Saved:is_core()
  local found = self.tensors["layers.0.self_attention.dense.weight"]
  return found ~= nil and found.origin:find "linear_proj" ~= nil
end

---@return boolean
function Saved:has_experts()
  return (tonumber(self.args.num_experts) or 0) > (self:is_core() and 0 or 1)
end

---@return table? scaling
function Saved:rope_scaling()
  if self.args.use_rope_scaling then
    local factor = self:get("rope_scaling_factor", rules.positive(8))
    return { type = "llama3", factor = factor, low_freq_factor = 1, high_freq_factor = 4, original_context = 8192 }
  end
  local stretch = self:get("rotary_seq_len_interpolation_factor", rules.positive())
  return stretch and { type = "linear", factor = stretch }
end

---The options of a GPT that the saved arguments give. Without them, the tensors give all but the heads.
---@return table options
function Saved:options()
  local args, where = self.args, self.where
  local rotary = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings == true
  self:refuse(unimplemented(self, rotary))
  if not (rotary or args.num_layers or self.tensors[POSITIONS]) and self:is_core() then
    check.fail("%s does not record its arguments, and without them only a GPT-2 can be read", where)
  end
  local untied, head = args.untie_embeddings_and_output_weights, self.tensors["output_layer.weight"]
  if untied == nil then
    untied = head and not head.origin:find "word_embeddings_for_head"
  end
  local o = {
    vocabulary = self:size("embedding.word_embeddings.weight", 1) * self.tp,
    width = self:size("embedding.word_embeddings.weight", 2),
    hidden = not self:has_experts() and self:size(DOWN, 2) * self.tp or nil,
    context = rotary and self:get("max_position_embeddings", rules.size())
      or self:size(POSITIONS, 1),
    layers = self:get("encoder_num_layers", rules.count(self:get("num_layers", rules.count(self.layers[""])))),
    heads = self:get("num_attention_heads", rules.count(self.heads)),
    kv_heads = args.group_query_attention and self:get("num_query_groups", rules.count()) or nil,
    head_size = self:get("kv_channels", rules.size()),
    epsilon = self:get("norm_epsilon", rules.positive(self:get("layernorm_epsilon", rules.positive()))),
    dropout = self:get("hidden_dropout", rules.rate(0.1)),
    attention_dropout = self:get("attention_dropout", rules.rate(0.1)),
    init_std = self:get("init_method_std", rules.amount()),
    tied = not untied,
    activation = activation(args, self:is_core()),
    norm = args.normalization == "RMSNorm" and "rms" or "layer",
    qk_norm = args.qk_layernorm and "head" or nil,
    positions = rotary and "rotary" or "learned",
    bias = args.add_bias_linear ~= false,
    zero_centered = (args.apply_layernorm_1p or args.layernorm_zero_centered_gamma) and true or nil,
  }
  if not o.heads then
    check.fail("%s does not record its number of heads; give it to moonshard convert as --num-attention-heads", where)
  elseif o.heads ~= (self.heads or o.heads) then
    check.fail("%s was saved with %d heads, not %d", where, o.heads, self.heads)
  end
  if not args.num_attention_heads then
    core.notice(where .. " does not record its arguments, so GPT-2's activation and epsilon are assumed")
  end
  if args.norm_dtype == "RMSNorm" then -- Yuan's fork, where it does not read layernorm_epsilon
    o.norm, o.epsilon = "rms", 1e-6
  end
  if rotary then
    o.rope_theta = self:get("rotary_base", rules.positive(self:get("rope_theta", rules.positive())))
    o.rope_scaling = self:rope_scaling()
    local share = self:get("rotary_percent", { "number", 1, above = 0, max = 1 })
    o.rope_share = share < 1 and share or nil
  end
  return o
end

-- The argument that stands for each option, for messages.
local ARGUMENTS = {
  activation = "swiglu",
  bias = "add_bias_linear",
  kv_heads = "num_query_groups",
  norm = "normalization",
  positions = "position_embedding_type",
  tied = "untie_embeddings_and_output_weights",
}

---The same for a family that has only one value of some of them, and no grouped queries. Those are left out.
---@param title string
---@param only table<string, any>
---@return table options
function Saved:options_with(title, only)
  local o, problems = self:options(), {}
  problems[1] = self:has_experts() and ("num_experts = %s"):format(self.args.num_experts) or nil
  problems[#problems + 1] = o.qk_norm and "qk_layernorm = true" or nil
  problems[#problems + 1] = o.rope_share and ("rotary_percent = %s"):format(o.rope_share) or nil
  o.kv_heads = o.kv_heads or o.heads
  if o.zero_centered and not self:is_core() then -- which norms it reached varied with the release
    problems[#problems + 1] = "apply_layernorm_1p = true"
  end
  for option, argument in ms.sorted_pairs(ARGUMENTS) do
    local value = option == "kv_heads" and o.heads or only[option]
    if value ~= nil then
      local problem = ("%s: %s is %s, and only %s is implemented"):format(argument, option, o[option], value)
      problems[#problems + 1], o[option] = o[option] ~= value and problem or nil, nil
    end
  end
  mapping.report(("%s holds a %s with arguments that are not implemented"):format(self.where, title), problems)
  return o
end

return Saved
