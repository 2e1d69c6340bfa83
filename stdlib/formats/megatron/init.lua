-- Reads a Megatron checkpoint: joins its stages, then its tensor ranks, and takes its fused matrices apart.
local ms = require "moonshard"
local check = require "moonshard.check"
local core = require "moonshard.core"
local files = require "moonshard.formats.megatron.files"
local gpt = require "moonshard.formats.megatron.gpt"
local layout = require "moonshard.formats.layout"
local parts = require "moonshard.formats.parts"
local sorted = require "moonshard.sorted"
local torch = require "moonshard.formats.torch"

local megatron = {}

---@param path string
---@return string? path if it is a checkpoint
function megatron.find(path)
  return files.recognise(path) and path or nil
end

---@class ms.formats.Found
---@field view ms.formats.View
---@field origin string its key and its file
---@field shape integer[]

---Sorts a file's parameters by virtual stage. Optimizer state and buffers are left out.
---@param shard ms.formats.Shard
---@return table<integer, table<string, ms.formats.Found>> chunks from 0
local function chunks_of(shard)
  local chunks = {}
  for key, view in ms.sorted_pairs(shard.views) do
    local chunk, name = key:match "^model(%d?%d?%d?)%.(.*)$"
    if not name and key:find "^language_model%." then -- a model's state, saved by itself
      chunk, name = "", key
    end
    if name and not name:find "_extra_state$" and not name:find "%.inv_freq$" then
      for _, spelling in ipairs(gpt.spellings) do
        name = name:gsub(spelling[1], spelling[2])
      end
      local number = tonumber(chunk) or 0
      chunks[number] = chunks[number] or {}
      chunks[number][name] = { view = view, shape = view.shape, origin = ("%s in %s"):format(key, shard.name) }
    end
  end
  return chunks
end

---One tensor rank's share of the whole model. Layers count from 0 in every chunk, and a chunk goes round all of the
---pipeline's ranks before the next one starts.
---@param stages ms.formats.Shard[][]
---@param rank integer
---@return table<string, ms.formats.Found> tensors
---@return integer layers
---@return integer chunks
local function join_stages(stages, rank)
  local held, last = {}, 0
  for p, shards in ipairs(stages) do
    held[p] = chunks_of(shards[rank])
    last = math.max(last, 0, table.unpack(sorted.keys(held[p])))
  end
  local tensors, layers = {}, 0
  for chunk = 0, last do
    for _, chunks in ipairs(held) do
      local before = layers
      for name, found in pairs(chunks[chunk] or {}) do
        local layer, rest = name:match "^layers%.(%d%d?%d?%d?)(%..*)$"
        if layer then
          layers = math.max(layers, before + tonumber(layer) + 1)
          name = "layers." .. before + tonumber(layer) .. rest
        end
        tensors[name] = tensors[name] or found
      end
    end
  end
  return tensors, layers, last + 1
end

---The rows of one shard that belong to each of the parameters fused in it.
---@param view ms.formats.View
---@param sizes integer[] each parameter's rows in this shard
---@param groups integer the parameters take turns this many times
---@param into ms.formats.View[][] a list for each parameter
local function take_apart(view, sizes, groups, into)
  local before = 0
  for _ = 1, groups do
    for i, size in ipairs(sizes) do
      table.insert(into[i], torch.slice(view, 1, before + 1, before + size // groups))
      before = before + size // groups
    end
  end
end

---Queries, keys and values lie in three blocks in version 0, take turns by the row in version 1, and by the key head
---from then on. SwiGLU's halves are two blocks of each shard.
---@param source ms.formats.Source
---@param stored ms.formats.Stored
---@param views ms.formats.View[] one for each tensor rank
---@param version number
local function add(source, stored, views, version)
  local lists, sizes, attention = {}, {}, #stored.ours == 3
  for i, ours in ipairs(stored.ours) do
    lists[i], sizes[i] = {}, ours.shape[1] // #views
  end
  for _, view in ipairs(views) do
    if #lists == 1 then
      table.insert(lists[1], view)
    elseif attention and version == 1 then
      for i = 1, 3 do
        table.insert(lists[i], torch.slice(view, 1, i, view.shape[1], 3))
      end
    else
      take_apart(view, sizes, attention and version > 0 and source.model.kv_heads // #views or 1, lists)
    end
  end
  for i, ours in ipairs(stored.ours) do
    source:add(ours.name, torch.part(lists[i], math.min(stored.row.split or 1, #ours.shape)))
  end
end

---Takes a stored tensor from each rank that has a share of it.
---@param ranks table<string, ms.formats.Found>[]
---@param stored ms.formats.Stored
---@return ms.formats.View[] views
---@return string? problem
local function collect(ranks, stored)
  local axis = stored.shape[stored.row.split] and stored.row.split
  local shape = axis and parts.resized(stored.shape, axis, stored.shape[axis] // #ranks) or stored.shape
  local views, problem = {}, nil
  for t, tensors in ipairs(ranks) do
    local found = tensors[stored.name]
    local name = found and found.origin or ("%s of tensor rank %d"):format(stored.name, t - 1)
    problem = problem or layout.compare(name, found and found.view, shape)
    if not problem and (axis or t == 1) then
      views[t] = found.view
      problem = views[t].dtype ~= views[1].dtype and ("%s is %s, unlike rank 0's"):format(name, views[t].dtype) or nil
    end
    tensors[stored.name] = nil
  end
  return views, problem
end

---@param where string
---@param values table<string, any>
---@return table<string, any> args
---@return number version
local function read_header(where, values)
  local args, version = {}, values.checkpoint_version or 0
  for key, value in pairs(values) do
    args[key:match "^args%.(.*)$" or ""] = value
  end
  if version ~= 0 and version ~= 1 and not (type(version) == "number" and version >= 2 and version < 4) then
    check.fail("%s has checkpoint_version = %s; versions 0 to 3 are implemented", where, version)
  end
  return args, version
end

---@param source ms.formats.Source empty
---@param path string
---@param options { heads: integer? }
function megatron.read(source, path, options)
  local where, stages = ("'%s'"):format(path), files.open(source, path)
  local args, version = read_header(where, stages[1][1].values)
  local first, layers, chunks = join_stages(stages, 1)
  local ranks, problems = { first }, {}
  for t = 2, #stages[1] do
    ranks[t] = join_stages(stages, t)
  end
  local model = gpt.model(where, args, first, { tp = #ranks, layers = layers, heads = options.heads })
  if model.kv_heads % #ranks ~= 0 then
    check.fail("%s: %d key heads over tp = %d are not implemented", where, model.kv_heads, #ranks)
  elseif version < 2 and model.kv_heads ~= model.heads then
    check.fail("%s has grouped queries, which checkpoint_version = %s cannot hold", where, version)
  end
  source.model = model
  for _, stored in ipairs(layout.expand(gpt.names, model)) do
    local views, problem = collect(ranks, stored)
    if problem then
      problems[#problems + 1] = problem
    else
      add(source, stored, views, version)
    end
  end
  first["output_layer.weight"] = nil -- if it is still here, it is the last stage's copy of a tied table
  for _, found in ms.sorted_pairs(first) do
    problems[#problems + 1] = found.origin .. " is no part of this model"
  end
  layout.report(("the weights in %s do not fit its arguments"):format(where), problems)
  source.files = core.stat(path).kind == "folder" and ms.tokenizer.find(path) or {}
  source.notes = {
    { "version", ("%g"):format(version) },
    { "iteration", tostring(stages[1][1].values.iteration or "none") },
    { "layout", ("tp = %d, pp = %d, chunks = %d"):format(#ranks, #stages, chunks) },
  }
end

return megatron
