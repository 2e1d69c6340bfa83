-- shard_parameters in a Trainer: its memory, its listing, adapters, and what it refuses.
local ms = require "moonshard"
local mesh = require "moonshard.mesh"
local t = require "tests.support"

local LENGTH, VOCABULARY = 4, 67

local function model_of(layers, width)
  local config = { family = "gpt", layers = layers, width = width, heads = 4, dropout = 0.1 }
  config.vocabulary, config.context = VOCABULARY, LENGTH
  return ms.models.build(config)
end

local function batch_of(rows, wrap)
  local ids = ms.randint({ rows, LENGTH }, { high = VOCABULARY, seed = 1 })
  ids = wrap and wrap(ids) or ids
  return { tokens = ids, labels = ids }
end

local function held()
  collectgarbage()
  collectgarbage()
  return ms.usage().tensor_bytes
end

t.test("weights, gradients and state take 1/dp of the memory, plus two layers", { ranks = 4 }, function()
  ms.init {}
  local layers, width, bytes, parameters = 12, 96, {}, 0
  for i, shard in ipairs { false, true } do
    local before = held()
    local trainer <close> =
      ms.Trainer { model = model_of(layers, width), optimizer = ms.optim.adamw {}, shard_parameters = shard }
    trainer:step(batch_of(4))
    bytes[i], parameters = held() - before, 0
    for _, param in ipairs(trainer:params()) do
      parameters = parameters + param.shape[1] * (param.shape[2] or 1)
    end
  end
  local stored, layer = 16 * parameters, 12 * width * width * (4 + 4) -- a layer's whole weights and gradients
  local activations = bytes[1] - stored
  assert(activations > 0 and activations < stored / 20, activations)
  assert(bytes[2] <= stored / 4 + 2 * layer + activations, ("%d of %d"):format(bytes[2], bytes[1]))
end)

-- Counts the calls that a listing shows, by ring.
local function listed_calls(lowered)
  local calls, times = {}, 1
  for line in lowered.listing:gmatch "[^\n]+" do
    if not line:find "^ " then
      times = line:find "^for each microbatch" and lowered.microbatches or 1
    end
    local ring_id = line:match "ring_id = (-?%d+)"
    local ring = ring_id and mesh.ring_name(tonumber(ring_id)) or line:match "ring = (%a+)"
    if ring then
      calls[ring] = (calls[ring] or 0) + times
    end
  end
  return calls
end

t.test("a step's listing shows every call that ms.usage counts", { ranks = 4 }, function()
  for _, case in ipairs {
    { {}, { optimizer = ms.optim.lamb { bucket_size = 2000, reduce_dtype = "bfloat16" }, shard_optimizer = true } },
    { { tp = 2 }, { optimizer = ms.optim.muon {}, shard_parameters = true, sequence_parallel = true } },
    { {}, { optimizer = ms.optim.adamw {}, shard_parameters = 2, micro_batch_size = 1 } },
    { { pp = 2 }, { optimizer = ms.optim.lamb {}, shard_parameters = true, micro_batch_size = 2, schedule = "zb-h1" } },
    { { pp = 2, tp = 2 }, { optimizer = ms.optim.sgd {}, micro_batch_size = 2 } },
  } do
    ms.init(case[1])
    case[2].model = model_of(2, 16)
    local trainer <close>, batch, counted = ms.Trainer(case[2]), batch_of(8), {}
    trainer:step(batch)
    local before = ms.usage().traffic
    trainer:step(batch)
    for ring, now in pairs(ms.usage().traffic) do
      local calls = now.calls - (before[ring] and before[ring].calls or 0)
      counted[ring] = calls > 0 and calls or nil
    end
    t.equal(listed_calls(trainer:lowered(batch)), counted)
  end
end)

local function tuned(options, wrap)
  options.model, options.optimizer, options.lora = model_of(2, 16), ms.optim.adamw { lr = 0.01 }, { rank = 2 }
  local trainer <close>, steps = ms.Trainer(options), {}
  for i = 1, 4 do
    local step = trainer:step(batch_of(7, wrap))
    steps[i] = { step.loss, step.grad_norm }
  end
  return steps
end

t.test("adapters train on a sharded base as on one rank, with fewer rows than shards", { ranks = { 3, 4 } }, function()
  ms.init { seed = 5 }
  local expected = tuned({}, ms.unbatched)
  assert(expected[4][1] < expected[1][1])
  ms.init { seed = 5, tp = ms.world_size() == 4 and 2 or 1 }
  t.close(tuned { shard_parameters = true, micro_batch_size = 2 }, expected, { rtol = 1e-4 })
end)

t.test("parameters and gradients are read and set whole", { ranks = 3 }, function()
  ms.init {}
  local trainer <close> = ms.Trainer {
    model = function(batch)
      return (batch.x * ms.param("w", { 5 }, { init = 1 }) * ms.param("gain", {}, { init = 2 })):sum()
    end,
    optimizer = ms.optim.sgd { lr = 1, momentum = 0, weight_decay = 0, clip = 0 },
    shard_parameters = true,
  }
  local batch = { x = ms.tensor({ { 1, 2, 3, 4, 5 }, { 1, 1, 1, 1, 1 } }, "float32") }
  trainer:prepare(batch)
  trainer:set_param("w", ms.tensor({ 5, 4, 3, 2, 1 }, "float32"))
  t.equal(trainer:step(batch).loss, 100)
  t.equal(trainer:grad("w"):totable(), { 4, 6, 8, 10, 12 })
  t.equal(trainer:param("w"):totable(), { 1, -2, -5, -8, -11 })
  t.equal(trainer:param("gain"):item(), -48)
  local shown = require "moonshard.console.show"(trainer)
  t.contains(shown, "float32[5]  split(1) over fsdp", "float32[]   replicated")
end)

t.test("Trainers that share a scope must shard it alike", { ranks = 2 }, function()
  ms.init {}
  local first <close> = ms.Trainer { model = model_of(1, 16), shard_parameters = true }
  first:evaluate(batch_of(2))
  local second <close> = ms.Trainer { model = model_of(1, 16), scope = first.scope }
  t.fails(function()
    second:evaluate(batch_of(2))
  end, "is sharded differently", "shard_parameters")
end)
