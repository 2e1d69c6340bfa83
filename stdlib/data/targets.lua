-- T5's samples of pairs: the prompt for the encoder, and the completion as the decoder's target.
local check = require "moonshard.check"
local corpora = require "moonshard.data.corpus"
local dataset = require "moonshard.data.dataset"
local padding = require "moonshard.data.padding"
local paired = require "moonshard.data.pairs"

local WHAT, UNSCORED, ID = "data.targets", -100, { "integer", min = 0, required = true }
local OPTIONS = {
  length = { "integer", min = 2, required = true },
  start = ID,
  eos = ID,
  most_targets = { "integer", min = 1 },
  long_pairs = { "string", choices = { "drop", "cut" } },
  vocabulary = { "integer", min = 1 },
  seed = { "integer", 0 },
  shuffle = { "boolean", true },
}

---@class ms.data.TargetOptions
---@field length integer the most tokens of a prompt, and of a target, each with its `eos`
---@field start integer the id that the decoder starts from
---@field eos integer the id that ends both
---@field most_targets? integer a longer target is an error
---@field long_pairs? "drop"|"cut"
---@field vocabulary? integer an id that is not below it is an error
---@field seed? integer
---@field shuffle? boolean

---@param corpus ms.data.Corpus
---@param o ms.data.TargetOptions
---@return table<integer, integer> prompts how many of those that are kept have each length
---@return table<integer, integer> targets
local function count_lengths(corpus, o)
  local counts = { {}, {} }
  for i = 0, corpus.documents - 1 do
    local start, ending, completion = corpus.document(i, i > 0)
    local is_kept = o.long_pairs == "cut" or paired.length(corpus, i, true) <= o.length
    for side, size in ipairs(is_kept and { completion - start, ending - completion } or {}) do
      local length = math.min(size + 1, o.length)
      if side == 2 and length > (o.most_targets or length) then
        local message = "%s has a target of %d tokens, above the decoder's limit of %d; raise --decoder-seq-length"
        check.fail(message, corpus.name, length, o.most_targets)
      end
      counts[side][length] = (counts[side][length] or 0) + 1
    end
  end
  return counts[1], counts[2]
end

---Makes a padded sample of each pair, with the feeds `tokens`, `mask`, `decoder_tokens` and `labels`.
---@param corpus ms.data.Corpus from ms.data.open, with `apart`
---@param given ms.data.TargetOptions
---@return ms.data.Samples
return function(corpus, given)
  corpora.check(WHAT, corpus)
  local o = check.options(WHAT, given, OPTIONS)
  if not corpus.apart then
    check.fail("%s: %s must hold prompts and completions, and be opened with `apart = true`", WHAT, corpus.name)
  end
  local gaps = paired.check(corpus, o).gaps
  local count, lengths = corpus.documents - #gaps, { o.length }
  local order = dataset.order(count, o)

  local function read(first, ending)
    local size = math.min(ending - first, o.length - 1)
    local tokens = corpora.decode(corpus, corpus.read(first, size, true), size)
    if o.vocabulary and size > 0 then
      corpora.check_ids(corpus, tokens, o.vocabulary)
    end
    local ids = tokens:totable()
    ids[#ids + 1] = ids[#ids] ~= o.eos and o.eos or nil
    return ids
  end

  local made = dataset.new(count, function(first, size)
    local prompts, targets, shifted, batch = {}, {}, {}, {}
    for row = 1, size do
      local start, ending, completion = corpus.document(paired.document_of(gaps, (order(first + row - 1))), row > 1)
      prompts[row], targets[row] = read(start, completion), read(completion, ending)
      shifted[row] = table.move(targets[row], 1, #targets[row] - 1, 2, { o.start })
    end
    batch.tokens, batch.mask = padding.apply(prompts, lengths, o.start)
    batch.decoder_tokens = padding.apply(shifted, lengths, o.start)
    batch.labels = padding.apply(targets, lengths, UNSCORED)
    return batch
  end)
  made.length, made.record_lengths, made.target_lengths = o.length, count_lengths(corpus, o)
  return made
end
