-- A user's update rule as a program of its own, over the optimizer's buffers. Like a model, it is written for whole
-- tensors, and the passes split it over tp.
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local ms = require "moonshard"
local ops = require "moonshard.ops"
local programs = require "moonshard.program"

---@class ms.RuleInput all that a rule knows of one parameter. Values are float32, and whole
---@field name string
---@field shape integer[]
---@field weight ms.Variable
---@field grad ms.Variable summed over the ranks, unscaled and clipped
---@field moment1? ms.Variable zeros at first
---@field moment2? ms.Variable
---@field lr ms.Variable a scalar, with any lr_mult
---@field weight_decay ms.Variable likewise; 0 for a parameter that is not decayed
---@field step ms.Variable likewise: the number of this update, from 1

---@alias ms.UpdateRule fun(p: ms.RuleInput): ms.Value, ms.Value?, ms.Value? the new weight, then the new moments

---@class ms.CompiledRule
---@field job any
---@field scope ms.Scope a child of the Trainer's, with views of the optimizer's buffers
---@field private what string
---@field private program ms.Program
---@field private feeds table<string|integer, ms.Variable>
---@field private handle any
local Rule = {}
Rule.__index = Rule

local FEEDS, MULTIPLIER = { "lr", "weight_decay", "step" }, "@multiplier"

---@private
---@param name string
---@param like { shape: integer[], split: integer?, parts: integer? }
---@param dtype string
---@return ms.Variable
function Rule:declare(name, like, dtype)
  local variable = self.program.block:create_var { name = name, shape = like.shape, dtype = dtype, persistable = true }
  if like.split then
    core.split_variable(variable, like.split, like.parts)
  end
  return variable
end

---Calls the rule for one parameter.
---@private
---@param settings { update: ms.UpdateRule, moments: integer }
---@param param { name: string, lr_mult: number, decay_mult: number }
---@param writes boolean
---@param held boolean by this rank
function Rule:add(settings, param, writes, held)
  local name, entry = param.name, core.scope_entry(self.scope, param.name)
  local function buffer(quantity)
    if held and writes then
      self.handle:lend(self.scope, name .. "@" .. quantity, quantity, name)
    end
    return self:declare(name .. "@" .. quantity, entry, "float32")
  end
  local stored = self:declare(name, entry, entry.dtype)
  local targets = { entry.dtype == "float32" and stored or buffer "weight" }
  for which = 1, settings.moments do
    targets[1 + which] = buffer("moment" .. which)
  end
  local _ <close> = building.name_scope(name)
  local results = table.pack(settings.update {
    name = name,
    shape = entry.shape,
    weight = targets[1],
    grad = buffer "gradient" * self.program.block:var(MULTIPLIER),
    moment1 = targets[2],
    moment2 = targets[3],
    lr = self.feeds.lr * param.lr_mult,
    weight_decay = self.feeds.weight_decay * param.decay_mult,
    step = self.feeds.step,
  })
  for i = 1, math.max(#targets, results.n) do
    local role, result = i == 1 and "weight" or "moment" .. i - 1, results[i]
    if result ~= nil and not targets[i] then
      check.fail("%s: the rule gives a %s, but moments = %d; raise that, up to 2", self.what, role, settings.moments)
    elseif (i == 1 or result ~= nil) and not (check.is_variable(result) or check.is_tensor(result)) then
      check.fail("%s: the rule must return the new %s of '%s', not %s", self.what, role, name, check.describe(result))
    elseif result and check.shape_text(result.shape) ~= check.shape_text(entry.shape) then
      local message = "%s: the rule gives %s as the %s of '%s'; it must be %s"
      check.fail(message, self.what, check.shape_text(result.shape), role, name, check.shape_text(entry.shape))
    end
    results[i] = result and ops.apply("cast", { result }, { dtype = "float32" }) -- a copy, before any target changes
  end
  local function store(target, value)
    local attrs = { dtype = target.dtype }
    self.program.block:append_op { type = "cast", inputs = { x = value }, outputs = { out = target }, attrs = attrs }
  end
  for i, target in ipairs(writes and held and targets or {}) do
    if results[i] then
      store(target, results[i])
    end
  end
  if writes and held and stored ~= targets[1] then
    store(stored, targets[1])
  end
end

---@private
---@param settings table
---@param params table[]
---@param writes boolean
function Rule:build(settings, params, writes)
  self.program, self.feeds = programs.new(), {}
  self.program.logical = true
  local frame = { program = self.program, startup = false, model = false, scope = false, in_layer = false }
  frame.names = { prefix = "", counts = {} }
  local _ <close> = building.enter("the optimizer's rule", frame)
  for i, name in ipairs(FEEDS) do
    self.feeds[i] = self.program.handle:create_var("@" .. name, {}, "float32")
    self.feeds[name] = self.feeds[i]
  end
  self:declare(MULTIPLIER, { shape = {} }, "float32")
  for _, param in ipairs(params) do
    local holders = core.scope_entry(self.scope, param.name).holders
    self:add(settings, param, writes, not holders or holders >> ms.mesh().pp.rank & 1 == 1)
  end
end

---Every rank calls it.
---@param what string
---@param settings { update: ms.UpdateRule, moments: integer }
---@param params { name: string, lr_mult: number, decay_mult: number }[]
---@param scope ms.Scope
---@param handle any the native optimizer
---@return ms.CompiledRule
function Rule.new(what, settings, params, scope, handle)
  local self, tp = setmetatable({ what = what, scope = core.new_scope(scope), handle = handle }, Rule), ms.mesh().tp
  if ms.world_size() > 1 then -- stages write different parameters, so the ranks compare a program that writes none
    self:build(settings, params, false)
    local hint = "every rank must have the same rule; let nothing in it depend on the rank or the clock"
    core.handshake(0, self.program.handle:hash(), ("building the rule of %s"):format(what), hint)
  end
  self:build(settings, params, true)
  handle:lend(self.scope, MULTIPLIER)
  local request = { feeds = { table.unpack(self.feeds) }, layout = { tp_size = tp.size, tp_rank = tp.rank } }
  self.job = core.compile(self.program.handle, request)
  self.program.handle:close()
  return self
end

---Adds itself to the settings of a step.
---@param hyper table
---@param update integer the number that the update would have
function Rule:join(hyper, update)
  hyper.rule, hyper.rule_scope, hyper.rule_feeds = self.job, self.scope, {}
  for i, value in ipairs { hyper.lr, hyper.weight_decay, update } do
    hyper.rule_feeds[i] = core.tensor(value, "float32")
  end
end

function Rule:close()
  self.job:close()
  self.scope:close()
end

return Rule
