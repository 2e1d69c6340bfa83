-- Reads a batch: which feeds it has, their shapes over all ranks, and which rows each dp rank owns.
local blocks = require "moonshard.engine.blocks"
local check = require "moonshard.check"
local core = require "moonshard.core"
local sorted = require "moonshard.sorted"

local feeds = {}

---@class ms.Feed
---@field tensor ms.Tensor
---@field kind "own"|"unbatched"|"global"
---@field rows? integer of a global feed, of which `tensor` has only this dp rank's
---@field splits? ms.BlockSplit[] of a field, of which `tensor` is this rank's block
local Feed = { __name = "ms.Feed" }

---A feed made of each dp rank's own rows, any number of them.
---@param tensor ms.Tensor
---@return ms.Feed
function feeds.from_rows(tensor)
  if check.argument("from_rows", "the rows", tensor, "tensor").ndim == 0 then
    check.fail "from_rows: a scalar has no rows; reshape it to { 1 }"
  end
  return setmetatable({ tensor = tensor, kind = "own" }, Feed)
end

---A feed made of each rank's own block of a field, for its dp rank's rows. The model sees the whole field.
---@param tensor ms.Tensor
---@param placement { cp: ms.Split?, tp: ms.Split? }
---@return ms.Feed
function feeds.from_block(tensor, placement)
  check.argument("from_block", "the block", tensor, "tensor")
  check.argument("from_block", "the placement", placement, "table")
  local splits = blocks.splits("from_block", placement, tensor.shape)
  return setmetatable({ tensor = tensor, kind = "own", splits = splits }, Feed)
end

---A feed that every rank and microbatch gets whole.
---@param tensor ms.Tensor
---@return ms.Feed
function feeds.unbatched(tensor)
  return setmetatable({ tensor = check.argument("unbatched", "the feed", tensor, "tensor"), kind = "unbatched" }, Feed)
end

local readers = setmetatable({}, { __mode = "k" }) -- by share

---A global batch of which this rank holds only the rows that it will run, as `trainer:own_rows` gives them.
---@param own table<string, ms.Tensor>
---@param rows integer over all ranks
---@param read_whole fun(): table<string, ms.Tensor>
---@return table batch
function feeds.share(own, rows, read_whole)
  local batch = {}
  for name, tensor in pairs(own) do
    batch[name] = setmetatable({ tensor = tensor, kind = "global", rows = rows }, Feed)
  end
  readers[batch] = read_whole
  return batch
end

---The batch for a script to look at. Of a share, that is a table which reads all rows at its first use.
---@param batch table
---@return table
function feeds.whole(batch)
  local read_whole = readers[batch]
  if not read_whole then
    return batch
  end
  local function fill(lazy)
    local whole = read_whole()
    setmetatable(lazy, nil)
    for name, tensor in pairs(whole) do
      lazy[name] = tensor
    end
    return lazy
  end
  return setmetatable({}, {
    __fill = fill,
    __index = function(lazy, name)
      return fill(lazy)[name]
    end,
    __newindex = function(lazy, name, value)
      fill(lazy)[name] = value
    end,
    __pairs = function(lazy)
      return pairs(fill(lazy))
    end,
  })
end

---@class ms.Batch
---@field names string[] sorted; the other lists follow it
---@field tensors ms.Tensor[]
---@field shapes integer[][] over all ranks
---@field batched boolean[]
---@field own boolean[] the tensor has only this dp rank's rows
---@field has_own boolean some feed is from ms.from_rows or ms.from_block
---@field blocks table<integer, ms.BlockSplit[]> of the feeds whose tensor is only this rank's block
---@field fetch_blocks? ms.BlockSplit[] how a prediction's outputs are split
---@field alone boolean this rank's rows are a whole batch, and it runs without the others
---@field rows? integer over all ranks; nil if no feed is batched
---@field first_row? integer[] dp rank d owns the rows from first_row[d + 1] up to first_row[d + 2], from 0
---@field reproducible? boolean ranks have whole microbatches, and first_row lists them as feeds.share_rows does
---@field carried? ms.Carried the state that it continues, whose scope it runs in
---@field capacity? integer of its key-value cache
---@field key string equal for batches that give the same graph

---@param what string
---@param name any
---@param value any
---@return ms.Tensor, "own"|"unbatched"|"global"
---@return integer? rows over all ranks, of a share
local function unwrap(what, name, value)
  if type(name) ~= "string" then
    check.fail("%s: a batch names its feeds, as in { x = tensor }, but this one has the key %s", what, name)
  elseif check.is_tensor(value) then
    return value, value.ndim > 0 and "global" or "unbatched"
  elseif type(value) == "number" then
    return core.tensor(value), "unbatched"
  elseif getmetatable(value) ~= Feed then
    local message = "%s: the feed '%s' must be a tensor or a number, not %s; make a tensor with ms.tensor"
    check.fail(message, what, name, check.describe(value))
  end
  return value.tensor, value.kind, value.rows
end

---@param what string
---@param mesh ms.Mesh
---@param rows integer this rank's
---@return integer[] first_row
local function exchange_rows(what, mesh, rows)
  if mesh.world.size == 1 or mesh.pretended then
    return feeds.share_rows(rows * mesh.dp.size, mesh.dp.size)
  end
  local doing = ("calling %s on ms.from_rows feeds"):format(what)
  local hint = "every rank must make the same call with such feeds, even with no rows; only predict may run alone, "
    .. "and not with tp, pp or shard_parameters"
  core.handshake(0, core.hash(doing), doing, hint)
  local counts = core.run_op("all_gather", { core.tensor({ rows }, "int64") }, nil, 1, 0)[1]:totable()
  local first_row, sharers = { 0 }, mesh.tp.size * mesh.cp.size
  for rank = 0, #counts - 1 do
    local source = rank // sharers % mesh.dp.size * sharers
    if counts[rank + 1] ~= counts[source + 1] then
      local message = "%s: ranks %d and %d share one model, but have %d and %d rows; choose rows by mesh.dp.rank"
      check.fail(message, what, source, rank, counts[source + 1], counts[rank + 1])
    elseif rank == source then
      first_row[#first_row + 1] = first_row[#first_row] + counts[rank + 1]
    end
  end
  return first_row
end

---Shares whole units of rows, of which the batch's last may be short. The first ranks take one more when they do not
---divide. With `ep`, the batch is first cut into that many parts, and each part is shared alike among ranks // ep: so
---the units that meet in an expert are the same for any number of ranks. The list then goes part by part.
---@param rows integer
---@param ranks integer
---@param unit? integer 1 by default
---@param ep? integer
---@return integer[] first_row
function feeds.share_rows(rows, ranks, unit, ep)
  unit, ep = unit or 1, unit and ep or 1
  local first_row, units, sharers = {}, -(-rows // (unit * ep)), ranks // ep
  for place = 0, ranks do
    local part, rank = place // sharers, place % sharers
    local before = part * units + units // sharers * rank + math.min(rank, units % sharers)
    first_row[place + 1] = math.min(before * unit, rows)
  end
  return first_row
end

---The rows that ranks take whole, if a reproducible run asks for that.
---@param options ms.TrainerOptions
---@return integer?
function feeds.unit(options)
  return options.reproducible and options.micro_batch_size or nil
end

---A reproducible run cannot move rows between ranks, so those that they bring must be whole microbatches.
---@param what string
---@param first_row integer[]
---@param mesh ms.Mesh
---@param unit integer
local function check_cuts(what, first_row, mesh, unit)
  if mesh.ep.size > 1 then
    check.fail("%s: with ep, a reproducible run takes no ms.from_rows feeds; give every rank the whole batch", what)
  end
  for rank = 1, #first_row - 2 do
    local first = first_row[rank + 1]
    if first % unit ~= 0 and first < first_row[#first_row] or first_row[2] == 0 and first > 0 then
      local message = "%s: a reproducible run needs whole microbatches of %d on each rank, from rank 0 on, but the "
        .. "rows of dp rank %d start at %d; take those of trainer:own_rows(%d)"
      check.fail(message, what, unit, rank, first, first_row[#first_row])
    end
  end
end

---@param what string
---@param given table<string, any>
---@param mesh ms.Mesh
---@param may_run_alone boolean
---@param unit? integer the microbatch size of a reproducible run
---@param may_cut_anywhere? boolean ranks' own rows then make this call an ordinary one
---@return ms.Batch
function feeds.read(what, given, mesh, may_run_alone, unit, may_cut_anywhere)
  if type(given) ~= "table" or getmetatable(given) == Feed then
    check.fail("%s: the batch must be a table of feeds such as { x = tensor }, not %s", what, check.describe(given))
  end
  local names, tensors, shapes, batched, own = sorted.keys(given), {}, {}, {}, {}
  local splits = {}
  local first = {} -- of each kind of batched feed, the first one's index
  for i, name in ipairs(names) do
    local tensor, kind, all_rows = unwrap(what, name, given[name])
    tensors[i], shapes[i], batched[i], own[i] = tensor, tensor.shape, kind ~= "unbatched", kind == "own"
    splits[i] = kind == "own" and given[name].splits or nil
    if all_rows then
      shapes[i][1], own[i] = all_rows, true
    end
    first[kind] = first[kind] or i
    if batched[i] and shapes[i][1] ~= shapes[first[kind]][1] then
      check.fail(
        "%s: the feed '%s' has %d rows, but '%s' has %d; dimension 1 is the batch, except in ms.unbatched(tensor)",
        what,
        name,
        shapes[i][1],
        names[first[kind]],
        shapes[first[kind]][1]
      )
    end
  end

  blocks.measure(what, names, shapes, splits, mesh)

  local has_whole_model = mesh.expert_dp.size == mesh.world.size
  local alone = may_run_alone and first.own ~= nil and not first.global and has_whole_model
  local first_row
  if first.own then
    first_row = alone and { 0, shapes[first.own][1] } or exchange_rows(what, mesh, shapes[first.own][1])
  elseif first.global then
    first_row = feeds.share_rows(shapes[first.global][1], mesh.dp.size, unit, mesh.ep and mesh.ep.size)
  end
  if first.own and may_cut_anywhere then
    unit = nil
  elseif first.own and unit and not mesh.pretended then
    check_cuts(what, first_row, mesh, unit)
  end
  local rows = first_row and first_row[#first_row]
  if first.global and shapes[first.global][1] ~= rows then
    local message = "%s: the feed '%s' has %d rows, but the ranks' rows of '%s' come to %d; use ms.from_rows on both"
    check.fail(message, what, names[first.global], shapes[first.global][1], names[first.own], rows)
  end

  local key = {}
  for i, name in ipairs(names) do
    shapes[i][1] = batched[i] and rows or shapes[i][1]
    key[i] = ("%q %s %s %s"):format(name, batched[i], tensors[i].dtype, table.concat(shapes[i], " "))
      .. blocks.key(splits[i])
  end
  return {
    names = names,
    tensors = tensors,
    shapes = shapes,
    batched = batched,
    own = own,
    has_own = first.own ~= nil,
    blocks = splits,
    alone = alone,
    rows = rows,
    first_row = first_row,
    reproducible = unit ~= nil,
    key = table.concat(key),
  }
end

return feeds
