-- The flags that choose a tokenizer, for training and for `moonshard tokenize`.
local check = require "moonshard.check"
local ends = require "moonshard.tokenizer.ends"
local files = require "moonshard.tokenizer.files"
local hf = require "moonshard.formats.hf"
local megatron = require "moonshard.tokenizer.megatron"
local rules = require "moonshard.training.flags.rules"
local specials = require "moonshard.tokenizer.specials"
local tokenizers = require "moonshard.tokenizer"

---A save records the tokenizer's hash in place of such a flag.
---@param names string
---@param help string
---@return ms.training.Flag
local function naming(names, help)
  return { names, rules.TEXT, help, neutral = true }
end

local group = {
  "Tokenizer",
  naming(
    "--tokenizer --tokenizer-model --tokenizer-model-path",
    "A model's folder or name, tokenizer.json, vocab.txt or a .model file (one token per byte)"
  ),
  naming("--vocab-file", "GPT-2's vocab.json or BERT's vocab.txt, instead of --tokenizer"),
  naming("--merge-file", "GPT-2's merges.txt"),
  naming("--tokenizer-type", "Megatron's tokenizer type; for BERT it sets the lower-casing"),
  naming("--chat-template", "Jinja file with a chat template, which checkpoints and exports keep (the model's)"),
  { "--eod-id", rules.count(nil, 0), "Token id that ends a document (the model's)", derive = rules.from_save },
}

-- Which of the files each type needs.
local TYPES = {
  GPT2BPETokenizer = "--vocab-file and --merge-file",
  BertWordPieceLowerCase = "--vocab-file",
  BertWordPieceCase = "--vocab-file",
  HuggingFaceTokenizer = "--tokenizer",
  Llama2Tokenizer = "--tokenizer",
  SentencePieceTokenizer = "--tokenizer",
  GPTSentencePieceTokenizer = "--tokenizer",
  YuanTokenizer = "--tokenizer",
}

local LOWERCASE = { BertWordPieceLowerCase = true, BertWordPieceCase = false }

---@param args table
local function check_flags(args)
  local kind = args.tokenizer_type
  local given = args.vocab_file and "--vocab-file" or "--tokenizer"
  if args.merge_file then
    given = TYPES.GPT2BPETokenizer
  end
  if args.tokenizer and (args.vocab_file or args.merge_file) then
    check.fail "--tokenizer conflicts with --vocab-file and --merge-file; give only one kind"
  elseif args.merge_file and not args.vocab_file then
    check.fail "--merge-file needs --vocab-file; add it"
  elseif kind and not TYPES[kind] then
    local message = "--tokenizer-type %s is not supported; leave it out, and give --tokenizer with a tokenizer.json"
    check.fail(message, kind)
  elseif kind and (TYPES[kind] ~= given or not (args.tokenizer or args.vocab_file)) then
    check.fail("--tokenizer-type %s needs %s, and takes no other tokenizer file", kind, TYPES[kind])
  elseif args.vocab_file and not args.merge_file and args.vocab_file:find "%.json$" then
    check.fail("--vocab-file %s needs --merge-file; add it, or give a tokenizer.json to --tokenizer", args.vocab_file)
  end
end

---A Llama2Tokenizer may also be given the tokenizer.json that was made of its model.
---@param args table
---@return boolean
local function is_sentencepiece(args)
  if args.tokenizer_type ~= "Llama2Tokenizer" then
    return megatron.TYPES[args.tokenizer_type] ~= nil
  end
  return files.is_model(args.tokenizer) or files.SENTENCEPIECE[files.vocabulary(files.in_folder(args.tokenizer) or {})]
end

---@param args table
---@return ms.Tokenizer?
local function typed(args)
  if is_sentencepiece(args) then
    return tokenizers.load { model = args.tokenizer, type = args.tokenizer_type }
  elseif args.tokenizer then
    return tokenizers.load(args.tokenizer)
  elseif args.vocab_file then
    local lowercase = LOWERCASE[args.tokenizer_type]
    return tokenizers.load { vocab = args.vocab_file, merges = args.merge_file, lowercase = lowercase }
  end
end

---Megatron's NullTokenizer has no text, and only says that the vocabulary's last id ends a document.
---@param args table
local function settle_null(args)
  if args.tokenizer or args.vocab_file or args.merge_file or not (args.given.vocab_size or args.loaded) then
    check.fail "--tokenizer-type NullTokenizer needs --vocab-size, and takes no tokenizer file"
  end
  args.eod_id = args.eod_id or args.vocab_size - 1
end

---@param args table
---@return ms.Tokenizer
local function load(args)
  if args.tokenizer_type == "NullTokenizer" then
    settle_null(args)
  else
    check_flags(args)
  end
  local loaded, tokenizer = args.loaded or { files = {} }, typed(args)
  local folder = files.folder(loaded.files)
  local claims, agrees
  if tokenizer then
    claims, agrees = ends.of_replacement(tokenizer, loaded)
    tokenizer.files = agrees and hf.with_tokenizer(loaded.files, tokenizer.files) or tokenizer.files
  else
    tokenizer = folder and tokenizers.load(folder) or tokenizers.bytes()
    tokenizer.files = folder and args.chat_template and loaded.files or tokenizer.files
    claims = ends.of_source(loaded)
  end
  if args.chat_template then
    tokenizer = tokenizer:with_chat_template(args.chat_template)
  end
  claims.typed = args.eod_id
  if args.eod_id and next(tokenizer.files) and not tokenizer:token(args.eod_id) then
    local message = "--eod-id %d is out of range; the tokenizer's ids are 0 to %d"
    check.fail(message, args.eod_id, tokenizer.size - 1)
  end
  ends.settle(tokenizer, claims)
  if tokenizer.end_tokens[1] and not tokenizer.bad_eod then
    args.end_tokens = tokenizer.end_tokens
  end
  return tokenizer
end

local chosen = setmetatable({}, { __mode = "k" })

---The tokenizer of the flags, or else that of the loaded model, or else one whose tokens are bytes. Its end tokens
---follow the model and --eod-id too, and are left in `args.end_tokens`.
---@param args table
---@return ms.Tokenizer
function group.tokenizer(args)
  chosen[args] = chosen[args] or load(args)
  return chosen[args]
end

---Whether a tokenizer that the flags name gives the loaded model's tokens their ids. It may have more.
---@param args table
---@return boolean
function group.keeps_ids(args)
  local folder, tokenizer = files.folder(args.loaded.files), group.tokenizer(args)
  if not (folder and (args.tokenizer or args.vocab_file)) then
    return true
  end
  local is_read, own = pcall(tokenizers.load, folder) -- one that we cannot read is a reason to name another
  return not (is_read and specials.first_changed(own, tokenizer, (args.loaded.model or {}).family))
end

---@param args table
---@param flag string that needs it
---@return integer
function group.eod(args, flag)
  local tokenizer = group.tokenizer(args)
  ends.check(tokenizer, flag)
  local message = "%s needs the id that ends a document; give a --tokenizer that has one, or --eod-id"
  return tokenizer.end_tokens[1] or error(check.fail(message, flag))
end

---Megatron's own tokenizers put nothing around a document, and Hugging Face's put their template. BERT's and T5's
---samples get their special tokens when they are cut.
---@param args table
---@return boolean
function group.adds_special(args)
  return not args.vocab_file and args.model ~= "bert" and args.model ~= "t5"
end

return group
