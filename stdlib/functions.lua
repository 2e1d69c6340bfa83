-- The functions over tensors and variables. Each is also a method of its first operand.
local axes_of = require "moonshard.check_axes"
local building = require "moonshard.building"
local check = require "moonshard.check"
local context_parallel = require "moonshard.context_parallel"
local core = require "moonshard.core"
local ops = require "moonshard.ops"
local rotary = require "moonshard.rotary"

local apply, apply_as, FLOATS = ops.apply, ops.apply_as, check.FLOATS
local known_size, rank_of, resolve_axis = axes_of.known_size, axes_of.rank, axes_of.resolve

local functions = {}

---The size of one axis.
---@param x ms.Value
---@param axis integer
---@return integer
function functions.size(x, axis)
  return known_size("size", x, resolve_axis("size", x, axis))
end

---The number of elements.
---@param x ms.Value
---@return integer
function functions.numel(x)
  local count = 1
  for axis = 1, rank_of("numel", x) do
    count = count * known_size("numel", x, axis)
  end
  return count
end

-- Element-wise ---------------------------------------------------------------------------------------------------

local UNARY = "abs sign floor exp log sqrt rsqrt sin cos tanh sigmoid erf relu silu softplus logical_not"
for name in UNARY:gmatch "%S+" do
  ---The element-wise function of that name.
  ---@param x ms.Value
  ---@return ms.Value
  functions[name] = function(x)
    return apply(name, { x })
  end
end

---Gives x itself, but passes no gradient back.
---@param x ms.Value
---@return ms.Value
function functions.detach(x)
  return apply("detach", { x })
end

for name in ("div pow floor_div mod maximum minimum eq ne lt le gt ge logical_and logical_or"):gmatch "%S+" do
  ---The element-wise function of that name. Shapes broadcast, and comparisons give bools.
  ---@param x ms.Operand
  ---@param y ms.Operand
  ---@return ms.Value
  functions[name] = function(x, y)
    return apply(name, { x, y })
  end
end

---Element-wise exclusive or.
---@param x ms.Value bool
---@param y ms.Value bool
---@return ms.Value
function functions.logical_xor(x, y)
  local what = "logical_xor"
  return apply_as(what, "ne", { apply_as(what, "logical_not", { x }), apply_as(what, "logical_not", { y }) })
end

---Whether one `scale` op can stand for arithmetic between these two, with no constant in memory.
---@param x any
---@param number any
local function scales(x, number)
  return type(number) == "number" and check.is_value(x) and FLOATS[x.dtype]
end

---x + y. Shapes broadcast.
---@param x ms.Operand
---@param y ms.Operand
---@return ms.Value
function functions.add(x, y)
  if scales(y, x) then
    x, y = y, x
  end
  return scales(x, y) and apply_as("add", "scale", { x }, { offset = y }) or apply("add", { x, y })
end

---x - y. Shapes broadcast.
---@param x ms.Operand
---@param y ms.Operand
---@return ms.Value
function functions.sub(x, y)
  if scales(y, x) then
    return apply_as("sub", "scale", { y }, { scale = -1, offset = x })
  end
  return scales(x, y) and apply_as("sub", "scale", { x }, { offset = -(y + 0.0) }) or apply("sub", { x, y })
end

---x * y, element by element. Shapes broadcast.
---@param x ms.Operand
---@param y ms.Operand
---@return ms.Value
function functions.mul(x, y)
  if scales(y, x) then
    x, y = y, x
  end
  return scales(x, y) and apply_as("mul", "scale", { x }, { scale = y }) or apply("mul", { x, y })
end

---The negative of x.
---@param x ms.Operand
---@return ms.Value
function functions.neg(x)
  return functions.mul(x, -1)
end

---x * x.
---@param x ms.Operand
---@return ms.Value
function functions.square(x)
  return apply_as("square", "mul", { x, x })
end

---`yes` where `condition` holds, else `no`.
---@param condition ms.Value bool
---@param yes ms.Operand
---@param no ms.Operand
---@return ms.Value
function functions.where(condition, yes, no)
  return apply("where", { condition, yes, no })
end

---x where it is positive, else slope * x.
---@param x ms.Value
---@param slope? number 0.01 by default
---@return ms.Value
function functions.leaky_relu(x, slope)
  return apply_as("leaky_relu", "relu", { x }, { slope = slope or 0.01 })
end

---The tanh form, unless `exact`.
---@param x ms.Value
---@param options? { exact: boolean? }
---@return ms.Value
function functions.gelu(x, options)
  return apply("gelu", { x }, check.options("gelu", options, { exact = { "boolean" } }))
end

---silu(gate) * up, in one pass.
---@param gate ms.Value
---@param up ms.Value like gate
---@return ms.Value
function functions.swiglu(gate, up)
  return apply("swiglu", { gate, up })
end

---Limits each element to [min, max].
---@param x ms.Value
---@param min? number
---@param max? number
---@return ms.Value
function functions.clamp(x, min, max)
  return apply("clamp", { x }, { min = min, max = max })
end

---`x` itself if it has that dtype.
---@param x ms.Value
---@param dtype string
---@return ms.Value
function functions.cast(x, dtype)
  check.argument("cast", "the dtype", dtype, "dtype")
  return check.is_value(x) and x.dtype == dtype and x or apply("cast", { x }, { dtype = dtype })
end

-- Reductions -----------------------------------------------------------------------------------------------------

local REDUCE = { keepdim = { "boolean" } }

for name, suffix in pairs { sum = "sum", mean = "mean", max = "max", min = "min", prod = "product" } do
  ---The reduction of that name.
  ---@param x ms.Value
  ---@param axes? integer|integer[] all by default
  ---@param options? { keepdim: boolean? }
  ---@return ms.Value
  functions[name] = function(x, axes, options)
    if check.is_value(axes) then
      check.fail("%s reduces along axes; for two values element-wise, use maximum, minimum or an operator", name)
    end
    local attrs = check.options(name, options, REDUCE)
    attrs.axes = axes
    return apply_as(name, "reduce_" .. suffix, { x }, attrs)
  end
end

for _, name in ipairs { "argmax", "argmin" } do
  ---Where along an axis the largest or smallest element is, from 0.
  ---@param x ms.Value
  ---@param axis? integer the last by default
  ---@param options? { keepdim: boolean? }
  ---@return ms.Value
  functions[name] = function(x, axis, options)
    local attrs = check.options(name, options, REDUCE)
    attrs.axis = axis
    return apply(name, { x }, attrs)
  end
end

---The Euclidean norm, in float32.
---@param x ms.Value
---@param axes? integer|integer[] all by default
---@param options? { keepdim: boolean? }
---@return ms.Value
function functions.norm(x, axes, options)
  return functions.sqrt(functions.sum(functions.square(functions.cast(x, "float32")), axes, options))
end

for _, name in ipairs { "softmax", "log_softmax" } do
  ---The softmax along an axis, or its logarithm.
  ---@param x ms.Value
  ---@param axis? integer the last by default
  ---@return ms.Value
  functions[name] = function(x, axis)
    return apply(name, { x }, { axis = axis })
  end
end

-- Shapes ---------------------------------------------------------------------------------------------------------

---The same elements in another shape.
---@param x ms.Value
---@param shape integer[] one size may be -1
---@return ms.Value
function functions.reshape(x, shape)
  return apply("reshape", { x }, { shape = shape })
end

---Broadcasts to a shape.
---@param x ms.Value
---@param shape integer[]
---@return ms.Value
function functions.expand(x, shape)
  return apply("expand", { x }, { shape = shape })
end

---Reorders the axes.
---@param x ms.Value
---@param axes integer[] the result's axis i is axis `axes[i]` of x
---@return ms.Value
function functions.permute(x, axes)
  return apply_as("permute", "transpose", { x }, { axes = check.argument("permute", "the axes", axes, "table") })
end

---Swaps two axes, by default the last two.
---@param x ms.Value
---@param a? integer
---@param b? integer
---@return ms.Value
function functions.transpose(x, a, b)
  if a == nil and b == nil then
    return apply("transpose", { x })
  end
  local axes = {}
  for axis = 1, rank_of("transpose", x) do
    axes[axis] = axis
  end
  a, b = resolve_axis("transpose", x, a), resolve_axis("transpose", x, b)
  axes[a], axes[b] = b, a
  return apply("transpose", { x }, { axes = axes })
end

---From `first` to `last` inclusive, as in string.sub.
---@param x ms.Value
---@param axis integer
---@param first? integer
---@param last? integer
---@param step? integer
---@return ms.Value
function functions.slice(x, axis, first, last, step)
  check.argument("slice", "the axis", axis, "integer")
  return apply("slice", { x }, { axis = axis, first = first, last = last, step = step })
end

---out[i] = x[i - by] along an axis, with zeros where that lies outside.
---@param x ms.Value
---@param axis integer
---@param by? integer 1 by default
---@return ms.Value
function functions.shift(x, axis, by)
  check.argument("shift", "the axis", axis, "integer")
  return apply("shift", { x }, { axis = axis, by = by })
end

---Joins values along an axis.
---@param values ms.Value[]
---@param axis? integer the first by default
---@return ms.Value
function functions.concat(values, axis)
  return apply("concat", { x = check.argument("concat", "the values", values, "table") }, { axis = axis })
end

---Picks elements along an axis. `index` has the shape of x along the others, and counts from 0.
---@param x ms.Value
---@param index ms.Value
---@param axis? integer the last by default
---@return ms.Value
function functions.gather(x, index, axis)
  if check.is_value(axis) then
    check.fail "gather: the index comes before the axis, as in ms.gather(x, index, axis)"
  end
  return apply("gather", { x, index }, { axis = axis })
end

-- Layers' arithmetic ---------------------------------------------------------------------------------------------

local MATMUL = { transpose_x = { "boolean" }, transpose_y = { "boolean" } }

---Expands the dimensions before the last two to those that both broadcast to, since the op wants them equal.
---@param x ms.Value
---@param y ms.Value
---@return ms.Value x
---@return ms.Value y
local function broadcast_batches(x, y)
  local pair, ndim = { x, y }, math.max(x.ndim, y.ndim)
  for i, own in ipairs { x, y } do
    local have, other, shape, differs = own.shape, (i == 1 and y or x).shape, {}, own.ndim < ndim
    for back = 0, ndim - 1 do
      local size = have[#have - back] or 1
      shape[ndim - back] = back > 1 and size == 1 and other[#other - back] or size
      differs = differs or shape[ndim - back] ~= size
    end
    pair[i] = differs and functions.expand(own, shape) or own
  end
  return pair[1], pair[2]
end

---`y` may be a vector. The dimensions before the last two broadcast.
---@param x ms.Value
---@param y ms.Value
---@param options? { transpose_x: boolean?, transpose_y: boolean? }
---@return ms.Value
function functions.matmul(x, y, options)
  local attrs = check.options("matmul", options, MATMUL)
  if check.is_value(x) and check.is_value(y) and (x.ndim or 0) > 2 and (y.ndim or 0) > 2 then
    x, y = broadcast_batches(x, y)
  end
  if not check.is_value(y) or y.ndim ~= 1 then
    return apply("matmul", { x, y }, attrs)
  end
  attrs.transpose_y = nil
  local column = apply("matmul", { x, functions.reshape(y, { y.shape[1], 1 }) }, attrs)
  return functions.reshape(column, table.move(column.shape, 1, column.ndim - 1, 1, {}))
end

---Rows of `weight`. Ids count from 0.
---@param weight ms.Value
---@param ids ms.Value
---@return ms.Value
function functions.embedding(weight, ids)
  return apply("embedding", { weight, ids })
end

local NORM = { epsilon = { "number" } }

---Over the last axis.
---@param x ms.Value
---@param gain? ms.Value
---@param bias? ms.Value
---@param options? { epsilon: number? }
---@return ms.Value
function functions.layer_norm(x, gain, bias, options)
  return (apply("layer_norm", { x, gain, bias }, check.options("layer_norm", options, NORM)))
end

---x / sqrt(mean(x²) + epsilon) * gain, over the last axis.
---@param x ms.Value
---@param gain? ms.Value
---@param options? { epsilon: number? }
---@return ms.Value
function functions.rms_norm(x, gain, options)
  return (apply("rms_norm", { x, gain }, check.options("rms_norm", options, NORM)))
end

local ROTARY_TABLE = {
  theta = { "number", rotary.THETA, above = 0, below = math.huge },
  share = { "number", 1, above = 0, max = 1 },
  scaling = { "table" },
  length = { "integer", min = 1 },
}

---Whether each token's document goes on beyond `most` positions: whether the token that would then have the position
---`most` has it. So a document is judged alike whatever shares its row or its batch.
---@param positions ms.Value float32 [..., length], which count up within a document
---@param most integer
---@return ms.Value bools of that shape
local function goes_beyond(positions, most)
  local length = positions.shape[positions.ndim]
  local places = apply("arange", {}, { count = length, dtype = "float32" })
  local ahead = functions.add(places, functions.clamp(functions.sub(most, positions), 0))
  local index = functions.cast(functions.clamp(ahead, 0, length - 1), "int64")
  return functions.ge(functions.gather(positions, index, -1), most)
end

---The cosines, then the sines, of each position's angles, for `rotary`. `share` is that of the pairs that turn.
---`length` is that of the whole text, where the positions are a piece of it; LongRoPE goes by it.
---@param positions ms.Value [..., length], from 0
---@param size integer of a head
---@param given? { theta: number?, share: number?, scaling: ms.RotaryScaling?, length: integer? }
---@return ms.Value table float32 [..., length, size]
function functions.rotary_table(positions, size, given)
  local options = check.options("rotary_table", given, ROTARY_TABLE)
  local shape = check.argument("rotary_table", "positions", positions, "value").shape
  size = check.argument("rotary_table", "the size", size, { "integer", min = 2 })
  if size % 2 ~= 0 then
    check.fail("rotary_table: rotary embeddings rotate pairs, so the head size must be even, not %d", size)
  end
  options.scaling = rotary.scaling("rotary_table", options.scaling, rotary.pairs(size, options.share))
  local most = rotary.short_context(options.scaling)
  local frequencies, amplitudes = rotary.frequencies(size, options, most and (options.length or 0) > most)
  local rates = core.tensor(frequencies, "float32")
  positions, shape[#shape + 1] = functions.cast(positions, "float32"), 1
  if most and not options.length then
    local long = core.tensor(rotary.frequencies(size, options, true), "float32")
    rates = functions.where(functions.reshape(goes_beyond(positions, most), shape), long, rates)
  end
  local angles = functions.mul(functions.reshape(positions, shape), rates)
  local waves = functions.concat({ functions.cos(angles), functions.sin(angles) }, -1)
  if amplitudes[1] == 1 then
    return waves
  end
  return functions.mul(waves, core.tensor(table.move(amplitudes, 1, size // 2, size // 2 + 1), "float32"))
end

---Turns each pair (i, i + size / 2) of each head by its position's angle.
---@param x ms.Value [..., length, heads * size]
---@param angles ms.Value from `rotary_table`: [length, size], or with all of x's leading axes
---@return ms.Value
function functions.rotary(x, angles)
  return apply("rotary", { x, angles })
end

local RATE = { "number", 0, min = 0, below = 1 }
local DROPOUT = { name = { "string" }, seed = { "integer" } }

---`x` itself at a rate of 0, and in a model that is not training.
---@param x ms.Value
---@param rate number
---@param options? { name: string?, seed: integer? }
---@return ms.Value
function functions.dropout(x, rate, options)
  local attrs = check.options("dropout", options, DROPOUT)
  check.argument("dropout", "x", x, "value")
  attrs.rate = check.argument("dropout", "the rate", rate, RATE)
  attrs.name = attrs.name and building.scoped_name(attrs.name)
  return rate > 0 and building.is_training() and apply("dropout", { x }, attrs) or x
end

local ATTENTION = {
  heads = { "integer", 1 },
  causal = { "boolean" },
  key_start = { "value" },
  key_end = { "value" },
  key_mask = { "value" },
  bias = { "value" },
  distance_bias = { "value" },
  window = { "integer", min = 1 },
  scale = { "number" },
  soft_cap = { "number", above = 0 },
  dropout = RATE,
  name = DROPOUT.name,
  seed = DROPOUT.seed,
}

---@class ms.AttentionOptions
---@field heads? integer
---@field causal? boolean
---@field key_start? ms.Value [..., length] integers: the first key, from 0, that each query sees
---@field key_end? ms.Value likewise, the first that it no longer sees
---@field key_mask? ms.Value [..., key length]: no query sees a key where it is 0 or false, such as padding
---@field bias? ms.Value [..., heads, length, key length], added to the scores; it broadcasts but for its last axis
---@field distance_bias? ms.Value in place of that: its last axis is key - query, from 1 - length to key length - 1
---@field window? integer a query sees only this many keys: up to its own if causal, or else those before key_end
---@field scale? number
---@field soft_cap? number a scaled score s becomes soft_cap * tanh(s / soft_cap), before any bias
---@field dropout? number
---@field name? string
---@field seed? integer

---softmax(scale * q k' + bias) v for each head, without storing the scores.
---@param q ms.Value [..., length, heads * size]
---@param k ms.Value [..., key length, key heads * size]
---@param v ms.Value like k
---@param options? ms.AttentionOptions
---@return ms.Value
function functions.attention(q, k, v, options)
  local attrs = check.options("attention", options, ATTENTION)
  attrs.dropout = building.is_training() and attrs.dropout or 0
  attrs.name = attrs.name and building.scoped_name(attrs.name)
  if attrs.bias and attrs.distance_bias then
    check.fail "attention: bias and distance_bias conflict; give one of them"
  end
  local mask = attrs.key_mask and functions.cast(attrs.key_mask, "bool")
  local inputs = { q, k, v, attrs.key_start, attrs.key_end, mask, attrs.bias or attrs.distance_bias }
  attrs.by_distance = attrs.distance_bias ~= nil
  attrs.key_start, attrs.key_end, attrs.key_mask, attrs.bias, attrs.distance_bias = nil, nil, nil, nil, nil
  return context_parallel.attention(inputs, attrs)
end

local LSTM = { h = { "value" }, c = { "value" }, reset = { "value" }, factors = { "value" }, projection = { "value" } }

---@class ms.LstmOptions
---@field h? ms.Value [batch, width], before the first step; zeros by default
---@field c? ms.Value likewise
---@field reset? ms.Value [batch, length]: where it is not 0, h and c are set to zero before the step
---@field factors? ms.Value [batch, length, width]: an mLSTM's `weight` multiplies factors * (h projection'), not h
---@field projection? ms.Value [width, width]

---An LSTM's steps over a sequence. The gates of each are gates[t] + h weight', in blocks for i, f, g and o.
---@param gates ms.Value [batch, length, 4 * width]: the inputs' share of them
---@param weight ms.Value [4 * width, width]
---@param options? ms.LstmOptions
---@return ms.Value y [batch, length, width], each step's h
---@return ms.Value c float32 [batch, width], after the last step
function functions.lstm(gates, weight, options)
  local o = check.options("lstm", options, LSTM)
  local rows = check.argument("lstm", "gates", gates, "value").shape[1]
  local shape = { rows or 1, check.argument("lstm", "weight", weight, "value").shape[2] or 1 }
  local function start(given, dtype)
    return given and functions.cast(given, dtype) or apply("fill_constant", {}, { shape = shape, dtype = dtype })
  end
  local reset = o.reset and functions.cast(o.reset, "bool")
  local inputs = { gates, weight, start(o.h, gates.dtype), start(o.c, "float32"), reset, o.factors, o.projection }
  local y, c = apply("lstm", inputs)
  return y, c
end

return functions
