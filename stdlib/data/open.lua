-- From a path of any kind to its corpus, with a line that says how it was read.
local ms = require "moonshard.base"
local cached = require "moonshard.data.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local corpus = require "moonshard.data.corpus"
local ends = require "moonshard.tokenizer.ends"
local fingerprint = require "moonshard.data.fingerprint"
local folder = require "moonshard.data.folder"
local formats = require "moonshard.data.formats"
local inputs = require "moonshard.data.inputs"
local token_files = require "moonshard.data.tokens"
local tokenizers = require "moonshard.tokenizer"

local OPTIONS = {
  tokenizer = { "table" },
  format = { "string", choices = formats.CHOICES },
  part = { "string", choices = folder.PARTS },
  key = { "string" },
  pair_keys = { "table" },
  ignore_keys = { "table" },
  pair_format = { "string", choices = { "chat", "plain" } },
  eod = { "integer", min = 0 },
  apart = { "boolean", false },
  add_special = { "boolean", true },
  skip_bad_records = { "integer", min = 0 },
  cache = { "string" },
  vocabulary = { "integer", min = 1 },
}

---@class ms.data.OpenOptions
---@field tokenizer? ms.Tokenizer without one, a token is a byte
---@field format? "text"|"bytes"|"records" by default the name and the start of each file say
---@field part? "train"|"validation"|"test" of a folder whose names split it; "train" by default
---@field key? string of the text in records; "text" by default
---@field pair_keys? string[] of the prompt, then of the completion; found by themselves if they have usual names
---@field ignore_keys? string[] stay out of a prompt
---@field pair_format? "chat"|"plain" whether strings become turns for the chat template; by default their keys say
---@field eod? integer ends each document; the tokenizer's by default
---@field apart? boolean tokenizes a prompt and its completion each alone and with no end token, for ms.data.targets
---@field add_special? boolean puts the tokenizer's template around each document, as by default
---@field skip_bad_records? integer so many may be left out, and are listed
---@field cache? string the folder for the tokens of texts
---@field vocabulary? integer for bytes, as in ms.data.file, and for bare tokens

---@param options ms.data.OpenOptions
local function check_options(options)
  if options.tokenizer and not options.tokenizer.native then
    check.fail "data.open: the tokenizer must come from ms.tokenizer.load or ms.tokenizer.bytes"
  end
  for name, fewest in ms.sorted_pairs { pair_keys = 2, ignore_keys = 0 } do
    for i = 1, options[name] and math.max(#options[name], fewest) or 0 do
      check.argument("data.open", ("%s[%d]"):format(name, i), options[name][i], "string")
    end
  end
  local has_keys = options.key or options.pair_keys or options.ignore_keys
  if options.key and options.pair_keys then
    check.fail "data.open: key and pair_keys conflict; give one of them"
  elseif has_keys and (options.format or "records") ~= "records" then
    check.fail("data.open: keys apply only to records, but the format is %s; remove one of the two", options.format)
  elseif options.format == "bytes" and options.tokenizer and next(options.tokenizer.files) then
    check.fail "data.open: the format bytes makes each byte a token, so it takes no tokenizer; remove one of the two"
  end
end

---@param path string
---@param options ms.data.OpenOptions
---@return { name: string, list: ms.data.Input[], leader?: ms.data.Input, others?: string[] }
local function find_files(path, options)
  local found, source = folder.read(path, options.format), { name = ("'%s'"):format(path) }
  local files, part = found and found.files or { path }, options.part or "train"
  if found and found.parts then
    files, source.name = found.parts[part], folder.split_name(part, source.name)
    if not files then
      local message = "'%s' is split by its file names, but has no %s file; give the paths of the files to read"
      check.fail(message, path, part)
    end
  elseif part ~= "train" then
    local message = "data.open: '%s' is not a folder that is split by file names, so it has no %s split; use data.split"
    check.fail(message, path, part)
  end
  for _, file in ipairs(files) do
    if (core.stat(file) or {}).kind == "other" then
      local message = "'%s' is a pipe or a device, which training cannot read twice; save it as a file, or use "
        .. "moonshard tokenize"
      check.fail(message, file)
    end
  end
  local keys = options.pair_keys or { options.key }
  source.list, source.leader = inputs.list(files, options.format, keys, options.skip_bad_records)
  source.others = found and found.others
  return source
end

---Checks a text, and says whether it has neither a byte-order mark nor CRLF, so that its bytes are its tokens.
---@param input ms.data.Input
---@return boolean
local function is_verbatim(input)
  if input.compression then
    return false
  end
  local reader <close>, length = core.open_text(input.path), 0
  repeat
    local taken = reader:check()
    length = length + taken
  until taken == 0
  return length == input.size
end

---@param source { name: string, list: ms.data.Input[] }
---@param tokenizer ms.Tokenizer
---@param recipe { fields: ms.data.Fields, eod?: integer, apart?: boolean }
local function check_pairs(source, tokenizer, recipe)
  local fields = recipe.fields
  for _, input in ipairs(source.list) do
    if input.format == "text" and input.size > 0 then
      local message = "%s holds %ss, but '%s' is plain text; move it out of the folder, and give it as a path of its "
        .. "own"
      check.fail(message, source.name, fields.kind, input.path)
    end
  end
  if fields.templated and not tokenizer:chat_hash() then
    local message = "%s %s, but the tokenizer has no chat template; use an instruction-tuned model, or give "
      .. "--chat-template FILE"
    check.fail(message, source.name, fields.has_messages and "holds chat messages" or "is to be read as chat")
  elseif not (recipe.eod or recipe.apart or fields.templated) and next(tokenizer.files) then
    local message = "%s holds %ss, but the tokenizer has no EOS token, so the model would never learn to stop; give "
      .. "the id of one with --eod-id"
    check.fail(message, source.name, fields.kind)
  end
end

---@param path string
---@param options ms.data.OpenOptions
---@return ms.data.Corpus
local function open_texts(path, options)
  local source, tokenizer = find_files(path, options), options.tokenizer or tokenizers.bytes()
  local first, leader = source.list[1], source.leader
  local is_alone = first.path == path and (first.format == "text" or first.format == "bytes")
  if is_alone and not next(tokenizer.files) and (first.format == "bytes" or is_verbatim(first)) then
    local bytes = corpus.file(path, { vocabulary = options.vocabulary })
    inputs.report(source, {}, { documents = 1, tokens = bytes.size, empty = 0, used = 0 })
    return bytes
  end
  local recipe = { name = source.name, add_special = options.add_special, most_bad = options.skip_bad_records }
  local can_chat = not options.apart and tokenizer:chat_hash() ~= nil
  recipe.fields = leader and inputs.fields(leader, recipe.most_bad, options, can_chat) or {}
  recipe.apart = options.apart and recipe.fields.kind == "pair" and not recipe.fields.templated
  recipe.add_special = recipe.add_special and not recipe.apart
  recipe.eod = not (is_alone or recipe.apart) and (options.eod or tokenizer.eod) or nil
  check.argument("data.open", "eod", recipe.eod or 0, { "integer", below = tokenizer.size })
  if not (is_alone or recipe.eod or recipe.apart or recipe.fields.templated) then
    ends.check(tokenizer, source.name)
  end
  if recipe.fields.kind then
    check_pairs(source, tokenizer, recipe)
    recipe.ends = tokenizer.end_tokens
  end
  local tokens, counts = cached(source.list, tokenizer, recipe, options.cache)
  inputs.report(source, recipe.fields, counts)
  tokens.apart = recipe.apart or nil
  return tokens
end

---Opens text, records, a folder of either, or a file of tokens. Every rank calls it.
---@param path string
---@param given? ms.data.OpenOptions
---@return ms.data.Corpus
return function(path, given)
  check.argument("data.open", "path", path, "string")
  local options = check.options("data.open", given, OPTIONS)
  check_options(options)
  local opened = token_files.open(path, options) or open_texts(path, options)
  fingerprint.check_copies(opened)
  return opened
end
