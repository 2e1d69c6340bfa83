-- What the layers share: their checks, and the bodies that a plain layer has in common with its parallel forms.
local ms = require "moonshard.base"
local building = require "moonshard.building"
local check = require "moonshard.check"
local context_parallel = require "moonshard.context_parallel"
local initializers = require "moonshard.initializers"

local common = {}

common.SIZE = { "integer", min = 1 }
common.INIT = initializers.RULE
common.RATE = { "number", 0, min = 0, below = 1 }
common.EPSILON = { "number", 1e-5, above = 0 }

---How messages name a layer: "attention 'block3.attn'".
---@param kind string
---@param name string
---@return string
function common.title(kind, name)
  check.argument(kind, "name", name, "string")
  return ("%s '%s'"):format(kind, ms.scoped_name(name))
end

---The last dimension of a layer's input, which must hold floats.
---@param title string
---@param x ms.Value
---@return integer
function common.width(title, x)
  check.argument(title, "x", x, "value")
  if x.ndim == 0 then
    check.fail("%s: x is a scalar; reshape it to [..., features]", title)
  elseif not check.FLOATS[x.dtype] then
    check.fail("%s: x is %s, not a float type; cast it, or look ids up with nn.embedding", title, x.dtype)
  end
  return x.shape[x.ndim]
end

---How many ranks share each layer.
---@return integer
function common.tp_size()
  local model = building.frame.model
  return model and model.tp_size or ms.mesh().tp.size
end

---A placement that splits one axis over tp, in multiples of `unit`.
---@param title string
---@param what string the axis, in words
---@param size integer
---@param axis integer
---@param unit integer
---@return table
local function split(title, what, size, axis, unit)
  local ranks = common.tp_size()
  if size % unit ~= 0 then
    check.fail("%s: %d %s are not a multiple of unit = %d; change either", title, size, what, unit)
  elseif size // unit < ranks then
    check.fail("%s: %d %s cannot be split over tp = %d; use tp = %d or less", title, size, what, ranks, size // unit)
  end
  return { tp = ms.split(axis, unit) }
end

---Sums the ranks' parts of a result. Under sequence parallelism each keeps only its own positions.
---@param y ms.Value [batch, length, ...], or with no sequence
---@return ms.Value
local function finish_sum(y)
  return ms.place(y, { tp = building.is_sequence_parallel() and y.ndim >= 3 and ms.split(2) or "replicated" })
end
common.finish_sum = finish_sum

---The middle of an MLP: GELU by default, or SwiGLU with a gate.
---@param up ms.Value
---@param gate? ms.Value|false
---@param activation? function
---@return ms.Value
function common.activate(up, gate, activation)
  if not gate then
    return (activation or ms.gelu)(up)
  end
  return activation and activation(gate) * up or ms.swiglu(gate, up)
end

---The caller's handle if there is one, else a new parameter.
---@param title string
---@param name string
---@param handle ms.Value|boolean|nil
---@param shape integer[]
---@param options table for ms.param
---@return ms.Value
function common.parameter(title, name, handle, shape, options)
  if handle == nil or handle == true then
    return ms.param(name, shape, options)
  end
  ---@cast handle ms.Value
  local given, needed = check.shape_text(handle.shape), check.shape_text(shape)
  if given ~= needed then
    check.fail("%s: the given %s is %s, but this layer's is %s; pass one of that shape", title, name, given, needed)
  end
  return handle
end

---Refuses all but [batch, length, width] floats.
---@param title string
---@param x ms.Value
---@return integer rows
---@return integer length
---@return integer width
function common.sequence(title, x)
  local width = common.width(title, x)
  if x.ndim ~= 3 then
    check.fail("%s: x is %s; give [batch, length, width]", title, check.shape_text(x.shape))
  end
  return x.shape[1], x.shape[2], width
end

---A norm's input and its weight, which starts at 1 unless it is zero-centered.
---@param title string
---@param x ms.Value
---@param options { weight?: ms.Value, dtype?: string, zero_centered?: boolean, unit?: integer }
---@return ms.Value x
---@return ms.Value weight
function common.norm_operands(title, x, options)
  local shape = { common.width(title, x) }
  local weight = common.parameter(title, "weight", options.weight, shape, {
    init = options.zero_centered and 0 or 1,
    dtype = options.dtype,
    placement = options.unit and split(title, "features", shape[1], 1, options.unit),
  })
  return weight.dtype == "float32" and x or ms.cast(x, weight.dtype), weight -- float32 serves an input of any type
end

---@class ms.nn.LinearOptions
---@field init? number|ms.Tensor|function for the weight; the bias starts at 0
---@field weight? ms.Value an existing [outputs, inputs] parameter to use
---@field bias? boolean|ms.Value false for none, or an existing parameter
---@field dtype? string of the parameters; the trainer's by default. An existing weight is cast to it
---@field unit? integer tp splits in multiples of this, such as a head

local LINEAR = {
  init = common.INIT,
  weight = { "value" },
  bias = { "boolean|value", true },
  dtype = { "dtype" },
  unit = { "integer", 1, min = 1 },
}

---x Wᵀ + b.
---@param kind string
---@param axis? 1|2 the axis of W that tp splits
---@param name string
---@param x ms.Value
---@param outputs integer
---@param given? ms.nn.LinearOptions
---@return ms.Value
function common.linear(kind, axis, name, x, outputs, given)
  local title = common.title(kind, name)
  local options = check.options(title, given, LINEAR)
  check.argument(title, "outputs", outputs, common.SIZE)
  local shape = { outputs, common.width(title, x) }
  local placement = axis and split(title, axis == 1 and "outputs" or "inputs", shape[axis], axis, options.unit)

  local _ <close> = ms.name_scope(name)
  local weight = common.parameter(title, "weight", options.weight, shape, {
    init = options.init,
    dtype = options.dtype,
    placement = placement,
  })
  local dtype = options.dtype or weight.dtype
  local y = ms.matmul(ms.cast(x, dtype), ms.cast(weight, dtype), { transpose_y = true })
  if building.frame.adapters then
    y = building.frame.adapters:linear(y, x, weight)
  end
  if axis == 2 then
    y = finish_sum(y)
  end
  if not options.bias then
    return y
  end
  local bias_options = { init = 0, dtype = dtype, placement = axis == 1 and placement or nil }
  return y + common.parameter(title, "bias", options.bias, { outputs }, bias_options)
end

---@class ms.nn.EmbeddingOptions
---@field init? number|ms.Tensor|function normal with deviation 0.02 by default
---@field weight? ms.Value an existing [count, width] parameter to use
---@field dtype? string

local EMBEDDING = { init = common.INIT, weight = { "value" }, dtype = { "dtype" } }

---Rows of a [count, width] table. Ids of [batch, length, ...] are where cp begins to split positions.
---@param kind string
---@param parallel boolean whether tp splits the rows
---@param name string
---@param ids ms.Value
---@param count integer
---@param width integer
---@param given? ms.nn.EmbeddingOptions
---@return ms.Value
function common.embedding(kind, parallel, name, ids, count, width, given)
  local title = common.title(kind, name)
  local options = check.options(title, given, EMBEDDING)
  check.argument(title, "ids", ids, "value")
  check.argument(title, "count", count, common.SIZE)
  check.argument(title, "width", width, common.SIZE)

  local _ <close> = ms.name_scope(name)
  local weight = common.parameter(title, "weight", options.weight, { count, width }, {
    init = options.init or ms.initializers.normal { std = 0.02 },
    dtype = options.dtype,
    placement = parallel and split(title, "rows", count, 1, 1) or nil,
  })
  if check.is_variable(ids) and ids.ndim > 1 then
    ids = context_parallel.split(ids, 2)
  end
  local rows = ms.embedding(weight, ids)
  if building.frame.adapters then
    rows = building.frame.adapters:embedding(rows, ids, weight)
  end
  return parallel and finish_sum(rows) or rows
end

return common
