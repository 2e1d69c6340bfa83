-- Whose saves a folder holds. A run has an id, which a resume inherits. Since it may be resumed twice from one save, it
-- also knows its own line: how many of each launch's saves led to where it stands. Only rank 0's view counts.
local background = require "moonshard.checkpoint.background"
local check = require "moonshard.check"
local copy = require("moonshard.tables").merged
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local frozen = require "moonshard.checkpoint.frozen"
local lock = require "moonshard.checkpoint.lock"
local paths = require "moonshard.paths"

---@class ms.RunRecord what a save holds of a run
---@field id string
---@field launch string the one that wrote it
---@field saves table<string, integer> by launch, this save included

---@class ms.Run
---@field id string
---@field latest? string names the last save of its line
---@field texts table<string, string> the files that its saves carry, as they were at its start, by path
---@field private launch string
---@field private saves table<string, integer>
local Run = {}
Run.__index = Run

local by_owner = setmetatable({}, { __mode = "k" }) ---@type table<any, ms.Run>
local drawn = 0

---@return string
local function new_id()
  drawn = drawn + 1
  return ("%016x"):format(core.hash(("%.9f %d %s %d"):format(core.wall_time(), drawn, core.host_and_process())))
end

---@param owner any a Trainer or a scope, or what stands for one that is yet to be made
---@return ms.Run
function Run.of(owner)
  by_owner[owner] = by_owner[owner] or setmetatable({ id = new_id(), launch = new_id(), saves = {}, texts = {} }, Run)
  return by_owner[owner]
end

---@param from any
---@param to any
function Run.hand_over(from, to)
  by_owner[to], by_owner[from] = by_owner[from], nil
end

---Lets other jobs have the owner's folders, once any background save is finished. It raises if that has failed.
---@param owner any
function Run.release(owner)
  local run = by_owner[owner]
  if run then
    local done, failure = pcall(background.release, run)
    lock.release(run)
    if not done then
      error(failure, 0)
    end
  end
end

---A save that has no record is all that is known of its run.
---@param manifest table
---@param state table one of its Trainers
---@return ms.RunRecord
function Run.record_of(manifest, state)
  return state.run or { id = manifest.checksum, launch = manifest.checksum, saves = { [manifest.checksum] = 1 } }
end

---@param record ms.RunRecord
---@return string name that no other save has
function Run.name_of(record)
  return ("%s-%s-%d"):format(record.id, record.launch, record.saves[record.launch])
end

---@param record ms.RunRecord
function Run:resume(record)
  self.id, self.launch, self.saves, self.latest = record.id, new_id(), copy(record.saves), Run.name_of(record)
end

---@return ms.RunRecord record for a new save
function Run:advance()
  self.saves[self.launch] = (self.saves[self.launch] or 0) + 1
  local record = { id = self.id, launch = self.launch, saves = copy(self.saves) }
  self.latest = Run.name_of(record)
  return record
end

---@package
---@param record ms.RunRecord
---@return boolean
function Run:descends_from(record)
  return (self.saves[record.launch] or 0) >= record.saves[record.launch]
end

---@param save string
---@param runs ms.Run[]
---@return "ancestor"|"branch"|"foreign"|"damaged" relation a branch has the id of one of them, but is not in their line
local function relation(save, runs)
  local native <close>, manifest = core.open_checkpoint(save, paths.join(save, paths.MANIFEST))
  if not native then
    return "damaged"
  end
  local is_related, is_ancestor = false, true
  for _, state in pairs(manifest.trainers) do
    local record, found = Run.record_of(manifest, state), false
    for _, run in ipairs(runs) do
      is_related, found = is_related or run.id == record.id, found or run:descends_from(record)
    end
    is_ancestor = is_ancestor and found
  end
  if not is_related then
    return "foreign"
  end
  return is_ancestor and "ancestor" or "branch"
end

local ADVICE = "resume it (add --load with that folder, or call trainer:load), or save to another folder"

---Locks a folder for these runs, and raises if it is another's. A run that is `starting` must not hide a further branch
---of itself either. Later on it may meet one, as in a folder for the best save, if a crash came after that save.
---@param dir string
---@param runs ms.Run[]
---@param starting? boolean
function Run.claim(dir, runs, starting)
  folder.make(dir)
  for _, run in ipairs(runs) do
    lock.acquire(dir, run)
  end
  local newest = {}
  for _, save in ipairs(folder.saves(dir)) do
    local found = relation(save, runs)
    if found == "ancestor" or found == "branch" and not starting then
      return
    end
    newest[found] = newest[found] or save:match "[^/]*$"
  end
  if newest.foreign then
    check.fail("save: '%s' holds the saves of another run, up to %s; %s", dir, newest.foreign, ADVICE)
  elseif newest.branch then
    check.fail("save: '%s' holds this run's %s, but this launch did not resume from it; %s", dir, newest.branch, ADVICE)
  end
end

---Removes all but the newest saves of these runs' line, and frozen weights that none of the rest needs.
---@param dir string
---@param runs ms.Run[]
---@param keep integer
---@param discard fun(path: string) removes a folder, now or later
function Run.prune(dir, runs, keep, discard)
  for _, save in ipairs(folder.saves(dir)) do
    if relation(save, runs) == "ancestor" then
      keep = keep - 1
      if keep < 0 then
        folder.remove(save, discard)
      end
    end
  end
  frozen.prune(dir)
end

return Run
