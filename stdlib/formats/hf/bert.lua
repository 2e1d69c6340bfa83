-- BERT in Hugging Face's files. config.json does not say which heads it has; the tensors do.
local ms = require "moonshard.base"
local activations = require "moonshard.formats.hf.activations"
local rules = require "moonshard.formats.rules"

local LAYER, BIAS, DECODER_BIAS = "bert.encoder.layer.#.", "cls.predictions.bias", "cls.predictions.decoder.bias"

local NAMES = {
  { "bert.embeddings.word_embeddings", "tokens" },
  { "bert.embeddings.token_type_embeddings", "types" },
  { "bert.embeddings.position_embeddings", "positions" },
  { "bert.embeddings.LayerNorm", "norm" },
  { LAYER .. "attention.self.query", "block#.attn.query" },
  { LAYER .. "attention.self.key", "block#.attn.key" },
  { LAYER .. "attention.self.value", "block#.attn.value" },
  { LAYER .. "attention.output.dense", "block#.attn.out" },
  { LAYER .. "attention.output.LayerNorm", "block#.norm1" },
  { LAYER .. "intermediate.dense", "block#.mlp.up" },
  { LAYER .. "output.dense", "block#.mlp.down" },
  { LAYER .. "output.LayerNorm", "block#.norm2" },
  { "cls.predictions.transform.dense", "transform" },
  { "cls.predictions.transform.LayerNorm", "transform_norm" },
  { "cls.predictions.decoder", "head" },
  { BIAS, "head.bias" },
  { "bert.pooler.dense", "pooler" },
  { "cls.seq_relationship", "next" },
}

---@type ms.formats.HfFamily
return {
  model_type = "bert",
  architecture = function(model)
    if model.masked_lm then
      return model.next_sentence and "BertForPreTraining" or "BertForMaskedLM"
    end
    return model.next_sentence and "BertForNextSentencePrediction" or "BertModel"
  end,
  family = "bert",
  prefix = "bert.",
  bare = "BertModel",
  names = function()
    return NAMES
  end,
  tied = { "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight" },
  copies = { [BIAS] = { DECODER_BIAS } },
  buffers = { "embeddings%.position_ids$", "embeddings%.token_type_ids$" },
  settings = {
    vocab_size = { "vocabulary", rules.size(30522) },
    max_position_embeddings = { "context", rules.size(512) },
    type_vocab_size = { "types", rules.size(2) },
    hidden_size = { "width", rules.size(768) },
    intermediate_size = { "hidden", rules.size(3072) },
    num_hidden_layers = { "layers", rules.count(12) },
    num_attention_heads = { "heads", rules.count(12) },
    hidden_dropout_prob = { "dropout", rules.rate(0.1) },
    attention_probs_dropout_prob = { "attention_dropout", rules.rate(0.1) },
    layer_norm_eps = { "epsilon", rules.positive(1e-12) },
    initializer_range = { "init_std", rules.amount(0.02) },
    tie_word_embeddings = { "tied", { "boolean", true } },
  },
  fixed = { position_embedding_type = "absolute", is_decoder = false, is_causal = false },
  -- All but the first came with Google's multilingual and Chinese models, and transformers never read them.
  harmless = [[classifier_dropout directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers
    pooler_size_per_head pooler_type]],
  other_form = "Megatron's BERT normalises before each sublayer, and this class after each residual sum",

  read = function(take, options, where)
    options.activation = activations.read(take, "hidden_act", "gelu", where)
  end,

  survey = function(tensors, options)
    local names = {}
    for name, part in ms.sorted_pairs(tensors) do
      local modern = name:gsub("LayerNorm%.gamma$", "LayerNorm.weight"):gsub("LayerNorm%.beta$", "LayerNorm.bias")
      if not tensors[modern] then
        tensors[name], tensors[modern] = nil, part
      end
      names[#names + 1] = name
    end
    local all = table.concat(names, " ")
    options.masked_lm = all:find "cls%.predictions%." ~= nil
    options.next_sentence = all:find "cls%.seq_relationship%." ~= nil
    options.pooler = options.next_sentence or all:find "pooler%.dense%." ~= nil
    if not options.tied then -- transformers 5 unties the two biases too, and uses the decoder's
      tensors[BIAS], tensors[DECODER_BIAS] = tensors[DECODER_BIAS] or tensors[BIAS], nil
    end
  end,

  write = function(model, written)
    written.hidden_act = activations.WRITTEN[model.activation]
  end,

  extras = function(stored, model)
    return { [DECODER_BIAS] = not model.tied and stored[BIAS] or nil }
  end,

  token_ids = function(written, ids, tokenizer)
    written.pad_token_id = ids.pad_token_id or tokenizer and tokenizer:id "[PAD]" or written.pad_token_id
  end,

  needs = function(model)
    return {
      types = math.max(model.types, 1),
      head_size = model.width / model.heads,
      head_activation = model.masked_lm and model.head_activation and model.activation or nil,
    }
  end,
}
