-- Llama in Hugging Face's files.
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local rules = require "moonshard.formats.rules"
local sorted = require "moonshard.sorted"

-- Each kind of rotary scaling, with its settings' names there and here.
local SCALINGS = {
  default = {},
  linear = { factor = "factor" },
  llama3 = {
    factor = "factor",
    low_freq_factor = "low_freq_factor",
    high_freq_factor = "high_freq_factor",
    original_max_position_embeddings = "original_context",
  },
}

---Version 5 of transformers has `rope_parameters`, with the base inside; earlier ones have `rope_scaling` beside it.
---@param take ms.formats.Take
---@param options table
---@param where string
local function read_rotary(take, options, where)
  local old, new = take("rope_scaling", { "table" }), take("rope_parameters", { "table" })
  local group = old and next(old) and "rope_scaling." or new and "rope_parameters."
  options.rope_theta = take("rope_theta", rules.positive(10000))
  if not group then
    return
  end
  options.rope_theta = take(group .. "rope_theta", rules.positive(options.rope_theta))
  local kind = take(group .. "rope_type", { "string", take(group .. "type", { "string", "default" }) })
  if not SCALINGS[kind] then
    check.fail('%s: %srope_type = "%s" is not implemented; default, linear and llama3 are', where, group, kind)
  end
  options.rope_scaling = kind ~= "default" and { type = kind } or nil
  for theirs, ours in sorted.pairs(SCALINGS[kind]) do
    local rule = ours == "original_context" and rules.size(options.context) or rules.positive()
    options.rope_scaling[ours] = take(group .. theirs, rule)
  end
end

local NAMES = {
  { "model.embed_tokens", "tokens" },
  { "model.layers.#.input_layernorm", "block#.norm1" },
  { "model.layers.#.self_attn.q_proj", "block#.attn.query" },
  { "model.layers.#.self_attn.k_proj", "block#.attn.key" },
  { "model.layers.#.self_attn.v_proj", "block#.attn.value" },
  { "model.layers.#.self_attn.o_proj", "block#.attn.out" },
  { "model.layers.#.post_attention_layernorm", "block#.norm2" },
  { "model.layers.#.mlp.gate_proj", "block#.mlp.gate" },
  { "model.layers.#.mlp.up_proj", "block#.mlp.up" },
  { "model.layers.#.mlp.down_proj", "block#.mlp.down" },
  { "model.norm", "norm" },
  { "lm_head", "head" },
}

---@type ms.formats.HfFamily
return {
  model_type = "llama",
  architecture = function()
    return "LlamaForCausalLM"
  end,
  family = "llama",
  holds = "gpt",
  prefix = "model.",
  names = function()
    return NAMES
  end,
  tied = { "model.embed_tokens.weight", "lm_head.weight" },
  buffers = { "%.rotary_emb%.inv_freq$" },
  settings = {
    vocab_size = { "vocabulary", rules.size(32000) },
    max_position_embeddings = { "context", rules.size(2048) },
    hidden_size = { "width", rules.size(4096) },
    intermediate_size = { "hidden", rules.size(11008) },
    num_hidden_layers = { "layers", rules.count(32) },
    num_attention_heads = { "heads", rules.count(32) },
    num_key_value_heads = { "kv_heads", rules.count() },
    head_dim = { "head_size", rules.size() },
    attention_dropout = { "attention_dropout", rules.rate(0) },
    rms_norm_eps = { "epsilon", rules.positive(1e-6) },
    initializer_range = { "init_std", rules.amount(0.02) },
    tie_word_embeddings = { "tied", { "boolean", false } },
  },
  fixed = {
    attention_bias = false,
    mlp_bias = false,
    rope_interleaved = false,
    partial_rotary_factor = 1,
    ["rope_parameters.partial_rotary_factor"] = 1,
    ["rope_scaling.partial_rotary_factor"] = 1,
  },
  -- pretraining_tp only chose the order of some sums.
  harmless = "pretraining_tp is_llama_config max_sequence_length",

  read = function(take, options, where)
    local activation = take("hidden_act", { "string", "silu" })
    if activation ~= "silu" and activation ~= "swish" then
      check.fail('%s: hidden_act = "%s" is not implemented; silu is', where, activation)
    end
    read_rotary(take, options, where)
  end,

  -- The older spelling, which every version of transformers and other programs read.
  write = function(model, written)
    written.hidden_act, written.rope_theta = "silu", model.rope_theta + 0.0
    if model.rope_scaling then
      written.rope_scaling = { rope_type = model.rope_scaling.type }
      for theirs, ours in pairs(SCALINGS[model.rope_scaling.type]) do
        written.rope_scaling[theirs] = model.rope_scaling[ours] + (ours == "original_context" and 0 or 0.0)
      end
    end
  end,

  needs = function(model)
    local needs = { width = model.width // model.heads * model.heads }
    for name, value in pairs(config.fixed "llama") do
      needs[name] = value
    end
    return needs
  end,
}
