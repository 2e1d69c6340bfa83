-- Hugging Face's cache. A model's folder has its files in blobs/, named by their checksums; links to those in
-- snapshots/COMMIT/; and the commit of each branch or tag in refs/.
local check = require "moonshard.check"
local core = require "moonshard.core"
local paths = require "moonshard.paths"
local settings = require "moonshard.hub.settings"
local tokenizer_files = require "moonshard.tokenizer.files"
local weights = require "moonshard.formats.hf.weights"

local cache = {}

---@class ms.hub.Name
---@field id string such as "ORG/NAME"
---@field revision string a branch, a tag or a commit
---@field text string both, as a user types them
---@field folder string its name in the cache

---@param word string
---@return boolean
local function is_plain(word)
  return #word <= 96 and word:find "^[%w_][%w_.-]*$" ~= nil and not word:find "%.%."
end

---@param text string "ORG/NAME" or an old model's "NAME", and perhaps "@REVISION"
---@return ms.hub.Name? nil if it cannot be a model's name
function cache.parse(text)
  local id, revision = text:match "^([^@]*)@(.*)$"
  id, revision = id or text, revision or "main"
  for word in (id .. "/" .. revision .. "/"):gmatch "(.-)/" do
    if not is_plain(word) then
      return nil
    end
  end
  if id:find "/.*/" or id:find "%-%-" then
    return nil
  end
  return { id = id, revision = revision, text = text, folder = "models--" .. id:gsub("/", "--") }
end

---@param text any
---@return boolean
function cache.is_commit(text)
  return type(text) == "string" and #text == 40 and not text:find "[^0-9a-f]"
end

---@param folder string a model's, in the cache
---@param revision string
---@return string? snapshot
function cache.snapshot(folder, revision)
  local ref, commit = ("%s/refs/%s"):format(folder, revision), revision
  if (core.stat(ref) or {}).kind == "file" then
    commit = core.read_file(ref, 256):match "%w*"
  end
  local snapshot = ("%s/snapshots/%s"):format(folder, commit)
  return commit:find "^%x+$" and core.stat(snapshot) and snapshot or nil
end

---@alias ms.hub.Need "model"|"config"|"tokenizer"|"adapter"

---@param snapshot string
---@param need ms.hub.Need
---@return string? what it lacks. Other programs fetch only the files that they read, and any download may be cut short
local function lacking(snapshot, need)
  if need == "tokenizer" then
    return not tokenizer_files.in_folder(snapshot) and "tokenizer" or nil
  elseif need == "adapter" or core.stat(snapshot .. "/adapter_config.json") and not weights.find(snapshot) then
    return need ~= "config" and not weights.find(snapshot, weights.ADAPTER_NAMES) and "adapter" or nil
  elseif not core.stat(snapshot .. "/config.json") then
    return "config.json"
  elseif need == "config" or paths.are_optional() then
    return nil
  end
  local found = weights.find(snapshot)
  for _, name in ipairs(found and weights.shards(snapshot, found) or {}) do
    if not core.stat(snapshot .. "/" .. name) then
      return name
    end
  end
  return not found and "weights" or nil
end

---@param root string
---@param name ms.hub.Name
---@return string hint the cached model of the nearest name, if one is near
local function nearest(root, name)
  local listed, folders = pcall(core.list_folder, root)
  local ids = {}
  for _, folder in ipairs(listed and folders or {}) do
    local id = folder:match "^models%-%-(.+)"
    ids[#ids + 1] = id and (id:gsub("%-%-", "/"))
  end
  return (check.suggest(name.id, ids):gsub("^; (.*)", " (%1)"))
end

---@param name ms.hub.Name
---@param need ms.hub.Need
---@return string? snapshot
---@return string? problem
function cache.look_up(name, need)
  local root = settings.cache()
  if not root then
    return nil, "Hugging Face's cache cannot be found, since neither HF_HOME nor HOME is set"
  end
  local folder, where = root .. "/" .. name.folder, ("Hugging Face's cache ('%s')"):format(root)
  if not core.stat(folder) then
    return nil, where .. " has no model of that name" .. nearest(root, name)
  end
  local snapshot = cache.snapshot(folder, name.revision)
  if not snapshot then
    return nil, ("%s has no finished download of its revision '%s'"):format(where, name.revision)
  end
  local lacks = lacking(snapshot, need)
  if lacks then
    return nil, ("its copy in %s is partial, with no %s"):format(where, lacks)
  end
  return snapshot
end

---The name under which a snapshot was downloaded, which means the same on another machine.
---@param path string
---@return string? id
---@return string? commit
function cache.name_of(path)
  local folder, commit = path:match "/models%-%-([^/]+)/snapshots/(%x+)/*$"
  return folder and (folder:gsub("%-%-", "/")), commit
end

local FILE_ENDINGS = { json = true, txt = true, model = true, safetensors = true, bin = true, pt = true, pth = true }

---Where the model or tokenizer is that a user names: at that path, or else in the cache. It never uses the network.
---@param path string
---@param need? ms.hub.Need "model" by default
---@return string path as it was given, unless nothing is there and it has the form of a model's name
function cache.resolve(path, need)
  local name = cache.parse(path)
  if not name or core.stat(path) then
    return path
  end
  local snapshot, problem = cache.look_up(name, need or "model")
  if not snapshot and not FILE_ENDINGS[path:match "%.(%a+)$"] then
    local message = "the folder '%s' does not exist, and %s; check the path, or run `moonshard download %s%s`"
    local is_light = need == "tokenizer" or need ~= "adapter" and paths.are_optional()
    check.fail(message, path, problem, path, is_light and " --no-weights" or "")
  end
  return snapshot or path
end

return cache
