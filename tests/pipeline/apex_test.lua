-- Checks from Apex's transformer tests, with its sizes, for which the other tests have no counterpart.
local ms = require "moonshard"
local support = require "tests.pipeline.support"
local t = require "tests.support"

t.test("the groups of a mesh with three axes are Megatron's", { ranks = 8, slow = true }, function()
  local mesh, rank = ms.init { tp = 2, pp = 2 }, ms.rank()
  local groups = {
    tp = { { 0, 1 }, { 2, 3 }, { 4, 5 }, { 6, 7 } },
    dp = { { 0, 2 }, { 1, 3 }, { 4, 6 }, { 5, 7 } },
    pp = { { 0, 4 }, { 1, 5 }, { 2, 6 }, { 3, 7 } },
    model = { { 0, 1, 4, 5 }, { 2, 3, 6, 7 } },
  }
  for axis, lists in ms.sorted_pairs(groups) do
    local group = mesh[axis]
    local members = ms.all_gather(ms.tensor({ rank }, "int64"), { group = group })
    for _, list in ipairs(lists) do
      for i, member in ipairs(list) do
        if member == rank then
          t.equal({ group.ranks, group.rank, group.source, members }, { list, i - 1, list[1], list }, axis)
        end
      end
    end
  end
end)

t.test("cross-entropy over a split vocabulary holds at a logit scale of 1000", { ranks = 4 }, function()
  local shape = { 13, 17, 11 * 4 }
  local logits = ms.rand(shape, { low = -1000, high = 1000, seed = 1 })
  local function model(batch)
    local own = ms.param("logits", shape, { init = logits, placement = { tp = ms.split(3) } })
    return ms.cross_entropy(own, batch.labels)
  end
  local batch = support.whole { labels = ms.randint({ 13, 17 }, { high = shape[3], seed = 2 }) }
  local function run(tp)
    ms.init { tp = tp }
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {} }
    local loss = trainer:step(batch, { update = false }).loss
    t.equal(trainer:param "logits", logits)
    return { loss, trainer:grad "logits" }
  end
  t.close(run(4), run(1), { rtol = 1.3e-6, atol = 1e-6 })
end)

local WIDTH, LAYERS = 32, 8

local function chain(batch)
  local x = batch.x
  for i = 1, LAYERS do
    local _ <close> = ms.layer("layer" .. i)
    local weight = ms.param("weight", { WIDTH, WIDTH }, { init = i / 1024 })
    x = ms.matmul(x, weight) + ms.param("bias", { WIDTH }, { init = 1 })
  end
  return x:mean()
end

t.test("every schedule gives a chain of constant layers its worked loss and gradients", { ranks = 4 }, function()
  ms.init { pp = 4 }
  -- All elements of an activation are equal, and so are those of a gradient.
  local x, gradients, upstream = { [0] = 1 }, {}, 1 / WIDTH
  for i = 1, LAYERS do
    x[i] = WIDTH * i / 1024 * x[i - 1] + 1
  end
  for i = LAYERS, 1, -1 do
    gradients[("layer%d.bias"):format(i)], gradients[("layer%d.weight"):format(i)] = upstream, upstream * x[i - 1]
    upstream = WIDTH * i / 1024 * upstream
  end
  local batch = { x = ms.ones { 16, WIDTH } }
  local common = { model = chain, optimizer = ms.optim.sgd {}, micro_batch_size = 2 }
  for _, options in ipairs(support.each_schedule(common)) do
    local trainer <close> = ms.Trainer(options)
    t.close({ trainer:evaluate(batch).loss, trainer:step(batch).loss }, { x[LAYERS], x[LAYERS] }, { rtol = 1.3e-6 })
    for name, expected in ms.sorted_pairs(gradients) do
      local gradient = trainer:grad(name)
      t.close({ gradient:min(), gradient:max() }, { expected, expected }, { rtol = 1.3e-6 }, name)
    end
  end
end)
