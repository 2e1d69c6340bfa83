-- A model sees the present value of what it reads.
-- luacheck: globals weight helper unrelated
local ms = require "moonshard"
local t = require "tests.support"

local BATCH = { x = ms.ones { 2, 1 } }

local function base(batch)
  return (batch.x * ms.param("w", { 1 }, { init = 1 })):mean()
end

t.test("globals, upvalues, fields and redefined functions are read anew", { ranks = { 1, 2 } }, function()
  local factor, config, key = 1, { inner = { 1 } }, "ex" .. "tra" ---@type number, table<string, any>, string
  weight, helper = nil, function(x)
    return x
  end
  local trainer = ms.Trainer {
    model = function(batch)
      return helper(base(batch)) * (weight or 1) * factor * config.inner[1] * (config[key] or 1)
    end,
  }
  local changes = {
    function() weight = 2 end,
    function() factor = 3 end,
    function() config.inner[1] = 5 end,
    function() config[key] = 7 end,
    function() helper = function(x) return x * (unrelated or 11) end end,
    function() unrelated = 13 end,
    function() weight, unrelated = nil, nil end,
  }
  local losses = { trainer:evaluate(BATCH).loss }
  for i, change in ipairs(changes) do
    change()
    losses[i + 1] = trainer:evaluate(BATCH).loss
  end
  t.equal(losses, { 1, 2, 6, 30, 210, 2310, 2730, 1155 })
end)

t.test("a value that changes trains as a feed does, and keeps every state", { ranks = 2 }, function()
  local beta
  local function train(as_feed)
    local trainer <close> = ms.Trainer {
      optimizer = ms.optim.adamw { lr = 0.1 },
      model = function(batch)
        local before, keep = ms.state("sum", { 2, 1 })
        local y = before + batch.x * ms.param("w", { 1 }, { init = 1 })
        keep(y)
        return (y * y):mean() * (as_feed and batch.beta or beta)
      end,
    }
    local losses = {}
    for step = 1, 6 do
      beta = 2 ^ (step // 2)
      losses[step] = trainer:step({ x = BATCH.x, beta = as_feed and beta or nil }).loss
    end
    return { losses, trainer:param "w", trainer:state "sum" }
  end
  t.close(train(false), train(true))
end)

t.test("an idle change on one rank shifts no random stream, and soon costs nothing", { ranks = 2 }, function()
  local function run(logs)
    ms.init { seed = 3 }
    local job = { scale = 2, calls = 0, history = {} }
    local trainer <close> = ms.Trainer {
      optimizer = ms.optim.sgd { lr = 0.1 },
      model = function(batch)
        job.calls = job.calls + 1
        return base(batch) * job.scale * math.random()
      end,
    }
    local seen = {}
    for step = 1, 12 do
      seen[step] = { trainer:step(BATCH).loss, math.random() }
      job.history[step] = logs and step or nil
      unrelated = step
    end
    unrelated = nil
    return seen, job.calls
  end
  local alone, calls = run(false)
  local logged, more_calls = run(ms.rank() == 0)
  t.equal({ logged, calls }, { alone, 1 })
  assert(more_calls <= 5, more_calls)
end)

t.test("a change on one rank, or of a shape, is an error that leaves the Trainer whole", { ranks = 2 }, function()
  ms.init { deadline = 20 }
  local width, beta = 1, 1
  local trainer = ms.Trainer {
    model = function(batch)
      return (batch.x * ms.param("w", { width }, { init = 1 })):mean() * beta
    end,
  }
  local function evaluate()
    return trainer:evaluate(BATCH).loss
  end
  evaluate()
  beta = 1 + ms.rank()
  t.fails(evaluate, "every rank")
  beta, width = 1, 2
  t.fails(evaluate, "param 'w' exists as", "has changed", "set_model")
  width = 1
  t.equal(evaluate(), 1)
end)
