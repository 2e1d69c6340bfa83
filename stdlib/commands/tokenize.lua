-- `moonshard tokenize`: text and records to Megatron's .bin and .idx, with the flags of its preprocess_data.py.
local ms = require "moonshard"
local check = require "moonshard.check"
local core = require "moonshard.core"
local folder = require "moonshard.data.folder"
local formats = require "moonshard.data.formats"
local inputs = require "moonshard.data.inputs"
local reader = require "moonshard.training.flags.reader"
local rules = require "moonshard.training.flags.rules"
local tokenizers = require "moonshard.training.flags.tokenizer"

local TEXT = rules.TEXT

local COMMAND = {
  usage = "moonshard tokenize --input PATH... --output-prefix PREFIX [FLAGS...]",
  description = "Writes PREFIX_KEY_document.bin and .idx. A record is a document, and so is a text file.",
  ignored = "--dataset-impl --chunk-size --partitions --keep-sequential-samples --keep-newlines --lang --vocab-size",
  groups = {
    {
      "Files",
      { "--input", TEXT, "Records (JSON Lines, JSON, CSV, TSV, Parquet), text, or folders of either", args = "+" },
      { "--output-prefix", TEXT, "The path prefix of the output files" },
      { "--data-format", { "string", choices = formats.CHOICES }, "The input's format, in place of detection" },
      { "--json-keys", TEXT, "Read every input as records, and make a dataset of each key (text)", args = "+" },
      { "--skip-bad-records", { "integer", min = 0 }, "Skip and list up to this many bad records (0)" },
      { "--append-eod", rules.SWITCH, "End each document with the tokenizer's end-of-document id" },
    },
    tokenizers,
    {
      "Running",
      { "--workers", rules.count(), "Threads (one for each core)" },
      { "--log-interval", rules.count(), "Documents between progress lines (a line every 5 seconds)" },
      { "--help -h", rules.SWITCH, "Show this text" },
    },
  },
}

---@param args table
local function check_flags(args)
  local seen = {}
  for _, key in ipairs(args.json_keys or {}) do
    if key:find "/" or seen[key] then
      check.fail("--json-keys: '%s' becomes part of a file name, so it must be unique and have no slash", key)
    end
    seen[key] = true
  end
  if not (args.input and args.output_prefix) then
    check.fail "tokenize needs --input and --output-prefix (--help lists the flags)"
  elseif args.json_keys and (args.data_format or "records") ~= "records" then
    check.fail("--json-keys names the fields of records, and conflicts with --data-format %s", args.data_format)
  elseif args.data_format == "bytes" and next(tokenizers.tokenizer(args).files) then
    check.fail "--data-format bytes makes each byte a token, but there is a tokenizer; leave one of them out"
  end
end

---Files that are in no split folder are for training.
---@param args table
---@return table<string, string[]> files by part
---@return string[]? others that folders hold
local function files_by_part(args)
  local files, others = {}, nil
  local function append(list, more)
    return table.move(more, 1, #more, #(list or {}) + 1, list or {})
  end
  for _, path in ipairs(args.input) do
    local found = folder.read(path, args.data_format)
    for part, members in pairs(found and (found.parts or { train = found.files }) or { train = { path } }) do
      files[part] = append(files[part], members)
    end
    others = found and append(others, found.others) or others
  end
  return files, others
end

---@param args table
---@param source { list: ms.data.Input[], leader?: ms.data.Input }
---@param key? string
---@return ms.data.Fields
local function fields_of(args, source, key)
  for _, input in ipairs(source.list) do
    if not input.size and args.json_keys and args.json_keys[2] then
      check.fail("'%s' is a pipe, which cannot be reread for each of --json-keys; give one key or a file", input.path)
    end
  end
  local leader = source.leader
  local fields = leader and inputs.fields(leader, args.skip_bad_records, { key = key }) or {}
  if leader and fields.kind then
    local message = "'%s' holds %s, and a token file cannot store a loss mask; give it to --data-path as it is, "
      .. "or name a key to take as text with --json-keys"
    check.fail(message, leader.path, fields.kind == "pair" and "prompts and completions" or fields.kind .. "s")
  end
  return fields
end

---One for each part and key.
---@param args table
---@return { prefix: string, source: table, fields: ms.data.Fields }[]
local function outputs_of(args)
  local outputs, files, others = {}, files_by_part(args)
  local is_split, name = files.validation or files.test, ("'%s'"):format(check.listed(args.input, "', '"))
  for _, part in ipairs(folder.PARTS) do
    local source = { name = is_split and folder.split_name(part, name) or name, others = others }
    source.list, source.leader = inputs.list(files[part] or {}, args.data_format, args.json_keys, args.skip_bad_records)
    for _, key in ipairs(files[part] and (args.json_keys or { "text" }) or {}) do
      local prefix = ("%s_%s%s_document"):format(args.output_prefix, is_split and part .. "_" or "", key)
      local fields = fields_of(args, source, args.json_keys and key)
      outputs[#outputs + 1] = { prefix = prefix, source = source, fields = fields }
    end
  end
  return outputs
end

---@param words string[]
return function(words)
  local args = reader(words, COMMAND)
  if not args then
    return
  end
  check_flags(args)
  local outputs, tokenizer = outputs_of(args), tokenizers.tokenizer(args)
  local eod = args.append_eod and tokenizers.eod(args, "--append-eod") or nil
  check.argument("command line", "--eod-id", eod or 0, { "integer", below = tokenizer.size })
  if args.eod_id and not args.append_eod then
    check.fail "--eod-id has no effect without --append-eod; add it"
  elseif not (next(tokenizer.files) or args.data_format == "bytes") then
    ms.notice "there is no --tokenizer, so a token is a byte"
  end
  core.make_folders(args.output_prefix:match "^(.+)/" or ".")

  -- Each output's files wait for those of the others, so that a fault leaves none.
  local function write(number)
    local output, start = outputs[number], ms.time()
    local source = output.source
    local recipe = { fields = output.fields, eod = eod, add_special = tokenizers.adds_special(args) }
    recipe.workers = args.workers
    local builder <close> = core.build_corpus(output.prefix, tokenizer.native, source.list, recipe)
    local options = { name = source.name, most_bad = args.skip_bad_records, interval = args.log_interval }
    local counts = inputs.tokenize(builder, source.list, options)
    local amount = check.counted(counts.tokens, "token") .. " in " .. check.counted(counts.documents, "document")
    local seconds = ms.time() - start
    inputs.report(source, output.fields, counts)
    if number < #outputs then
      write(number + 1)
    end
    builder:commit()
    ms.print(("wrote %s.bin and .idx: %s (%.1f s)"):format(output.prefix, amount, seconds))
  end
  write(1)
end
