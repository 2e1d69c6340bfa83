-- The flags that choose the data.
local check = require "moonshard.check"
local core = require "moonshard.core"
local files = require "moonshard.paths"
local formats = require "moonshard.data.formats"
local rules = require "moonshard.training.flags.rules"
local samples = require "moonshard.training.samples"
local sorted = require "moonshard.sorted"
local tokenizers = require "moonshard.training.flags.tokenizer"

local SWITCH, TEXT = rules.SWITCH, rules.TEXT

---A save with no hash of its tokenizer is from a release that cut long pairs, and decoded no text without a tokenizer.
---@param args table
---@return boolean
local function resumes_former(args)
  return args.resumed == true and not args.loaded.recipe.tokenizer
end

---@param args table
---@return string?
local function former_format(args)
  local is_bytes = resumes_former(args) and args.data_path and not (args.json_keys or args.pair_keys)
  for _, word in ipairs(is_bytes and args.data_path or {}) do
    is_bytes = is_bytes and (tonumber(word) or formats.extension(word) == "txt")
  end
  return is_bytes and not next(tokenizers.tokenizer(args).files) and "bytes" or nil
end

---@param args table
---@return string?
local function former_cut(args)
  return resumes_former(args) and "cut" or nil
end

---@param args table
---@return string?
local function by_template(args)
  return args.chat_template and "chat"
end

local PAIR_FORMAT = { "string", choices = { "chat", "plain" } }
local FORMAT, LONG = { "string", choices = formats.CHOICES }, { "string", choices = { "drop", "cut" } }

local group = {
  "Data",
  { "--data-path", rules.PATH, "Text, records, tokens, a folder, or WEIGHT PATH... (built-in text)", args = "+" },
  { "--mock-data", SWITCH, "Use synthetic data, to time a job", derive = rules.from_save },
  { "--split", { "string", "969,30,1" }, "Proportions of training, validation and test data" },
  { "--train-data-path", rules.PATH, "Training data or a blend, instead of --data-path and --split", args = "+" },
  { "--valid-data-path", rules.PATH, "Validation data, with --train-data-path", args = "+" },
  { "--test-data-path", rules.PATH, "Test data, evaluated at the end, with --train-data-path", args = "+" },
  { "--data-format", FORMAT, "Format of the data files (detected)", derive = former_format },
  { "--no-shuffle", SWITCH, "Take samples in file order" },
  { "--json-keys --json-key", TEXT, "Key of the text in JSON records (text)" },
  { "--pair-keys", TEXT, "Keys of a prompt, which gets no loss, and then of its completion", args = "2+" },
  { "--ignore-keys", TEXT, "Keys to leave out of the prompt, such as system, context or input", args = "+" },
  { "--pair-format", PAIR_FORMAT, "Apply the chat template to prompts or not (by their keys)", derive = by_template },
  { "--long-pairs", LONG, "For records longer than --seq-length (drop, if they are few)", derive = former_cut },
  { "--pack", SWITCH, "Pack whole records into each sample, with no attention between them", fixed = true },
  { "--skip-bad-records", { "integer", min = 0 }, "Bad records that each path may skip (0)", neutral = true },
  { "--data-cache-path", rules.PATH, "Cache of tokenized text (~/.cache/moonshard/tokens)", neutral = true },
  { "--reset-attention-mask", SWITCH, "Attend only within a document" },
  { "--reset-position-ids", SWITCH, "Restart the positions in each document" },
  { "--eod-mask-loss", SWITCH, "No loss on the token that follows the end of a document" },
  { "--fim-rate", { "number", 0, min = 0, max = 1 }, "Fraction of the documents used for fill-in-the-middle" },
  { "--fim-spm-rate", { "number", 0.5, min = 0, max = 1 }, "Fraction of those in suffix-prefix-middle order" },
  table.unpack(tokenizers, 2),
}

---@param text string such as "90,10", "969, 30, 1" or "8/1/1"
---@return number[] weights of training, validation and test
local function parse_split(text)
  local weights = { 0, 0, 0 }
  local i = 0
  local bare = text:match "^'(.*)'$" or text -- a shell's array may pass its quotes on
  for word in (bare .. ","):gmatch "([^,/]*)[,/]" do
    i = i + 1
    local weight = tonumber(word)
    if i > 3 or not weight or weight < 0 or weight == math.huge or i == 1 and weight == 0 then
      check.fail("--split '%s' must be one to three numbers, the first above 0; write it like 90,10 or 969,30,1", text)
    end
    weights[i] = weight
  end
  return weights
end

---@class ms.training.Blend
---@field paths string[]
---@field weights? number[]

---@param flag string
---@param words string[] paths, or a weight before each path
---@return ms.training.Blend
local function parse_blend(flag, words)
  if #words == 1 or not tonumber(words[1]) then
    return { paths = words }
  elseif core.stat(words[1]) then
    check.fail("%s: '%s' could be a weight or a path; put ./ before a path, or 0 before a weight", flag, words[1])
  end
  local paths, weights = {}, {}
  for i = 1, #words, 2 do
    local weight = tonumber(words[i])
    if not (weight and weight >= 0 and weight < math.huge and words[i + 1]) then
      check.fail("%s: '%s' is not a weight with a path after it; write a blend like 0.7 A 0.3 B", flag, words[i])
    elseif weight > 0 then
      paths[#paths + 1], weights[#weights + 1] = words[i + 1], weight
    end
  end
  if #paths == 0 then
    check.fail("%s: every weight is 0; write a blend like 0.7 A 0.3 B", flag)
  end
  return { paths = paths, weights = weights }
end

---Sets `data_path` and `data_weights`, and `data_parts` if each part has paths of its own.
---@param args table
local function settle_paths(args)
  local parts = {}
  for part, word in sorted.pairs { train = "train", validation = "valid", test = "test" } do
    local flag, words = ("--%s-data-path"):format(word), args[word .. "_data_path"]
    if words and not args.train_data_path then
      check.fail("%s goes with --train-data-path, and not with --data-path; use that for the training data", flag)
    end
    parts[part] = words and parse_blend(flag, words)
  end
  if parts.train and (args.given.data_path or args.given.split) then
    local other = args.given.data_path and "--data-path" or "--split"
    check.fail("--train-data-path takes the place of --data-path and --split; leave %s out", other)
  end
  local blend = parts.train or args.data_path and parse_blend("--data-path", args.data_path)
  if blend and args.given.mock_data then
    check.fail "--mock-data takes the place of --data-path and --train-data-path; give one of them"
  end
  args.mock_data = args.mock_data and not blend
  if not (blend or args.mock_data) and files.are_optional() then -- a script may insist on a path
    blend = { paths = { "no data" } }
  end
  args.data_path, args.data_weights = blend and blend.paths, blend and blend.weights
  args.data_parts = parts.train and parts
end

---@param args table
local function check_reading(args)
  for _, key in ipairs { "json_keys", "pair_keys", "ignore_keys" } do
    if args[key] and (args.data_format or "records") ~= "records" then
      local message = "--%s names the fields of records, and conflicts with --data-format %s"
      check.fail(message, key:gsub("_", "-"), args.data_format)
    end
  end
  if args.json_keys and args.pair_keys then
    check.fail "--json-keys and --pair-keys conflict; give one of them"
  elseif args.data_format == "bytes" and next(tokenizers.tokenizer(args).files) then
    check.fail "--data-format bytes makes each byte a token, but there is a tokenizer; leave one of them out"
  end
end

---The vocabulary follows the tokenizer, unless a flag or a loaded model gives it.
---@param args table
local function settle_vocabulary(args)
  local tokenizer = tokenizers.tokenizer(args)
  local size = tokenizer.size + select(2, samples.special_ids(args, 0))
  if next(tokenizer.files) then
    -- A model's own files have more than its tokenizer needs, such as the ids that end a chat's turn.
    local is_typed = args.tokenizer or args.vocab_file or args.chat_template
    args.tokenizer_files = is_typed and tokenizer.files or args.loaded.files
  elseif args.loaded and args.vocab_size > size and not args.data_format then
    args.lacks_tokenizer = true
    if not args.data_path then
      core.notice(("'%s' has no tokenizer, so any text is read as bytes; give --tokenizer"):format(args.loaded.path))
    end
  end
  if args.loaded and args.loaded.model then
    return
  elseif not args.given.vocab_size then
    args.vocab_size = size
  elseif args.tokenizer_files and args.vocab_size < tokenizer.size then
    local message = "--vocab-size %d is below the tokenizer's %d; raise it, or leave it out"
    check.fail(message, args.vocab_size, tokenizer.size)
  end
end

---@param args table
function group.settle(args)
  settle_paths(args)
  for _, path in ipairs(args.data_path or {}) do
    if args.metrics == path then
      check.fail("--metrics %s would overwrite the data; name another file", path)
    end
  end
  check_reading(args)
  samples.check_flags(args)
  args.split = parse_split(args.split --[[@as string]])
  settle_vocabulary(args)
  for _, flag in ipairs { "reset-attention-mask", "reset-position-ids", "eod-mask-loss" } do
    args.eod_id = args[flag:gsub("-", "_")] and tokenizers.eod(args, "--" .. flag) or args.eod_id
  end
end

return group
