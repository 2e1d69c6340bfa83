-- A corpus is a run of tokens that can be read anywhere. A file stays on disk, so its size does not matter.
local ms = require "moonshard"
local check = require "moonshard.check"

---@class ms.data.Corpus
---@field name string for messages
---@field size integer in tokens
---@field read fun(offset: integer, count: integer): string offsets count from 0; a token is a byte

local corpus = {}

local SCAN_BYTES = 1 << 20
local OPTIONS = { vocabulary = { "integer", 256, min = 1 }, name = { "string" } }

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

---A file's bytes as tokens. Nothing is decoded: a byte-order mark or a carriage return is data like the rest.
---@param path string
---@param given? { vocabulary?: integer, name?: string }
---@return ms.data.Corpus
function corpus.file(path, given)
  check.argument("data.file", "path", path, "string")
  local options = check.options("data.file", given, OPTIONS)
  local name = options.name or ("data file '%s'"):format(path)
  local function need(result, reason)
    if not result and reason then
      reason = reason:gsub("^.*: ", "")
      check.fail("cannot read %s: %s; give the path of a regular file that every rank can read", name, reason)
    end
    return result
  end

  local file = need(io.open(path, "rb"))
  file:setvbuf "no" -- samples are scattered, so reading ahead is wasted
  need(file:read(0)) -- a directory opens, and only fails here
  local size = need(file:seek "end")
  local function read(offset, count)
    need(file:seek("set", offset))
    local bytes = need(file:read(count))
    if not bytes or #bytes < count then
      check.fail("%s is now shorter than the %d bytes it had; leave it unchanged while training", name, size)
    end
    return bytes
  end
  return checked({ name = name, size = size, read = read }, options.vocabulary)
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

---Cuts a corpus into consecutive parts whose sizes are in proportion to the weights.
---@param whole ms.data.Corpus
---@param weights number[] such as { 90, 10 }
---@return ms.data.Corpus ... a part for each weight
function corpus.split(whole, weights)
  check.argument("data.split", "corpus", whole, "table")
  check.argument("data.split", "weights", weights, "table")
  local total = 0
  for i, weight in ipairs(weights) do
    check.argument("data.split", "weight " .. i, weight, { "number", min = 0, below = math.huge })
    total = total + weight
  end
  if total == 0 then
    check.fail("data.split: the weights add up to 0; give some such as { 90, 10 }")
  end

  local parts, so_far = {}, 0
  for i, weight in ipairs(weights) do
    local first = math.floor(whole.size * (so_far / total))
    so_far = so_far + weight
    parts[i] = {
      name = weight == total and whole.name or ("part %d of %s"):format(i, whole.name),
      size = math.floor(whole.size * (so_far / total)) - first,
      read = function(offset, count)
        return whole.read(first + offset, count)
      end,
    }
  end
  return table.unpack(parts)
end

return corpus
