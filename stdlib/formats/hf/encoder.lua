-- What BERT, RoBERTa and DistilBERT share in Hugging Face's files. The tensors say which heads of pretraining a model
-- has, and its class says which task's.
local ms = require "moonshard.base"
local activations = require "moonshard.formats.hf.activations"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"
local tasks = require "moonshard.formats.hf.tasks"

local encoder = {}

---@class ms.formats.HfEncoder the fields of an ms.formats.HfFamily that are its own, and these
---@field [string] any
---@field class string the start of its classes' names
---@field form string ours
---@field rows ms.formats.Row[] its layers, and its heads of pretraining
---@field sequence? ms.formats.Row[] its head for sequences, where that is more than `classifier`
---@field masked_lm string[] that head's transform, projection and bias
---@field activation string the setting

---BERT's names for its layers, which RoBERTa has too.
---@param prefix string
---@param heads ms.formats.Row[]
---@return ms.formats.Row[]
function encoder.rows(prefix, heads)
  local layer = prefix .. "encoder.layer.#."
  return tables.joined(heads, {
    { prefix .. "embeddings.word_embeddings", "tokens" },
    { prefix .. "embeddings.token_type_embeddings", "types" },
    { prefix .. "embeddings.position_embeddings", "positions" },
    { prefix .. "embeddings.LayerNorm", "norm" },
    { layer .. "attention.self.query", "block#.attn.query" },
    { layer .. "attention.self.key", "block#.attn.key" },
    { layer .. "attention.self.value", "block#.attn.value" },
    { layer .. "attention.output.dense", "block#.attn.out" },
    { layer .. "attention.output.LayerNorm", "block#.norm1" },
    { layer .. "intermediate.dense", "block#.mlp.up" },
    { layer .. "output.dense", "block#.mlp.down" },
    { layer .. "output.LayerNorm", "block#.norm2" },
    { prefix .. "pooler.dense", "pooler" },
  })
end

---And its settings.
---@param vocabulary integer the default
---@return table
function encoder.settings(vocabulary)
  return {
    vocab_size = { "vocabulary", rules.size(vocabulary) },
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
  }
end

---@param own ms.formats.HfEncoder
---@param tensors ms.formats.Parts
---@param options table
local function survey(own, tensors, options)
  for name, part in ms.sorted_pairs(tensors) do
    local modern = name:gsub("LayerNorm%.gamma$", "LayerNorm.weight"):gsub("LayerNorm%.beta$", "LayerNorm.bias")
    if not tensors[modern] then
      tensors[name], tensors[modern] = nil, part
    end
  end
  local function has(layer, drops)
    local found = false
    for name in pairs(tensors) do
      if name:find(layer .. ".", 1, true) then
        found, tensors[name] = true, not drops and tensors[name] or nil
      end
    end
    return found and not drops
  end
  local transform, projection, bias = table.unpack(own.masked_lm)
  tasks.survey(options, has "classifier" or has "qa_outputs")
  options.masked_lm = has(transform) or tensors[bias] ~= nil
  options.next_sentence = own.form == "original" and has "cls.seq_relationship"
  -- Older files have a pooler that their class never runs.
  local is_idle = options.task or options.masked_lm
  if own.form == "original" then
    is_idle = options.task and options.task ~= "sequence"
  end
  options.pooler = options.next_sentence or own.form ~= "distilbert" and has("pooler.dense", is_idle)
  local second = projection .. ".bias"
  if not options.tied and second ~= bias then -- transformers 5 unties the two biases too, and uses the second
    tensors[bias], tensors[second] = tensors[second] or tensors[bias], nil
  end
end

---@param own ms.formats.HfEncoder
---@return ms.formats.HfFamily
function encoder.family(own)
  local family, projection, bias = tables.merged(own), own.masked_lm[2], own.masked_lm[3]
  local second = projection .. ".bias" ~= bias and projection .. ".bias" or nil
  local rows = tables.joined(own.rows, { { "classifier", "classifier" }, { "qa_outputs", "span" } })
  family.family, family.bare = "bert", own.class .. "Model"
  family.tied = { own.prefix .. "embeddings.word_embeddings.weight", projection .. ".weight" }
  family.copies = { [bias] = { second } }
  family.buffers = { "embeddings%.position_ids$", "embeddings%.token_type_ids$" }
  family.fixed = { position_embedding_type = "absolute", is_decoder = false, is_causal = false }
  family.other_form = "Megatron's BERT normalizes before each sublayer, and this class after each residual sum"

  function family.architecture(model)
    if model.task then
      return own.class .. tasks.CLASSES[model.task]
    elseif model.masked_lm then
      return own.class .. (model.next_sentence and "ForPreTraining" or "ForMaskedLM")
    end
    return own.class .. (model.next_sentence and "ForNextSentencePrediction" or "Model")
  end

  function family.names(model)
    return tables.joined(rows, model.task == "sequence" and own.sequence or {})
  end

  function family.read(take, options, where)
    options.form, options.activation = own.form, activations.read(take, own.activation, "gelu", where)
    if own.settings.hidden_dropout_prob then
      options.classifier_dropout = take("classifier_dropout", rules.rate())
    end
    tasks.read(take, options, where, { "sequence", "token", "span" })
    if own.read then
      own.read(take, options, where)
    end
  end

  function family.survey(tensors, options)
    survey(own, tensors, options)
  end

  function family.assume(options, class)
    local is_original = own.form == "original"
    options.masked_lm = class == "" or class:find "ForMaskedLM$" ~= nil or class:find "ForPreTraining$" ~= nil
    options.next_sentence = is_original and (class:find "ForPreTraining$" or class:find "ForNextSentence") ~= nil
    options.pooler = options.next_sentence or is_original and options.task == "sequence"
  end

  function family.write(model, written)
    written[own.activation] = activations.WRITTEN[model.activation]
    if own.settings.hidden_dropout_prob then
      written.classifier_dropout = model.classifier_dropout and model.classifier_dropout + 0.0
    end
    tasks.write(model, written)
    if own.write then
      own.write(model, written)
    end
  end

  function family.extras(stored, model)
    return second and not model.tied and { [second] = stored[bias] } or {}
  end

  function family.token_ids(written, ids, tokenizer)
    if own.form == "original" or own.form == "distilbert" then -- RoBERTa's is part of the model
      written.pad_token_id = ids.pad_token_id or tokenizer and tokenizer:id "[PAD]" or written.pad_token_id
    end
  end

  function family.needs(model)
    local needs = own.needs(model)
    needs.head_size = model.width / model.heads
    return needs
  end
  return family --[[@as ms.formats.HfFamily]]
end

return encoder
