-- What the starts of `moonshard run --restarts` know of each other. In any other job these calls do nothing.
local core = require "moonshard.core"
local together = require "moonshard.together"

local restart = { elapsed = 0 } -- the seconds that the earlier starts took

-- A lost host's ranks end up to half a minute after their deadline, and NFS keeps a dead client's lock for 90 s.
local LOCK_SECONDS = 120

---@class ms.RestartLink to the supervisor
---@field note fun(text: string) rank 0's is sent
---@field step fun(step: integer)

local link ---@type ms.RestartLink?
local full_ranks ---@type integer?
local earlier, told = {}, {} ---@type table<string, string>, table<string, boolean> memos, by key

---@param text string
local function encode(text)
  return (text:gsub("[%c%s%%=]", function(byte)
    return ("%%%02x"):format(byte:byte())
  end))
end

---@param text string
local function decode(text)
  return (text:gsub("%%(%x%x)", function(digits)
    return string.char(tonumber(digits, 16))
  end))
end

---@param path string
---@return boolean
local function is_locked(path)
  if not core.stat(path) then
    return false
  end
  local file, result = core.lock_file(path)
  file:close()
  return result == "busy"
end

---Ranks that are cut off may still finish a save, so the script reads nothing until they are gone. All ranks take
---turns with rank 0, or they would pass their deadline.
---@param path string of a lock that an earlier start held
local function await_lock(path)
  local process, since, has_said = core.process(), core.time(), false
  local patience = process.deadline + LOCK_SECONDS
  local function look()
    if process.rank ~= 0 or not is_locked(path) then
      return nil
    elseif core.time() - since > patience then
      error(("'%s' is still locked after %g s; end the job or the host that holds it"):format(path, patience), 0)
    elseif core.time() - since > 1 and not has_said then
      core.notice(("waiting up to %g s for the previous attempt's ranks to unlock '%s'"):format(patience, path))
      has_said = true
    end
    return "locked"
  end
  while together("waiting for a lock", look)[1] ~= "" do
    core.nap()
  end
end

---Every rank calls it, before the script.
---@param host ms.RestartLink
---@param ranks integer that the command asked for
---@param elapsed number
---@param memos string
function restart.begin(host, ranks, elapsed, memos)
  link, full_ranks, restart.elapsed = host, ranks, elapsed
  for word, value in memos:gmatch "([^%s=]+)=(%S*)" do
    local key = decode(word)
    earlier[key] = decode(value)
    if key:find "^lock " then
      await_lock(earlier[key])
    end
  end
end

---Keeps rank 0's first value of a key for the later starts.
---@param key string
---@param value string
function restart.remember(key, value)
  if link and not earlier[key] and not told[key] then
    told[key] = true
    link.note(("m %s=%s"):format(encode(key), encode(value)))
  end
end

---@param key string
---@return string? value from an earlier start
function restart.recall(key)
  return earlier[key]
end

---Has the later starts wait for a lock.
---@param path string
function restart.holds_lock(path)
  restart.remember("lock " .. path, path)
end

---@param ranks integer the job can run only on multiples of so many
function restart.needs_multiple(ranks)
  if link then
    link.note(("u %.0f"):format(ranks))
  end
end

---@param step integer the one that begins
function restart.at_step(step)
  if link then
    link.step(step)
  end
end

---@return integer? ranks that the command asked for, of which this start may have fewer
function restart.full_ranks()
  return full_ranks
end

---Says, at the first start, if a restart would lose all the work.
---@param plan ms.training.Plan
function restart.check_saves(plan)
  if link and not plan.save_interval and not earlier.warned then
    local lack = plan.save and "saves only at its end; give --save-interval N"
      or "never saves; give --save FOLDER and --save-interval N"
    core.notice("--restarts will have to repeat every step, since this run " .. lack)
    restart.remember("warned", "")
  end
end

return restart
