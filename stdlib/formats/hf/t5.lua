-- T5 in Hugging Face's files: the original, and the gated and untied form of version 1.1 and Flan.
local ms = require "moonshard.base"
local activations = require "moonshard.formats.hf.activations"
local check = require "moonshard.check"
local json = require "moonshard.json"
local rules = require "moonshard.formats.rules"

local TABLES = { "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight" }
local GATED = { geglu = "gated-gelu", swiglu = "gated-silu" }
local PROJECTIONS = { q = "query", k = "key", v = "value", o = "out" }

---@param model ms.models.Config
---@return ms.formats.Row[]
local function names(model)
  local rows = { { "shared", "tokens" }, { "lm_head", "head" } }
  local linears = GATED[model.activation] and { wi_0 = "gate", wi_1 = "up", wo = "down" } or { wi = "up", wo = "down" }
  local own, mlp = { "SelfAttention", "attn", "norm1", PROJECTIONS }, { "DenseReluDense", "mlp", "norm2", linears }
  local cross = { "EncDecAttention", "cross", "cross_norm", PROJECTIONS }
  for stack, sublayers in pairs { encoder = { own, mlp }, decoder = { own, cross, mlp } } do
    rows[#rows + 1] = { stack .. ".block.0.layer.0.SelfAttention.relative_attention_bias", stack .. "_distances" }
    rows[#rows + 1] = { stack .. ".final_layer_norm", stack .. "_norm" }
    for i, sublayer in ipairs(sublayers) do
      local theirs, ours = ("%s.block.#.layer.%d."):format(stack, i - 1), stack .. "#."
      rows[#rows + 1] = { theirs .. "layer_norm", ours .. sublayer[3] }
      for their_linear, our_linear in pairs(sublayer[4]) do
        rows[#rows + 1] = { theirs .. sublayer[1] .. "." .. their_linear, ours .. sublayer[2] .. "." .. our_linear }
      end
    end
  end
  return rows
end

---transformers derives two settings from feed_forward_proj and saves them too. Saved ones win.
---@param take ms.formats.Take
---@param where string
---@return string
local function read_activation(take, where)
  local kind = take("feed_forward_proj", { "string", "relu" })
  local name = take("dense_act_fn", { "string", kind == "gated-gelu" and "gelu_new" or (kind:gsub("^gated%-", "")) })
  local gated, plain = take("is_gated_act", { "boolean", kind:find "^gated%-" ~= nil }), activations.READ[name]
  local found = not gated and plain
    or gated and (plain == "gelu" and "geglu" or (name == "silu" or name == "swish") and "swiglu")
  local message = '%s: feed_forward_proj = "%s", with dense_act_fn = "%s" and is_gated_act = %s, is not implemented; '
    .. "only relu, gelu, gelu_new, gated-gelu and gated-silu are"
  return found or check.fail(message, where, kind, name, gated)
end

---The ids that start and end the decoder's text in pretraining. Those that a tokenizer lacks follow its own.
---@param tokenizer? ms.Tokenizer
---@param vocabulary integer
---@return integer? start
---@return integer? eos
local function markers(tokenizer, vocabulary)
  if not tokenizer then
    return nil, nil
  end
  local start = tokenizer:id "[BOS]" or tokenizer:id "<pad>" or tokenizer.size
  local eos = tokenizer:id "[EOS]" or tokenizer:id "</s>" or math.max(start + 1, tokenizer.size)
  return start < vocabulary and start or nil, eos < vocabulary and eos or nil
end

---@type ms.formats.HfFamily
return {
  model_type = "t5",
  architecture = function()
    return "T5ForConditionalGeneration"
  end,
  family = "t5",
  prefix = "",
  names = names,
  tied = { TABLES[1], "lm_head.weight" },
  copies = { [TABLES[1]] = { TABLES[2], TABLES[3] } },
  buffers = { "EncDecAttention%.relative_attention_bias%.weight$" }, -- in the first models' files, and never used
  settings = {
    vocab_size = { "vocabulary", rules.size(32128) },
    d_model = { "width", rules.size(512), alias = "hidden_size" },
    d_kv = { "head_size", rules.size(64), alias = "head_dim" },
    d_ff = { "hidden", rules.size(2048) },
    num_layers = { "layers", rules.count(6), alias = "num_hidden_layers" },
    num_decoder_layers = { "decoder_layers", rules.count() },
    num_heads = { "heads", rules.count(8), alias = "num_attention_heads" },
    relative_attention_num_buckets = { "buckets", rules.size(32) },
    relative_attention_max_distance = { "max_distance", rules.size(128) },
    dropout_rate = { "dropout", rules.rate(0.1) },
    layer_norm_epsilon = { "epsilon", rules.positive(1e-6) },
    tie_word_embeddings = { "tied", { "boolean", true } },
  },
  fixed = { is_encoder_decoder = true },
  harmless = "n_positions initializer_factor classifier_dropout",
  other_form = "Megatron's T5 has learned positions, layer norms and biases, and this class has none of them",

  -- Our tied T5 scales the decoder's output, and our untied one does not. transformers 5 saves every T5 as tied, and
  -- says in another setting whether it scales.
  read = function(take, options, where)
    options.tied = take("scale_decoder_outputs", { "boolean", options.tied })
    options.activation, options.attention_dropout = read_activation(take, where), options.dropout
  end,

  survey = function(tensors, options)
    if not options.tied then -- transformers 5 takes the table for a head that is not stored
      tensors["lm_head.weight"] = tensors["lm_head.weight"] or tensors[TABLES[1]]
    end
  end,

  untied = function(head, options)
    local function read(...)
      return ms.cast(head.read(...), "float32") * options.width ^ -0.5
    end
    return { shape = head.shape, dtype = "float32", read = read }
  end,

  write = function(model, written)
    written.feed_forward_proj = GATED[model.activation] or activations.WRITTEN[model.activation]
    written.is_encoder_decoder = true
  end,

  token_ids = function(written, ids, tokenizer)
    local start, eos = markers(tokenizer, written.vocab_size)
    local given = ids.decoder_start_token_id or written.decoder_start_token_id
    if not given then
      written.bos_token_id, written.eos_token_id = nil, eos or written.eos_token_id
    end
    if written.pad_token_id == json.null then
      written.pad_token_id = tokenizer and (tokenizer:id "<pad>" or tokenizer:id "[PAD]") or 0
    end
    written.decoder_start_token_id = given or start or written.pad_token_id
  end,

  needs = function()
    return {}
  end,
}
