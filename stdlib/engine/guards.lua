-- Whether a Trainer can be used now.
local building = require "moonshard.building"
local check = require "moonshard.check"
local mesh = require "moonshard.mesh"

local guards = {}

---@param value any
---@return boolean
function guards.is_trainer(value)
  return type(value) == "table" and (getmetatable(value) or {}).__name == "ms.Trainer"
end

---@param self any
---@param what string
function guards.open(self, what)
  if not guards.is_trainer(self) then
    check.fail("%s is a method; call it with a colon, as in trainer:%s(...)", what, what)
  elseif self.closed then
    check.fail("%s: this Trainer is closed, and its parameters are gone", what)
  elseif self.mesh ~= mesh.current() then
    check.fail("%s: this Trainer was made before the latest ms.init or ms.teardown; make a new one", what)
  elseif building.frame.model and building.frame.model.store == self.store then
    check.fail("%s: a model cannot use its own Trainer; for a parameter, use ms.get_param", what)
  end
end

---@param self ms.Trainer
---@param what string
function guards.trains(self, what)
  if not self.options.optimizer then
    check.fail("%s: this Trainer has no optimizer; give it one, such as optimizer = ms.optim.adamw {}", what)
  end
end

---It has its parameters, and all that a load has for it.
---@param self any
---@param what string
---@param weights_only? boolean
function guards.prepared(self, what, weights_only)
  guards.open(self, what)
  self.loads:advance()
  if #self.store.specs == 0 then
    check.fail("%s: this Trainer has no parameters yet; call trainer:prepare(batch) first", what)
  elseif not weights_only and self.loads:are_ahead(self) then
    check.fail("%s: the loaded state has not been applied yet; call trainer:prepare(batch) first", what)
  end
end

return guards
