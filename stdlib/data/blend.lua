-- Weighted blends. The parts are the leaves of a binary tree, and each fork sends its left side that side's share of
-- the samples so far, rounded. So any sample is found with no table and no history.
local check = require "moonshard.check"
local corpus = require "moonshard.data.corpus"
local dataset = require "moonshard.data.dataset"

---Of the first `count` samples of parts `low` to `high`, how many come from the lower half.
---@param sums number[] the weights' running sums
---@param low integer
---@param high integer
---@param count integer
---@return integer
local function lower_share(sums, low, high, count)
  local middle = (low + high) // 2
  return count > 0 and math.floor(count * ((sums[middle + 1] - sums[low]) / (sums[high + 1] - sums[low])) + 0.5) or 0
end

---@param sums number[]
---@param index integer
---@return integer part
---@return integer index within it
local function locate(sums, index)
  local low, high = 1, #sums - 1
  while low < high do
    local middle, before = (low + high) // 2, lower_share(sums, low, high, index)
    if lower_share(sums, low, high, index + 1) > before then
      high, index = middle, before
    else
      low, index = middle + 1, index - before
    end
  end
  return low, index
end

---The most samples that take none twice.
---@param parts ms.data.Samples[]
---@param sums number[]
---@return integer
local function one_pass(parts, sums)
  local function fits(low, high, count)
    if low == high then
      return count <= (rawget(parts[low], "count") or count)
    end
    local middle, lower = (low + high) // 2, lower_share(sums, low, high, count)
    return fits(low, middle, lower) and fits(middle + 1, high, count - lower)
  end
  local count = 0
  for bit = 47, 0, -1 do
    count = fits(1, #parts, count | 1 << bit) and count | 1 << bit or count
  end
  return count
end

---@param parts ms.data.Samples[]
---@param key "record_lengths"|"target_lengths"
---@return table<integer, integer>? record_lengths nil unless all are records that are padded alike
local function record_lengths(parts, key)
  local lengths = {}
  for _, part in ipairs(parts) do
    if not part[key] or part.length ~= parts[1].length then
      return nil
    end
    for length, count in pairs(part[key]) do
      lengths[length] = (lengths[length] or 0) + count
    end
  end
  return lengths
end

---Draws from several datasets in proportion to their weights. A part that runs out starts its next pass.
---@param parts ms.data.Samples[]
---@param weights? number[] by default their counts
---@return ms.data.Samples
return function(parts, weights)
  local counts, is_impure = {}, false
  for i, part in ipairs(check.argument("data.blend", "the datasets", parts, "table")) do
    check.argument("data.blend", ("dataset %d's batch"):format(i), type(part) == "table" and part.batch, "function")
    counts[i] = not weights and part.count
    is_impure = is_impure or dataset.rows_apart(part) ~= part
  end
  local sums = corpus.running_sums("data.blend", weights or counts)
  if #sums - 1 ~= #parts then
    check.fail("data.blend: there are %d datasets but %d weights; give one for each", #parts, #sums - 1)
  end

  local made = dataset.new(one_pass(parts, sums), function(first, size)
    local picks, runs, rows = {}, {}, {} -- what a part gives to a batch is one run of its own samples
    for row = 1, size do
      local part, index = locate(sums, first + row - 1)
      local run = runs[part] or { part = parts[part], first = index, size = 0 }
      runs[part], run.size = run, run.size + 1
      picks[row] = { run, run.size }
    end
    for row, pick in ipairs(picks) do
      local run, place = pick[1], pick[2]
      run.batch = run.batch or run.part:batch(run.first, run.size)
      rows[row] = dataset.rows(run.batch, place, place)
    end
    return dataset.stack("data.blend", rows)
  end, is_impure)
  made.record_lengths = record_lengths(parts, "record_lengths")
  made.target_lengths = record_lengths(parts, "target_lengths")
  made.length = made.record_lengths and parts[1].length
  return made
end
