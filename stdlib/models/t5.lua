-- T5, an encoder and a decoder with a norm before each sublayer. The original form has RMS norms, no biases, and a
-- learned bias by distance on unscaled scores. Megatron's is made of GPT-2's parts.
local ms = require "moonshard.base"
local building = require "moonshard.building"
local nn = require "moonshard.nn"
local parts = require "moonshard.models.parts"
local tables = require "moonshard.tables"

---The options of its layers. In the original form each weight's deviation follows from its inputs.
---@param o ms.models.Config
---@return table tokens
---@return table attention
---@return table mlp
local function layer_options(o)
  local attention = { head_size = o.head_size, dropout = o.attention_dropout }
  if o.form == "megatron" then
    attention.init, attention.output_init = parts.initializers(o)
    return { init = attention.init }, attention, { init = attention.init, output_init = attention.output_init }
  end
  local function over(inputs)
    return ms.initializers.normal { std = inputs ^ -0.5 }
  end
  attention.scale, attention.bias, attention.init = 1, false, over(o.width)
  attention.query_init, attention.output_init = over(o.width * o.head_size), over(o.heads * o.head_size)
  local mlp = { bias = false, dropout = o.dropout, init = over(o.width), output_init = over(o.hidden) }
  return { init = over(1) }, attention, mlp
end

---What nn.attention computes, for a decoder that is fed only its newest tokens. Only the causal one keeps anything.
---@param name string
---@param x ms.Value [batch, length, width]
---@param heads integer
---@param options ms.nn.AttentionOptions whose `distance_bias` spans the cache
---@return ms.Value
local function cached_attention(name, x, heads, options)
  local _ <close> = ms.name_scope(name)
  local size, positions = options.head_size, options.positions --[[@as ms.Variable]]
  local function project(part, from)
    local y = nn.column_linear(part, from, heads * size, { bias = options.bias, unit = size })
    return options.causal and part ~= "query" and ms.remember(part, y, positions, { unit = size }) or y
  end
  local q, k, v = project("query", x), project("key", options.keys or x), project("value", options.keys or x)
  local mixing = { heads = heads, scale = options.scale, key_mask = options.key_mask }
  if not options.causal then
    mixing.distance_bias = options.distance_bias
  elseif options.distance_bias then
    local capacity = k.shape[2]
    local ahead = ms.arange(capacity, { dtype = "int64" }) - positions:reshape { x.shape[1], x.shape[2], 1 }
    local by_distance = options.distance_bias:reshape({ heads, 2 * capacity - 1 }):transpose(1, 2)
    mixing.bias = ms.embedding(by_distance, ahead + (capacity - 1)):permute { 1, 4, 2, 3 }
  end
  mixing.key_end = options.causal and positions + 1 or nil
  return nn.row_linear("out", ms.attention(q, k, v, mixing), x.shape[3], { bias = options.bias, unit = size })
end

---@param o ms.models.Config
---@return function model
return function(o)
  local original, norm, table_options, attention, mlp = o.form == "original", parts.norm(o), layer_options(o)
  parts.mlp(o, mlp)

  local function attend(name, x, own)
    local layer = ms.is_caching() and cached_attention or nn.attention
    return ms.dropout(layer(name, x, o.heads, tables.merged(own, attention)), o.dropout)
  end

  local function mark(name, i)
    local place = name == "decoder" and o.layers + i or i
    local split = name == "decoder" and i == 1 and o.decoder_stage or nil
    return ms.layer(name .. i, { stage = split or o.layers_per_stage and (place - 1) // o.layers_per_stage })
  end

  ---`embed` runs in the first layer, so that a pipeline keeps the two together.
  local function stack(name, layers, length, embed, own, cross)
    if original then
      local buckets = { causal = own.causal, buckets = o.buckets, max_distance = o.max_distance, init = attention.init }
      own.distance_bias = nn.relative_bias(name .. "_distances", o.heads, length, buckets)
    end
    local x
    for i = 1, layers do
      local _ <close> = mark(name, i)
      x = x or ms.dropout(embed(), o.dropout)
      x = x + attend("attn", norm("norm1", x), own)
      x = cross and x + attend("cross", norm("cross_norm", x), cross) or x
      x = x + ms.dropout(nn.mlp("mlp", norm("norm2", x), o.hidden, mlp), o.dropout)
    end
    return ms.dropout(norm(name .. "_norm", x), original and o.dropout or 0)
  end

  return function(batch)
    local tokens, mask = parts.feeds(o, batch, "tokens", "mask")
    local x = nn.vocab_embedding("tokens", tokens, o.vocabulary, o.width, table_options)
    local positions = not original and parts.positions(o, table_options)
    local function placed(rows, places)
      return positions and rows + positions(rows.shape[2], places) or rows
    end
    local encoded = stack("encoder", o.layers, tokens.shape[2], function()
      return placed(x)
    end, { key_mask = mask })

    local targets, places = parts.feeds(o, batch, "decoder_tokens", "positions")
    local keys = rawget(batch, "encoded") or encoded -- with that feed, `predict` has no need to run the encoder
    local length = ms.is_caching() and building.frame.model.capacity or targets.shape[2]
    local y = stack("decoder", o.decoder_layers, length, function()
      local shared = { weight = ms.get_param "tokens.weight" }
      return placed(nn.vocab_embedding("tokens", targets, o.vocabulary, o.width, shared), places)
    end, { causal = true, positions = places }, { keys = keys, key_mask = mask })
    y = original and o.tied and y * o.width ^ -0.5 or y
    local logits = parts.head(o, y, { bias = not original, init = attention.init })
    return batch.labels and ms.cross_entropy(logits, batch.labels), { logits = logits, encoded = encoded }
  end
end
