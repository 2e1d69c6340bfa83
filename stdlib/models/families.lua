-- Each family of models: its options, what follows from them, and where its model function is.
local check = require "moonshard.check"
local mixture = require "moonshard.nn.mixture"
local parts = require "moonshard.models.parts"
local rotary = require "moonshard.rotary"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"
local tasks = require "moonshard.models.tasks"

---@class ms.models.TransformerOptions
---@field layers integer
---@field heads integer
---@field width integer
---@field context integer the most positions
---@field vocabulary integer
---@field head_size? integer width / heads by default
---@field hidden? integer the MLP's width; by default 4 * width, or about two thirds of that in a gated GPT or a Llama
---@field epsilon? number of the norms
---@field tied? boolean whether the head is the token table; by default it is, except in a Llama
---@field dropout? number on the embeddings and on each sublayer's output
---@field attention_dropout? number
---@field init_std? number
---@field layers_per_stage? integer in a pipeline; by default the stages are balanced by cost

---@class ms.models.YuanOptions: ms.models.TransformerOptions
---@field rope_theta? number the base of the rotary frequencies
---@field rope_scaling? ms.RotaryScaling
---@field embedding_dropout? number where it differs from `dropout`

---@class ms.models.ExpertOptions: ms.nn.RoutingOptions
---@field expert_hidden? integer the width of one expert; `hidden` by default
---@field dense_layers? integer[] those, from 1, that keep a plain MLP
---@field router_score? "softmax"|"sigmoid"

---@class ms.models.LlamaOptions: ms.models.YuanOptions, ms.models.TaskOptions, ms.models.ExpertOptions
---@field kv_heads? integer heads of keys and values; `heads` by default
---@field rope_share? number of a head that turns
---@field qk_norm? "head"|"whole" RMS norms on queries and keys
---@field zero_centered? boolean each norm's gain is 1 + w

---@alias ms.models.Activation "gelu"|"gelu_exact"|"relu"|"swiglu"|"geglu"

---@class ms.models.GptOptions: ms.models.LlamaOptions
---@field activation? ms.models.Activation
---@field norm? "layer"|"rms"
---@field positions? "learned"|"rotary"|"relative" only ms.models.xl has the last
---@field bias? boolean in the linears

---Each of the later decoders takes a few of these, and fixes others.
---@class ms.models.DecoderOptions: ms.models.GptOptions
---@field window? integer a position sees only this many, itself included
---@field full_layers? integer[] those, from 1, that have no window
---@field window_rope_theta? number the rotary base of the layers with a window, which are not scaled
---@field no_rope_layers? integer[] those, from 1, that rotary positions do not reach
---@field attention_bias? boolean in attention's four linears, where it differs from `bias`
---@field qkv_bias? boolean in the first three of them
---@field query_scalar? integer the scores are divided by its root; `head_size` by default
---@field attention_cap? number a soft cap on the scores
---@field logit_cap? number and on the logits
---@field parallel_residual? boolean a layer's MLP reads what its attention reads
---@field no_pre_norms? boolean no norm before each sublayer
---@field post_norms? boolean a norm on each sublayer's output
---@field scaled_embedding? boolean by the root of the width

---@class ms.models.XlOptions: ms.models.TransformerOptions
---@field memory? integer positions that each layer remembers
---@field positions? "relative"|"learned"
---@field activation? ms.models.Activation

---@class ms.models.BertOptions: ms.models.TransformerOptions, ms.models.TaskOptions
---@field form? "original"|"megatron"|"roberta"|"xlm-roberta"|"distilbert"
---@field zero_centered? boolean each norm's gain is 1 + w
---@field classifier_dropout? number in a task's head; `dropout` by default
---@field span_dropout? number before the head for spans
---@field types? integer rows of the table of token types; 0 for none
---@field activation? ms.models.Activation not a gated one
---@field head_activation? ms.models.Activation where the masked-LM head's differs
---@field masked_lm? boolean whether it has that head
---@field next_sentence? boolean likewise
---@field pooler? boolean likewise; by default only for `next_sentence`
---@field fp32_embedding? boolean in a 16-bit model, the three tables are float32
---@field fp32_layernorm? boolean the norms' parameters are
---@field fp32_tokentypes? boolean the table of token types is

---@class ms.models.T5Options: ms.models.TransformerOptions
---@field context? integer only Megatron's form has a limit
---@field form? "original"|"megatron"
---@field zero_centered? boolean each norm's gain is 1 + w
---@field decoder_layers? integer `layers` by default, which counts the encoder's
---@field activation? ms.models.Activation
---@field buckets? integer of distances, in the original form
---@field max_distance? integer likewise
---@field decoder_stage? integer in a pipeline, the stage that the decoder begins

---@class ms.models.VitOptions: ms.models.TransformerOptions
---@field context? nil
---@field vocabulary? nil
---@field image_size ms.PerAxis one number is a square
---@field patch_size ms.PerAxis
---@field channels? integer
---@field labels? string[] the classes' names; without them there is no classifier
---@field problem_type? string
---@field pooler? boolean
---@field qkv_bias? boolean
---@field activation? ms.models.Activation not a gated one

---@class ms.models.RnnOptions
---@field width integer of the state
---@field vocabulary integer
---@field cell? "mlstm"|"lstm"
---@field layers? integer
---@field embedding? integer the width of the token table; 64 by default, or `width` if it is tied
---@field tied? boolean
---@field weight_norm? boolean
---@field dropout? number on the embeddings and before the head
---@field layers_per_stage? integer

---@class ms.models.Config: ms.models.DecoderOptions, ms.models.XlOptions, ms.models.BertOptions
---@field family string a key of `families`
---@field [string] any

---@class ms.models.Family
---@field module string gives a function from a complete configuration to a model function
---@field options table<string, ms.Rule>[] which add up; the last of a name holds
---@field fixed? table<string, any> options of its module that it does not take
---@field inputs? fun(o: ms.models.Config): table<string, integer[]> its float feeds' shapes, if it takes no tokens
---@field settle fun(o: ms.models.Config) checks the options together, and fills in those that follow from others

local SIZE, DERIVED = { "integer", min = 1, required = true }, { "integer", min = 1 }
local RATE, OFF, ON = { "number", 0, min = 0, below = 1 }, { "boolean", false }, { "boolean", true }
local ACTIVATIONS, UNGATED = sorted.keys(parts.ACTIVATIONS), { "gelu", "gelu_exact", "relu" }
local FORM = { "string", "original", choices = { "original", "megatron" } }

local TRANSFORMER = {
  layers = SIZE,
  heads = SIZE,
  width = SIZE,
  context = SIZE,
  vocabulary = SIZE,
  head_size = DERIVED,
  hidden = DERIVED,
  epsilon = { "number", 1e-5, above = 0 },
  tied = ON,
  dropout = RATE,
  attention_dropout = RATE,
  init_std = { "number", 0.02, min = 0 },
  layers_per_stage = DERIVED,
}
local ROTARY = { rope_theta = { "number", above = 0, below = math.huge }, rope_scaling = { "table" } }
local SCORED = tasks.options { "sequence" }
local EMBEDDING_RATE, CENTERED = { "number", min = 0, below = 1 }, { "boolean" }
local DECODER = {
  kv_heads = DERIVED,
  embedding_dropout = EMBEDDING_RATE,
  zero_centered = CENTERED,
  rope_share = { "number", above = 0, max = 1 },
  qk_norm = { "string", choices = { "head", "whole" } },
}
local ROUTING = mixture.ROUTING
local EXPERTS = { expert_hidden = DERIVED, dense_layers = { "table" }, router_score = mixture.SCORE }
local LLAMA_PARTS = { activation = "swiglu", norm = "rms", positions = "rotary", bias = false }

---@param o ms.models.Config
local function settle_sizes(o)
  if not o.head_size and o.width % o.heads ~= 0 then
    local message = "%s: a width of %d does not divide into %d heads; change either, or give a head size"
    check.fail(message, o.family, o.width, o.heads)
  end
  o.head_size, o.hidden = o.head_size or o.width // o.heads, o.hidden or (4 * o.width)
end

---@param o ms.models.Config
local function settle_positions(o)
  if o.positions == "rotary" then
    local count = rotary.pairs(o.head_size, o.rope_share)
    if o.head_size % 2 ~= 0 then
      check.fail("%s: rotary embeddings rotate pairs, so the head size must be even, not %d", o.family, o.head_size)
    elseif count == 0 then
      check.fail("%s: rope_share = %s rotates no part of a head of %d; raise it", o.family, o.rope_share, o.head_size)
    end
    o.rope_theta, o.rope_scaling = o.rope_theta or rotary.THETA, rotary.scaling(o.family, o.rope_scaling, count)
  elseif o.rope_theta or o.rope_scaling then
    check.fail("%s: a rotary base or scaling needs rotary positions, but this model's are learned", o.family)
  elseif o.rope_share then
    check.fail("%s: rope_share (--rotary-percent) needs rotary positions, but this model's are learned", o.family)
  end
end

---@param o ms.models.Config
local function settle_experts(o)
  if o.experts then
    mixture.settle(o.family, o)
    o.expert_hidden, o.router_score = o.expert_hidden or o.hidden, o.router_score or "softmax"
    return
  end
  for _, rules in ipairs { ROUTING, EXPERTS } do
    for name in sorted.pairs(rules) do
      if o[name] ~= nil then
        check.fail("%s: `%s` is for a mixture of experts; give `experts` too", o.family, name)
      end
    end
  end
end

---@param o ms.models.Config
local function settle_decoder(o)
  local gated = parts.ACTIVATIONS[o.activation].gated
  o.hidden = o.hidden or gated and 64 * math.max(1, 8 * o.width // 3 // 64) or nil -- Megatron's rule
  settle_sizes(o)
  o.kv_heads = o.kv_heads or o.heads
  if o.heads % o.kv_heads ~= 0 then
    local message = "%s: %d heads do not divide into %d groups, one for each key-value head; change either"
    check.fail(message, o.family, o.heads, o.kv_heads)
  end
  settle_positions(o)
  settle_experts(o)
  tasks.settle(o)
  if o.full_layers and not o.window then
    check.fail("%s: full_layers lists the layers without a sliding window; give `window` too", o.family)
  end
  for _, name in ipairs { "full_layers", "no_rope_layers", "dense_layers" } do
    local layers = check.list(o.family, name, o[name] or {}, { "integer", min = 1, max = o.layers })
    o[name] = layers[1] and layers or nil
  end
end

---A descendant of Llama.
---@param fixed table<string, any> its parts, where they are not Llama's
---@param ... table<string, ms.Rule> its options besides Llama's, and its own defaults
---@return ms.models.Family
local function like_llama(fixed, ...)
  local all = tables.merged(LLAMA_PARTS, fixed)
  local options = { TRANSFORMER, ROTARY, SCORED, { kv_heads = DERIVED, tied = OFF }, ... }
  return { module = "moonshard.models.decoder", options = options, fixed = all, settle = settle_decoder }
end

---@type table<string, ms.models.Family>
local families = {}

families.gpt = {
  module = "moonshard.models.decoder",
  options = {
    TRANSFORMER,
    ROTARY,
    SCORED,
    DECODER,
    ROUTING,
    EXPERTS,
    {
      activation = { "string", "gelu", choices = ACTIVATIONS },
      norm = { "string", "layer", choices = { "layer", "rms" } },
      positions = { "string", "learned", choices = { "learned", "rotary" } },
      bias = ON,
    },
  },
  settle = settle_decoder,
}

local WINDOW, WINDOWS = { window = DERIVED }, { window = DERIVED, full_layers = { "table" } }
local BIASED, CAP = { attention_bias = OFF }, { "number", above = 0, below = math.huge }
local MIXED = { experts = { "integer", min = 1, max = ROUTING.experts.max, required = true } }
local GEMMA = { tied = ON, query_scalar = DERIVED, logit_cap = CAP }

---@param default number
---@return ms.Rule
local function share(default)
  return { "number", default, above = 0, max = 1 }
end

families.llama = like_llama({}, DECODER, ROUTING, EXPERTS)
families.mistral = like_llama({}, WINDOW)
families.qwen2 = like_llama({ qkv_bias = true }, WINDOWS)
families.qwen3 = like_llama({ qk_norm = "head" }, WINDOWS, BIASED)
families.mixtral = like_llama({}, WINDOW, ROUTING, EXPERTS, MIXED)
families.qwen3_moe = like_llama({ qk_norm = "head" }, WINDOWS, BIASED, ROUTING, EXPERTS, MIXED)
families.smollm3 = like_llama({}, WINDOWS, BIASED, { tied = ON, no_rope_layers = { "table" } })
families.olmo2 = like_llama({ no_pre_norms = true, post_norms = true, qk_norm = "whole" }, BIASED)
families.phi3 = like_llama({ embedding_dropout = 0 }, WINDOW, { rope_share = share(1) })

families.gemma2 = like_llama(
  { activation = "geglu", post_norms = true, zero_centered = true, scaled_embedding = true },
  WINDOWS,
  BIASED,
  GEMMA,
  { attention_cap = CAP }
)

families.gemma3 = like_llama(
  { activation = "geglu", post_norms = true, zero_centered = true, scaled_embedding = true, qk_norm = "head" },
  WINDOWS,
  BIASED,
  GEMMA,
  { window_rope_theta = { "number", rotary.THETA, above = 0, below = math.huge } }
)

families.gpt_neox = {
  module = "moonshard.models.decoder",
  options = {
    TRANSFORMER,
    ROTARY,
    SCORED,
    {
      tied = OFF,
      activation = { "string", "gelu_exact", choices = UNGATED },
      rope_share = share(0.25),
      attention_bias = ON,
      parallel_residual = ON,
    },
  },
  fixed = { norm = "layer", positions = "rotary", bias = true },
  settle = settle_decoder,
}

families.yuan = {
  module = "moonshard.models.yuan",
  options = { TRANSFORMER, ROTARY, { epsilon = { "number", 1e-6, above = 0 }, embedding_dropout = EMBEDDING_RATE } },
  fixed = LLAMA_PARTS,
  settle = function(o)
    settle_sizes(o)
    settle_positions(o)
    check.argument("yuan", "the width", o.width, { "integer", min = 2 })
  end,
}

families.xl = {
  module = "moonshard.models.xl",
  options = {
    TRANSFORMER,
    {
      memory = { "integer", 0, min = 0 },
      positions = { "string", "relative", choices = { "relative", "learned" } },
      activation = { "string", "gelu", choices = ACTIVATIONS },
    },
  },
  fixed = { norm = "layer", bias = true },
  settle = settle_sizes,
}

local ENCODERS = { "original", "megatron", "roberta", "xlm-roberta", "distilbert" }

---@param o ms.models.Config
local function settle_encoder(o)
  local is_distilled, is_roberta = o.form == "distilbert", o.form:find "roberta" ~= nil
  local is_bert = not (is_distilled or is_roberta)
  settle_sizes(o)
  tasks.settle(o)
  if o.task then
    o.masked_lm, o.next_sentence, o.pooler = false, false, is_bert and o.task == "sequence"
  elseif o.next_sentence == nil then
    o.next_sentence = is_bert
  end
  if o.next_sentence and not is_bert then
    check.fail("bert: the form %s has no next-sentence head; leave next_sentence out", o.form)
  elseif o.next_sentence and o.pooler == false then
    check.fail "bert: the next-sentence head reads the pooler; keep that, or set next_sentence = false"
  elseif o.padding_id and not is_roberta then
    check.fail("bert: only RoBERTa counts positions from padding_id, and not the form %s; leave it out", o.form)
  end
  o.epsilon, o.pooler = o.epsilon or o.form == "megatron" and 1e-5 or 1e-12, o.pooler or o.next_sentence
  o.types = o.types or is_distilled and 0 or 2
  if is_roberta then
    o.padding_id, o.head_activation = o.padding_id or 1, o.head_activation or "gelu_exact"
  elseif is_distilled then
    o.classifier_dropout, o.span_dropout = o.classifier_dropout or o.dropout, o.span_dropout or 0
  end
end

families.bert = {
  module = "moonshard.models.bert",
  options = {
    TRANSFORMER,
    tasks.options { "sequence", "token", "span" },
    {
      form = { "string", "original", choices = ENCODERS },
      zero_centered = CENTERED,
      epsilon = { "number", above = 0 },
      types = { "integer", min = 0 },
      activation = { "string", "gelu_exact", choices = UNGATED },
      head_activation = { "string", choices = UNGATED },
      masked_lm = ON,
      next_sentence = { "boolean" },
      pooler = { "boolean" },
      classifier_dropout = { "number", min = 0, below = 1 },
      span_dropout = { "number", min = 0, below = 1 },
      fp32_embedding = OFF,
      fp32_layernorm = OFF,
      fp32_tokentypes = OFF,
    },
  },
  settle = settle_encoder,
}

---@param o ms.models.Config
local function settle_patches(o)
  local count = type(o.image_size) == "table" and #o.image_size or 2
  local function per_axis(name)
    local list = type(o[name]) == "table" and o[name] or table.move({ o[name], o[name], o[name] }, 1, count, 1, {})
    if #list ~= count or count < 1 or count > 3 then
      check.fail("vit: %s has %d entries; give 1 to 3 axes, the same for the image and its patches", name, #list)
    end
    return check.list("vit", name, list, { "integer", min = 1, max = 1 << 16 })
  end
  o.axes, o.image, o.patch, o.patches = count, per_axis "image_size", per_axis "patch_size", 1
  for axis, size in ipairs(o.image) do
    if o.patch[axis] > size then
      check.fail("vit: a patch of %d is larger than the image's %d; lower patch_size", o.patch[axis], size)
    end
    o.patches = o.patches * (size // o.patch[axis])
  end
end

local VISION = {
  image_size = { "integer|table", required = true },
  patch_size = { "integer|table", required = true },
  channels = { "integer", 3, min = 1 },
  labels = SCORED.labels,
  problem_type = SCORED.problem_type,
  epsilon = { "number", 1e-12, above = 0 },
  activation = { "string", "gelu_exact", choices = UNGATED },
  qkv_bias = ON,
  pooler = OFF,
}
for name in ("layers heads width head_size hidden dropout attention_dropout init_std layers_per_stage"):gmatch "%S+" do
  VISION[name] = TRANSFORMER[name]
end

families.vit = {
  module = "moonshard.models.vit",
  options = { VISION },
  inputs = function(o)
    return { pixels = { 1, o.channels, table.unpack(o.image) } }
  end,
  settle = function(o)
    settle_sizes(o)
    settle_patches(o)
    o.task, o.pooler = o.labels and "sequence", o.pooler and not o.labels
    tasks.settle(o)
  end,
}

families.t5 = {
  module = "moonshard.models.t5",
  options = {
    TRANSFORMER,
    {
      form = FORM,
      zero_centered = CENTERED,
      context = DERIVED,
      epsilon = { "number", above = 0 },
      decoder_layers = DERIVED,
      activation = { "string", choices = ACTIVATIONS },
      buckets = { "integer", min = 4 },
      max_distance = DERIVED,
      decoder_stage = DERIVED,
    },
  },
  settle = function(o)
    settle_sizes(o)
    local original = o.form == "original"
    if not original and (o.buckets or o.max_distance or not o.context) then
      check.fail "t5: Megatron's form has learned positions: it needs `context`, and takes no buckets or max_distance"
    elseif o.decoder_stage and o.layers_per_stage then
      check.fail "t5: decoder_stage and layers_per_stage conflict; give one of them"
    elseif original then
      o.buckets, o.max_distance = o.buckets or 32, o.max_distance or 128
    end
    o.decoder_layers, o.norm = o.decoder_layers or o.layers, original and "rms" or "layer"
    o.activation = o.activation or (original and "relu" or "gelu")
    o.epsilon = o.epsilon or (original and 1e-6 or 1e-5)
  end,
}

families.rnn = {
  module = "moonshard.models.rnn",
  options = {
    {
      width = SIZE,
      vocabulary = SIZE,
      cell = { "string", "mlstm", choices = { "mlstm", "lstm" } },
      layers = { "integer", 1, min = 1 },
      embedding = DERIVED,
      tied = OFF,
      weight_norm = ON,
      dropout = RATE,
      layers_per_stage = DERIVED,
    },
  },
  settle = function(o)
    o.embedding = o.embedding or o.tied and o.width or 64
    if o.tied and o.embedding ~= o.width then
      check.fail("rnn: tied embeddings must have the hidden state's width, %d, not %d", o.width, o.embedding)
    end
  end,
}

return families
