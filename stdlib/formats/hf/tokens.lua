-- What an export says of its tokenizer, besides carrying its files.
local ms = require "moonshard"
local check = require "moonshard.check"

local tokens = {}

---@param files table<string, string>
---@return ms.Tokenizer? nil also for one that we cannot run, which is still carried along
local function load(files)
  local vocab = files["vocab.json"] or files["vocab.txt"]
  local given = files["tokenizer.json"] or vocab and { vocab = vocab, merges = files["merges.txt"] }
  local known, tokenizer = pcall(ms.tokenizer.load, given)
  return known and tokenizer or nil
end

---Adds the special tokens' ids. Each is written, if only as null, or transformers would assume the original model's.
---@param settings table of config.json
---@param source ms.Source
---@param family ms.formats.HfFamily
---@return table? tokenizer_config for a lone vocab.txt, whose text transformers would always put in lower case
function tokens.describe(settings, source, family)
  local files = source.files
  local generation = files["generation_config.json"]
  local tokenizer, ids = (family.token_ids or not generation) and load(files) or nil, {}
  if generation then
    ids = check.argument("export", "generation_config.json", ms.json.read(generation), "table")
  elseif tokenizer then
    ids = { bos_token_id = tokenizer.bos or tokenizer.eod, eos_token_id = tokenizer.eod }
  end
  for key, value in pairs(ids) do
    ids[key] = value ~= ms.json.null and value or nil
  end
  for _, key in ipairs { "bos_token_id", "eos_token_id", "pad_token_id" } do
    settings[key] = ids[key] or ms.json.null
  end
  if family.token_ids then
    family.token_ids(settings, ids, tokenizer)
  end
  if tokenizer and files["vocab.txt"] and not (files["tokenizer.json"] or files["tokenizer_config.json"]) then
    return { tokenizer_class = "BertTokenizer", do_lower_case = tokenizer:encode("A")[1] == tokenizer:encode("a")[1] }
  end
end

return tokens
