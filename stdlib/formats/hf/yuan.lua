-- Yuan 2.0 in Hugging Face's files. Its class is not in transformers, but comes with the published models.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local json = require "moonshard.json"
local llama = require "moonshard.formats.hf.llama"
local parts = require "moonshard.formats.parts"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"

local THETA, EPSILON = 10000, 1e-6 -- its code has these built in, the latter in the filter's norm
local LAYER = "model.layers.#."

local NAMES = {
  { LAYER .. "self_attn.lf_gate.conv1", "block#.filter.conv1", image = true },
  { LAYER .. "self_attn.lf_gate.conv2", "block#.filter.conv2", image = true },
  { LAYER .. "self_attn.lf_gate.output_layernorm", "block#.filter.norm" },
  -- The other way round from Llama: up_proj is the one that goes through SiLU.
  { LAYER .. "mlp.up_proj", "block#.mlp.gate" },
  { LAYER .. "mlp.gate_proj", "block#.mlp.up" },
}

---Reorders the heads of each layer's query and key matrices, taken as one.
---@param ours ms.formats.Parts
---@param model ms.models.Config
---@param origin fun(place: integer): integer the head that comes to each place; both count from 0
local function reorder_heads(ours, model, origin)
  local size = model.head_size --[[@as integer]]
  for layer = 1, model.layers do
    local names = { ("block%d.attn.query.weight"):format(layer), ("block%d.attn.key.weight"):format(layer) }
    local dtype = ours[names[1]].dtype ~= ours[names[2]].dtype and "float32" or nil
    local before = { parts.cast(ours[names[1]], dtype, names[1]), parts.cast(ours[names[2]], dtype, names[2]) }
    for half, name in ipairs(names) do
      local heads = {}
      for i = 1, model.heads do
        local from = origin((half - 1) * model.heads + i - 1)
        heads[i] = parts.narrowed(before[from // model.heads + 1], 1, from % model.heads * size, size)
      end
      ours[name] = parts.stacked(heads)
    end
  end
end

---@param size integer of a head
---@return ms.formats.Part
local function frequencies(size)
  local values = {}
  for i = 1, size // 2 do
    values[i] = THETA ^ (-2 * (i - 1) / size)
  end
  local function read(axis, first, last)
    return ms.slice(ms.tensor(values, "float32"), axis, first, last)
  end
  return { shape = { #values }, dtype = "float32", read = read }
end

---@type ms.formats.HfFamily
return {
  model_type = "yuan",
  architecture = function()
    return "YuanForCausalLM"
  end,
  family = "yuan",
  prefix = llama.prefix,
  names = function(model)
    return tables.joined(llama.names(model), NAMES)
  end,
  code = { "configuration_yuan.py", "yuan_hf_model.py" },
  tied = llama.tied,
  buffers = llama.buffers,
  settings = {
    vocab_size = { "vocabulary", rules.size(135040) },
    max_position_embeddings = { "context", rules.size(8192) },
    hidden_size = { "width", rules.size(2048) },
    intermediate_size = { "hidden", rules.size(8192) },
    num_hidden_layers = { "layers", rules.count(24) },
    num_attention_heads = { "heads", rules.count(32) },
    dropout = { "attention_dropout", rules.rate(0) },
    initializer_range = { "init_std", rules.amount(0.02) },
    tie_word_embeddings = { "tied", { "boolean", true } },
  },
  fixed = { hidden_act = "silu", rms_norm_eps = EPSILON, causal_mask = true, use_shareqk = false },
  -- The resets concern documents packed into one row, which for us is a matter of the batch.
  harmless = [[model_max_length use_flash_attention use_loss_mask reset_attention_mask reset_position_ids eod_token
    eod_token_id sep_token mask_token_id]],

  read = function(take, _, where)
    local class = take("auto_map", { "table" }) and take("auto_map.AutoModelForCausalLM", { "string" })
    take("auto_map.AutoConfig", { "string" })
    if class and not class:find "%.YuanForCausalLM$" then
      check.fail('%s: auto_map names the class "%s", which is not implemented; only YuanForCausalLM is', where, class)
    end
  end,

  write = function(model, written)
    written.hidden_act, written.rms_norm_eps, written.causal_mask = "silu", EPSILON, true
    written.model_max_length = written.model_max_length or model.context
    for _, key in ipairs { "use_flash_attention", "use_loss_mask", "reset_attention_mask", "reset_position_ids" } do
      written[key] = written[key] or false
    end
    written.auto_map =
      { AutoConfig = "configuration_yuan.YuanConfig", AutoModelForCausalLM = "yuan_hf_model.YuanForCausalLM" }
  end,

  -- q_proj and k_proj are the halves of one matrix, in which each head's queries are followed by its keys.
  mixed = { ".attn.query.", ".attn.key." },

  decode = function(ours, model)
    reorder_heads(ours, model, function(place)
      return place % model.heads * 2 + place // model.heads
    end)
  end,

  encode = function(ours, model)
    reorder_heads(ours, model, function(place)
      return place % 2 * model.heads + place // 2
    end)
  end,

  extras = function(stored, model)
    local extras = { [llama.tied[2]] = model.tied and stored[llama.tied[1]] or nil }
    for layer = 1, model.layers do
      extras[("model.layers.%d.self_attn.rotary_emb.inv_freq"):format(layer - 1)] = frequencies(model.head_size)
    end
    return extras
  end,

  token_ids = function(written, _, tokenizer)
    written.eod_token = written.eod_token or tokenizer and tokenizer:id "<eod>" or written.eos_token_id
    written.sep_token = written.sep_token or tokenizer and tokenizer:id "<sep>" or json.null
  end,

  needs = function(model)
    local scaling = model.rope_scaling and "none"
    return { head_size = model.width / model.heads, rope_theta = THETA, rope_scaling = scaling, epsilon = EPSILON }
  end,
}
