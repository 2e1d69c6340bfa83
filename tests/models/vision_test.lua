-- U-Nets, the ViT and batch norm against PyTorch, on one rank and on several.
local expected = require "tests.models.vision_expected"
local ms = require "moonshard"
local oracle = require "tests.models.oracle"
local other = require "tests.models.other"
local t = require "tests.support"

local function field(key, ...)
  local shape = { 3, ... }
  return ms.tensor(oracle.wave(ms.zeros(shape):numel(), key)):reshape(shape)
end

local function unet(options, ...)
  options.width, options.outputs = 4, 1
  return { model = ms.models.unet(options), batch = { x = field(1, 2, ...), y = field(2, 1, ...) } }
end

local VIT = { family = "vit", layers = 2, heads = 2, width = 8, hidden = 7, channels = 2 }
VIT.image_size, VIT.patch_size, VIT.labels = { 8, 12 }, { 2, 3 }, { "a", "b", "c", "d" }

local function cases()
  local pictures = { pixels = field(1, 2, 8, 12), labels = ms.tensor({ 3, 0, 1 }, "int64") }
  return {
    line = unet({ levels = 1, groups = 0 }, 16),
    plane = unet({ levels = 2, groups = 2, padding_mode = "circular", residual = true }, 8, 12),
    volume = unet({ levels = 1 }, 4, 4, 2),
    vit = { model = ms.models.build(VIT), batch = pictures },
  }
end

-- The same model on a grid that the mesh's cp and tp split.
local function in_blocks(model)
  return function(batch)
    local name = rawget(batch, "x") and "x" or "pixels"
    batch[name] = ms.place(batch[name], { cp = ms.split(3), tp = ms.split(math.min(batch[name].ndim, 4)) })
    return model(batch)
  end
end

local function trainer_of(model, batch, options)
  local all = { model = model, optimizer = ms.optim.sgd { lr = 0 } }
  for key, value in pairs(options or {}) do
    all[key] = value
  end
  local trainer = ms.Trainer(all)
  trainer:prepare(batch)
  for _, parameter in ipairs(trainer:params()) do
    if not (parameter.name:find "running" or parameter.name:find "lora") then
      trainer:set_param(parameter.name, other.weights(parameter.name, parameter.elements):reshape(parameter.shape))
    end
  end
  return trainer
end

local function check_gradients(name, trainer, batch)
  for parameter, wanted in ms.sorted_pairs(expected[name].gradients) do
    t.close(other.marks(trainer:grad(parameter)), wanted, { atol = 1e-4 * wanted[1] + 1e-6 }, name .. ": " .. parameter)
  end
  t.equal(trainer:lowered(batch, "step").warnings, {}, name)
end

local function compare(mesh, options, wrap, only)
  ms.init(mesh)
  for name, case in ms.sorted_pairs(cases()) do
    if not only or only:find(name) then
      local trainer <close> = trainer_of(wrap and wrap(case.model) or case.model, case.batch, options)
      t.close({ trainer:step(case.batch, { update = false }).loss }, expected[name].losses, { rtol = 2e-6 }, name)
      check_gradients(name, trainer, case.batch)
    end
  end
end

t.test("the loss and every gradient match PyTorch's", function()
  compare {}
end)

t.test("so they do on a grid in 2 x 2 blocks", { ranks = 4, slow = true }, function()
  compare({ cp = 2, tp = 2 }, {}, in_blocks, "plane vit")
end)

t.test("so they do on dp, tp and pp, and in other blocks", { ranks = 4, slow = true }, function()
  compare({}, { micro_batch_size = 1, shard_optimizer = true })
  compare({ tp = 2 }, { sequence_parallel = true, recompute = "full" })
  compare({ pp = 2 }, { micro_batch_size = 1 })
  compare({ cp = 2, tp = 2 }, { recompute = "selective" }, in_blocks)
  compare({ cp = 2, pp = 2 }, { micro_batch_size = 2 }, in_blocks)
end)

local function batch_norms(batch)
  local function shared(x, reuse)
    local _ <close> = ms.name_scope("twice", { reuse = reuse })
    return ms.nn.batch_norm("norm1", x, { momentum = 0.3 })
  end
  local x = shared(shared(ms.nn.conv("conv", batch.x, 3, 3, { padding = 1, bias = false })):tanh(), true)
  local y = ms.nn.batch_norm("norm2", x:sin():mean { 3, 4 }, { momentum = 0.3, affine = false })
  return ms.mse_loss(y, batch.y)
end

local function batch_of(step)
  return { x = field(step, 2, 4, 6), y = field(9, 3) }
end

local function compare_batch_norms(mesh, options, model)
  ms.init(mesh)
  local trainer <close>, want = trainer_of(model or batch_norms, batch_of(1), options), expected.batch_norms.losses
  local losses = { trainer:step(batch_of(1)).loss, trainer:step(batch_of(2)).loss, trainer:evaluate(batch_of(3)).loss }
  losses[4] = trainer:step(batch_of(4), { update = false }).loss
  t.close(losses, want, { rtol = 1e-5 })
  check_gradients("batch_norms", trainer, batch_of(4))
  local folder = t.path():gsub("%d+(%-%d+)$", "0%1") -- rank 0's
  trainer:save(folder)
  ms.init {}
  local served <close> = ms.Trainer { model = batch_norms, micro_batch_size = 1 }
  served:load(folder, { weights_only = true })
  t.close(served:evaluate(batch_of(3)).loss, want[3], { rtol = 1e-5 })
end

t.test("batch norm is PyTorch's, and its saved statistics serve microbatches", function()
  compare_batch_norms({}, { micro_batch_size = 3 })
end)

t.test("its statistics cover all ranks' rows and blocks", { ranks = 4, slow = true }, function()
  compare_batch_norms({}, { shard_parameters = true })
  compare_batch_norms({ cp = 2, tp = 2 }, {}, in_blocks(batch_norms))
  compare_batch_norms({ cp = 2 }, { recompute = "full" }, in_blocks(batch_norms))
end)

t.test("a ViT comes back from Hugging Face's files as it was", function()
  ms.init {}
  local case, folder = cases().vit, t.path()
  local trainer <close> = trainer_of(case.model, case.batch)
  ms.formats.export(trainer:source(), folder)
  t.equal(ms.json.read(folder .. "/config.json").architectures, { "ViTForImageClassification" })
  local model = ms.models.load(folder)
  t.equal(ms.models.describe(model), ms.models.describe(case.model))
  local loaded <close> = ms.Trainer { model = model }
  t.close({ loaded:evaluate(case.batch).loss }, expected.vit.losses, { rtol = 2e-6 })
  t.fails(function()
    ms.formats.export(trainer:source(), t.path(), { format = "peft" })
  end, "export the whole model")
  t.fails(function()
    ms.training.parse({ "--load", folder }, {})
  end, "holds a vit, and these flags are for models of text")
end)

t.test("mistakes give the script's line and the sizes", function()
  ms.init {}
  for _, case in ipairs {
    { "micro_batch_size = 2 runs that in microbatches; use nn.group_norm", batch_norms, batch_of(1) },
    { "x [1, 3] has only one value", batch_norms, { x = ms.ones { 1, 2, 4, 6 }, y = ms.ones { 1, 3 } } },
    { "multiples of 8, but batch.x is [3, 2, 4, 6]", ms.models.unet(), batch_of(1) },
    { "call it first, as in model = ms.models.unet { ... }", ms.models.unet, batch_of(1) },
    { "call it first, as in model = ms.models.fno { ... }", ms.models.fno, batch_of(1) },
    { "call it first, as in model = ms.models.vit { ... }", ms.models.vit, batch_of(1) },
    { "call it first, as in model = ms.models.build { ... }", ms.models.build, batch_of(1) },
    { "is [3, 2, 8, 8], but the model's channels and image_size", cases().vit.model, { pixels = field(1, 2, 8, 8) } },
  } do
    local trainer <close> = ms.Trainer { model = case[2], optimizer = ms.optim.sgd { lr = 0 }, micro_batch_size = 2 }
    t.fails(function()
      trainer:step(case[3])
    end, "vision_test.lua:", case[1])
  end
end)
