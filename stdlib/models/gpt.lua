-- GPT-2 as Megatron has it: learned positions, norms before each sublayer, and a head tied to the embedding.
local ms = require "moonshard"
local check = require "moonshard.check"
local nn = require "moonshard.nn"

---@class ms.models.GptOptions
---@field layers integer
---@field heads integer
---@field width integer
---@field context integer the most positions
---@field vocabulary integer
---@field hidden? integer the MLP's width; 4 * width by default
---@field dropout? number on the embeddings and on each sublayer's output
---@field attention_dropout? number
---@field init_std? number
---@field epsilon? number of the layer norms
---@field layers_per_stage? integer in a pipeline; by default the stages are balanced by cost

local SIZE = { "integer", min = 1, required = true }
local RATE = { "number", 0, min = 0, below = 1 }
local OPTIONS = {
  layers = SIZE,
  heads = SIZE,
  width = SIZE,
  context = SIZE,
  vocabulary = SIZE,
  hidden = { "integer", min = 1 },
  dropout = RATE,
  attention_dropout = RATE,
  init_std = { "number", 0.02, min = 0 },
  epsilon = { "number", 1e-5, above = 0 },
  layers_per_stage = { "integer", min = 1 },
}

---@param given ms.models.GptOptions
---@return function model takes `tokens` and, for a loss, `labels`, both [batch, length]; outputs `logits`
return function(given)
  local o = check.options("gpt", given, OPTIONS)
  local init = ms.initializers.normal { std = o.init_std }
  -- 2 * layers outputs add up in the residual stream, so each starts smaller.
  local output_init = ms.initializers.normal { std = o.init_std / math.sqrt(2 * o.layers) }
  local attention = { causal = true, dropout = o.attention_dropout, init = init, output_init = output_init }
  local mlp = { init = init, output_init = output_init }
  local hidden, norm = o.hidden or (4 * o.width), { epsilon = o.epsilon }

  local function embed(tokens)
    check.argument("gpt", "batch.tokens", tokens, "value")
    if tokens.ndim ~= 2 or tokens.shape[2] > o.context then
      local message = "gpt: batch.tokens is %s; give [batch, length] with a length of at most context = %d"
      check.fail(message, check.shape_text(tokens.shape), o.context)
    end
    local x = nn.vocab_embedding("tokens", tokens, o.vocabulary, o.width, { init = init })
    local positions = ms.param("positions.weight", { o.context, o.width }, { init = init })
    if tokens.shape[2] < o.context then
      positions = ms.slice(positions, 1, 1, tokens.shape[2])
    end
    return ms.dropout(x + positions, o.dropout)
  end

  return function(batch)
    local x = embed(batch.tokens)
    for i = 1, o.layers do
      local _ <close> = ms.layer("block" .. i, { stage = o.layers_per_stage and (i - 1) // o.layers_per_stage })
      x = x + ms.dropout(nn.attention("attn", nn.layer_norm("norm1", x, norm), o.heads, attention), o.dropout)
      x = x + ms.dropout(nn.mlp("mlp", nn.layer_norm("norm2", x, norm), hidden, mlp), o.dropout)
    end
    local tied = { weight = ms.get_param("tokens.weight"), bias = false }
    local logits = nn.column_linear("head", nn.layer_norm("norm", x, norm), o.vocabulary, tied)
    return batch.labels and ms.cross_entropy(logits, batch.labels), { logits = logits }
  end
end
