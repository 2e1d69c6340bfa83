-- Shows Megatron's torch_dist checkpoint as the one file that a single rank would have written.
local ms = require "moonshard.base"
local Chunks = require "moonshard.formats.megatron.chunks"
local check = require "moonshard.check"
local core = require "moonshard.core"
local json = require "moonshard.json"
local mapping = require "moonshard.formats.mapping"
local torch = require "moonshard.formats.torch"

local distributed = {}

local BACKEND, COMMON_FILE, COMMON_ITEM = "metadata.json", "common.pt", "common_state/shard_0_1"
local NOT_THE_MODEL = { "^optimizer", "^chained_%d+%.", "^rng_state", "^rerun_state", "_extra_state" }
local MOST_PIECES = 1 << 20

---@param folder string
---@return boolean
function distributed.recognise(folder)
  local has = {}
  for _, name in ipairs(core.list_folder(folder)) do
    has[name:match "%.distcp$" or name] = true
  end
  if has[Chunks.INDEX] or has[".distcp"] then
    return has[BACKEND] or has[COMMON_FILE] or false
  end
  return has[BACKEND] and has[COMMON_FILE] or false -- another backend, which `open` names
end

---@param folder string
local function check_finished(folder)
  local path = folder .. "/" .. BACKEND
  if not core.stat(path) then
    check.fail("'%s' is missing. Megatron writes it last, so this save or its copy is unfinished", path)
  end
  local about = json.read(path)
  local backend = type(about) == "table" and about.sharded_backend or nil
  if backend ~= "torch_dist" then
    check.fail("'%s' has sharded_backend = %s; have Megatron save it with --ckpt-format torch_dist", path, backend)
  elseif not core.stat(folder .. "/" .. Chunks.INDEX) then
    check.fail("'%s/%s' is missing; it is a hidden file, which `cp *` leaves out", folder, Chunks.INDEX)
  end
end

---The arguments and the iteration. Earlier releases keep them in a file of their own.
---@param source ms.formats.Source
---@param chunks ms.formats.Chunks
---@return table<string, any>
local function read_common(source, chunks)
  local path, values = chunks.folder .. "/" .. COMMON_FILE, {}
  if core.stat(path) or not chunks.items[COMMON_ITEM] then
    local file, _, all = torch.open(path)
    source.opened[path] = file
    return all
  end
  for key, value in pairs(chunks:object(COMMON_ITEM)) do
    values[mapping.without("0.", key)] = value
  end
  return values
end

---@param key string
---@return boolean
local function is_parameter(key)
  for _, pattern in ipairs(NOT_THE_MODEL) do
    if key:find(pattern) then
      return false
    end
  end
  return true
end

---A key with no number for its layer or its expert has an axis for them, in that order.
---@param key string
---@param view ms.formats.View
---@param into { views: table<string, ms.formats.View>, room: integer, folder: string }
local function unstack(key, view, into)
  local before, after = key:match "^(.-coder%.layers%.)(%a.*)$"
  if not before then
    before, after = key:match "^(.*%.experts%.experts%.)(%a.*)$"
  end
  local is_stacked = before and #view.shape > 1
  for _, piece in ipairs(view.pieces) do
    into.room = into.room - (is_stacked and piece.shape[1] or 1)
  end
  if into.room < 0 then
    check.fail("'%s' has more than %d pieces of parameters, which is the limit", into.folder, MOST_PIECES)
  elseif not is_stacked then
    into.views[key] = view
    return
  end
  for index, member in pairs(torch.members(view)) do
    unstack(("%s%d.%s"):format(before, index, after), member, into)
  end
end

---SwiGLU's halves may have a key each.
---@param views table<string, ms.formats.View>
---@return table<string, ms.formats.View>
local function join_halves(views)
  local joined = {}
  for key, view in pairs(views) do
    local whole = key:match "^(.*%.linear_fc1%.%a+)_[wv]$"
    local gate, up = whole and views[whole .. "_w"], whole and views[whole .. "_v"]
    if gate and up and gate.shape[1] and not mapping.compare(key, up, gate.shape) and gate.dtype == up.dtype then
      joined[whole] = joined[whole] or torch.stacked(gate, up)
    else
      joined[key] = view
    end
  end
  return joined
end

---@param source ms.formats.Source which comes to own the files
---@param folder string
---@return ms.formats.Shard
function distributed.open(source, folder)
  check_finished(folder)
  local chunks = Chunks.new(folder)
  source.opened[folder] = chunks
  local shard = { name = Chunks.INDEX, views = {}, values = read_common(source, chunks), is_distributed = true }
  local found = { views = {}, room = MOST_PIECES, folder = folder }
  for key, item in ms.sorted_pairs(chunks.items) do
    if item.dtype and is_parameter(key) then
      unstack(key, chunks:tensor(key), found)
    end
  end
  for key, view in ms.sorted_pairs(join_halves(found.views)) do
    if #view.shape <= 2 and not Chunks.is_whole(view) then -- no model has a place for any other
      check.fail("'%s/%s' is damaged: the chunks of %s leave a gap or overlap", folder, Chunks.INDEX, key)
    end
    shard.views["model." .. mapping.without("model.", key)] = view
  end
  return shard
end

return distributed
