-- ms.optim.custom, and Muon, which is written with it.
local expected = require "tests.optimizer.muon_expected"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local nn = ms.nn

local function wave(rows, columns, phase)
  local _ <close> = ms.eager()
  local values = {}
  for i = 0, rows * columns - 1 do
    values[i + 1] = 0.5 * math.sin(i * i * 0.37 + phase)
  end
  return ms.tensor(values):reshape { rows, columns }
end

local function model(batch)
  local first = ms.layer "block1"
  local x = ms.tanh(nn.column_linear("up", batch.x, 6, { init = wave(6, 4, 1), bias = false }))
  first:close()
  local second = ms.layer "block2"
  x = nn.row_linear("down", x, 4, { init = wave(4, 6, 2), bias = false })
  second:close()
  local bias = ms.param("head.bias", { 1, 3 }, { init = wave(1, 3, 4) }):reshape { 3 }
  return 20 * ms.mse_loss(nn.linear("head", x, 3, { init = wave(3, 4, 3), bias = bias }), batch.y)
end

local function batch_of(step)
  return { x = wave(8, 4, 10 + step), y = wave(8, 3, 20 + step) }
end

local function train(optimizer, options)
  options = options or {}
  options.model, options.optimizer, options.micro_batch_size = model, optimizer, 3
  local trainer = ms.Trainer(options)
  for step = 1, 4 do
    trainer:step(batch_of(step))
  end
  return trainer
end

local function check_muon(layouts)
  for _, layout in ipairs(layouts) do
    ms.init(layout)
    local trainer <close> = train(ms.optim.muon { lr = 0.02, weight_decay = 0.1, clip = 0.5 })
    for name, values in ms.sorted_pairs(expected) do
      t.close(trainer:param(name):reshape { -1 }, values, { atol = 2e-6 }, name)
    end
  end
end

t.test("Muon matches PyTorch's in float64", function()
  check_muon { {} }
end)

t.test("Muon is right on split weights, on stages and on replicas", { ranks = 2 }, function()
  check_muon { { tp = 2 }, { pp = 2 }, {} }
end)

t.test("Muon is right on uneven slices, and on all axes together", { ranks = 4, slow = true }, function()
  check_muon { { tp = 4 }, { tp = 2, pp = 2 }, { tp = 2 } }
end)

local function momentum(options)
  options.moments = 1
  function options.update(p)
    local velocity = 0.9 * p.moment1 + p.grad + p.weight_decay * p.weight
    return p.weight - p.lr * velocity, velocity
  end
  return ms.optim.custom("momentum", options)
end

t.test("a rule gets schedules, multipliers, clipping, the loss scale and master weights", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function options(more)
    more.weight_decay, more.clip, more.lr_mult = 0.1, 0.5, 3
    function more.lr(step)
      return 1e-3 / step
    end
    function more.scale_lr_cond(name)
      return name:find "head"
    end
    return more
  end
  for _, dtype in ipairs { "float32", "float16" } do
    local own <close> = train(momentum(options {}), { dtype = dtype, loss_scale = 64 })
    local built_in <close> = train(ms.optim.sgd(options { momentum = 0.9 }), { dtype = dtype, loss_scale = 64 })
    for _, param in ipairs(own:params()) do
      t.close(own:param(param.name), built_in:param(param.name), { atol = 2e-7 }, param.name)
    end
  end
end)

t.test("a rule does not run in a step that is skipped, or does not update", function()
  local trainer <close> = train(momentum { lr = 0.1 })
  local before, spoiled = support.state(trainer), batch_of(1)
  trainer:step(batch_of(1), { update = false })
  spoiled.y = spoiled.y * math.huge
  t.equal(trainer:step(spoiled).skipped, true)
  t.equal(support.state(trainer)["head.weight"], before["head.weight"])
end)

t.test("Muon resumes bit-exactly in bfloat16, and its save names it", { ranks = 2 }, function()
  ms.init { pp = 2 }
  local function new(optimizer)
    return support.trainer { optimizer = optimizer or ms.optim.muon { lr = 1e-2 }, dtype = "bfloat16" }
  end
  local whole <close> = new()
  local resumed <close>, folder = new(), support.folder()
  support.train(whole, 2)
  whole:save(folder)
  resumed:load(folder)
  t.equal(support.train(resumed, 4), support.train(whole, 4))
  t.equal(support.state(resumed), support.state(whole))
  t.fails(function()
    new(ms.optim.adamw {}):load(folder)
  end, "was trained with muon")
end)

t.test("a wrong rule is an error that says what it should give", { ranks = 2 }, function()
  local function refused(update, options, ...)
    t.fails(function()
      train(ms.optim.custom("mine", { update = update }), options)
    end, ...)
  end
  refused(function() end, {}, "mine: the rule must return the new weight of 'block1.up.weight'")
  refused(function(p)
    return p.grad:sum(1)
  end, {}, "gives [4] as the weight", "[6, 4]")
  refused(function(p)
    return p.weight, p.grad
  end, {}, "gives a moment1, but moments = 0")
  refused(function(p)
    return p.weight - ms.rank() * p.grad
  end, {}, "every rank must have the same rule")
  refused(print, { shard_optimizer = true }, "can only be sharded with the parameters")
end)

t.test("Muon's flags mean what Megatron's do", function()
  local by_flags = require "tests.optimizer.megatron_muon_expected"
  local common = "--optimizer muon --lr 0.02 --lr-decay-style constant --weight-decay 0.1 --clip-grad 0.5 "
  for flags, weights in ms.sorted_pairs(by_flags) do
    local words = require("tests.models.support").words(common .. flags)
    local trainer <close> = train(ms.training.optimizer(ms.training.parse(words)))
    t.close(trainer:param("block1.up.weight"):reshape { -1 }, weights, { atol = 2e-5 }, flags)
  end
end)
