-- A user's update rule as a program of its own, over the optimizer's buffers. Like a model, it is written for whole
-- tensors, and the passes split it as the parameters are.
local axes = require "moonshard.engine.axes"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local mesh = require "moonshard.mesh"
local ops = require "moonshard.ops"
local parameters = require "moonshard.parameters"
local programs = require "moonshard.program"

---@class ms.RuleInput all that a rule knows of one parameter. Values are float32, and whole
---@field name string
---@field shape integer[]
---@field experts? integer how many tensors its first axis counts, which the rule should treat apart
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
local Rule = {}
Rule.__index = Rule

local FEEDS, MULTIPLIER = { "lr", "scaled_lr", "weight_decay", "step" }, "@multiplier"

---@param program ms.Program
---@param name string
---@param like ms.ParamSpec|{ shape: integer[] }
---@param dtype string
---@return ms.Variable
local function declare(program, name, like, dtype)
  local variable = program.block:create_var { name = name, shape = like.shape, dtype = dtype, persistable = true }
  parameters.store_split(variable, like)
  return variable
end

---The optimizer's buffers that a rule writes: the master if there is one, and the moments.
---@param settings ms.OptimizerSettings
---@param spec ms.ParamSpec
---@return string[] quantities
local function written(settings, spec)
  return { spec.dtype ~= "float32" and "weight" or "", table.unpack({ "moment1", "moment2" }, 1, settings.moments) }
end

---@param settings ms.OptimizerSettings
---@param spec ms.ParamSpec
---@param results table
local function check_results(settings, spec, results)
  local what, shape = settings.what, check.shape_text(spec.shape)
  for i = 1, math.max(results.n, 1) do
    local role, result = i == 1 and "weight" or "moment" .. i - 1, results[i]
    if result ~= nil and i > 1 + settings.moments then
      check.fail("%s: the rule gives a %s, but moments = %d; raise that, up to 2", what, role, settings.moments)
    elseif (i == 1 or result ~= nil) and not check.is_value(result) then
      check.fail("%s: the rule must return the new %s of '%s', not %s", what, role, spec.name, check.describe(result))
    elseif result and check.shape_text(result.shape) ~= shape then
      local message = "%s: the rule gives %s as the %s of '%s'; it must be %s"
      check.fail(message, what, check.shape_text(result.shape), role, spec.name, shape)
    end
  end
end

---Calls the rule for one parameter.
---@param program ms.Program
---@param settings ms.OptimizerSettings
---@param param ms.TrainedParam
---@param stores boolean
local function add(program, settings, param, stores)
  local name, spec, block = param.name, param.spec, program.block
  local stored, targets = declare(program, name, spec, spec.dtype), {}
  for i, quantity in ipairs(written(settings, spec)) do
    targets[i] = quantity == "" and stored or declare(program, name .. "@" .. quantity, spec, "float32")
  end
  local _ <close> = building.name_scope(name)
  local results = table.pack(settings.update {
    name = name,
    shape = { table.unpack(spec.shape) },
    experts = spec.experts,
    weight = targets[1],
    grad = declare(program, name .. "@gradient", spec, "float32") * block:var(MULTIPLIER),
    moment1 = targets[2],
    moment2 = targets[3],
    lr = block:var(param.scaled and "@scaled_lr" or "@lr") * param.lr_mult,
    weight_decay = block:var "@weight_decay" * param.decay_mult,
    step = block:var "@step",
  })
  check_results(settings, spec, results)
  for i = 1, results.n do -- copies, since a result may be a target that is about to change
    results[i] = results[i] and ops.apply("cast", { results[i] }, { dtype = "float32" })
  end
  local function store(target, value)
    if stores and value then
      local attrs = { dtype = target.dtype }
      block:append_op { type = "cast", inputs = { x = value }, outputs = { out = target }, attrs = attrs }
    end
  end
  for i, target in ipairs(targets) do
    store(target, results[i])
  end
  store(stored, stored ~= targets[1] and targets[1])
end

---@param settings ms.OptimizerSettings
---@param params ms.TrainedParam[]
---@param stage? integer the pipeline rank whose parameters it updates; without one, it has them all and writes none
---@return any handle
---@return ms.Variable[] feeds
local function build(settings, params, stage)
  local program, feeds = programs.new(), {}
  program.logical = true
  local frame = { program = program, startup = false, model = false, scope = false, in_layer = false }
  frame.names = { prefix = "", counts = {} }
  local _ <close> = building.enter("the optimizer's rule", frame)
  for i, name in ipairs(FEEDS) do
    feeds[i] = program.handle:create_var("@" .. name, {}, "float32")
  end
  declare(program, MULTIPLIER, { shape = {} }, "float32")
  for _, param in ipairs(params) do
    if not stage or axes.is_held(param.spec, stage) then
      add(program, settings, param, stage ~= nil)
    end
  end
  return program.handle, feeds
end

---The job of one rank.
---@param settings ms.OptimizerSettings
---@param params ms.TrainedParam[]
---@param groups ms.Mesh
---@return any job
function Rule.compile(settings, params, groups)
  local program <close>, feeds = build(settings, params, groups.pp.rank)
  local layout = axes.stored(groups, settings.sharding, settings.reproducible)
  return core.compile(program, { feeds = feeds, layout = layout })
end

---Every rank calls it.
---@param settings ms.OptimizerSettings
---@param params ms.TrainedParam[]
---@param parent ms.Scope
---@param handle any the native optimizer
---@return ms.CompiledRule
function Rule.new(settings, params, parent, handle)
  local groups, scope = mesh.current(), core.new_scope(parent)
  if groups.world.size > 1 then -- stages write different parameters, so the ranks compare a program that writes none
    local program <close> = build(settings, params)
    local hint = "every rank must have the same rule; let nothing in it depend on the rank or the clock"
    core.handshake(0, program:hash(), ("building the rule of %s"):format(settings.what), hint)
  end
  handle:lend(scope, MULTIPLIER)
  for _, param in ipairs(params) do
    for _, quantity in ipairs { "gradient", table.unpack(written(settings, param.spec)) } do
      if quantity ~= "" and axes.is_held(param.spec, groups.pp.rank) then
        handle:lend(scope, param.name .. "@" .. quantity, quantity, param.name)
      end
    end
  end
  return setmetatable({ scope = scope, job = Rule.compile(settings, params, groups) }, Rule)
end

---Adds itself to the settings of a step.
---@param hyper table
---@param update integer the number that the update would have
function Rule:join(hyper, update)
  hyper.rule, hyper.rule_scope, hyper.rule_feeds = self.job, self.scope, {}
  for i, value in ipairs { hyper.lr, hyper.scaled_lr, hyper.weight_decay, update } do
    hyper.rule_feeds[i] = core.tensor(value, "float32")
  end
end

function Rule:close()
  self.job:close()
  self.scope:close()
end

return Rule
