-- moonshard convert: a stored model of any kind, written as Hugging Face's files, PEFT's, plain tensors or a save.
local ms = require "moonshard"
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local core = require "moonshard.core"
local ends = require "moonshard.tokenizer.ends"
local files = require "moonshard.tokenizer.files"
local grown = require "moonshard.formats.grown"
local hf = require "moonshard.formats.hf"
local inner = require "moonshard.checkpoint.inner"
local parts = require "moonshard.formats.parts"
local reader = require "moonshard.training.flags.reader"
local rules = require "moonshard.training.flags.rules"
local specials = require "moonshard.tokenizer.specials"
local stored = require "moonshard.commands.stored"

local FORMATS = { "hf", "peft", "safetensors", "moonshard" }

local COMMAND = {
  usage = "moonshard convert FROM TO --to hf|peft|safetensors|moonshard [FLAGS...]",
  description = "Writes the weights of a Moonshard, Hugging Face or Megatron checkpoint in another format.",
  operands = { "FROM", "TO" },
  ignored = "",
  groups = {
    {
      "Writing",
      { "--to", { "string", choices = FORMATS }, "The format; peft has only adapters, and safetensors is one file" },
      { "--model", rules.TEXT, "The model's name, if the checkpoint holds several" },
      { "--adapter", rules.TEXT, "A folder with PEFT's adapter, to merge into FROM" },
      { "--dtype", { "string", choices = check.FLOAT_NAMES }, "Cast the weights to this dtype" },
      { "--max-shard-size", rules.TEXT, "The largest safetensors file, for hf (5GB)" },
      { "--vocab-size", rules.count(), "Keep this many tokens, to drop Megatron's padding" },
      { "--tokenizer", rules.TEXT, "A folder, tokenizer.json or .model for the model, which grows to fit it" },
      { "--tokenizer-type", rules.TEXT, "Megatron's or Yuan's name for it, if it is a SentencePiece model" },
      { "--vocab-file", rules.TEXT, "In place of --tokenizer: BERT's vocab.txt, or GPT-2's vocab.json" },
      { "--merge-file", rules.TEXT, "GPT-2's merges.txt, with --vocab-file" },
    },
    stored.FLAGS,
  },
}

local UNITS = { [""] = 1, KB = 1e3, MB = 1e6, GB = 1e9, KIB = 1 << 10, MIB = 1 << 20, GIB = 1 << 30 }

---@param word string such as "5GB"
---@return integer bytes
local function size(word)
  local number, unit = word:upper():match "^([%d.]+) ?(%a*)$"
  local bytes = tonumber(number) and UNITS[unit] and math.tointeger(tonumber(number) * UNITS[unit] // 1)
  return bytes and bytes >= 1 and bytes or check.fail("--max-shard-size should be such as 500MB or 5GB, not '%s'", word)
end

---@param args table
---@return ms.Tokenizer? tokenizer that of the flags
local function given_tokenizer(args)
  if args.tokenizer and (args.vocab_file or args.merge_file) or args.merge_file and not args.vocab_file then
    check.fail "give either --tokenizer or --vocab-file, the latter with --merge-file if it is GPT-2's"
  elseif args.tokenizer_type then
    local path = args.tokenizer or check.fail "--tokenizer-type needs --tokenizer with a SentencePiece model; add it"
    return ms.tokenizer.load { model = path, type = args.tokenizer_type }
  end
  local given = args.tokenizer or args.vocab_file and { vocab = args.vocab_file, merges = args.merge_file }
  return given and ms.tokenizer.load(given)
end

---@param source ms.Source
---@param rows integer
---@return ms.Source view with only the first tokens
local function shrunk(source, rows)
  local model, shapes = config.public(config.complete("convert", source.model)), {}
  model.vocabulary = rows
  for _, parameter in ipairs(ms.models.shapes(model)) do
    shapes[parameter.name], shapes[parameter.name .. ".lora_b"] = parameter.shape, parameter.shape
  end
  return Source.view(source, { model = model }, function(whole, name)
    local part = parts.of(whole, name)
    return part and shapes[name] and parts.narrowed(part, 1, 0, shapes[name][1]) or part
  end)
end

---@param source ms.Source
---@return ms.Tokenizer? nil also for one that we cannot read, which is a reason to name another
local function own_tokenizer(source)
  local folder = files.folder(source.files)
  local is_read, own = pcall(ms.tokenizer.load, folder)
  return is_read and own or nil
end

---@param source ms.Source
---@param tokenizer ms.Tokenizer of the flags
---@param rows? integer of --vocab-size
local function check_same_ids(source, tokenizer, rows)
  local own = own_tokenizer(source)
  local id = own and specials.first_changed(own, tokenizer, (source.model or {}).family)
  if own and id and id < (rows or math.huge) then
    local message = "the tokenizer's ids differ from those that '%s' was trained with, where %d is '%s'; "
      .. "leave it out, or train the model on the new ids with finetune --tokenizer"
    check.fail(message, source.path, id, own:token(id))
  end
end

---Only rows that no token has may go.
---@param source ms.Source
---@param rows integer of --vocab-size
---@param given? ms.Tokenizer of the flags
local function check_rows(source, rows, given)
  local tokenizer, before = given or own_tokenizer(source), source.model.vocabulary
  local needed = tokenizer and tokenizer.size or 0
  if tokenizer and source.kind == "moonshard" then
    needed = needed + select(2, specials.of_source(tokenizer, source))
  end
  if rows < needed and (given or rows < before) then
    check.fail("--vocab-size %d is below the tokenizer's %d tokens; raise it", rows, needed)
  elseif rows > before and (not given or needed <= before) then
    check.fail("--vocab-size %d is above the model's %d tokens", rows, before)
  end
  local claims = ends.of_source(source)
  for _, id in ipairs(claims.trained or claims.listed or {}) do
    if id >= rows and id < before then
      check.fail("--vocab-size %d would drop the model's end token, %d; raise it", rows, id)
    end
  end
end

---The source with the tokens that the flags ask for.
---@param source ms.Source
---@param rows? integer of --vocab-size
---@param tokenizer? ms.Tokenizer of the flags
---@return ms.Source
local function resized(source, rows, tokenizer)
  local before = source.model and source.model.vocabulary
  if tokenizer and before and not rows and tokenizer.size > before then
    core.notice(("the tokenizer has %d tokens, so the model grows from %d"):format(tokenizer.size, before))
    return grown(source, tokenizer.size)
  elseif not rows then
    return source
  elseif not before then
    check.fail "--vocab-size needs one of the architectures of ms.models, and this model is a custom one"
  end
  check_rows(source, rows, tokenizer)
  return rows > before and grown(source, rows) or shrunk(source, rows)
end

---The source as the options change it.
---@param source ms.Source
---@param args table
---@return ms.formats.Source
local function adapt(source, args)
  local tokenizer, adapted = given_tokenizer(args), Source.new(source.kind, source.path)
  if tokenizer then
    check_same_ids(source, tokenizer, args.vocab_size)
  end
  source = resized(source, args.vocab_size, tokenizer)
  adapted.model, adapted.files, adapted.end_tokens = source.model, source.files, source.end_tokens
  adapted.inner, adapted.lora = source.inner, source.lora
  adapted.recipe = ((source --[[@as ms.SavedSource]]).state or {}).recipe
  if tokenizer then
    adapted.files = hf.with_tokenizer(source.files, tokenizer.files)
  end
  for _, name in ipairs(source.names) do
    local part = parts.of(source, name) --[[@as ms.formats.Part]]
    local casts = check.FLOATS[part.dtype] and args.to ~= "peft" -- which rounds after it has applied the scales
    adapted:add(name, casts and parts.cast(part, args.dtype, name) or part)
  end
  return adapted
end

---@param source ms.formats.Source
---@param format string
---@param into string
local function report(source, format, into)
  if format == "peft" then
    local base = source.lora and source.lora.base
    return ms.print(("wrote the adapter%s to %s"):format(base and (" for '%s'"):format(base) or "", into))
  end
  local bytes, tokenizer = 0, format == "safetensors" and "" or ", with no tokenizer (--tokenizer adds one)"
  for _, part in pairs(source.parts) do
    bytes = bytes + parts.bytes(part)
  end
  for name in pairs(source.files) do
    tokenizer = hf.is_models_file(name) and tokenizer or ""
  end
  ms.print(("wrote %s of weights to %s%s"):format(core.bytes_text(bytes), into, tokenizer))
end

---@param words string[]
return function(words)
  local args = reader(words, COMMAND)
  if not args then
    return
  elseif not args.to then
    check.fail "convert needs --to hf, peft, safetensors or moonshard"
  elseif args.max_shard_size and args.to ~= "hf" then
    check.fail "--max-shard-size is for --to hf"
  end
  local from, into = table.unpack(args.strays)
  local opened <close> = stored.open(stored.place(from), args)
  local weights = (args.dtype or args.to == "peft") and parts.precise(opened) or opened
  local changes = args.vocab_size or args.tokenizer or args.tokenizer_type or args.vocab_file or args.adapter
  if args.to == "safetensors" and (args.tokenizer or args.vocab_file) then
    check.fail "--to safetensors writes no tokenizer; leave its flags out"
  elseif args.to == "peft" and changes then
    check.fail "--to peft writes the adapters of a save as they were trained; leave out the flags that change the model"
  elseif args.model or changes or args.to == "hf" or args.to == "peft" then
    weights = inner.alone(weights, args.model)
  end
  weights = args.adapter and hf.with_adapter(weights, args.adapter) or weights
  local merges = args.to == "hf" or args.to == "safetensors"
  local source = adapt(merges and ms.lora.merged(weights) or weights, args)
  if args.to ~= "moonshard" then
    local shard_size = args.max_shard_size and size(args.max_shard_size)
    ms.formats.export(source, into, { format = args.to, dtype = args.dtype, shard_size = shard_size })
  elseif ms.checkpoint.exists(into) then -- a run that resumes from there would take this for its newest save
    check.fail("'%s' already holds a checkpoint; remove it, or choose another folder", into)
  else
    ms.checkpoint.write(source, into)
  end
  report(source, args.to, into)
end
