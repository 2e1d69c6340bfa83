-- The tokens of texts, kept on disk so that they are made once and every rank can map them.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local corpus = require "moonshard.data.corpus"
local formats = require "moonshard.data.formats"
local inputs = require "moonshard.data.inputs"
local json = require "moonshard.json"
local new_builder = require "moonshard.data.builder"
local new_skipped = require "moonshard.data.skipped"
local paths = require "moonshard.paths"

local VERSION = "3" -- raise it when the same input comes to give other tokens
local BEAT_SECONDS = 0.25

---@return string
local function default_folder()
  local base = paths.cache() or check.fail "cannot cache the tokens: HOME is not set; give --data-cache-path"
  return base .. "/tokens"
end

---Whether Lua tokenizes it, and not the threads of the core.
---@param recipe table
---@return boolean
local function is_dialogue(recipe)
  return recipe.fields.templated or recipe.fields.kind == "preference"
end

---A name that changes with anything that the tokens depend on.
---@param list ms.data.Input[]
---@param tokenizer ms.Tokenizer
---@param recipe table
---@return string
local function entry_name(list, tokenizer, recipe)
  local facts = { VERSION, tokenizer.hash, tostring(recipe.add_special), recipe.eod or "" }
  facts[#facts + 1] = recipe.apart and "apart" or table.concat(recipe.ends or {}, " ")
  for _, field in ipairs(recipe.fields) do
    facts[#facts + 1] = ("%s %s"):format(field.optional, field.key)
  end
  if is_dialogue(recipe) then
    facts[#facts + 1] = ("%s %s"):format(recipe.fields.kind, recipe.fields.templated and tokenizer:chat_hash())
  end
  for _, input in ipairs(list) do
    local path = input.path
    facts[#facts + 1] = ("%s %s %d"):format(core.real_path(path), formats.name(input), core.file_stamp(path))
  end
  return ("%016x"):format(core.hash(table.concat(facts, "\0")))
end

---@param prefix string
---@return boolean
local function is_whole(prefix)
  return (core.stat(prefix .. ".idx") and core.stat(prefix .. ".bin") and core.stat(prefix .. ".json")) ~= nil
end

---Every rank calls it. Those that tokenize call it again and again, so that the rest never meet their deadline.
---@param busy boolean
---@return boolean anyone_busy
local function beat(busy)
  return ms.world_size() > 1 and ms.all_reduce(ms.tensor(busy and 1 or 0), { op = "max" }):item() > 0
end

---@param prefix string
---@param list ms.data.Input[]
---@param tokenizer ms.Tokenizer
---@param recipe table
local function build(prefix, list, tokenizer, recipe)
  local made, builder = pcall(function()
    core.make_folders(prefix:match "^(.*)/")
    if is_dialogue(recipe) then
      return new_builder(prefix, tokenizer, list, recipe)
    end
    return core.build_corpus(prefix, tokenizer.native, list, recipe)
  end)
  if not made then
    check.fail("%s; choose another folder for the token cache with --data-cache-path", builder)
  end
  local _ <close> = builder
  local start, last = ms.time(), ms.time()
  local function after_step()
    if ms.time() - last > BEAT_SECONDS then
      beat(true)
      last = ms.time()
    end
  end
  local options = { name = recipe.name, most_bad = recipe.most_bad, after_step = after_step }
  local counts = inputs.tokenize(builder, list, options)
  core.write_file(prefix .. ".json", json.encode(counts))
  builder:commit()
  ms.notice(("tokenized %s in %.1f s, cached as %s.bin"):format(recipe.name, ms.time() - start, prefix))
end

---Rank 0 tokenizes what is not cached. Then so does the first rank of each host that cannot see the result.
---@param list ms.data.Input[]
---@param tokenizer ms.Tokenizer
---@param recipe table with `name`, `most_bad`, and the options of core.build_corpus
---@param folder? string
---@return ms.data.Corpus
---@return ms.data.Counts
return function(list, tokenizer, recipe, folder)
  local _ <close> = ms.eager()
  local prefix = ("%s/%s"):format(folder or default_folder(), entry_name(list, tokenizer, recipe))
  for _, place in ipairs { ms.rank(), ms.local_rank() } do
    if place == 0 and not is_whole(prefix) then
      build(prefix, list, tokenizer, recipe)
    end
    repeat
    until not beat(false)
  end
  local tokens = corpus.map(prefix, "indexed")
  tokens.name, tokens.pairs = recipe.name, recipe.fields.kind ~= nil
  tokens.kind, tokens.templated = recipe.fields.kind, recipe.fields.templated
  local counts = json.decode(core.read_file(prefix .. ".json"))
  new_skipped(recipe.most_bad):add_all(counts.faults) -- the run that made the entry may have allowed more
  return tokens, counts
end
