-- A SentencePiece model as a tokenizer.json, for exports. transformers' own conversion depends on the class, and most
-- classes ignore the model's normalizer.
local components = require "moonshard.tokenizer.components"
local json = require "moonshard.json"
local pieces = require "moonshard.tokenizer.pieces"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"

local MARK = components.MARK
local NEVER = -1e9 -- the score of a piece that no text is cut into

---@param regex string
---@param content string
---@return table
local function replace(regex, content)
  return { type = "Replace", pattern = { Regex = regex }, content = content }
end

---@param spec table
---@return table[] steps
local function normalizers(spec)
  local steps, mark = json.array(), spec.escape_whitespaces and MARK or " "
  if spec.precompiled_charsmap ~= "" then
    steps[1] = { type = "Precompiled", precompiled_charsmap = spec.precompiled_charsmap }
  end
  local squeeze, suffix = spec.remove_extra_whitespaces, spec.add_dummy_prefix and spec.treat_whitespace_as_suffix
  steps[#steps + 1] = squeeze and replace([[\A +|(?<= ) +]], "") or nil
  steps[#steps + 1] = { type = "Replace", pattern = { String = " " }, content = mark }
  steps[#steps + 1] = suffix and replace([[(?<=[\s\S])\z]], mark) or nil
  steps[#steps + 1] = squeeze and replace(([[(?<!%s)%s+\z]]):format(mark, mark), suffix and mark or "") or nil
  steps[#steps + 1] = spec.add_dummy_prefix and not suffix and { type = "Prepend", prepend = mark } or nil
  return steps
end

---Every way to cut a piece in two, the best score first.
---@param model table
---@param ids table<string, integer>
---@return string[][]
local function merges_of(model, ids)
  local order, merges = {}, json.array()
  local function is_normal(text)
    return ids[text] and pieces.kind(model, ids[text]) == "normal"
  end
  for _, entry in ipairs(model.vocab) do
    order[#order + 1] = is_normal(entry[1]) and entry or nil
  end
  table.sort(order, function(a, b)
    return a[2] > b[2] or a[2] == b[2] and ids[a[1]] < ids[b[1]]
  end)
  for _, entry in ipairs(order) do
    for at in utf8.codes(entry[1]) do
      local left, right = entry[1]:sub(1, at - 1), entry[1]:sub(at)
      merges[#merges + 1] = is_normal(left) and is_normal(right) and { left, right } or nil
    end
  end
  return merges
end

---@param model table of pieces.parse
---@return table model
---@return string[] whole its user-defined pieces
local function model_of(model)
  local ids, scored, whole, unknown = {}, {}, {}, nil
  for i, entry in ipairs(model.vocab) do
    local kind = pieces.kind(model, i - 1)
    ids[entry[1]], unknown = i - 1, kind == "unknown" and i - 1 or unknown
    scored[i] = (kind == "normal" or kind == "user_defined") and entry or { entry[1], NEVER }
    whole[#whole + 1] = kind == "user_defined" and entry[1] or nil
  end
  if model.algorithm == "Unigram" then
    return { type = "Unigram", vocab = scored, unk_id = unknown, byte_fallback = model.byte_fallback }, {}
  end
  local bpe = { type = "BPE", vocab = ids, merges = merges_of(model, ids), unk_token = model.vocab[unknown + 1][1] }
  bpe.byte_fallback, bpe.fuse_unk, bpe.ignore_merges = model.byte_fallback, true, whole[1] ~= nil
  return bpe, whole
end

---@param whole string[]
---@return table? step that keeps each apart from its neighbours
local function isolating(whole)
  table.sort(whole, function(a, b)
    return #a > #b or #a == #b and a < b
  end)
  for i, text in ipairs(whole) do
    whole[i] = text:gsub("[%^$\\.*+?()[%]{}|]", "\\%0")
  end
  local pattern = { Regex = table.concat(whole, "|") }
  return whole[1] and { type = "Split", pattern = pattern, behavior = "Isolated", invert = false }
end

---@param tokenizer ms.Tokenizer
---@return table post_processor
local function template_of(tokenizer)
  local single, pair, markers = {}, {}, {}
  for i, id in ipairs(tokenizer.native:encode("", true)) do
    local token = tokenizer:token(id) --[[@as string]]
    single[i] = { SpecialToken = { id = token, type_id = 0 } }
    markers[token] = { id = token, ids = { id }, tokens = { token } }
  end
  local at = #tokenizer.before + 1
  table.insert(single, at, { Sequence = { id = "A", type_id = 0 } })
  table.move(single, 1, #single, 1, pair)
  table.move(single, 1, #single, #single + 1, pair)
  pair[#single + at] = { Sequence = { id = "B", type_id = 0 } }
  return { type = "TemplateProcessing", single = single, pair = pair, special_tokens = markers }
end

---@param tokenizer ms.Tokenizer one with a SentencePiece model
---@param listed table added_tokens_decoder
---@return table
return function(tokenizer, listed)
  local steps, added = tokenizer.sentencepiece, {} ---@cast steps -nil
  local model, whole = model_of(pieces.parse(tokenizer.files[steps.name]).model)
  for id, token in pairs(listed) do
    local entry = tables.merged({ id = math.tointeger(id) }, token)
    added[entry.id] = entry
  end
  local added_tokens, cuts = json.array(), json.array { steps.pre_tokenizer }
  for _, entry in sorted.pairs(added) do
    added_tokens[#added_tokens + 1] = entry
  end
  cuts[#cuts + 1] = isolating(whole)
  return {
    version = "1.0",
    added_tokens = added_tokens,
    normalizer = { type = "Sequence", normalizers = normalizers(steps.normalizer) },
    pre_tokenizer = cuts[1] and { type = "Sequence", pretokenizers = cuts },
    model = model,
    post_processor = template_of(tokenizer),
    decoder = components.piece_decoder(steps.decoder.add_dummy_prefix),
  }
end
