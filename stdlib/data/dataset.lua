-- What the kinds of dataset share. A sample depends only on its index, so every layout and every resumed run sees the
-- same ones.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local random = require "moonshard.data.random"
local sorted = require "moonshard.sorted"

---@alias ms.data.Batch table<string, ms.Tensor>

---@class ms.data.Samples
---@field count integer samples in one pass; higher indices start another pass
---@field length? integer tokens in a sample
---@field record_lengths? table<integer, integer> where a row is one padded record: how many have each length
---@field target_lengths? table<integer, integer> likewise for the targets of T5's pairs, whose prompts that counts
---@field lengths? integer[] that ms.data.trimmed cuts its batches to
---@field padded? ms.data.Samples that those are cut from
---@field rows? integer the batch size with which each row reads on from the batch before
---@field row_of? fun(self: ms.data.Samples, sample: integer): integer the row of its arrays, from 1, that a sample is
---@field batch fun(self: ms.data.Samples, first: integer, size: integer): ms.data.Batch samples from `first`, from 0

local dataset = {}

local pure = setmetatable({}, { __mode = "k" }) -- by `batch`, which a script may replace
local cutters = setmetatable({}, { __mode = "k" }) -- likewise

---@param count integer?
---@param make fun(first: integer, size: integer): ms.data.Batch
---@param is_impure? boolean it matters when `make` is called: it runs a script's code, or reads what that can change
---@return ms.data.Samples
function dataset.new(count, make, is_impure)
  local function batch(_, first, size)
    local _ <close> = ms.eager()
    first = check.argument("dataset:batch", "first", first, { "integer", min = 0 })
    return make(first, check.argument("dataset:batch", "size", size, { "integer", min = 1 }))
  end
  local made = { count = count, batch = check.entry(batch) }
  pure[made.batch] = not is_impure
  return made
end

---Whether a batch can be read early, or twice, with the same result.
---@param samples ms.data.Samples
---@return boolean
function dataset.is_pure(samples)
  return pure[samples.batch] == true
end

---@class ms.data.Cutter all that a row of a batch takes from the other rows
---@field padded ms.data.Samples
---@field needs fun(batch: ms.data.Batch): integer[] lengths, each the most that any of these rows needs
---@field cut fun(batch: ms.data.Batch, needs: integer[]): ms.data.Batch

---A dataset whose batches are cut to what their rows need.
---@param cutter ms.data.Cutter
---@return ms.data.Samples
function dataset.cut(cutter)
  local made = dataset.new(cutter.padded.count, function(first, size)
    local batch = cutter.padded:batch(first, size)
    return cutter.cut(batch, cutter.needs(batch))
  end, not dataset.is_pure(cutter.padded))
  cutters[made.batch] = cutter
  return made
end

---Where any rows of a batch can be read without the rest. A script's code may need to see them all.
---@param samples ms.data.Samples
---@return ms.data.Samples? source
---@return ms.data.Cutter? cutter for what that gives
function dataset.rows_apart(samples)
  local cutter = cutters[samples.batch]
  local source = cutter and cutter.padded or samples
  if dataset.is_pure(source) and not cutters[source.batch] then
    return source, cutter
  end
end

---Each pass takes all of `count` things once, in an order of its own.
---@param count integer
---@param options { seed: integer, shuffle: boolean }
---@return fun(index: integer): integer, integer order gives the thing, and a key of the pass (0 if it is not to vary)
function dataset.order(count, options)
  local permute = random.permutation(count)
  return function(index)
    local pass, position = index // count, index % count
    if not options.shuffle then
      return position, 0
    end
    local key = random.hash(options.seed, pass)
    return permute(key, position), pass == 0 and 0 or key
  end
end

---@param batch ms.data.Batch
---@return string text such as "x float32[3], y int64[]"
local function describe_rows(batch)
  local parts = {}
  for name, tensor in sorted.pairs(batch) do
    parts[#parts + 1] = ("%s %s%s"):format(name, tensor.dtype, check.shape_text { table.unpack(tensor.shape, 2) })
  end
  return table.concat(parts, ", ")
end

---@param batch ms.data.Batch
---@param first integer from 1
---@param last integer
---@return ms.data.Batch
function dataset.rows(batch, first, last)
  local rows = {}
  for name, tensor in pairs(batch) do
    rows[name] = tensor:rows(first, last)
  end
  return rows
end

---Puts batches one below the other.
---@param what string
---@param batches ms.data.Batch[]
---@return ms.data.Batch
function dataset.stack(what, batches)
  local kind, stacked = describe_rows(batches[1]), {}
  for i = 2, #batches do
    if describe_rows(batches[i]) ~= kind then
      local message = "%s: one sample has %s, but another has %s; all need the same feeds and shapes, so pad them"
      check.fail(message, what, kind, describe_rows(batches[i]))
    end
  end
  for name, tensor in pairs(batches[1]) do
    local bytes, shape = {}, tensor.shape
    shape[1] = 0
    for i, batch in ipairs(batches) do
      bytes[i], shape[1] = batch[name]:bytes(), shape[1] + batch[name].shape[1]
    end
    stacked[name] = ms.from_bytes(table.concat(bytes), shape, tensor.dtype)
  end
  return stacked
end

return dataset
