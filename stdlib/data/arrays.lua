-- Samples that are the rows of arrays.
local check = require "moonshard.check"
local corpus = require "moonshard.data.corpus"
local dataset = require "moonshard.data.dataset"
local sorted = require "moonshard.sorted"

local OPTIONS = { seed = { "integer", 0 }, shuffle = { "boolean", true } }

---@param name string
---@param array string|ms.Tensor|ms.data.Corpus
---@return ms.data.Corpus
local function as_corpus(name, array)
  check.argument("data.arrays", ("'%s'"):format(name), array, "string|tensor|table")
  if type(array) == "string" then
    return corpus.npy(array)
  elseif not check.is_tensor(array) then
    corpus.check(("data.arrays: '%s'"):format(name), array)
    return array --[[@as ms.data.Corpus]]
  end
  ---@cast array ms.Tensor
  local function read(offset, count)
    return array:rows(offset + 1, offset + count):bytes()
  end
  local row = { table.unpack(array.shape, 2) }
  return { name = "a tensor", size = array:rows(1).shape[1], stored = array.dtype, row = row, read = read }
end

---A dataset whose sample is the same row of each array.
---@param named table<string, string|ms.Tensor|ms.data.Corpus> by feed: an .npy file's path, a tensor or a corpus
---@param given? { seed?: integer, shuffle?: boolean }
---@return ms.data.Samples
return function(named, given)
  local options = check.options("data.arrays", given, OPTIONS)
  local arrays, leader, may_change = {}, nil, false
  for name, array in sorted.pairs(check.argument("data.arrays", "the arrays", named, "table")) do
    arrays[name] = as_corpus(check.argument("data.arrays", "each feed's name", name, "string"), array)
    leader, may_change = leader or name, may_change or check.is_tensor(array)
    if arrays[name].size ~= arrays[leader].size then
      local message = "data.arrays: '%s' has %d rows, but '%s' has %d; all arrays need the same number of rows"
      check.fail(message, name, arrays[name].size, leader, arrays[leader].size)
    end
  end
  if not leader or arrays[leader].size == 0 then
    check.fail 'data.arrays: there are no rows; give arrays such as { x = "x.npy", y = "y.npy" }'
  end

  local order = dataset.order(arrays[leader].size, options)
  local made = dataset.new(arrays[leader].size, function(first, size)
    local batch = {}
    for name, array in pairs(arrays) do
      local rows = {}
      for row = 1, size do
        rows[row] = array.read(order(first + row - 1), 1, row > 1)
      end
      batch[name] = corpus.decode(array, table.concat(rows), size)
    end
    return batch
  end, may_change)
  function made.row_of(_, sample)
    return order(sample) + 1
  end
  return made
end
