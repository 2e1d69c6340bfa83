-- How a T5 answers a prompt: its encoder reads that once, and its decoder starts a text of its own.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local specials = require "moonshard.tokenizer.specials"

local answering = {}

---The ids that start and end the decoder's text, where training has them.
---@param config ms.models.Config
---@param tokenizer ms.Tokenizer
---@return integer start
---@return integer eos
function answering.markers(config, tokenizer)
  local first = not next(tokenizer.files) and math.max(config.vocabulary - 2 - specials.SENTINELS, tokenizer.size)
  local start, eos = table.unpack((specials.of(tokenizer, "t5", 0, first or nil)))
  if math.max(start.id, eos.id) >= config.vocabulary then
    check.fail "generate: this tokenizer has no <pad> and </s> to start and end a T5's answer; give the model's own"
  end
  return start.id, eos.id
end

---@param trainer ms.Trainer
---@param config ms.models.Config
---@param prompt integer[]
---@param tokenizer ms.Tokenizer
---@param cache? ms.History
---@return ms.models.Reader reader of the answer so far, which may be empty
function answering.reader(trainer, config, prompt, tokenizer, cache)
  local start, eos = answering.markers(config, tokenizer)
  local tokens = table.move(prompt, 1, #prompt, 1, {})
  tokens[#tokens + 1] = tokens[#tokens] ~= eos and eos or nil
  if #tokens > (config.context or math.huge) then
    local message = "generate: the prompt has %d tokens, more than the model's context of %d; shorten it"
    check.fail(message, #tokens, config.context)
  end
  local batch = { tokens = ms.tensor({ tokens }, "int64"), decoder_tokens = ms.tensor({ { start } }, "int64") }
  batch.encoded = trainer:predict(batch, { outputs = { "encoded" } }).encoded
  return function(ids)
    local row = cache and { ids[#ids] or start } or table.move(ids, 1, #ids, 2, { start })
    batch.decoder_tokens = ms.tensor({ row }, "int64")
    batch.positions = cache and ms.tensor({ { #ids } }, "int64")
    return trainer:predict(batch, { outputs = { "logits" }, cache = cache }).logits[1][#row]
  end
end

return answering
