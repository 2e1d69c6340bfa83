-- Which files of a folder are its data, and which of those are for training, validation and test.
local check = require "moonshard.check"
local core = require "moonshard.core"
local formats = require "moonshard.data.formats"

local folder = { PARTS = { "train", "validation", "test" } }

---@class ms.data.Folder
---@field files string[] in the order of their paths
---@field parts? table<string, string[]> those files by part, if their names hold some out
---@field others string[] files that are no data

local MOST_DEPTH = 16
-- A folder stands for its files of the first of these kinds that it has.
local KINDS = { jsonl = 1, ndjson = 1, parquet = 2, json = 3, txt = 4, csv = 5, tsv = 5, bin = 6 }
local ABOUT = { "^readme", "^licen[cs]e", "^dataset_infos?%.json$", "^dataset_dict%.json$" }
local NAMES = { train = "train", test = "test" }
for name in ("val valid validation dev"):gmatch "%a+" do
  NAMES[name] = "validation"
end
-- These also start the titles of ordinary texts.
local SYNONYMS = { training = "train", eval = "validation", evaluation = "validation", testing = "test" }
local ENDINGS = { "", "set", "data", "dataset", "split" }

---@param root string with its last slash
---@param below string likewise, or ""
---@param depth integer
---@param found string[]
---@return string[] found from the root
local function walk(root, below, depth, found)
  if depth > MOST_DEPTH then
    local message = "'%s' is more than %d folders deep, which is the limit; is there a loop of symbolic links?"
    check.fail(message, root .. below, MOST_DEPTH)
  end
  for _, name in ipairs(core.list_folder(root .. below)) do
    if name:sub(1, 1) ~= "." then
      if (core.stat(root .. below .. name) or {}).kind == "folder" then
        walk(root, below .. name .. "/", depth + 1, found)
      else
        found[#found + 1] = below .. name
      end
    end
  end
  return found
end

---@param word string such as "val" or "testset"
---@return string? part
local function named_part(word)
  for _, ending in ipairs(ENDINGS) do
    local start = word:match("^(%a+)" .. ending .. "$")
    if NAMES[start] or SYNONYMS[start] then
      return NAMES[start] or SYNONYMS[start]
    end
  end
end

---The part that a file's name, or that of a folder above it, starts with. The outermost counts.
---@param name string
---@return string? part
local function leading_part(name)
  for member in name:lower():gmatch "[^/]+" do
    local word = member:match "^[^-_.]*":match "^(%a+)%d*$" or ""
    if SYNONYMS[word] then -- it must be the whole name, but for a shard's number
      word = member:match "^[^.]*":gsub("%-of%-", ""):gsub("%A", "")
    end
    if named_part(word) then
      return named_part(word)
    end
  end
end

---@param name string such as "ptb.test.txt" or "val1.jsonl"
---@return string? part
local function mentioned_part(name)
  for word in name:lower():gmatch "%a+" do
    if named_part(word) then
      return named_part(word)
    end
  end
end

---The part of a file that is named after another, as "data_val.jsonl" is after "data.jsonl".
---@param name string
---@param is_file table<string, boolean> by name
---@return string? part
local function appended_part(name, is_file)
  for at, word, rest in name:gmatch "()[-_.](%a+)()" do
    if named_part(word:lower()) and is_file[name:sub(1, at - 1) .. name:sub(rest)] then
      return named_part(word:lower())
    end
  end
end

---@param root string
---@param names string[]
---@param part_of fun(name: string): string?
---@return table<string, string[]> parts with "none" for the rest
local function group(root, names, part_of)
  local parts = {}
  for _, name in ipairs(names) do
    local part = part_of(name) or "none"
    parts[part] = parts[part] or {}
    table.insert(parts[part], root .. name)
  end
  return parts
end

---@param part string such as "train"
---@param whole string
---@return string name for messages
function folder.split_name(part, whole)
  return ("the %s split of %s"):format(part == "train" and "training" or part, whole)
end

---@param name string
---@return string? part that it names in any way
function folder.part_of(name)
  return leading_part(name) or mentioned_part(name)
end

---@param name string from the root
---@return integer? kind nil if it is no data
local function kind_of(name)
  local extension = formats.extension(formats.unpacked(name))
  if extension == "bin" and not (name == formats.unpacked(name) and folder.part_of(name)) then
    return nil -- weights have that extension too
  end
  return KINDS[extension]
end

---@param name string from the root
---@return boolean
local function is_about(name)
  for _, pattern in ipairs(ABOUT) do
    if name:lower():find(pattern) and not name:find "/" then
      return true
    end
  end
  return false
end

---A compressed file is only a copy if the same name is there uncompressed, or compressed in another way.
---@param names string[] in order, so "a.csv" is before "a.csv.gz"
---@param any_kind boolean
---@return table<string, integer> kinds of those that are data
local function kinds_of(names, any_kind)
  local kinds, seen, has_text = {}, {}, {}
  for _, name in ipairs(names) do
    local unpacked = any_kind and name or formats.unpacked(name)
    if not (is_about(name) or seen[unpacked]) then
      kinds[name] = any_kind and 1 or kind_of(name)
    end
    seen[unpacked] = true
    if kinds[name] == KINDS.json or kinds[name] == KINDS.csv then
      has_text[unpacked:match "^(.*)%."] = true
    end
  end
  for name, kind in pairs(kinds) do
    if kind == KINDS.parquet and has_text[formats.unpacked(name):match "^(.*)%."] then
      kinds[name] = nil -- its twin needs no library
    end
  end
  return kinds
end

---A word inside a name may be chance, so it counts only if every file has one, or if it alone tells two apart.
---@param root string
---@param names string[]
---@return table<string, string[]>? parts nil unless some are held out
local function split(root, names)
  local parts = group(root, names, folder.part_of)
  if parts.none or not parts.train then
    local is_file = {}
    for _, name in ipairs(names) do
      is_file[name] = true
    end
    parts = group(root, names, function(name)
      return leading_part(name) or appended_part(name, is_file)
    end)
  end
  if not (parts.validation or parts.test) then
    return nil
  elseif parts.train and parts.none then
    local message = "'%s' and '%s' are named as splits, but '%s' is not; rename or move it, or name the files with "
      .. "--train-data-path, --valid-data-path and --test-data-path"
    check.fail(message, parts.train[1], (parts.validation or parts.test)[1], parts.none[1])
  end
  parts.train, parts.none = parts.train or parts.none, nil
  return parts
end

---@param path string
---@param format? string as the user gave it
---@return ms.data.Folder? nil if it is no folder
function folder.read(path, format)
  if (core.stat(path) or {}).kind ~= "folder" then
    return nil
  end
  local root, best = path:gsub("/*$", "/", 1), math.huge
  local all, names, found = walk(root, "", 1, {}), {}, { files = {}, others = {} }
  local kinds = kinds_of(all, format == "bytes")
  for _, kind in pairs(kinds) do
    best = math.min(best, kind)
  end
  for _, name in ipairs(all) do
    local chosen = kinds[name] == best
    names[#names + 1] = chosen and name or nil
    table.insert(chosen and found.files or found.others, root .. name)
  end
  if #names == 0 then
    for _, other in ipairs(found.others) do
      formats.check_name(other)
    end
    local message = "the folder '%s' has no .jsonl, .parquet, .json, .txt, .csv or .tsv files; to read other files, "
      .. "list their paths"
    check.fail(message, path)
  end
  found.parts = split(root, names)
  return found
end

return folder
