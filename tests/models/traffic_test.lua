-- A GPT's collectives are Megatron's and no more.
local ms = require "moonshard"
local t = require "tests.support"

local ROWS, LENGTH, WIDTH, LAYERS = 3, 5, 16, 3

-- Counts a microbatch's collectives by their layer, type and size.
local function traffic(tp, mode)
  ms.init { tp = tp }
  local sizes = { layers = LAYERS, heads = 4, width = WIDTH, context = LENGTH, vocabulary = 31 }
  sizes.dropout, sizes.attention_dropout = 0.1, 0.1
  local trainer = ms.Trainer { model = ms.models.gpt(sizes), optimizer = ms.optim.lamb {}, micro_batch_size = ROWS }
  local ids = ms.randint({ 4 * ROWS, LENGTH }, { high = 31, seed = 1 })
  local lowered = trainer:lowered({ tokens = ids, labels = ids }, mode)
  t.equal(lowered.warnings, {})
  local counts = {}
  for _, op in ipairs(lowered.ops) do
    if op.communicates then
      local elements = 1
      for _, extent in ipairs(op.inputs[1].shape) do
        elements = elements * extent
      end
      local size = ({ [ROWS * LENGTH * WIDTH] = "activations", [ROWS * LENGTH] = "tokens", [1] = "scalar" })[elements]
      local key = ("%s %s of %s"):format(op.phase, op.type, size or elements)
      counts[key] = (counts[key] or 0) + 1
    end
  end
  return counts
end

t.test("a layer takes two all-reduces each way; the embedding and the head one each", { ranks = 2 }, function()
  t.equal(traffic(2, "step"), {
    ["microbatch all_reduce of activations"] = 4 * LAYERS + 2,
    ["microbatch all_reduce of tokens"] = 3,
  })
  t.equal(traffic(2, "evaluate"), {
    ["microbatch all_reduce of activations"] = 2 * LAYERS + 1,
    ["microbatch all_reduce of tokens"] = 3,
  })
end)

t.test("data parallelism sends nothing within a microbatch", { ranks = 2 }, function()
  for key in pairs(traffic(1, "step")) do
    assert(not key:find "^microbatch" and key:find "scalar$", key)
  end
end)
