-- The flags that shape a model, for each kind of training script.
local experts = require "moonshard.training.flags.experts"
local rules = require "moonshard.training.flags.rules"

local SWITCH = rules.SWITCH

---@param option string
---@param flag table
---@param to? any
---@return ms.training.Flag
local function sets(option, flag, to)
  flag.sets, flag.to = option, to
  return flag
end

---@param values table<string, string>
local function named(values)
  return function(name)
    return values[name]
  end
end

local LONGEST_DEFAULT, WITHOUT_CONTEXT = 1024, 512

---A loaded model is used at a length like the one that it was made for.
---@param args table
---@return integer?
local function loaded_length(args)
  local model, saved = args.loaded and args.loaded.model, args.loaded and args.loaded.recipe
  if not model then
    return nil
  elseif model.context then
    return math.min(model.context, LONGEST_DEFAULT)
  end
  return saved and saved.flags.seq_length or WITHOUT_CONTEXT
end

---@param names string
---@param help string
---@return ms.training.Flag
local function length(names, help)
  local shown = ("the longest record; for text 64, or a loaded model's limit up to %d"):format(LONGEST_DEFAULT)
  local if_loaded = ("the longest record; for text the model's limit, up to %d"):format(LONGEST_DEFAULT)
  return { names, rules.count(64), help, derive = loaded_length, shown = shown, if_loaded = if_loaded }
end

---@param names string
---@param help string
---@param option string
---@return ms.training.Flag
local function dropout(names, help, option)
  local function derive(args)
    return args.model == "llama" and 0 or nil
  end
  return sets(option, { names, rules.fraction(0.1), help, derive = derive, shown = "0.1; 0 with --model llama" })
end

local LAYERS = { "integer", 4, min = 1, max = 1024 }
local VOCABULARY = sets("vocabulary", { "--vocab-size", rules.count(256), "Vocabulary size, without a tokenizer" })

local TRANSFORMER = {
  "Model",
  sets("layers", { "--num-layers --encoder-num-layers", LAYERS, "Transformer layers" }),
  sets("width", { "--hidden-size", rules.count(128), "Hidden size" }),
  sets("hidden", { "--ffn-hidden-size", rules.count(), "Size of the MLP (4 x hidden size; about 8/3 x with SwiGLU)" }),
  sets("heads", { "--num-attention-heads", rules.count(4), "Attention heads" }),
  sets("head_size", { "--kv-channels", rules.count(), "Size of an attention head (hidden size / attention heads)" }),
  length("--seq-length --encoder-seq-length", "Tokens in a sample"),
  sets("context", { "--max-position-embeddings", rules.count(), "The model's longest sequence (sequence length)" }),
  VOCABULARY,
  dropout("--hidden-dropout", "Dropout on the embeddings and on each sublayer's output", "dropout"),
  dropout("--attention-dropout", "Dropout on the attention weights", "attention_dropout"),
  { "--flash-attn-drop", rules.fraction(), "Yuan's attention dropout, with --use-flash-attn", neutral = true },
  { "--no-bias-gelu-fusion", SWITCH, "Give a new model the exact (erf) GELU, as in Megatron", neutral = true },
  sets("activation", { "--openai-gelu", SWITCH, "Always use the tanh approximation of GELU" }, "gelu"),
  sets("init_std", { "--init-method-std", rules.amount(0.02), "Standard deviation of the initial weights" }),
  sets("epsilon", { "--layernorm-epsilon --norm-epsilon", rules.positive(), "Epsilon of the norms (the model's)" }),
  sets("zero_centered", { "--apply-layernorm-1p", SWITCH, "Zero-centered norm weights: the gain is 1 + w" }, true),
  sets("tied", { "--untie-embeddings-and-output-weights", SWITCH, "Give the output layer its own weight" }, false),
}

local function llama3(_, args)
  return { type = "llama3", factor = args.rope_scaling_factor }
end

local NORMS = { "string", choices = { "LayerNorm", "RMSNorm" } }
local norm_of = named { LayerNorm = "layer", RMSNorm = "rms" }

local NAMED_MODEL = "to start from a published or saved model, give it to --load"

local GPT = {
  "GPT, Llama and Yuan",
  sets("family", { "--model", rules.choice("gpt", "llama", "yuan"), "Model family", advice = NAMED_MODEL }),
  sets("family", { "--use-lf-gate", SWITCH, "With Llama's flags, the same as --model yuan" }, "yuan"),
  { "--lf-conv2d-group", { "integer", 1, min = 1, max = 1 }, "Groups of Yuan's convolution", neutral = true },
  sets("embedding_dropout", { "--no-embedding-dropout", SWITCH, "No dropout on the embeddings" }, 0),
  sets("kv_heads", { "--num-query-groups", rules.count(), "Key-value heads, for GQA (attention heads)" }),
  sets("kv_heads", { "--group-query-attention", SWITCH, "Makes --num-query-groups default to 1" }, function(_, args)
    return args.num_query_groups or 1
  end),
  sets("activation", { "--swiglu", SWITCH, "Use a gated SwiGLU MLP, as in Llama" }, "swiglu"),
  sets("activation", { "--exact-gelu", SWITCH, "Use the exact (erf) GELU" }, "gelu_exact"),
  sets("norm", { "--normalization", NORMS, "Normalization layer (the family's)" }, norm_of),
  sets("norm", { "--norm-dtype", NORMS, "Yuan's name for --normalization, with an RMSNorm epsilon of 1e-6" }, norm_of),
  sets("qk_norm", { "--qk-layernorm", SWITCH, "Normalize each head's queries and keys; needs RMSNorm" }, "head"),
  sets("bias", { "--disable-bias-linear", SWITCH, "No linear biases, and by default the exact GELU" }, false),
  sets(
    "positions",
    { "--position-embedding-type", { "string", choices = { "learned_absolute", "rope" } }, "Positions (the family's)" },
    named { learned_absolute = "learned", rope = "rotary" }
  ),
  sets("positions", { "--use-rotary-position-embeddings", SWITCH, "Same as --position-embedding-type rope" }, "rotary"),
  { "--no-position-embedding", SWITCH, "No learned position embedding; rope implies this", neutral = true },
  sets(
    "rope_share",
    { "--rotary-percent", { "number", 1, above = 0, max = 1 }, "Fraction of each head that RoPE rotates" },
    function(share, args)
      local loaded = args.loaded and args.loaded.model
      return (share < 1 or loaded and loaded.rope_share) and share or nil
    end
  ),
  sets("rope_theta", { "--rotary-base", rules.positive(), "Base (theta) of the RoPE frequencies (10000)" }),
  sets("rope_scaling", { "--use-rope-scaling", SWITCH, "Scale the RoPE frequencies as Llama 3 does" }, llama3),
  sets("rope_scaling", { "--rope-scaling-factor", rules.positive(8), "Factor of Llama 3's RoPE scaling" }, llama3),
  sets("rope_scaling", { "--rotary-seq-len-interpolation-factor", rules.positive(), "Linear RoPE factor" }, function(by)
    return { type = "linear", factor = by }
  end),
  sets("memory", { "--mem-length", rules.count(nil, 0), "Earlier tokens kept as Transformer-XL's memory (0)" }),
  sets("positions", { "--transformer-xl", SWITCH, "Use Transformer-XL's relative position encoding" }, "relative"),
}

local SIZES = "num_layers decoder_num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels"

---A command that gives sizes is most likely Megatron's, and means its model.
---@param args table
---@return string?
local function form_of_sizes(args)
  for key in SIZES:gmatch "%S+" do
    if args.given[key] then
      return "megatron"
    end
  end
end

local FORM = sets("form", {
  "--form",
  rules.choice("original", "megatron"),
  "Architecture, as in Hugging Face or as in Megatron",
  derive = form_of_sizes,
  shown = "megatron if a size is given, else original",
})

---@param most number
local function mask_prob(most)
  return { "--mask-prob", { "number", 0.15, above = 0, max = most }, "Fraction of the tokens that are masked" }
end

local BERT = {
  "BERT",
  FORM,
  sets("types", { "--num-tokentypes", rules.count(nil, 0), "Number of token types (2)" }),
  sets("next_sentence", { "--bert-no-binary-head", SWITCH, "No next-sentence loss; one segment per sample" }, false),
  sets("fp32_embedding", { "--fp32-embedding", SWITCH, "With --fp16 or --bf16, keep the embeddings in float32" }, true),
  sets("fp32_layernorm", { "--fp32-layernorm", SWITCH, "Keep the layer norms in float32" }, true),
  sets("fp32_tokentypes", { "--fp32-tokentypes", SWITCH, "Keep the token type embedding in float32" }, true),
  mask_prob(1),
  { "--short-seq-prob", { "number", 0.1, min = 0, max = 1 }, "Probability of a shorter sample" },
}

local T5 = {
  "T5",
  FORM,
  sets("decoder_layers", { "--decoder-num-layers", { "integer", min = 1, max = 1024 }, "Layers (the encoder's)" }),
  sets("activation", { "--geglu", SWITCH, "Use a gated GEGLU MLP, as in T5 1.1" }, "geglu"),
  { "--decoder-seq-length", rules.count(), "Maximum tokens in a target (follows from --seq-length)" },
  { "--vocab-extra-ids", { "integer", 100, min = 1, max = 1 << 16 }, "Number of sentinel tokens" },
  mask_prob(0.5),
  { "--mean-span-length", { "number", 3, min = 1, below = math.huge }, "Mean length of a masked span, in tokens" },
}

local RNN = {
  "Model",
  sets("cell", { "--cell --model", rules.choice("mlstm", "lstm"), "Recurrent cell", advice = NAMED_MODEL }),
  sets("layers", { "--num-layers --nlayers", { "integer", 1, min = 1, max = 1024 }, "Recurrent layers" }),
  sets("width", { "--hidden-size --nhid", rules.count(256), "Width of the state" }),
  sets("embedding", { "--embedding-size --emsize", rules.count(), "Size of the token embedding (64)" }),
  length("--seq-length", "Tokens in a sample, and so the steps of backpropagation through time"),
  VOCABULARY,
  sets("dropout", { "--hidden-dropout --dropout", rules.fraction(0), "Dropout on the embeddings and output" }),
  sets("tied", { "--tied", SWITCH, "Tie the output layer to the embedding" }, true),
  sets("weight_norm", { "--no-weight-norm", SWITCH, "No weight normalization in the cells" }, false),
  { "--persist-state", { "integer", 1, min = -1, max = 1 }, "Reset the state: 1 each epoch, 0 each sample, -1 never" },
}

local DECODERS = {}
for family in ([[gpt llama yuan xl qwen2 qwen3 qwen3_moe mistral mixtral gemma2 gemma3 phi3 smollm3 olmo2
  gpt_neox]]):gmatch "%S+" do
  DECODERS[#DECODERS + 1] = family
end

---The groups of flags of each kind of script, and the families that it trains, the default first.
---@type table<string, { families: string[], [integer]: table }>
return {
  gpt = { TRANSFORMER, GPT, experts, families = DECODERS },
  bert = { TRANSFORMER, BERT, families = { "bert" } },
  t5 = { TRANSFORMER, T5, families = { "t5" } },
  rnn = { RNN, families = { "rnn" } },
}
