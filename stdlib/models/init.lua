-- Whole models, each a function from its sizes to a model function for ms.Trainer, and sampling from them.
-- They take [batch, length] feeds, `tokens` and for a loss `labels`, and give `logits`. docs/models.md has the others.
local Graph = require "moonshard.engine.graph"
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local core = require "moonshard.core"
local feeds = require "moonshard.engine.feeds"

local models = { generate = require "moonshard.models.generate" }

local ONE_RANK = { dp = { size = 1 } } ---@type any

---GPT-2 as Megatron has it: by default learned positions, layer norms, GELU, biases and a tied head.
---@param options ms.models.GptOptions
---@return function model
function models.gpt(options)
  return config.model(config.of_options("gpt", options))
end

---Rotary positions, RMS norms, SwiGLU and no biases.
---@param options ms.models.LlamaOptions
---@return function model
function models.llama(options)
  return config.model(config.of_options("llama", options))
end

---Yuan 2.0: a Llama whose queries and keys see a short causal filter.
---@param options ms.models.YuanOptions
---@return function model
function models.yuan(options)
  return config.model(config.of_options("yuan", options))
end

---GPT-2 with Transformer-XL's memory and relative encoding.
---@param options ms.models.XlOptions
---@return function model
function models.xl(options)
  return config.model(config.of_options("xl", options))
end

---BERT, with its masked-LM and next-sentence heads.
---@param options ms.models.BertOptions
---@return function model
function models.bert(options)
  return config.model(config.of_options("bert", options))
end

---T5, an encoder and a decoder.
---@param options ms.models.T5Options
---@return function model
function models.t5(options)
  return config.model(config.of_options("t5", options))
end

---An LSTM or mLSTM language model, which carries its state from batch to batch.
---@param options ms.models.RnnOptions
---@return function model
function models.rnn(options)
  return config.model(config.of_options("rnn", options))
end

---The model that a configuration describes.
---@param given ms.models.Config
---@return function model
function models.build(given)
  return config.model(config.complete("models.build", given))
end

---A model's configuration: `family` and that family's options.
---@param model function
---@return ms.models.Config? config with its defaults filled in; nil for a function that is not one of these models
function models.describe(model)
  return config.describe(model)
end

---The names and shapes of a configuration's parameters. It needs no ranks and allocates nothing.
---@param given ms.models.Config
---@param lora? ms.LoraOptions to list its adapters too
---@return { name: string, shape: integer[] }[] parameters in the order in which the model makes them
function models.shapes(given, lora)
  local token, list = core.tensor({ { 0 } }, "int64"), {}
  local batch = feeds.read("models.shapes", { tokens = token, decoder_tokens = token }, ONE_RANK, false)
  local model, adapters = config.model(config.complete("models.shapes", given)), require "moonshard.lora"
  for i, spec in ipairs(Graph.trace(lora and adapters.adapt(model, adapters.options(lora)) or model, batch)) do
    list[i] = { name = spec.name, shape = spec.shape }
  end
  return list
end

return check.entries(models)
