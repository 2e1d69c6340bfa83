-- `moonshard tokenize`: text and JSON Lines to Megatron's .bin and .idx, with the flags of its preprocess_data.py.
local ms = require "moonshard"
local check = require "moonshard.check"
local core = require "moonshard.core"
local inputs = require "moonshard.data.inputs"
local reader = require "moonshard.training.flags.reader"
local rules = require "moonshard.training.flags.rules"
local tokenizers = require "moonshard.training.flags.tokenizer"

local TEXT = rules.TEXT

local COMMAND = {
  usage = "moonshard tokenize --input PATH... --output-prefix PREFIX [FLAGS...]",
  description = "Writes PREFIX_KEY_document.bin and .idx. A line of JSON Lines is a document, and so is a text file.",
  ignored = "--dataset-impl --chunk-size --partitions --keep-sequential-samples --keep-newlines --lang --vocab-size",
  groups = {
    {
      "Files",
      { "--input", TEXT, "JSON Lines (.jsonl, .json), text, or folders of either", args = "+" },
      { "--output-prefix", TEXT, "The start of the results' paths" },
      { "--json-keys", TEXT, "Read every input as JSON Lines, and make a dataset of each key (text)", args = "+" },
      { "--append-eod", rules.SWITCH, "End each document with the tokenizer's end-of-document id" },
    },
    tokenizers,
    {
      "Running",
      { "--workers", rules.count(), "Threads (one for each core)" },
      { "--log-interval", rules.count(), "Documents between lines of progress (those of 5 seconds)" },
      { "--help -h", rules.SWITCH, "Show this text" },
    },
  },
}

---@param list ms.data.Input[]
---@param keys string[]
local function check_keys(list, keys)
  local seen = {}
  for _, key in ipairs(keys) do
    if key:find "/" or seen[key] then
      check.fail("--json-keys: '%s' is to be part of a file's name, so it can neither repeat nor have a slash", key)
    end
    seen[key] = true
  end
  for _, input in ipairs(list) do
    if not input.size and #keys > 1 then
      check.fail("'%s' is a pipe, and each of --json-keys reads the input anew; give one key, or a file", input.path)
    elseif not input.size and not input.is_json then
      ms.notice(("reading the pipe '%s' as one text; give --json-keys if it is JSON Lines"):format(input.path))
    end
  end
end

---@param words string[]
return function(words)
  local args = reader(words, COMMAND)
  if not args then
    return
  elseif not (args.input and args.output_prefix) then
    check.fail "tokenize needs --input and --output-prefix (--help lists the flags)"
  end
  local list, keys = inputs.list(args.input, args.json_keys ~= nil), args.json_keys or { "text" }
  check_keys(list, keys)
  local tokenizer = tokenizers.tokenizer(args)
  local eod = args.append_eod and tokenizers.eod(args, "--append-eod") or nil
  check.argument("command line", "--eod-id", eod or 0, { "integer", below = tokenizer.size })
  if not next(tokenizer.files) then
    ms.notice "there is no --tokenizer, so a token is a byte"
  end
  core.make_folders(args.output_prefix:match "^(.+)/" or ".")

  -- Each key's files wait for those of the others, so that a fault leaves none.
  local function write(number)
    local key = keys[number]
    local prefix = ("%s_%s_document"):format(args.output_prefix, key)
    local recipe = { keys = { key }, eod = eod, add_special = tokenizers.adds_special(args), workers = args.workers }
    local builder <close> = core.build_corpus(prefix, tokenizer.native, list, recipe)
    local summary = inputs.tokenize(builder, list, { name = "the input", interval = args.log_interval })
    if number > 1 then
      write(number - 1)
    end
    builder:commit()
    ms.print(("wrote %s.bin and .idx: %s"):format(prefix, summary))
  end
  write(#keys)
end
