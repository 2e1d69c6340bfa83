-- One job at a time saves to a folder. The system ends a lock with its process, so none is ever left behind.
local check = require "moonshard.check"
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local paths = require "moonshard.paths"

local lock = {}

---By the real path of the lock's file. The Trainers of one job share a lock, as when one resumes another's saves.
---@type table<string, { file: any, holders: table<table, boolean> }>
local held = {}

---@param dir string
---@param path string of its lock
---@return any file
local function take(dir, path)
  local file, result = core.lock_file(path)
  if result == "busy" then
    file:close()
    check.fail("another job is saving to '%s'; wait until it has ended, or choose another folder", dir)
  elseif result == "unsupported" then
    core.notice(("the file system of '%s' has no locks, so nothing keeps a second job from saving there"):format(dir))
  end
  return file
end

---Locks a folder until all its holders have released it.
---@param dir string
---@param holder table
---@param path? string of the lock's file, if that cannot be in the folder
function lock.acquire(dir, holder, path)
  path = path or paths.join(dir, folder.LOCK)
  local key = folder.canonical(path)
  local old = held[key]
  if not (old and core.stat(path)) then -- the folder may have been removed and made again
    held[key] = { file = take(dir, path), holders = old and old.holders or setmetatable({}, { __mode = "k" }) }
  end
  held[key].holders[holder] = true
end

---@param holder table
function lock.release(holder)
  for key, entry in pairs(held) do
    entry.holders[holder] = nil
    if not next(entry.holders) then
      entry.file:close()
      held[key] = nil
    end
  end
end

return lock
