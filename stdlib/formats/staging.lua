-- Writes an export, a block of rows at a time. It appears whole or not at all.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local json = require "moonshard.json"
local parts = require "moonshard.formats.parts"
local paths = require "moonshard.paths"
local progress = require "moonshard.progress"
local together = require "moonshard.together"

local staging = { ORIGIN = "moonshard_origin" } -- in the metadata of each file of weights

local STAGING = ".moonshard-partial"

---@class ms.formats.Contents
---@field shards table[] lists of named parts, each with its file's `name`
---@field metadata? table<string, string> for each of them
---@field last? string the file that makes a folder what it is. Without one, the only shard is the whole export
---@field describe? fun(): table<string, table>, table<string, string>? by name, JSON to write and files to copy

---@param folder string
local function check_free(folder)
  local about = core.stat(folder)
  local names = about and about.kind == "folder" and table.concat(core.list_folder(folder), "/")
  if about and names ~= "" and names ~= STAGING then
    check.fail("export: '%s' exists and is not an empty folder; remove it, or choose another", folder)
  end
end

---@param folder string
---@return string draft a new, empty folder
local function make_draft(folder)
  local draft = folder .. (core.stat(folder) and "/" or "") .. STAGING
  core.remove(draft)
  core.make_folders(draft)
  return draft
end

---@param path any
---@return string path without a slash at its end
function staging.path(path)
  core.need_files "export"
  return (check.argument("export", "the folder", path, "string"):gsub("(.)/+$", "%1"))
end

---Raises now if a folder could not be written.
---@param folder string
function staging.check(folder)
  check_free(folder)
  if ms.rank() == 0 and not paths.spared(folder) then
    core.remove(make_draft(folder))
  end
end

---A new folder is renamed into place. One that exists may be a mount or someone's working folder, so it stays, and
---gets the file that makes it a model last.
---@param draft string
---@param path string
---@param contents ms.formats.Contents
local function commit(draft, path, contents)
  local last = contents.last
  if not last then
    return core.rename(draft .. "/" .. contents.shards[1].name, path)
  elseif draft ~= path .. "/" .. STAGING then
    return core.rename(draft, path)
  end
  for _, name in ipairs(core.list_folder(draft)) do
    if name ~= last then
      core.rename(draft .. "/" .. name, path .. "/" .. name)
    end
  end
  core.rename(draft .. "/" .. last, path .. "/" .. last)
end

---A Trainer gathers a whole parameter for any slice of it, so each is held for all of its blocks, and for the next
---tensor if that starts with it too, as the next expert does.
---@param source ms.Source
---@return ms.Source
---@return function next_tensor to call between two
local function holding(source)
  local held, before = {}, {}
  local function read(_, name, axis, first, last)
    if not (held[name] or before[name]) then
      before = {}
    end
    held[name] = held[name] or before[name] or source:read(name)
    return axis and ms.slice(held[name], axis, first, last) or held[name]
  end
  local function next_tensor()
    held, before = {}, held
  end
  return source.kind == "trainer" and setmetatable({ read = read }, { __index = source }) or source, next_tensor
end

---@param tensor ms.formats.Part
---@param take fun(rows: ms.Tensor)
local function read_blocks(tensor, take)
  if #tensor.shape == 0 then
    return take(tensor.read())
  end
  for first, last in parts.blocks(tensor) do
    take(tensor.read(1, first, last))
  end
end

---@param contents ms.formats.Contents
---@return integer
local function total_bytes(contents)
  local bytes = 0
  for _, shard in ipairs(contents.shards) do
    for _, tensor in ipairs(shard) do
      bytes = bytes + parts.bytes(tensor)
    end
  end
  return bytes
end

---@param source ms.Source
---@param path string
---@param origin? string
---@param list fun(source: ms.Source): ms.formats.Contents
---@param on_first fun(action: function) runs it on the rank that writes
local function write(source, path, origin, list, on_first)
  local held, next_tensor = holding(source)
  local contents = list(held)
  local draft, file, files, objects ---@type string, any, table<string, string>?, table<string, table>?
  local function clean_up()
    local _ <close> = file
    if draft then
      pcall(core.remove, draft) -- an error here would hide the first
    end
  end
  local _ <close> = setmetatable({}, { __close = clean_up })
  on_first(function()
    if not contents.last and core.stat(path) then
      check.fail("export: '%s' exists; remove it, or choose another name for the file", path)
    end
    check_free(path)
    if contents.describe then
      objects, files = contents.describe()
    end
    draft = make_draft(path)
  end)
  local metadata = contents.metadata or {}
  metadata.format, metadata[staging.ORIGIN] = "pt", origin
  local task <close> = progress.start { title = "writing " .. path, unit = "bytes", total = total_bytes(contents) }
  for _, shard in ipairs(contents.shards) do
    on_first(function()
      file = core.create_safetensors(draft .. "/" .. shard.name, shard, metadata)
    end)
    for _, tensor in ipairs(shard) do
      read_blocks(tensor, function(rows)
        on_first(function()
          file:write(tensor.name, rows)
        end)
        task:advance(parts.bytes(rows))
      end)
      next_tensor()
    end
    on_first(function()
      file:commit()
    end)
  end
  on_first(function()
    for name, from in ms.sorted_pairs(files or {}) do
      if not (objects and objects[name]) then
        core.make_folders((draft .. "/" .. name):match "^(.*)/")
        core.copy_file(from, draft .. "/" .. name)
      end
    end
    for name, value in pairs(objects or {}) do
      core.write_file(draft .. "/" .. name, json.encode(value, { indent = 2 }) .. "\n")
    end
    commit(draft, path, contents)
  end)
end

---Every rank calls it, and rank 0 writes.
---@param source ms.Source
---@param path string
---@param origin? string
---@param list fun(source: ms.Source): ms.formats.Contents gets the source to make its parts from
function staging.write(source, path, origin, list)
  local _ <close> = ms.eager()
  local function on_first(action)
    together(("exporting to '%s'"):format(path), function()
      if ms.rank() == 0 and not paths.spared(path) then
        action()
      end
    end)
  end
  if source.kind == "trainer" then -- every rank takes part in each read
    return write(source, path, origin, list, on_first)
  end
  on_first(function()
    write(source, path, origin, list, function(action)
      action()
    end)
  end)
end

return staging
