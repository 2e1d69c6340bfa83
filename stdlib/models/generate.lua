local ms = require "moonshard"
local check = require "moonshard.check"
local random = require "moonshard.data.random"

local OPTIONS = {
  context = { "integer", min = 1, required = true },
  length = { "integer", 200, min = 0 },
  temperature = { "number", 0.8, min = 0 },
  seed = { "integer", 0 },
}

---@param logits number[]
---@param temperature number
---@param uniform number in [0, 1)
---@return integer byte
local function choose(logits, temperature, uniform)
  local best = 1
  for i, logit in ipairs(logits) do
    best = logit > logits[best] and i or best
  end
  if temperature == 0 then
    return best - 1
  end
  local cumulative, total = {}, 0
  for i, logit in ipairs(logits) do
    total = total + math.exp((logit - logits[best]) / temperature)
    cumulative[i] = total
  end
  for i, sum in ipairs(cumulative) do
    if sum > uniform * total then
      return i - 1
    end
  end
  return best - 1 -- the logits are not finite
end

---Continues a text a byte at a time, with a causal model that maps `tokens` to `logits`. Every rank calls it and gets
---the same text.
---@param trainer ms.Trainer
---@param prompt string
---@param given { context: integer, length?: integer, temperature?: number, seed?: integer } temperature 0 is greedy
---@return string continuation
return function(trainer, prompt, given)
  local options = check.options("generate", given, OPTIONS)
  check.argument("generate", "prompt", prompt, "string")
  if prompt == "" then
    check.fail('generate: the prompt is empty; give at least one byte, such as "\\n"')
  end
  local text = prompt
  for i = 1, options.length do
    local window = text:sub(-options.context)
    -- Each shape is compiled once, so lengths are rounded up. A causal model does not see the padding.
    local padded = 16
    while padded < #window do
      padded = 2 * padded
    end
    padded = math.min(padded, options.context)
    local tokens = ms.from_bytes(window .. ("\0"):rep(padded - #window), { 1, padded }, "uint8")
    local logits = trainer:predict({ tokens = tokens }, { outputs = { "logits" } }).logits[1][#window]
    local of_bytes = logits:rows(1, math.min(256, logits:numel())):totable()
    text = text .. string.char(choose(of_bytes, options.temperature, random.uniform(options.seed, i)))
  end
  return text:sub(#prompt + 1)
end
