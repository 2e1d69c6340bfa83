-- A stored model as a part of another: it names its own parameters, shares them between its calls, and says where
-- their first values are. A Trainer reads those when it makes the parameters.
local Source = require "moonshard.formats.source"
local building = require "moonshard.building"
local check = require "moonshard.check"
local checkpoint = require "moonshard.checkpoint"
local config = require "moonshard.models.config"
local core = require "moonshard.core"
local differences = require "moonshard.checkpoint.differences"
local grown = require "moonshard.formats.grown"
local hf = require "moonshard.formats.hf"
local inner = require "moonshard.checkpoint.inner"
local lora = require "moonshard.lora"
local models = require "moonshard.models.built"
local parts = require "moonshard.formats.parts"
local tables = require "moonshard.tables"

---@class ms.ParamSpec
---@field loaded? ms.Loaded the model whose source has its first value
---@field fresh? boolean a loaded model's source lacks it, so LoRA trains it whole

---@class ms.Loaded: ms.Inner
---@field source ms.Source
---@field private body function
---@field package dropout boolean
---@field private stored table<string, boolean> the parameters that the source fills, without the model's name
local Loaded = { __name = "ms.Loaded" }
Loaded.__index = Loaded

local by_function = setmetatable({}, { __mode = "k" }) ---@type table<function, ms.Loaded>

---Graph:add_parameter calls this for what is made during a call of the model.
---@param spec ms.ParamSpec
function Loaded:claim(spec)
  local own = inner.own_name(self.name, spec.name)
  spec.loaded, spec.fresh = self.stored[own] and self or nil, self.fresh[own]
  spec.trainable = spec.trainable and self.trainable
end

---@param names string[] of parameters, as the Trainer has them
---@return ms.Source view of just those
function Loaded:weights(names)
  local wanted = {}
  for _, name in ipairs(names) do
    wanted[name] = inner.own_name(self.name, name)
  end
  return Source.view(parts.precise(self.source), { names = names }, function(source, name)
    return wanted[name] and parts.of(source, wanted[name])
  end)
end

---@package
---@param batch table
---@param frozen boolean no adapters and no dropout, whatever the model has
---@return ms.Value? loss
---@return table outputs
function Loaded:call(batch, frozen)
  local graph = building.frame.model
  if not graph then
    check.fail "a loaded model runs only in a Trainer; give it to ms.Trainer, or call it in the model that you give"
  end
  ---@cast graph ms.Graph
  local before = graph.inner[self.name]
  if before and before ~= self then
    local shared = self.name == "" and "have no name" or ("are named '%s'"):format(self.name)
    check.fail('models.load: two models %s; give each its own, as in { name = "reference" }', shared)
  end
  graph.inner[self.name] = self
  local _ <close> = building.enter("a loaded model", {
    scope = self.name ~= "" and self.name,
    reuse = before ~= nil,
    loaded = self,
    adapters = self.trainable and not frozen and building.frame.adapters or false,
    evaluating = frozen or not self.dropout,
    frozen = frozen or not self.trainable,
  })
  return self.body(check.argument("a loaded model", "the batch", batch, "table"))
end

---Sorts the parameters into those that the source has and those that start fresh, and says what the changes cost.
---@package
---@param complete ms.models.Config
---@param whole table<string, boolean> those that an earlier run added, and trained whole
function Loaded:fit(complete, whole)
  local source, shapes = self.source, models.shapes(self.model)
  for _, parameter in ipairs(shapes) do
    shapes[parameter.name] = parameter
  end
  local other_heads = differences.of_models(source.model, self.model, { "heads" })[1]
  if other_heads then
    check.fail("models.load: the weights of '%s' are for other attention heads: %s", source.path, other_heads)
  end
  local found = differences.of_tensors(source, shapes)
  local fresh = table.move(found.reshaped, 1, #found.reshaped, #found.added + 1, found.added)
  for _, name in ipairs(found.kept) do
    self.stored[name], self.fresh[name] = true, whole[name]
  end
  for _, name in ipairs(fresh) do
    self.fresh[name] = true
  end
  if fresh[1] then
    local message = "these weights are newly initialized, since '%s' has no match for them: %s"
    core.notice(message:format(source.path, check.listed(fresh, ", ")))
  end
  if found.removed[1] then
    core.notice(("these weights of '%s' are not used: %s"):format(source.path, check.listed(found.removed, ", ")))
  end
  self.body = config.model(complete)
end

---@package
---@return function model
function Loaded:as_function()
  local function model(batch)
    return self:call(batch, false)
  end
  by_function[model] = self
  return self.name == "" and config.alias(model, self.body) or model
end

local loaded = {}

---@class ms.models.LoadOptions
---@field name? string goes before its parameters' names. Of a Trainer's loaded models, one may have none
---@field trainable? boolean false freezes it, and keeps LoRA's adapters off it
---@field dropout? boolean as `trainable` by default
---@field config? table options of its family that replace the stored ones; the parameters that they add start fresh
---@field adapter? string a folder with PEFT's adapter, to merge into the weights
---@field model? string which one, by its name, of a save that has trained several

local OPTIONS = {
  name = { "string" },
  trainable = { "boolean", true },
  dropout = { "boolean" },
  config = { "table", {} },
  adapter = { "string" },
  model = { "string" },
}

---@param source ms.Source
---@param changes table
---@return ms.models.Config complete
local function changed(source, changes)
  local options = config.public(config.complete(source.path, source.model))
  return config.complete("models.load", tables.merged(options, changes))
end

---A published model or a save, to train or to call inside another model, as often as wanted. It brings its weights.
---@param path string
---@param given? ms.models.LoadOptions
---@return function model
function loaded.load(path, given)
  local o = check.options("models.load", given, OPTIONS)
  if o.name then
    building.check_name("models.load", o.name)
  end
  local _ <close> = building.eager()
  local source, about = inner.view(checkpoint.open(path), o.model)
  if not source.model then
    check.fail("models.load: '%s' is not a model from ms.models; write its function, and use trainer:load", path)
  end
  source = o.adapter and hf.with_adapter(source, o.adapter) or source
  local complete = changed(source, o.config)
  local self = setmetatable({ name = o.name or "", trainable = o.trainable, stored = {}, fresh = {} }, Loaded)
  self.source = grown(lora.merged(parts.precise(source)), complete.vocabulary)
  self.model, self.dropout = config.public(complete), o.dropout or o.dropout == nil and o.trainable
  self:fit(complete, about and about.fresh or {})
  return self:as_function()
end

---A loaded model as it was loaded: frozen, and without dropout. Under LoRA it is the same weights without their
---adapters; otherwise a copy.
---@param model function from models.load
---@param given? { name: string? } of the copy; "reference" by default
---@return function reference
function loaded.reference(model, given)
  local name = check.options("models.reference", given, { name = { "string", "reference" } }).name
  building.check_name("models.reference", name)
  local self = by_function[model] or check.fail "models.reference: give a model from ms.models.load"
  if next(self.fresh) then
    check.fail "models.reference: some of this model's weights are newly initialized, not loaded; export it first"
  end
  local copy = setmetatable(tables.merged(self, { name = name, trainable = false }), Loaded)
  return function(batch)
    local adapters = building.frame.adapters
    local keeps_weights = not self.trainable or adapters and adapters:freeze_all()
    return (keeps_weights and self or copy):call(batch, true)
  end
end

return loaded
