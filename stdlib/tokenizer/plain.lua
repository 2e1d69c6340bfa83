-- GPT-2's and BERT's own files hold only a vocabulary. These give the tokenizer.json that each of them stands for.
local check = require "moonshard.check"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"
local sorted = require "moonshard.sorted"

local plain = {}

---The tokens that the folder adds, and as special ones those that its settings name or that such vocabularies reserve.
---@param found ms.TokenizerFiles
---@param settings table
---@param vocab table<string, integer>
---@param reserved string[]
---@return table[]
local function added_tokens(found, settings, vocab, reserved)
  local by_content = {}
  for content, id in pairs(files.object(found["added_tokens.json"])) do
    by_content[content] = { content = content, id = id, normalized = true }
  end
  for key, content in pairs(settings) do
    reserved[#reserved + 1] = key:find "_token$" and content or nil
  end
  local more = settings.additional_special_tokens
  for _, token in ipairs(type(more) == "table" and more or {}) do
    reserved[#reserved + 1] = type(token) == "table" and token.content or token
  end
  for _, content in ipairs(reserved) do
    local id = vocab[content] or by_content[content] and by_content[content].id
    by_content[content] = id and { content = content, id = id, special = true }
  end
  local listed = settings.added_tokens_decoder
  for id, token in pairs(type(listed) == "table" and listed or {}) do
    if type(token) ~= "table" or type(token.content) ~= "string" then
      check.fail("'%s': the added token %s has no content", found["tokenizer_config.json"], id)
    end
    by_content[token.content], token.id = token, tonumber(id)
  end
  local list = json.array()
  for _, token in sorted.pairs(by_content) do
    list[#list + 1] = token
  end
  return list
end

---Byte-level BPE, from vocab.json and merges.txt.
---@param found ms.TokenizerFiles
---@param settings table
---@return table
function plain.bpe(found, settings)
  local path = found["merges.txt"]
  if not path then
    check.fail("'%s' needs its merges.txt, in the same folder or given by name", found["vocab.json"])
  end
  local vocab, merges = files.object(found["vocab.json"]), json.array()
  for number, line in ipairs(files.lines(path)) do
    if line:find "[^ \t]" and not line:find "^#version" then
      local a, b = line:match "^([^ ]+) ([^ \t]+)[ \t]*$"
      if not a then
        check.fail("'%s', line %d: a merge must be two tokens with a space between them", path, number)
      elseif not (vocab[a] and vocab[b] and vocab[a .. b]) then
        local lacking = not vocab[a] and a or not vocab[b] and b or a .. b
        check.fail("'%s', line %d: '%s' is not in '%s'; are they a pair?", path, number, lacking, found["vocab.json"])
      end
      merges[#merges + 1] = a .. " " .. b
    end
  end
  if #merges == 0 then
    check.fail("'%s' holds no merges", path)
  end
  return {
    model = { type = "BPE", vocab = vocab, merges = merges },
    added_tokens = added_tokens(found, settings, vocab, { "<|endoftext|>" }),
    pre_tokenizer = { type = "ByteLevel", add_prefix_space = settings.add_prefix_space or false },
    decoder = { type = "ByteLevel" },
  }
end

---WordPiece, from vocab.txt: a token on each line.
---@param found ms.TokenizerFiles
---@param settings table
---@return table
function plain.wordpiece(found, settings)
  local vocab, cased = {}, false
  for number, line in ipairs(files.lines(found["vocab.txt"])) do
    local token = line:match "^.*[^ \t]"
    if token then
      vocab[token], cased = number - 1, cased or token:find "^[A-Z]" ~= nil
    end
  end
  if not next(vocab) then
    check.fail("'%s' holds no tokens", found["vocab.txt"])
  end
  local cls, sep = settings.cls_token or "[CLS]", settings.sep_token or "[SEP]"
  local wrapper = { type = "BertProcessing", cls = { cls, vocab[cls] }, sep = { sep, vocab[sep] } }
  return {
    model = {
      type = "WordPiece",
      vocab = vocab,
      unk_token = settings.unk_token or "[UNK]",
      continuing_subword_prefix = "##",
      max_input_chars_per_word = 100,
    },
    added_tokens = added_tokens(found, settings, vocab, { "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]" }),
    normalizer = {
      type = "BertNormalizer",
      lowercase = settings.do_lower_case == nil and not cased or settings.do_lower_case or false,
      strip_accents = settings.strip_accents,
      handle_chinese_chars = settings.tokenize_chinese_chars,
    },
    pre_tokenizer = { type = "BertPreTokenizer" },
    post_processor = vocab[cls] and vocab[sep] and wrapper,
    decoder = { type = "WordPiece", prefix = "##", cleanup = true },
  }
end

return plain
