-- Gradients that a model takes itself, and those that come from outside it.
local ms = require "moonshard"
local mesh = require "moonshard.mesh"
local t = require "tests.support"
local nn = ms.nn

local ROWS = 7

local function batch_of(step)
  local x, y = ms.randn({ ROWS, 3 }, { seed = step }), ms.randn({ ROWS, 4 }, { seed = step + 50 })
  return { x = x, y = y, labels = ms.randint({ ROWS }, { high = 4, seed = step }) }
end

local function network(x)
  local h = nn.linear("in", x, 6)
  for i, activation in ipairs { ms.tanh, ms.gelu } do
    local _ <close> = ms.layer("block" .. i)
    local normed = (i == 1 and nn.layer_norm or nn.rms_norm)("norm", h)
    h = h + nn.row_linear("down", activation(nn.column_linear("up", normed, 5)), 6)
  end
  return nn.linear("out", h, 4)
end

local MODELS = {}

function MODELS.residual(batch)
  local u = network(batch.x)
  local slope = ms.gradients(u:sum(), { batch.x })[1]
  local bend = ms.gradients(slope:slice(2, 1, 1):sum(), { batch.x })[1]
  return (bend + slope * u:mean(2, { keepdim = true })):square():mean(), { out = bend }
end

function MODELS.penalty(batch)
  local loss = ms.cross_entropy(network(batch.x), batch.labels, { label_smoothing = 0.1 })
  local slope = ms.gradients(loss, { batch.x })[1]
  return loss + 5 * slope:square():sum(), { out = slope }
end

function MODELS.forces(batch)
  local x = batch.x
  for i = 1, 2 do
    local _ <close> = ms.layer("block" .. i)
    local energy = ms.softmax(nn.column_linear("up", x, 6)):square():sum()
    x = x - ms.gradients(energy, { x })[1]
  end
  return ms.mse_loss(nn.linear("out", x, 4), batch.y), { out = x }
end

local function outcome(options, step_options)
  options.optimizer = ms.optim.sgd { lr = 0.1 }
  local trainer <close> = ms.Trainer(options)
  local batch = batch_of(1)
  local seen = { out = trainer:predict(batch).out:totable() }
  seen.loss = trainer:step(batch, step_options and step_options(trainer, seen.out)).loss
  for _, param in ipairs(trainer:params()) do
    seen[param.name] = trainer.optimizer:has(param.name) and trainer:grad(param.name):totable() or nil
  end
  seen.after = not step_options and trainer:evaluate(batch).loss or nil
  return seen
end

local function on_one_rank(...)
  local _ <close> = mesh.alone()
  return outcome(...)
end

local LAYOUTS = {
  { {}, {} },
  { {}, { micro_batch_size = 3, recompute = "full", shard_parameters = true } },
  { {}, { micro_batch_size = 2, reproducible = true } },
  { { tp = 2 }, { recompute = "selective" } },
  { { pp = 2 }, { micro_batch_size = 2 } },
  { { pp = 2 }, { micro_batch_size = 2, schedule = "zb-h1", recompute = "full" } },
}

local function each_layout(layouts, model, check)
  for i, layout in ipairs(layouts) do
    ms.init(layout[1])
    local options = { model = model }
    for key, value in pairs(layout[2]) do
      options[key] = value
    end
    check(options, "layout " .. i)
  end
end

local function check_models(layouts)
  for name, model in pairs(MODELS) do
    each_layout(layouts, model, function(options, label)
      t.close(outcome(options), on_one_rank { model = model }, { rtol = 1e-3, atol = 1e-4 }, name .. ", " .. label)
    end)
  end
end

t.test("a model's own gradients are the same on every layout", { ranks = 2 }, function()
  check_models(LAYOUTS)
end)

t.test("and with tp, dp and pp together", { ranks = 8, slow = true }, function()
  check_models { { { tp = 2, pp = 2 }, { micro_batch_size = 2, recompute = "full", shard_optimizer = true } } }
end)

t.test("a loss on a third derivative has the gradient that calculus gives", function()
  local trainer <close> = ms.Trainer {
    model = function(batch)
      local u = ms.sin(ms.param("w", {}, { init = 1.5 }) * batch.x)
      for _ = 1, 3 do
        u = ms.gradients(u:sum(), { batch.x })[1]
      end
      return u:sum()
    end,
    optimizer = ms.optim.sgd {},
  }
  local w, x = 1.5, 0.5
  t.close(trainer:step({ x = ms.tensor { x } }).loss, -w ^ 3 * math.cos(w * x))
  t.close(trainer:grad("w"):item(), -3 * w ^ 2 * math.cos(w * x) + w ^ 3 * x * math.sin(w * x))
end)

t.test("a derivative that vanishes is zeros, and one that is missing or misdirected is an error", function()
  local function step(model)
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {} }
    return trainer:step { x = ms.randn({ 2, 3, 4 }, { seed = 1 }) }
  end
  local result = step(function(batch)
    local u = ms.relu(nn.linear("in", batch.x, 4)):sum()
    return u, { bend = ms.gradients(ms.gradients(u, { batch.x })[1]:sum(), { batch.x })[1]:abs():sum() }
  end)
  t.equal(result.bend, 0)
  local line = debug.getinfo(1, "l").currentline + 4
  t.fails(function()
    step(function(batch)
      local q = nn.linear("q", batch.x, 4)
      local u = ms.attention(q, q, q, { heads = 1 })
      return ms.gradients(u:sum(), { batch.x })[1]:square():sum()
    end)
  end, "gradients_test.lua:" .. line, "attention", "no second derivative")
  t.fails(function()
    step(function(batch)
      return ms.gradients(nn.linear("in", batch.x, 4):sum(), { batch.x:slice(3, 1, 1) })[1]:sum()
    end)
  end, "not computed from input 1")
  t.fails(function()
    step(function(batch)
      return ms.gradients(nn.linear("in", batch.x, 4), { batch.x })[1]:sum()
    end)
  end, "gradients: the value must be one float", "give its sum")
  local points = ms.ones { 3, 1 }
  t.fails(function()
    step(function()
      return ms.gradients(nn.linear("in", points, 4):sum(), { points })[1]:sum()
    end)
  end, "item 1 of the inputs is a tensor", "as a feed")
  t.fails(function()
    ms.gradients(points:sum(), { points })
  end, "inside a model")
end)

local function without_loss(batch)
  return nil, { out = network(batch.x) }
end

t.test("an output's gradient from outside gives the step of the loss that it comes from", { ranks = 2 }, function()
  each_layout(LAYOUTS, without_loss, function(options, label)
    local got = outcome(options, function(trainer, out)
      local gradient = 2 * (ms.tensor(out) - batch_of(1).y)
      local first, count = trainer:own_rows(ROWS)
      return { gradients = { out = ms.from_rows(gradient:rows(first + 1, first + count)) } }
    end)
    local want = on_one_rank {
      model = function(batch)
        local out = network(batch.x)
        return (out - batch.y):square():sum(), { out = out }
      end,
    }
    want.loss, want.after = 0, nil
    t.close(got, want, { rtol = 1e-3, atol = 1e-4 }, label)
  end)
end)

t.test("on a split grid, each rank gives its block of it, beside a gradient penalty", { ranks = 2 }, function()
  local function model(batch)
    local h = ms.silu(nn.conv("in", batch.x, 3, 3, { padding = 1, padding_mode = "circular" }))
    local out = nn.conv("out", h, 2, 3, { padding = 1 })
    return ms.gradients(out:square():sum(), { batch.x })[1]:square():mean(), { out = out }
  end
  local function gradient_of(feed)
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {} }
    trainer:step({ x = feed(1) }, { gradients = { out = feed(2) } })
    return trainer:grad("in.weight"):totable()
  end
  local function whole(seed)
    return ms.randn({ 2, 2, 7, 4 }, { seed = seed })
  end
  ms.init {}
  local want = gradient_of(whole)
  local rank = ms.init({ cp = 2 }).cp.rank
  local got = gradient_of(function(seed)
    return ms.from_block(whole(seed):slice(3, 1 + 4 * rank, 4 + 3 * rank), { cp = ms.split(3) })
  end)
  t.close(got, want, { rtol = 1e-4, atol = 1e-5 })
end)

t.test("it adds to the model's own loss, and must fit an output", function()
  local trainer <close> = ms.Trainer {
    model = function()
      local w = ms.param("w", { 2 }, { init = 3 })
      return w:square():sum(), { out = 5 * w }
    end,
    optimizer = ms.optim.sgd {},
  }
  t.equal(trainer:step({}, { gradients = { out = ms.unbatched(ms.tensor { 1, -2 }) } }).loss, 18)
  t.equal(trainer:grad "w", { 11, -4 })
  t.fails(function()
    trainer:step({}, { gradients = { otu = ms.ones { 2 } } })
  end, "no such output", "out")
  t.fails(function()
    trainer:step({}, { gradients = { out = ms.ones { 2, 1 } } })
  end, "float32[2]", "float32[2, 1]")
end)
