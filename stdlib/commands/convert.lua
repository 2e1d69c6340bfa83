-- moonshard convert: a stored model of any kind, written as Hugging Face's files or as a checkpoint of weights.
local argparse = require "argparse"
local ms = require "moonshard"
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local core = require "moonshard.core"
local parts = require "moonshard.formats.parts"
local stored = require "moonshard.commands.stored"
local words = require "moonshard.commands.words"

local UNITS = { [""] = 1, KB = 1e3, MB = 1e6, GB = 1e9, KIB = 1 << 10, MIB = 1 << 20, GIB = 1 << 30 }

---@param word string such as "5GB"
---@return integer? bytes
---@return string? problem
local function size(word)
  local number, unit = word:upper():match "^([%d.]+) ?(%a*)$"
  local bytes = tonumber(number) and UNITS[unit] and math.tointeger(tonumber(number) * UNITS[unit] // 1)
  if bytes and bytes >= 1 then
    return bytes
  end
  return nil, ("'%s' should be a size such as 500MB or 5GB"):format(word)
end

---@return table parser
local function make_parser()
  local parser = argparse("moonshard convert", "Converts a model's weights, without holding them in memory.")
  parser:add_help(false):usage "Usage: moonshard convert FROM TO --to hf|moonshard [OPTIONS...]"
  parser:argument("FROM", "A Moonshard, Hugging Face or Megatron checkpoint"):target "from"
  parser:argument("TO", "A new or empty folder"):target "into"
  parser:option("--to", "The format to write"):choices({ "hf", "moonshard" }):count(1)
  parser:option("--dtype", "By default, the stored one"):choices { "float32", "bfloat16", "float16" }
  parser:option("--max-shard-size", "Of each safetensors file, for hf (5GB)"):convert(size):argname "SIZE"
  parser:option("--vocab-size", "Keep this many tokens, to drop Megatron's padding"):convert(words.count):argname "N"
  parser:option("--tokenizer", "A folder or tokenizer.json to go with the model"):argname "PATH"
  parser:option("--vocab-file", "With --merge-file, the same as GPT-2's two files"):argname "FILE"
  parser:option("--merge-file", "See --vocab-file"):argname "FILE"
  stored.add_options(parser)
  return parser
end

---@param source ms.Source
---@param args table
---@return table<string, string> files
local function tokenizer_files(source, args)
  if args.tokenizer and (args.vocab_file or args.merge_file) or (not args.vocab_file) ~= (not args.merge_file) then
    check.fail "give either --tokenizer, or both --vocab-file and --merge-file"
  elseif not args.tokenizer and not args.vocab_file then
    return source.files
  end
  local tokenizer = ms.tokenizer.load(args.tokenizer or { vocab = args.vocab_file, merges = args.merge_file })
  local rows = args.vocab_size or source.model and source.model.vocabulary
  if rows and tokenizer.size > rows then
    check.fail("the tokenizer has %d tokens, but the model has only %d", tokenizer.size, rows)
  end
  return tokenizer.files
end

---The source as the options change it.
---@param source ms.Source
---@param args table
---@return ms.formats.Source
local function adapt(source, args)
  local adapted, shapes = Source.new(source.kind, source.path), {}
  adapted.model, adapted.files = source.model, tokenizer_files(source, args)
  if args.vocab_size then
    local model = source.model or check.fail "--vocab-size needs a model of ms.models"
    if args.vocab_size > model.vocabulary then
      check.fail("--vocab-size %d is above the model's %d tokens", args.vocab_size, model.vocabulary)
    end
    model.vocabulary = args.vocab_size
    for _, parameter in ipairs(ms.models.shapes(model)) do
      shapes[parameter.name] = parameter.shape
    end
  end
  for _, name in ipairs(source.names) do
    local part = parts.of(source, name) --[[@as ms.formats.Part]]
    part = shapes[name] and parts.narrowed(part, 1, 0, shapes[name][1]) or part
    adapted:add(name, check.FLOATS[part.dtype] and parts.cast(part, args.dtype, name) or part)
  end
  return adapted
end

---@param list string[]
return function(list)
  local args = words.parse(make_parser(), list)
  if not args then
    return
  elseif args.max_shard_size and args.to ~= "hf" then
    check.fail "--max-shard-size is for --to hf"
  end
  local opened <close> = stored.open(args.from, args)
  local source, bytes = adapt(args.to == "hf" and ms.lora.merged(opened) or opened, args), 0
  if args.to == "hf" then
    ms.formats.export(source, args.into, { shard_size = args.max_shard_size })
  elseif ms.checkpoint.exists(args.into) then -- a run that resumes from there would take this for its newest save
    check.fail("'%s' already holds a checkpoint; remove it, or choose another folder", args.into)
  else
    ms.checkpoint.write(source, args.into)
  end
  for _, part in pairs(source.parts) do
    bytes = bytes + parts.bytes(part)
  end
  local tokenizer = next(source.files) and "" or ", with no tokenizer (--tokenizer adds one)"
  ms.print(("wrote %s of weights to %s%s"):format(core.bytes_text(bytes), args.into, tokenizer))
end
