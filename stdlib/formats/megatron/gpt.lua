-- Megatron's GPT, which with the right arguments is a Llama.
local config = require "moonshard.models.config"
local experts = require "moonshard.formats.megatron.experts"
local mapping = require "moonshard.formats.mapping"
local tables = require "moonshard.tables"

local QKV = "layers.#.self_attention.query_key_value"

---@type ms.formats.MegatronFamily
return {
  marks = {},
  names = tables.joined(experts.names, {
    { "embedding.word_embeddings", "tokens", split = 1 },
    { "embedding.position_embeddings", "positions" },
    { "layers.#.input_norm", "block#.norm1" },
    { QKV, "block#.attn.query", "block#.attn.key", "block#.attn.value", split = 1, by_head = true },
    { "layers.#.self_attention.q_norm", "block#.attn.query_norm" },
    { "layers.#.self_attention.k_norm", "block#.attn.key_norm" },
    { "layers.#.self_attention.dense", "block#.attn.out", split = 2 },
    { "layers.#.post_attention_norm", "block#.norm2" },
    { "layers.#.mlp.dense_h_to_4h", "block#.mlp.gate", "block#.mlp.up", split = 1 },
    { "layers.#.mlp.dense_4h_to_h", "block#.mlp.down", split = 2 },
    { "final_norm", "norm" },
    { "output_layer", "head", split = 1 },
  }),

  model = function(saved)
    local o = saved:options()
    o.family = "gpt"
    if saved:has_experts() then
      experts.read(saved, o)
    end
    for name, value in pairs(config.fixed "llama") do
      if o[name] ~= value then
        return mapping.model(saved.where, o)
      end
    end
    o.family = "llama"
    return mapping.model(saved.where, config.public(o))
  end,
}
