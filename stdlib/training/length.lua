-- The default of --seq-length, which follows the data.
local ms = require "moonshard.base"
local samples = require "moonshard.training.samples"
local setup = require "moonshard.training.setup"

local length = {}

local SHORTEST = 8 -- a text that has no room for this is refused, or left out

---@param corpus ms.data.Corpus
---@param limit integer
---@return integer length that of the longest pair within the limit, or the limit if there is none
local function longest_pair(corpus, limit)
  local longest
  for i = 0, corpus.documents - 1 do
    local start, ending = corpus.document(i, i > 0)
    longest = ending - start - 1 <= limit and math.max(longest or 1, ending - start - 1) or longest
  end
  return longest or corpus.documents > 0 and limit or 1
end

---The greatest length at which a text gives a sample.
---@param args table
---@param corpus ms.data.Corpus
---@param for_training? boolean
---@return integer
function length.room(args, corpus, for_training)
  local rows = for_training and samples.are_streams(args) and setup.global_batch_size(args) or 1
  return (corpus.size - 1) // (args.model == "t5" and 2 or rows) -- T5 hides up to half of what it reads
end

---Fits the longest pair, and lowers the default for text to what each text has room for.
---@param args table
---@param parts { corpus: ms.data.Corpus, room?: integer }[] with no room, a text does not count
function length.settle(args, parts)
  local limit, pair, text = args.seq_length_limit, nil, nil
  for _, part in ipairs(limit and parts or {}) do
    if part.corpus.pairs and (args.model == "bert" or args.model == "t5") then
      return -- their samples refuse pairs, which a length of 1 would hide
    elseif part.corpus.pairs then
      local longest = longest_pair(part.corpus, args.long_pairs == "cut" and math.maxinteger or limit)
      pair = math.max(pair or 1, math.min(longest, limit))
    elseif part.room then
      text = math.min(text or args.seq_length, math.max(part.room, SHORTEST))
    end
  end
  if pair and pair >= (text or 0) then
    ms.notice(("--seq-length is %d, to fit the longest pair that the model has room for"):format(pair))
    args.seq_length = pair
  elseif text and text < args.seq_length then
    ms.notice(("--seq-length is %d, and not %d, to fit a short text"):format(text, args.seq_length))
    args.seq_length = text
  end
end

return length
