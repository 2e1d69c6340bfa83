-- Parameters, and the placements that split them and activations over the mesh.
local building = require "moonshard.building"
local check = require "moonshard.check"
local context_parallel = require "moonshard.context_parallel"
local core = require "moonshard.core"
local initializers = require "moonshard.initializers"
local ops = require "moonshard.ops"
local programs = require "moonshard.program"

local parameters = {}

---@class ms.Split
---@field axis integer
---@field unit integer
local Split = { __name = "ms.Split" }

---Ranks hold slices of this axis, in whole multiples of `unit`. The slices may be uneven.
---@param axis integer from 1, or from -1 at the end
---@param unit? integer
---@return ms.Split
function parameters.split(axis, unit)
  if check.is_value(axis) then
    check.fail "split: ms.split(axis) describes a placement; to cut a tensor, use ms.slice(x, axis, first, last)"
  end
  axis = check.argument("split", "the axis", axis, "integer")
  if axis == 0 then
    check.fail "split: the axis is 0, but dimensions count from 1 (and from -1 at the end)"
  end
  unit = check.argument("split", "the unit", unit or 1, { "integer", min = 1 })
  return setmetatable({ axis = axis, unit = unit }, Split)
end

local PLACEMENT = {
  tp = { "table|string", choices = { "replicated" } },
  dp = { "string", choices = { "replicated" } },
}
local VALUE_PLACEMENT = { tp = PLACEMENT.tp, dp = PLACEMENT.dp, cp = PLACEMENT.tp }
local PARAM_PLACEMENT = { tp = PLACEMENT.tp, dp = PLACEMENT.dp, ep = PLACEMENT.tp }

---@param what string
---@param placement table
---@param over "tp"|"cp"
---@param shape integer[]
---@return integer? axis the one that it splits, from 1
local function split_axis(what, placement, over, shape)
  local split = placement[over]
  if type(split) ~= "table" then
    return nil
  elseif getmetatable(split) ~= Split then
    check.fail("%s: %s must be ms.split(axis) or 'replicated', not %s", what, over, check.describe(split))
  end
  local axis = split.axis < 0 and #shape + 1 + split.axis or split.axis
  if not shape[axis] then
    check.fail("%s: there is no axis %d to split in the shape %s", what, split.axis, check.shape_text(shape))
  elseif shape[axis] % split.unit ~= 0 then
    check.fail("%s: axis %d of %s is not a multiple of the unit %d", what, axis, check.shape_text(shape), split.unit)
  end
  return axis
end

parameters.split_axis = split_axis

---@param value any
---@return boolean
function parameters.is_split(value)
  return getmetatable(value) == Split
end

---The same logical value, laid out as asked. Outside a model it does nothing.
---@param x ms.Value
---@param given { tp: ms.Split|"replicated"?, cp: ms.Split|"replicated"?, dp: "replicated"? }
---@return ms.Value
function parameters.place(x, given)
  check.argument("place", "x", x, "value")
  local placement, shape = check.options("place: placement", given, VALUE_PLACEMENT), x.shape or {}
  local axis, positions = split_axis("place", placement, "tp", shape), split_axis("place", placement, "cp", shape)
  if placement.dp then -- first, since tp may then split the rows
    x = ops.apply("place", { x }, { over = "dp", to = "replicated" })
  end
  if positions then
    x = context_parallel.split(x, positions, placement.cp.unit)
  elseif placement.cp then
    x = context_parallel.gather(x)
  end
  if axis then
    return (ops.apply("place", { x }, { over = "tp", to = "split", axis = axis, unit = placement.tp.unit }))
  end
  return (ops.apply("place", { x }, { over = "tp", to = placement.tp or "keep" }))
end

---What a parameter is, apart from its values.
---@class ms.ParamSpec
---@field name string
---@field shape integer[]
---@field dtype string
---@field trainable boolean
---@field split? integer the axis that tp splits
---@field parts? integer how many units lie along it
---@field experts? integer its first axis has one tensor for each of this many, and ep splits it
---@field shard? integer the axis that shard_parameters splits, within the slice that tp and ep leave
---@field shard_over? string the mesh's axis that does so
---@field layer? integer how many ms.layer marks came before it
---@field holders? integer in a pipeline, a bit for each rank that has it

---@param spec { shape: integer[], dtype: string, split: integer?, parts: integer?, experts: integer? }
---@return string text such as "float32[4, 8] split along axis 1 in 4 units"
function parameters.describe(spec)
  local text = spec.dtype .. check.shape_text(spec.shape) .. (spec.experts and " of experts" or "")
  return spec.split and ("%s split along axis %d in %d units"):format(text, spec.split, spec.parts) or text
end

---Makes a persistable variable lie on the ranks as a parameter does.
---@param variable ms.Variable
---@param like ms.ParamSpec|{ shape: integer[] }
function parameters.store_split(variable, like)
  if like.split then
    core.split_variable(variable, "tp", like.split, like.parts)
  end
  if like.experts then
    core.split_variable(variable, "ep", 1, like.experts)
  end
  if like.shard then
    core.split_variable(variable, like.shard_over, like.shard, like.shape[like.shard])
  end
end

---@param program ms.Program
---@param spec ms.ParamSpec
---@param init? ms.Init
---@return ms.Variable
function parameters.declare(program, spec, init)
  local parameter = program.block:create_parameter {
    name = spec.name,
    shape = spec.shape,
    dtype = spec.dtype,
    trainable = spec.trainable,
    initializer = init,
  }
  parameters.store_split(parameter, spec)
  return parameter
end

---@param what string
---@return ms.Program
local function current_program(what)
  local program = building.frame.program
  if building.frame.filling then
    check.fail("%s: the initializer of '%s' cannot use parameters; give it tensors", what, building.frame.filling)
  elseif not program then
    check.fail("%s: parameters belong to a model or a program; call this in a Trainer's model or a program_guard", what)
  end
  return program --[[@as ms.Program]]
end

---@param what string
---@param old ms.Variable
---@param spec ms.ParamSpec
---@return ms.Variable
local function reuse(what, old, spec)
  local model = building.frame.model
  if not (building.frame.reuse and old.is_parameter) then
    check.fail(
      "%s already exists, from %s; give this one another name, or share it under ms.name_scope(name, { reuse = true })",
      what,
      old.origin
    )
  end
  local was, now = parameters.describe(model and model.params[spec.name] or old), parameters.describe(spec)
  if was ~= now then
    check.fail("%s was created as %s at %s, so it cannot be reused as %s", what, was, old.origin, now)
  end
  return old
end

local PARAM = {
  init = initializers.RULE,
  placement = { "table" },
  dtype = { "dtype" },
  trainable = { "boolean", true },
}

---Takes `ep` out of a parameter's placement.
---@param what string
---@param given? table
---@return table? rest
---@return ms.Split? ep
local function without_experts(what, given)
  local rest = given and check.options(what .. ": placement", given, PARAM_PLACEMENT)
  local split = rest and rest.ep
  if split == nil then
    return given
  end
  rest.ep = nil
  if split ~= "replicated" and (getmetatable(split) ~= Split or split.axis ~= 1 or split.unit ~= 1) then
    check.fail("%s: ep must be ms.split(1) or 'replicated', since the first axis counts the experts", what)
  end
  return rest, split ~= "replicated" and split or nil
end

---Checks the shape and the placement of something that a model stores.
---@param what string
---@param name string
---@param shape integer[]
---@param options { dtype: string?, placement: table?, trainable: boolean? }
---@return ms.ParamSpec
function parameters.specify(what, name, shape, options)
  local dtype = options.dtype or building.compute_dtype()
  local trainable = options.trainable and check.FLOATS[dtype] or false
  local spec = { name = name, shape = {}, dtype = dtype, trainable = trainable }
  for d, size in ipairs(check.argument(what, "the shape", shape, "shape")) do
    spec.shape[d] = check.argument(what, "each size", size, { "integer", min = 1 })
  end
  local placement = check.options(what .. ": placement", options.placement, PLACEMENT)
  local axis = split_axis(what, placement, "tp", spec.shape)
  if building.frame.model and axis then -- each rank of a hand-built program holds what it declares
    spec.split, spec.parts = axis, spec.shape[axis] // placement.tp.unit
  end
  return spec
end

---Makes a parameter in the present name scope.
---@param name string
---@param shape integer[]
---@param given? { init: ms.Init?, placement: { tp: ms.Split?, ep: ms.Split? }?, dtype: string?, trainable: boolean? }
---@return ms.Variable
function parameters.param(name, shape, given)
  building.check_name("param", name)
  name = building.scoped_name(name)
  local what, model = ("param '%s'"):format(name), building.frame.model
  local program, options = current_program(what), check.options(what, given, PARAM)
  local placement, of_experts = without_experts(what, options.placement)
  options.placement = placement
  local spec = parameters.specify(what, name, shape, options)
  if of_experts and (#shape == 0 or spec.split == 1) then
    local message = "%s: ep needs a first axis of experts, which tp does not split; the shape is %s"
    check.fail(message, what, check.shape_text(spec.shape))
  end
  spec.experts = of_experts and model and spec.shape[1] or nil
  local old = program.handle:find_var(name)
  if old then
    return reuse(what, old, spec)
  end
  local init = options.init or initializers.public.xavier { experts = of_experts ~= nil }
  if model then
    return model:add_parameter(spec, init)
  end
  parameters.declare(programs.default_startup_program(), spec, init)
  return parameters.declare(program, spec)
end

---A parameter that has been made. The name is looked up in the present scope, then in each one around it.
---@param name string
---@return ms.Variable
function parameters.get_param(name)
  check.argument("get_param", "the name", name, "string")
  local program, prefix = current_program "get_param", building.scoped_name ""
  local found = program.handle:find_var(prefix .. name)
  while not found and prefix ~= "" do
    prefix = prefix:gsub("[^.]*%.$", "")
    found = program.handle:find_var(prefix .. name)
  end
  if not (found and found.is_parameter) then
    local hint = check.nearest(name, program:all_parameters(), "; make it with ms.param")
    check.fail("get_param: there is no parameter '%s'%s", name, hint)
  end
  return found
end

return parameters
