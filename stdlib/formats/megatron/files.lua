-- Finds and opens the files of a Megatron checkpoint: one for each tensor and pipeline rank, or those of torch_dist.
local check = require "moonshard.check"
local core = require "moonshard.core"
local distributed = require "moonshard.formats.megatron.distributed"
local torch = require "moonshard.formats.torch"
local unreadable = require "moonshard.formats.unreadable"

local files = {}

local TRACKER, SHARD = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
local MOST_RANKS = 4096

---@class ms.formats.Shard
---@field name string for messages
---@field views table<string, ms.formats.View>
---@field values table<string, any>
---@field is_distributed? boolean it stands for a whole torch_dist checkpoint

---@param path string
---@return string[] names of the ranks' folders
local function rank_folders(path)
  local names = {}
  for _, name in ipairs(core.list_folder(path)) do
    names[#names + 1] = name:match "^mp_rank_%d[%d_]*$"
  end
  return names
end

---@param folder string
---@return boolean
local function is_iteration(folder)
  return core.stat(folder).kind == "folder" and (rank_folders(folder)[1] ~= nil or distributed.recognise(folder))
end

---@param path string
---@return boolean
function files.recognise(path)
  local about = core.stat(path)
  if not about or about.kind ~= "folder" then
    return about ~= nil and (path:find "%.pth?$" or path:find "%.ckpt$") ~= nil
  end
  for _, name in ipairs { TRACKER, SHARD, "release" } do
    if core.stat(path .. "/" .. name) and (name ~= "release" or is_iteration(path .. "/release")) then
      return true
    end
  end
  return is_iteration(path)
end

---@param root string
---@return string folder of the iteration that the tracker names
local function follow_tracker(root)
  local tracker = root .. "/" .. TRACKER
  local word = core.read_file(tracker, 256):gsub("^\u{FEFF}", ""):match "^%s*(.-)%s*$"
  local iteration = word:find "^%d+$" and math.tointeger(tonumber(word))
  if not iteration and word ~= "release" then
    local message = "'%s' should hold an iteration or the word release, in UTF-8, not '%s'"
    check.fail(message, tracker, word:gsub("[^ %g]", "?"))
  end
  local folder = root .. "/" .. (iteration and ("iter_%07d"):format(iteration) or word)
  return core.stat(folder) and folder or check.fail("'%s' is missing, though '%s' names it", folder, tracker)
end

---@param source ms.formats.Source
---@param path string
---@param name string
---@return ms.formats.Shard
local function open_shard(source, path, name)
  local shard = { name = name }
  source.opened[path], shard.views, shard.values = torch.open(path)
  return shard
end

---@param shard ms.formats.Shard
---@return integer? tp
---@return integer? pp
local function declared_sizes(shard)
  local function size(key)
    local value = shard.values["args." .. key]
    return value and check.argument(shard.name, key, value, { "integer", min = 1, max = MOST_RANKS })
  end
  return size "tensor_model_parallel_size" or size "model_parallel_size", size "pipeline_model_parallel_size"
end

---@param source ms.formats.Source
---@param folder string
---@return ms.formats.Shard[][]
local function open_tree(source, folder)
  local names, tp, pp = rank_folders(folder), 1, 1
  if not names[1] and distributed.recognise(folder) then
    return { { distributed.open(source, folder) } }
  elseif not names[1] then
    unreadable.refuse(folder)
    check.fail("'%s' has no mp_rank folders", folder)
  end
  for _, name in ipairs(names) do
    local t, p = name:match "^mp_rank_(%d%d%d?)$", "0"
    if not t then
      t, p = name:match "^mp_rank_(%d%d%d?)_(%d%d%d)$"
    end
    if not t then
      check.fail("'%s/%s': expert parallelism is not implemented, except in --ckpt-format torch_dist", folder, name)
    end
    tp, pp = math.max(tp, tonumber(t) + 1), math.max(pp, tonumber(p) + 1)
  end
  local staged = #names[1] > #"mp_rank_000"

  local function open(t, p)
    local name = (staged and "mp_rank_%02d_%03d/" or "mp_rank_%02d/"):format(t, p) .. SHARD
    return open_shard(source, folder .. "/" .. name, name)
  end
  local first = open(0, 0)
  local declared_tp, declared_pp = declared_sizes(first)
  if (declared_tp or tp) < tp or (declared_pp or pp) < pp or (declared_pp or 1) > 1 and not staged then
    local message = "'%s' has folders for tp = %d and pp = %d, but was saved with tp = %d and pp = %d"
    check.fail(message, folder, tp, pp, declared_tp or tp, declared_pp or pp)
  end
  local stages = {}
  for p = 1, declared_pp or pp do
    stages[p] = {}
    for t = 1, declared_tp or tp do
      local shard = p + t == 2 and first or open(t - 1, p - 1)
      if shard.values.iteration ~= first.values.iteration then
        local message = "'%s' mixes checkpoints: %s is from iteration %s, and %s from %s"
        check.fail(message, folder, first.name, first.values.iteration, shard.name, shard.values.iteration)
      end
      stages[p][t] = shard
    end
  end
  return stages
end

---@param source ms.formats.Source which comes to own the files
---@param path string the checkpoint's root, an iteration's folder, a rank's folder or a file
---@return ms.formats.Shard[][] shards by pipeline rank, then tensor rank
function files.open(source, path)
  if core.stat(path .. "/" .. TRACKER) then
    return open_tree(source, follow_tracker(path))
  elseif core.stat(path .. "/" .. SHARD) then
    path = path .. "/" .. SHARD
  elseif core.stat(path).kind == "folder" then
    return open_tree(source, core.stat(path .. "/release") and path .. "/release" or path)
  end
  local shard = open_shard(source, path, path:match "[^/]*$")
  local tp, pp = declared_sizes(shard)
  if (tp or 1) * (pp or 1) > 1 then
    local message = "'%s' is one file of a checkpoint with tp = %d and pp = %d; give the folder that holds them all"
    check.fail(message, path, tp or 1, pp or 1)
  end
  return { { shard } }
end

return files
