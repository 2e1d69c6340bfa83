-- The loaded models inside a Trainer's or a save's own model, and how to take one out again.
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local core = require "moonshard.core"
local lora = require "moonshard.lora"
local parts = require "moonshard.formats.parts"
local sorted = require "moonshard.sorted"

local inner = {}

---@class ms.Inner what a save records of a model from ms.models.load
---@field name string empty if it has none
---@field model ms.models.Config
---@field trainable boolean
---@field fresh table<string, boolean> the parameters that it did not come with

---@param model string the name of a loaded model
---@param name string of one of its parameters, as the Trainer has it
---@return string own as the model alone has it
function inner.own_name(model, name)
  return model == "" and name or name:sub(#model + 2)
end

---@param loaded table<string, ms.Inner> by name
---@return ms.Inner[]? records nil for none
function inner.records(loaded)
  local records = {}
  for name, one in sorted.pairs(loaded) do
    records[#records + 1] = { name = name, model = one.model, trainable = one.trainable, fresh = one.fresh }
  end
  return records[1] and records
end

---The one that stands for the whole: the only one that trains, or else the one without a name, or the only one.
---@param records? ms.Inner[] in the order of their names
---@return ms.Inner?
function inner.main(records)
  local trained = {}
  for _, record in ipairs(records or {}) do
    trained[#trained + 1] = record.trainable and record or nil
  end
  local choices = trained[1] and trained or records or {}
  return choices[1] and (#choices == 1 or choices[1].name == "") and choices[1] or nil
end

---@param source ms.Source
---@param name? string
---@return ms.Inner
local function choose(source, name)
  local names, chosen = {}, not name and inner.main(source.inner)
  for i, record in ipairs(source.inner or {}) do
    names[i], chosen = ("'%s'"):format(record.name), record.name == name and record or chosen
  end
  local title = source.path and ("'%s'"):format(source.path) or "the Trainer"
  if not names[1] then
    check.fail("%s holds no models from ms.models.load, so none is named '%s'; leave the name out", title, name)
  end
  local message = "%s holds the models %s; choose one of them with `model` (--model)"
  return chosen or check.fail(message, title, table.concat(names, ", "))
end

---One loaded model with its adapters, under its own names. A source that is nothing else is its own view.
---@param source ms.Source closing the view closes it
---@param name? string the main one by default
---@return ms.Source view
---@return ms.Inner? record
function inner.view(source, name)
  if not (source.inner or name) then
    return source
  end
  local record, own, names, outer = choose(source, name), {}, {}, {}
  local prefix = record.name == "" and "" or record.name .. "."
  for _, parameter in ipairs(require("moonshard.models.built").shapes(record.model)) do
    own[prefix .. parameter.name] = true
  end
  for _, stored in ipairs(source.names) do
    if own[lora.weight_of(stored) or stored] then
      names[#names + 1] = inner.own_name(record.name, stored)
      outer[names[#names]] = stored
    end
  end
  if prefix == "" and #names == #source.names then
    return source, record
  end
  local view = { names = names, model = record.model, inner = false, outer = outer }
  if source.lora then
    view.lora = { whole = {}, dropout = source.lora.dropout }
    for own_name, stored in pairs(outer) do
      view.lora.whole[own_name] = source.lora.whole[stored]
    end
    if record == inner.main(source.inner) then
      view.lora.base, view.lora.base_adapter = source.lora.base, source.lora.base_adapter
    end
  end
  return Source.view(source, view, function(whole, wanted)
    return outer[wanted] and parts.of(whole, outer[wanted])
  end), record
end

---The same view, for an export. It says which parameters belong to none of the loaded models, and so are lost.
---@param source ms.Source
---@param name? string
---@return ms.Source view
function inner.alone(source, name)
  local view, taken, others = inner.view(source, name), {}, {}
  for _, record in ipairs(source.inner or {}) do
    local one = inner.view(source, record.name)
    for _, own in ipairs(one.names) do
      taken[one.outer and one.outer[own] or own] = true
    end
  end
  for _, stored in ipairs(source.inner and source.names or {}) do
    others[#others + 1] = not taken[stored] and stored or nil
  end
  if others[1] then
    core.notice("these parameters are not part of the loaded model, and are left out: " .. check.listed(others, ", "))
  end
  return view
end

return inner
