-- Which files make a tokenizer, and what those beside it say of its special tokens.
local check = require "moonshard.check"
local core = require "moonshard.core"
local json = require "moonshard.json"
local paths = require "moonshard.paths"

local files = { TEMPLATE = "chat_template.jinja" }

files.SENTENCEPIECE = { ["tokenizer.model"] = true, ["spiece.model"] = true }

---@alias ms.TokenizerFiles table<string, string> paths, by the names that a Hugging Face folder gives them

local VOCABULARIES = { "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model" }
local COMPANIONS = {
  "merges.txt",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "generation_config.json",
  files.TEMPLATE,
  "chat_template.json",
  "sentencepiece.bpe.model",
  "tekken.json",
}
local TEMPLATES = "additional_chat_templates"

---@param file string a key of ms.TokenizerFiles
---@return string? name if it is one of the additional chat templates
function files.template_name(file)
  return file:match("^" .. TEMPLATES .. "/(.*)%.jinja$")
end

---The files, with one chat template in place of all of theirs.
---@param found ms.TokenizerFiles
---@param path string
---@return ms.TokenizerFiles
function files.with_template(found, path)
  local changed = {}
  for file, own in pairs(found) do
    changed[file] = file ~= "chat_template.json" and not files.template_name(file) and own or nil
  end
  changed[files.TEMPLATE] = path
  return changed
end

---@param folder string ends in a slash
---@param names string[]
---@param found ms.TokenizerFiles
---@return ms.TokenizerFiles found
local function gather(folder, names, found)
  for _, name in ipairs(names) do
    if not found[name] and (core.stat(folder .. name) or {}).kind == "file" then
      found[name] = folder .. name
    end
  end
  return found
end

---@param folder string ends in a slash
---@param found ms.TokenizerFiles
---@return ms.TokenizerFiles found
local function gather_companions(folder, found)
  if (core.stat(folder .. TEMPLATES) or {}).kind == "folder" then
    for _, name in ipairs(core.list_folder(folder .. TEMPLATES)) do
      gather(folder, { name:find "%.jinja$" and TEMPLATES .. "/" .. name or nil }, found)
    end
  end
  return gather(folder, COMPANIONS, found)
end

---@param folder string
---@return ms.TokenizerFiles?
function files.in_folder(folder)
  folder = folder:gsub("/*$", "/", 1)
  local found = gather(folder, VOCABULARIES, {})
  return next(found) and gather_companions(folder, found) or nil
end

---@param path string a SentencePiece model, under any name
---@return ms.TokenizerFiles
function files.of_model(path)
  local base = path:match "[^/]*$"
  return { [files.SENTENCEPIECE[base] and base or "tokenizer.model"] = path }
end

---Whether a path is named as a SentencePiece model is. Mistral's end in a version, as in tokenizer.model.v3.
---@param path string
---@return boolean
function files.is_model(path)
  return (path:find "%.model$" or path:find "%.model%.v%w+$") ~= nil
end

---Whether a tokenizer may have a file at this path within its folder.
---@param name string
---@return boolean
function files.is_name(name)
  for _, names in ipairs { VOCABULARIES, COMPANIONS } do
    for _, known in ipairs(names) do
      if name == known then
        return true
      end
    end
  end
  return name:match "^([^/]+)/[^/]+%.jinja$" == TEMPLATES
end

---The name of the file that the tokens come from.
---@param found ms.TokenizerFiles
---@return string?
function files.vocabulary(found)
  for _, name in ipairs(VOCABULARIES) do
    if found[name] then
      return name
    end
  end
end

---The folder that a vocabulary under its usual name lies in. Under another, what lies beside it may be another's.
---@param found ms.TokenizerFiles
---@return string? folder ends in a slash
function files.folder(found)
  local name = files.vocabulary(found)
  local folder, base = (found[name] or ""):match "^(.-)([^/]*)$"
  if base == name then
    return folder == "" and "./" or folder
  end
end

---The config.json of the model that the files go with, if there is one.
---@param found ms.TokenizerFiles
---@return string? path
function files.model_config(found)
  local folder = files.folder(found)
  return found["config.json"] or folder and gather(folder, { "config.json" }, {})["config.json"]
end

---@param found ms.TokenizerFiles
---@return ms.TokenizerFiles found
function files.with_companions(found)
  local folder = files.folder(found)
  return folder and gather_companions(folder, found) or found
end

---A JSON object. It is empty if there is no such file.
---@param path? string
---@return table
function files.object(path)
  if not path then
    return {}
  end
  local object = json.read(path)
  if type(object) ~= "table" or #object > 0 then
    check.fail("'%s' must hold a JSON object", path)
  end
  return setmetatable(object, nil)
end

---Keeps settings that no file of the user's holds where a save can copy them from.
---@param object table
---@return string path
function files.stored(object)
  local base = paths.cache() or check.fail "cannot cache the tokenizer's settings: HOME is not set; set XDG_CACHE_HOME"
  local text = json.encode(object, { indent = 2 }) .. "\n"
  local path = ("%s/tokenizers/%016x.json"):format(base, core.hash(text))
  if not core.stat(path) then
    core.make_folders(path:match "^(.*)/")
    core.write_file(path, text)
  end
  return path
end

---@param path string
---@return string[]
function files.lines(path)
  local text, lines = core.read_file(path):gsub("^\u{FEFF}", ""):gsub("\r\n?", "\n"), {}
  for line in (text:sub(-1) == "\n" and text or text .. "\n"):gmatch "([^\n]*)\n" do
    if not utf8.len(line) or line:find "\0" then
      check.fail("'%s', line %d: the text is not UTF-8", path, #lines + 1)
    end
    lines[#lines + 1] = line
  end
  return lines
end

return files
