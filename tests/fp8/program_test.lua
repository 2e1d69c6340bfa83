-- Which products run in fp8, where their casts go, the flags, and what a plan makes of it.
local ms = require "moonshard"
local support = require "tests.models.support"
local t = require "tests.support"

local function lowered(config, options)
  ms.init { device = "cpu" }
  config.layers, config.width, config.heads, config.vocabulary, config.context = 1, 32, 2, 50, 16
  options.model, options.optimizer = options.model or ms.models.build(config), ms.optim.adamw {}
  options.fp8, options.dtype = options.fp8 or true, "bfloat16"
  local trainer <close>, ids = ms.Trainer(options), ms.randint({ 4, 16 }, { high = 50, seed = 1 })
  return trainer:lowered { tokens = ids, labels = ids }
end

-- How many lines of a listing have each op of `types`.
local function counts(listing, types)
  local found = {}
  for name in types:gmatch "%S+" do
    found[#found + 1] = select(2, listing:gsub("[ =]" .. name .. "%(", ""))
  end
  return found
end

t.test("each tensor is cast once, by the op that makes it if that can, and weights before the microbatches", function()
  local listing = lowered({ family = "llama" }, { micro_batch_size = 2 }).listing
  local before, loop = listing:match "^(.-)\nfor each microbatch(.-)\nafter the microbatches"
  t.equal(counts(before, "fp8_scales fp8_cast"), { 1, 7 })
  -- Attention's result, and the gradients of Q, K, V and both outputs.
  t.equal(counts(loop, "fp8_matmul fp8_cast rms_norm_cast swiglu_cast swiglu_grad_cast"), { 21, 6, 2, 1, 1 })
  t.equal(counts(loop, "swiglu swiglu_grad fp8_linear"), { 0, 0, 0 })

  local ops = lowered({ family = "gpt", dropout = 0 }, {}).listing
  t.equal(counts(ops, "fp8_matmul layer_norm_cast gelu_cast gelu_grad_cast gelu gelu_grad"), { 18, 2, 1, 1, 0, 0 })
end)

t.test("biases, residuals and the sums of gradients stay in the products", function()
  local biased, summed, wide = 0, 0, 0
  for line in lowered({ family = "gpt", dropout = 0 }, {}).listing:gmatch "[^\n]*fp8_matmul[^\n]*" do
    biased = biased + (line:find "%.bias" and 1 or 0)
    summed = summed + (line:find "%) %+ " and 1 or 0)
    wide = wide + (line:match("^[^=]*"):find "float32" and 1 or 0)
  end
  t.equal({ biased, summed, wide }, { 6, 4, 6 }) -- two residuals, and two terms of the gradient of Q, K and V's input
end)

t.test("backward keeps fp8 inputs and not 16-bit ones", function()
  local function model(batch)
    local x = ms.nn.embedding("tokens", batch.tokens, 50, 16)
    for i = 1, 8 do
      x = ms.matmul(x, ms.param("weight" .. i, { 16, 16 }))
    end
    return x:mean()
  end
  local bytes, ids = {}, ms.randint({ 64, 64 }, { high = 50, seed = 1 })
  for i, fp8 in ipairs { false, true } do
    ms.init { device = "cpu" }
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd {}, dtype = "bfloat16", fp8 = fp8 }
    bytes[i] = trainer:lowered({ tokens = ids }).arena_bytes / (64 * 64 * 16)
  end
  assert(bytes[2] < bytes[1] - 4, table.concat(bytes, " ")) -- seven inputs save a byte each, and casts need some room
end)

t.test("the head, adapters and the layers that a user spares keep their precision", function()
  local function products(options)
    return counts(lowered({ family = "llama" }, options).listing, "fp8_matmul")[1]
  end
  t.equal(products { lora = { rank = 16 } }, 7 + 4) -- the first three need no gradient of their input
  local function in_mlp(name)
    return name:find "%.mlp%."
  end
  t.equal(products { fp8 = { layers = in_mlp } }, 9)
end)

t.test("a model with nothing to run in fp8 says so", function()
  local script = t.file [[
    local ms = require "moonshard"
    local function model(batch) return ms.nn.linear("head", batch.x, 2):mean() end
    ms.Trainer { model = model, optimizer = ms.optim.sgd {}, fp8 = true }:step { x = ms.ones { 2, 3 } }]]
  local result = t.run({ "run", script }, { env = { MOONSHARD_DEVICE = "cpu" } })
  t.equal(result.code, 0)
  t.contains(result.stderr, "fp8 changes nothing")
end)

t.test("the flags choose the precision, and those of Megatron that cannot be obeyed are refused", function()
  local function options(flags)
    local args = ms.training.parse(support.words("--num-layers 1 --device cpu " .. flags))
    ms.training.init(args)
    local trainer <close> = ms.training.trainer(args, ms.training.model(args))
    return { trainer.options.dtype, trainer.options.fp8 }
  end
  t.equal(options "--fp8", { "bfloat16", { format = "hybrid", margin = 1, history = 1024 } })
  t.equal(
    options "--fp8 --fp16 --fp8-amax-history-len 8",
    { "float16", { format = "hybrid", margin = 1, history = 8 } }
  )
  t.equal(
    options "--fp8-format e4m3 --fp8-margin 0 --fp8-amax-compute-algo most_recent --fp8-recipe delayed",
    { "float32", { format = "e4m3", margin = 0, history = 1 } }
  )
  t.equal(options "--bf16", { "bfloat16" })
  for flags, message in pairs {
    ["--fp8-margin 2"] = "--fp8-margin has no effect without --fp8",
    ["--fp8 --fp8-recipe tensorwise"] = "delayed",
    ["--fp8 --no-fp8-wgrad"] = "forward and backward",
    ["--fp8 --fp8-dot-product-attention"] = "and nothing else",
  } do
    t.fails(function()
      options(flags)
    end, message)
  end
  t.fails(function()
    ms.Trainer { model = print, fp8 = { format = "e5m2" } }
  end, "fp8", "hybrid")
end)

t.test("a plan prices fp8 products at their own peak, and their casts too", function()
  local function step_ms(hardware, flag)
    local model = "--num-layers 2 --hidden-size 8192 --num-attention-heads 64 --seq-length 1024 "
    local command = ("plan --hardware %s --json pretrain_gpt --model llama %s%s"):format(hardware, model, flag)
    local result = t.run(support.words(command))
    assert(result.code == 0, result.stderr)
    return require("moonshard.json").decode(result.stdout).step_ms
  end
  local bf16, fp8 = step_ms("h100", "--bf16"), step_ms("h100", "--fp8")
  assert(fp8 > 0.5 * bf16 and fp8 < 0.75 * bf16, fp8 / bf16)
  assert(step_ms(t.file "return { fp8_flops = 989e12 }", "--fp8") > bf16)
end)
