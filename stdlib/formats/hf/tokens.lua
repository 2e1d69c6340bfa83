-- What an export says of its tokenizer and its end tokens, besides carrying its files.
local classes = require "moonshard.tokenizer.classes"
local converted = require "moonshard.tokenizer.converted"
local ends = require "moonshard.tokenizer.ends"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"
local read = require "moonshard.tokenizer.read"
local settings = require "moonshard.tokenizer.settings"
local specials = require "moonshard.tokenizer.specials"
local tables = require "moonshard.tables"
local templates = require "moonshard.tokenizer.templates"
local tokenizers = require "moonshard.tokenizer"

local tokens = {}

local TOKENIZER, SPECIAL, GENERATION = "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"
local AS_IT_STANDS = "PreTrainedTokenizerFast"

-- What transformers reads a tokenizer as when its files name no class, by the model's type.
local ASSUMED = {
  gpt2 = "GPT2Tokenizer",
  gpt_neox = "GPTNeoXTokenizer",
  qwen2 = "Qwen2Tokenizer",
  qwen3 = "Qwen2Tokenizer",
  gemma2 = "GemmaTokenizer",
  gemma3_text = "GemmaTokenizer",
  bert = "BertTokenizer",
  distilbert = "DistilBertTokenizer",
  roberta = "RobertaTokenizer",
  ["xlm-roberta"] = "XLMRobertaTokenizer",
  t5 = "T5Tokenizer",
}

-- Families whose samples have end tokens of their own, whatever ends a document.
local MARKS_ITS_OWN = { bert = true, t5 = true }

---@param found ms.TokenizerFiles
---@return ms.Tokenizer? nil also for one that we cannot run, which is still carried along
local function load(found)
  local fields = read.if_possible(found)
  return fields and setmetatable(fields, getmetatable(tokenizers.bytes()))
end

---@param tokenizer ms.Tokenizer
---@param changes table settings
---@return boolean
local function gives_same_ids(tokenizer, changes)
  return (read.if_possible(tokenizer.files, changes) or {}).hash == tokenizer.hash
end

---The settings that make transformers read a tokenizer as we did, if its files name no class.
---@param tokenizer ms.Tokenizer
---@param model_type string
---@return table changes
local function name_class(tokenizer, model_type)
  local given, name = settings.read(tokenizer.files), files.vocabulary(tokenizer.files)
  if type(given.tokenizer_class) == "string" or tokenizer.sentencepiece then
    return {}
  end
  local assumed = ASSUMED[model_type]
  local model = tokenizer.model_type
  if assumed and classes[assumed].model == model and gives_same_ids(tokenizer, { tokenizer_class = assumed }) then
    return {}
  elseif name == "tokenizer.json" and gives_same_ids(tokenizer, { tokenizer_class = AS_IT_STANDS }) then
    return assumed and { tokenizer_class = AS_IT_STANDS } or {}
  end
  local changes = { tokenizer_class = model == "BPE" and "GPT2Tokenizer" or "BertTokenizer" }
  for key, value in pairs(classes[changes.tokenizer_class].defaults) do
    if given[key] == nil and type(value) == "string" and not tokenizer:id(value) then
      changes[key] = json.null -- or it would be added
    end
  end
  if model == "WordPiece" then
    changes.do_lower_case = tokenizer.lowercase
  end
  return changes
end

---@param path? string
---@param changes table
---@return table
local function changed(path, changes)
  return tables.merged(files.object(path), changes)
end

---Makes the token that training wrote the tokenizer's own end, so that further training writes it too.
---@param tokenizer ms.Tokenizer
---@param changes table of tokenizer_config.json
---@param objects table<string, table>
local function name_end(tokenizer, changes, objects)
  local id, eos = tokenizer.eod, tokenizer.eos
  if not id or eos and eos.id == id or not eos and not tokenizer.end_tokens[2] then
    return
  end
  local tried = tables.merged(changes)
  tried.eos_token = tokenizer:token(id)
  if gives_same_ids(tokenizer, tried) then
    changes.eos_token = tried.eos_token
    objects[SPECIAL] = tokenizer.files[SPECIAL] and changed(tokenizer.files[SPECIAL], { eos_token = tried.eos_token })
  end
end

---Lists the tokens that training added, with their ids. Such a list replaces the older files, so it has theirs too.
---@param tokenizer ms.Tokenizer
---@param trained ms.tokenizer.Special[]
---@param changes table of tokenizer_config.json
local function list_added(tokenizer, trained, changes)
  local found, all = tokenizer.files, tables.joined(tokenizer.added)
  for _, special in ipairs(trained) do
    if special.is_new then
      all[#all + 1] = { content = special.token, id = special.id, special = true }
    end
  end
  local older = not files.object(found[TOKENIZER]).added_tokens_decoder and found[SPECIAL] or nil
  for key, value in pairs(files.object(older)) do
    changes[key] = changes[key] or type(value) == "table" and value.content or value
  end
  changes.added_tokens_decoder = settings.decoder(all)
end

---Writes a tokenizer.json beside a SentencePiece model, and the settings that have transformers read it as it stands.
---@param tokenizer ms.Tokenizer
---@param changes table of tokenizer_config.json
---@param objects table<string, table>
local function convert(tokenizer, changes, objects)
  local has_new = changes.added_tokens_decoder ~= nil -- which a prompt must be able to hold
  if not has_new then
    list_added(tokenizer, {}, changes)
  end
  for role, token in pairs(tokenizer.named) do
    changes[role] = changes[role] or token
  end
  changes.tokenizer_class, changes.converted_from = AS_IT_STANDS, tokenizer.sentencepiece.name
  changes.split_special_tokens = tokenizer.spells_markers == true and not has_new
  objects["tokenizer.json"] = converted(tokenizer, changes.added_tokens_decoder)
end

---Gives the special tokens of BERT's or T5's samples their roles, in the tokenizer's settings and in the model's.
---@param tokenizer ms.Tokenizer
---@param source ms.Source
---@param config table of config.json
---@param changes table of tokenizer_config.json
---@param objects table<string, table>
local function name_specials(tokenizer, source, config, changes, objects)
  local found, roles, trained, added = tokenizer.files, {}, specials.of_source(tokenizer, source)
  if not trained[1] then
    return
  elseif added > 0 then
    list_added(tokenizer, trained, changes)
  end
  for _, special in ipairs(trained) do
    roles[special.role or "sentinel"] = special
  end
  local ids = {}
  if source.model.family == "t5" then -- which pads with the token that starts the decoder, if it has no other
    local pad = tokenizer:id "<pad>" or tokenizer:id "[PAD]"
    roles.pad_token = pad and { token = tokenizer:token(pad), id = pad } or roles.bos_token
    ids.decoder_start_token_id, ids.eos_token_id, ids.bos_token_id = roles.bos_token.id, roles.eos_token.id, json.null
    roles.sentinel, roles.bos_token = nil, nil
  end
  ids.pad_token_id = roles.pad_token.id
  local names = {}
  for role, special in pairs(roles) do
    if added > 0 or gives_same_ids(tokenizer, { [role] = special.token }) then
      names[role], changes[role] = special.token, special.token
    end
  end
  for key, id in pairs(ids) do
    config[key] = id
  end
  objects[SPECIAL] = found[SPECIAL] and changed(found[SPECIAL], names)
  objects[GENERATION] = found[GENERATION] and changed(found[GENERATION], ids)
end

---Adds the special tokens' ids to config.json. Each is written, if only as null, or transformers would assume the
---original model's.
---@param config table of config.json
---@param source ms.Source
---@param family ms.formats.HfFamily
---@return table<string, table> objects by name, to write in place of the source's files
function tokens.describe(config, source, family)
  local found, objects = source.files, {}
  local tokenizer, generation, ids = load(found), files.object(found[GENERATION]), {}
  for key, value in pairs(generation) do
    ids[key] = value ~= json.null and value or nil
  end
  ids.decoder_start_token_id = ids.decoder_start_token_id or config.decoder_start_token_id
  local settled, continues = tokenizer or tokenizers.bytes(), not MARKS_ITS_OWN[source.model.family]
  ends.settle(settled, ends.of_source(source))
  local list = settled.end_tokens
  local own = { bos_token_id = settled.bos or not found[GENERATION] and settled.eod or nil, eos_token_id = list[1] }
  for _, key in ipairs { "bos_token_id", "eos_token_id", "pad_token_id" } do
    config[key] = config[key] or ids[key] or own[key] or json.null
  end
  if continues and list[1] then
    config.eos_token_id = list[1]
  end
  if family.token_ids then
    family.token_ids(config, ids, tokenizer)
  end

  local changes = tokenizer and name_class(tokenizer, family.model_type) or {}
  if continues and list[1] then
    config.eos_token_id = list[2] and list or list[1]
    if not found[GENERATION] and settled.end_of_turn then -- where servers look for the ends of a chat's turn
      generation.bos_token_id, generation.pad_token_id = config.bos_token_id, config.pad_token_id
    end
    local is_written = found[GENERATION] or settled.end_of_turn
    if is_written and json.encode(generation.eos_token_id) ~= json.encode(config.eos_token_id) then
      generation.eos_token_id, objects[GENERATION] = config.eos_token_id, generation
    end
  end
  if continues and tokenizer then
    name_end(tokenizer, changes, objects)
  elseif tokenizer then
    name_specials(tokenizer, source, config, changes, objects)
  end
  if tokenizer and tokenizer.sentencepiece then
    convert(tokenizer, changes, objects)
  end
  local inline = found[files.TEMPLATE] and files.object(found[TOKENIZER]).chat_template
  if inline then -- the file holds over it, but some readers look here first
    local text = templates.of(source).default.source
    changes.chat_template = inline ~= text and text or nil
  end
  if next(changes) then
    objects[TOKENIZER] = changed(found[TOKENIZER], changes)
  end
  return objects
end

return tokens
