-- Batches of records without the padding that none of their rows needs. A Trainer builds a graph for each length, so
-- there are only a few.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local dataset = require "moonshard.data.dataset"
local padding = require "moonshard.data.padding"

local WHAT = "data.trimmed"
local PROMPT_LENGTHS, TARGET_LENGTHS = 4, 2 -- of T5's pairs, where each two of them make a graph
local SHORTEST = 32 -- scripts take a prompt of this many tokens from a sample
local OPTIONS = { batch_size = { "integer", min = 1 }, lengths = { "table" } }

---@param flags ms.Tensor [rows, length]
---@return integer length up to the last that is true in any row
local function extent(flags)
  return ms.where(flags, ms.arange(flags.shape[2], { start = 1 }), 0):max():item()
end

---@param batch ms.data.Batch
---@return integer length up to the last label that is scored
local function needed(batch)
  local length = 0
  for name, labels in pairs(batch) do
    length = name:find "labels$" and math.max(length, extent(labels:ge(0))) or length
  end
  return length
end

---Cuts each batch to the shortest of a few lengths that holds all it scores. The result has those as `lengths`.
---@param samples ms.data.Samples from ms.data.samples, or a blend of such; one that has no padding comes back as it is
---@param given { batch_size?: integer, lengths?: integer[] } the first to choose them, or the second to take another's
---@return ms.data.Samples
return function(samples, given)
  check.argument(WHAT, "the dataset's batch", type(samples) == "table" and samples.batch, "function")
  local options = check.options(WHAT, given, OPTIONS)
  if not (options.batch_size or options.lengths) then
    check.fail("%s: give either the option batch_size or lengths", WHAT)
  elseif not samples.record_lengths then
    return samples
  end
  local wanted = { size = options.batch_size or 1, most = TARGET_LENGTHS }
  local of_targets = samples.target_lengths and padding.choose(samples.target_lengths, wanted)
  wanted.full, wanted.least, wanted.most = samples.length, SHORTEST, of_targets and PROMPT_LENGTHS
  local lengths = options.lengths or padding.choose(samples.record_lengths, wanted)
  for i, length in ipairs(lengths) do
    check.argument(WHAT, ("lengths[%d]"):format(i), length, { "integer", min = 1 })
  end
  local function needs(batch)
    return { needed(batch), of_targets and extent(batch.mask:ne(0)) or nil }
  end
  local function cut(batch, least)
    local scored = padding.shortest(of_targets or lengths, least[1], samples.length)
    local prompted = of_targets and padding.shortest(lengths, least[2], samples.length)
    for name, feed in pairs(batch) do
      batch[name] = feed:slice(2, 1, (name == "tokens" or name == "mask") and prompted or scored)
    end
    return batch
  end
  local made = dataset.cut { padded = samples, needs = needs, cut = cut }
  made.length, made.lengths, made.padded = samples.length, lengths, samples
  return made
end
