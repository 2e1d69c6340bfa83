-- What Megatron's and Yuan's --tokenizer-type add in code to a SentencePiece model. It becomes a tokenizer_config.json,
-- so that saves and exports have it too.
local check = require "moonshard.check"
local core = require "moonshard.core"
local files = require "moonshard.tokenizer.files"
local read = require "moonshard.tokenizer.read"
local settings = require "moonshard.tokenizer.settings"

local megatron = {}

local YUAN = [[<eod> <sep> <pad> <mask> <predict> <FIM_SUFFIX> <FIM_PREFIX> <FIM_MIDDLE> <commit_before> <commit_msg>
  <commit_after> <jupyter_start> <jupyter_text> <jupyter_code> <jupyter_output> <empty_output>]]

---Those that the tokenizer lacks get the next ids.
---@param fields table of read.files
---@param tokens string[] special ones
---@param kept? table[] added tokens
---@return table added_tokens_decoder
local function listed(fields, tokens, kept)
  local list, next_id = kept or {}, fields.size
  for _, token in ipairs(tokens) do
    local id = fields.native:id(token)
    if not id then
      id, next_id = next_id, next_id + 1
    end
    list[#list + 1] = { id = id, content = token, special = true }
  end
  return settings.decoder(list)
end

---Each gives the settings, from the tokenizer that the files make as they are.
---@type table<string, fun(fields: table): table>
megatron.TYPES = {}

function megatron.TYPES.GPTSentencePieceTokenizer()
  return { split_special_tokens = true }
end

function megatron.TYPES.Llama2Tokenizer()
  return { split_special_tokens = true, add_bos_token = true }
end

function megatron.TYPES.SentencePieceTokenizer(fields)
  local own = fields.named
  local pad, bos, eos = own.pad_token or "<PAD>", own.bos_token or "<BOS>", own.eos_token or "<EOS>"
  return {
    added_tokens_decoder = listed(fields, { "<CLS>", "<SEP>", "<EOD>", "<MASK>", pad, bos, eos }),
    cls_token = "<CLS>",
    sep_token = "<SEP>",
    eos_token = "<EOD>",
    mask_token = "<MASK>",
    pad_token = pad,
    bos_token = bos,
  }
end

function megatron.TYPES.YuanTokenizer(fields)
  local config, tokens = files.object(fields.files["tokenizer_config.json"]), {}
  for token in YUAN:gmatch "%S+" do
    tokens[#tokens + 1] = token
  end
  config.added_tokens_decoder = listed(fields, tokens, fields.added)
  config.converted_from = nil
  config.add_bos_token, config.add_eos_token, config.eos_token = false, false, "<eod>"
  return config
end

---@param path string a model, or a folder with one
---@param kind string one of megatron.TYPES
---@return ms.TokenizerFiles
function megatron.files(path, kind)
  local is_folder = (core.stat(path) or {}).kind == "folder"
  local there = is_folder and (files.in_folder(path) or {}) or files.with_companions(files.of_model(path))
  local name = there["tokenizer.model"] and "tokenizer.model" or "spiece.model"
  if not there[name] then
    check.fail("'%s' has no tokenizer.model or spiece.model, which --tokenizer-type %s needs", path, kind)
  end
  local found, class = { [name] = there[name] }, "TokenizersBackend" -- Megatron reads nothing beside the model
  if kind == "YuanTokenizer" then
    found, class, there["tokenizer.json"] = there, "LlamaTokenizer", nil
  end
  local config = megatron.TYPES[kind](read.files(found, { tokenizer_class = class }))
  config.tokenizer_class = class
  found["tokenizer_config.json"] = files.stored(config)
  return found
end

return megatron
