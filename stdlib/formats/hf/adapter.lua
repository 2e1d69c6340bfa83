-- PEFT's LoRA adapter, added into a model's weights so that they compute what PEFT's model does.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local config = require "moonshard.formats.hf.config"
local core = require "moonshard.core"
local fused = require "moonshard.formats.hf.fused"
local json = require "moonshard.json"
local mapping = require "moonshard.formats.mapping"
local notice_once = require "moonshard.formats.hf.notice_once"
local parts = require "moonshard.formats.parts"
local patterns = require "moonshard.formats.hf.patterns"
local peft = require "moonshard.formats.hf.peft"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"
local weights = require "moonshard.formats.hf.weights"

local adapter = { CONFIG = peft.CONFIG }

local FILES = weights.ADAPTER_NAMES

-- Records of origin, settings of training, and those that the tensors and their layers settle.
local HARMLESS = [[ task_type auto_mapping peft_version base_model_name_or_path revision inference_mode lora_dropout
  target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out bias rank_pattern megatron_config
  target_parameters megatron_core eva_config qalora_group_size runtime_config ]]

local IMPLEMENTED = {
  r = rules.size(8),
  lora_alpha = { "number", 8 },
  use_rslora = { "boolean", false },
  alpha_pattern = { "table", {} },
  modules_to_save = { "table", {} },
  ensure_weight_tying = { "boolean", false },
}

-- The other ways to start, such as PiSSA's, change the model's own weights too.
local STARTS = { [true] = true, gaussian = true, eva = true, orthogonal = true }

local FACTORS = {
  { a = ".lora_A.weight", b = ".lora_B.weight" },
  { a = ".lora_embedding_A", b = ".lora_embedding_B", of_table = true },
}

---@param path string
---@return table settings
local function read_settings(path)
  local where, given, settings, problems = ("'%s'"):format(path), config.object(path), {}, {}
  if given.peft_type ~= "LORA" then
    check.fail("%s: peft_type = %s is not implemented; only LORA is", where, config.show(given.peft_type or json.null))
  end
  for key, value in ms.sorted_pairs(given) do
    local off = not value or type(value) == "table" and next(value) == nil
    local known = key == "peft_type" or key == "init_lora_weights" and STARTS[value] or config.lists(HARMLESS, key)
    if not (off or known or IMPLEMENTED[key]) then
      problems[#problems + 1] = ("%s = %s"):format(key, config.show(value))
    end
  end
  mapping.report(where .. " has settings that are not implemented; merge it with PEFT's merge_and_unload", problems)
  for key, rule in ms.sorted_pairs(IMPLEMENTED) do
    settings[key] = rule[2]
    if given[key] ~= nil then
      settings[key] = check.argument(where, key, given[key], rule)
    end
  end
  settings.where, settings.has_ranks = where, type(given.rank_pattern) == "table" and next(given.rank_pattern) ~= nil
  return settings
end

---PEFT writes the patterns in sorted order, and takes the first that matches.
---@param settings table
---@param layer string
---@param rank integer
---@return number
local function scale_of(settings, layer, rank)
  local alpha = settings.lora_alpha
  for key, value in ms.sorted_pairs(settings.alpha_pattern) do
    local matches = patterns.matches(tostring(key), layer)
    if matches == nil then
      check.fail("%s: the expression '%s' of alpha_pattern is not implemented; list the layers", settings.where, key)
    elseif matches then
      alpha = check.argument(settings.where, ("alpha_pattern's '%s'"):format(key), value, "number")
      break
    end
  end
  return alpha / (settings.use_rslora and math.sqrt(rank) or rank)
end

---What the file does to one of the model's tensors.
---@class ms.formats.Change
---@field layer string as the file names it
---@field whole? ms.formats.Part in place of the model's
---@field a? ms.formats.Part
---@field b? ms.formats.Part
---@field of_table? boolean
---@field target? string what PEFT's patterns are matched with, if not the layer

---@param key string
---@return string name of the tensor that it changes
---@return string role
---@return boolean? of_table
local function parse(key)
  for _, factors in ipairs(FACTORS) do
    for _, role in ipairs { "a", "b" } do
      if key:sub(-#factors[role]) == factors[role] then
        return key:sub(1, -#factors[role] - 1) .. ".weight", role, factors.of_table
      end
    end
  end
  return (key:gsub("%.base_layer%.", ".")), "whole"
end

---@param tensors ms.formats.Parts the file's
---@param found ms.formats.Parts the model's
---@param family ms.formats.HfFamily
---@param targets table<string, string> by key
---@param problems string[]
---@return table<string, ms.formats.Change> changes by the names of `found`, and that of a tied head
local function sort_changes(tensors, found, family, targets, problems)
  local names, changes = family.tied[2] and { [family.tied[2]] = family.tied[2] } or {}, {}
  if family.head_module then
    names[family.head_module .. ".weight"] = family.tied[2]
  end
  for name in pairs(found) do
    names[name], names[mapping.without(family.prefix, name)] = name, name
    for _, other in ipairs(family.copies and family.copies[name] or {}) do
      names[other] = name
    end
  end
  for key, part in ms.sorted_pairs(tensors) do
    local own, role, of_table = parse(mapping.without(peft.PREFIX, key))
    local name = names[own] or names[own:gsub("language_model%.", "", 1)] -- in a model that also sees images
    if not name then
      problems[#problems + 1] = key .. " is not part of the model"
    elseif not check.FLOATS[part.dtype] then
      problems[#problems + 1] = mapping.compare(key, part, part.shape)
    else
      local change = changes[name] or {}
      changes[name], change[role], change.of_table = change, part, change.of_table or of_table
      change.layer, change.target = own:gsub("%.[^.]*$", ""), targets[key] or change.target
    end
  end
  return changes
end

---@param settings table
---@param weight ms.formats.Part false if the model lacks it
---@param change ms.formats.Change
---@param transposed? boolean whether it is stored as [in, out]
---@param problems string[]
---@return ms.formats.Part
local function add_factors(settings, weight, change, transposed, problems)
  local a, b = change.a, change.b
  if not (weight and (a or b)) then
    return weight
  elseif #weight.shape ~= 2 then
    problems[#problems + 1] = ("%s is a convolution, whose adapter is not implemented"):format(change.layer)
    return weight
  end
  local turned = transposed or change.of_table
  local rank = settings.has_ranks and a and a.shape[1] or settings.r
  local problem = mapping.compare(change.layer .. "'s A", a, { rank, weight.shape[turned and 1 or 2] })
    or mapping.compare(change.layer .. "'s B", b, { weight.shape[turned and 2 or 1], rank })
  if problem or not (a and b) then
    problems[#problems + 1] = problem
    return weight
  end
  local scale = scale_of(settings, change.target or change.layer, rank)
  return parts.adapted(weight, turned and parts.transposed(a) or b, turned and parts.transposed(b) or a, function()
    return scale
  end)
end

---Whether PEFT gives a layer a copy of its own, which no other layer sees.
---@param settings table
---@param change ms.formats.Change
---@return boolean
local function is_copied(settings, change)
  for _, name in ipairs(settings.modules_to_save) do
    if ("." .. change.layer .. "."):find(tostring(name) .. ".", 1, true) then
      return true
    end
  end
  return false
end

---A whole tensor is loaded into the one that a tied table and head share, unless its layer has a copy.
---@param settings table
---@param changes table<string, ms.formats.Change>
---@param tied string[] the names of the table and of the head
local function share_whole(settings, changes, tied)
  for i, name in ipairs(tied) do
    local change, other = changes[name], tied[3 - i]
    if change and change.whole and (settings.ensure_weight_tying or not is_copied(settings, change)) then
      changes[other] = changes[other] or { layer = other }
      changes[other].whole = changes[other].whole or change.whole
    end
  end
end

---Applies the folder's adapter, if it has one.
---@param source ms.formats.Source which comes to own the file
---@param folder string
---@param family ms.formats.HfFamily
---@param options table of the model; its vocabulary may change, and its head be untied
---@param found ms.formats.Parts its tensors by their stored names, which are replaced
function adapter.apply(source, folder, family, options, found)
  local name = weights.find(folder, FILES)
  if not (name or core.stat(folder .. "/" .. adapter.CONFIG)) then
    return
  end
  local settings = read_settings(folder .. "/" .. adapter.CONFIG)
  local path = folder .. "/" .. (name or check.fail("'%s' has an %s but no %s", folder, adapter.CONFIG, FILES[1]))
  local file, tensors = weights.open_file(path)
  local problems, transposed = {}, {}
  source.opened[path] = file
  local targets = family.experts and fused.read_adapter(tensors, family.experts, options, problems) or {}
  local changes, tokens, head = sort_changes(tensors, found, family, targets, problems), table.unpack(family.tied)
  problems[#problems + 1] = not next(tensors) and "it has no tensors" or nil
  local of_tokens = family.copies and family.copies[tokens] and changes[tokens]
  if of_tokens and (of_tokens.a or is_copied(settings, of_tokens)) then
    problems[#problems + 1] = of_tokens.layer .. " would untie the embeddings that the encoder and the decoder share"
  end
  local was_tied = options.tied and (changes[tokens] or changes[head])
  if was_tied then
    share_whole(settings, changes, family.tied)
    found[head] = found[tokens]
  end
  for _, stored in ipairs(mapping.expand(family.names(options), options)) do
    transposed[stored.name] = stored.row.transposed
  end
  for key, change in ms.sorted_pairs(changes) do
    found[key] = add_factors(settings, change.whole or found[key], change, transposed[key], problems)
  end
  mapping.report(("the adapter '%s' does not fit the model of '%s'"):format(path, source.path), problems)
  options.vocabulary = tokens and found[tokens].shape[1]
  if was_tied and not parts.same(parts.cast(found[tokens], "float32", tokens), found[head]) then
    options.tied, found[head] = false, family.untied and family.untied(found[head], options) or found[head]
  end
  table.insert(source.notes, { "adapter", name })
  source.adapter = folder
  notice_once(("applying the adapter '%s' to the model of '%s'"):format(path, source.path))
end

---A model's configuration with the head that an adapter was trained for, which its file holds whole.
---@param model ms.models.Config
---@param folder string
---@return ms.models.Config
function adapter.with_head(model, folder)
  local options, name, task = tables.merged(model), weights.find(folder, FILES), nil
  local task_type = config.object(folder .. "/" .. adapter.CONFIG).task_type
  for ours, theirs in pairs(peft.TASKS) do
    task = theirs == task_type and ours or task
  end
  if not (task and name) then
    return options
  end
  local file <close>, tensors = weights.open_file(folder .. "/" .. name)
  local text, head = file.metadata and file:metadata(peft.HEAD), {}
  for _, layer in ipairs { "classifier", "classifier.out_proj", "score" } do
    local weight = tensors[peft.PREFIX .. layer .. ".weight"]
    if weight and weight.shape[2] == model.width and weight.shape[1] ~= #(model.labels or {}) then
      head.labels = {}
      for i = 1, weight.shape[1] do
        head.labels[i] = "LABEL_" .. i - 1
      end
    end
  end
  head = text and check.argument(name, peft.HEAD, json.decode(text, name), "table") or head
  for _, key in ipairs { "labels", "problem_type", "padding_id" } do
    options[key] = head[key] or options[key]
  end
  options.task = task
  return options
end

---Raises an error if a folder has an adapter and no model.
---@param folder string
function adapter.check_base(folder)
  local path = folder .. "/" .. adapter.CONFIG
  if core.stat(path) and not weights.find(folder) then
    local base = config.object(path).base_model_name_or_path
    local message = "'%s' holds only an adapter; give it as --adapter, and its model%s as --load"
    check.fail(message, folder, base and (", %s,"):format(config.show(base)) or "")
  end
end

return adapter
