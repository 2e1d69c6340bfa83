-- A moving average of the trained weights. It lies on the ranks as they do, in float32, and a program updates it.
local Carried = require "moonshard.engine.carried"
local axes = require "moonshard.engine.axes"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local parameters = require "moonshard.parameters"
local programs = require "moonshard.program"

local EXACT, ROUNDED = "@ema", "@ema_rounded"

---@class ms.Average
---@field updates integer that it covers. At 0 it is the weights, and its tensors may be stale
---@field private decay number
---@field private scope ms.Scope a child of the Trainer's
---@field private arena any
---@field private store ms.ParamStore
---@field private layout table
---@field private specs table<string|integer, ms.ParamSpec> the parameters that it averages, by name and in order
---@field private copy? any the job that starts it at the weights
---@field private blend? any the job that moves it towards them
---@field private shown ms.Scope a child of the Trainer's, in which the averages hide their parameters
---@field private view? ms.Trainer
local Average = {}
Average.__index = Average

---The variable that a model reads in a parameter's place.
---@param spec ms.ParamSpec
---@return string
local function shown_name(spec)
  return spec.name .. (spec.dtype == "float32" and EXACT or ROUNDED)
end

---@param specs ms.ParamSpec[]
---@param blends boolean whether it has a feed: the share of the way to the weights that the average goes
---@return any handle
---@return ms.Variable[] feeds
local function build(specs, blends)
  local program = programs.new()
  program.logical = true
  local frame = { program = program, startup = false, model = false, scope = false, in_layer = false }
  local _ <close> = building.enter("the average of the weights", frame)
  local block, share = program.block, blends and program.handle:create_var("@share", {}, "float32") or nil
  local function declare(name, spec, dtype)
    local variable = block:create_var { name = name, shape = spec.shape, dtype = dtype, persistable = true }
    parameters.store_split(variable, spec)
    return variable
  end
  local function store(target, value)
    block:append_op { type = "cast", inputs = { value }, outputs = { target }, attrs = { dtype = target.dtype } }
  end
  for _, spec in ipairs(specs) do
    local weight, average = declare(spec.name, spec, spec.dtype), declare(spec.name .. EXACT, spec, "float32")
    store(average, share and average + share * (weight - average) or weight)
    if spec.dtype ~= "float32" then
      store(declare(shown_name(spec), spec, spec.dtype), average)
    end
  end
  return program.handle, { share }
end

---An average of no parameters yet.
---@param trainer ms.Trainer
---@return ms.Average
function Average.new(trainer)
  local self = { decay = trainer.options.ema, updates = 0, arena = trainer.arena, store = trainer.store, specs = {} }
  self.scope, self.shown = core.new_scope(trainer.scope), core.new_scope(trainer.scope)
  self.layout = axes.stored(trainer.mesh, trainer.store.sharding)
  return setmetatable(self, Average)
end

---Averages these parameters too. If any is new, all start again from the weights. Every rank calls it.
---@param specs ms.ParamSpec[] that have values
function Average:cover(specs)
  local new, held = {}, {}
  for _, spec in ipairs(specs) do
    if not self.specs[spec.name] then
      new[#new + 1], self.specs[#self.specs + 1], self.specs[spec.name] = spec, spec, spec
    end
  end
  if not new[1] then
    return
  end
  for _, spec in ipairs(self.specs) do
    held[#held + 1] = self.store:holds(spec) and spec or nil
  end
  for name, blends in pairs { copy = false, blend = true } do
    local program <close>, feeds = build(held, blends)
    local _ <close> = self[name]
    self[name] = core.compile(program, { feeds = feeds, layout = self.layout })
  end
  self.updates = 0
  self:catch_up()
  local all <close> = build(new, false)
  for _, spec in ipairs(new) do
    for _, name in ipairs(spec.holders and { spec.name .. EXACT, shown_name(spec) } or {}) do
      core.scope_hold(self.scope, all, name, spec.holders, self.layout.axes)
    end
    core.scope_alias(self.scope, shown_name(spec), self.shown, spec.name)
  end
end

---Until the first update, the average follows whatever sets or loads the weights.
function Average:catch_up()
  if self.updates == 0 and self.copy then
    self.copy:run(self.scope, self.arena, {}, nil, 0)
  end
end

---@private
---@param share number
function Average:move(share)
  self.blend:run(self.scope, self.arena, { core.tensor(share, "float32") }, nil, 0)
end

---Takes in the weights of an update. Those of k updates ago count decay^k, and the initial ones not at all.
function Average:advance()
  self:catch_up()
  self.updates = self.updates + 1
  if self.updates > 1 then
    self:move((1 - self.decay) / (1 - self.decay ^ self.updates))
  end
end

---Where this rank has a parameter's average, if it has one.
---@param name string
---@return table? part
function Average:part(name)
  return self.specs[name] and { scope = self.scope, name = name .. EXACT } or nil
end

---Starts again from the weights, and then takes what `fill` has.
---@param updates integer that the filled averages cover
---@param fill fun(part: table, name: string): any
function Average:restore(updates, fill)
  self.updates = 0
  self:catch_up()
  if updates > 0 and self.specs[1] then
    for _, spec in ipairs(self.specs) do
      fill(self:part(spec.name) --[[@as table]], spec.name)
    end
    self.updates = updates
    self:move(0) -- for the rounded copies
  end
end

local HIDDEN = { optimizer = true, average = true }
local REFUSED = "step diagnose set set_param set_state set_model save load averaged"

---The Trainer as it would be with the averages for weights, and without an optimizer. It shares all else.
---@param trainer ms.Trainer
---@return ms.Trainer
function Average:as_trainer(trainer)
  self:catch_up()
  if self.view then
    return self.view
  end
  local view = { original = trainer, scope = self.shown, carried = {}, close = function() end }
  view.options = setmetatable({ optimizer = false, ema = false }, { __index = trainer.options })
  for use in pairs(trainer.carried) do
    view.carried[use] = Carried.new(self.shown, trainer.mesh)
  end
  for name in REFUSED:gmatch "%S+" do
    view[name] = function()
      check.fail("%s: the averaged weights can only be read; call this on the Trainer that they come from", name)
    end
  end
  self.view = setmetatable(view, {
    __name = "ms.Trainer",
    __close = view.close,
    __index = function(_, key)
      if not HIDDEN[key] then
        return trainer[key]
      end
    end,
  })
  return self.view
end

function Average:close()
  if self.view then
    self.view.closed = true
    for _, carried in pairs(self.view.carried) do
      carried:close()
    end
  end
  for _, job in ipairs { self.copy, self.blend } do
    job:close()
  end
  self.shown:close()
  self.scope:close()
end

return Average
