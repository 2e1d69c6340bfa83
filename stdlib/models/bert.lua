-- BERT. The original form normalises after the embeddings and after each residual sum; Megatron's does before each
-- sublayer and at the end.
local ms = require "moonshard.base"
local nn = require "moonshard.nn"
local parts = require "moonshard.models.parts"

---@param o ms.models.Config
---@return function model
return function(o)
  local pre_norm, init, output_init = o.form == "megatron", parts.initializers(o)
  output_init = pre_norm and output_init or init
  local norm = parts.norm(o, o.fp32_layernorm and "float32" or nil)
  local mlp = parts.mlp(o, { init = init, output_init = output_init })
  local tables = { init = init, dtype = o.fp32_embedding and "float32" or nil }
  local type_table = { init = init, dtype = o.fp32_tokentypes and "float32" or tables.dtype }

  local function residual(name, x, sublayer)
    local sum = x + ms.dropout(sublayer(pre_norm and norm(name, x) or x), o.dropout)
    return pre_norm and sum or norm(name, sum)
  end

  local function embed(tokens, types)
    local x = nn.vocab_embedding("tokens", tokens, o.vocabulary, o.width, tables)
    if o.types > 0 then
      x = x + nn.embedding("types", types or tokens * 0, o.types, o.width, type_table)
    end
    x = x + parts.positions(o, tables)(tokens.shape[2])
    return ms.dropout((pre_norm and x or norm("norm", x)):cast(ms.compute_dtype()), o.dropout)
  end

  return function(batch)
    local tokens, types, mask = parts.feeds(o, batch, "tokens", "types", "mask")
    local attention = { head_size = o.head_size, key_mask = mask, dropout = o.attention_dropout }
    attention.init, attention.output_init = init, output_init
    local x = embed(tokens, types)
    for i = 1, o.layers do
      local _ <close> = parts.block(o, i)
      x = residual("norm1", x, function(h)
        return nn.attention("attn", h, o.heads, attention)
      end)
      x = residual("norm2", x, function(h)
        return nn.mlp("mlp", h, o.hidden, mlp)
      end)
    end
    local out, loss = { hidden = pre_norm and norm("norm", x) or x }, nil
    if o.masked_lm then
      local activate = parts.ACTIVATIONS[o.head_activation or o.activation].activation --[[@as function]]
      local h = norm("transform_norm", activate(nn.linear("transform", out.hidden, o.width, { init = init })))
      out.logits = parts.head(o, h, { init = init })
      out.lm_loss = batch.labels and ms.cross_entropy(out.logits, batch.labels)
      loss = out.lm_loss
    end
    if o.pooler then
      local first = out.hidden:slice(2, 1, 1):reshape { tokens.shape[1], o.width }
      out.pooled = ms.tanh(nn.linear("pooler", first, o.width, { init = init }))
    end
    if o.next_sentence then
      out.next_logits = nn.linear("next", out.pooled, 2, { init = init })
      out.next_loss = rawget(batch, "next_labels") and ms.cross_entropy(out.next_logits, batch.next_labels)
      loss = loss and out.next_loss and loss + out.next_loss or loss or out.next_loss
    end
    return loss, out
  end
end
