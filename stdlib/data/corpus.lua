-- A corpus is a run of tokens, or of an array's rows, that can be read anywhere. A file is mapped and never loaded, so
-- its size does not matter.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local folder = require "moonshard.data.folder"

---Offsets and documents count from 0. With `checked`, a call takes on trust that the file is still whole.
---@class ms.data.Corpus
---@field name string for messages
---@field size integer in tokens or rows
---@field read fun(offset: integer, count: integer, checked?: boolean): string as ms.from_bytes takes them
---@field stored? string their type; a token is a byte by default
---@field row? integer[] a row's shape, in an array of several dimensions
---@field documents? integer
---@field document? fun(number: integer, checked?: boolean): integer, integer, integer start, end, a completion's start
---@field sequences? fun(number: integer, checked?: boolean): integer[] the lengths of a document's parts
---@field blank? boolean it stands for the data in `moonshard plan`
---@field pairs? boolean each document is a sample, of which some parts are scored
---@field kind? "pair"|"conversation"|"preference"|"record" of those
---@field apart? boolean its prompts and completions were tokenized each alone, and have no end token
---@field templated? boolean a chat template has rendered them
---@field pretokenized? boolean it was given as a file of tokens

local corpus = {}

local SCAN_BYTES = 1 << 20
local OPTIONS = { vocabulary = { "integer", 256, min = 1 }, name = { "string" } }

---@param what string
---@param source any
function corpus.check(what, source)
  if type(check.argument(what, "corpus", source, "table").read) ~= "function" then
    local found = source.batch and "a dataset" or "this table"
    check.fail("%s takes a corpus, such as one from ms.data.open or ms.data.npy, not %s", what, found)
  end
end

---Refuses at the start what the embedding would refuse at some later step.
---@param text ms.data.Corpus
---@param vocabulary integer
---@return ms.data.Corpus text
local function checked(text, vocabulary)
  if text.size == 0 then
    check.fail("%s is empty (0 bytes); give some text to train on", text.name)
  elseif vocabulary >= 256 then
    return text
  end
  local inside = ("^[\0-%s]*()"):format(string.char(vocabulary - 1))
  if string.char(vocabulary - 1):find "[]%%]" then -- these two cannot end a range in a pattern
    inside = ("^[\0-%s%%%s]*()"):format(string.char(vocabulary - 2), string.char(vocabulary - 1))
  end
  for offset = 0, text.size - 1, SCAN_BYTES do
    local chunk = text.read(offset, math.min(SCAN_BYTES, text.size - offset))
    local at = chunk:match(inside)
    if at <= #chunk then
      local message = "%s has the byte %d at offset %d, outside the vocabulary of %d; use a vocabulary of 256"
      check.fail(message, text.name, chunk:byte(at), offset + at - 1, vocabulary)
    end
  end
  return text
end

---A string's bytes as tokens.
---@param text string
---@param given? { vocabulary?: integer, name?: string } a byte that is not below `vocabulary` is an error
---@return ms.data.Corpus
function corpus.text(text, given)
  check.argument("data.text", "text", text, "string")
  local options = check.options("data.text", given, OPTIONS)
  local function read(offset, count)
    return text:sub(offset + 1, offset + count)
  end
  return checked({ name = options.name or "the text", size = #text, read = read }, options.vocabulary)
end

---@param path string
---@param format "bytes"|"npy"|"llm.c"|"indexed"
---@return ms.data.Corpus
function corpus.map(path, format)
  local file, about = core.map_file(path, format)
  local size = table.remove(about.shape, 1)
  return {
    name = ("'%s'"):format(path),
    size = size,
    stored = format ~= "bytes" and about.stored or nil,
    row = about.shape[1] and about.shape,
    documents = about.documents,
    read = function(...)
      return file:read(...)
    end,
    document = about.documents and function(...)
      return file:document(...)
    end,
    sequences = about.documents and function(...)
      return file:sequences(...)
    end,
  }
end

---A file's bytes as tokens. Nothing is decoded: a byte-order mark or a carriage return is data like the rest.
---@param path string
---@param given? { vocabulary?: integer, name?: string }
---@return ms.data.Corpus
function corpus.file(path, given)
  check.argument("data.file", "path", path, "string")
  local options = check.options("data.file", given, OPTIONS)
  local bytes = corpus.map(path, "bytes")
  bytes.name = options.name or bytes.name
  return checked(bytes, options.vocabulary)
end

---The rows of an .npy file, which stays on disk.
---@param path string
---@return ms.data.Corpus
function corpus.npy(path)
  return corpus.map(check.argument("data.npy", "path", path, "string"), "npy")
end

---Tokens or rows as a tensor. Floats become float32, and integers int64.
---@param source ms.data.Corpus
---@param bytes string those of `count` rows
---@param count integer
---@return ms.Tensor
function corpus.decode(source, bytes, count)
  local stored = source.stored or "uint8"
  local dtype = stored
  if stored ~= "bool" then
    dtype = stored:find "float" and "float32" or "int64"
  end
  return ms.from_bytes(bytes, { count, table.unpack(source.row or {}) }, stored, dtype)
end

---@param source ms.data.Corpus
---@param ids ms.Tensor some of its tokens
---@param vocabulary integer
function corpus.check_ids(source, ids, vocabulary)
  local lowest, highest = ids:min():item(), ids:max():item()
  if lowest < 0 or highest >= vocabulary then
    local message = "%s has the token id %d, outside the model's vocabulary of %d; "
      .. "give the tokenizer that made it, or a model with a larger vocabulary (--vocab-size)"
    check.fail(message, source.name, lowest < 0 and lowest or highest, vocabulary)
  end
end

---Loads tokens or rows. Floats become float32, and integers int64.
---@param source ms.data.Corpus
---@param offset? integer from 0
---@param count? integer all the rest by default
---@return ms.Tensor
function corpus.tensor(source, offset, count)
  corpus.check("data.tensor", source)
  offset = check.argument("data.tensor", "offset", offset or 0, { "integer", min = 0, max = source.size })
  local rest = source.size - offset
  count = check.argument("data.tensor", "count", count or rest, { "integer", min = 0, max = rest })
  return corpus.decode(source, source.read(offset, count), count)
end

---@param source ms.data.Corpus
---@return string unit for messages
function corpus.unit(source)
  return source.stored and "tokens" or "bytes"
end

---The standard library's own source, in ASCII, for trying things with no file at hand.
---@param given? { vocabulary?: integer }
---@return ms.data.Corpus
function corpus.builtin(given)
  local options = check.options("data.builtin", given, OPTIONS)
  local files = {}
  for _, source in ms.sorted_pairs(ms.sources()) do
    files[#files + 1] = source:gsub("[\128-\255]", "")
  end
  options.name = options.name or "the built-in text"
  return corpus.text(table.concat(files, "\n"), options)
end

---Where each part starts, in documents, and where the last ends. As Megatron rounds them.
---@param whole ms.data.Corpus
---@param shares number[] rising from 0 to 1
---@return integer[]? cuts nil if a part that has a share would get no document
local function document_cuts(whole, shares)
  local cuts = { 0 }
  for i = 2, #shares do
    cuts[i] = math.tointeger(tonumber(("%.0f"):format(whole.documents * shares[i])))
    if cuts[i] == cuts[i - 1] and shares[i] > shares[i - 1] and not whole.pairs then
      return nil
    end
  end
  return cuts
end

---@param whole ms.data.Corpus
---@param first integer
---@param size integer
---@return ms.data.Corpus
local function range(whole, first, size)
  local function read(offset, ...)
    return whole.read(first + offset, ...)
  end
  return { name = whole.name, size = size, read = read, stored = whole.stored, row = whole.row, blank = whole.blank }
end

---@param whole ms.data.Corpus
---@param from integer
---@param to integer exclusive
---@return ms.data.Corpus
local function documents(whole, from, to)
  local first = from < to and whole.document(from) or 0
  local part = range(whole, first, from < to and select(2, whole.document(to - 1)) - first or 0)
  part.documents, part.pairs, part.kind, part.templated = to - from, whole.pairs, whole.kind, whole.templated
  part.apart = whole.apart
  function part.sequences(number, ...)
    return whole.sequences(from + number, ...)
  end
  function part.document(number, ...)
    local start, ending, completion = whole.document(from + number, ...)
    return start - first, ending - first, completion - first
  end
  return part
end

---Three parts are what --split makes. Of any other number, only the script knows the use.
---@param whole string
---@param weights number[]
---@param index integer
---@param share number
---@return string
local function part_name(whole, weights, index, share)
  return folder.split_name(#weights == #folder.PARTS and folder.PARTS[index] or ("%.3g%%"):format(100 * share), whole)
end

---Cuts a corpus into consecutive parts in proportion to the weights: by documents if it has enough, else by tokens.
---@param whole ms.data.Corpus
---@param weights number[] such as { 90, 10 }
---@return ms.data.Corpus ... a part for each weight
function corpus.split(whole, weights)
  corpus.check("data.split", whole)
  local sums = corpus.running_sums("data.split", weights)
  local shares, total = {}, sums[#sums]
  for i, sum in ipairs(sums) do
    shares[i] = sum / total
  end

  local parts, cuts = {}, whole.documents and document_cuts(whole, shares)
  for i, weight in ipairs(weights) do
    local first, ending = math.floor(whole.size * shares[i]), math.floor(whole.size * shares[i + 1])
    parts[i] = cuts and documents(whole, cuts[i], cuts[i + 1]) or range(whole, first, ending - first)
    parts[i].name = weight == total and whole.name or part_name(whole.name, weights, i, weight / total)
    parts[i].blank = whole.blank
  end
  return table.unpack(parts)
end

---Checks a list of weights.
---@param what string
---@param weights number[]
---@return number[] sums 0, the first weight, and so on to their total
function corpus.running_sums(what, weights)
  local sums = { 0.0 }
  for i, weight in ipairs(check.argument(what, "weights", weights, "table")) do
    sums[i + 1] = sums[i] + check.argument(what, "weight " .. i, weight, { "number", min = 0, below = math.huge })
  end
  if sums[#sums] == 0 or sums[#sums] == math.huge then
    check.fail("%s: the weights add up to %g; give weights such as { 90, 10 }", what, sums[#sums])
  end
  return sums
end

return corpus
