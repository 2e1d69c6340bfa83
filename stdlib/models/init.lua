-- Whole models, each a function from its sizes to a model function for ms.Trainer, and sampling from them.
-- They take [batch, length] feeds, `tokens` and optionally `labels`, `positions` and `key_start`, and give `logits`.
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local decoder = require "moonshard.models.decoder"

local models = { generate = require "moonshard.models.generate" }

---@type table<function, ms.models.Config>
local configs = setmetatable({}, { __mode = "k" })

---@param complete ms.models.Config
---@return function model
local function make(complete)
  local model = decoder.model(complete)
  configs[model] = complete
  return model
end

---GPT-2 as Megatron has it: by default learned positions, layer norms, GELU, biases and a tied head.
---@param options ms.models.GptOptions
---@return function model
function models.gpt(options)
  return make(config.of_options("gpt", options))
end

---Rotary positions, RMS norms, SwiGLU and no biases.
---@param options ms.models.LlamaOptions
---@return function model
function models.llama(options)
  return make(config.of_options("llama", options))
end

---The model that a configuration describes.
---@param given ms.models.Config
---@return function model
function models.build(given)
  return make(config.complete("models.build", given))
end

---A model's configuration: `family` and that family's options.
---@param model function
---@return ms.models.Config? config with its defaults filled in; nil for a function that is not one of these models
function models.describe(model)
  return configs[model] and config.public(configs[model])
end

---The names and shapes of a configuration's parameters. It needs no ranks and allocates nothing.
---@param given ms.models.Config
---@return { name: string, shape: integer[] }[] parameters in the order in which the model makes them
function models.shapes(given)
  return decoder.shapes(config.complete("models.shapes", given))
end

return check.entries(models)
