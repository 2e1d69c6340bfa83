-- Files of tokens: Megatron's, llm.c's, NumPy's, and bare ones such as nanoGPT writes.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local corpus = require "moonshard.data.corpus"
local folder = require "moonshard.data.folder"
local formats = require "moonshard.data.formats"

local tokens = {}

local NAMES = { indexed = "Megatron's tokens", ["llm.c"] = "llm.c's tokens", npy = "a NumPy array" }
local GPT2_VOCABULARY = 50257
local HEAD_BYTES, WINDOWS, WINDOW_TOKENS = 1 << 14, 64, 1 << 16

---@param path string
---@return string? path to map; nil if it is not that of tokens
---@return string? format
local function locate(path)
  local extension = formats.extension(path)
  if (extension == "bin" or extension == "idx") and core.stat(path) then
    local prefix = path:sub(1, -5)
    if core.stat(prefix .. ".idx") then
      return prefix, "indexed"
    end
    return path, "bytes"
  elseif extension == "npy" then
    return path, "npy"
  elseif (core.stat(path) or {}).kind ~= "file" and (core.stat(path .. ".idx") or core.stat(path .. ".bin")) then
    return path, "indexed"
  end
end

---@param head string
---@return boolean
local function has_llmc_header(head)
  local date = #head >= 4 and string.unpack("<i4", head) or 0
  return date == 20240520 or date == 20240801 or date // 10000 == 2024 and head:sub(513, 1024) == ("\0"):rep(512)
end

---Ids are below 2^18, so the upper halves of wider ones are nearly all zero.
---@param head string
---@return string stored
---@return integer bytes of a token
local function guess_type(head)
  local highest = { 0, 0, 0, 0 } -- at each place of four
  for i = 0, #head // 2 - 1 do
    highest[i % 4 + 1] = math.max(highest[i % 4 + 1], (string.unpack("<I2", head, 2 * i + 1)))
  end
  if #head < 16 or math.max(highest[2], highest[4]) >= math.min(4, highest[1] // 4 + 1) then
    return "uint16", 2
  elseif highest[3] + highest[4] == 0 then
    return "int64", 8
  end
  return "uint32", 4
end

---@param path string
---@param options ms.data.OpenOptions
---@return integer size
---@return string whose
local function vocabulary_of(path, options)
  local meta, tokenizer = path:match "^(.-)[^/]*$" .. "meta.pkl", options.tokenizer
  local own = core.stat(meta) and core.nanogpt_vocabulary(meta)
  if tokenizer and next(tokenizer.files) then
    if own and (own > tokenizer.size + 1024 or own < tokenizer.size // 2) then -- either may be padded
      local message = "'%s' says that '%s' has a vocabulary of %d, but the tokenizer has %d, so the ids would mean "
        .. "other tokens; train on the original text, or without this tokenizer"
      check.fail(message, meta, path, own, tokenizer.size)
    end
    return tokenizer.size, "the tokenizer's"
  elseif own then
    return own, "meta.pkl's"
  elseif (options.vocabulary or 0) > GPT2_VOCABULARY then
    return options.vocabulary, "the model's"
  end
  return GPT2_VOCABULARY, "GPT-2's"
end

---Of evenly spread windows, which cover a small file.
---@param bare ms.data.Corpus
---@return integer
local function highest_id(bare)
  local _ <close> = ms.eager()
  local highest = 0
  for offset = 0, bare.size - 1, math.max(WINDOW_TOKENS, bare.size // WINDOWS) do
    local ids = corpus.tensor(bare, offset, math.min(WINDOW_TOKENS, bare.size - offset))
    highest = math.max(highest, ids:max():item())
  end
  return highest
end

---@param path string
---@param bytes ms.data.Corpus the file's
---@param head string
---@param options ms.data.OpenOptions
---@return ms.data.Corpus
---@return string guess
local function open_bare(path, bytes, head, options)
  local function refuse(message, ...)
    local start = "'%s' has no llm.c header and no Megatron .idx file beside it, so it is read as raw token ids"
    check.fail(("%s, but %s"):format(start, message), path, ...)
  end
  local stored, width = guess_type(head)
  if bytes.size == 0 then
    refuse "it is empty"
  elseif not head:find "[\0-\8\14-\31]" and (select(2, utf8.len(head)) or #head) > #head - 4 then
    refuse "it holds text; rename it, or give --data-format bytes"
  elseif bytes.size % width ~= 0 then
    local message = "its %d bytes are not a whole number of %s values; copy it again, or save it with numpy.save"
    refuse(message, bytes.size, stored)
  end
  local bare = { name = bytes.name, size = bytes.size // width, stored = stored }
  function bare.read(offset, count, checked)
    return bytes.read(offset * width, count * width, checked)
  end
  local highest, size, whose = highest_id(bare), vocabulary_of(path, options)
  local fixed = options.vocabulary
  if highest >= size then
    local message = "as %s it has the id %d, outside %s vocabulary of %d; give the tokenizer that made it, or save it "
      .. "with numpy.save"
    refuse(message, stored, highest, whose, size)
  elseif fixed and highest >= fixed then
    local message = "'%s' has the token id %d, outside the model's vocabulary of %d; give the tokenizer that made it, "
      .. "or --vocab-size %d for %s vocabulary"
    check.fail(message, path, highest, fixed, size, whose)
  end
  return bare, ("raw token ids, assuming %s vocabulary of %d"):format(whose, size)
end

---@param path string
---@param options ms.data.OpenOptions
---@return string path of the part's one file, if this is a folder of tokens
local function file_of(path, options)
  local found, part = folder.read(path, options.format), options.part or "train"
  local files = found and (found.parts or { train = found.files })[part]
  if not files or options.format == "bytes" or formats.extension(files[1]) ~= "bin" then
    return path
  elseif files[2] then
    local message = "%s has %d token files; list them after --train-data-path and --valid-data-path"
    check.fail(message, folder.split_name(part, ("'%s'"):format(path)), #files)
  end
  return files[1]
end

---@param path string
---@param options ms.data.OpenOptions
---@return ms.data.Corpus? nil if the path is not that of tokens
function tokens.open(path, options)
  local mapped, format = locate(path)
  if not mapped then
    mapped, format = locate(file_of(path, options))
  end
  if not mapped or options.format == "bytes" and core.stat(path) then
    return nil
  end
  local opened, name = corpus.map(mapped, format --[[@as "npy"]]), NAMES[format]
  if format == "bytes" then
    local head = opened.read(0, math.min(opened.size, HEAD_BYTES))
    if has_llmc_header(head) then
      opened, name = corpus.map(mapped, "llm.c"), NAMES["llm.c"]
    else
      opened, name = open_bare(mapped, opened, head, options)
    end
  end
  local documents = opened.documents and check.counted(opened.documents, "document") .. ", " or ""
  local amount = check.counted(opened.size, opened.row and "row" or "token")
  local message = "read %s as %s: %s%s of %s; the loss covers all tokens"
  ms.notice(message:format(opened.name, name, documents, amount, opened.stored))
  opened.pretokenized = true
  return opened
end

return tokens
