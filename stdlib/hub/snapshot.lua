-- Puts files into one snapshot of the cache, under huggingface_hub's own locks. A blob gets its name only once its
-- checksum is right; until then it is SUM.incomplete, which a later download goes on with.
local Client = require "moonshard.hub.client"
local check = require "moonshard.check"
local core = require "moonshard.core"
local progress = require "moonshard.progress"
local settings = require "moonshard.hub.settings"

---@class ms.hub.Snapshot
---@field path string
---@field private name ms.hub.Name
---@field private commit string
---@field private folder string the model's
---@field private locks string
---@field private client ms.hub.Client
---@field private native ms.hub.Native
local Snapshot = {}
Snapshot.__index = Snapshot

local CHUNK_BYTES, LOCK_PAUSE, LOG_SECONDS = 1 << 20, 0.2, 10
local ELSEWHERE = "make room, or set HF_HUB_CACHE to a folder on another disk, and run the command again"

---@param name ms.hub.Name
---@param commit string
---@param client ms.hub.Client
---@param native ms.hub.Native
---@return ms.hub.Snapshot
function Snapshot.new(name, commit, client, native)
  local root = settings.cache() or check.fail "there is no folder for Hugging Face's cache; set HF_HOME or HOME"
  local self = { name = name, commit = commit, client = client, native = native }
  self.folder, self.locks = ("%s/%s"):format(root, name.folder), ("%s/.locks/%s"):format(root, name.folder)
  self.path = ("%s/snapshots/%s"):format(self.folder, commit)
  core.make_folders(self.folder .. "/blobs")
  core.make_folders(self.locks)
  return setmetatable(self, Snapshot)
end

---@param path string
---@return integer? bytes
local function size_of(path)
  return (core.stat(path) or {}).size
end

---@param title string
---@param first integer the bytes that are there already
---@param size integer
---@return ms.progress.Task task for <close>
---@return fun(done: integer) update
local function meter(title, first, size)
  local task = progress.start { title = title, unit = "bytes", total = size, done = first, log_seconds = LOG_SECONDS }
  return task, function(done)
    if task:update(done) then
      local rate = task:rate()
      local left = rate > 0 and (", %.0f s left"):format((size - done) / rate) or ""
      local amounts = ("%d%% of %s"):format(100 * done // math.max(size, 1), core.bytes_text(size))
      core.notice(("%s: %s, %s/s%s"):format(title, amounts, core.bytes_text(rate // 1), left))
    end
  end
end

---@private
---@param file ms.hub.File
---@return string blob
---@return string draft
function Snapshot:blob(file)
  local blob = ("%s/blobs/%s"):format(self.folder, file.sum)
  return blob, blob .. ".incomplete"
end

---Raises unless the disk has room for what these still lack.
---@param files ms.hub.File[]
function Snapshot:check_room(files)
  local needed, free = 0.0, self.native.free_space(self.folder .. "/blobs")
  for _, file in ipairs(files) do
    local blob, draft = self:blob(file)
    local there = size_of(self.path .. "/" .. file.name) or size_of(blob) or size_of(draft) or 0
    needed = needed + math.max(file.size - there, 0)
  end
  if free and needed > free then
    local message = "'%s' needs %s more, but the disk of '%s' has %s free; " .. ELSEWHERE
    check.fail(message, self.name.text, core.bytes_text(needed), self.folder, core.bytes_text(free))
  end
end

---@private
---@param file ms.hub.File
---@param path string
---@return boolean
function Snapshot:is_whole(file, path)
  if size_of(path) ~= file.size then
    return false
  end
  local digest <close> = self.native.digest(file.is_large and "sha256" or "sha1")
  digest:add(file.is_large and "" or ("blob %d\0"):format(file.size))
  local stream <close>, problem = io.open(path, "rb")
  local _ <close>, update = meter("checking " .. file.name, 0, file.size)
  local done = 0
  for bytes in (stream or check.fail("cannot read %s", problem)):lines(CHUNK_BYTES) do
    digest:add(bytes)
    done = done + #bytes
    update(done)
  end
  local sum = digest:finish()
  return ("%02x"):rep(#sum):format(sum:byte(1, -1)) == file.sum
end

---Adds to a draft what it lacks.
---@private
---@param file ms.hub.File
---@param draft string
function Snapshot:transfer(file, draft)
  local function need(result, reason)
    return result or check.fail("cannot write '%s': %s; %s", draft, reason:gsub("^.*: ", ""), ELSEWHERE)
  end
  local stream <close> = need(io.open(draft, "ab"))
  stream:setvbuf "no"
  local done, sink = need(stream:seek "end"), {}
  local _ <close>, update = meter(file.name, done, file.size)
  function sink.offset()
    return done < file.size and done or 0
  end
  function sink.begin(response)
    if response.status == 200 then -- the server does not resume
      core.truncate(draft, 0)
      done = 0
    elseif tonumber((response.headers["content-range"] or ""):match "^bytes (%d+)%-") ~= done then
      check.fail("%s sent the wrong byte range of '%s'; check HF_ENDPOINT", response.host, file.name)
    end
  end
  function sink.write(bytes)
    done = done + #bytes
    if done > file.size then
      core.remove(draft)
      check.fail("'%s' has more than the %d bytes that the hub lists; check HF_ENDPOINT", file.name, file.size)
    end
    need(stream:write(bytes))
    update(done)
  end
  if done < file.size then
    local path = file.name:gsub("[^/]+", Client.escaped)
    local url = ("%s/%s/resolve/%s/%s"):format(self.client.endpoint, self.name.id, self.commit, path)
    self.client:get(url, ("'%s'"):format(file.name), sink)
  end
  need(self.native.sync(stream))
end

---@private
---@param file ms.hub.File
---@return string how it came
function Snapshot:fetch(file)
  local blob, draft = self:blob(file)
  local before = size_of(draft) or 0
  self:transfer(file, draft)
  if self:is_whole(file, draft) then
    core.rename(draft, blob)
    return before > 0 and "resumed at " .. core.bytes_text(before) or "downloaded"
  end
  core.remove(draft)
  if before == 0 then
    check.fail("'%s' arrived with a wrong checksum, and was deleted; run the command again", file.name)
  end
  return self:fetch(file) -- the fault may be in the part that was there
end

---@private
---@param file ms.hub.File
---@return any lock for <close>
function Snapshot:lock(file)
  local has_waited = false
  while true do
    local lock, state = core.lock_file(("%s/%s.lock"):format(self.locks, file.sum))
    if state ~= "busy" then -- without locks, the checksum still keeps a corrupt file out
      return lock
    elseif not has_waited then
      core.notice(file.name .. ": waiting for another download of it")
    end
    lock:close()
    has_waited = true
    self.native.sleep(LOCK_PAUSE)
  end
end

---Fetches a file, unless it is there and sound.
---@param file ms.hub.File
function Snapshot:add(file)
  local _ <close> = self:lock(file)
  local link, blob, how = self.path .. "/" .. file.name, self:blob(file), "already there"
  if not self:is_whole(file, link) then
    how = self:is_whole(file, blob) and how or self:fetch(file)
    core.make_folders(link:match "^(.*)/")
    core.remove(link)
    self.native.link(("%s../../blobs/%s"):format(file.name:gsub("[^/]", ""):gsub("/", "../"), file.sum), link)
  end
  core.notice(("%s: %s, %s"):format(file.name, core.bytes_text(file.size), how))
end

---Points the revision's name here. It comes last, so that a download that is cut short leaves the earlier one in use.
function Snapshot:finish()
  if self.name.revision ~= self.commit then
    local ref = ("%s/refs/%s"):format(self.folder, self.name.revision)
    core.make_folders(ref:match "^(.*)/")
    core.write_file(ref, self.commit)
  end
end

return Snapshot
