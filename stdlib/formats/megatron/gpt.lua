-- Megatron's GPT, which with the right arguments is a Llama.
local ms = require "moonshard"
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local layout = require "moonshard.formats.layout"
local rules = require "moonshard.formats.rules"

local gpt = {}

---`split` is the axis that tensor ranks divide.
---@type ms.formats.Row[]
gpt.names = {
  { "embedding.word_embeddings", "tokens", split = 1 },
  { "embedding.position_embeddings", "positions" },
  { "layers.#.input_norm", "block#.norm1" },
  { "layers.#.self_attention.query_key_value", "block#.attn.query", "block#.attn.key", "block#.attn.value", split = 1 },
  { "layers.#.self_attention.dense", "block#.attn.out", split = 2 },
  { "layers.#.post_attention_norm", "block#.norm2" },
  { "layers.#.mlp.dense_h_to_4h", "block#.mlp.gate", "block#.mlp.up", split = 1 },
  { "layers.#.mlp.dense_4h_to_h", "block#.mlp.down", split = 2 },
  { "final_norm", "norm" },
  { "output_layer", "head", split = 1 },
}

---Patterns and their replacements, which bring every release's keys to those above.
gpt.spellings = {
  { "^module%.", "" },
  { "^decoder%.", "" },
  { "^language_model%.", "" },
  { "^encoder%.", "" },
  { "^transformer%.", "" },
  { "^word_embeddings_for_head%.", "output_layer." },
  { "%.attention%.", ".self_attention." },
  { "%.self_attention%.linear_qkv%.layer_norm_", ".input_norm." },
  { "%.mlp%.linear_fc1%.layer_norm_", ".post_attention_norm." },
  { "%.pre_mlp_layernorm%.", ".post_attention_norm." },
  { "_layernorm%.", "_norm." },
  { "%.linear_qkv%.", ".query_key_value." },
  { "%.linear_proj%.", ".dense." },
  { "%.linear_fc1%.", ".dense_h_to_4h." },
  { "%.linear_fc2%.", ".dense_4h_to_h." },
}

-- The arguments that change the model, each with the one value that is implemented. false also stands for None.
local FIXED = {
  activation_func_clamp_value = false,
  apply_layernorm_1p = false,
  apply_residual_connection_post_layernorm = false,
  attention_output_gate = false,
  glu_linear_offset = 0,
  hybrid_override_pattern = false,
  layernorm_zero_centered_gamma = false,
  mtp_num_layers = false,
  multi_latent_attention = false,
  no_rope_freq = false,
  qk_l2_norm = false,
  qk_layernorm = false,
  quick_geglu = false,
  retro_add_retriever = false,
  rotary_base_per_layer = false,
  rotary_interleaved = false,
  rotary_percent = 1,
  softmax_scale = false,
  softmax_type = "vanilla",
  squared_relu = false,
  use_mup = false,
  window_size = false,
}

---@param args table<string, any>
---@param rotary boolean
---@return string[] problems
local function unimplemented(args, rotary)
  local problems = {}
  local function refuse(name, condition)
    problems[#problems + 1] = condition and ("%s = %s"):format(name, args[name]) or nil
  end
  for name, only in ms.sorted_pairs(FIXED) do
    refuse(name, args[name] and args[name] ~= only)
  end
  local kind = args.position_embedding_type
  refuse("position_embedding_type", kind and kind ~= "learned_absolute" and kind ~= "rope")
  -- Before that argument came, learned and rotary positions could be had together, or neither.
  refuse("add_position_embedding", not kind and args.add_position_embedding == rotary)
  refuse("num_experts", (tonumber(args.num_experts) or 1) > 1)
  refuse("add_qkv_bias", args.add_qkv_bias and args.add_bias_linear == false)
  refuse("normalization", args.normalization and args.normalization ~= "LayerNorm" and args.normalization ~= "RMSNorm")
  refuse("use_rope_scaling", args.use_rope_scaling and args.rotary_seq_len_interpolation_factor)
  return problems
end

---The fused kernel and the earliest releases use the tanh form of GELU.
---@param args table<string, any>
---@return string
local function activation(args)
  local tanh = args.bias_gelu_fusion or args.openai_gelu or args.bias_gelu_fusion == nil and args.openai_gelu == nil
  return args.swiglu and "swiglu" or tanh and "gelu" or "gelu_exact"
end

---The configuration that the saved arguments give. Without them, the tensors give all of it but the heads.
---@param where string
---@param args table<string, any>
---@param tensors table<string, ms.formats.Found> one tensor rank's
---@param found { tp: integer, layers: integer, heads: integer? }
---@return ms.models.Config
function gpt.model(where, args, tensors, found)
  if tensors["lm_head.bias"] or tensors["embedding.tokentype_embeddings.weight"] then
    check.fail("%s holds a BERT or a T5; of Megatron's models, GPT and Llama are implemented", where)
  end
  local rotary = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings == true
  layout.report(where .. " was saved with arguments that are not implemented", unimplemented(args, rotary))

  local function get(name, rule)
    return args[name] and check.argument(where, name, args[name], rule) or rule[2]
  end
  local function size(name, axis, ranks)
    local shape = (tensors[name] or check.fail("%s has no tensor '%s', so it is not Megatron's GPT", where, name)).shape
    return (shape[axis] or 1) * ranks
  end
  local untied, head = args.untie_embeddings_and_output_weights, tensors["output_layer.weight"]
  if untied == nil then
    untied = head and not head.origin:find "word_embeddings_for_head"
  end
  local o = {
    family = "gpt",
    vocabulary = size("embedding.word_embeddings.weight", 1, found.tp),
    width = size("embedding.word_embeddings.weight", 2, 1),
    hidden = size("layers.0.mlp.dense_4h_to_h.weight", 2, found.tp),
    context = rotary and get("max_position_embeddings", rules.size())
      or size("embedding.position_embeddings.weight", 1, 1),
    layers = get("num_layers", rules.count(found.layers)),
    heads = get("num_attention_heads", rules.count(found.heads)),
    kv_heads = args.group_query_attention and get("num_query_groups", rules.count()) or nil,
    head_size = get("kv_channels", rules.size()),
    epsilon = get("norm_epsilon", rules.positive(get("layernorm_epsilon", rules.positive()))),
    dropout = get("hidden_dropout", rules.rate(0.1)),
    attention_dropout = get("attention_dropout", rules.rate(0.1)),
    init_std = get("init_method_std", rules.amount()),
    tied = not untied,
    activation = activation(args),
    norm = args.normalization == "RMSNorm" and "rms" or "layer",
    positions = rotary and "rotary" or "learned",
    bias = args.add_bias_linear ~= false,
  }
  if not o.heads then
    check.fail("%s does not record its number of heads; give it to moonshard convert as --num-attention-heads", where)
  elseif o.heads ~= (found.heads or o.heads) then
    check.fail("%s was saved with %d heads, not %d", where, o.heads, found.heads)
  end
  if rotary then
    local stretch = get("rotary_seq_len_interpolation_factor", rules.positive())
    o.rope_theta = get("rotary_base", rules.positive(get("rope_theta", rules.positive())))
    o.rope_scaling = stretch and { type = "linear", factor = stretch }
    if args.use_rope_scaling then
      o.rope_scaling = { type = "llama3", low_freq_factor = 1, high_freq_factor = 4, original_context = 8192 }
      o.rope_scaling.factor = get("rope_scaling_factor", rules.positive(8))
    end
  end
  for name, value in pairs(config.fixed "llama") do
    if o[name] ~= value then
      return layout.model(where, o)
    end
  end
  o.family = "llama"
  return layout.model(where, config.public(o))
end

return gpt
