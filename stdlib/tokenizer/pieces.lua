-- SentencePiece's .model files. The model cuts the text; the settings beside it only add tokens and a template.
local check = require "moonshard.check"
local classes = require "moonshard.tokenizer.classes"
local components = require "moonshard.tokenizer.components"
local core = require "moonshard.core"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"

local pieces = {}

-- As ms_piece_kind numbers them.
local KINDS = { [0] = "normal", "user_defined", "unknown", "control", "unused", "byte" }

---@param model table of pieces.parse
---@param id integer
---@return string
function pieces.kind(model, id)
  return KINDS[model.kinds:byte(id + 1) - ("0"):byte()]
end

---The name of the model among the files, if the tokens come from one. An export has it beside a tokenizer.json that
---was made of it, which is for transformers.
---@param found ms.TokenizerFiles
---@param given table the settings
---@return string?
function pieces.name(found, given)
  local name = files.vocabulary(found)
  if name == "tokenizer.json" and found[given.converted_from] then
    name = given.converted_from
  end
  return files.SENTENCEPIECE[name] and name or nil
end

---@param path string
---@return table file like a tokenizer.json
function pieces.parse(path)
  return core.parse_sentencepiece(core.read_file(path), ("'%s'"):format(path))
end

-- Other classes may renumber the pieces, or change the text first.
local CLASSES = {
  LlamaTokenizer = classes.LlamaTokenizer,
  CodeLlamaTokenizer = classes.CodeLlamaTokenizer,
  GemmaTokenizer = classes.GemmaTokenizer,
  T5Tokenizer = classes.T5Tokenizer,
  PreTrainedTokenizer = false,
  TokenizersBackend = false,
}

---@param found ms.TokenizerFiles
---@param given table
---@return ms.tokenizer.Class?
local function class_of(found, given)
  local name = given.tokenizer_class
  if type(name) ~= "string" then
    local is_t5 = not given.added_tokens_decoder and files.object(files.model_config(found)).model_type == "t5"
    return is_t5 and classes.T5Tokenizer or nil
  end
  local class = CLASSES[name:gsub("Fast$", "")]
  if class == nil then
    local message = "'%s' names the tokenizer_class %s, which may give other ids than SentencePiece; use the model's "
      .. "tokenizer.json, or --tokenizer-type GPTSentencePieceTokenizer for the .model file alone"
    check.fail(message, found["tokenizer_config.json"], name)
  end
  return class or nil
end

---The class that a model is read as. It keeps the file's own steps.
---@param file table of pieces.parse
---@param found ms.TokenizerFiles
---@param given table the settings
---@return ms.tokenizer.Class
function pieces.class(file, found, given)
  local named, defaults = class_of(found, given), {}
  local class = { model = "SentencePiece", defaults = defaults }
  for _, layer in ipairs { named and named.defaults or {}, file.model.named } do
    for key, value in pairs(layer) do
      defaults[key] = value
    end
  end
  -- The library looks for no markers in a text, and transformers does.
  defaults.split_special_tokens = not (named or next(given) or found["added_tokens.json"]) or nil
  if named then
    class.template, class.extras = named.template, named.extras
  end
  function class.build(settings, own)
    local normalizer = own.normalizer
    if settings.add_prefix_space == false then
      normalizer.add_dummy_prefix, own.decoder.add_dummy_prefix = false, false
    elseif settings.legacy == false and normalizer.add_dummy_prefix and not normalizer.treat_whitespace_as_suffix then
      normalizer.add_dummy_prefix = false
      own.pre_tokenizer = { type = "Metaspace", replacement = components.MARK, prepend_scheme = "first", split = false }
    end
    return own
  end
  ---Where the settings have no list of added tokens.
  function class.unlisted(settings, added)
    for id, entry in ipairs(file.model.vocab) do
      if pieces.kind(file.model, id - 1) == "control" then
        added:put { content = entry[1], special = true }
      end
    end
    local sentinels = named == classes.T5Tokenizer and classes.T5Tokenizer.extras(settings) or {}
    for i = #sentinels, 1, -1 do
      added:put { content = sentinels[i], special = true }
    end
  end
  return class
end

---@param found ms.TokenizerFiles
---@param name string of the model among them
---@param given table the settings
---@return string text of a tokenizer.json
---@return ms.tokenizer.Class
function pieces.text(found, name, given)
  local file, converted = pieces.parse(found[name]), files.object(found["tokenizer.json"])
  file.added_tokens, file.post_processor = converted.added_tokens, converted.post_processor
  return json.encode(file), pieces.class(file, found, given)
end

return pieces
