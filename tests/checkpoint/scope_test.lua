local ms = require "moonshard"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

-- A hand-built program in a new scope, after its startup program.
local function build(options, width)
  local main, startup, scope, executor = ms.Program(), ms.Program(), ms.Scope(), ms.Executor()
  options.name, options.learning_rate = "lamb", 0.05
  local lamb = ms.optim.DistributedFusedLamb(options)
  local loss
  do
    local _ <close> = ms.program_guard(main, startup)
    local x = main:global_block():create_var { name = "x", shape = { 8, 5 }, dtype = "float32" }
    local half = ms.param("half", { 5, width or 67 }, { dtype = "float16", init = ms.initializers.normal { std = 1 } })
    local hidden = ms.matmul(x:cast "float16", half):cast "float32"
    loss = ms.nn.linear("head", ms.dropout(hidden, 0.2), 1):square():mean()
    lamb:minimize(loss)
  end
  executor:run(startup, { scope = scope })
  local function train(runs)
    local results = {}
    for i = 1, runs do
      local feed = { x = ms.randn({ 8, 5 }, { seed = 10 * main.runs + ms.rank() }) }
      local fetch = { loss, lamb.step, lamb.global_scale }
      results[i] = { executor:run(main, { feed = feed, fetch = fetch, scope = scope }) }
    end
    local state = lamb:state(scope)
    return results, state:param "half", state:moment("half", 1), state:moment("head.weight", 2)
  end
  return scope, train, main
end

t.test("a hand-built program resumes bit for bit, with its DistributedFusedLamb", { ranks = { 1, 2 } }, function()
  local dir, scale = support.folder(), { initial = 2 ^ 24, interval = 3, hysteresis = 2, backoff = 0.125 }
  local scope, train, main = build { loss_scale = scale }
  train(7)
  ms.checkpoint.save_scope(dir, scope, { extra = main.runs })
  local rest = { train(9) }
  assert(rest[1][1][2]:item() > 1 and rest[1][1][2]:item() < 8, "there were no updates, or no skips")
  scope, train, main = build { loss_scale = scale }
  main.runs = ms.checkpoint.load_scope(dir, scope)
  t.equal({ train(9) }, rest)
end)

t.test("a scope opens with its state sharded otherwise", { ranks = 2 }, function()
  local dir, scope, train = support.folder(), build {}
  local saved = { select(2, train(2)) }
  t.contains(ms.checkpoint.save_scope(dir, scope), "save-0001-step-2")
  scope, train = build { nproc_per_node = 1 }
  ms.checkpoint.load_scope(dir, scope)
  t.equal({ select(2, train(0)) }, saved)
end)

t.test("a scope that a save could not hold, or that one does not fit, is refused", { ranks = 2 }, function()
  local dir, scope, train = support.folder(), build { gradient_accumulation_steps = 2 }
  local function save()
    ms.checkpoint.save_scope(dir, scope)
  end
  train(1)
  t.fails(save, "in the middle of summing gradients")
  train(1)
  save()
  t.fails(function()
    ms.checkpoint.load_scope(dir, (build({}, 3)))
  end, "'half' is [5, 67] in the checkpoint, but [5, 3] in the model")
  t.fails(function()
    ms.checkpoint.load_scope(dir, ms.Scope())
  end, "run the startup program")
  scope:var("own"):set_tensor(ms.tensor { ms.rank() })
  t.fails(save, "'own' differs between ranks 0 and 1")
end)
