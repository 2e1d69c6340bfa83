-- The defaults of --seq-length and --micro-batch-size, which follow the data.
local ms = require "moonshard.base"
local duration = require "moonshard.training.duration"
local paired = require "moonshard.data.pairs"
local samples = require "moonshard.training.samples"

local length = {}

local SHORTEST = 8 -- a text that has no room for this is refused, or left out
local PACKED_STEPS = 10 -- packed rows are shortened, down to the longest record, until a pass has so many steps
local MICROBATCH_TOKENS = 4096 -- of long records, a loaded model takes no more at a time unless it is told to

---@param corpus ms.data.Corpus
---@param limit integer
---@return integer length that of the longest pair within the limit, or the limit if there is none
local function longest_pair(corpus, limit)
  local longest
  for i = 0, corpus.documents - 1 do
    local own = paired.length(corpus, i, i > 0)
    longest = own <= limit and math.max(longest or 1, own) or longest
  end
  return longest or corpus.documents > 0 and limit or 1
end

---The greatest length at which a text gives a sample.
---@param args table
---@param corpus ms.data.Corpus
---@param for_training? boolean
---@return integer
function length.room(args, corpus, for_training)
  local rows = for_training and samples.are_streams(args) and duration.batch_size(args) or 1
  return (corpus.size - 1) // (args.model == "t5" and 2 or rows) -- T5 hides up to half of what it reads
end

---Fits the longest pair, and lowers the default for text to what each text has room for.
---@param args table
---@param parts { corpus: ms.data.Corpus, room?: integer }[] with no room, a text does not count
function length.settle(args, parts)
  local limit, pair, text, kind = args.seq_length_limit, nil, nil, nil
  for _, part in ipairs(limit and parts or {}) do
    if part.corpus.pairs and (args.model == "bert" or args.model == "t5" and not part.corpus.apart) then
      return -- their samples refuse pairs, which a length of 1 would hide
    elseif part.corpus.pairs then
      local longest = longest_pair(part.corpus, args.long_pairs == "cut" and math.maxinteger or limit)
      pair, kind = math.max(pair or 1, math.min(longest, limit)), part.corpus.kind
    elseif part.room then
      text = math.min(text or args.seq_length, math.max(part.room, SHORTEST))
    end
  end
  if pair and args.pack then
    local filled = parts[1].corpus.size // (PACKED_STEPS * duration.batch_size(args))
    args.seq_length = math.max(pair, math.min(args.seq_length, filled))
    ms.notice(("--seq-length is %d, for packing whole %ss"):format(args.seq_length, kind))
  elseif pair and pair >= (text or 0) then
    ms.notice(("--seq-length is %d, to fit the longest %s that the model has room for"):format(pair, kind))
    args.seq_length = pair
  elseif text and text < args.seq_length then
    ms.notice(("--seq-length is %d, and not %d, to fit a short text"):format(text, args.seq_length))
    args.seq_length = text
  end
end

---Lowers the default of --micro-batch-size for long samples. The step keeps its samples.
---@param args table
---@param tokens integer of the longest sample
function length.limit_microbatch(args, tokens)
  local rows = math.max(MICROBATCH_TOKENS // tokens, 1)
  if rows < args.micro_batch_size and not args.given.micro_batch_size then
    args.global_batch_size, args.micro_batch_size = duration.batch_size(args), rows
    local message = "--micro-batch-size is %d, to save memory on long records; a step still has %d samples"
    ms.notice(message:format(rows, args.global_batch_size))
  end
end

---One long record sets the length, and so the memory of a microbatch.
---@param args table
---@param corpus ms.data.Corpus of the training data
function length.fit_microbatch(args, corpus)
  if corpus.pairs and args.loaded and not samples.are_streams(args) then
    length.limit_microbatch(args, args.seq_length * (corpus.kind == "preference" and 2 or 1))
  end
end

return length
