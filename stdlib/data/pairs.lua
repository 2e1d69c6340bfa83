-- Corpora whose documents are whole records: how long each is, which fit a length, and which tokens are scored.
--
-- A record is a list of sequences that are unscored and scored in turn. A preference has three: its prompt, the chosen
-- answer and the rejected one.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local lists = require "moonshard.data.lists"

local paired = {}

---@param corpus ms.data.Corpus
---@return string noun in the plural, for messages
function paired.noun(corpus)
  return (corpus.kind or "pair") .. "s"
end

---The documents of a text as records, in which everything is scored.
---@param corpus ms.data.Corpus
---@return ms.data.Corpus
function paired.of_documents(corpus)
  if corpus.pairs or corpus.blank then
    return corpus
  elseif (corpus.documents or 0) < 2 then
    check.fail("%s is a single text, so it has no records to pack; leave out --pack", corpus.name)
  end
  local records = { pairs = true, kind = "record" }
  function records.sequences(number, checked)
    local start, ending = corpus.document(number, checked)
    return { 0, ending - start }
  end
  return setmetatable(records, { __index = corpus })
end

---The length of a sample that holds all of a record. Its last token is only a label.
---@param corpus ms.data.Corpus
---@param number integer
---@param checked? boolean
---@return integer
function paired.length(corpus, number, checked)
  local start, ending, last = corpus.document(number, checked)
  if corpus.apart then -- each side gets an end token
    return math.max(last - start, ending - last) + 1
  elseif corpus.kind == "preference" then
    return ending - start - math.min(ending - last, corpus.sequences(number, true)[2]) - 1
  end
  return ending - start - 1
end

---It takes on trust that the file is still whole.
---@param corpus ms.data.Corpus
---@param number integer
---@param most integer tokens; the rest is cut off
---@param is_rejected? boolean of a preference, the second answer in place of the first
---@return string ids as the corpus stores them
---@return string scored a byte for each, 1 or 0. Nothing predicts the first
function paired.read(corpus, number, most, is_rejected)
  local at, skipped = corpus.document(number, true), 0
  local sequences, ids, scored = corpus.sequences(number, true), {}, {}
  if corpus.kind == "preference" then
    local other = table.remove(sequences, is_rejected and 2 or 3)
    skipped = is_rejected and other or 0
  end
  for i, size in ipairs(sequences) do
    local kept = math.min(size, most)
    ids[i], scored[i] = corpus.read(at, kept, true), (i % 2 == 0 and "\1" or "\0"):rep(kept)
    at, most = at + size + skipped, most - kept
  end
  return table.concat(ids), (table.concat(scored):gsub("^\1", "\0"))
end

---@class ms.data.PairSurvey
---@field long integer records above the length
---@field scored integer records that are kept, and keep some of what is scored
---@field gaps integer[] for each record that is left out, how many are kept before it
---@field longest integer the length that fits all
---@field lengths table<integer, integer> how many of those that are kept have each length

---@param corpus ms.data.Corpus
---@param length integer
---@param long_pairs? "drop"|"cut"
---@return ms.data.PairSurvey
function paired.survey(corpus, length, long_pairs)
  local long, scored, gaps, longest, lengths = 0, 0, {}, 0, {}
  for i = 0, corpus.documents - 1 do
    local own = paired.length(corpus, i, i > 0)
    local kept = math.min(own, length)
    if own > length and long_pairs ~= "cut" then
      gaps[#gaps + 1] = i - #gaps
    else
      lengths[kept] = (lengths[kept] or 0) + 1
      scored = scored + ((own <= length or corpus.apart or corpus.sequences(i, true)[1] <= length) and 1 or 0)
    end
    long, longest = long + (own > length and 1 or 0), math.max(longest, own)
  end
  return { long = long, scored = scored, gaps = gaps, longest = longest, lengths = lengths }
end

---Says at the start what the length will cost, rather than at some step of a long run.
---@param corpus ms.data.Corpus
---@param options { length: integer, long_pairs?: "drop"|"cut" }
---@return ms.data.PairSurvey
function paired.check(corpus, options)
  local survey, noun = paired.survey(corpus, options.length, options.long_pairs), paired.noun(corpus)
  local message = "%d of the %d %s in %s are longer than %d tokens (the longest has %d)"
  local text = message:format(survey.long, corpus.documents, noun, corpus.name, options.length, survey.longest)
  if corpus.documents == 0 then
    check.fail("%s has no %s; give more data", corpus.name, noun)
  elseif survey.scored == 0 then
    check.fail("%s, which leaves nothing to train on; raise --seq-length", text)
  elseif survey.long > survey.scored and not options.long_pairs then
    check.fail("%s; raise --seq-length, or give --long-pairs drop or --long-pairs cut", text)
  elseif survey.gaps[1] then
    ms.notice(text .. "; they are skipped")
  elseif survey.long > 0 and corpus.apart then
    ms.notice(text .. "; long prompts and completions are truncated")
  elseif survey.long > 0 then
    local lost = corpus.documents - survey.scored
    ms.notice(("%s; they are truncated, and %d lose their whole completion"):format(text, lost))
  end
  return survey
end

---@param gaps integer[] a survey's
---@param kept integer a record's number among those that are kept
---@return integer document
function paired.document_of(gaps, kept)
  return kept + lists.count_up_to(gaps, kept)
end

return paired
