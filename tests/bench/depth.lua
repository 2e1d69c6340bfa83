-- Times building and compiling a narrow GPT-2, at 96 layers and at ten times that, in alternating runs.
local ms = require "moonshard"

local DEPTHS, ROUNDS = { 96, 960 }, 5

ms.init { seed = 1 }
local ids = ms.randint({ 2, 16 }, { high = 256 })

local function seconds_to_prepare(layers)
  collectgarbage()
  local start = ms.time()
  ms.Trainer({
    model = ms.models.build { family = "gpt", layers = layers, heads = 2, width = 32, context = 16, vocabulary = 256 },
    optimizer = ms.optim.adamw { lr = 1e-4, clip = 1.0 },
  }):prepare { tokens = ids, labels = ids }
  return ms.time() - start
end

local times = { {}, {} }
for round = 1, ROUNDS do
  for i, layers in ipairs(DEPTHS) do
    times[i][round] = seconds_to_prepare(layers)
  end
end
local medians = {}
for i, layers in ipairs(DEPTHS) do
  table.sort(times[i])
  medians[i] = times[i][ROUNDS // 2 + 1]
  ms.print(("%4d layers  %.3f s  %4.1fx"):format(layers, medians[i], medians[i] / medians[1]))
end
