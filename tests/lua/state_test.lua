-- ms.state: what a model carries from batch to batch.
local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local WIDTH = 4

-- Each layer keeps a running sum of its input, and passes that on.
local function summing(batch)
  local x = batch.x
  for i = 1, 2 do
    local _ <close> = ms.layer("block" .. i)
    local sum, keep = ms.state("sum", x.shape, { placement = { tp = ms.split(2) } })
    x = sum + x * ms.param("gain", { WIDTH }, { init = 1 })
    keep(x)
  end
  local picked = batch.ids and ms.embedding(ms.param("table", { 2, WIDTH }, { init = 0 }), batch.ids) or 0
  return ms.mse_loss(x + picked, 0), { y = x }
end

local function rows(count)
  return ms.arange(count * WIDTH, { dtype = "float32" }):reshape { count, WIDTH }
end

local function trainer_of(options)
  options = options or {}
  options.model, options.optimizer = options.model or summing, ms.optim.sgd { lr = 0 }
  return ms.Trainer(options)
end

-- After n batches of x, the first sum is n x and the second n (n + 1) / 2 x.
local function expect(trainer, n, x)
  t.equal(trainer:state "block1.sum", x * n)
  t.equal(trainer:state "block2.sum", x * (n * (n + 1) // 2))
end

local LAYOUTS = { { {} }, { {}, { tp = 2 }, { pp = 2 } }, [4] = { { tp = 2 }, { pp = 2 }, { tp = 2, pp = 2 } } }

local function on_every_layout()
  local x, layouts, folder = rows(5), LAYOUTS[ms.world_size()], support.folder()
  for _, layout in ipairs(layouts) do
    ms.init(layout)
    local trainer <close> = trainer_of { micro_batch_size = 2 }
    if ms.checkpoint.exists(folder) then
      trainer:load(folder)
    end
    for _ = 1, 2 do
      trainer:step { x = x }
    end
    expect(trainer, trainer.steps, x)
    trainer:save(folder)
  end
  t.equal(ms.checkpoint.open(folder).steps, 2 * #layouts)
end

t.test("state follows its rows, and a save opens on another layout", { ranks = { 1, 2 } }, on_every_layout)

t.test("state is split over tp, pp and dp together", { ranks = 4, slow = true }, on_every_layout)

t.test("evaluation has a state of its own, and predict has none unless it has a cache", function()
  local trainer <close>, x = trainer_of(), rows(2)
  trainer:step { x = x }
  local first = trainer:evaluate({ x = x }).loss
  t.close(first, x:square():mean():item())
  t.close(trainer:evaluate({ x = x }).loss, 9 * first)
  trainer:reset_state "evaluate"
  t.close(trainer:evaluate({ x = x }).loss, first)
  local cache <close> = trainer:cache(1)
  for _, factor in ipairs { 1, 3 } do
    t.equal(trainer:predict({ x = x }).y, x)
    t.equal(trainer:predict({ x = x }, { cache = cache }).y, x * factor)
  end
  expect(trainer, 1, x)
end)

t.test("a step that fails, overflows or does not update leaves the state alone", { ranks = { 1, 2 } }, function()
  local trainer <close>, x = trainer_of(), rows(2)
  local function batch(input, id)
    return { x = input, ids = ms.tensor({ 0, id }, "int64") }
  end
  trainer:step(batch(x, 1))
  trainer:step(batch(x, 1), { update = false })
  t.fails(function()
    trainer:step(batch(x, 7))
  end, "7 is outside 0 to 1")
  t.equal(trainer:step(batch(x * math.huge, 1)).skipped, true)
  expect(trainer, 1, x)
end)

t.test("other rows start at zero, and a state can be set, reset and kept through set_model", { ranks = 2 }, function()
  local trainer <close>, x = trainer_of(), rows(3)
  trainer:step { x = rows(4) }
  trainer:step { x = x }
  expect(trainer, 1, x)
  t.equal(trainer:states()[2], { name = "block2.sum", shape = { 3, WIDTH }, dtype = "float32" })
  trainer:set_state("block1.sum", 2 * x)
  trainer:set_state("block2.sum", 3 * x)
  trainer:set_model(function(batch)
    return summing(batch)
  end)
  trainer:step { x = x }
  expect(trainer, 3, x)
  trainer:reset_state()
  local own = { x = ms.from_rows(ms.rank() == 0 and x:rows(1, 0) or x) }
  trainer:step(own)
  trainer:step(own)
  expect(trainer, 2, x)
end)

t.test("a load replaces the state, and one of weights only keeps it", function()
  local trainer <close>, x, folder = trainer_of(), rows(2), support.folder()
  trainer:step { x = x }
  trainer:save(folder)
  trainer:step { x = x }
  trainer:load(folder, { weights_only = true })
  expect(trainer, 2, x)
  trainer:load(folder)
  expect(trainer, 1, x)
  local other <close> = trainer_of()
  other:load(folder)
  other:step { x = rows(3) }
  expect(other, 1, rows(3))
end)

t.test("mistakes with state name it", { ranks = 2 }, function()
  ms.init { pp = 2 }
  local function refused(misuse, ...)
    local trainer <close> = trainer_of {
      model = function(batch)
        ms.layer("first"):close()
        local state, keep = ms.state("h", batch.x.shape)
        local y = batch.x * ms.param("gain", { WIDTH }, { init = 1 }) + state
        misuse(y, keep)
        ms.layer("last"):close()
        return ms.mse_loss(y, 0)
      end,
    }
    t.fails(function()
      trainer:step { x = rows(2) }
    end, ...)
  end
  refused(function() end, "state 'h' gets no next value")
  refused(function(y, keep)
    keep(y:sum(2))
  end, "state 'h' is [2, 4], but its next value is [2]")
  refused(function(y, keep)
    keep(y)
    keep(y)
  end, "one next value")
  refused(function()
    ms.state("g", { 3, WIDTH })
  end, "state 'g'", "the batch, which has 2 rows")
  refused(function(y, keep)
    local _ <close> = ms.layer("second", { stage = 1 })
    keep(y)
  end, "read on pipeline rank 0", "one ms.layer")
end)
