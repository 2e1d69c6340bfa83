-- A GPT's and a Llama's collectives are Megatron's and no more.
local ms = require "moonshard"
local t = require "tests.support"

local ROWS, LENGTH, WIDTH, LAYERS = 3, 6, 16, 3

-- Counts the collectives by their block, direction, type and size.
local function traffic(family, tp, mode, sequence_parallel)
  ms.init { tp = tp }
  local sizes = { layers = LAYERS, heads = 4, width = WIDTH, context = LENGTH, vocabulary = 31 }
  sizes.dropout, sizes.attention_dropout, sizes.kv_heads = 0.1, 0.1, family == "llama" and 2 or 4
  local trainer = ms.Trainer {
    model = ms.models[family](sizes),
    optimizer = ms.optim.lamb {},
    micro_batch_size = ROWS,
    sequence_parallel = sequence_parallel,
  }
  local ids = ms.randint({ 4 * ROWS, LENGTH }, { high = 31, seed = 1 })
  local lowered = trainer:lowered({ tokens = ids, labels = ids }, mode)
  t.equal(lowered.warnings, {})
  local counts = {}
  for _, op in ipairs(lowered.ops) do
    if op.communicates then
      local elements = op.type == "all_gather" and tp or 1
      for _, extent in ipairs(op.inputs[1].shape) do
        elements = elements * extent
      end
      local size = ({ [ROWS * LENGTH * WIDTH] = "activations", [ROWS * LENGTH] = "tokens", [1] = "scalar" })[elements]
      local place = op.phase ~= "microbatch" and "step" or (op.scope or ""):match "^block%d+" or "outside"
      local direction = op.role & 1 == 0 and "forward" or "backward"
      local key = ("%s %s %s of %s"):format(place, direction, op.type, size or elements)
      counts[key] = (counts[key] or 0) + 1
    end
  end
  return counts
end

local function expect_traffic(expected, ...)
  for _, family in ipairs { "gpt", "llama" } do
    t.equal(traffic(family, ...), expected, family)
  end
end

t.test("a layer takes two all-reduces each way; the embedding and the head one each", { ranks = 2 }, function()
  local expected = { ["outside forward all_reduce of activations"] = 1, ["outside forward all_reduce of tokens"] = 3 }
  for i = 1, LAYERS do
    expected[("block%d forward all_reduce of activations"):format(i)] = 2
  end
  expect_traffic(expected, 2, "evaluate")

  expected["outside backward all_reduce of activations"] = 1
  for i = 1, LAYERS do
    expected[("block%d backward all_reduce of activations"):format(i)] = 2
  end
  expect_traffic(expected, 2, "step")
end)

t.test("with a split sequence, two gathers and two scatters each way, and two gathers more", { ranks = 2 }, function()
  local expected = { ["outside forward all_reduce of tokens"] = 3 }
  local function expect(place, direction, gathers, scatters)
    expected[("%s %s all_gather of activations"):format(place, direction)] = gathers
    expected[("%s %s reduce_scatter of activations"):format(place, direction)] = scatters
  end
  expect("outside", "forward", 1, 1) -- the head's input, and the embedding
  expect("outside", "backward", 2, 1) -- their gradients, and the head's input again
  for i = 1, LAYERS do
    expect("block" .. i, "forward", 2, 2)
    expect("block" .. i, "backward", 4, 2)
  end
  expect_traffic(expected, 2, "step", true)
end)

t.test("beside the gradients, data parallelism sums only the count and the loss, once a step", { ranks = 2 }, function()
  expect_traffic({ ["step forward all_reduce of scalar"] = 2 }, 1, "step")
end)
