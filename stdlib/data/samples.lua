-- Next-token samples: windows of a corpus, or its whole records.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local corpora = require "moonshard.data.corpus"
local dataset = require "moonshard.data.dataset"
local pack = require "moonshard.data.packing"
local paired = require "moonshard.data.pairs"

local samples = {}

local MOST_TOKENS = 1 << 27 -- every rank builds the whole first batch, at 16 bytes a token
local UNSCORED = -100
local SWITCH = { "boolean", false }
local OPTIONS = {
  length = { "integer", min = 1, required = true },
  seed = { "integer", 0 },
  shuffle = { "boolean", true },
  vocabulary = { "integer", min = 1 },
  eod = { "integer", min = 0 },
  reset_attention = SWITCH,
  reset_positions = SWITCH,
  mask_eod = SWITCH,
  long_pairs = { "string", choices = { "drop", "cut" } },
  pack = SWITCH,
  streams = { "integer", min = 1 },
  restart = { "string", "pass", choices = { "pass", "sample", "never" } },
}

---@class ms.data.SampleOptions
---@field length integer
---@field seed? integer
---@field shuffle? boolean
---@field vocabulary? integer an id that is not below it is an error
---@field eod? integer the id that ends a document, for the next three
---@field reset_attention? boolean adds the feed `key_start`, which keeps attention within a document
---@field reset_positions? boolean adds the feed `positions`, which starts at 0 in each document
---@field mask_eod? boolean leaves the token after an eod unscored
---@field long_pairs? "drop"|"cut" by default they are dropped, since they have no end; it is an error if most are
---@field pack? boolean fills each row with whole records, and adds the feeds `key_start` and `positions`
---@field streams? integer for a model that carries state: the batch size. Each row then reads on from batch to batch
---@field restart? "pass"|"sample"|"never" where such a row's feed `reset` is true; reset_attention adds documents

---@param corpus ms.data.Corpus
---@param rows string[] of length + 1 tokens each
---@param options ms.data.SampleOptions
---@param starting? boolean[][] for streams: whether each row starts again; by default all do
---@return ms.data.Batch
local function feeds(corpus, rows, options, starting)
  local length = options.length
  local ids = corpora.decode(corpus, table.concat(rows), #rows * (length + 1)):reshape { #rows, length + 1 }
  if options.vocabulary then
    corpora.check_ids(corpus, ids, options.vocabulary)
  end
  local batch = { tokens = ids:slice(2, 1, length), labels = ids:slice(2, 2, length + 1) }
  if options.streams then
    local restarts = ms.arange(length):eq(0) & ms.tensor(starting or { { true } }):expand { #rows, 1 }
    local by_document = options.reset_attention and not corpus.pairs
    batch.reset = by_document and restarts | batch.tokens:eq(options.eod):cast("int32"):shift(2, 1):ne(0) or restarts
  elseif options.reset_attention or options.reset_positions then
    -- A pair is one document, even if its prompt is a dialogue with eods in it.
    local starts = core.document_starts(batch.tokens, corpus.pairs and -1 or options.eod)
    batch.key_start = options.reset_attention and starts or nil
    batch.positions = options.reset_positions and ms.arange(length) - starts or nil
  end
  if options.mask_eod and not corpus.pairs then
    batch.labels = ms.where(batch.tokens:eq(options.eod), UNSCORED, batch.labels)
  end
  return batch
end

---Cuts the windows into one run for each row. Sample i is window i // streams of row i % streams.
---@param corpus ms.data.Corpus
---@param options ms.data.SampleOptions
---@param count integer of windows
---@return integer count
---@return fun(first: integer, size: integer): ms.data.Batch
local function streams(corpus, options, count)
  local length, rows = options.length, options.streams --[[@as integer]]
  local each = count // rows
  if each == 0 then
    local message = "%s has %d samples of length %d, too few for a batch of %d streams; give more text, or lower the "
      .. "batch size"
    check.fail(message, corpus.name, count, length, rows)
  end
  local function follows_eod(offset)
    local looks = options.reset_attention and offset > 0
    return looks and corpora.decode(corpus, corpus.read(offset - 1, 1, true), 1):item() == options.eod
  end
  return each * rows, function(first, size)
    local texts, starting = {}, {}
    for row = 1, size do
      local stream, window = (first + row - 1) % rows, (first + row - 1) // rows % each
      local start = (stream * each + window) * length
      texts[row] = corpus.read(start, length + 1, row > 1)
      starting[row] = { options.restart == "sample" or options.restart == "pass" and window == 0 or follows_eod(start) }
    end
    return feeds(corpus, texts, options, starting)
  end
end

---Windows of length + 1 tokens, each sharing its last token with the next.
---@param corpus ms.data.Corpus
---@param options ms.data.SampleOptions
---@return integer count
---@return fun(first: integer, size: integer): ms.data.Batch
local function windows(corpus, options)
  local length = options.length
  if corpus.size <= length then
    local message = "%s has %d %s, too short for one sample of length %d plus its last label; give more text or a "
      .. "shorter sequence length"
    check.fail(message, corpus.name, corpus.size, corpora.unit(corpus), length)
  end
  local count = (corpus.size - 1) // length
  if options.streams then
    return streams(corpus, options, count)
  end
  local order = dataset.order(count, options --[[@as table]])
  return count, function(first, size)
    local rows = {}
    for row = 1, size do
      local window, key = order(first + row - 1)
      local shift = key % length -- so that later passes do not repeat the same windows
      rows[row] = corpus.read(math.min(window * length + shift, corpus.size - length - 1), length + 1, row > 1)
    end
    return feeds(corpus, rows, options)
  end
end

---Rows of whole records, with padding after them.
---@param corpus ms.data.Corpus
---@param rows integer[][] the documents of each
---@param options ms.data.SampleOptions
---@param is_rejected? boolean
---@return ms.data.Batch
local function record_feeds(corpus, rows, options, is_rejected)
  local length, texts, scored, starts = options.length, {}, {}, {}
  for row, numbers in ipairs(rows) do
    local ids, used = {}, 0
    for i, number in ipairs(numbers) do
      ids[i], scored[#scored + 1] = paired.read(corpus, number, length + 1, is_rejected)
      starts[#starts + 1] = options.pack and ("<i4"):pack(used):rep(#scored[#scored]) or nil
      used = used + #scored[#scored]
    end
    local text, padding = table.concat(ids), length + 1 - used
    texts[row], scored[#scored + 1] = text .. ("\0"):rep(#corpus.read(0, 1, true) * padding), ("\0"):rep(padding)
    starts[#starts + 1] = options.pack and ("<i4"):pack(used):rep(padding) or nil
  end
  local batch, shape = feeds(corpus, texts, options), { #rows, length + 1 }
  local is_scored = ms.from_bytes(table.concat(scored), shape, "bool"):slice(2, 2, length + 1)
  batch.labels = ms.where(is_scored, batch.labels, UNSCORED)
  if options.pack then
    batch.key_start = ms.from_bytes(table.concat(starts), shape, "int32", "int64"):slice(2, 1, length)
    batch.positions = ms.arange(length) - batch.key_start
  end
  return batch
end

---@param corpus ms.data.Corpus
---@param rows integer[][]
---@param options ms.data.SampleOptions
---@return ms.data.Batch
local function preference_feeds(corpus, rows, options)
  local batch = {}
  for _, side in ipairs { "chosen_", "rejected_" } do
    for name, feed in pairs(record_feeds(corpus, rows, options, side == "rejected_")) do
      batch[side .. name] = feed
    end
  end
  return batch
end

---A record to each row, or with `pack` as many as fit.
---@param corpus ms.data.Corpus
---@param options ms.data.SampleOptions
---@return integer count
---@return fun(first: integer, size: integer): ms.data.Batch
---@return table<integer, integer>? record_lengths
local function whole_records(corpus, options)
  local survey = paired.check(corpus, options)
  local count = corpus.documents - #survey.gaps
  local records_of
  if options.pack then
    local function size_of(kept)
      return math.min(paired.length(corpus, paired.document_of(survey.gaps, kept), true), options.length) + 1
    end
    count, records_of = pack(count, size_of, options.length + 1, options --[[@as table]])
  else
    local order = dataset.order(count, options --[[@as table]])
    function records_of(index)
      return { (order(index)) }
    end
  end
  local function make(first, size)
    local rows = {}
    corpus.document(0) -- checks the file before the reads that take it on trust
    for row = 1, size do
      rows[row] = {}
      for i, kept in ipairs(records_of(first + row - 1)) do
        rows[row][i] = paired.document_of(survey.gaps, kept)
      end
    end
    return (corpus.kind == "preference" and preference_feeds or record_feeds)(corpus, rows, options)
  end
  return count, make, not (options.pack or options.streams) and survey.lengths or nil
end

---Cuts a corpus into samples for a language model, with the feeds `tokens` and `labels`. Preferences have them twice,
---after `chosen_` and after `rejected_`.
---@param corpus ms.data.Corpus
---@param given ms.data.SampleOptions
---@return ms.data.Samples
function samples.next_token(corpus, given)
  corpora.check("data.samples", corpus)
  local options = check.options("data.samples", given, OPTIONS)
  local stored, length = corpus.stored or "uint8", options.length
  if corpus.row or not stored:find "int" then
    local shape = check.shape_text { corpus.size, table.unpack(corpus.row or {}) }
    local message = "%s holds %s%s, but tokens are integers in one dimension; for other arrays use ms.data.arrays"
    check.fail(message, corpus.name, stored, shape)
  elseif not options.eod and (options.reset_attention or options.reset_positions or options.mask_eod) then
    check.fail "data.samples: reset_attention, reset_positions and mask_eod need eod, the id that ends a document"
  elseif options.streams and options.reset_positions then
    check.fail "data.samples: streams have no feed `positions`; leave reset_positions out"
  elseif options.pack and (options.streams or corpus.kind == "preference") then
    local what = options.streams and "streams" or "preferences"
    check.fail("%s cannot be packed, since each needs a row of its own; leave out --pack", what)
  end
  if options.pack and corpus.blank then -- windows with the same feeds
    options.eod, options.reset_attention, options.reset_positions = 0, true, true
  elseif options.pack then
    corpus = paired.of_documents(corpus)
  end
  local count, make, record_lengths = (corpus.pairs and whole_records or windows)(corpus, options)
  local made = dataset.new(count, function(first, size)
    if size > MOST_TOKENS // length then
      local message = "a batch of %d samples of %d tokens is above the limit of 2^27 tokens; lower the batch size or "
        .. "the sequence length"
      check.fail(message, size, length)
    end
    return make(first, size)
  end)
  made.length, made.rows = length, not corpus.pairs and options.streams or nil
  made.record_lengths = record_lengths
  return made
end

---Windows of `length` tokens, in the feed `tokens`, for samples of another kind to be made from.
---@param what string
---@param corpus ms.data.Corpus
---@param length integer
---@param o { seed: integer, shuffle: boolean, vocabulary: integer? }
---@return ms.data.Samples
function samples.plain(what, corpus, length, o)
  corpora.check(what, corpus)
  if corpus.pairs then
    check.fail("%s: %s holds prompts and completions, but this model trains on plain text", what, corpus.name)
  end
  return samples.next_token(corpus, { length = length, seed = o.seed, shuffle = o.shuffle, vocabulary = o.vocabulary })
end

return samples
