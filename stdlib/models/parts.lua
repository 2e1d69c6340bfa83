-- What the families have in common: their feeds, and the parts of a transformer that its options choose.
local ms = require "moonshard.base"
local building = require "moonshard.building"
local check = require "moonshard.check"
local mixture = require "moonshard.nn.mixture"
local nn = require "moonshard.nn"
local tables = require "moonshard.tables"

local parts = {}

---@param x ms.Value
local function gelu_exact(x)
  return ms.gelu(x, { exact = true })
end

---The options of nn.mlp for each activation.
---@type table<string, { activation?: function, gated?: boolean }>
parts.ACTIVATIONS = {
  gelu = { activation = ms.gelu },
  gelu_exact = { activation = gelu_exact },
  relu = { activation = ms.relu },
  swiglu = { gated = true },
  geglu = { gated = true, activation = ms.gelu },
}

---A feed of ids, and then optional ones of its shape.
---@param o ms.models.Config
---@param batch table
---@param name string
---@param ... string
---@return ms.Value ids [batch, length]
---@return ms.Value? ...
function parts.feeds(o, batch, name, ...)
  local ids, others = check.argument(o.family, "batch." .. name, batch[name], "value"), {}
  local shape = check.shape_text(ids.shape)
  if ids.ndim ~= 2 or ids.shape[2] > (o.context or math.huge) then
    local limit = o.context and (" with a length of at most context = %d"):format(o.context) or ""
    check.fail("%s: batch.%s is %s; give [batch, length]%s", o.family, name, shape, limit)
  end
  for i, other in ipairs { ... } do
    local feed = rawget(batch, other) -- raw, so as not to count as lacking
    local is_flag = feed and feed.dtype == "bool" and (other == "mask" or other == "reset")
    if feed and (check.shape_text(feed.shape) ~= shape or not (is_flag or feed.dtype:find "^int")) then
      local message = "%s: batch.%s is %s%s; give integers of the shape of batch.%s, %s"
      check.fail(message, o.family, other, feed.dtype, check.shape_text(feed.shape), name, shape)
    end
    others[i] = feed
  end
  return ids, table.unpack(others, 1, select("#", ...))
end

---How a pre-norm transformer's weights start. 2 * layers outputs add up in its residual stream, so those are smaller.
---@param o ms.models.Config
---@return ms.Initializer init
---@return ms.Initializer output_init
function parts.initializers(o)
  local normal = ms.initializers.normal
  return normal { std = o.init_std }, normal { std = o.init_std / math.sqrt(2 * o.layers) }
end

---The options of nn.mlp.
---@param o ms.models.Config
---@param options table the others
---@return table options
function parts.mlp(o, options)
  options.activation, options.gated = parts.ACTIVATIONS[o.activation].activation, parts.ACTIVATIONS[o.activation].gated
  return options
end

---@param o ms.models.Config
---@param dtype? string of the parameters
---@return fun(name: string, x: ms.Value): ms.Value
function parts.norm(o, dtype)
  return function(name, x)
    local options = { epsilon = o.epsilon, dtype = dtype, zero_centered = o.zero_centered }
    return (o.norm == "rms" and nn.rms_norm or nn.layer_norm)(name, x, options)
  end
end

---@param layers? integer[]
---@param i integer
---@return boolean
local function lists(layers, i)
  for _, layer in ipairs(layers or {}) do
    if layer == i then
      return true
    end
  end
  return false
end

---Whether the i-th layer, from 1, is a mixture of experts.
---@param o ms.models.Config
---@param i integer
---@return boolean
local function has_experts(o, i)
  return o.experts ~= nil and not lists(o.dense_layers, i)
end

---Which of a decoder's tokens are not padding. Without a mask, that is all up to a row's last scored one.
---@param o ms.models.Config
---@param batch table
---@return ms.Value?
local function real_tokens(o, batch)
  local tokens, mask = parts.feeds(o, batch, "tokens", "mask")
  local labels = rawget(batch, "labels")
  if mask then
    return mask
  elseif o.task then
    return o.padding_id and tokens:ne(o.padding_id)
  elseif labels and check.shape_text(labels.shape) == check.shape_text(tokens.shape) then
    local places = ms.arange(tokens.shape[2])
    return places:le(ms.where(labels:ne(-100), places, -1):max(2, { keepdim = true }))
  end
end

---Makes a decoder's second sublayer: an MLP, or a mixture of them.
---@param o ms.models.Config
---@param batch table
---@param options ms.nn.MlpOptions
---@return fun(name: string, x: ms.Value, i: integer): ms.Value sublayer of the i-th layer
function parts.feed_forward(o, batch, options)
  local dense = parts.mlp(o, options)
  local sparse = tables.merged(dense)
  for name in pairs(mixture.ROUTING) do
    sparse[name] = o[name]
  end
  sparse.score, sparse.mask = o.router_score, o.experts and real_tokens(o, batch)
  return function(name, x, i)
    if has_experts(o, i) then
      return nn.moe(name, x, o.expert_hidden, sparse)
    end
    return nn.mlp(name, x, o.hidden, dense)
  end
end

---The window of the i-th layer, from 1.
---@param o ms.models.Config
---@param i integer
---@return integer?
function parts.window(o, i)
  return not lists(o.full_layers, i) and o.window or nil
end

---Whether rotary positions reach that layer.
---@param o ms.models.Config
---@param i integer
---@return boolean
function parts.turns(o, i)
  return not lists(o.no_rope_layers, i)
end

---@param o ms.models.Config
---@param positions ms.Value
---@param theta number
---@param scaling? ms.RotaryScaling
---@return ms.Value
function parts.rotary_table(o, positions, theta, scaling)
  local length = building.frame.model and building.frame.model.capacity -- a cache's keys must all be turned alike
  local options = { theta = theta, share = o.rope_share, scaling = scaling, length = length }
  return ms.rotary_table(positions, o.head_size, options)
end

---Makes the tables that a decoder's layers share.
---@param o ms.models.Config
---@param length integer
---@param positions? ms.Value
---@param key_start? ms.Value
---@return fun(i: integer): ms.nn.AttentionOptions options those of the i-th layer
function parts.causal_attention(o, length, positions, key_start)
  local init, output_init = parts.initializers(o)
  local places = o.positions == "rotary" and (positions or ms.arange(length))
  local rotary = places and parts.rotary_table(o, places, o.rope_theta, o.rope_scaling) or nil
  local in_window = places and o.window_rope_theta and parts.rotary_table(o, places, o.window_rope_theta) or rotary
  local bias = o.attention_bias or o.attention_bias == nil and o.bias
  return function(i)
    local window = parts.window(o, i)
    return {
      causal = true,
      window = window,
      kv_heads = o.kv_heads,
      head_size = o.head_size,
      qk_norm = o.qk_norm,
      norm = o.qk_norm and { epsilon = o.epsilon, zero_centered = o.zero_centered },
      rotary = parts.turns(o, i) and (window and in_window or rotary) or nil,
      scale = o.query_scalar and o.query_scalar ^ -0.5,
      soft_cap = o.attention_cap,
      positions = positions,
      key_start = key_start,
      dropout = o.attention_dropout,
      bias = bias or o.qkv_bias == true,
      output_bias = bias,
      init = init,
      output_init = output_init,
    }
  end
end

---Makes the table of learned positions.
---@param o ms.models.Config
---@param options table for ms.param
---@return fun(length: integer, positions: ms.Value?): ms.Value rows those of the positions, or else the first ones
function parts.positions(o, options)
  local rows = ms.param("positions.weight", { o.context, o.width }, options)
  return function(length, positions)
    if positions then
      return ms.embedding(rows, positions)
    end
    return length < o.context and ms.slice(rows, 1, 1, length) or rows
  end
end

---The i-th layer, from 1.
---@param o ms.models.Config
---@param i integer
---@return ms.Guard
function parts.block(o, i)
  return ms.layer("block" .. i, { stage = o.layers_per_stage and (i - 1) // o.layers_per_stage })
end

---The logits, from the token table if the model is tied.
---@param o ms.models.Config
---@param x ms.Value
---@param options ms.nn.LinearOptions
---@return ms.Value
function parts.head(o, x, options)
  options.weight, options.dtype = o.tied and ms.get_param "tokens.weight" or nil, ms.compute_dtype()
  return nn.column_linear("head", x, o.vocabulary, options)
end

return parts
