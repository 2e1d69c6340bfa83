-- Megatron's BERT: its GPT's layers, with token types and two heads.
local gpt = require "moonshard.formats.megatron.gpt"
local mapping = require "moonshard.formats.mapping"
local tables = require "moonshard.tables"

local TYPES = "embedding.tokentype_embeddings.weight"

---@type ms.formats.MegatronFamily
return {
  marks = { TYPES, "lm_head.dense.weight", "pooler.dense.weight" },
  names = tables.joined(gpt.names, {
    { "embedding.tokentype_embeddings", "types" },
    { "lm_head.dense", "transform" },
    { "lm_head.norm", "transform_norm" },
    { "lm_head", "head", split = 1 },
    { "pooler.dense", "pooler" },
    { "binary_head", "next" },
  }),

  model = function(saved)
    local o = saved:options_with("BERT", { norm = "layer", positions = "learned", bias = true, tied = true })
    local tensors = saved.tensors
    o.family, o.form, o.types = "bert", "megatron", tensors[TYPES] and saved:size(TYPES, 1) or 0
    o.masked_lm, o.next_sentence = tensors["lm_head.dense.weight"] ~= nil, tensors["binary_head.weight"] ~= nil
    o.pooler = o.next_sentence or tensors["pooler.dense.weight"] ~= nil
    if o.activation == "gelu" and (saved:is_core() or saved.args.bias_gelu_fusion and not saved.args.openai_gelu) then
      o.head_activation = "gelu_exact" -- the head does not use the fused kernel
    end
    return mapping.model(saved.where, o)
  end,
}
