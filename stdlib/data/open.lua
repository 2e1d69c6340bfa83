-- Tells the kinds of data apart.
local ms = require "moonshard"
local cached = require "moonshard.data.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local corpus = require "moonshard.data.corpus"
local inputs = require "moonshard.data.inputs"

local OPTIONS = {
  tokenizer = { "table" },
  key = { "string" },
  pair_keys = { "table" },
  eod = { "integer", min = 0 },
  add_special = { "boolean", true },
  cache = { "string" },
  vocabulary = { "integer", min = 1 },
}

---@class ms.data.OpenOptions
---@field tokenizer? ms.Tokenizer without one, a token is a byte
---@field key? string of the text in JSON Lines; "text" by default
---@field pair_keys? string[] of the prompt and the completion; found by themselves if they have those names
---@field eod? integer ends each document; the tokenizer's by default
---@field add_special? boolean puts the tokenizer's template around each document, as by default
---@field cache? string the folder for the tokens of texts
---@field vocabulary? integer for bytes, as in ms.data.file

---@param path string
---@return ms.data.Corpus? tokens nil if the path is that of text
local function token_file(path)
  local extension = inputs.extension(path)
  if (extension == "bin" or extension == "idx") and core.stat(path) then
    local prefix = path:sub(1, -5)
    return core.stat(prefix .. ".idx") and corpus.map(prefix, "indexed") or corpus.map(path, "llm.c")
  elseif extension == "npy" then
    return corpus.npy(path)
  elseif (core.stat(path) or {}).kind ~= "file" and (core.stat(path .. ".idx") or core.stat(path .. ".bin")) then
    return corpus.map(path, "indexed")
  end
end

---@param first ms.data.Input
---@param options ms.data.OpenOptions
---@return string[]
local function choose_keys(first, options)
  if options.key or options.pair_keys or not first.is_json then
    return options.pair_keys or { options.key or "text" }
  end
  local record = inputs.first_record(first.path) or {} -- tokenizing will say what is wrong with it
  return not record.text and record.prompt and record.completion and { "prompt", "completion" } or { "text" }
end

---@param options ms.data.OpenOptions
local function check_options(options)
  if options.tokenizer and not options.tokenizer.native then
    check.fail "data.open: the tokenizer must come from ms.tokenizer.load or ms.tokenizer.bytes"
  elseif options.pair_keys then
    for i = 1, 2 do
      check.argument("data.open", ("pair_keys[%d]"):format(i), options.pair_keys[i], "string")
    end
  end
  if options.key and options.pair_keys then
    check.fail "data.open: key and pair_keys conflict; give one of them"
  end
end

---@param path string
---@param options ms.data.OpenOptions
---@return ms.data.Corpus
local function text_files(path, options)
  local list = inputs.list({ path }, options.key ~= nil or options.pair_keys ~= nil)
  for _, input in ipairs(list) do
    if not input.size then
      check.fail("'%s' is a pipe or a device, which training cannot read twice; use moonshard tokenize", input.path)
    end
  end
  local tokenizer = options.tokenizer or ms.tokenizer.bytes()
  local is_one_text = list[1].path == path and not list[1].is_json
  if is_one_text and not next(tokenizer.files) then
    return corpus.file(path, { vocabulary = options.vocabulary })
  end
  local eod = not is_one_text and (options.eod or tokenizer.eod) or nil
  check.argument("data.open", "eod", eod or 0, { "integer", below = tokenizer.size })
  local recipe = { name = ("'%s'"):format(path), keys = choose_keys(list[1], options), eod = eod }
  recipe.add_special = options.add_special
  return cached(list, tokenizer, recipe, options.cache)
end

---Hosts may each have a copy of their own, and ranks that read different samples would train on without a sign.
---@param opened ms.data.Corpus
local function check_copies(opened)
  local _ <close> = ms.eager()
  for i, size in ipairs(ms.all_gather(ms.tensor({ opened.size }, "int64")):totable()) do
    if size ~= opened.size then
      local message = "%s has %d %s here, but %d on rank %d; give every host the same files"
      check.fail(message, opened.name, opened.size, corpus.unit(opened), size, i - 1)
    end
  end
end

---Opens text, JSON Lines, a folder of either, or a file of tokens. Every rank calls it.
---@param path string
---@param given? ms.data.OpenOptions
---@return ms.data.Corpus
return function(path, given)
  check.argument("data.open", "path", path, "string")
  local options = check.options("data.open", given, OPTIONS)
  check_options(options)
  local opened = token_file(path) or text_files(path, options)
  if ms.world_size() > 1 then
    check_copies(opened)
  end
  return opened
end
