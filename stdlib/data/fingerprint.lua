-- Hashes of data that cost the same whatever its size, and know nothing of its paths, times or stored type.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local corpora = require "moonshard.data.corpus"

local fingerprint = {}

local WINDOWS, WINDOW_TOKENS = 64, 1024

---@param corpus ms.data.Corpus
---@param windows integer
---@return integer
local function hash_corpus(corpus, windows)
  local facts = { corpus.size, corpus.pairs and corpus.documents or "" }
  local count = math.min(corpus.row and 1 or WINDOW_TOKENS, corpus.size)
  for i = 0, count > 0 and windows - 1 or -1 do
    local bytes = corpus.read((corpus.size - count) * i // (windows - 1), count, i > 0)
    facts[#facts + 1] = core.hash(corpora.decode(corpus, bytes, count):bytes())
    if corpus.pairs then
      local number = (corpus.documents - 1) * i // (windows - 1)
      local sequences = corpus.sequences(number, true)
      facts[#facts + 1] = table.concat({ corpus.document(number, true) }, ",")
      facts[#facts + 1] = #sequences > 2 and table.concat(sequences, ",") or nil
    end
  end
  return core.hash(table.concat(facts, " "))
end

---Covers the sizes, the weights' shares, and windows that are spread evenly from the first token to the last.
---@param members ms.data.Corpus[]
---@param weights? number[]
---@return integer
function fingerprint.of(members, weights)
  local _ <close> = ms.eager()
  local facts, total = {}, 0
  for _, weight in ipairs(weights or {}) do
    total = total + weight
  end
  for i, corpus in ipairs(members) do
    local share = weights and members[2] and math.floor(1e9 * weights[i] / total + 0.5) or ""
    facts[i] = ("%s %d"):format(share, hash_corpus(corpus, math.max(WINDOWS // #members, 2)))
  end
  return core.hash(table.concat(facts, " "))
end

---Hosts may each have a copy of their own, and ranks that read different samples would train on without a sign.
---@param corpus ms.data.Corpus
function fingerprint.check_copies(corpus)
  if ms.world_size() == 1 or ms.mesh().pretended then
    return
  end
  local _ <close> = ms.eager()
  local hash = fingerprint.of { corpus }
  for i, facts in ipairs(ms.all_gather(ms.tensor({ { corpus.size, hash } }, "int64")):totable()) do
    if facts[1] ~= corpus.size then
      local message = "%s has %d %s here, but %d on rank %d; give every host the same files"
      check.fail(message, corpus.name, corpus.size, corpora.unit(corpus), facts[1], i - 1)
    elseif facts[2] ~= hash then
      check.fail("%s is different here and on rank %d; give every host the same files", corpus.name, i - 1)
    end
  end
end

return fingerprint
