-- Llama's keys and names in Hugging Face's files, and a family from the table of what it has in their place.
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local json = require "moonshard.json"
local rope = require "moonshard.formats.hf.rope"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"

---@class ms.formats.HfDecoder
---@field model_type string
---@field class string without "ForCausalLM"
---@field family? string ours, if it is not called the same
---@field holds? string
---@field experts? ms.formats.HfExperts
---@field defaults table<string, any> of absent settings, where they are not Llama's
---@field settings? table<string, table|false> besides Llama's; false for one of those that it lacks
---@field names? ms.formats.Row[] which win over Llama's
---@field prefix? string
---@field tied? string[]
---@field head_module? string
---@field buffers? string[]
---@field fixed? table<string, any>
---@field harmless? string those of them that are also read are kept in an export, unless they are written again
---@field activation? { [1]: string, [2]: string, [string]: boolean }|false its key, its name, and others for it
---@field rope? ms.formats.Rope
---@field own_rope? boolean `read` reads it
---@field whole_heads? boolean its class wants a width that is a multiple of the heads
---@field read? fun(take: ms.formats.Take, options: table, where: string)
---@field write? fun(model: ms.models.Config, written: table)
---@field needs? fun(model: ms.models.Config, needs: table)
---@field survey? fun(tensors: ms.formats.Parts, options: table)
---@field within? ms.formats.HfWrapper

local NAMES = {
  { "model.embed_tokens", "tokens" },
  { "model.layers.#.input_layernorm", "block#.norm1" },
  { "model.layers.#.self_attn.q_proj", "block#.attn.query" },
  { "model.layers.#.self_attn.k_proj", "block#.attn.key" },
  { "model.layers.#.self_attn.v_proj", "block#.attn.value" },
  { "model.layers.#.self_attn.q_norm", "block#.attn.query_norm" },
  { "model.layers.#.self_attn.k_norm", "block#.attn.key_norm" },
  { "model.layers.#.self_attn.o_proj", "block#.attn.out" },
  { "model.layers.#.post_attention_layernorm", "block#.norm2" },
  { "model.layers.#.mlp.gate_proj", "block#.mlp.gate" },
  { "model.layers.#.mlp.up_proj", "block#.mlp.up" },
  { "model.layers.#.mlp.down_proj", "block#.mlp.down" },
  { "model.norm", "norm" },
  { "lm_head", "head" },
}

local SETTINGS = {
  vocab_size = { "vocabulary", rules.size(32000) },
  max_position_embeddings = { "context", rules.size(2048) },
  hidden_size = { "width", rules.size(4096) },
  intermediate_size = { "hidden", rules.size(11008) },
  num_hidden_layers = { "layers", rules.count(32) },
  num_attention_heads = { "heads", rules.count(32) },
  num_key_value_heads = { "kv_heads", rules.nullable(rules.count()) },
  head_dim = { "head_size", rules.size() },
  attention_dropout = { "attention_dropout", rules.rate(0) },
  rms_norm_eps = { "epsilon", rules.positive(1e-6) },
  initializer_range = { "init_std", rules.amount(0.02) },
  tie_word_embeddings = { "tied", { "boolean", false } },
}

local FIXED = {
  attention_bias = false,
  mlp_bias = false,
  rope_interleaved = false,
  partial_rotary_factor = 1,
  ["rope_parameters.partial_rotary_factor"] = 1,
  ["rope_scaling.partial_rotary_factor"] = 1,
}

-- pretraining_tp only chose the order of some sums.
local HARMLESS = "pretraining_tp is_llama_config max_sequence_length cache_implementation "

local SILU = { "hidden_act", "silu", swish = true }

---@param own ms.formats.HfDecoder
---@return table settings
---@return table fixed
local function settings_of(own)
  local settings, fixed = tables.merged(SETTINGS, own.settings or {}), tables.merged(FIXED, own.fixed or {})
  for key, setting in pairs(settings) do
    if setting and own.defaults[key] ~= nil then
      settings[key] = { setting[1], rules.with_default(setting[2], own.defaults[key]) }
    end
    settings[key], fixed[key] = settings[key] or nil, nil
  end
  return settings, fixed
end

---@param own ms.formats.HfDecoder
---@return ms.formats.HfFamily
return function(own)
  local family, names = own.family or own.model_type, tables.joined(NAMES, own.names or {})
  local activation, settings, fixed = own.activation == nil and SILU or own.activation, settings_of(own)
  return {
    model_type = own.model_type,
    architecture = function()
      return own.class .. "ForCausalLM"
    end,
    family = family,
    holds = own.holds,
    experts = own.experts,
    within = own.within,
    prefix = own.prefix or "model.",
    names = function()
      return names
    end,
    tied = own.tied or { "model.embed_tokens.weight", "lm_head.weight" },
    head_module = own.head_module,
    copies = own.head_module and { [own.tied[2]] = { own.head_module .. ".weight" } },
    buffers = { "%.rotary_emb%.inv_freq$", table.unpack(own.buffers or {}) },
    settings = settings,
    fixed = fixed,
    harmless = HARMLESS .. (own.harmless or ""),
    survey = own.survey,

    read = function(take, options, where)
      local name = activation and take(activation[1], { "string", activation[2] })
      if activation and name ~= activation[2] and not activation[name] then
        check.fail('%s: %s = "%s" is not implemented; only %s is', where, activation[1], name, activation[2])
      end
      if not own.own_rope then
        rope.read(take, options, where, own.rope or {})
      end
      if own.read then
        own.read(take, options, where)
      end
    end,

    write = function(model, written)
      if activation then
        written[activation[1]] = activation[2]
      end
      rope.write(model, written, own.rope or {})
      if own.write then
        own.write(model, written)
      end
    end,

    needs = function(model)
      local needs = tables.merged({ qk_norm = json.null }, config.fixed(family))
      needs.rope_share = model.rope_share and not (own.rope and own.rope.share) and 1 or nil
      needs.width = own.whole_heads and model.width // model.heads * model.heads or nil
      if own.needs then
        own.needs(model, needs)
      end
      return needs
    end,
  }
end
