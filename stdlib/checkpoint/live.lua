-- A Trainer as it stands: as a Source, and as what a save records of it.
local check = require "moonshard.check"
local core = require "moonshard.core"
local functions = require "moonshard.functions"
local json = require "moonshard.json"
local slices = require "moonshard.checkpoint.slices"

---@class ms.LiveSource: ms.Source
---@field trainer ms.Trainer
local Live = { __name = "ms.LiveSource" }
Live.__index = Live

---@param trainer ms.Trainer
---@return ms.models.Config?
local function config_of(trainer)
  return require("moonshard.models").describe(trainer.options.model)
end

---@param trainer ms.Trainer
---@return ms.LiveSource
function Live.new(trainer)
  local self = { kind = "trainer", model = config_of(trainer), names = {}, files = trainer.files, trainer = trainer }
  self.end_tokens = trainer.end_tokens
  for i, spec in ipairs(trainer.store.specs) do
    self.names[i] = spec.name
  end
  return setmetatable(self, Live)
end

---@private
---@param name string
function Live:reads_master(name)
  return self.precise and self.trainer.optimizer and self.trainer.optimizer:has(name)
end

---A parameter's shape and dtype, or nil if there is none of that name.
---@param name string
---@return { shape: integer[], dtype: string }?
function Live:describe(name)
  local spec = self.trainer.store.specs[name]
  return spec and { shape = { table.unpack(spec.shape) }, dtype = self:reads_master(name) and "float32" or spec.dtype }
end

---A parameter, or its slice from `first` to `last` along an axis. Every rank calls it.
---@param name string
---@param axis? integer
---@param first? integer
---@param last? integer
---@return ms.Tensor
function Live:read(name, axis, first, last)
  if not self:describe(check.argument("read", "the name", name, "string")) then
    check.fail("read: the Trainer has no parameter '%s'%s", name, check.suggest(name, self.names))
  end
  local whole = self:reads_master(name) and self.trainer:param(name) or core.scope_read(self.trainer.scope, name)
  return axis and functions.slice(whole, axis, first, last) or whole --[[@as ms.Tensor]]
end

---Fills this rank's part of another Trainer's parameter, master or moment. Every rank calls it.
---@param part table
---@param name string
---@param quantity "value"|"weight"|"moment1"|"moment2"
---@return boolean found
function Live:fill(part, name, quantity)
  local trainer, is_moment = self.trainer, quantity:find "^moment"
  if is_moment and not (trainer.optimizer and trainer.optimizer:has(name)) then
    return false
  end
  slices.fill_from_whole(part, is_moment and trainer.optimizer.handle:read(name, quantity) or trainer:param(name))
  return true
end

---Fills this rank's part of another Trainer's state, if this has one of that name and shape. Every rank calls it.
---@param part table
---@param name string
---@return boolean found
function Live:fill_state(part, name)
  local spec, about = self.trainer.carried.step.specs[name], core.describe_part(part)
  local whole = spec and check.shape_text(spec.shape) == check.shape_text(about.whole) and self.trainer:state(name)
  for axis, size in ipairs(whole and about.shape or {}) do
    whole = functions.slice(whole --[[@as ms.Tensor]], axis, about.offset[axis] + 1, about.offset[axis] + size)
  end
  if whole then
    core.fill_part(part, whole)
  end
  return whole and true or false
end

---Does nothing: the parameters are the Trainer's.
function Live:close() end
Live.__close = Live.close

---All that a save records of a Trainer but its tensors.
---@param trainer ms.Trainer
---@return table state
function Live.state(trainer)
  local state = { steps = trainer.steps, samples = trainer.samples, seed = core.process().seed, rates = {} }
  state.model, state.end_tokens, state.params = config_of(trainer), trainer.end_tokens, json.array()
  state.carried = trainer.carried.step.specs[1] and json.array()
  state.optimizer = trainer.optimizer and trainer.optimizer:counters()
  state.recipe = trainer.options.recipe
  state.schedule = trainer.options.optimizer and trainer.options.optimizer.schedule
  for name, rate in pairs(trainer.settings) do
    state.rates[name] = type(rate) == "number" and rate or nil
  end
  return state
end

return check.entries(Live)
