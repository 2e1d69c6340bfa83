-- BERT. The original form normalises after the embeddings and after each residual sum; Megatron's does before each
-- sublayer and at the end. RoBERTa and DistilBERT are the original form with a few settings of their own.
local ms = require "moonshard.base"
local nn = require "moonshard.nn"
local parts = require "moonshard.models.parts"
local tasks = require "moonshard.models.tasks"

---RoBERTa's table has `padding_id` + 1 rows before the first position. Padding takes the last of those, and does not
---count.
---@param o ms.models.Config
---@param tokens ms.Value [batch, length]
---@param options table for ms.param
---@return ms.Value
local function positions(o, tokens, options)
  if not o.padding_id then
    return parts.positions(o, options)(tokens.shape[2])
  end
  local rows = ms.param("positions.weight", { o.context + o.padding_id + 1, o.width }, options)
  local real = tokens:ne(o.padding_id)
  return ms.embedding(rows, ms.where(real, real:cumsum(2), 0) + o.padding_id)
end

---@param hidden ms.Value [batch, length, width]
---@return ms.Value [batch, width]
local function first_token(hidden)
  return hidden:slice(2, 1, 1):reshape { hidden.shape[1], hidden.shape[3] }
end

---The head of the model's task.
---@param o ms.models.Config
---@param batch table
---@param out table the outputs so far, which it adds to
---@param linear ms.nn.LinearOptions
---@return ms.Value? loss
local function task_head(o, batch, out, linear)
  local rate, is_distilled = o.classifier_dropout or o.dropout, o.form == "distilbert"
  if o.task == "span" then
    return tasks.span(batch, ms.dropout(out.hidden, o.span_dropout or 0), out, linear)
  elseif o.task == "token" then
    out.logits = nn.linear("classifier", ms.dropout(out.hidden, is_distilled and o.dropout or rate), #o.labels, linear)
    return batch.labels and ms.cross_entropy(out.logits, batch.labels)
  end
  local x = out.pooled
  if is_distilled then
    x = ms.relu(nn.linear("pre_classifier", first_token(out.hidden), o.width, linear))
  elseif not o.pooler then
    x = ms.tanh(nn.linear("pre_classifier", ms.dropout(first_token(out.hidden), rate), o.width, linear))
  end
  return tasks.sequence(o, batch, ms.dropout(x, rate), out, linear)
end

---@param o ms.models.Config
---@return function model
return function(o)
  local pre_norm, init, output_init = o.form == "megatron", parts.initializers(o)
  output_init = pre_norm and output_init or init
  local norm = parts.norm(o, o.fp32_layernorm and "float32" or nil)
  local mlp = parts.mlp(o, { init = init, output_init = output_init })
  local tables = { init = init, dtype = o.fp32_embedding and "float32" or nil }
  local type_table = { init = init, dtype = o.fp32_tokentypes and "float32" or tables.dtype }

  local function residual(name, x, rate, sublayer)
    local sum = x + ms.dropout(sublayer(pre_norm and norm(name, x) or x), rate)
    return pre_norm and sum or norm(name, sum)
  end

  local function embed(tokens, types)
    local x = nn.vocab_embedding("tokens", tokens, o.vocabulary, o.width, tables)
    if o.types > 0 then
      x = x + nn.embedding("types", types or tokens * 0, o.types, o.width, type_table)
    end
    x = x + positions(o, tokens, tables)
    return ms.dropout((pre_norm and x or norm("norm", x)):cast(ms.compute_dtype()), o.dropout)
  end

  return function(batch)
    local tokens, types, mask = parts.feeds(o, batch, "tokens", "types", "mask")
    local attention = { head_size = o.head_size, key_mask = mask, dropout = o.attention_dropout }
    attention.init, attention.output_init = init, output_init
    local x = embed(tokens, types)
    for i = 1, o.layers do
      local _ <close> = parts.block(o, i)
      x = residual("norm1", x, o.form == "distilbert" and 0 or o.dropout, function(h)
        return nn.attention("attn", h, o.heads, attention)
      end)
      x = residual("norm2", x, o.dropout, function(h)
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
      out.pooled = ms.tanh(nn.linear("pooler", first_token(out.hidden), o.width, { init = init }))
    end
    if o.next_sentence then
      out.next_logits = nn.linear("next", out.pooled, 2, { init = init })
      out.next_loss = rawget(batch, "next_labels") and ms.cross_entropy(out.next_logits, batch.next_labels)
      loss = loss and out.next_loss and loss + out.next_loss or loss or out.next_loss
    end
    if o.task then
      loss = task_head(o, batch, out, { init = init })
    end
    return loss, out
  end
end
