-- A model's configuration: its family and that family's options, as plain data that a checkpoint can hold.
local check = require "moonshard.check"
local families = require "moonshard.models.families"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"

local config = {}

local made_from = setmetatable({}, { __mode = "k" }) -- each model's complete configuration

local FAMILY, OF_THE_LAYOUT = { "string", choices = sorted.keys(families) }, { "layers_per_stage", "decoder_stage" }

---The rule of each option that a family takes.
---@param family string
---@return table<string, ms.Rule>
function config.rules(family)
  return tables.merged(table.unpack(families[family].options))
end

---The options that a family has but does not take.
---@param family string
---@return table<string, any>
function config.fixed(family)
  return families[family].fixed or {}
end

---A constructor that is given to a Trainer in place of its model gets a batch for its options.
---@param constructor string
---@param given any
local function refuse_batch(constructor, given)
  if type(given) == "table" and check.is_variable((select(2, next(given)))) then
    local message = "ms.models.%s takes options and returns a model, but it was given a batch; call it first, as in "
      .. "model = ms.models.%s { ... }"
    check.fail(message, constructor, constructor)
  end
end

---Checks the options of one of ms.models' constructors.
---@param constructor string
---@param given? table
---@param rules table<string, ms.Rule>
---@return table options with their defaults
function config.options(constructor, given, rules)
  refuse_batch(constructor, given)
  return check.options(constructor, given, rules)
end

---Checks a family's options.
---@param family string
---@param given? table
---@return ms.models.Config complete with the defaults, and the fixed options too
function config.of_options(family, given)
  local o = tables.merged(config.options(family, given, config.rules(family)), config.fixed(family))
  o.family = family
  families[family].settle(o)
  return o
end

---The same for a configuration.
---@param what string
---@param given ms.models.Config
---@return ms.models.Config complete
function config.complete(what, given)
  refuse_batch("build", given)
  local options = tables.merged(check.argument(what, "the configuration", given, "table"))
  options.family = nil
  return config.of_options(check.argument(what, "the family", given.family, FAMILY), options)
end

---A copy that holds only what its family's constructor takes, and nothing of the layout.
---@param complete ms.models.Config
---@return ms.models.Config
function config.public(complete)
  local o = { family = complete.family } ---@type table<string, any>
  for name in pairs(config.rules(o.family)) do
    o[name] = tables.deep_copy(complete[name])
  end
  for _, name in ipairs(OF_THE_LAYOUT) do
    o[name] = nil
  end
  return o
end

---@param complete ms.models.Config
---@return function model
function config.model(complete)
  local model = require(families[complete.family].module)(complete)
  made_from[model] = complete
  return model
end

---@param wrapper function that has the parameters of `model`, under the same names
---@param model function
---@return function wrapper which is described as `model` is
function config.alias(wrapper, model)
  made_from[wrapper] = made_from[model]
  return wrapper
end

---@param model function
---@return ms.models.Config? config nil unless `config.model` made it
function config.describe(model)
  return made_from[model] and config.public(made_from[model])
end

return config
