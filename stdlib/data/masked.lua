-- BERT's samples: a pair of segments with some tokens hidden, and whether the second follows the first.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local dataset = require "moonshard.data.dataset"
local random = require "moonshard.data.random"
local samples = require "moonshard.data.samples"

local UNSCORED, ID = -100, { "integer", min = 0, required = true }
local OPTIONS = {
  length = { "integer", min = 5, required = true },
  vocabulary = { "integer", min = 1, required = true },
  pad = ID,
  cls = ID,
  sep = ID,
  mask = ID,
  rate = { "number", 0.15, above = 0, max = 1 },
  short_rate = { "number", 0.1, min = 0, max = 1 },
  next_sentence = { "boolean", true },
  seed = { "integer", 0 },
  shuffle = { "boolean", true },
}

---@class ms.data.MaskedOptions
---@field length integer with the special tokens
---@field vocabulary integer
---@field pad integer the ids of those
---@field cls integer
---@field sep integer
---@field mask integer
---@field rate? number the share of the tokens that is scored
---@field short_rate? number the share of samples that are cut short and padded
---@field next_sentence? boolean without it a sample is one segment
---@field seed? integer
---@field shuffle? boolean

---Of the chosen tokens, 80% become the mask, 10% any token, and 10% stay.
---@param tokens integer[] changed in place
---@param draw fun(count: integer): integer
---@param o ms.data.MaskedOptions
---@return integer[] labels
local function hide(tokens, draw, o)
  local places, labels = {}, {}
  for i, id in ipairs(tokens) do
    labels[i], places[#places + 1] = UNSCORED, id ~= o.pad and id ~= o.cls and id ~= o.sep and i or nil
  end
  for _, at in ipairs(random.choose(places, math.max(math.floor(#places * o.rate + 0.5), 1), draw)) do
    local fate = draw(10)
    labels[at] = tokens[at]
    if fate < 8 then
      tokens[at] = o.mask
    elseif fate == 8 then
      tokens[at] = draw(o.vocabulary)
    end
  end
  return labels
end

---Cuts a corpus into samples for BERT, with the feeds `tokens`, `types`, `mask`, `labels` and `next_labels`, which is 1
---where the second segment comes from elsewhere. Each pass hides other tokens.
---@param corpus ms.data.Corpus
---@param given ms.data.MaskedOptions
---@return ms.data.Samples
return function(corpus, given)
  local o = check.options("data.masked", given, OPTIONS)
  local room = o.length - (o.next_sentence and 3 or 2)
  local windows = samples.plain("data.masked", corpus, room, o)

  local function fill(batch, row, text, index)
    local draw = random.drawer(o.seed, index)
    local count = draw(1 << 30) < o.short_rate * (1 << 30) and 2 + draw(room - 1) or room
    local first = o.next_sentence and 1 + draw(count - 1) or count
    local tokens, types, mask = table.move(text, 1, first, 2, { o.cls }), {}, {}
    tokens[first + 2] = o.sep
    if o.next_sentence then
      local elsewhere = windows.count > 1 and draw(2) or 0
      if elsewhere == 1 then -- another window of this pass
        local own = index % windows.count
        text = windows:batch(index - own + (own + 1 + draw(windows.count - 1)) % windows.count, 1).tokens:totable()[1]
      end
      table.move(text, first + 1, count, first + 3, tokens)
      tokens[count + 3], batch.next_labels[row] = o.sep, elsewhere
    end
    for i = 1, o.length do
      mask[i], types[i], tokens[i] = tokens[i] and 1 or 0, tokens[i] and i > first + 2 and 1 or 0, tokens[i] or o.pad
    end
    batch.tokens[row], batch.types[row], batch.mask[row], batch.labels[row] = tokens, types, mask, hide(tokens, draw, o)
  end

  return dataset.new(windows.count, function(first, size)
    local batch = { tokens = {}, types = {}, mask = {}, labels = {}, next_labels = o.next_sentence and {} or nil }
    for row, text in ipairs(windows:batch(first, size).tokens:totable()) do
      fill(batch, row, text, first + row - 1)
    end
    for name, rows in pairs(batch) do
      batch[name] = ms.tensor(rows, "int64")
    end
    return batch
  end)
end
