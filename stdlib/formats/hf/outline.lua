-- A Hugging Face model from its config.json alone, for `moonshard plan`: its parameters have shapes and no values.
local check = require "moonshard.check"
local config = require "moonshard.formats.hf.config"
local mapping = require "moonshard.formats.mapping"
local models = require "moonshard.models.built"
local notice_once = require "moonshard.formats.hf.notice_once"
local tokenizers = require "moonshard.tokenizer"

---@param source ms.formats.Source empty
---@param folder string
return function(source, folder)
  local path = folder .. "/config.json"
  local options, family = config.read(path)
  if family.assume then
    local classes = config.object(path).architectures
    family.assume(options, type(classes) == "table" and tostring(classes[1] or "") or "")
  end
  source.model = mapping.model(("'%s'"):format(path), options)
  local function read()
    return check.fail("plan: the script reads the weights of '%s', which are missing; add them", folder)
  end
  for _, parameter in ipairs(models.shapes(source.model)) do
    source:add(parameter.name, { shape = parameter.shape, dtype = "float32", read = read })
  end
  source.files = pcall(tokenizers.load, folder) and tokenizers.find(folder) or {} -- Git LFS may have left pointers
  source.files["config.json"] = path
  local class = family.architecture(source.model)
  notice_once(("plan: without its weights, '%s' is assumed to be a %s"):format(folder, class))
end
