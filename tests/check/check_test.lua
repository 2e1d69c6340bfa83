local t = require "tests.support"

local function script(text) -- `text` starts on line 2
  return t.file('local ms = require "moonshard" local nn = ms.nn\n' .. text, ".lua")
end

local function check(ranks, ...)
  return t.run { "check", "-n", ranks, ... }
end

local function agrees(result, steps)
  t.equal(result.code, 0, result.stderr)
  t.contains(result.stdout, ("the layout agrees with one rank (%d step"):format(steps))
  t.equal(select(2, result.stdout:gsub("gradients agree", "")), steps)
end

local function differs(result, ...)
  t.contains(result.stderr:match "[^\n]*", ...)
  t.equal(result.code, 1)
  assert(not result.stdout:find "the layout agrees")
end

local function exists(path)
  local file <close> = io.open(path)
  return file ~= nil
end

local function gpt(ranks, flags, ...)
  local words = { ... }
  local small = "pretrain_gpt --num-layers 4 --hidden-size 16 --num-attention-heads 2 --seq-length 8 "
  for word in (small .. "--micro-batch-size 2 " .. flags):gmatch "%S+" do
    table.insert(words, #words + 1 - select("#", ...), word)
  end
  return check(ranks, table.unpack(words))
end

t.test("a GPT with dropout and a key bias agrees, where the batch follows from dp, and writes no metrics", function()
  local metrics = t.path()
  local result = gpt(4, "--tp 2 --sequence-parallel --use-distributed-optimizer", "--metrics", metrics)
  agrees(result, 3)
  t.contains(result.stdout, "tp 2 x pp 1 x dp 2", "68 gradients", "float32 tolerances")
  assert(not exists(metrics))
end)

t.test("16-bit types have their own tolerances, and a step that is retried is compared at its last scale", function()
  local result = gpt(2, "--tp 2 --fp16 --initial-loss-scale 4194304 --hysteresis 1")
  agrees(result, 3)
  t.contains(result.stdout, "step 3 of Trainer 1", "float16 tolerances")
  assert(not result.stdout:find "step 4", result.stdout)
  result = gpt(2, "--pp 2 --bf16 --global-batch-size 6")
  agrees(result, 3)
  t.contains(result.stdout, "bfloat16 tolerances")
end)

t.test("steps that overflow do not count", function()
  local loop = t.file [[
    local ms = require "moonshard"
    local trainer = ms.Trainer {
      model = function(b) return ms.nn.linear("f", b.x, 2):square():mean() end,
      optimizer = ms.optim.sgd {},
      dtype = "float16",
      loss_scale = { initial = 2 ^ 22, hysteresis = 1 },
    }
    for _ = 1, 30 do trainer:step { x = ms.ones { 4, 3 } } end]]
  local result = t.run { "check", "-n", 2, loop }
  agrees(result, 3)
  t.contains(result.stdout, "step 1 of Trainer 1", "is not compared: the loss scale of 4194304")
end)

t.test("every kind of parallelism at once agrees", { slow = true }, function()
  local flags = "--tp 2 --pp 2 --schedule zb-v --sequence-parallel --recompute-granularity full --optimizer lamb"
  agrees(gpt(8, flags .. " --use-distributed-optimizer --global-batch-size 16"), 3)
end)

t.test("LoRA's adapters are compared too", { slow = true }, function()
  local adapted = script [[
    ms.init { tp = 2 }
    local function model(batch) return ms.mse_loss(nn.mlp("mlp", batch.x, 8), batch.x) end
    local trainer = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0.1 }, lora = { rank = 2 } }
    for _ = 1, 3 do trainer:step { x = ms.randn({ 4, 6 }, { seed = 1 }) } end]]
  agrees(check(2, adapted), 3)
end)

t.test("each of two Trainers over one scope is compared --steps times", function()
  local result = check(2, "--steps", 2, "gan")
  agrees(result, 4)
  t.contains(result.stdout, "step 2 of Trainer 1", "step 2 of Trainer 2")
end)

t.test("ranks' own rows are joined, a model's random numbers repeat, and no pcall or file outlasts the end", function()
  local kept, new = t.file "kept", t.path()
  local result = check(3, script [[
    local mesh, random = ms.init {}, math.random
    local trainer = ms.Trainer { optimizer = ms.optim.adamw {}, micro_batch_size = 2, model = function(batch)
      return ms.mse_loss(ms.dropout(nn.linear("fit", batch.x * random(), 4), 0.5) * batch.gain, batch.x)
    end }
    assert(io.open(arg[1], "w")):write("lost"):close()
    assert(os.remove(arg[1]) and os.rename(arg[1], arg[2]))
    io.output(arg[2]):write("lost"):close()
    for step = 1, math.huge do
      local rows = ms.randn({ (mesh.dp.rank + step) % 3 * 3, 4 }, { seed = 10 * step + mesh.dp.rank })
      pcall(trainer.step, trainer, { x = ms.from_rows(rows), gain = random() })
      assert(step < 3)
    end]], kept, new)
  agrees(result, 3)
  t.equal(t.read(kept), "kept")
  assert(not exists(new))
end)

local SOFTMAX = [[
  ms.init { tp = 2, pp = ms.world_size() // 2 }
  local trainer = ms.Trainer { optimizer = ms.optim.sgd {}, micro_batch_size = 2, model = function(batch)
    local x = batch.x
    for i = 1, 2 do
      local _ <close> = ms.layer("block" .. i)
      local hidden = nn.column_linear("up", ms.dropout(x, 0.25), 6)
      hidden = i == 2 and ms.softmax(hidden, -1) or ms.tanh(hidden)
      x = nn.row_linear("down", hidden, 4)
    end
    return ms.mse_loss(x, batch.x)
  end }
  for step = 1, 2 do trainer:step { x = ms.randn({ 5, 4 }, { seed = step }) } end]]

t.test("a wrong placement rule is named by its op and line", function()
  local path, planted = script(SOFTMAX), t.build .. "/tests/check_planted"
  agrees(check(2, path), 2)
  local result = t.run({ "softmax", path }, { program = planted, ranks = 4 })
  differs(result, ".lua:8: the first tensor that differs is the result of softmax in 'block2', float32[5, 6]")
  t.contains(result.stderr, "the loss is", "step 1 of Trainer 1", "does not match one rank on tp 2 x pp 2 x dp 1")

  result = t.run({ "softmax_grad", path }, { program = planted, ranks = 2 })
  differs(result, ".lua:7: the first gradient that differs is that of 'block2.up.bias'")
  t.contains(result.stderr, "6 of 8 gradients differ")
end)

t.test("a model that depends on the mesh differs, also through a kept table and under pcall", function()
  local text = [[
    local dp = ms.init {}.dp
    local trainer = ms.Trainer { optimizer = ms.optim.sgd {}, model = function(batch)
      local y = nn.linear("fit", batch.x, %s)
      return ms.mean(y * y) / %s
    end }
    pcall(trainer.step, trainer, { x = ms.randn({ 4, 3 }, { seed = 1 }) })]]
  differs(check(2, script(text:format(2, "dp.size"))), ".lua:5: the first tensor that differs")
  differs(check(2, script(text:format("4 // ms.world_size()", 1))), "'fit.weight' as [4, 3] on one rank, but as [2, 3]")
end)

t.test("replicas that have drifted apart are named, however slightly", function()
  differs(check(2, script [[
    local trainer = ms.Trainer { optimizer = ms.optim.sgd {}, model = function(batch)
      return ms.mean(batch.x * ms.param("gain", { 3 }, { init = 1 }))
    end }
    local batch = { x = ms.ones { 4, 3 } }
    trainer:prepare(batch)
    require("moonshard.core").scope_write(trainer.scope, "gain", ms.ones { 3 } + ms.rank() * 2 ^ -23)
    trainer:step(batch)]]), ".lua:3: the ranks' copies of 'gain' differ")
end)

t.test("a script that takes no step is an error, however it ends", function()
  differs(check(2, script "ms.init {}"), "nothing was compared", "trainer:step")
  differs(check(1, script "os.exit(0)"), "nothing was compared")
  differs(check(1, script "error 'broken'"), ".lua:2: broken")
  for words, part in pairs {
    [{ "check", "gan" }] = "check needs ranks and a script",
    [{ "check", "-n", 2, "--steps", 0, "gan" }] = "--steps takes a whole number",
    [{ "run", "--steps", 2, "gan" }] = "does not take --steps",
  } do
    local result = t.run(words)
    t.contains(result.stderr, part)
    t.equal(result.code, 2)
  end
end)
