-- Which files make a tokenizer, and what those beside it say of its special tokens.
local check = require "moonshard.check"
local core = require "moonshard.core"
local json = require "moonshard.json"

local files = {}

---@alias ms.TokenizerFiles table<string, string> paths, by the names that a Hugging Face folder gives them

local VOCABULARIES = { "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model" }
local COMPANIONS =
  { "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja" }

---@param folder string
---@param names string[]
---@param found ms.TokenizerFiles
---@return ms.TokenizerFiles found
local function gather(folder, names, found)
  for _, name in ipairs(names) do
    local path = folder:gsub("/*$", "/", 1) .. name
    found[name] = found[name] or (core.stat(path) or {}).kind == "file" and path or nil
  end
  return found
end

---@param folder string
---@return ms.TokenizerFiles?
function files.in_folder(folder)
  local found = gather(folder, VOCABULARIES, {})
  return next(found) and gather(folder, COMPANIONS, found) or nil
end

---A file under its usual name brings its companions along. Under another, they may be some other tokenizer's.
---@param found ms.TokenizerFiles
---@param name string
---@return ms.TokenizerFiles found
function files.with_companions(found, name)
  local folder, base = found[name]:match "^(.-)([^/]*)$"
  return base == name and gather(folder == "" and "." or folder, COMPANIONS, found) or found
end

---A JSON object, with its nulls left out. It is empty if there is no such file.
---@param path? string
---@return table
function files.object(path)
  local object = path and json.read(path) or {}
  if type(object) ~= "table" or #object > 0 then
    check.fail("'%s' must hold a JSON object", path)
  end
  for key, value in pairs(object) do
    if value == json.null then
      object[key] = nil
    end
  end
  return object
end

---The settings of tokenizer_config.json and special_tokens_map.json, with each NAME_token as a string.
---@param found ms.TokenizerFiles
---@return table
function files.settings(found)
  local settings = files.object(found["special_tokens_map.json"])
  for key, value in pairs(files.object(found["tokenizer_config.json"])) do
    settings[key] = value
  end
  for key, value in pairs(settings) do
    if key:find "_token$" then
      value = type(value) == "table" and value.content or value
      settings[key] = type(value) == "string" and value or nil
    end
  end
  return settings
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
