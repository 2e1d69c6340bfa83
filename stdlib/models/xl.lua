-- GPT-2 with Transformer-XL's memory and relative encoding. Each layer remembers its inputs from the batches before.
local ms = require "moonshard.base"
local nn = require "moonshard.nn"
local parts = require "moonshard.models.parts"

---The first key of each query: the memory has to have been filled, a reset hides what came before it, and no query sees
---more than `context` keys.
---@param o ms.models.Config
---@param tokens ms.Value [batch, length]
---@param reset? ms.Value likewise
---@return ms.Value key_start [batch, length], counting from the start of the memory
local function first_keys(o, tokens, reset)
  local rows, length = table.unpack(tokens.shape)
  local filled, keep = ms.state("filled", { rows, 1 }, { dtype = "int64" })
  local place = ms.arange(length, { start = o.memory })
  local first = (o.memory - filled):expand(tokens.shape)
  if reset then
    local so_far = reset:ne(0):reshape { rows, 1, length } & place:le(place:reshape { length, 1 })
    first = ms.maximum(first, ms.where(so_far, place, 0):max(3))
  end
  keep((o.memory + length - first:slice(2, length)):clamp(0, o.memory))
  return ms.maximum(first, place - (o.context - 1))
end

---@param o ms.models.Config
---@return function model
return function(o)
  local init, output_init = parts.initializers(o)
  local norm, mlp = parts.norm(o), parts.mlp(o, { init = init, output_init = output_init })

  return function(batch)
    local tokens, reset, key_start = parts.feeds(o, batch, "tokens", "reset", "key_start")
    local length, attention = tokens.shape[2], { causal = true, head_size = o.head_size, dropout = o.attention_dropout }
    attention.init, attention.output_init, attention.key_start = init, output_init, first_keys(o, tokens, reset)
    attention.key_start = key_start and ms.maximum(attention.key_start, key_start + o.memory) or attention.key_start
    local x = nn.vocab_embedding("tokens", tokens, o.vocabulary, o.width, { init = init })
    if o.positions == "relative" then
      local options = { head_size = o.head_size, dropout = o.dropout }
      attention.relative = nn.relative_encoding("relative", o.heads, o.memory + length, o.width, options)
    else
      x = x + parts.positions(o, { init = init })(length)
    end
    x = ms.dropout(x, o.dropout)
    for i = 1, o.layers do
      local _ <close> = parts.block(o, i)
      attention.keys = norm("norm1", nn.memory("memory", x, o.memory))
      x = x + ms.dropout(nn.attention("attn", attention.keys:slice(2, -length), o.heads, attention), o.dropout)
      x = x + ms.dropout(nn.mlp("mlp", norm("norm2", x), o.hidden, mlp), o.dropout)
    end
    local logits = parts.head(o, norm("norm", x), { bias = false, init = init })
    return batch.labels and ms.cross_entropy(logits, batch.labels), { logits = logits }
  end
end
