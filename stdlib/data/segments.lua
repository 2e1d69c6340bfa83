-- A text, or a pair of texts, as a classifier reads it: with the tokenizer's markers, and cut to a length.
local check = require "moonshard.check"
local joined = require("moonshard.data.lists").joined
local padding = require "moonshard.data.padding"

---@class ms.data.Segments
---@field cut integer how many it has cut
---@field private tokenizer ms.Tokenizer
---@field private length integer
---@field private after integer[]
---@field private between integer[]
---@field private has_types boolean
---@field private pad integer
local Segments = {}
Segments.__index = Segments

---Of a pair that is too long, the longer text loses its end first.
---@param texts string[]
---@return integer[] ids
---@return integer first how many of them have the first token type
function Segments:encode(texts)
  local before, a, b = self.tokenizer.before, self.tokenizer:encode(texts[1]), {}
  local between = texts[2] and self.between or {}
  b = texts[2] and self.tokenizer:encode(texts[2]) or b
  local room = self.length - #before - #between - #self.after
  if room < #texts then
    check.fail("--seq-length %d leaves no room beside the special tokens; raise it", self.length)
  elseif #a + #b > room then
    local kept = #a > #b and room - math.min(#b, room // 2) or math.min(#a, room // 2)
    a, b, self.cut = table.move(a, 1, kept, 1, {}), table.move(b, 1, room - kept, 1, {}), self.cut + 1
  end
  local ids = joined(before, a, between, b, self.after)
  return ids, texts[2] and #before + #a + #between or #ids
end

---@param rows integer[][]
---@param firsts integer[] for each, as `encode` gave them
---@param lengths integer[] to pad to
---@return ms.data.Batch batch with `tokens`, `mask` and perhaps `types`
function Segments:batch(rows, firsts, lengths)
  local batch, types = {}, {}
  batch.tokens, batch.mask = padding.apply(rows, lengths, self.pad)
  for i, row in ipairs(self.has_types and rows or {}) do
    types[i] = {}
    for at = 1, #row do
      types[i][at] = at > firsts[i] and 1 or 0
    end
  end
  batch.types = types[1] and padding.apply(types, lengths, 0)
  return batch
end

---@param tokenizer ms.Tokenizer
---@param model ms.models.Config
---@param length integer
---@return ms.data.Segments
return function(tokenizer, model, length)
  local markers, before = tokenizer:encode("", { add_special = true }), tokenizer.before
  local after = table.move(markers, #before + 1, #markers, 1, {})
  -- BERT writes [CLS] a [SEP] b [SEP], RoBERTa <s> a </s> </s> b </s>, and a decoder one text after the other.
  local is_encoder = model.family == "bert"
  local doubles = is_encoder and after[1] and tokenizer:token(after[1]) == "</s>"
  return setmetatable({
    cut = 0,
    tokenizer = tokenizer,
    length = length,
    after = after,
    between = joined(after, doubles and after or not is_encoder and before or {}),
    has_types = (model.types or 0) > 1 and not doubles,
    pad = model.padding_id or 0,
  }, Segments)
end
