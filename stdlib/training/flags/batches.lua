-- The flags for the size of a step and the length of a run, as a group.
local check = require "moonshard.check"
local rules = require "moonshard.training.flags.rules"

local count = rules.count

local DEFAULT_ITERS = 500

local group = {
  "Batches and length",
  DEFAULT_ITERS = DEFAULT_ITERS,
  { "--micro-batch-size", count(8), "Samples in one forward and backward pass on a rank", neutral = true },
  { "--global-batch-size", count(), "Samples in a step (micro batch size x dp)", derive = rules.from_save },
  { "--reproducible", rules.SWITCH, "Bitwise equal on any dp, pp, sharding or threads", derive = rules.from_save },
  { "--rampup-batch-size", count(nil, 0), "Ramp up the batch size: START INCREMENT SAMPLES", args = 3 },
  { "--step-batch-size-schedule", rules.TEXT, "Batch sizes in stages of TOKENS:SIZE, as in 0:16 2.4B:320", args = "+" },
  { "--train-iters", count(), ("Steps to train for (%d)"):format(DEFAULT_ITERS) },
  { "--train-samples", count(), "Samples to train on, instead of --train-iters" },
  { "--epochs", rules.positive(), "Passes over the training data, instead of --train-iters" },
  { "--calculate-per-token-loss", rules.SWITCH, "Average the loss over tokens; always on", neutral = true },
  { "--seed", count(1234, 0), "Random seed for the weights, dropout and the order of samples" },
}

local UNITS = { [""] = 1, K = 1e3, M = 1e6, B = 1e9, T = 1e12 }

---@param text? string such as "2.4B"
---@return integer?
local function quantity(text)
  local digits, unit = (text or ""):upper():match "^([%d.][%d.E+]*)([KMBT]?)$"
  local number = tonumber(digits or "")
  return number and math.tointeger(math.floor(number * UNITS[unit]))
end

---@param text string
---@return { tokens: integer, size: integer }[] stages in order
local function parse_stages(text)
  local stages = {}
  for word in text:gmatch "[^%s,'\"]+" do
    local tokens, size = quantity(word:match "^(.*):"), quantity(word:match ":(.*)$")
    if not (tokens and size and size > 0) then
      check.fail("--step-batch-size-schedule: '%s' is not TOKENS:SIZE; write it like 0:16 2.4B:320", word)
    end
    stages[#stages + 1] = { tokens = tokens, size = size }
  end
  table.sort(stages, function(a, b)
    return a.tokens < b.tokens
  end)
  if not stages[1] or stages[1].tokens > 0 then
    check.fail("--step-batch-size-schedule '%s' has no size for the first step; begin it with 0:SIZE", text)
  end
  for i = 2, #stages do
    if stages[i].tokens == stages[i - 1].tokens or stages[i].size < stages[i - 1].size then
      local message = "--step-batch-size-schedule has %d samples from %d tokens on, and %d from %d on; each stage must "
        .. "begin later than the one before, and be no smaller"
      check.fail(message, stages[i - 1].size, stages[i - 1].tokens, stages[i].size, stages[i].tokens)
    end
  end
  return stages
end

---Sets `batch_stages`, whose last size is the global one.
---@param args table
function group.settle(args)
  if not args.step_batch_size_schedule then
    return
  end
  local stages = parse_stages(table.concat(args.step_batch_size_schedule, " "))
  local size = stages[#stages].size
  if args.rampup_batch_size or args.epochs then
    local other = args.epochs and "--epochs" or "--rampup-batch-size"
    check.fail("--step-batch-size-schedule and %s conflict; give one of them", other)
  elseif args.given.global_batch_size and args.global_batch_size ~= size then
    local message = "--step-batch-size-schedule ends at %d samples, not at --global-batch-size %d; leave that out"
    check.fail(message, size, args.global_batch_size)
  end
  args.batch_stages, args.global_batch_size = stages, size
end

return group
