-- What Hugging Face's mixtures of experts have in common: their names in published files, and their balancing loss.
local fused = require "moonshard.formats.hf.fused"
local json = require "moonshard.json"
local mapping = require "moonshard.formats.mapping"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"

local experts = {}

---@class ms.formats.HfExperts the names in a published file, which has a tensor for each expert
---@field module string a layer's mixture
---@field gate string
---@field up string
---@field down string

---transformers takes one loss for all layers, in which the experts' shares add up to top_k. Ours is a sum over the
---layers, as Megatron's is, and the shares add up to 1.
---@param model table
---@return number ratio of our coefficient to theirs
local function loss_ratio(model)
  return model.top_k / math.max(model.layers - #(model.dense_layers or {}), 1)
end

---@param value number
---@return number value without the error of a few roundings, so that it comes back as it went out
local function rounded(value)
  return tonumber(("%.15g"):format(value)) + 0.0
end

---@param names ms.formats.HfExperts
---@param own ms.formats.HfDecoder its attention and its sizes
---@return ms.formats.HfDecoder
function experts.added(names, own)
  local module = "model.layers.#." .. names.module
  local rows = { { module .. ".gate", "block#.mlp.router", fused = true } }
  for _, role in ipairs { "gate", "up", "down" } do
    rows[#rows + 1] = { module .. ".experts.*." .. names[role], "block#.mlp.experts." .. role, fused = true }
  end
  return tables.merged(own, {
    experts = names,
    names = rows,
    harmless = "output_router_logits " .. (own.harmless or ""),
    survey = function(tensors, options)
      fused.split(tensors, names, options)
    end,
    read = function(take, options, where)
      mapping.check_experts(where, options.layers, options.experts)
      own.read(take, options, where)
      options.balance_loss = take("router_aux_loss_coef", rules.amount(0.001)) * loss_ratio(options)
    end,
    write = function(model, written)
      written.router_aux_loss_coef = rounded(model.balance_loss / loss_ratio(model))
      if own.write then
        own.write(model, written)
      end
    end,
    needs = function(model, needs)
      needs.router_score, needs.shared_hidden, needs.bias_rate = "softmax", json.null, json.null
      own.needs(model, needs)
    end,
  })
end

return experts
