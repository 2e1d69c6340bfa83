-- Reads a Hugging Face folder.
local ms = require "moonshard.base"
local Source = require "moonshard.formats.source"
local adapter = require "moonshard.formats.hf.adapter"
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local config = require "moonshard.formats.hf.config"
local core = require "moonshard.core"
local gains = require "moonshard.formats.gains"
local lora = require "moonshard.lora"
local mapping = require "moonshard.formats.mapping"
local outline = require "moonshard.formats.hf.outline"
local parts = require "moonshard.formats.parts"
local paths = require "moonshard.paths"
local tables = require "moonshard.tables"
local tensors = require "moonshard.formats.hf.tensors"
local tokenizers = require "moonshard.tokenizer"
local weights = require "moonshard.formats.hf.weights"

local hf = {}

local SETTINGS = "config.json generation_config.json preprocessor_config.json"

---Whether a file that a source carries belongs to the model, and not to its tokenizer.
---@param name string
---@return boolean
function hf.is_models_file(name)
  return config.lists(SETTINGS, name) or name:find "%.py$" ~= nil
end

---The files of a model that gets another tokenizer.
---@param files table<string, string> that it came with
---@param tokenizer_files table<string, string>
---@return table<string, string>
function hf.with_tokenizer(files, tokenizer_files)
  local all = tables.merged(tokenizer_files)
  for name, path in pairs(files) do
    all[name] = hf.is_models_file(name) and path or all[name]
  end
  return all
end

---@param path string a model's folder, its weights, or its folder in the hub's cache
---@return string? folder the one with the files
function hf.find(path)
  local parent, name = path:match "^(.-)/?([^/]*)$"
  parent = parent ~= "" and parent or "."
  if (core.stat(path) or {}).kind == "file" then
    return (name == weights.find(parent) or name == "config.json" and paths.are_optional()) and parent or nil
  end
  path = cache.snapshot(path, "main") or path
  local settings = path .. "/config.json" -- a name that other programs use too
  local found = weights.find(path)
    or core.stat(path .. "/" .. adapter.CONFIG)
    or core.stat(settings) and core.read_file(settings):find '"model_type"'
  return found and path or nil
end

---@param name string
---@param patterns string[]
---@return boolean
local function matches(name, patterns)
  for _, pattern in ipairs(patterns) do
    if name:find(pattern) then
      return true
    end
  end
  return false
end

---@param source ms.formats.Source
---@param stored ms.formats.Stored
---@param part ms.formats.Part
local function add(source, stored, part)
  local skip = 0
  for _, ours in ipairs(stored.ours) do
    local rows = parts.narrowed(part, stored.row.transposed and #part.shape or 1, skip, ours.shape[1])
    source:add(ours.name, parts.reshaped(stored.row.transposed and parts.transposed(rows) or rows, ours.shape))
    skip = skip + ours.shape[1]
  end
end

---@param stored ms.formats.Stored
---@return integer[]
local function stored_shape(stored)
  return stored.row.transposed and stored.shape[2] and { stored.shape[2], stored.shape[1] } or stored.shape
end

---Takes a tensor under any of its names. Where it is stored under several, they must agree.
---@param unread ms.formats.Parts
---@param family ms.formats.HfFamily
---@param stored ms.formats.Stored
---@param tied boolean
---@return ms.formats.Part? part
---@return string? problem
local function take(unread, family, stored, tied)
  local names = { stored.name, table.unpack(family.copies and family.copies[stored.name] or {}) }
  names[#names + 1] = tied and stored.name == family.tied[1] and family.tied[2] or nil
  local shape = stored_shape(stored)
  local first, first_name, problem
  for _, name in ipairs(names) do
    local key = unread[name] and name or mapping.without(family.prefix, name)
    local part = unread[key]
    unread[key] = nil
    if part and not problem then
      problem = mapping.compare(name, part, shape)
      if first and not problem and not parts.same(first, part) then
        problem = ("%s differs from %s, but config.json ties them"):format(name, first_name)
      end
      first, first_name = first or part, first_name or name
    end
  end
  return first, problem or mapping.compare(stored.name, first, shape)
end

---@param unread ms.formats.Parts
---@param family ms.formats.HfFamily
---@param model ms.models.Config
---@param heading string of the error that lists what does not fit
---@return ms.formats.Parts found by the names that an export gives them
local function take_all(unread, family, model, heading)
  local found, problems = {}, {}
  for _, stored in ipairs(mapping.expand(family.names(model), model)) do
    found[stored.name], problems[#problems + 1] = take(unread, family, stored, model.tied)
  end
  for name in ms.sorted_pairs(unread) do
    if not matches(name, family.buffers) then
      problems[#problems + 1] = ("%s is not part of a %s"):format(name, family.architecture(model))
    end
  end
  mapping.report(heading, problems)
  return found
end

---Fills a source from a family's tensors, after any adapter in a folder has changed them.
---@param source ms.formats.Source empty
---@param folder string
---@param family ms.formats.HfFamily
---@param model ms.models.Config
---@param found ms.formats.Parts
local function add_all(source, folder, family, model, found)
  local problems, experts = {}, {}
  adapter.apply(source, folder, family, model, found)
  for _, stored in ipairs(mapping.expand(family.names(model), model)) do
    local problem = mapping.compare(stored.name, found[stored.name], stored_shape(stored))
    if stored.expert then
      experts[stored.expert] = found[stored.name]
      if stored.expert == model.experts and not (problem or problems[1]) then
        source:add(stored.ours[1].name, parts.piled { table.unpack(experts) })
      end
    elseif not problem then
      add(source, stored, mapping.in_our_order(stored, model, found[stored.name]))
    end
    problems[#problems + 1] = problem
  end
  mapping.report(("the adapter in '%s' does not fit the model of '%s'"):format(folder, source.path), problems)
  if family.decode then
    family.decode(source.parts, model)
  end
end

---@param source ms.formats.Source empty
---@param folder string
function hf.read(source, folder)
  if paths.are_optional() and core.stat(folder .. "/config.json") and not pcall(weights.open, source, folder) then
    return outline(source, folder)
  end
  adapter.check_base(folder)
  if not core.stat(folder .. "/config.json") then
    check.fail("'%s' has %s but no config.json, which says what model it is; add it", folder, weights.find(folder))
  end
  local options, family = config.read(folder .. "/config.json")
  local unread = weights.open(source, folder)
  if family.survey then
    family.survey(unread, options)
  end
  local model = mapping.model(("'%s/config.json'"):format(folder), options)
  local found = take_all(unread, family, model, ("the weights in '%s' do not fit its config.json"):format(folder))
  add_all(source, folder, family, model, found)
  source.model, source.files = model, tokenizers.find(folder) or {}
  local others = family.code or family.carried or {}
  for _, name in ipairs { "config.json", "generation_config.json", table.unpack(others) } do
    source.files[name] = core.stat(folder .. "/" .. name) and folder .. "/" .. name
  end
end

---A model's files, with the tokenizer and the end tokens that an adapter was trained with, if its folder has them.
---@param source ms.formats.Source
---@param base ms.Source
---@param folder string
local function take_files(source, base, folder)
  local tokenizer, generation = tokenizers.find(folder), folder .. "/generation_config.json"
  source.files = hf.with_tokenizer(base.files, tokenizer or base.files)
  if core.stat(generation) then
    source.files["generation_config.json"] = generation
  else
    source.end_tokens = base.end_tokens
  end
end

---A stored model of any kind with PEFT's adapter added into its weights.
---@param base ms.Source closing the result closes it
---@param folder string the adapter's, or its name in Hugging Face's cache
---@return ms.Source
function hf.with_adapter(base, folder)
  folder = cache.resolve(folder, "adapter")
  if not core.stat(folder .. "/" .. adapter.CONFIG) then
    local reason = core.stat(folder) and "has no " .. adapter.CONFIG or "does not exist"
    check.fail("the adapter '%s' %s; give a folder that PEFT or --export-adapter wrote", folder, reason)
  elseif not base.model then
    check.fail("'%s' is not one of ms.models, so a PEFT adapter cannot be applied to it", base.path)
  elseif base.adapter and core.real_path(base.adapter) == core.real_path(folder) then
    check.fail("the adapter '%s' is in its model's folder, so it is already applied; leave --adapter out", folder)
  end
  base = gains(base) -- an adapter may replace a norm
  local source, ours = Source.new(base.kind, base.path), tensors.ours(lora.merged(parts.precise(base)))
  local model, found = mapping.model(("'%s'"):format(folder), adapter.with_head(base.model, folder)), {}
  local family = config.family_for(model)
  if family.encode then
    family.encode(ours, model)
  end
  for _, stored in ipairs(mapping.expand(family.names(model), model)) do
    local fits = true -- a head that the model lacks must come from the adapter
    for _, parameter in ipairs(stored.ours) do
      fits = fits and not mapping.compare(parameter.name, ours[parameter.name], parameter.shape)
    end
    found[stored.name] = fits and tensors.stored(stored, model, ours)
  end
  source.opened[""], source.model = base, model
  add_all(source, folder, family, model, found)
  take_files(source, base, folder)
  return source
end

return hf
