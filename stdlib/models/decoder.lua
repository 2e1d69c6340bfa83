-- The causal transformer that GPT and Llama both are, with a norm before each sublayer.
local ms = require "moonshard.base"
local nn = require "moonshard.nn"
local parts = require "moonshard.models.parts"

---@param o ms.models.Config with every option of a GPT
---@return function model
return function(o)
  local init, output_init = parts.initializers(o)
  local norm, mlp = parts.norm(o), parts.mlp(o, { bias = o.bias, init = init, output_init = output_init })

  return function(batch)
    local tokens, positions, key_start = parts.feeds(o, batch, "tokens", "positions", "key_start")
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
      x = x + parts.positions(o, { init = init })(tokens.shape[2], positions)
    end
    x = ms.dropout(x, o.embedding_dropout or o.dropout)
    for i = 1, o.layers do
      local _ <close> = parts.block(o, i)
      x = x + ms.dropout(nn.attention("attn", norm("norm1", x), o.heads, attention), o.dropout)
      x = x + ms.dropout(nn.mlp("mlp", norm("norm2", x), o.hidden, mlp), o.dropout)
    end
    local logits = parts.head(o, norm("norm", x), { bias = false, init = init })
    return batch.labels and ms.cross_entropy(logits, batch.labels), { logits = logits }
  end
end
