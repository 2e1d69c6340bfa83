-- Fields of which each rank brings, or gets back, only its own block.
local check = require "moonshard.check"
local core = require "moonshard.core"
local parameters = require "moonshard.parameters"

local blocks = {}

---@class ms.BlockSplit
---@field over "tp"|"cp"
---@field axis integer from 1
---@field unit integer
---@field outermost boolean

local PLACEMENT = { tp = { "table" }, cp = { "table" } }

---@param what string
---@param given { cp: ms.Split?, tp: ms.Split? }
---@param shape? integer[] of the block
---@return ms.BlockSplit[] splits in the mesh's order
function blocks.splits(what, given, shape)
  local placement, splits = check.options(what .. ": placement", given, PLACEMENT), {}
  for _, over in ipairs { "tp", "cp" } do
    local split = placement[over]
    if split and not parameters.is_split(split) then
      check.fail("%s: %s must be ms.split(axis), not %s", what, over, check.describe(split))
    elseif split then
      local axis = shape and parameters.split_axis(what, placement, over, shape) or split.axis
      if axis < 2 then
        check.fail("%s: %s must split an axis from 2 on, not %d; axis 1 is the batch", what, over, axis)
      elseif splits[1] and splits[1].axis == axis then
        check.fail("%s: cp and tp both split axis %d; give each an axis of its own, or use only one", what, axis)
      end
      splits[#splits + 1] = { over = over, axis = axis, unit = split.unit, outermost = over == "cp" }
    end
  end
  if #splits == 0 then
    check.fail("%s: the placement splits nothing; give one such as { cp = ms.split(3), tp = ms.split(4) }", what)
  end
  return splits
end

---@param splits? ms.BlockSplit[]
---@return string
function blocks.key(splits)
  local key = ""
  for _, split in ipairs(splits or {}) do
    key = ("%s %s %d %d"):format(key, split.over, split.axis, split.unit)
  end
  return key
end

---Each rank's share of an axis. The first ones take a unit more when they do not divide.
---@param split ms.BlockSplit
---@param size integer
---@param ranks integer
---@return integer[]
function blocks.sizes(split, size, ranks)
  local sizes, units = {}, size // split.unit
  for rank = 0, ranks - 1 do
    sizes[rank + 1] = (units // ranks + (rank < units % ranks and 1 or 0)) * split.unit
  end
  return sizes
end

---@param what string
---@param name string
---@param split ms.BlockSplit
---@param mesh ms.Mesh
---@param size_on fun(rank: integer): integer by rank of the job
---@return integer size of the whole axis
local function join(what, name, split, mesh, size_on)
  local ranks, step, found, size = mesh[split.over].size, split.over == "cp" and mesh.tp.size or 1, {}, 0
  for place = 0, ranks - 1 do
    found[place + 1] = size_on(place * step)
    size = size + found[place + 1]
  end
  local sizes = blocks.sizes(split, size, ranks)
  for rank = 0, mesh.world.size - 1 do
    local place = rank // step % ranks
    if size_on(rank) ~= sizes[place + 1] or size == 0 then
      local message = "%s: rank %d's block of '%s' has %d positions along axis %d, but %s = %d must split the total of "
        .. "%d (given as %s) into %s; cut the blocks that way, and not all empty"
      local given, wanted = table.concat(found, " + "), table.concat(sizes, " + ")
      check.fail(message, what, rank, name, size_on(rank), split.axis, split.over, ranks, size, given, wanted)
    end
  end
  return size
end

---Changes the shapes of blocks to those of their fields. Every rank calls it.
---@param what string
---@param names string[]
---@param shapes integer[][]
---@param splits table<integer, ms.BlockSplit[]> by feed
---@param mesh ms.Mesh
function blocks.measure(what, names, shapes, splits, mesh)
  local cuts, own, text = {}, {}, ""
  for i, name in ipairs(names) do
    for _, split in ipairs(splits[i] or {}) do
      cuts[#cuts + 1], own[#own + 1] = { feed = i, split = split }, shapes[i][split.axis]
      text = ("%s%s'%s' along axis %d over %s"):format(text, #cuts > 1 and ", " or "", name, split.axis, split.over)
    end
  end
  if #cuts == 0 then
    return
  end
  local all
  if mesh.tp.size * mesh.cp.size > 1 and not mesh.pretended then
    local doing = ("calling %s on blocks of %s"):format(what, text)
    core.handshake(0, core.hash(doing), doing, "every rank must make the same call, with the same ms.from_block feeds")
    all = core.run_op("all_gather", { core.tensor(own, "int64") }, nil, 1, 0)[1]:totable()
  end
  for at, cut in ipairs(cuts) do
    shapes[cut.feed][cut.split.axis] = join(what, names[cut.feed], cut.split, mesh, function(rank)
      return all and all[rank * #own + at] or own[at]
    end)
  end
end

---How `predict` splits its outputs.
---@param option? boolean|table true for the splits of the feeds
---@param batch ms.Batch
---@return ms.BlockSplit[]?
function blocks.of_outputs(option, batch)
  if option ~= true then
    return option and blocks.splits("predict: blocks", option) or nil
  end
  local found
  for i in ipairs(batch.names) do
    local splits = batch.blocks[i]
    if found and splits and blocks.key(splits) ~= blocks.key(found) then
      check.fail "predict: the feeds are split differently; give a placement, as in blocks = { cp = ms.split(3) }"
    end
    found = found or splits
  end
  if not found then
    check.fail "predict: blocks = true needs a feed from ms.from_block, but there is none; give a placement instead"
  end
  return found
end

return blocks
