-- Low-rank adapters (Hu et al., 2021): a weight W stays frozen, and the layers that read it see W + scale * B A.
-- All three are parameters named after W, so they are split, saved and loaded like any others, and whatever holds them
-- can be merged without knowing the model.
local ms = require "moonshard.base"
local Source = require "moonshard.formats.source"
local building = require "moonshard.building"
local check = require "moonshard.check"
local parts = require "moonshard.formats.parts"
local sorted = require "moonshard.sorted"

local lora = {}

---@class ms.LoraOptions
---@field rank? integer
---@field alpha? number the scale is alpha / rank; twice the rank by default
---@field dropout? number on the input of each linear's adapter
---@field targets? string[]|fun(name: string): any layers, by the last parts of their names; every linear by default,
---but no router or experts
---@field trainable? fun(name: string): any the model's own parameters that go on training; none by default

---@class ms.LoraRecord what a model with adapters knows of them, to export them alone
---@field whole table<string, boolean> the model's own parameters that were trained beside them
---@field base? string the path of the model that they were trained on
---@field base_adapter? string that of PEFT's adapter, if one had been merged into it
---@field dropout? number

local OPTIONS = {
  rank = { "integer", 8, min = 1 },
  alpha = { "number", above = 0, below = math.huge },
  dropout = { "number", 0, min = 0, below = 1 },
  targets = { "table|function" },
  trainable = { "function" },
}

---The Trainer's `lora` option, checked and with its defaults.
---@param given ms.LoraOptions
---@return ms.LoraOptions
function lora.options(given)
  local options = check.options("lora", given, OPTIONS)
  options.alpha = options.alpha or (2 * options.rank)
  local targets = options.targets
  if type(targets) == "table" then
    for i = 1, math.max(#targets, 1) do
      check.argument("lora", "each of targets", targets[i], "string")
    end
  end
  return options
end

---The weight that a parameter adapts, or nil if it is no part of an adapter.
---@param name string
---@return string?
function lora.weight_of(name)
  return name:match "^(.+)%.lora_[ab]$" or name:match "^(.+)%.lora_scale$"
end

---@param name string
---@param ending string
---@return boolean
local function ends_with(name, ending)
  return ("." .. name):sub(-#ending - 1) == "." .. ending
end

---The adapters of one call of a model. The layers of ms.nn find them in building.frame.
---@class ms.Adapters
---@field private options ms.LoraOptions
---@field private made table<string, { a: ms.Variable, b: ms.Variable, scale: ms.Variable }|false> by weight
---@field private matched table<string, boolean> by target
---@field private layers string[] all that were seen
local Adapters = {}
Adapters.__index = Adapters

---@private
---@param layer string
---@param by_default boolean
---@param group? string another name that picks it
---@return boolean
function Adapters:wants(layer, by_default, group)
  local targets, wanted = self.options.targets, false
  if targets == nil then
    return by_default
  elseif type(targets) ~= "table" then
    return targets(layer)
  end
  for _, target in ipairs(targets) do
    if ends_with(layer, target) or group and ends_with(group, target) then
      wanted, self.matched[target] = true, true
    end
  end
  return wanted
end

---A weight's adapter. The first layer to read the weight decides, so that tied layers agree and merging is exact.
---@private
---@param weight ms.Value
---@param by_default boolean
---@return { a: ms.Variable, b: ms.Variable, scale: ms.Variable }|false
function Adapters:of(weight, by_default)
  local spec = check.is_variable(weight) and building.frame.model.params[weight.name]
  if not spec or self.made[spec.name] ~= nil then
    return spec and self.made[spec.name] or false
  end
  local layer = spec.name:gsub("%.weight$", "")
  local group = spec.shape[3] and layer:match "^(.*)%." -- "experts" picks all of their weights
  self.layers[#self.layers + 1], self.made[spec.name] = layer, false
  self.layers[#self.layers + 1] = group
  if not self:wants(layer, by_default, group) or spec.fresh then
    return false
  end
  local _ <close> = building.enter("lora", { scope = spec.name })
  local rank, outputs, inputs = self.options.rank, #spec.shape - 1, #spec.shape
  local function factor(name, rank_axis, init)
    local placement = { ep = spec.experts and ms.split(1) }
    if spec.split and spec.split ~= rank_axis then
      placement.tp = ms.split(spec.split, spec.shape[spec.split] // spec.parts)
    end
    local shape = parts.resized(spec.shape, rank_axis, rank)
    return ms.param(name, shape, { init = init, dtype = spec.dtype, placement = placement })
  end
  local bound = 1 / math.sqrt(spec.shape[inputs])
  self.made[spec.name] = {
    a = factor("lora_a", outputs, ms.initializers.uniform { low = -bound, high = bound }),
    b = factor("lora_b", inputs, 0),
    scale = ms.param("lora_scale", { 1 }, { init = self.options.alpha / rank, dtype = spec.dtype, trainable = false }),
  }
  return self.made[spec.name]
end

---@param y ms.Value x Wᵀ, before the ranks' parts are summed
---@param x ms.Value
---@param weight ms.Value
---@param by_default? boolean false if only a target gives it an adapter
---@return ms.Value
function Adapters:linear(y, x, weight, by_default)
  local adapter = self:of(weight, by_default ~= false)
  if not adapter then
    return y
  end
  x = ms.dropout(ms.cast(x, weight.dtype), self.options.dropout)
  local low = ms.matmul(x, adapter.a, { transpose_y = true })
  return y + ms.cast(ms.matmul(low * adapter.scale, adapter.b, { transpose_y = true }), y.dtype)
end

---@param y ms.Value ms.grouped_matmul of the others
---@param rows ms.Value
---@param weight ms.Value [experts, outputs, inputs]
---@param routes table
---@return ms.Value
function Adapters:grouped(y, rows, weight, routes)
  local adapter = self:of(weight, false)
  if not adapter then
    return y
  end
  local low = ms.grouped_matmul(ms.dropout(rows, self.options.dropout), adapter.a, routes)
  return y + ms.grouped_matmul(low * adapter.scale, adapter.b, routes)
end

---@param rows ms.Value of W, before the ranks' parts are summed
---@param ids ms.Value
---@param weight ms.Value
---@return ms.Value
function Adapters:embedding(rows, ids, weight)
  local adapter = self:of(weight, false)
  return adapter and rows + ms.matmul(ms.embedding(adapter.b, ids) * adapter.scale, adapter.a) or rows
end

---Whether the options leave none of the model's own parameters to train.
---@return boolean
function Adapters:freeze_all()
  return self.options.trainable == nil
end

---Freezes the model's own parameters, and makes sure that every target was found.
---@package
---@param graph ms.Graph
function Adapters:finish(graph)
  local trainable, adapted = self.options.trainable, false
  for _, spec in ipairs(graph.params) do
    if lora.weight_of(spec.name) then
      adapted = true
    elseif not (spec.fresh or trainable and trainable(spec.name)) then
      spec.trainable = false
    end
  end
  if not graph.training then -- it may leave out layers that only training uses
    return
  end
  local targets, ends = self.options.targets, {}
  for _, layer in ipairs(self.layers) do
    ends[layer:match "[^.]*$"] = true
  end
  for _, target in ipairs(type(targets) == "table" and targets or {}) do
    if not self.matched[target] then
      local message = "lora: no layer's name ends with the target '%s'; the model's layer names end with %s"
      check.fail(message, target, table.concat(sorted.keys(ends), ", "))
    end
  end
  if not adapted then
    check.fail "lora: no layer got an adapter; the targets must match some ms.nn linear or embedding layers"
  end
end

---The model with adapters, and with its own parameters frozen. A Trainer calls this for its `lora` option.
---@param model function
---@param options ms.LoraOptions from lora.options
---@return function
function lora.adapt(model, options)
  return function(batch, ctx)
    local adapters = setmetatable({ options = options, made = {}, matched = {}, layers = {} }, Adapters)
    local _ <close> = building.enter("lora", { adapters = adapters })
    local loss, outputs = model(batch, ctx)
    adapters:finish(building.frame.model --[[@as ms.Graph]])
    return loss, outputs
  end
end

---@param source ms.Source
---@param weight string
local function check_adapter(source, weight)
  local found = {}
  for i, name in ipairs { weight, weight .. ".lora_b", weight .. ".lora_a", weight .. ".lora_scale" } do
    local entry = source:describe(name) or check.fail("'%s' has part of an adapter, but no '%s'", source.path, name)
    found[i] = entry.shape
  end
  local w, b, a, scale = table.unpack(found)
  local function fits(factor, rank_axis)
    return check.shape_text(factor) == check.shape_text(parts.resized(w, rank_axis, b[#b] or 0))
  end
  if not (#w >= 2 and fits(a, #w - 1) and fits(b, #w) and scale[1] == 1) then
    local message = "'%s': the weight '%s' is %s, which does not match its adapter's B %s and A %s"
    check.fail(message, source.path, weight, check.shape_text(w), check.shape_text(b), check.shape_text(a))
  end
end

---A view of a stored or live model in which each adapter is added into its weight; without adapters, the model itself.
---Such a weight is float32, and comes from the masters, so that whoever reads it rounds it only once.
---@param source ms.Source it stays the caller's to close
---@return ms.Source
function lora.merged(source)
  local names, adapted = {}, {}
  for _, name in ipairs(source.names) do
    local weight = lora.weight_of(name)
    if not weight then
      names[#names + 1] = name
    elseif not adapted[weight] then
      check_adapter(source, weight)
      adapted[weight] = true
    end
  end
  if not next(adapted) then
    return source
  end
  return Source.view(parts.precise(source), { names = names, lora = false }, function(masters, name)
    if lora.weight_of(name) then
      return nil
    elseif not adapted[name] then
      return parts.of(masters, name)
    end
    local function part(suffix)
      return assert(parts.of(masters, name .. suffix))
    end
    return parts.adapted(part "", part ".lora_b", part ".lora_a", function()
      return masters:read(name .. ".lora_scale"):item()
    end)
  end)
end

return check.entries(lora)
