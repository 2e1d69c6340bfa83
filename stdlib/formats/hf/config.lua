-- config.json, in and out. A setting is implemented, known to leave the model as it is, or refused.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local json = require "moonshard.json"
local mapping = require "moonshard.formats.mapping"
local models = require "moonshard.models.config"
local tables = require "moonshard.tables"
local tasks = require "moonshard.formats.hf.tasks"

local config = {}

---Marks a setting as read, and gives its value or the rule's default. "a.b" is a field of the object a.
---@alias ms.formats.Take fun(key: string, rule: ms.Rule): any

---@class ms.formats.HfFamily
---@field model_type string
---@field architecture fun(model: ms.models.Config): string
---@field family string ours
---@field holds? string others of ours that it may be able to hold
---@field experts? ms.formats.HfExperts if it is a mixture
---@field within? ms.formats.HfWrapper
---@field prefix string which files saved from the model without its head lack
---@field bare? string the class that is saved so
---@field names fun(model: ms.models.Config): ms.formats.Row[] `transposed` marks a matrix stored as [in, out]
---@field tied string[] the names of the token table and of the head; empty without tokens
---@field head_module? string the head's name in its class, which adapters go by, if files have another
---@field copies? table<string, string[]> other names that a tensor may be stored under
---@field buffers string[] patterns of stored tensors that are not parameters
---@field settings table<string, { [1]: string, [2]: ms.Rule, alias: string? }> our option for each, and its rule
---@field fixed table<string, any> settings of which one value is implemented
---@field harmless string settings that cannot change the logits
---@field read fun(take: ms.formats.Take, options: table, where: string) reads the other settings
---@field write fun(model: ms.models.Config, written: table) writes them
---@field needs fun(model: ms.models.Config): table the options that a model must have to be written so; null for none
---@field form? string the one form of our family that it holds
---@field other_form? string why Megatron's form of it cannot be written
---@field no_adapters? string why no adapter of it can be written for PEFT
---@field assume? fun(options: table, class: string) settles those options by the class's name, without the tensors
---@field survey? fun(tensors: ms.formats.Parts, options: table) settles names and options by the tensors that exist
---@field decode? fun(ours: ms.formats.Parts, model: ms.models.Config) puts rows in our order
---@field encode? fun(ours: ms.formats.Parts, model: ms.models.Config) and in the format's
---@field mixed? string[] parts of the names of the layers whose rows `encode` mixes
---@field extras? fun(stored: ms.formats.Parts, model: ms.models.Config): ms.formats.Parts written besides
---@field untied? fun(head: ms.formats.Part, options: table): ms.formats.Part a tied head, as an untied model needs it
---@field code? string[] the files that define its class, if transformers lacks it
---@field carried? string[] or other files that go with it
---@field token_ids? fun(written: table, ids: table, tokenizer: ms.Tokenizer?) adds the ids that its class needs

---A larger model, of which a family is the part for text.
---@class ms.formats.HfWrapper
---@field model_type string
---@field key string that of the family's settings
---@field others string the settings of the other parts
---@field fixed table<string, any> what holds whatever the family's settings say

---@alias ms.formats.Parts table<string, ms.formats.Part>

---@type ms.formats.HfFamily[]
local FAMILIES = {
  (require "moonshard.formats.hf.gpt2"),
  (require "moonshard.formats.hf.llama"),
  (require "moonshard.formats.hf.bert"),
  require("moonshard.formats.hf.roberta").roberta,
  require("moonshard.formats.hf.roberta").xlm,
  (require "moonshard.formats.hf.distilbert"),
  (require "moonshard.formats.hf.t5"),
  (require "moonshard.formats.hf.vit"),
  (require "moonshard.formats.hf.yuan"),
  table.unpack((require "moonshard.formats.hf.decoders")),
}
for i, family in ipairs(FAMILIES) do
  FAMILIES[i] = family.family ~= "bert" and models.rules(family.family).task and tasks.with_score(family) or family
end

local NO_CLASS = {
  xl = "GPT-2 with Transformer-XL's memory and relative encoding",
  rnn = "an LSTM or mLSTM language model",
}

local FIXED = { is_encoder_decoder = false, add_cross_attention = false, is_causal = true, tie_encoder_decoder = false }

-- How the files were written, which is not true of an export.
local RECORDS = "architectures name_or_path _name_or_path torch_dtype dtype"

-- Special tokens, what a call returns, other classes' heads, and defaults for generating text.
local HARMLESS = [[transformers.js_config tokenizer_class unsloth_fixed
  bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id unk_token_id decoder_start_token_id
  use_cache return_dict output_attentions output_hidden_states output_past output_scores return_dict_in_generate
  gradient_checkpointing chunk_size_feed_forward attn_implementation torchscript use_bfloat16 tf_legacy_loss is_decoder
  id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params prefix
  max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
  typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
  num_return_sequences forced_bos_token_id forced_eos_token_id remove_invalid_values suppress_tokens
  begin_suppress_tokens exponential_decay_length_penalty]]

---@param words string
---@param key string
---@return boolean
function config.lists(words, key)
  return not key:find "%s" and (" %s "):format(words):gsub("%s+", " "):find(" " .. key .. " ", 1, true) ~= nil
end

---Whether a setting that we do not read holds for every model of a family that we can run.
---@param family ms.formats.HfFamily
---@param key string
---@param value any
---@return boolean holds
---@return any only the one value that is implemented, if there is such
local function holds(family, key, value)
  local only = family.fixed[key]
  if only == nil then
    only = FIXED[key]
  end
  if only ~= nil then
    return value == only, only
  end
  return config.lists(HARMLESS, key) or config.lists(family.harmless, key), nil
end

---@param key string
---@param value any
---@return any idle
local function says_nothing(key, value)
  local empty = type(value) == "table" and next(value) == nil -- as pruned_heads usually is
  return empty or config.lists(RECORDS, key) or key:find "^_" or key:find "_version$"
end

---A value as a message shows it.
---@param value any
---@return string
function config.show(value)
  local text = json.encode(value)
  return #text > 60 and text:sub(1, 57) .. "..." or text
end

---@param path string
---@return table<string, any>
local function read_object(path)
  local settings = json.read(path)
  if type(settings) ~= "table" or settings[1] ~= nil then
    check.fail("'%s' should hold a JSON object", path)
  end
  return settings
end

---@param settings table<string, any>
---@return table<string, any> settings without the nulls
---@return table<string, boolean> nulls
local function take_nulls(settings)
  local nulls = {}
  for key, value in pairs(settings) do
    if value == json.null then
      settings[key], nulls[key] = nil, true
    end
  end
  return settings, nulls
end

---@param path string
---@return table<string, any> settings without the nulls
function config.object(path)
  return (take_nulls(read_object(path)))
end

---A model's settings. Of a model that has more than text, they are those of its part for text.
---@param path string
---@return table<string, any> settings without the nulls
---@return table<string, boolean> nulls
local function text_settings(path)
  local settings = read_object(path)
  for _, family in ipairs(FAMILIES) do
    local within = family.within
    if within and settings.model_type == within.model_type then
      local outer = take_nulls(settings)
      local inner = check.argument(("'%s'"):format(path), within.key, outer[within.key] or {}, "table")
      for key in pairs(outer) do
        if key == within.key or config.lists(within.others, key) then
          outer[key] = nil
        end
      end
      outer.model_type = inner.model_type or family.model_type
      return take_nulls(tables.merged(inner, outer, within.fixed))
    end
  end
  return take_nulls(settings)
end

---@param where string
---@param model_type any
---@return ms.formats.HfFamily
local function find_family(where, model_type)
  local known = {}
  for i, family in ipairs(FAMILIES) do
    if family.model_type == model_type then
      return family
    end
    known[i] = family.model_type
  end
  local problem = model_type == nil and "is missing" or ("= %s is not implemented"):format(config.show(model_type))
  local hint = type(model_type) == "string" and check.suggest(model_type, known) or ""
  return check.fail("%s: model_type %s; the supported types are %s%s", where, problem, table.concat(known, ", "), hint)
end

---@param path string
---@return table options of the model, not yet checked together
---@return ms.formats.HfFamily family
function config.read(path)
  local where, unread, nulls = ("'%s'"):format(path), text_settings(path)
  local family = find_family(where, unread.model_type)
  unread.model_type = nil

  ---@type ms.formats.Take
  local function take(key, rule)
    local value = unread[key]
    unread[key] = nil
    if nulls[key] and rule.nullable then
      return nil
    elseif value == nil then
      return rule[2]
    end
    value = check.argument(where, key, value, rule)
    if rule.each then
      return check.list(where, key, value, rule.each)
    end
    for field, inner in pairs(type(value) == "table" and value or {}) do
      if inner ~= json.null then
        unread[key .. "." .. field] = inner
      end
    end
    return value
  end

  local options, problems = { family = family.family }, {}
  for key, setting in ms.sorted_pairs(family.settings) do
    options[setting[1]] = take(key, setting[2])
    if unread[setting.alias] then
      options[setting[1]] = take(setting.alias, setting[2])
    end
  end
  family.read(take, options, where)
  for key, value in ms.sorted_pairs(unread) do
    local fine, only = holds(family, key, value)
    if not fine and (only ~= nil or not says_nothing(key, value)) then
      local advice = only == nil and "remove it if the model does not depend on it"
        or ("only %s is supported"):format(only)
      problems[#problems + 1] = ("%s = %s (%s)"):format(key, config.show(value), advice)
    end
  end
  mapping.report(where .. " has settings that are not implemented", problems)
  return options, family
end

---@param family ms.formats.HfFamily
---@param complete ms.models.Config
---@return string[] problems
local function obstacles(family, complete)
  if complete.form == "megatron" then
    return { family.other_form .. "; renaming cannot convert that, so keep it as a Moonshard checkpoint" }
  end
  local problems = {}
  for option, value in ms.sorted_pairs(family.needs(complete)) do
    local is_none = value == json.null
    if complete[option] ~= value and not (is_none and complete[option] == nil) then
      local own = type(complete[option]) == "table" and config.show(complete[option]) or complete[option]
      local theirs = is_none and "none" or math.type(value) and math.tointeger(value) or value
      local message = "%s is %s, but that class needs %s"
      problems[#problems + 1] = message:format(option, own == nil and "none" or own, theirs)
    end
  end
  return problems
end

---The family that can hold a model, or an error with what keeps the nearest one from it.
---@param model ms.models.Config
---@return ms.formats.HfFamily
function config.family_for(model)
  local complete, nearest, fewest = models.complete("export", model), nil, {}
  for _, family in ipairs(FAMILIES) do
    local is_kin = family.family == model.family or config.lists(family.holds or "", model.family)
    is_kin = is_kin and (family.experts == nil) == (complete.experts == nil)
    local is_form = complete.form == "megatron" or (family.form or complete.form) == complete.form
    local problems = is_kin and is_form and obstacles(family, complete)
    if problems and (not nearest or #problems < #fewest) then
      nearest, fewest = family, problems
    end
  end
  if not nearest then
    local message = "export: Hugging Face has no class for %s; keep it as a Moonshard checkpoint"
    return check.fail(message, NO_CLASS[model.family] or model.family)
  end
  local class = nearest.architecture(complete)
  mapping.report(("export: Hugging Face's %s cannot represent this model"):format(class), fewest)
  return nearest
end

---@param model ms.models.Config
---@param family ms.formats.HfFamily
---@param earlier? string the config.json that the model came with; what we do not read of it, and is still true, stays
---@return table settings
function config.write(model, family, earlier)
  local complete, written, before = models.complete("export", model), {}, earlier and text_settings(earlier) or {}
  for key, value in pairs(before.model_type == family.model_type and before or {}) do
    if holds(family, key, value) then
      written[key] = value
    end
  end
  written.model_type, written.architectures = family.model_type, { family.architecture(complete) }
  for key, setting in pairs(family.settings) do
    local value = complete[setting[1]]
    if value == nil then
      written[key] = setting[2].nullable and json.null or nil
    else
      written[key] = setting[2][1] == "number" and value + 0.0 or value -- transformers checks that floats are floats
    end
  end
  family.write(complete, written)
  return written
end

return config
