-- Reads a Megatron checkpoint: joins its stages, then its tensor ranks, and takes its fused matrices apart.
local ms = require "moonshard.base"
local Saved = require "moonshard.formats.megatron.saved"
local check = require "moonshard.check"
local core = require "moonshard.core"
local files = require "moonshard.formats.megatron.files"
local mapping = require "moonshard.formats.mapping"
local parts = require "moonshard.formats.parts"
local pipeline = require "moonshard.formats.megatron.stages"
local tokenizers = require "moonshard.tokenizer"
local torch = require "moonshard.formats.torch"

local megatron = {}

---@class ms.formats.MegatronFamily
---@field marks string[] tensors of which any tells it from those after it
---@field names ms.formats.Row[] `split` is the axis that tensor ranks divide, and `by_head` marks fused projections
---@field model fun(saved: ms.formats.Saved): ms.models.Config

---@param tensors table<string, ms.formats.Found>
---@return ms.formats.MegatronFamily
local function family_of(tensors)
  for _, family in ipairs {
    (require "moonshard.formats.megatron.yuan"),
    (require "moonshard.formats.megatron.t5"),
    (require "moonshard.formats.megatron.bert"),
  } do
    for _, mark in ipairs(family.marks) do
      if tensors[mark] then
        return family
      end
    end
  end
  return (require "moonshard.formats.megatron.gpt")
end

---@param path string
---@return string? path if it is a checkpoint
function megatron.find(path)
  return files.recognise(path) and path or nil
end

---@param model ms.models.Config
---@return integer
local function key_heads(model)
  return model.kv_heads or model.heads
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

---Fused projections lie in blocks in version 0, take turns by the row in version 1, and by the key head
---from then on. SwiGLU's halves are two blocks of each shard.
---@param model ms.models.Config
---@param stored ms.formats.Stored
---@param views ms.formats.View[] one for each tensor rank
---@param version number
---@return ms.formats.Part[] parts for each of `stored.ours`, or one expert's share of it
local function parts_of(model, stored, views, version)
  local lists, sizes, shapes, attention = {}, {}, {}, stored.row.by_head
  for i, ours in ipairs(stored.ours) do
    shapes[i] = { table.unpack(ours.shape, stored.expert and 2 or 1) }
    lists[i], sizes[i] = {}, shapes[i][1] // #views
  end
  for _, view in ipairs(views) do
    if #lists == 1 then
      table.insert(lists[1], view)
    elseif attention and version == 1 then
      for i, list in ipairs(lists) do
        table.insert(list, torch.slice(view, 1, i, view.shape[1], #lists))
      end
    else
      take_apart(view, sizes, attention and version > 0 and key_heads(model) // #views or 1, lists)
    end
  end
  for i, shape in ipairs(shapes) do
    local part = parts.reshaped(torch.part(lists[i], math.min(stored.row.split or 1, #shape)), shape)
    lists[i] = mapping.with_our_heads(stored.ours[i], model, part)
  end
  return lists
end

---@param source ms.formats.Source
---@param stored ms.formats.Stored
---@param own ms.formats.Part[]
---@param piles table<string, ms.formats.Part[]> the experts so far, by parameter
local function add(source, stored, own, piles)
  for i, ours in ipairs(stored.ours) do
    if stored.expert then
      piles[ours.name] = piles[ours.name] or {}
      table.insert(piles[ours.name], own[i])
    end
    if not stored.expert then
      source:add(ours.name, own[i])
    elseif #piles[ours.name] == ours.shape[1] then
      source:add(ours.name, parts.piled(piles[ours.name]))
    end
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
    problem = problem or mapping.compare(name, found and found.view, shape)
    if not problem and (axis or t == 1) then
      views[t] = found.view
      problem = views[t].dtype ~= views[1].dtype and ("%s is %s, unlike rank 0's"):format(name, views[t].dtype) or nil
    end
    tensors[stored.name] = nil
  end
  return views, problem
end

---@param where string
---@param shard ms.formats.Shard
---@return table<string, any> args
---@return number version
local function read_header(where, shard)
  local args, version = {}, shard.is_distributed and 3 or shard.values.checkpoint_version or 0
  for key, value in pairs(shard.values) do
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
  local args, version = read_header(where, stages[1][1])
  local first, layers, chunks = pipeline.join(stages, 1)
  local ranks, problems, piles = { first }, {}, {}
  for t = 2, #stages[1] do
    ranks[t] = pipeline.join(stages, t)
  end
  local saved = { where = where, args = args, tensors = first, tp = #ranks, layers = layers, heads = options.heads }
  local family = family_of(first)
  local model = family.model(setmetatable(saved, Saved))
  if key_heads(model) % #ranks ~= 0 then
    check.fail("%s: %d key-value heads over tp = %d are not implemented", where, key_heads(model), #ranks)
  elseif version < 2 and key_heads(model) ~= model.heads then
    check.fail("%s has grouped queries, which checkpoint_version = %s cannot hold", where, version)
  end
  source.model = model
  for _, stored in ipairs(mapping.expand(family.names, model)) do
    local views, problem = collect(ranks, stored)
    if problem then
      problems[#problems + 1] = problem
    else
      add(source, stored, parts_of(model, stored, views, version), piles)
    end
  end
  first["output_layer.weight"] = nil -- if it is still here, it is the last stage's copy of a tied table
  for _, found in ms.sorted_pairs(first) do
    problems[#problems + 1] = found.origin .. " is not part of this model"
  end
  mapping.report(("the weights in %s do not fit its arguments"):format(where), problems)
  source.files = core.stat(path).kind == "folder" and tokenizers.find(path) or {}
  local sizes = ("tp = %d, pp = %d, chunks = %d"):format(#ranks, #stages, chunks)
  source.notes = {
    { "version", ("%g"):format(version) },
    { "iteration", tostring(stages[1][1].values.iteration or "none") },
    { "layout", stages[1][1].is_distributed and "torch_dist" or sizes },
  }
end

return megatron
