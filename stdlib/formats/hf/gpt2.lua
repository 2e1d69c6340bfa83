-- GPT-2 in Hugging Face's files.
local check = require "moonshard.check"
local rules = require "moonshard.formats.rules"

local ACTIVATIONS = {
  gelu_new = "gelu",
  gelu_fast = "gelu",
  gelu_accurate = "gelu",
  gelu_pytorch_tanh = "gelu",
  gelu_python_tanh = "gelu",
  gelu = "gelu_exact",
  gelu_python = "gelu_exact",
  relu = "relu",
}
local WRITTEN = { gelu = "gelu_new", gelu_exact = "gelu", relu = "relu" }

---@type ms.formats.HfFamily
return {
  model_type = "gpt2",
  architecture = "GPT2LMHeadModel",
  family = "gpt",
  prefix = "transformer.",
  names = {
    { "transformer.wte", "tokens" },
    { "transformer.wpe", "positions" },
    { "transformer.h.#.ln_1", "block#.norm1" },
    { "transformer.h.#.attn.c_attn", "block#.attn.query", "block#.attn.key", "block#.attn.value", transposed = true },
    { "transformer.h.#.attn.c_proj", "block#.attn.out", transposed = true },
    { "transformer.h.#.ln_2", "block#.norm2" },
    { "transformer.h.#.mlp.c_fc", "block#.mlp.up", transposed = true },
    { "transformer.h.#.mlp.c_proj", "block#.mlp.down", transposed = true },
    { "transformer.ln_f", "norm" },
    { "lm_head", "head" },
  },
  tied = { "transformer.wte.weight", "lm_head.weight" },
  buffers = { "%.attn%.bias$", "%.attn%.masked_bias$" },
  settings = {
    vocab_size = { "vocabulary", rules.size(50257) },
    n_positions = { "context", rules.size(1024), alias = "max_position_embeddings" },
    n_embd = { "width", rules.size(768), alias = "hidden_size" },
    n_layer = { "layers", rules.count(12), alias = "num_hidden_layers" },
    n_head = { "heads", rules.count(12), alias = "num_attention_heads" },
    n_inner = { "hidden", rules.size() },
    resid_pdrop = { "dropout", rules.rate(0.1) },
    attn_pdrop = { "attention_dropout", rules.rate(0.1) },
    layer_norm_epsilon = { "epsilon", rules.positive(1e-5) },
    initializer_range = { "init_std", rules.amount(0.02) },
    tie_word_embeddings = { "tied", { "boolean", true } },
  },
  fixed = { scale_attn_weights = true, scale_attn_by_inverse_layer_idx = false, n_special = 0 },
  -- The summary is another class's head, n_ctx sized a mask, and our attention scores are always float32.
  harmless = [[n_ctx reorder_and_upcast_attn predict_special_tokens summary_type summary_use_proj summary_activation
    summary_proj_to_labels summary_first_dropout]],

  read = function(take, options, where)
    local name = take("activation_function", { "string", "gelu_new" })
    options.activation = ACTIVATIONS[name]
      or check.fail('%s: activation_function = "%s" is not implemented; GELU and ReLU are', where, name)
    local rate = take("embd_pdrop", rules.rate(0.1))
    options.embedding_dropout = rate ~= options.dropout and rate or nil
  end,

  write = function(model, written)
    written.activation_function = WRITTEN[model.activation]
    written.embd_pdrop = model.embedding_dropout or model.dropout
  end,

  needs = function(model)
    return {
      activation = WRITTEN[model.activation] and model.activation or "gelu",
      norm = "layer",
      positions = "learned",
      bias = true,
      kv_heads = model.heads,
      head_size = model.width / model.heads,
    }
  end,
}
