-- ms.tokenizer: text to ids and back, from the files that Hugging Face and Megatron use.
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local ends = require "moonshard.tokenizer.ends"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"
local megatron = require "moonshard.tokenizer.megatron"
local read = require "moonshard.tokenizer.read"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"
local templates = require "moonshard.tokenizer.templates"
local turns = require "moonshard.tokenizer.turns"

local tokenizer = {}

---@class ms.Tokenizer
---@field size integer the largest id, plus 1
---@field eod? integer the id that training writes at the end of a document
---@field end_tokens integer[] all that stop generation, that one first
---@field end_of_turn? integer the first special token that its chat template writes after an answer
---@field bad_eod? string why there is no eod, if its files name one that it lacks
---@field bos? integer the id that begins a document
---@field before integer[] what its template puts before a text
---@field hash string equal for tokenizers that give the same ids
---@field files ms.TokenizerFiles for a save or an export to carry along
---@field eos? ms.tokenizer.Named what its own settings call the end
---@field named? table<string, string> the tokens that its settings name, such as eos_token
---@field added? table[] its added tokens, as a tokenizer.json lists them
---@field model_type? string BPE, WordPiece, Unigram or SentencePiece
---@field sentencepiece? table the name of its .model among the files, and the steps around that
---@field spells_markers? boolean it looks for no special tokens in a text
---@field lowercase? boolean for BERT's kind
---@field claims ms.tokenizer.Claims what its end tokens were settled from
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

---@class ms.ChatOptions
---@field add_generation_prompt? boolean end with what opens the assistant's turn
---@field tools? table[] as JSON schemas
---@field documents? table[]
---@field variables? table<string, any> more for the template, such as enable_thinking
---@field score_from? integer for `encode_chat`: the first message whose answer may be scored

local CHAT = {
  add_generation_prompt = { "boolean", false },
  tools = { "table" },
  documents = { "table" },
  variables = { "table" },
}

local ENCODE_CHAT = tables.merged(CHAT, { score_from = { "integer", 1, min = 1 } })

---The text of a conversation, as the model's chat template writes it.
---@param messages table[] each with a `role` and a `content`
---@param given? ms.ChatOptions
---@return string
function Tokenizer:chat(messages, given)
  native_of(self, "chat")
  local options = check.options("chat", given, CHAT)
  local conversation = templates.prepare(self, check.argument("chat", "the messages", messages, "table"), options)
  local output, problem = templates.render(conversation, options.add_generation_prompt)
  return output and output.text or error(check.fail("%s", problem))
end

---The ids of a conversation, and whether each is scored: the assistant's are, through the end of its turn. Inside a
---message, the special tokens that frame turns are plain text.
---@param messages table[]
---@param given? ms.ChatOptions
---@return integer[] ids
---@return boolean[] scored
function Tokenizer:encode_chat(messages, given)
  native_of(self, "encode_chat")
  local options = check.options("encode_chat", given, ENCODE_CHAT)
  return turns.encode(self, check.argument("encode_chat", "the messages", messages, "table"), options)
end

---What decides the ids of a conversation besides `hash`, or nil if there is no chat template.
---@return string?
function Tokenizer:chat_hash()
  native_of(self, "chat_hash")
  local all = templates.of(self)
  local parts = { json.encode(self.named or {}), json.encode(self.end_tokens) }
  for name, template in sorted.pairs(all) do
    parts[#parts + 1] = name .. "=" .. template.source
  end
  return next(all) and ("%016x"):format(core.hash(table.unpack(parts))) or nil
end

---A copy with the chat template of a file, which saves and exports carry in place of its own.
---@param path string
---@return ms.Tokenizer
function Tokenizer:with_chat_template(path)
  native_of(self, "with_chat_template")
  check.argument("with_chat_template", "the path", path, "string")
  if not next(self.files) then
    local message = "the chat template '%s' needs a tokenizer with special tokens, but tokens are bytes here; give "
      .. "--tokenizer"
    check.fail(message, path)
  elseif self.sentencepiece and self.spells_markers then
    local message = "the chat template '%s' needs special tokens, which a SentencePiece model alone does not "
      .. "recognize; give --tokenizer a folder that also has its tokenizer_config.json"
    check.fail(message, path)
  end
  local copy = setmetatable(tables.merged(self), Tokenizer)
  copy.files = files.with_template(self.files, path)
  templates.verify(copy)
  ends.settle(copy, self.claims)
  return copy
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

local TYPED = { model = { "string", required = true }, type = { "string", required = true } }

---@param given table
---@return ms.Tokenizer
local function load_typed(given)
  local typed = check.options("tokenizer.load", given, TYPED)
  if not megatron.TYPES[typed.type] then
    local known = table.concat(sorted.keys(megatron.TYPES), ", ")
    check.fail("tokenizer.load: the type must be one of %s, not '%s'", known, typed.type)
  end
  return new(read.files(megatron.files(cache.resolve(typed.model, "tokenizer"), typed.type)))
end

---Reads a folder, a tokenizer.json, a vocab.json, a vocab.txt or a SentencePiece model; or GPT-2's or BERT's files,
---given by name; or a SentencePiece model as one of Megatron's types.
---@param source string|{ vocab: string, merges: string?, lowercase: boolean? }|{ model: string, type: string }
---@return ms.Tokenizer
function tokenizer.load(source)
  if type(check.argument("tokenizer.load", "the path", source, "string|table")) == "table" then
    if source.model or source.type then
      return load_typed(source --[[@as table]])
    end
    local named = check.options("tokenizer.load", source --[[@as table]], NAMED)
    local name = (named.merges or named.vocab:find "%.json$") and "vocab.json" or "vocab.txt"
    local found = { [name] = named.vocab, ["merges.txt"] = named.merges }
    return new(read.with_case(files.with_companions(found), named.lowercase))
  end
  source = cache.resolve(source --[[@as string]], "tokenizer")
  if (core.stat(source) or {}).kind == "folder" then
    local message = "'%s' holds no tokenizer: no tokenizer.json, vocab.json with merges.txt, vocab.txt or .model"
    return new(read.files(files.in_folder(source) or check.fail(message, source) --[[@as table]]))
  elseif files.is_model(source) then
    return new(read.files(files.with_companions(files.of_model(source))))
  end
  local name = source:find "vocab%.json$" and "vocab.json" or source:find "%.txt$" and "vocab.txt" or "tokenizer.json"
  return new(read.files(files.with_companions { [name] = source }))
end

---The tokenizer whose 256 ids are the bytes. It takes any bytes as text, and has no special tokens.
---@return ms.Tokenizer
function tokenizer.bytes()
  local native, size, hash = core.new_tokenizer()
  return new { native = native, size = size, before = {}, files = {}, hash = ("%016x"):format(hash) }
end

return check.entries(tokenizer)
