-- Megatron's mock data, for timing a job with no file: documents of random lengths that count up from 1.
local check = require "moonshard.check"
local lists = require "moonshard.data.lists"
local random = require "moonshard.data.random"

local DOCUMENTS, LONGEST, BYTES = 100000, 4095, 4

local OPTIONS = {
  vocabulary = { "integer", min = 1, max = 1 << 31, required = true },
  eod = { "integer", min = 0, below = 1 << 31 },
}

---100,000 documents of 1 to 4,095 tokens. Each is 1, 2, 3 and so on, modulo the vocabulary, and then `eod`.
---@param given { vocabulary: integer, eod?: integer } `eod` is the last id by default
---@return ms.data.Corpus
return function(given)
  local options = check.options("data.mock", given, OPTIONS)
  local starts, ids = { 0 }, {}
  for i = 1, DOCUMENTS do
    starts[i + 1] = starts[i] + 1 + random.hash(0, i) % LONGEST
  end
  for i = 1, LONGEST do
    ids[i] = ("<i4"):pack(i % options.vocabulary)
  end
  local counting, eod = table.concat(ids), ("<i4"):pack(options.eod or options.vocabulary - 1)

  local function read(offset, count)
    local pieces, i, ending = {}, lists.count_up_to(starts, offset), offset + count
    while offset < ending do
      local stop = math.min(starts[i + 1] - 1, ending)
      pieces[#pieces + 1] = counting:sub(BYTES * (offset - starts[i]) + 1, BYTES * (stop - starts[i]))
      pieces[#pieces + 1] = stop < ending and eod or nil
      offset, i = starts[i + 1], i + 1
    end
    return table.concat(pieces)
  end
  return {
    name = "the mock data",
    size = starts[DOCUMENTS + 1],
    stored = "int32",
    pretokenized = true,
    read = read,
    documents = DOCUMENTS,
    document = function(number)
      return starts[number + 1], starts[number + 2], starts[number + 1]
    end,
    sequences = function(number)
      return { starts[number + 2] - starts[number + 1] }
    end,
  }
end
