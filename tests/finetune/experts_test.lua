-- Tuning mixtures of experts, with and without LoRA.
local ms = require "moonshard"
local core = require "moonshard.core"
local formats = require "tests.formats.support"
local merge = require("moonshard.tables").merged
local models = require "tests.models.support"
local pipeline = require "tests.pipeline.support"
local t = require "tests.support"

local MIXTURES, ALL = "tests/formats/mixtures/", { "query", "router", "experts" }
local ROWS = { { 3, 10, 5, 7, 7, 4 }, { 9, 2, 6, 8, 3, 5 }, { 1, 1, 4, 2, 9, 6 }, { 8, 7, 3, 3, 2, 10 } }
local BATCH = { tokens = ms.tensor(ROWS, "int64"), labels = ms.tensor(ROWS, "int64") }

-- B starts at zero, which would hide a wrong A.
local function trainer(name, lora, options)
  local model, optimizer = ms.models.load(MIXTURES .. name), ms.optim.sgd { lr = 0.05 }
  local it = ms.Trainer(merge({ model = model, optimizer = optimizer, lora = lora }, options or {}))
  it:prepare(BATCH)
  for i, param in ipairs(it:params()) do
    if param.name:find "%.lora_b$" then
      it:set_param(param.name, ms.randn(param.shape, { seed = i }) * 0.1)
    end
  end
  return it
end

local function adapted(targets)
  local source <close>, names = ms.checkpoint.open(MIXTURES .. "mixtral"), {}
  for _, param in ipairs(ms.models.shapes(source.model, { targets = targets })) do
    names[#names + 1] = param.name:match "^block1%.(.*)%.weight%.lora_a$"
  end
  return names
end

t.test("only a target gives routers and experts adapters", function()
  t.equal(adapted(nil), { "attn.query", "attn.key", "attn.value", "attn.out" })
  t.equal(adapted { "experts" }, { "mlp.experts.gate", "mlp.experts.up", "mlp.experts.down" })
  t.equal(adapted { "router", "down" }, { "mlp.router", "mlp.experts.down" })
end)

t.test("adapted experts have the loss of the merged model, and the gradients that follow from its", function()
  local it <close>, folder = trainer("qwen3-moe", { rank = 2, alpha = 3, targets = ALL }), t.path()
  it:export(folder)
  local merged <close> = ms.Trainer { model = ms.models.load(folder), optimizer = ms.optim.sgd {} }
  t.close(it:step(BATCH, { update = false }).loss, merged:step(BATCH, { update = false }).loss, { atol = 1e-5 })
  for _, layer in ipairs { "router", "experts.gate", "experts.up", "experts.down" } do
    local name, near = ("block2.mlp.%s.weight"):format(layer), { atol = 1e-5, rtol = 1e-4 }
    local a, b, whole = it:param(name .. ".lora_a"), it:param(name .. ".lora_b"), merged:grad(name) * 1.5
    t.close(it:grad(name .. ".lora_b"), ms.matmul(whole, a, { transpose_y = true }), near, name)
    t.close(it:grad(name .. ".lora_a"), ms.matmul(b, whole, { transpose_x = true }), near, name)
  end
  local view = ms.lora.merged(it:source())
  view.names = { "block2.mlp.experts.up.weight" }
  formats.check_slices(view)
end)

t.test("they train as on one rank with ep and the other axes, dropout included", { ranks = 4, slow = true }, function()
  local lora, name = { rank = 3, dropout = 0.1, targets = ALL }, "block2.mlp.experts.down.weight"
  local function train(options, batch)
    local it <close>, results = trainer("qwen3-moe-fused", lora, options), {}
    for i = 1, 4 do
      local result = it:step(batch)
      results[i] = { result.loss, result.grad_norm }
    end
    return results, ms.lora.merged(it:source()):read(name)
  end
  ms.init {}
  local results, weight = train({}, pipeline.whole(BATCH))
  for i, layout in ipairs {
    { { ep = 2, tp = 2 } },
    { { ep = 2, tp = 2 }, { sequence_parallel = true, recompute = "full" } },
    { { ep = 2, pp = 2 }, { micro_batch_size = 1 } },
    { { ep = 2 }, { shard_parameters = true } },
    { { ep = 4 } },
  } do
    ms.init(layout[1])
    local got, got_weight = train(layout[2], BATCH)
    t.close(got, results, { atol = 1e-5, rtol = 1e-5 }, "layout " .. i)
    t.close(got_weight, weight, { atol = 1e-5 }, "layout " .. i)
  end
end)

t.test("a save with adapters on experts goes on under their rank, and is merged under another", function()
  local first <close>, folder = trainer("mixtral", { rank = 2, targets = { "experts" } }), t.path()
  local name = "block1.mlp.experts.up.weight"
  first:save(folder)
  for rank, weight in pairs { [2] = first:param(name), [4] = ms.lora.merged(first:source()):read(name) } do
    local model = ms.models.build(first:source().model)
    local second <close> = ms.Trainer { model = model, lora = { rank = rank, targets = { "experts" } } }
    second:load(folder, { weights_only = true })
    second:prepare(BATCH)
    t.equal(second:param(name), weight)
  end
end)

t.test("the commands take a published mixture", { slow = true }, function()
  local base, merged, adapter, bare = t.path(), t.path(), t.path(), t.path()
  local data, tokenizer = t.file(("abcdefghijklmn"):rep(20), ".txt"), formats.FIXTURES .. "hf-gpt2"
  formats.succeeds { "convert", MIXTURES .. "mixtral", base, "--to", "hf", "--tokenizer", tokenizer }
  t.contains(formats.succeeds { "inspect", base }, "mixtral", "block2.mlp.experts.down.weight")
  local tune = ("finetune --load %s --data-path %s --split 1,0,0 --seq-length 8 "):format(base, data)
    .. "--global-batch-size 4 --train-iters 3 --lr 0.01 --device cpu --lora-rank 2 --lora-targets query experts "
  local alone = models.run_all(1, { tune })
  local split = models.run_all(2, { tune .. ("--ep 2 --export %s --export-adapter %s"):format(merged, adapter) })
  t.close(models.column(split[1], "loss"), models.column(alone[1], "loss"), { atol = 1e-5 })
  local function generate(...)
    return formats.succeeds { "run", "generate", "--device", "cpu", "--prompt", "cde", "--length", "9", "--load", ... }
  end
  t.equal(generate(base, "--adapter", adapter), generate(merged))
  core.make_folders(bare)
  core.write_file(bare .. "/config.json", '{ "model_type": "mixtral", "num_hidden_layers": 2 }')
  local plan = "plan -n 8 --hardware h100 finetune --ep 8 --seq-length 64 --load "
  t.contains(formats.succeeds(models.words(plan .. bare)), "3,164,688,384 parameters")
end)
