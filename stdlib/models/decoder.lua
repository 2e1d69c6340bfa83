-- The causal transformer that GPT and Llama both are, with a norm before each sublayer.
local ms = require "moonshard"
local check = require "moonshard.check"
local nn = require "moonshard.nn"

local decoder = {}

---The options of nn.mlp for each activation.
---@type table<string, { activation?: function, gated?: boolean }>
decoder.ACTIVATIONS = {
  gelu = {},
  gelu_exact = {
    activation = function(x)
      return ms.gelu(x, { exact = true })
    end,
  },
  relu = { activation = ms.relu },
  swiglu = { gated = true },
}

---@param o ms.models.Config
---@param batch table
---@return ms.Value tokens
---@return ms.Value? positions
---@return ms.Value? key_start
local function read_feeds(o, batch)
  local tokens = check.argument(o.family, "batch.tokens", batch.tokens, "value")
  if tokens.ndim ~= 2 or tokens.shape[2] > o.context then
    local message = "%s: batch.tokens is %s; give [batch, length] with a length of at most context = %d"
    check.fail(message, o.family, check.shape_text(tokens.shape), o.context)
  end
  local function optional(name)
    local feed, shape = rawget(batch, name), check.shape_text(tokens.shape) -- raw, so as not to count as lacking
    if feed and (check.shape_text(feed.shape) ~= shape or not feed.dtype:find "^int") then
      local message = "%s: batch.%s is %s%s; give integers of the shape of batch.tokens, %s"
      check.fail(message, o.family, name, feed.dtype, check.shape_text(feed.shape), shape)
    end
    return feed
  end
  return tokens, optional "positions", optional "key_start"
end

---@param o ms.models.Config with every option of a GPT
---@return function model
function decoder.model(o)
  local init = ms.initializers.normal { std = o.init_std }
  -- 2 * layers outputs add up in the residual stream, so each starts smaller.
  local output_init = ms.initializers.normal { std = o.init_std / math.sqrt(2 * o.layers) }
  local mlp = { bias = o.bias, init = init, output_init = output_init }
  mlp.activation, mlp.gated = decoder.ACTIVATIONS[o.activation].activation, decoder.ACTIVATIONS[o.activation].gated

  local function norm(name, x)
    return (o.norm == "rms" and nn.rms_norm or nn.layer_norm)(name, x, { epsilon = o.epsilon })
  end

  local function learned(positions, length)
    local rows = ms.param("positions.weight", { o.context, o.width }, { init = init })
    return positions and ms.embedding(rows, positions) or length < o.context and ms.slice(rows, 1, 1, length) or rows
  end

  return function(batch)
    local tokens, positions, key_start = read_feeds(o, batch)
    local attention = {
      causal = true,
      kv_heads = o.kv_heads,
      head_size = o.head_size,
      positions = positions,
      key_start = key_start,
      dropout = o.attention_dropout,
      bias = o.bias,
      init = init,
      output_init = output_init,
    }
    local x = nn.vocab_embedding("tokens", tokens, o.vocabulary, o.width, { init = init })
    if o.positions == "rotary" then
      local frequencies = { theta = o.rope_theta, scaling = o.rope_scaling }
      attention.rotary = ms.rotary_table(positions or ms.arange(tokens.shape[2]), o.head_size, frequencies)
    else
      x = x + learned(positions, tokens.shape[2])
    end
    x = ms.dropout(x, o.embedding_dropout or o.dropout)
    for i = 1, o.layers do
      local _ <close> = ms.layer("block" .. i, { stage = o.layers_per_stage and (i - 1) // o.layers_per_stage })
      x = x + ms.dropout(nn.attention("attn", norm("norm1", x), o.heads, attention), o.dropout)
      x = x + ms.dropout(nn.mlp("mlp", norm("norm2", x), o.hidden, mlp), o.dropout)
    end
    local head = { weight = o.tied and ms.get_param("tokens.weight") or nil, bias = false, init = init }
    local logits = nn.column_linear("head", norm("norm", x), o.vocabulary, head)
    return batch.labels and ms.cross_entropy(logits, batch.labels), { logits = logits }
  end
end

---The parameters that the model makes, in order, without building it.
---@param o ms.models.Config with every option of a GPT
---@return { name: string, shape: integer[] }[]
function decoder.shapes(o)
  local list = {}
  local function add(name, shape, bias)
    list[#list + 1] = { name = name .. ".weight", shape = shape }
    list[#list + 1] = bias and { name = name .. ".bias", shape = { shape[1] } } or nil
  end
  add("tokens", { o.vocabulary, o.width })
  if o.positions == "learned" then
    add("positions", { o.context, o.width })
  end
  for i = 1, o.layers do
    local block = "block" .. i
    add(block .. ".norm1", { o.width }, o.norm == "layer")
    add(block .. ".attn.query", { o.heads * o.head_size, o.width }, o.bias)
    add(block .. ".attn.key", { o.kv_heads * o.head_size, o.width }, o.bias)
    add(block .. ".attn.value", { o.kv_heads * o.head_size, o.width }, o.bias)
    add(block .. ".attn.out", { o.width, o.heads * o.head_size }, o.bias)
    add(block .. ".norm2", { o.width }, o.norm == "layer")
    if decoder.ACTIVATIONS[o.activation].gated then
      add(block .. ".mlp.gate", { o.hidden, o.width }, o.bias)
    end
    add(block .. ".mlp.up", { o.hidden, o.width }, o.bias)
    add(block .. ".mlp.down", { o.width, o.hidden }, o.bias)
  end
  add("norm", { o.width }, o.norm == "layer")
  if not o.tied then
    add("head", { o.vocabulary, o.width })
  end
  return list
end

return decoder
