-- The weights and batches that gpt_oracle.py makes too.
local ms = require "moonshard"
local t = require "tests.support"

local oracle = { BATCH = 5, CONTEXT = 6, VOCABULARY = 19 }
local BATCH, CONTEXT, VOCABULARY = oracle.BATCH, oracle.CONTEXT, oracle.VOCABULARY

function oracle.wave(count, key)
  local values = {}
  for i = 1, count do
    values[i] = math.sin(key + 0.37 * i * i)
  end
  return values
end

function oracle.batch(step)
  local values, tokens, labels = oracle.wave(BATCH * (CONTEXT + 1), step), {}, {}
  for row = 1, BATCH do
    local ids = {}
    for i = 1, CONTEXT + 1 do
      ids[i] = math.floor((values[(row - 1) * (CONTEXT + 1) + i] + 1) * 1000) % VOCABULARY
    end
    tokens[row], labels[row] = { table.unpack(ids, 1, CONTEXT) }, { table.unpack(ids, 2) }
  end
  labels[1][1], labels[1][2] = -100, -100
  return { tokens = ms.tensor(tokens, "int64"), labels = ms.tensor(labels, "int64") }
end

function oracle.sorted_parameters(trainer)
  local parameters = trainer:params()
  table.sort(parameters, function(a, b)
    return a.name < b.name
  end)
  return parameters
end

function oracle.set_weights(trainer)
  trainer:prepare(oracle.batch(1))
  for key, parameter in ipairs(oracle.sorted_parameters(trainer)) do
    local values = oracle.wave(parameter.elements, key)
    for i, value in ipairs(values) do
      values[i] = 0.4 * value + (parameter.name:find "norm%d?%.weight" and 1 or 0)
    end
    trainer:set_param(parameter.name, ms.tensor(values):reshape(parameter.shape))
  end
  return trainer
end

function oracle.compare(trainer, feeds, expected)
  t.close(trainer:step(feeds, { update = false }).loss, expected.loss, { rtol = 1e-6 })
  local gradients = {}
  for _, parameter in ipairs(oracle.sorted_parameters(trainer)) do
    gradients[parameter.name] = trainer:grad(parameter.name):reshape({ -1 }):totable()
  end
  t.close(gradients, expected.gradients, { rtol = 1e-4, atol = 1e-6 })
end

return oracle
