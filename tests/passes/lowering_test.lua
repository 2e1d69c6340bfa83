-- What the passes make of a model, read off this rank's program.
local ms = require "moonshard"
local t = require "tests.support"

local function trainer_for(model, micro_batch_size)
  return ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0 }, micro_batch_size = micro_batch_size }
end

local function types(lowered, keep)
  local found = {}
  for _, op in ipairs(lowered.ops) do
    found[#found + 1] = keep(op) and op.type or nil
  end
  return found
end

local function collectives(model, batch, mode)
  return types(trainer_for(model):lowered(batch, mode or "predict"), function(op)
    return op.communicates
  end)
end

local function count(lowered, wanted)
  return #types(lowered, function(op)
    return op.type == wanted
  end)
end

local function rows(n)
  return { x = ms.randn({ n, 4, 6 }, { seed = 1 }) }
end

local function partial_product(x)
  return ms.matmul(x, ms.param("w", { 6, 6 }, { placement = { tp = ms.split(1) } }))
end

t.test("a conversion is shared by its readers", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function model(batch)
    local y = partial_product(batch.x)
    return nil, { out = y * ms.sigmoid(y) + ms.tanh(y) }
  end
  t.equal(collectives(model, rows(3)), { "all_reduce" })
end)

t.test("consecutive conversions merge", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function model(batch)
    local y = ms.place(ms.place(partial_product(batch.x), { tp = "replicated" }), { tp = ms.split(2) })
    return nil, { out = ms.place(ms.tanh(y), { tp = ms.split(3) }):exp() }
  end
  t.equal(collectives(model, rows(3)), { "reduce_scatter", "all_to_all", "all_gather" })
end)

t.test("when splits conflict the activation moves, not the parameter", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function model(batch)
    local x = ms.tanh(ms.place(batch.x, { tp = ms.split(2) }))
    return nil, { out = ms.matmul(x, ms.param("w", { 6, 10 }, { placement = { tp = ms.split(2) } })):sum() }
  end
  local ops = trainer_for(model):lowered(rows(3), "predict").ops
  for _, op in ipairs(ops) do
    if op.type == "matmul" then
      return t.equal({ op.inputs[1].shape, op.inputs[2].shape }, { { 3, 4, 6 }, { 6, 5 } })
    end
  end
  error("no matmul")
end)

t.test("a replicated parameter's gradient waits for the optimizer to sum it over tp", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function model(batch)
    local gain = ms.exp(ms.param("gain", { 6 }))
    return (ms.place(batch.x, { tp = ms.split(2) }) * gain):square():sum()
  end
  local lowered = trainer_for(model, 1):lowered(rows(3), "step")
  assert(lowered.sums_copies)
  t.equal(
    types(lowered, function(op)
      return op.communicates and op.phase == "microbatch"
    end),
    {}
  )
end)

t.test("an op that has to gather says so once, with its line", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function model(batch)
    local x = ms.place(batch.x * ms.param("gain", { 6 }), { tp = ms.split(3) })
    for _ = 1, 2 do
      x = ms.place(ms.layer_norm(x), { tp = ms.split(3) })
    end
    return x:sum()
  end
  local warnings = trainer_for(model):lowered(rows(3), "step").warnings
  t.equal(#warnings, 1)
  assert(warnings[1]:find "lowering_test.lua:%d+: layer_norm", warnings[1])
end)

t.test("the batch cannot be split over tp too", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local trainer = trainer_for(function(batch)
    return (ms.place(batch.x, { tp = ms.split(1) }) * ms.param("gain", { 6 })):sum()
  end, 1)
  t.fails(function()
    trainer:step(rows(4))
  end, "is the batch")
end)

t.test("a split that would land on the batch's axis is gathered", { ranks = 4 }, function()
  ms.init { tp = 2 }
  local trainer = trainer_for(function(batch)
    local x = ms.place(batch.x * ms.param("gain", { 6 }, { init = 2 }), { tp = ms.split(2) })
    return x:reshape({ -1, 6 }):square():sum()
  end)
  local squares = rows(1).x:square()
  t.close(trainer:step(rows(1)).loss, 4 * squares:sum():item())
  t.close(trainer:grad "gain", 4 * squares:sum { 1, 2 })
end)

t.test("noise is drawn for a microbatch, not for the whole batch", function()
  local function model(batch)
    return (batch.x * ms.param("gain", { 6 }) + 0.1 * ms.randn(batch.x.shape)):square():mean()
  end
  local shapes = {}
  for _, op in ipairs(trainer_for(model, 2):lowered(rows(64), "step").ops) do
    shapes[#shapes + 1] = op.type == "random_normal" and op.outputs[1].shape or nil
  end
  t.equal(shapes, { { 2, 4, 6 } })
end)

t.test("a loss that is not linear in a batch sum is refused at its line, under microbatches only", function()
  local line
  local function model(batch)
    local mean = (batch.x * ms.param("gain", { 6 }, { init = 1 })):square():mean()
    local loss = ms.sqrt(mean)
    line = debug.getinfo(1, "l").currentline - 1
    return loss
  end
  local expected = math.sqrt(rows(4).x:square():mean():item())
  t.close(trainer_for(model):step(rows(4)).loss, expected, { rtol = 1e-6 })
  t.close(trainer_for(model, 2):evaluate(rows(4)).loss, expected, { rtol = 1e-6 })
  t.fails(function()
    trainer_for(model, 2):step(rows(4))
  end, ("lowering_test.lua:%d: sqrt"):format(line), "micro_batch_size")
end)

t.test("batch normalisation works over dp, and is refused under microbatches", { ranks = { 1, 3 } }, function()
  local function model(batch)
    local x = batch.x * ms.param("gain", { 6 }, { init = 2 })
    return (x - x:mean(1, { keepdim = true })):square():mean()
  end
  local x = rows(7).x
  local variance = (x - x:mean(1, { keepdim = true })):square()
  local trainer = trainer_for(model)
  t.close(trainer:step(rows(7)).loss, 4 * variance:mean():item(), { rtol = 1e-5 })
  t.close(trainer:grad "gain", variance:mean { 1, 2 } * (4 / 6), { rtol = 1e-5 })
  t.fails(function()
    trainer_for(model, 1):step(rows(7))
  end, "whole batch")
end)

local function gpt(layers)
  return ms.models.gpt { layers = layers, heads = 2, width = 16, context = 8, vocabulary = 101, dropout = 0 }
end

local function tokens(n)
  local ids = ms.randint({ n, 8 }, { high = 101, seed = 1 })
  return { tokens = ids, labels = ids }
end

local function gpt_step(layers, batch_size)
  return trainer_for(gpt(layers), 2):lowered(tokens(batch_size), "step")
end

t.test("biases, residuals, accumulation, GELU and the loss's gradient are fused", function()
  local one, three = gpt_step(1, 4), gpt_step(3, 4)
  t.equal(count(three, "add"), count(one, "add"))
  t.equal(count(three, "accumulate"), count(one, "accumulate"))
  t.equal({ count(three, "gelu"), count(three, "gelu_grad"), count(three, "matmul_gelu") }, { 0, 0, 3 })
  t.equal({ count(one, "cross_entropy"), count(one, "cross_entropy_with_grad") }, { 0, 1 })
end)

t.test("activation memory follows the microbatch, not the batch", function()
  local small, large = gpt_step(2, 4), gpt_step(2, 64)
  local per_row = 8 * 4 * 8 -- two feeds and the count's temporaries, of 8 tokens at 8 bytes
  assert(large.arena_bytes - small.arena_bytes <= 60 * per_row, large.arena_bytes - small.arena_bytes)
end)

t.test("a chain of element-wise ops runs in place", function()
  local function model(batch)
    local x = batch.x
    for _ = 1, 20 do
      x = ms.tanh(x * 2)
    end
    return nil, { x = x }
  end
  local bytes = trainer_for(model):lowered(rows(1000), "predict").arena_bytes
  assert(bytes < 1.1 * 1000 * 4 * 6 * 4, bytes)
end)
