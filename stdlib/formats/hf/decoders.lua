-- The decoders that followed Llama in Hugging Face's files, each by how it differs from Llama.
local activations = require "moonshard.formats.hf.activations"
local check = require "moonshard.check"
local decoder = require "moonshard.formats.hf.decoder"
local experts = require "moonshard.formats.hf.experts"
local json = require "moonshard.json"
local notice_once = require "moonshard.formats.hf.notice_once"
local parts = require "moonshard.models.parts"
local rope = require "moonshard.formats.hf.rope"
local rules = require "moonshard.formats.rules"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"
local windows = require "moonshard.formats.hf.windows"

local merge, LAYER, OFF = tables.merged, "model.layers.#.", { "boolean", false }
local ATTENTION_BIAS = { "attention_bias", OFF }

---@param default? integer
---@return ms.Rule
local function window(default)
  return rules.nullable(rules.size(default))
end

---@type ms.formats.HfDecoder
local QWEN2 = {
  model_type = "qwen2",
  class = "Qwen2",
  defaults = {
    vocab_size = 151936,
    max_position_embeddings = 32768,
    intermediate_size = 22016,
    num_key_value_heads = 32,
  },
  fixed = { use_mrope = false },
  harmless = "sliding_window max_window_layers",
  read = function(take, options, where)
    local size, first = take("sliding_window", window(4096)), take("max_window_layers", { "integer", 28 })
    size = take("use_sliding_window", OFF) and size or nil
    windows.read(take, options, where, size, function(layer)
      return size and layer > first
    end)
  end,
  write = function(model, written)
    windows.write(model, written)
    written.use_sliding_window = model.window ~= nil
  end,
}

local QWEN3 = merge(QWEN2, {
  model_type = "qwen3",
  class = "Qwen3",
  holds = "gpt llama",
  defaults = merge(QWEN2.defaults, { head_dim = 128 }),
  settings = { attention_bias = ATTENTION_BIAS },
})

---@type ms.formats.HfDecoder
local MISTRAL = {
  model_type = "mistral",
  class = "Mistral",
  defaults = { max_position_embeddings = 131072, intermediate_size = 14336, num_key_value_heads = 8 },
  settings = { sliding_window = { "window", window(4096) } },
}

local MIXTRAL = experts.added({ module = "block_sparse_moe", gate = "w1", up = "w3", down = "w2" }, {
  model_type = "mixtral",
  class = "Mixtral",
  holds = "gpt llama",
  defaults = merge(MISTRAL.defaults, { rms_norm_eps = 1e-5 }),
  settings = {
    sliding_window = { "window", window() },
    intermediate_size = { "expert_hidden", rules.size() },
    num_local_experts = { "experts", rules.count(8), alias = "num_experts" },
    num_experts_per_tok = { "top_k", rules.count(2) },
  },
  rope = { theta = 1e6 },
  fixed = { router_jitter_noise = 0 },
  read = function(_, options)
    options.hidden = options.expert_hidden
  end,
  needs = function(_, needs)
    needs.renormalize, needs.dense_layers = true, json.null
  end,
})

local QWEN3_MOE = experts.added({ module = "mlp", gate = "gate_proj", up = "up_proj", down = "down_proj" }, {
  model_type = "qwen3_moe",
  class = "Qwen3Moe",
  holds = "gpt llama",
  defaults = merge(QWEN2.defaults, {
    hidden_size = 2048,
    intermediate_size = 6144,
    num_hidden_layers = 24,
    num_key_value_heads = 4,
  }),
  settings = {
    attention_bias = ATTENTION_BIAS,
    moe_intermediate_size = { "expert_hidden", rules.size(768) },
    num_experts = { "experts", rules.count(128), alias = "num_local_experts" },
    num_experts_per_tok = { "top_k", rules.count(8) },
    norm_topk_prob = { "renormalize", OFF },
  },
  harmless = "sliding_window max_window_layers", -- its class gives every layer the window
  read = function(take, options)
    local size, step = take("sliding_window", window(4096)), take("decoder_sparse_step", rules.count(1))
    local listed = {}
    for _, layer in ipairs(take("mlp_only_layers", rules.list { "integer", min = 0 }) or {}) do
      listed[layer + 1] = true
    end
    options.window, options.dense_layers = take("use_sliding_window", OFF) and size or nil, {}
    for i = 1, options.layers do
      if listed[i] or i % step ~= 0 then
        table.insert(options.dense_layers, i)
      end
    end
  end,
  write = function(model, written)
    written.use_sliding_window, written.sliding_window = model.window ~= nil, model.window or written.sliding_window
    written.decoder_sparse_step, written.mlp_only_layers = 1, json.array {}
    for i, layer in ipairs(model.dense_layers or {}) do
      written.mlp_only_layers[i] = layer - 1
    end
  end,
  needs = function(_, needs)
    needs.full_layers = json.null
  end,
})

---@type ms.formats.HfDecoder
local GEMMA2 = {
  model_type = "gemma2",
  class = "Gemma2",
  defaults = {
    vocab_size = 256000,
    max_position_embeddings = 8192,
    hidden_size = 2304,
    intermediate_size = 9216,
    num_hidden_layers = 26,
    num_attention_heads = 8,
    num_key_value_heads = 4,
    head_dim = 256,
    tie_word_embeddings = true,
  },
  settings = {
    attention_bias = ATTENTION_BIAS,
    query_pre_attn_scalar = { "query_scalar", rules.size(256) },
    attn_logit_softcapping = { "attention_cap", rules.nullable(rules.positive(50)) },
    final_logit_softcapping = { "logit_cap", rules.nullable(rules.positive(30)) },
  },
  names = {
    { LAYER .. "post_attention_layernorm", "block#.post_norm1" },
    { LAYER .. "pre_feedforward_layernorm", "block#.norm2" },
    { LAYER .. "post_feedforward_layernorm", "block#.post_norm2" },
  },
  activation = { "hidden_activation", "gelu_pytorch_tanh", gelu_new = true },
  fixed = { use_bidirectional_attention = false },
  harmless = "sliding_window sliding_window_size hidden_act", -- its class reads only the first
  whole_heads = true,
  read = function(take, options, where)
    windows.read(take, options, where, take("sliding_window", window(4096)), function(layer)
      return layer % 2 == 1
    end)
  end,
  write = function(model, written)
    windows.write(model, written)
    written.query_pre_attn_scalar = model.query_scalar or model.head_size
  end,
}

---Version 5 of transformers has a group of rotary settings for each type of layer. `rope_scaling` is the full layers'.
---@param take ms.formats.Take
---@param options table
---@param where string
local function read_gemma3_rope(take, options, where)
  local full, sliding = "rope_parameters.full_attention", "rope_parameters.sliding_attention"
  local old = take("rope_scaling", { "table" })
  for _, group in ipairs { "rope_parameters", full, sliding } do
    take(group, { "table" })
  end
  full = old and next(old) and "rope_scaling" or full
  options.rope_theta = take(full .. ".rope_theta", rules.positive(take("rope_theta", rules.positive(1e6))))
  options.rope_scaling = rope.read_scaling(take, full .. ".", options, where, {})
  options.window_rope_theta = take("rope_local_base_freq", rules.positive(1e4))
  options.window_rope_theta = take(sliding .. ".rope_theta", rules.positive(options.window_rope_theta))
end

---Keeps the text model of a folder that also has an image encoder.
---@param tensors ms.formats.Parts
local function drop_vision(tensors)
  for _, name in ipairs(sorted.keys(tensors)) do
    local own = name:gsub("^model%.language_model%.", "model."):gsub("^language_model%.", "")
    local part, inner = tensors[name], name:gsub("^model%.", "")
    tensors[name] = nil
    if not (inner:find "^vision_tower%." or inner:find "^multi_modal_projector%.") then
      tensors[own] = part
    else
      notice_once "this Gemma 3 has a vision encoder; only its text model is loaded and exported"
    end
  end
end

local GEMMA3 = merge(GEMMA2, {
  model_type = "gemma3_text",
  family = "gemma3",
  class = "Gemma3",
  within = {
    model_type = "gemma3",
    key = "text_config",
    others = [[vision_config mm_tokens_per_image boi_token_index eoi_token_index image_token_index boi_token_id
      eoi_token_id image_token_id initializer_range]],
    fixed = { final_logit_softcapping = json.null }, -- which that class does not apply
  },
  defaults = merge(GEMMA2.defaults, { vocab_size = 262208, max_position_embeddings = 131072 }),
  settings = merge(GEMMA2.settings, {
    attn_logit_softcapping = false,
    final_logit_softcapping = { "logit_cap", rules.nullable(rules.positive()) },
  }),
  fixed = merge(GEMMA2.fixed, { ["rope_parameters.sliding_attention.rope_type"] = "default" }),
  harmless = GEMMA2.harmless .. " sliding_window_pattern attn_logit_softcapping", -- its class applies no such cap
  own_rope = true,
  survey = drop_vision,
  read = function(take, options, where)
    local pattern = take("sliding_window_pattern", rules.count(6))
    read_gemma3_rope(take, options, where)
    windows.read(take, options, where, take("sliding_window", window(4096)), function(layer)
      return layer % pattern ~= 0
    end)
  end,
  write = function(model, written)
    GEMMA2.write(model, written)
    written.rope_local_base_freq = model.window_rope_theta + 0.0
  end,
  needs = function(model, needs) -- its class always truncates
    needs.rope_scaling = model.rope_scaling and model.rope_scaling.truncate == false and "truncate = true" or nil
  end,
})

---@type ms.formats.HfDecoder
local PHI3 = {
  model_type = "phi3",
  class = "Phi3",
  defaults = {
    vocab_size = 32064,
    max_position_embeddings = 4096,
    hidden_size = 3072,
    intermediate_size = 8192,
    rms_norm_eps = 1e-5,
  },
  settings = { sliding_window = { "window", window() }, resid_pdrop = { "dropout", rules.rate(0) } },
  names = {
    { LAYER .. "self_attn.qkv_proj", "block#.attn.query", "block#.attn.key", "block#.attn.value" },
    { LAYER .. "mlp.gate_up_proj", "block#.mlp.gate", "block#.mlp.up" },
  },
  rope = { share = 1, original = 4096, kinds = { su = "longrope", yarn = "longrope" } },
  fixed = { lm_head_bias = false, full_attn_mod = 1, interpolate_factor = 1 },
  harmless = "embd_pdrop " .. rope.ORIGINAL, -- its class has no dropout on the embeddings
  read = function(take, _, where) -- published folders still name the code that came before transformers' own
    local class = take("auto_map", { "table" }) and take("auto_map.AutoModelForCausalLM", { "string" })
    for _, other in ipairs { "Config", "Tokenizer", "ModelForSequenceClassification", "ModelForTokenClassification" } do
      take("auto_map.Auto" .. other, { "string" })
    end
    if class and not class:find "modeling_phi3%.Phi3ForCausalLM$" then
      check.fail('%s: auto_map names the class "%s", which is not implemented; only Phi3ForCausalLM is', where, class)
    end
  end,
  needs = function(model, needs)
    needs.rope_scaling = model.rope_scaling and model.rope_scaling.type ~= "longrope" and "longrope or none" or nil
  end,
}

---@type ms.formats.HfDecoder
local SMOLLM3 = {
  model_type = "smollm3",
  class = "SmolLM3",
  defaults = {
    vocab_size = 128256,
    max_position_embeddings = 32768,
    hidden_size = 2048,
    num_hidden_layers = 36,
    num_attention_heads = 16,
    num_key_value_heads = 4,
    tie_word_embeddings = true,
  },
  settings = { attention_bias = ATTENTION_BIAS },
  rope = { theta = 2e6 },
  harmless = "sliding_window max_window_layers no_rope_layer_interval",
  read = function(take, options, where)
    local turns = take("no_rope_layers", rules.list { "integer", min = 0, max = 1 }) -- despite its name
    local interval, size = take("no_rope_layer_interval", rules.count(4)), take("sliding_window", window())
    if turns and #turns < options.layers then
      check.fail("%s: no_rope_layers has %d entries; give one for each of the %d layers", where, #turns, options.layers)
    end
    options.no_rope_layers = {}
    for i = 1, options.layers do
      if turns and turns[i] == 0 or not turns and i % interval == 0 then
        table.insert(options.no_rope_layers, i)
      end
    end
    local slides = take("use_sliding_window", OFF) and size
    windows.read(take, options, where, size, function(layer)
      return slides and not parts.turns(options, layer)
    end)
  end,
  write = function(model, written)
    QWEN2.write(model, written)
    written.no_rope_layers = {}
    for i = 1, model.layers do
      written.no_rope_layers[i] = parts.turns(model, i) and 1 or 0
    end
  end,
}

---@type ms.formats.HfDecoder
local OLMO2 = {
  model_type = "olmo2",
  class = "Olmo2",
  defaults = { vocab_size = 50304, rms_norm_eps = 1e-5 },
  settings = { attention_bias = ATTENTION_BIAS },
  names = {
    { LAYER .. "post_attention_layernorm", "block#.post_norm1" },
    { LAYER .. "post_feedforward_layernorm", "block#.post_norm2" },
  },
}

local NEOX_LAYER = "gpt_neox.layers.#."

---@type ms.formats.HfDecoder
local GPT_NEOX = {
  model_type = "gpt_neox",
  class = "GPTNeoX",
  defaults = {
    vocab_size = 50432,
    hidden_size = 6144,
    intermediate_size = 24576,
    num_hidden_layers = 44,
    num_attention_heads = 64,
  },
  settings = {
    num_key_value_heads = false,
    head_dim = false,
    rms_norm_eps = false,
    layer_norm_eps = { "epsilon", rules.positive(1e-5) },
    hidden_dropout = { "dropout", rules.rate(0) },
    attention_bias = { "attention_bias", { "boolean", true } },
    use_parallel_residual = { "parallel_residual", { "boolean", true } },
  },
  names = {
    { "gpt_neox.embed_in", "tokens" },
    { NEOX_LAYER .. "input_layernorm", "block#.norm1" },
    {
      NEOX_LAYER .. "attention.query_key_value",
      "block#.attn.query",
      "block#.attn.key",
      "block#.attn.value",
      by_head = true,
    },
    { NEOX_LAYER .. "attention.dense", "block#.attn.out" },
    { NEOX_LAYER .. "post_attention_layernorm", "block#.norm2" },
    { NEOX_LAYER .. "mlp.dense_h_to_4h", "block#.mlp.up" },
    { NEOX_LAYER .. "mlp.dense_4h_to_h", "block#.mlp.down" },
    { "gpt_neox.final_layer_norm", "norm" },
    { "embed_out", "head" },
  },
  prefix = "gpt_neox.",
  tied = { "gpt_neox.embed_in.weight", "embed_out.weight" },
  head_module = "lm_head",
  buffers = { "%.attention%.bias$", "%.attention%.masked_bias$" },
  activation = false,
  rope = { theta_key = "rotary_emb_base", share = 0.25, share_key = "rotary_pct" },
  fixed = { mlp_bias = true },
  harmless = "classifier_dropout attention_probs_dropout_prob hidden_dropout_prob",
  read = function(take, options, where)
    options.activation = activations.read(take, "hidden_act", "gelu", where)
    -- Late releases of version 4 write both spellings.
    for key, value in sorted.pairs { rope_theta = options.rope_theta, partial_rotary_factor = options.rope_share } do
      local again = take(key, rules.positive(value))
      if again ~= value then
        local message = "%s: %s = %s, but this class uses rotary_emb_base and rotary_pct, which give %s; remove it"
        check.fail(message, where, key, again, value)
      end
    end
  end,
  write = function(model, written)
    written.hidden_act = activations.WRITTEN[model.activation]
  end,
  needs = function(model, needs)
    needs.head_size = model.width / model.heads
  end,
}

local families = {}
for i, own in ipairs { QWEN2, QWEN3, MISTRAL, GEMMA2, GEMMA3, PHI3, SMOLLM3, OLMO2, GPT_NEOX, MIXTRAL, QWEN3_MOE } do
  families[i] = decoder(own)
end
return families
