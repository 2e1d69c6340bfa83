-- A recurrent language model: LSTM or mLSTM layers, whose state goes on from each batch to the next.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local context_parallel = require "moonshard.context_parallel"
local nn = require "moonshard.nn"
local parts = require "moonshard.models.parts"

---@param o ms.models.Config
---@return function model
return function(o)
  local embedding = { init = ms.initializers.normal { std = o.tied and o.width ^ -0.5 or 1 } }
  local head = ms.initializers.uniform { low = -o.width ^ -0.5, high = o.width ^ -0.5 }

  return function(batch)
    local cp = context_parallel.size()
    if cp > 1 then
      check.fail("%s: each time step needs the one before, so cp = %d cannot split them; use cp = 1", o.family, cp)
    end
    local tokens, reset = parts.feeds(o, batch, "tokens", "reset")
    local cell = { multiplicative = o.cell == "mlstm", weight_norm = o.weight_norm, carry = true, reset = reset }
    local x = ms.dropout(nn.vocab_embedding("tokens", tokens, o.vocabulary, o.embedding, embedding), o.dropout)
    for i = 1, o.layers do
      local _ <close> = parts.block(o, i)
      x = nn.lstm("cell", x, o.width, cell)
    end
    local logits = parts.head(o, ms.dropout(x, o.dropout), { init = head })
    return batch.labels and ms.cross_entropy(logits, batch.labels), { logits = logits }
  end
end
