-- A model's configuration: its family and that family's options, as plain data that a checkpoint can hold.
local check = require "moonshard.check"
local decoder = require "moonshard.models.decoder"
local rotary = require "moonshard.rotary"
local sorted = require "moonshard.sorted"

local config = {}

---@class ms.models.LlamaOptions
---@field layers integer
---@field heads integer
---@field width integer
---@field context integer the most positions
---@field vocabulary integer
---@field kv_heads? integer heads of keys and values; `heads` by default
---@field head_size? integer width / heads by default
---@field hidden? integer the MLP's width; by default 4 * width, or about two thirds of that with SwiGLU
---@field epsilon? number of the norms
---@field rope_theta? number the base of the rotary frequencies
---@field rope_scaling? ms.RotaryScaling
---@field tied? boolean whether the head is the token table; by default a GPT's is and a Llama's is not
---@field dropout? number on the embeddings and on each sublayer's output
---@field embedding_dropout? number where it differs from `dropout`
---@field attention_dropout? number
---@field init_std? number
---@field layers_per_stage? integer in a pipeline; by default the stages are balanced by cost

---@class ms.models.GptOptions: ms.models.LlamaOptions
---@field activation? "gelu"|"gelu_exact"|"relu"|"swiglu"
---@field norm? "layer"|"rms"
---@field positions? "learned"|"rotary"
---@field bias? boolean in the linears

---@class ms.models.Config: ms.models.GptOptions
---@field family "gpt"|"llama"

---@param ... table
---@return table union in which the last table wins
local function merge(...)
  local union = {}
  for _, part in ipairs { ... } do
    for key, value in pairs(part) do
      union[key] = value
    end
  end
  return union
end

local SIZE, DERIVED = { "integer", min = 1, required = true }, { "integer", min = 1 }
local RATE = { "number", 0, min = 0, below = 1 }
local LLAMA = {
  layers = SIZE,
  heads = SIZE,
  width = SIZE,
  context = SIZE,
  vocabulary = SIZE,
  kv_heads = DERIVED,
  head_size = DERIVED,
  hidden = DERIVED,
  epsilon = { "number", 1e-5, above = 0 },
  rope_theta = { "number", above = 0, below = math.huge },
  rope_scaling = { "table" },
  tied = { "boolean", false },
  dropout = RATE,
  embedding_dropout = { "number", min = 0, below = 1 },
  attention_dropout = RATE,
  init_std = { "number", 0.02, min = 0 },
  layers_per_stage = DERIVED,
}
local OPTIONS = {
  llama = LLAMA,
  gpt = merge(LLAMA, {
    tied = { "boolean", true },
    activation = { "string", "gelu", choices = sorted.keys(decoder.ACTIVATIONS) },
    norm = { "string", "layer", choices = { "layer", "rms" } },
    positions = { "string", "learned", choices = { "learned", "rotary" } },
    bias = { "boolean", true },
  }),
}

---The options of a GPT that each family fixes.
config.FIXED = { gpt = {}, llama = { activation = "swiglu", norm = "rms", positions = "rotary", bias = false } }
config.FAMILY = { "string", choices = sorted.keys(OPTIONS) }

---@param o ms.models.Config
local function settle_sizes(o)
  if not o.head_size and o.width % o.heads ~= 0 then
    local message = "%s: a width of %d does not divide into %d heads; change either, or give a head size"
    check.fail(message, o.family, o.width, o.heads)
  end
  o.head_size, o.kv_heads = o.head_size or o.width // o.heads, o.kv_heads or o.heads
  if o.heads % o.kv_heads ~= 0 then
    local message = "%s: %d heads do not divide into %d groups, one for each key head; change either"
    check.fail(message, o.family, o.heads, o.kv_heads)
  end
  local gated = decoder.ACTIVATIONS[o.activation].gated
  o.hidden = o.hidden or gated and 64 * math.max(1, 8 * o.width // 3 // 64) or 4 * o.width -- Megatron's rule
end

---@param o ms.models.Config
local function settle_positions(o)
  if o.positions == "rotary" then
    o.rope_theta, o.rope_scaling = o.rope_theta or rotary.THETA, rotary.scaling(o.family, o.rope_scaling)
    if o.head_size % 2 ~= 0 then
      check.fail("%s: rotary positions turn pairs, so the head size must be even, not %d", o.family, o.head_size)
    end
  elseif o.rope_theta or o.rope_scaling then
    check.fail("%s: a rotary base or scaling needs rotary positions, and these are learned", o.family)
  end
end

---Checks a family's options.
---@param family string
---@param given? table
---@return ms.models.Config complete with every option of a GPT, defaults and fixed ones too
function config.of_options(family, given)
  local o = merge(check.options(family, given, OPTIONS[family]), config.FIXED[family], { family = family })
  settle_sizes(o)
  settle_positions(o)
  return o
end

---The same for a configuration.
---@param what string
---@param given ms.models.Config
---@return ms.models.Config complete
function config.complete(what, given)
  local options = merge(check.argument(what, "the configuration", given, "table"))
  options.family = nil
  return config.of_options(check.argument(what, "the family", given.family, config.FAMILY), options)
end

---A copy that holds only what its family's constructor takes, and nothing of the layout.
---@param complete ms.models.Config
---@return ms.models.Config
function config.public(complete)
  local o = merge(complete)
  for name in pairs(config.FIXED[o.family]) do
    o[name] = nil
  end
  o.rope_scaling, o.layers_per_stage = o.rope_scaling and merge(o.rope_scaling), nil
  return o
end

return config
