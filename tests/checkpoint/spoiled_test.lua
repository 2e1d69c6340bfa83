-- A run that ends without an error has trained, and no spoiled model is saved.
local launch = require "tests.checkpoint.launch"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local SIZES = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 5 --global-batch-size 2 "

local function regression(options)
  function options.model(b)
    return ms.mse_loss(ms.nn.linear("line", b.x, 1, { init = 1 }):cast "float32", b.y)
  end
  options.optimizer = options.optimizer or ms.optim.sgd { lr = 0.01 }
  return ms.Trainer(options)
end

local function rows(bad_row, value)
  local y = {}
  for row = 1, 12 do
    y[row] = { row == bad_row and value or 0.5 }
  end
  return { x = ms.ones { 12, 2 }, y = ms.tensor(y) }
end

t.test("an overflow of the dynamic scale costs no step", { ranks = { 1, 2 } }, function()
  local flags = SIZES .. "--fp16 --train-iters 4 --pp " .. ms.world_size()
  local paths = { DIR = support.folder() }
  local steps, drawn = launch(flags .. " --save DIR", paths)
  local source <close> = ms.checkpoint.open(paths.DIR)
  t.equal({ source.state.optimizer.updates, drawn[4] }, { 4, { 6, 2 } })
  local safe = launch(flags .. " --loss-scale 256")
  for step = 1, 4 do -- the same batches and dropout masks
    t.close(steps[step].loss, safe[step].loss, { rtol = 1e-3 })
  end
end)

t.test("one batch that overflows at every scale leaves the scale, and a run of them is an error", function()
  local trainer <close> = ms.Trainer {
    model = function(b)
      return ms.sqrt(b.x * ms.param("w", { 1 }, { init = 1 })):mean()
    end,
    optimizer = ms.optim.sgd { lr = 0.01, max_skips = 2 },
    loss_scale = { initial = 1024, minimum = 0.1 },
  }
  local function step(x)
    return trainer:step({ x = ms.tensor { { x } } }, { retry = true })
  end
  t.equal({ step(0).skipped, step(1).loss_scale }, { true, 1024 })
  t.fails(function()
    for _ = 1, 4 do
      step(0)
    end
  end, "updates in a row were skipped")
end)

t.test("a run that diverges fails, and its last good save stays", { ranks = { 1, 2 } }, function()
  for lr, reason in pairs { [1e38] = "is not finite", [3e18] = "a loss that is not finite" } do
    local dir, trainer <close> = support.folder(), regression {}
    local plan = { steps = 9, batch_size = 4, save = dir, save_interval = 1, keep = 1 }
    function plan.after_step(step)
      trainer:set { lr = step == 2 and lr or 0.01 }
    end
    t.fails(function()
      ms.training.run(trainer, { train = ms.data.arrays(rows()) }, plan)
    end, "diverged by step 3", reason, "save-0002-step-2")
    t.equal(#ms.checkpoint.saves(dir), 1)
  end
end)

t.test("so does one whose very last update diverges, with nothing to save", function()
  t.fails(function()
    launch(SIZES .. "--train-iters 1 --lr 1e30 --model llama")
  end, "diverged by step 1")
end)

t.test("weights that are not finite on one rank displace no save", { ranks = 2 }, function()
  ms.init { tp = 2 }
  for _, dtype in ipairs { "float32", "bfloat16", "float16" } do
    local dir, trainer <close> = support.folder(), support.trainer { dtype = dtype }
    support.train(trainer, 1)
    trainer:save(dir)
    local weight = trainer:param("tokens.weight"):totable()
    weight[19][12] = dtype == "float16" and 1e6 or 0 / 0
    trainer:set_param("tokens.weight", ms.tensor(weight))
    t.fails(function()
      trainer:save(dir, { keep = 1 })
    end, "'tokens.weight' is not finite")
    t.equal(#ms.checkpoint.saves(dir), 1)
    assert(trainer:save(support.folder()), "an empty folder takes them, to be looked at")
  end
end)

t.test("a run with no update fails, and is not saved as finished", function()
  local dir, trainer <close> = t.path(), support.trainer()
  local batch = support.batch(0)
  batch.labels = batch.labels * 0 - 100
  support.notices(function()
    t.fails(function()
      ms.training.run(trainer, { train = ms.data.arrays(batch) }, { steps = 2, batch_size = 2, save = dir })
    end, "none of the run's 2 steps updated the model", "masked")
  end)
  t.equal(ms.checkpoint.saves(dir), {})
end)

t.test("a feed that spoils a step is named, with its row", { ranks = { 1, 2 } }, function()
  for _, dtype in ipairs { "float32", "float16" } do
    local trainer <close> = regression { dtype = dtype }
    local data = ms.data.arrays(rows(7, 0 / 0), { shuffle = false })
    t.fails(function()
      ms.training.run(trainer, { train = data }, { steps = 9, batch_size = 4 })
    end, "step 2 is not finite", "the feed 'y' has NaN in row 3 of the batch", "row 7 of the training data")
  end
  local trainer <close> = regression { optimizer = ms.optim.sgd { max_skips = 2 } }
  local own = rows(ms.rank() == ms.world_size() - 1 and 5, math.huge)
  local batch, row = { x = ms.from_rows(own.x), y = ms.from_rows(own.y) }, 12 * (ms.world_size() - 1) + 5
  t.equal(trainer:step(batch).bad_feed, { name = "y", value = "infinity", row = row })
  t.fails(function()
    trainer:step(batch)
  end, "the feed 'y' has infinity in row " .. row)
end)

t.test("steps at rate 0 say so once, but a warm-up's first does not", function()
  local rates = { 0, 0.1, 0, 0 }
  local trainer <close> = regression {
    optimizer = ms.optim.sgd {
      lr = function(step)
        return rates[step]
      end,
    },
  }
  local said = support.notices(function()
    for _ = 1, 4 do
      trainer:step(rows())
    end
  end)
  t.equal({ said:match "^step (%d) has a learning rate of 0[^\n]*$" }, { "3" })
end)
