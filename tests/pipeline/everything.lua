-- Trains with every feature at once, and prints each step's loss and gradient norm as a Lua table.
-- Arguments: the device, tp, pp, the count of steps, and the schedules, each with "+fsdp" to shard the parameters.
-- Any layout must print what one rank does.
local ms = require "moonshard"
local support = require "tests.pipeline.support"
local nn = ms.nn

local WIDTH, VOCABULARY = 16, support.VOCABULARY
local mesh = ms.init { device = arg[1], tp = tonumber(arg[2]), pp = tonumber(arg[3]), seed = 3, attention = "plain" }
assert(ms.device() == arg[1])

-- A user's own layer. Under sequence parallelism its vector meets only a rank's own positions.
local function scale(name, x)
  return x * ms.param(name, { WIDTH }, { init = ms.initializers.uniform { low = 0.5, high = 1.5 } })
end

local function model(batch)
  local init = ms.initializers.normal { std = 0.2 }
  local x = nn.vocab_embedding("tokens", batch.tokens, VOCABULARY, WIDTH, { init = init })
  x = ms.dropout(x + ms.param("positions", { support.LENGTH, WIDTH }), 0.1)
  for i = 1, 4 do
    local _ <close> = ms.layer("block" .. i)
    local mixed = nn.attention("attn", nn.layer_norm("norm1", x), 2, { causal = true, dropout = 0.1 })
    x = x + ms.dropout(scale("gain1", mixed), 0.1)
    x = x + ms.dropout(nn.mlp("mlp", scale("gain2", nn.layer_norm("norm2", x)), 2 * WIDTH), 0.1)
  end
  local tied = { weight = ms.get_param "tokens.weight", bias = false }
  return ms.cross_entropy(nn.column_linear("head", nn.layer_norm("norm", x), VOCABULARY, tied), batch.labels)
end

local function check_split(trainer, batch)
  local products = 0
  for _, op in ipairs(trainer:lowered(batch).ops) do
    if op.type == "mul" and op.role & 1 == 0 and (op.scope or ""):find "^block" then
      assert(op.inputs[1].shape[2] < support.LENGTH, "a gain is applied to the whole sequence")
      products = products + 1
    end
  end
  assert(products > 0)
end

local function train(name)
  local parallel, schedule, sharded = ms.world_size() > 1, name:match "^[^+]+", name:find "+fsdp$" ~= nil
  local trainer <close> = ms.Trainer {
    model = model,
    optimizer = ms.optim.lamb { lr = 0.01, weight_decay = 0.1, clip = 0.5 },
    micro_batch_size = parallel and 2 or nil,
    schedule = schedule,
    chunks = support.CHUNKS[schedule],
    sequence_parallel = parallel,
    recompute = parallel and (schedule:find "^zb" and "selective" or "full") or nil,
    shard_optimizer = parallel,
    shard_parameters = sharded,
  }
  local rampup, steps = ms.schedules.batch_rampup { start = 3, increment = 5, samples = 12, size = 13 }, {}
  for step = 1, tonumber(arg[4]) do
    local result = trainer:step(support.tokens(rampup(step, trainer.samples), step % 3))
    steps[step] = ("{ loss = %q, grad_norm = %q, samples = %d }"):format(result.loss, result.grad_norm, trainer.samples)
  end
  if not sharded then
    support.check_copies(trainer)
  end
  if mesh.tp.size > 1 then
    check_split(trainer, trainer.last_batch)
  end
  return "{ " .. table.concat(steps, ", ") .. " },"
end

ms.print "return {"
for i = 5, #arg do
  ms.print(train(arg[i]))
end
ms.print "}"
