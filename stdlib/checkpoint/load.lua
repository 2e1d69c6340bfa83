-- A load in progress. A Trainer has no parameters until it meets a batch, and no optimizer until it meets a step, so
-- each tensor is read once it has a place to go.
local Live = require "moonshard.checkpoint.live"
local Saved = require "moonshard.checkpoint.saved"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local differences = require "moonshard.checkpoint.differences"
local slices = require "moonshard.checkpoint.slices"

---@class ms.Load
---@field trainer ms.Trainer
---@field compared? boolean whether the model has been found to fit
---@field differences? ms.Differences
---@field private source ms.Source
---@field private state? table as Live.state gives it; nil loads weights only
---@field private strict boolean
---@field private quiet? boolean
---@field private owns? boolean whether to close the source
---@field private refused? boolean
---@field private waiting table<string, boolean> the parameters that have not been filled
---@field private bound boolean whether the optimizer has been filled
---@field private averaged? integer how many parameters the Trainer had when its average was filled before that
---@field private carries boolean whether a carried state has yet to be filled
local Load = {}
Load.__index = Load

---@private
---@return string
function Load:title()
  return self.source.path and ("'%s'"):format(self.source.path) or "the source"
end

-- What no shape shows. The first make nonsense of the weights; the rest are sometimes changed on purpose.
local MUST_MATCH, SHOULD_MATCH = { "heads", "rope_share", "zero_centered" }, {}
for option in ([[activation norm epsilon rope_theta rope_scaling window_rope_theta no_rope_layers window full_layers
  query_scalar attention_cap logit_cap parallel_residual top_k router_score renormalize]]):gmatch "%S+" do
  SHOULD_MATCH[#SHOULD_MATCH + 1] = option
end

---Raises unless the model's parameters are the source's. Nothing has changed by then.
---@param specs table<string|integer, ms.ParamSpec> by name, and in order
function Load:compare(specs)
  local source, options = self.source, self.trainer.options
  local saved = getmetatable(source) == Saved and (source --[[@as ms.SavedSource]]).params or {}
  local found, lines = differences.of_tensors(source, specs, function(name)
    if specs[name] then
      local is_fixed = not self.state and specs[name].loaded and not specs[name].loaded.trainable
      return is_fixed or options.lora and require("moonshard.lora").weight_of(name)
    end
    return saved[name] and saved[name].late
  end)
  local ours = require("moonshard.models.built").describe(options.model)
  for _, line in ipairs(differences.of_models(source.model, ours, MUST_MATCH)) do
    table.insert(lines, 1, line)
  end
  if #lines > 0 and self.strict then
    self.refused = true
    local message = "load: %s does not fit the model:\n  %s\nbuild the model as it was saved; in a script, "
      .. "trainer:load(FOLDER, { strict = false }) loads what fits"
    check.fail(message, self:title(), check.listed(lines, "\n  "))
  elseif #lines > 0 and not self.quiet then
    core.notice(("load: taking only what fits from %s:\n  %s"):format(self:title(), check.listed(lines, "\n  ")))
  end
  lines = self.quiet and {} or differences.of_models(source.model, ours, SHOULD_MATCH)
  if #lines > 0 then
    local message = "load: the model differs from the one in %s, so its outputs will too:\n  %s"
    core.notice(message:format(self:title(), table.concat(lines, "\n  ")))
  end
  self.compared, self.differences = true, found
end

---The model has been replaced, so the next one is compared again, and takes what fits.
function Load:relax()
  self.strict, self.compared, self.refused = false, nil, nil
end

---@private
---@param name string
---@return table? entry the scope's, if the source has a tensor for it
function Load:fitting(name)
  local entry, stored = self.trainer.store:stored(name), self.source:describe(name)
  return entry and stored and check.shape_text(entry.shape) == check.shape_text(stored.shape) and entry or nil
end

---@private
---@param name string
---@param quantity "value"|"weight"|"moment1"|"moment2"
---@return boolean found
function Load:fill(name, quantity)
  local part, class = { scope = self.trainer.scope, name = name }, getmetatable(self.source)
  if quantity ~= "value" then
    part.optimizer, part.quantity = self.trainer.optimizer.handle, quantity
  end
  if class == Saved or class == Live then
    return class.fill(self.source, part, name, quantity)
  end
  slices.fill(part, self.source, name)
  return true
end

---@private
function Load:fill_optimizer()
  local optimizer, state, fresh = self.trainer.optimizer --[[@as ms.OptimizerState]], self.state, {}
  local moments = state and optimizer:layout().moments or 0
  for _, spec in ipairs(self.trainer.trained) do
    local name, fits, found = spec.name, self:fitting(spec.name), true
    if fits and spec.dtype ~= "float32" then
      self:fill(name, "weight")
    end
    for which = 1, moments do
      local quantity = "moment" .. which
      if not (fits and state and state.optimizer and self:fill(name, quantity)) then
        core.fill_part { scope = self.trainer.scope, name = name, optimizer = optimizer.handle, quantity = quantity }
        found = false
      end
    end
    fresh[#fresh + 1] = fits and not found and name or nil
  end
  if state then
    optimizer:restore(state.optimizer)
  end
  if #fresh > 0 and state and state.optimizer then
    local message = "load: %s has no optimizer state for %s; it starts at zero"
    core.notice(message:format(self:title(), check.listed(fresh, ", ")))
  end
end

---An average that the source lacks starts at the weights.
---@private
function Load:fill_average()
  local trainer, saved = self.trainer, self.state and self.state.ema
  if trainer.average then
    trainer.average:restore(saved and saved.updates or 0, function(part, name)
      return self:fitting(name) and (self.source --[[@as ms.SavedSource]]):fill(part, name, "ema")
    end)
  elseif saved and not self.quiet then
    core.notice(("load: this Trainer has no ema, so it drops the averaged weights of %s"):format(self:title()))
  end
end

---The optimizer decides what is averaged. For a prediction that comes before it, the save does.
---@private
function Load:fill_early_average()
  local specs, chosen = self.trainer.store.specs, {}
  local saved = self.state and self.state.ema and (self.source --[[@as ms.SavedSource]]).params or {}
  for _, spec in ipairs(specs) do
    chosen[#chosen + 1] = spec.trainable and saved[spec.name] and saved[spec.name].ema and spec or nil
  end
  self.trainer.average:cover(chosen)
  self:fill_average()
  self.averaged = #specs
end

---@private
function Load:fill_states()
  local carried, fresh = self.trainer.carried.step, {}
  for _, spec in ipairs(carried.specs) do
    local found = (self.source --[[@as ms.SavedSource]]):fill_state(carried:part(spec.name), spec.name)
    fresh[#fresh + 1] = not found and spec.name or nil
  end
  if #fresh > 0 and not self.quiet then
    local message = "load: %s has no state %s of this shape, which includes the batch size; it starts at zero"
    core.notice(message:format(self:title(), check.listed(fresh, ", ")))
  end
end

---Reads whatever has come to have a place.
---@return boolean finished
function Load:advance()
  local _ <close> = building.eager()
  for _, name in ipairs(self.source.names) do
    if self.waiting[name] and self.trainer.store:stored(name) then
      if self:fitting(name) then
        self:fill(name, "value")
      end
      self.waiting[name] = nil
    end
  end
  if not self.bound and self.compared and self.trainer.optimizer then
    self:fill_optimizer()
    self:fill_average()
    self.bound = true
  elseif not self.bound and self.compared and self.trainer.average and self.averaged ~= #self.trainer.store.specs then
    self:fill_early_average()
  end
  if self.carries and self.compared and self.trainer.carried.step.first_row then
    self:fill_states()
    self.carries = false
  end
  return self.compared == true and self.bound and not self.carries and not next(self.waiting)
end

---Whether it has state that a save would lose, since the Trainer has no place for it yet.
---@return boolean
function Load:is_ahead()
  return not self.compared or self.carries or not self.bound and self.state ~= nil and self.state.optimizer ~= nil
end

---Adds the parameters of a resumed run that only a later call of the model will make.
---@param sources table<string, ms.Source> by parameter
function Load:add_unplaced(sources)
  for name in pairs(self.state and self.strict and self.waiting or {}) do
    sources[name] = self.source
  end
end

---@param spec ms.ParamSpec that is yet to be made
---@return boolean
function Load:will_fill(spec)
  local stored = self.waiting[spec.name] and self.source:describe(spec.name)
  return stored and check.shape_text(stored.shape) == check.shape_text(spec.shape) or false
end

---Whether a later load makes this one pointless.
---@param later ms.Load
---@return boolean
function Load:yields_to(later)
  local covered = later.strict and (later.state ~= nil or self.state == nil)
  return self.trainer == later.trainer and (covered or self.refused == true)
end

---Checks all that can be checked, and changes nothing.
---@param trainer ms.Trainer
---@param source ms.Source
---@param options { state: table?, strict: boolean, quiet: boolean?, owns: boolean?, compared: boolean? }
---@return ms.Load
function Load.new(trainer, source, options)
  local self = setmetatable(options, Load) --[[@as ms.Load]]
  local optimizer, saved = trainer.options.optimizer, self.state and self.state.optimizer
  self.trainer, self.source, self.waiting, self.bound = trainer, source, {}, not optimizer
  self.carries = optimizer ~= nil and self.state ~= nil and self.state.carried ~= nil
  for _, name in ipairs(source.names) do
    self.waiting[name] = true
  end
  if saved and optimizer and saved.method ~= optimizer.method then
    local message = "load: %s was trained with %s, and this Trainer has %s; use the same optimizer, or take only the "
      .. "weights with { weights_only = true } (--finetune)"
    check.fail(message, self:title(), saved.method, optimizer.method)
  end
  if #trainer.store.specs > 0 and not self.compared then
    self:compare(trainer.store.specs)
  end
  return self
end

---A load of weights that are known to fit.
---@param trainer ms.Trainer
---@param source ms.Source
---@return ms.Load
function Load.fitted(trainer, source)
  return Load.new(trainer, source, { strict = false, compared = true })
end

---Sets the Trainer's clocks, and reads what it has a place for.
---@param with_rates boolean
function Load:start(with_rates)
  local trainer, state = self.trainer, self.state
  if state then
    trainer.steps, trainer.samples, trainer.losses = state.steps, state.samples, {}
    trainer.updates = state.optimizer and state.optimizer.updates or 0
  end
  if state and trainer.options.optimizer then
    trainer:set(with_rates and state.rates or {})
    if state.seed ~= core.process().seed then
      local message = "load: %s was trained with the seed %d, and this run has %d, so its random numbers will differ"
      core.notice(message:format(self:title(), state.seed, core.process().seed))
    end
  end
  if state then
    trainer.carried.step:clear()
  end
  if trainer.fp8 then
    local resumes = state and state.fp8 and self.strict
    trainer.fp8:restore(resumes and (self.source --[[@as ms.SavedSource]]):maxima() or nil)
  end
  trainer.has_gradients, trainer.started_from = false, Live.origin(self.source)
  if not next(trainer.options.files) and next(self.source.files or {}) then
    trainer.files = self.source.files
  end
  if not next(trainer.options.files) then -- they are ids of the source's tokenizer
    trainer.end_tokens = trainer.options.end_tokens or self.source.end_tokens
  end
  trainer.loads:add(self)
end

---Prepares a new Trainer with all that fits of an old one's, and lists the rest.
---@param old ms.Trainer
---@param new ms.Trainer
---@param batch table
---@return ms.Differences
function Load.carry_over(old, new, batch)
  local load = Load.new(new, Live.new(old), { state = Live.state(old), strict = false, quiet = true })
  load:start(false)
  new:prepare(batch)
  local found = load.differences --[[@as ms.Differences]]
  local lines = { "set_model: kept " .. check.counted(#found.kept, "parameter") }
  for _, kind in ipairs { "added", "reshaped", "removed" } do
    lines[#lines + 1] = found[kind][1] and ("%s: %s"):format(kind, check.listed(found[kind], ", "))
  end
  core.notice(table.concat(lines, "\n  "))
  return found
end

function Load:close()
  if self.owns then
    self.source:close()
  end
end

return Load
