-- Reads a Hugging Face folder.
local ms = require "moonshard"
local config = require "moonshard.formats.hf.config"
local core = require "moonshard.core"
local layout = require "moonshard.formats.layout"
local parts = require "moonshard.formats.parts"
local weights = require "moonshard.formats.hf.weights"

local hf = {}

---@param path string a model's folder, its weights, or its folder in the hub's cache
---@return string? folder the one with the files
function hf.find(path)
  local parent, name = path:match "^(.-)/?([^/]*)$"
  parent = parent ~= "" and parent or "."
  if (core.stat(path) or {}).kind == "file" then
    return name == weights.find(parent) and parent or nil
  elseif core.stat(path .. "/refs/main") and core.stat(path .. "/snapshots") then
    path = path .. "/snapshots/" .. core.read_file(path .. "/refs/main", 256):match "%w*"
  end
  local settings = path .. "/config.json" -- a name that other programs use too
  local found = weights.find(path) or core.stat(settings) and core.read_file(settings):find '"model_type"'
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
  local shape = stored.row.transposed and stored.shape[2] and { stored.shape[2], stored.shape[1] } or stored.shape
  local first, first_name, problem
  for _, name in ipairs(names) do
    local key = unread[name] and name or layout.without(family.prefix, name)
    local part = unread[key]
    unread[key] = nil
    if part and not problem then
      problem = layout.compare(name, part, shape)
      if first and not problem and not parts.same(first, part) then
        problem = ("%s differs from %s, but config.json ties them"):format(name, first_name)
      end
      first, first_name = first or part, first_name or name
    end
  end
  return first, problem or layout.compare(stored.name, first, shape)
end

---@param source ms.formats.Source empty
---@param folder string
function hf.read(source, folder)
  local options, family = config.read(folder .. "/config.json")
  local unread, problems = weights.open(source, folder), {}
  if family.survey then
    family.survey(unread, options)
  end
  local model = layout.model(("'%s/config.json'"):format(folder), options)
  for _, stored in ipairs(layout.expand(family.names(model), model)) do
    local part, problem = take(unread, family, stored, model.tied)
    if part and not problem then
      add(source, stored, part)
    end
    problems[#problems + 1] = problem
  end
  for name in ms.sorted_pairs(unread) do
    if not matches(name, family.buffers) then
      problems[#problems + 1] = ("%s is no part of a %s"):format(name, family.architecture(model))
    end
  end
  layout.report(("the weights in '%s' do not fit its config.json"):format(folder), problems)
  if family.decode then
    family.decode(source.parts, model)
  end
  source.model, source.files = model, ms.tokenizer.find(folder) or {}
  if core.stat(folder .. "/generation_config.json") then
    source.files["generation_config.json"] = folder .. "/generation_config.json"
  end
end

return hf
