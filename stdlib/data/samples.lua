-- Next-token samples. A sample depends only on the seed and its index, so every layout sees the same ones.
local ms = require "moonshard"
local check = require "moonshard.check"
local random = require "moonshard.data.random"

local MOST_TOKENS = 1 << 27 -- every rank builds the whole batch, at 16 bytes a token
local OPTIONS = {
  length = { "integer", min = 1, required = true },
  seed = { "integer", 0 },
  shuffle = { "boolean", true },
}

---@class ms.data.Samples
---@field count integer samples in one pass over the corpus; higher indices start another pass
---@field length integer tokens in a sample
---@field batch fun(self: ms.data.Samples, first: integer, size: integer): table samples first, first + 1, ... from 0

---Cuts a corpus into windows of length + 1 tokens, each sharing its last token with the next.
---@param corpus ms.data.Corpus
---@param given { length: integer, seed?: integer, shuffle?: boolean }
---@return ms.data.Samples
return function(corpus, given)
  check.argument("data.samples", "corpus", corpus, "table")
  local options = check.options("data.samples", given, OPTIONS)
  local length = options.length
  if corpus.size <= length then
    local message = "%s has %d bytes, too short for one sample of length %d and its last label; "
      .. "give more text or a shorter sequence length"
    check.fail(message, corpus.name, corpus.size, length)
  end
  local count = (corpus.size - 1) // length
  local permute = random.permutation(count)

  local function offset(index)
    local pass, position = index // count, index % count
    if not options.shuffle then
      return position * length
    end
    local key = random.hash(options.seed, pass)
    local shift = pass == 0 and 0 or key % length -- so that later passes do not repeat the same windows
    return math.min(permute(key, position) * length + shift, corpus.size - length - 1)
  end

  local function batch(_, first, size)
    check.argument("samples:batch", "first", first, { "integer", min = 0 })
    check.argument("samples:batch", "size", size, { "integer", min = 1 })
    if size > MOST_TOKENS // length then
      check.fail("a batch of %d samples of %d tokens is above the limit of 2^27 tokens; lower either", size, length)
    end
    local tokens, labels = {}, {}
    for row = 1, size do
      local window = corpus.read(offset(first + row - 1), length + 1)
      tokens[row], labels[row] = window:sub(1, -2), window:sub(2)
    end
    return {
      tokens = ms.from_bytes(table.concat(tokens), { size, length }, "uint8"),
      labels = ms.from_bytes(table.concat(labels), { size, length }, "uint8"),
    }
  end

  return { count = count, length = length, batch = check.entry(batch) }
end
