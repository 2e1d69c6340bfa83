-- Picks a token from its logits. It is plain Lua arithmetic, so that ranks with different CPUs pick the same one.
local check = require "moonshard.check"

---The likeliest tokens in order, as far as top_k and top_p reach. Sorting a whole vocabulary would take longer than the
---model, so a floor is lowered until enough lie above it.
---@param weights number[] the largest is 1
---@param total number
---@param most integer
---@param share number
---@return integer[] indices
local function likeliest(weights, total, most, share)
  local floor, kept, mass = 1, {}, 0
  while #kept < most and mass < share * total and floor > 0 do
    floor, kept, mass = floor > 1e-30 and floor / 32 or 0, {}, 0
    for i, weight in ipairs(weights) do
      if weight > floor then
        kept[#kept + 1], mass = i, mass + weight
      end
    end
  end
  table.sort(kept, function(a, b)
    return weights[a] > weights[b] or weights[a] == weights[b] and a < b
  end)
  return table.move(kept, 1, math.min(most, #kept), 1, {})
end

---@param weights number[]
---@param order integer[]
---@param target number
---@return integer place the first in `order` at which the weights come to `target`
---@return number sum up to there
local function reach(weights, order, target)
  local sum = 0
  for place, i in ipairs(order) do
    sum = sum + weights[i]
    if sum >= target then
      return place, sum
    end
  end
  return #order, sum
end

---Temperature first, then top_k, then top_p of what is left.
---@param logits ms.Tensor [vocabulary]
---@param options { temperature: number, top_k: integer?, top_p: number }
---@param uniform number in [0, 1)
---@return integer id
return function(logits, options, uniform)
  local best = logits:max():item()
  if best ~= best or math.abs(best) == math.huge then
    check.fail("generate: the model's largest logit is %s; its weights have overflowed or diverged", best)
  elseif options.temperature == 0 then
    return logits:argmax():item()
  end
  local weights, total, order = logits:totable(), 0, {}
  for i, logit in ipairs(weights) do
    weights[i] = math.exp((logit - best) / options.temperature)
    total, order[i] = total + weights[i], i
  end
  if options.top_k then
    order = likeliest(weights, total, options.top_k, math.huge)
    total = select(2, reach(weights, order, math.huge))
  elseif options.top_p < 1 then
    order = likeliest(weights, total, #weights, options.top_p)
  end
  total = select(2, reach(weights, order, options.top_p * total))
  return order[reach(weights, order, (1 - uniform) * total)] - 1
end
