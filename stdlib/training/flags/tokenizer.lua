-- The flags that choose a tokenizer, for training and for `moonshard tokenize`.
local ms = require "moonshard"
local check = require "moonshard.check"
local rules = require "moonshard.training.flags.rules"

local group = {
  "Tokenizer",
  { "--tokenizer --tokenizer-model", rules.TEXT, "A model's folder, tokenizer.json or vocab.txt (a token is a byte)" },
  { "--vocab-file", rules.TEXT, "In place of that: GPT-2's vocab.json, or BERT's vocab.txt" },
  { "--merge-file", rules.TEXT, "GPT-2's merges.txt" },
  { "--tokenizer-type", rules.TEXT, "Megatron's name for it; only BertWordPieceCase changes anything" },
  { "--eod-id", rules.count(nil, 0), "The id that ends a document (the tokenizer's)" },
}

-- Which of the files each type needs.
local TYPES = {
  GPT2BPETokenizer = "--vocab-file and --merge-file",
  BertWordPieceLowerCase = "--vocab-file",
  BertWordPieceCase = "--vocab-file",
  HuggingFaceTokenizer = "--tokenizer",
}

---@param args table
local function check_flags(args)
  local kind = args.tokenizer_type
  local given = args.merge_file and TYPES.GPT2BPETokenizer or args.vocab_file and "--vocab-file" or "--tokenizer"
  if args.tokenizer and (args.vocab_file or args.merge_file) then
    check.fail "--tokenizer conflicts with --vocab-file and --merge-file; give it or them"
  elseif args.merge_file and not args.vocab_file then
    check.fail "--merge-file needs --vocab-file; add it"
  elseif kind and not TYPES[kind] then
    local message = "--tokenizer-type %s is not supported; leave it out, and give --tokenizer with a tokenizer.json"
    check.fail(message, kind)
  elseif kind and (TYPES[kind] ~= given or not (args.tokenizer or args.vocab_file)) then
    check.fail("--tokenizer-type %s goes with %s, and no other of those flags", kind, TYPES[kind])
  elseif args.vocab_file and not args.merge_file and args.vocab_file:find "%.json$" then
    check.fail("--vocab-file %s needs --merge-file; add it, or give a tokenizer.json to --tokenizer", args.vocab_file)
  end
end

---@param args table
---@return ms.Tokenizer
local function load(args)
  check_flags(args)
  local _, loaded = next(args.loaded and args.loaded.files or {})
  local folder = loaded and (loaded:match "^(.*)/" or ".")
  if args.tokenizer then
    return ms.tokenizer.load(args.tokenizer)
  elseif args.merge_file then
    return ms.tokenizer.load { vocab = args.vocab_file, merges = args.merge_file }
  elseif args.vocab_file then
    return ms.tokenizer.load { vocab = args.vocab_file, lowercase = args.tokenizer_type ~= "BertWordPieceCase" }
  end
  return folder and ms.tokenizer.find(folder) and ms.tokenizer.load(folder) or ms.tokenizer.bytes()
end

local chosen = setmetatable({}, { __mode = "k" })

---The tokenizer of the flags, or else that of the loaded model, or else one whose tokens are bytes.
---@param args table
---@return ms.Tokenizer
function group.tokenizer(args)
  chosen[args] = chosen[args] or load(args)
  return chosen[args]
end

---@param args table
---@param flag string that needs it
---@return integer
function group.eod(args, flag)
  local message = "%s needs the id that ends a document; give a --tokenizer that has one, or --eod-id"
  return args.eod_id or group.tokenizer(args).eod or error(check.fail(message, flag))
end

---Megatron's own tokenizers put nothing around a document, and Hugging Face's put their template. BERT's and T5's
---samples get their special tokens when they are cut.
---@param args table
---@return boolean
function group.adds_special(args)
  return not args.vocab_file and args.model ~= "bert" and args.model ~= "t5"
end

return group
