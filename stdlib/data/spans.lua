-- T5's samples: a text in which sentinels stand for some spans, and those spans as the target.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local dataset = require "moonshard.data.dataset"
local random = require "moonshard.data.random"
local samples = require "moonshard.data.samples"

local ID = { "integer", min = 0, required = true }
local OPTIONS = {
  length = { "integer", min = 3, required = true },
  sentinels = { "table", required = true },
  start = ID,
  eos = ID,
  vocabulary = { "integer", min = 1 },
  rate = { "number", 0.15, above = 0, max = 0.5 },
  mean_span = { "number", 3, min = 1, below = math.huge },
  most_targets = { "integer", min = 1 },
  seed = { "integer", 0 },
  shuffle = { "boolean", true },
}

---@class ms.data.SpanOptions
---@field length integer of the encoder's input
---@field sentinels integer[] their ids, in the order of use
---@field start integer the id that the decoder starts from
---@field eos integer the id that ends the input and the target
---@field vocabulary? integer an id that is not below it is an error
---@field rate? number the share of the text that is in spans
---@field mean_span? number tokens
---@field most_targets? integer a longer target is an error
---@field seed? integer
---@field shuffle? boolean

---Every sample has the same counts, so none is padded.
---@param o ms.data.SpanOptions
---@return integer kept tokens
---@return integer hidden tokens
---@return integer spans
local function counts(o)
  local odds = o.rate / (1 - o.rate)
  local spans = math.floor((o.length - 1) * odds / (o.mean_span + odds) + 0.5)
  spans = math.min(math.max(spans, 1), (o.length - 1) // 2)
  local kept = o.length - 1 - spans
  return kept, math.max(math.floor(kept * odds + 0.5), spans), spans
end

---Cuts `total` things into runs, none empty.
---@param total integer
---@param runs integer
---@param draw fun(count: integer): integer
---@return integer[] ends from 0, at index 0, to the total
local function cut(total, runs, draw)
  local gaps = {}
  for i = 1, total - 1 do
    gaps[i] = i
  end
  local ends = random.choose(gaps, runs - 1, draw)
  table.sort(ends)
  ends[0], ends[runs] = 0, total
  return ends
end

---Cuts a corpus into samples for T5, with the feeds `tokens`, `decoder_tokens` and `labels`. Each pass hides other
---spans.
---@param corpus ms.data.Corpus
---@param given ms.data.SpanOptions
---@return ms.data.Samples
return function(corpus, given)
  local o = check.options("data.spans", given, OPTIONS)
  local kept, hidden, spans = counts(o)
  if spans > #o.sentinels then
    local message = "a sample of %d tokens has %d spans, but there are only %d sentinel tokens; use shorter samples or "
      .. "longer spans"
    check.fail(message, o.length, spans, #o.sentinels)
  elseif hidden + spans + 1 > (o.most_targets or math.huge) then
    local message = "a sample of %d tokens has a target of %d, above the decoder's limit of %d; raise "
      .. "--decoder-seq-length"
    check.fail(message, o.length, hidden + spans + 1, o.most_targets)
  end
  local windows = samples.plain("data.spans", corpus, kept + hidden, o)

  return dataset.new(windows.count, function(first, size)
    local inputs, targets = {}, {}
    for row, text in ipairs(windows:batch(first, size).tokens:totable()) do
      local draw, input, target = random.drawer(o.seed, first + row - 1), {}, { o.start }
      local shown, gone = cut(kept, spans, draw), cut(hidden, spans, draw)
      for i = 1, spans do
        table.move(text, shown[i - 1] + gone[i - 1] + 1, shown[i] + gone[i - 1], #input + 1, input)
        input[#input + 1], target[#target + 1] = o.sentinels[i], o.sentinels[i]
        table.move(text, shown[i] + gone[i - 1] + 1, shown[i] + gone[i], #target + 1, target)
      end
      input[#input + 1], target[#target + 1] = o.eos, o.eos
      inputs[row], targets[row] = input, target
    end
    local both = ms.tensor(targets, "int64")
    return { tokens = ms.tensor(inputs, "int64"), decoder_tokens = both:slice(2, 1, -2), labels = both:slice(2, 2) }
  end)
end
