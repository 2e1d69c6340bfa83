-- A checkpoint folder: its saves, each a folder of its own. A save has its name only while it is whole, and its number
-- gives its age, since steps may go back.
local check = require "moonshard.check"
local core = require "moonshard.core"
local paths = require "moonshard.paths"

local folder = { LOCK = ".lock" }

local SAVE, PARTIAL = "^save%-(%d+)%-step%-%d+", ".partial"

---A path without links, dots or doubled slashes, whether or not its last parts exist.
---@param path string
---@return string
function folder.canonical(path)
  local real = core.real_path(path)
  local parent, name = path:match "^(.-)([^/]+)/*$"
  if real or not name or path == "." then
    return real or path
  end
  parent = folder.canonical(parent == "" and "." or parent)
  if name == ".." then
    return parent:match "^(.+)/" or "/"
  end
  return name == "." and parent or paths.join(parent, name)
end

---Whether a save may carry a file under this name, which may have a subfolder but cannot lead out of the save.
---@param name string
---@return boolean
function folder.is_file_name(name)
  local is_own = name == paths.MANIFEST or name:find "^rank%-%d+%.safetensors$"
  return not is_own and not ("/" .. name .. "/"):find "/%.?%.?/"
end

---@param dir string
---@param suffix string
---@return { path: string, number: integer }[] saves the newest first
local function list(dir, suffix)
  local saves, about = {}, core.stat(dir)
  for _, name in ipairs(about and about.kind == "folder" and core.list_folder(dir) or {}) do
    local number = math.tointeger(tonumber(name:match(SAVE .. suffix .. "$")))
    saves[#saves + 1] = number and { path = paths.join(dir, name), number = number } or nil
  end
  table.sort(saves, function(a, b)
    return a.number > b.number or a.number == b.number and a.path > b.path
  end)
  return saves
end

---@param dir string
---@return string[] paths the newest first
function folder.saves(dir)
  local found = {}
  for i, save in ipairs(list(dir, "")) do
    found[i] = save.path
  end
  return found
end

---What a path holds. A save's own folder counts as a checkpoint of one save.
---@param path string
---@return "moonshard"|"hf"|"megatron"|"safetensors"|"unreadable"|nil kind
---@return string[]? saves if it is Moonshard's
function folder.kind(path)
  local saves = folder.saves(path)
  if #saves > 0 then
    return "moonshard", saves
  end
  local kind = core.stat(path) and require("moonshard.formats").kind(path)
  if kind or not core.stat(paths.join(path, paths.MANIFEST)) then
    return kind
  end
  return "moonshard", { path }
end

---@param path string one that folder.kind found nothing in
---@return string
function folder.why_empty(path)
  local reason = core.stat(path) and "it holds no Moonshard save, Hugging Face model or Megatron checkpoint"
  return ("there is no checkpoint in '%s': %s"):format(path, reason or "it does not exist")
end

---Makes a folder for saves, unless what is there is a checkpoint of another kind.
---@param dir string
function folder.make(dir)
  local kind, saves = folder.kind(dir)
  if saves and saves[1] == dir then
    check.fail("save: '%s' is itself a save, with a %s; give the folder that holds the saves", dir, paths.MANIFEST)
  elseif kind and not saves then
    local message = "save: '%s' holds %s, which a save there would hide from every later load; choose another folder"
    check.fail(message, dir, select(2, require("moonshard.formats").kind(dir)))
  end
  core.make_folders(dir)
end

---@param save string
---@return string
local function new_draft(save)
  local token = core.hash(("%.9f %s %d"):format(core.wall_time(), core.host_and_process()))
  return ("%s.%016x%s"):format(save, token, PARTIAL)
end

---Clears away what killed jobs left, and makes the folder in which a new save is written. Hold the lock.
---Ranks on a host that was cut off may outlive their lock. Their draft loses its name here, and no other ever has it.
---@param dir string
---@param step integer
---@return string draft
function folder.begin(dir, step)
  for _, stale in ipairs(list(dir, "[.%x]*%" .. PARTIAL)) do
    local doomed = new_draft(stale.path:match "^.*%-step%-%d+")
    core.rename(stale.path, doomed)
    core.remove(doomed)
  end
  local newest = list(dir, "")[1]
  local draft = paths.join(dir, new_draft(("save-%04d-step-%d"):format(newest and newest.number + 1 or 1, step)))
  core.make_folders(draft)
  return draft
end

---@param draft string
---@return string path that it has once it is whole
function folder.final(draft)
  return (draft:gsub("%.%x+%" .. PARTIAL .. "$", ""))
end

---The folder for the receipts of a background save. No save has the number 0, and `begin` clears it away.
---@param draft string
---@return string path
function folder.receipts(draft)
  return (draft:gsub("save%-%d+([^/]*)$", "save-0000%1"))
end

---A save loses its name first, so that none is ever found half removed.
---@param save string
---@param discard fun(path: string) removes a folder, now or later
function folder.remove(save, discard)
  core.rename(save, save .. PARTIAL)
  discard(save .. PARTIAL)
end

return folder
