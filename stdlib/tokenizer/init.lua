-- ms.tokenizer: text to ids and back, from the files that Hugging Face and Megatron use.
local check = require "moonshard.check"
local core = require "moonshard.core"
local ends = require "moonshard.tokenizer.ends"
local files = require "moonshard.tokenizer.files"
local read = require "moonshard.tokenizer.read"

local tokenizer = {}

---@class ms.Tokenizer
---@field size integer the largest id, plus 1
---@field eod? integer the id that training writes at the end of a document
---@field end_tokens integer[] all that stop generation, that one first
---@field bad_eod? string why there is no eod, if its files name one that it lacks
---@field bos? integer the id that begins a document
---@field before integer[] what its template puts before a text
---@field hash string equal for tokenizers that give the same ids
---@field files ms.TokenizerFiles for a save or an export to carry along
---@field eos? ms.tokenizer.Named what its own settings call the end
---@field added? table[] its added tokens, as a tokenizer.json lists them
---@field model_type? string BPE, WordPiece or Unigram
---@field lowercase? boolean for BERT's kind
---@field native any for the readers of corpora
local Tokenizer = { __name = "ms.Tokenizer" }
Tokenizer.__index = Tokenizer

---@param self any
---@param what string
---@return any
local function native_of(self, what)
  if getmetatable(self) ~= Tokenizer then
    check.fail("%s is a method; call it with a colon, as in tokenizer:%s(...)", what, what)
  end
  return self.native
end

local ENCODE = { add_special = { "boolean", false }, special_as_text = { "boolean", false } }

---The ids of a text. `add_special` wraps them as the tokenizer's template says, as in [CLS] and [SEP]. A special marker
---inside the text becomes its one id, unless `special_as_text` has it spelled out.
---@param text string
---@param given? { add_special: boolean?, special_as_text: boolean? }
---@return integer[]
function Tokenizer:encode(text, given)
  local native, options = native_of(self, "encode"), check.options("encode", given, ENCODE)
  check.argument("encode", "the text", text, "string")
  return native:encode(text, options.add_special, options.special_as_text)
end

local DECODE = { skip_special = { "boolean", false } }

---The text of some ids. Bytes that do not make a character become U+FFFD.
---@param ids integer[]|ms.Tensor
---@param given? { skip_special: boolean? }
---@return string
function Tokenizer:decode(ids, given)
  local native, options = native_of(self, "decode"), check.options("decode", given, DECODE)
  if check.is_tensor(check.argument("decode", "the ids", ids, "table|tensor")) then
    ids = ids.ndim == 1 and ids:totable() or check.fail("decode: the ids must have one dimension, not %d", ids.ndim)
  end
  return native:decode(ids, options.skip_special)
end

---The id of a token, as the vocabulary spells it.
---@param token string
---@return integer?
function Tokenizer:id(token)
  return native_of(self, "id"):id(check.argument("id", "the token", token, "string"))
end

---The token with an id, as the vocabulary spells it.
---@param id integer
---@return string?
function Tokenizer:token(id)
  return native_of(self, "token"):token(check.argument("token", "the id", id, "integer"))
end

check.entries(Tokenizer)

---@param fields table
---@return ms.Tokenizer
local function new(fields)
  setmetatable(fields, Tokenizer)
  ends.settle(fields, ends.of_tokenizer(fields))
  return fields
end

---The tokenizer's files in a folder, by name, or nil if it has no tokenizer.
---@param folder string
---@return ms.TokenizerFiles?
function tokenizer.find(folder)
  return files.in_folder(check.argument("tokenizer.find", "the folder", folder, "string"))
end

local NAMED = { vocab = { "string", required = true }, merges = { "string" }, lowercase = { "boolean" } }

---Reads a folder, a tokenizer.json, a vocab.json or a vocab.txt; or GPT-2's or BERT's files, given by name.
---@param source string|{ vocab: string, merges: string?, lowercase: boolean? }
---@return ms.Tokenizer
function tokenizer.load(source)
  if type(check.argument("tokenizer.load", "the path", source, "string|table")) == "table" then
    local named = check.options("tokenizer.load", source --[[@as table]], NAMED)
    local name = (named.merges or named.vocab:find "%.json$") and "vocab.json" or "vocab.txt"
    local found = { [name] = named.vocab, ["merges.txt"] = named.merges }
    return new(read.with_case(files.with_companions(found), named.lowercase))
  end
  ---@cast source string
  if (core.stat(source) or {}).kind == "folder" then
    local message = "'%s' holds no tokenizer: no tokenizer.json, vocab.json with merges.txt, or vocab.txt"
    return new(read.files(files.in_folder(source) or check.fail(message, source) --[[@as table]]))
  end
  local name = source:find "vocab%.json$" and "vocab.json"
    or source:find "%.txt$" and "vocab.txt"
    or source:find "%.model$" and "tokenizer.model"
    or "tokenizer.json"
  return new(read.files(files.with_companions { [name] = source }))
end

---The tokenizer whose 256 ids are the bytes. It takes any bytes as text, and has no special tokens.
---@return ms.Tokenizer
function tokenizer.bytes()
  local native, size, hash = core.new_tokenizer()
  return new { native = native, size = size, before = {}, files = {}, hash = ("%016x"):format(hash) }
end

return check.entries(tokenizer)
