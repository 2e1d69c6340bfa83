-- One save: every rank writes its own shard, then rank 0 writes the manifest and gives the folder its name.
local Run = require "moonshard.checkpoint.run"
local background = require "moonshard.checkpoint.background"
local check = require "moonshard.check"
local core = require "moonshard.core"
local extra = require "moonshard.checkpoint.extra"
local folder = require "moonshard.checkpoint.folder"
local frozen = require "moonshard.checkpoint.frozen"
local json = require "moonshard.json"
local lock = require "moonshard.checkpoint.lock"
local mesh = require "moonshard.mesh"
local parts = require "moonshard.formats.parts"
local paths = require "moonshard.paths"
local progress = require "moonshard.progress"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"
local together = require "moonshard.together"

---@class ms.Item a tensor to save
---@field key string
---@field part? table where this rank has it
---@field about table from core.describe_part, or like it
---@field write fun(file: any?, worker: any?): string|integer[]? gives the checksums, or where a worker's digits will
---have them. Without a file, it only takes part in any reading

---@class ms.Writer
---@field manifest table whose `tensors`, `shards` and `files` are added here
---@field trained table<string, string> by key, the names of the weights that a background save checks as it writes
---@field private items ms.Item[]
---@field package frozen? ms.Writer of the weights that are stored once, beside the saves
local Writer = {}
Writer.__index = Writer

---@return ms.Writer
function Writer.new()
  local manifest = { format = "moonshard", version = 1, block_bytes = core.BLOCK_BYTES }
  manifest.trainers = {}
  return setmetatable({ manifest = manifest, items = {}, trained = {} }, Writer)
end

---@param key string
---@param part table
---@return string key
function Writer:add(key, part)
  self.items[#self.items + 1] = {
    key = key,
    part = part,
    about = core.describe_part(part),
    write = function(file, worker)
      if file and worker then
        return { worker:stage(file, key, part, self.trained[key]) }
      end
      return file and core.write_part(file, key, part)
    end,
  }
  return key
end

---@param title string
---@param scope ms.Scope
---@param name string of a parameter that the run does not change
---@return string key
function Writer:add_frozen(title, scope, name)
  self.frozen = self.frozen or Writer.new()
  return self.frozen:add(frozen.key(title, name), { scope = scope, name = name })
end

---Adds a parameter, with its master and moments if an optimizer has it.
---@param title string
---@param scope ms.Scope
---@param spec { name: string, dtype: string }
---@param optimizer? any a native one
---@param moments integer how many that has
---@param value? string the key of its value, if that is stored already
---@return table param its entry in the manifest
function Writer:add_param(title, scope, spec, optimizer, moments, value)
  local function add(field, quantity)
    local part = { scope = scope, name = spec.name, optimizer = quantity and optimizer, quantity = quantity }
    return self:add(("%s/%s/%s"):format(title, field, spec.name), part)
  end
  local param = { name = spec.name, value = value or add "value" }
  param.master = optimizer and spec.dtype ~= "float32" and add("master", "weight") or nil
  for which = 1, optimizer and moments or 0 do
    param["moment" .. which] = add("moment" .. which, "moment" .. which)
  end
  return param
end

---@param value any a script's own
function Writer:add_extra(value)
  local count = 0
  self.manifest.extra = extra.pack(value, function(tensor)
    count = count + 1
    return self:add("extra/" .. count, { tensor = tensor })
  end)
end

---@param text string
---@return string
function Writer.checksum(text)
  return ("%016x"):format(core.hash(text))
end

---Copies a stored tensor some rows at a time.
---@param file any
---@param key string
---@param source ms.Source
---@param name string
---@return string checksums
local function stream(file, key, source, name)
  local checksums, rest, size = {}, "", core.BLOCK_BYTES
  for first, last in parts.blocks(source:describe(name)) do
    local rows = source:read(name, 1, first, last)
    file:write(key, rows)
    rest = rest .. rows:bytes()
    for block = 1, #rest // size do
      checksums[#checksums + 1] = Writer.checksum(rest:sub((block - 1) * size + 1, block * size))
    end
    rest = rest:sub(#rest // size * size + 1)
  end
  return table.concat(checksums) .. (rest ~= "" and Writer.checksum(rest) or "")
end

---Adds a whole tensor that rank 0 writes, and that is read only when its turn comes.
---@param key string
---@param source ms.Source
---@param name string
---@return string key
function Writer:add_from(key, source, name)
  local stored = source:describe(name) --[[@as table]]
  local about = { dtype = stored.dtype, shape = stored.shape, whole = stored.shape, offset = {}, first = 0 }
  about.count, about.leads, about.copy, about.copies = parts.elements(stored.shape), mesh.process.rank == 0, 0, 1
  for axis in ipairs(stored.shape) do
    about.offset[axis] = 0
  end
  local function write(file)
    if source.kind ~= "trainer" and #stored.shape > 0 then
      return file and stream(file, key, source, name)
    end
    collectgarbage() -- the one before it
    local whole = source:read(name)
    return file and core.write_part(file, key, { tensor = whole })
  end
  self.items[#self.items + 1] = { key = key, about = about, write = write }
  return key
end

---Each tensor goes to whichever of its copies has the least to write so far. Ranks that differ in what else they hold
---must agree on that, so each set of ranks with copies keeps its own count.
---@package
---@return table<ms.Item, boolean> own
---@return table[] header for the safetensors file
function Writer:share()
  local own, header, loads = {}, {}, {}
  for _, item in ipairs(self.items) do
    local about = item.about
    if about.leads and about.count > 0 then
      local team = ("%d %d"):format(about.copies, about.apart_over or 0)
      local load, idlest = loads[team] or {}, 0
      for copy = 1, about.copies - 1 do
        idlest = (load[copy] or 0) < (load[idlest] or 0) and copy or idlest
      end
      loads[team], load[idlest] = load, (load[idlest] or 0) + about.count * check.DTYPE_BYTES[about.dtype]
      if idlest == about.copy then
        local shape = about.count == parts.elements(about.shape) and about.shape or { about.count }
        own[item], header[#header + 1] = true, { name = item.key, shape = shape, dtype = about.dtype }
      end
    end
  end
  return own, header
end

---Makes room for this rank's share in a background save's staging. Every rank calls it.
---@param runs ms.Run[]
---@return any worker
function Writer:reserve(runs)
  local bytes = 0
  for item in pairs((self:share())) do
    local own = item.part and item.about.count * check.DTYPE_BYTES[item.about.dtype] or 0
    bytes = bytes + own + -own % core.STAGING_ALIGNMENT
  end
  return background.reserve(bytes, runs)
end

---@param rank integer
local function shard_name(rank)
  return ("rank-%05d.safetensors"):format(rank)
end

---@param list integer[]
local function array(list)
  return json.array { table.unpack(list) }
end

---@package
---@param draft string
---@param worker? any that is to do the writing, from copies
---@param receipt? string for it to leave
---@return string? pieces as JSON, by key
function Writer:write_shard(draft, worker, receipt)
  local own, header = self:share()
  local path, pieces = paths.join(draft, shard_name(mesh.process.rank)), {}
  local file <close> = #header > 0 and core.create_safetensors(path, header) or nil
  local total = 0
  for _, tensor in ipairs(header) do
    total = total + parts.bytes(tensor)
  end
  local task <close> = progress.start { title = "saving", unit = "bytes", total = total }
  for _, item in ipairs(self.items) do
    local about, checksums = item.about, item.write(own[item] and file, worker)
    if checksums then
      task:advance(about.count * check.DTYPE_BYTES[about.dtype])
      pieces[item.key] = {
        offset = array(about.offset),
        shape = array(about.shape),
        first = about.first,
        count = about.count,
        checksums = checksums,
      }
    end
  end
  if worker then
    worker:start(file, receipt)
  elseif file then
    file:commit()
  end
  return file and json.encode(pieces)
end

---A file that has gone since the run began is no reason to lose the run.
---@package
---@param draft string
---@param files table<string, string> paths, by base name
---@param texts table<string, string> those that were read earlier, by path
function Writer:copy_files(draft, files, texts)
  self.manifest.files = {}
  for name, path in sorted.pairs(files) do
    if not folder.is_file_name(name) then
      check.fail("save: a file cannot be saved under the name '%s'; give it another", name)
    end
    local found, text = true, texts[path]
    if not text then
      found, text = pcall(core.read_file, path)
    end
    if found then
      local copy = paths.join(draft, name)
      core.make_folders(copy:match "^(.*)/")
      core.write_file(copy, text)
      self.manifest.files[name] = Writer.checksum(text)
    else
      core.notice(("%s; saving without it"):format(text))
    end
  end
end

---@package
---@param draft string
---@param reports string[] what write_shard gave, by rank + 1
---@param digits? string[] what the workers gave, likewise
---@return string checksum
function Writer:write_manifest(draft, reports, digits)
  local tensors, shards = {}, json.array()
  for _, item in ipairs(self.items) do
    tensors[item.key] = { dtype = item.about.dtype, shape = array(item.about.whole), pieces = json.array() }
  end
  for i, report in ipairs(reports) do
    if report ~= "" then
      for key, piece in pairs(json.decode(report)) do
        if not tensors[key] then
          check.fail("save: rank %d has '%s', but rank 0 does not; every rank must have the same model", i - 1, key)
        end
        if digits and type(piece.checksums) == "table" then
          piece.checksums = digits[i]:sub(table.unpack(piece.checksums --[[@as integer[] ]]))
        end
        piece.shard = #shards
        table.insert(tensors[key].pieces, piece)
      end
      shards[#shards + 1] = shard_name(i - 1)
    end
  end
  self.manifest.tensors, self.manifest.shards = tensors, shards
  local body, path = json.encode(self.manifest):sub(2) .. "\n", paths.join(draft, paths.MANIFEST)
  core.write_file(path, ('{"checksum": "%s",\n%s'):format(Writer.checksum(body), body))
  local reread <close>, reason = core.open_checkpoint(draft, path)
  if not reread then
    check.fail("save: %s", reason)
  end
  return Writer.checksum(body)
end

---Whether a stored copy has all the bytes that this rank would write.
---@private
---@param path string
---@return boolean
function Writer:is_stored(path)
  local native <close> = frozen.open(path)
  local own = self:share()
  for _, item in ipairs(self.items) do
    core.check_interrupt()
    if not native or own[item] and not native:holds(item.key, item.part) then
      return false
    end
  end
  return true
end

---Finds these frozen weights in a folder of saves, or else writes them there. They are compared each time, since a
---script may have set one, and since a damaged copy would corrupt every save. Every rank calls it.
---@package
---@param dir string
---@param draft string of the save that needs them
---@param what string
---@return string name of their folder
function Writer:store_once(dir, draft, what)
  local leads, written = mesh.process.rank == 0, paths.join(draft, "frozen")
  local names = together(what, function()
    return leads and table.concat(frozen.list(dir), " ") or nil
  end)[1]
  for name in names:gmatch "%S+" do
    local differences = together(what, function()
      return not self:is_stored(paths.join(dir, name)) and "differs" or nil
    end)
    if table.concat(differences) == "" then
      return name
    end
  end
  local reports = together(what, function()
    core.make_folders(written)
    return self:write_shard(written)
  end)
  return together(what, function()
    return leads and frozen.commit(dir, draft, written, self:write_manifest(written, reports)) or nil
  end)[1]
end

---Begins a save in which each rank writes an empty file, and removes it. Every rank calls it.
---@param dir string
---@param runs ms.Run[] that start here, and keep the folder. With none, it is only tried
function Writer.rehearse(dir, runs)
  if paths.spared(dir) then
    return
  end
  background.wait()
  local what, leads = ("trying the folder '%s'"):format(dir), mesh.process.rank == 0
  local visitor <close> = setmetatable({}, { __close = lock.release })
  local draft = together(what, function()
    core.make_folders(dir) -- on every machine, since one may remember that it was not there
    if leads and runs[1] then
      Run.claim(dir, runs, true)
    elseif leads then
      folder.make(dir)
      lock.acquire(dir, visitor)
    end
    return leads and folder.begin(dir, 0) or nil
  end)[1]
  local _ <close> = setmetatable({}, {
    __close = function()
      return leads and pcall(core.remove, draft)
    end,
  })
  together(what, function()
    if not core.stat(draft) then
      check.fail("save: '%s' is not the folder that rank 0 sees; save to a file system that all ranks share", dir)
    end
    core.write_file(paths.join(draft, shard_name(mesh.process.rank)), "")
  end)
end

---@class ms.WriterOptions
---@field runs ms.Run[] whose save it is
---@field files table<string, string>
---@field keep? integer
---@field bad_weight? string a parameter that is not finite; a background save finds that out itself
---@field async? boolean
---@field committed? fun(path: string) called on every rank, once the save has its name

---Gives a whole save its name, and only then removes older ones.
---@param dir string
---@param draft string
---@param options ms.WriterOptions
---@param discard fun(path: string)
local function commit(dir, draft, options, discard)
  core.rename(draft, folder.final(draft))
  if options.keep then
    local pruned, reason = pcall(Run.prune, dir, options.runs, options.keep, discard)
    if not pruned then
      core.notice(("an older save was not removed: %s"):format(reason))
    end
  end
end

---Copies all that may change, and leaves the rest to the background. Every rank calls it.
---@private
---@param dir string
---@param draft string
---@param what string
---@param options ms.WriterOptions
function Writer:start(dir, draft, what, options)
  local worker, save, reports = self:reserve(options.runs), { what = what, draft = draft }, nil
  save.receipts = mesh.process.size > 1 and folder.receipts(draft) or nil
  local newest = together(what, function()
    if mesh.process.rank == 0 then
      self:copy_files(draft, options.files, options.runs[1].texts)
      if save.receipts then
        core.make_folders(save.receipts)
      end
      return folder.saves(dir)[1]
    end
  end)[1]
  if newest == "" then -- there is no good save for weights that are not finite to displace
    self.trained = {}
  end
  function save.commit(digits, discard)
    self:write_manifest(draft, reports --[[@as string[] ]], digits)
    commit(dir, draft, options, discard)
  end
  function save.committed()
    return options.committed and options.committed(folder.final(draft))
  end
  reports = background.start(save, function(receipt)
    json.encode(self.manifest) -- what JSON cannot hold is an error now, as in any save
    self.manifest = tables.deep_copy(self.manifest)
    return self:write_shard(draft, worker, receipt)
  end)
end

---Every rank calls it.
---@param dir string
---@param step integer
---@param options ms.WriterOptions
---@param gather fun(writer: ms.Writer) adds the tensors, and fills in the manifest
---@return string? path of the new save; nil under `moonshard check`
function Writer.save(dir, step, options, gather)
  core.need_files "save"
  if paths.spared(dir) then
    return nil
  end
  background.wait()
  local self, what, leads = Writer.new(), ("saving step %d to '%s'"):format(step, dir), mesh.process.rank == 0
  together(what, function()
    gather(self)
  end)
  local draft = together(what, function()
    if leads then
      Run.claim(dir, options.runs)
      if options.bad_weight and folder.saves(dir)[1] then
        local message = "save: '%s' is not finite, and would displace the good saves in '%s'; resume from those, or "
          .. "save to an empty folder"
        check.fail(message, options.bad_weight, dir)
      end
      return folder.begin(dir, step)
    end
  end)[1]
  local _ <close> = setmetatable({}, {
    __close = function(_, failure) -- on a full disk, the room is needed
      return failure and leads and pcall(core.remove, draft)
    end,
  })
  if self.frozen then
    self.manifest.version, self.manifest.frozen = frozen.VERSION, self.frozen:store_once(dir, draft, what)
  end
  if options.async then
    self:start(dir, draft, what, options)
    return folder.final(draft)
  end
  local reports = together(what, function()
    return self:write_shard(draft)
  end)
  together(what, function()
    if leads then
      self:copy_files(draft, options.files, options.runs[1].texts)
      self:write_manifest(draft, reports)
      commit(dir, draft, options, core.remove)
    end
  end)
  if options.committed then
    options.committed(folder.final(draft))
  end
  return folder.final(draft)
end

return Writer
