-- The moving average of the weights: its values, its uses, and its saves.
local ms = require "moonshard"
local t = require "tests.support"
local nn = ms.nn

local DECAY = 0.75

local function model(batch)
  local h = batch.x:cast(ms.compute_dtype()) * ms.param("frozen", { 4 }, { init = 2, trainable = false })
  for i = 1, 2 do
    local _ <close> = ms.layer("block" .. i)
    h = h + nn.row_linear("down", ms.swiglu(nn.column_linear("gate", h, 8), nn.column_linear("up", h, 8)), 4)
  end
  return ms.mse_loss(h, batch.y), { y = h }
end

local function batch_of(step)
  return { x = ms.randn({ 8, 4 }, { seed = step }), y = ms.randn({ 8, 4 }, { seed = 50 + step }) }
end

local function trainer_of(options)
  local all = { model = model, optimizer = ms.optim.adamw { lr = 0.05 }, ema = DECAY, micro_batch_size = 2 }
  for key, value in pairs(options or {}) do
    all[key] = value
  end
  return ms.Trainer(all)
end

local function train(trainer, last)
  while trainer.steps < last do
    trainer:step(batch_of(trainer.steps + 1))
  end
end

local function weights_of(trainer)
  local weights = {}
  for _, param in ipairs(trainer:params()) do
    weights[param.name] = trainer:param(param.name):totable()
  end
  return weights
end

-- Where the layout's bits are those of any other.
local EXACT = {
  { {}, { reproducible = true } },
  { {}, { reproducible = true, shard_parameters = true } },
  { { pp = 2 }, { reproducible = true } },
  { {}, { reproducible = true, shard_optimizer = true } },
}

t.test("it weighs each update's weights by its age, and predicts as those weights would", { ranks = 2 }, function()
  for _, layout in ipairs { { { tp = 2 }, {} }, table.unpack(EXACT, 2) } do
    ms.init(layout[1])
    local trainer <close> = trainer_of(layout[2])
    local sums, total = {}, 0
    for step = 1, 4 do
      train(trainer, step)
      trainer:step(batch_of(9), { update = false })
      trainer:averaged():evaluate(batch_of(9))
      total = DECAY * total + 1
      for name in pairs(weights_of(trainer)) do
        sums[name] = DECAY * (sums[name] or 0) + trainer:param(name)
      end
    end
    local plain <close> = ms.Trainer { model = model }
    plain:prepare(batch_of(9))
    for name, sum in pairs(sums) do
      plain:set_param(name, sum / total)
    end
    t.close(weights_of(trainer:averaged()), weights_of(plain))
    t.close(trainer:averaged():predict(batch_of(9)).y, plain:predict(batch_of(9)).y:totable(), { atol = 1e-4 })
    assert(math.abs(trainer:evaluate(batch_of(9)).loss - plain:evaluate(batch_of(9)).loss) > 1e-3)
  end
end)

local function shared_folder()
  local path = t.path()
  return require "moonshard.together"("naming a folder", function()
    return path
  end)[1]
end

t.test("a run that moves through layouts by its saves ends with the same bits", { ranks = 2 }, function()
  for _, dtype in ipairs { "float32", "bfloat16" } do
    local dir, want = shared_folder(), nil
    for stop, layout in ipairs(EXACT) do
      ms.init(layout[1])
      layout[2].dtype = dtype
      local trainer <close> = trainer_of(layout[2])
      if stop == 1 then
        local undisturbed <close> = trainer_of(layout[2])
        train(undisturbed, 2 * #EXACT)
        want = weights_of(undisturbed:averaged())
      else
        trainer:load(dir)
      end
      train(trainer, 2 * stop)
      trainer:save(dir, { async = stop == 2 })
    end
    local resumed <close> = trainer_of { dtype = dtype }
    resumed:load(dir)
    resumed:prepare(batch_of(1))
    t.equal(weights_of(resumed:averaged()), want, dtype)
    resumed:set_model(model)
    t.equal(weights_of(resumed:averaged()), want, dtype .. ", after set_model")
    local reader <close> = ms.Trainer { model = model, dtype = dtype }
    reader:load(dir, { ema = true })
    reader:prepare(batch_of(1))
    t.equal(weights_of(reader), want, dtype .. ", as weights")
  end
end)

t.test("a loaded average predicts before the first step, and then follows the steps", { ranks = 2 }, function()
  for _, layout in ipairs { EXACT[2], EXACT[3] } do
    ms.init(layout[1])
    local dir, inputs = shared_folder(), { x = batch_of(9).x }
    local saved <close> = trainer_of(layout[2])
    local early = saved:averaged()
    t.equal(early:predict(inputs).y, saved:predict(inputs).y:totable(), "before any step")
    train(saved, 3)
    saved:save(dir)
    local resumed <close> = trainer_of(layout[2])
    resumed:load(dir)
    local averaged = resumed:averaged()
    t.equal(averaged:predict(inputs).y, early:predict(inputs).y:totable())
    t.equal(resumed:predict(inputs).y, saved:predict(inputs).y:totable())
    assert((averaged:predict(inputs).y - resumed:predict(inputs).y):abs():max():item() > 1e-3)
    train(saved, 5)
    train(resumed, 5)
    t.equal(averaged:predict(inputs).y, early:predict(inputs).y:totable(), "after more steps")
  end
end)

t.test("it starts from the weights that are set or loaded, is exported, and refuses writes", function()
  local trainer <close> = trainer_of()
  trainer:prepare(batch_of(1))
  trainer:set_param("block1.up.bias", ms.full({ 8 }, 3))
  t.equal(weights_of(trainer:averaged()), weights_of(trainer))
  local dir, file = t.path(), t.path ".safetensors"
  trainer:save(dir)
  train(trainer, 3)
  trainer:averaged():export(file, { format = "safetensors" })
  local exported <close> = ms.checkpoint.open(file)
  t.equal(exported:read "block1.up.bias", trainer:averaged():param("block1.up.bias"):totable())
  t.fails(function()
    trainer:averaged():step(batch_of(1))
  end, "can only be read")
  t.fails(function()
    trainer:load(dir, { ema = true })
  end, "no average")
  trainer:load(dir)
  t.equal(trainer:averaged():param "block1.up.bias", ms.full({ 8 }, 3):totable())
end)

t.test("--ema-decay is kept by a resumed script, whose export is the save's average", { slow = true }, function()
  local dir, export, converted = t.path(), t.path(), t.path()
  local function run(words)
    local result = t.run(words)
    t.equal(result.code, 0, result.stderr)
  end
  local base, text = t.path(), t.file(("the quick brown fox jumps\n"):rep(400), ".txt")
  local function script(line)
    local words = { "run", "--threads", "1" }
    for word in ("%s --data-path %s --seq-length 16"):format(line, text):gmatch "%S+" do
      words[#words + 1] = word
    end
    run(words)
  end
  script("pretrain_gpt --num-layers 1 --hidden-size 16 --num-attention-heads 2 --train-iters 1 --save " .. base)
  local tune = ("finetune --pretrained-checkpoint %s --save %s --load %s --train-iters 6 "):format(base, dir, dir)
  script(tune .. "--exit-interval 3 --ema-decay 0.9")
  script(tune .. "--export " .. export)
  run { "convert", dir, converted, "--to", "hf", "--ema" }
  local name = "block1.mlp.up.weight"
  local function weight(path, options)
    local source <close> = ms.checkpoint.open(path, options)
    return source:read(name)
  end
  local average = weight(dir, { ema = true })
  t.equal(weight(export), average:totable())
  t.equal(weight(converted), average:totable())
  assert((average - weight(dir)):abs():max():item() > 0)
end)
