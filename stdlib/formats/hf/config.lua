-- config.json, in and out. A setting is implemented, known to leave the model as it is, or refused.
local ms = require "moonshard"
local check = require "moonshard.check"
local layout = require "moonshard.formats.layout"
local models = require "moonshard.models.config"

local config = {}

---Marks a setting as read, and gives its value or the rule's default. "a.b" is a field of the object a.
---@alias ms.formats.Take fun(key: string, rule: ms.Rule): any

---@class ms.formats.HfFamily
---@field model_type string
---@field architecture string
---@field family string ours
---@field prefix string which files saved from the model without its head lack
---@field names ms.formats.Row[] `transposed` marks a matrix stored as [in, out]
---@field tied string[] the names of the token table and of the head
---@field buffers string[] patterns of stored tensors that are not parameters
---@field settings table<string, { [1]: string, [2]: ms.Rule, alias: string? }> our option for each, and its rule
---@field fixed table<string, any> settings of which one value is implemented
---@field harmless string settings that cannot change the logits
---@field read fun(take: ms.formats.Take, options: table, where: string) reads the other settings
---@field write fun(model: ms.models.Config, written: table) writes them
---@field needs fun(model: ms.models.Config): table the options that a model must have to be written so

local FAMILIES = { require "moonshard.formats.hf.gpt2", (require "moonshard.formats.hf.llama") }

local FIXED = { is_encoder_decoder = false, add_cross_attention = false, is_causal = true, tie_encoder_decoder = false }

-- Records of origin, special tokens, what a call returns, other classes' heads, and defaults for generating text.
local HARMLESS = [[architectures name_or_path torch_dtype dtype transformers.js_config tokenizer_class unsloth_fixed
  bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id unk_token_id decoder_start_token_id
  use_cache return_dict output_attentions output_hidden_states output_past output_scores return_dict_in_generate
  gradient_checkpointing chunk_size_feed_forward attn_implementation torchscript use_bfloat16 tf_legacy_loss is_decoder
  id2label label2id num_labels problem_type finetuning_task task_specific_params prefix
  max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
  typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
  num_return_sequences forced_bos_token_id forced_eos_token_id remove_invalid_values suppress_tokens
  begin_suppress_tokens exponential_decay_length_penalty]]

---@param family ms.formats.HfFamily
---@param key string
---@param value any
---@return any harmless
local function is_harmless(family, key, value)
  local listed = (" %s %s "):format(HARMLESS, family.harmless):gsub("%s+", " "):find(" " .. key .. " ", 1, true)
  local empty = type(value) == "table" and next(value) == nil -- as pruned_heads usually is
  return listed or empty or key:find "^_" or key:find "_version$"
end

---@param value any
---@return string
local function show(value)
  local text = ms.json.encode(value)
  return #text > 60 and text:sub(1, 57) .. "..." or text
end

---@param path string
---@return table<string, any> settings without the nulls
local function read_object(path)
  local settings = ms.json.read(path)
  if type(settings) ~= "table" or settings[1] ~= nil then
    check.fail("'%s' should hold a JSON object", path)
  end
  for key, value in pairs(settings) do
    if value == ms.json.null then
      settings[key] = nil
    end
  end
  return settings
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
  local problem = model_type == nil and "is missing" or ("= %s is not implemented"):format(show(model_type))
  return check.fail("%s: model_type %s; these are: %s", where, problem, table.concat(known, ", "))
end

---@param path string
---@return ms.models.Config model
---@return ms.formats.HfFamily family
function config.read(path)
  local where, unread = ("'%s'"):format(path), read_object(path)
  local family = find_family(where, unread.model_type)
  unread.model_type = nil

  ---@type ms.formats.Take
  local function take(key, rule)
    local value = unread[key]
    unread[key] = nil
    if value == nil then
      return rule[2]
    end
    value = check.argument(where, key, value, rule)
    for field, inner in pairs(type(value) == "table" and value or {}) do
      if inner ~= ms.json.null then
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
    local only = family.fixed[key]
    if only == nil then
      only = FIXED[key]
    end
    if value ~= only and not is_harmless(family, key, value) then
      local advice = only == nil and "remove it if the model does not depend on it" or ("only %s is"):format(only)
      problems[#problems + 1] = ("%s = %s (%s)"):format(key, show(value), advice)
    end
  end
  layout.report(where .. " has settings that are not implemented", problems)
  return layout.model(where, options), family
end

---The family that can hold a model, or an error with what keeps the nearest one from it.
---@param model ms.models.Config
---@return ms.formats.HfFamily
function config.family_for(model)
  local complete, nearest, fewest = models.complete("export", model), FAMILIES[1], nil
  for _, family in ipairs(FAMILIES) do
    local problems = {}
    for option, value in ms.sorted_pairs(family.needs(complete)) do
      if complete[option] ~= value then
        problems[#problems + 1] = ("%s is %s, where it has %s"):format(option, complete[option], value)
      end
    end
    if not fewest or #problems < #fewest then
      nearest, fewest = family, problems
    end
  end
  layout.report(("export: Hugging Face's %s cannot hold this model"):format(nearest.architecture), fewest or {})
  return nearest
end

---@param model ms.models.Config
---@param family ms.formats.HfFamily
---@return table settings
function config.write(model, family)
  local complete = models.complete("export", model)
  local written = { model_type = family.model_type, architectures = { family.architecture } }
  for key, setting in pairs(family.settings) do
    local value = complete[setting[1]]
    written[key] = setting[2][1] == "number" and value + 0.0 or value -- transformers checks that floats are floats
  end
  family.write(complete, written)
  return written
end

return config
