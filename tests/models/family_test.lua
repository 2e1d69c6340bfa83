-- Tiny models of each family against transformers. family_oracle.py wrote the expected values.
local ms = require "moonshard"
local t = require "tests.support"
local expected = require "tests.models.family_expected"
local oracle = require "tests.models.oracle"
local support = require "tests.models.support"

local CONFIGS = {
  llama3 = { family = "llama", layers = 2, heads = 4, kv_heads = 2, head_size = 8, width = 4, epsilon = 1e-3 },
  smol = { family = "llama", layers = 1, heads = 9, kv_heads = 3, head_size = 4, width = 9, epsilon = 1e-3 },
  gpt = { family = "gpt", layers = 2, heads = 2, width = 6, activation = "gelu_exact", tied = false },
}
CONFIGS.llama3.rope_theta, CONFIGS.llama3.rope_scaling = 50, { factor = 8, original_context = 32 }
CONFIGS.smol.tied = true
for _, config in pairs(CONFIGS) do
  config.hidden, config.context, config.vocabulary = 7, oracle.CONTEXT, oracle.VOCABULARY
end

-- Row r, from 0, holds documents of r + 2 tokens.
local function packed()
  local batch, index = oracle.batch(1), ms.arange(oracle.CONTEXT):expand { oracle.BATCH, oracle.CONTEXT }
  batch.positions = index % (ms.arange(oracle.BATCH):reshape { oracle.BATCH, 1 } + 2)
  batch.key_start = (index - batch.positions):cast "int32"
  return batch
end

local function make_trainer(config, options)
  options = options or {}
  options.model, options.optimizer, options.micro_batch_size = ms.models.build(config), ms.optim.sgd {}, 2
  return oracle.set_weights(ms.Trainer(options))
end

local function compare(name, mesh, options)
  ms.init(mesh)
  local trainer, batch = make_trainer(CONFIGS[name], options), name == "smol" and oracle.batch(1) or packed()
  oracle.compare(trainer, batch, expected[name])
  t.equal(trainer:lowered(batch, "step").warnings, {})
end

t.test("the loss and every gradient match transformers'", function()
  for name in ms.sorted_pairs(CONFIGS) do
    for _, options in ipairs { {}, { recompute = "selective" }, { recompute = "full" } } do
      compare(name, {}, options)
    end
  end
end)

t.test("so they do on tp, pp and dp, with a split sequence and recomputation", { ranks = 4 }, function()
  for _, name in ipairs { "llama3", "gpt" } do
    compare(name, { tp = 2 })
    compare(name, { tp = 2 }, { sequence_parallel = true, recompute = "selective" })
    compare(name, { pp = 2 }, { schedule = "zb-h1" })
    compare(name, { tp = 2, pp = 2 }, { sequence_parallel = true, recompute = "full" })
  end
end)

t.test("9 heads over 3 key heads split over tp = 3", { ranks = 3 }, function()
  compare("smol", { tp = 3 })
  compare("smol", { tp = 3 }, { sequence_parallel = true })
end)

t.test("key heads that do not split are refused", { ranks = 4 }, function()
  t.fails(function()
    compare("llama3", { tp = 4 })
  end, "attention 'block1.attn'", "2 key-value heads do not split over tp = 4; use tp = 1 or 2")
end)

t.test("a 16-bit Llama's loss is within a rounding of it", function()
  for dtype, rounding in pairs { bfloat16 = 2 ^ -8, float16 = 2 ^ -11 } do
    local result = make_trainer(CONFIGS.llama3, { dtype = dtype }):step(packed(), { update = false })
    t.close(result.loss, expected.llama3.loss, { rtol = rounding })
  end
end)

t.test("a packed document has the logits that it has alone", function()
  for _, name in ipairs { "llama3", "gpt" } do
    local trainer, batch = make_trainer(CONFIGS[name]), packed()
    local alone = trainer:predict({ tokens = batch.tokens:slice(2, 4, 6) }).logits[2]
    t.close(trainer:predict(batch).logits[2]:rows(4, 6), alone, { atol = 1e-5 })
    t.fails(function()
      trainer:predict { tokens = batch.tokens, positions = batch.positions:slice(2, 1, 3) }
    end, "batch.positions is int64[5, 3]", "[5, 6]")
  end
end)

t.test("a Llama's step has no separate addition, and makes its rotary table once", function()
  local counts = t.op_counts(make_trainer(CONFIGS.llama3):lowered(packed(), "step"))
  t.equal({ counts.add or 0, counts.cos, counts.rotary, counts.rms_norm_grad, counts.swiglu_grad }, { 0, 1, 8, 5, 2 })
end)

t.test("the rotary table is exact at positions that 16 bits cannot hold, and scales linearly", function()
  local table_ = ms.rotary_table(ms.tensor({ 100001 }, "int64"), 4, { theta = 16 })
  t.close(table_, { { math.cos(100001), math.cos(100001 / 4), math.sin(100001), math.sin(100001 / 4) } })
  local scaled = ms.rotary_table(ms.tensor { 12 }, 6, { scaling = { type = "linear", factor = 4 } })
  t.close(scaled, ms.rotary_table(ms.tensor { 3 }, 6))
end)

t.test("a configuration names its model's parameters, and survives JSON", function()
  local mixed = { family = "gpt", layers = 1, heads = 2, kv_heads = 1, width = 8, context = 6, vocabulary = 19 }
  mixed.activation, mixed.positions = "swiglu", "rotary"
  for _, config in ipairs { CONFIGS.llama3, CONFIGS.smol, CONFIGS.gpt, mixed } do
    local described, made = ms.models.describe(ms.models.build(config)), {}
    t.equal(ms.models.describe(ms.models.build(ms.json.decode(ms.json.encode(described)))), described)
    for i, parameter in ipairs(make_trainer(described):params()) do
      made[i] = { name = parameter.name, shape = parameter.shape }
    end
    t.equal(ms.models.shapes(config), made)
  end
  t.equal(ms.models.describe(print), nil)
end)

t.test("a bad configuration is refused by name", function()
  local function refuses(changes, ...)
    local config = ms.models.describe(ms.models.build(CONFIGS.smol))
    for key, value in pairs(changes) do
      config[key] = value
    end
    t.fails(function()
      ms.models.build(config)
    end, ...)
  end
  refuses({ family = "lama" }, "'gpt', 'gpt_neox', 'llama'", "'lama'")
  refuses({ family = "gpt" }, "needs rotary positions")
  refuses({ bias = true }, "llama: unknown option 'bias'")
  refuses({ kv_heads = 2 }, "9 heads", "2 groups")
  refuses({ head_size = 3 }, "must be even, not 3")
  refuses({ rope_scaling = { type = "dynamic", factor = 2 } }, "'dynamic'")
  refuses({ rope_scaling = { factor = 2, low_freq_factor = 4 } }, "low_freq_factor 4 must be below")
end)

local function from_flags(text, loaded)
  local args = ms.training.parse(support.words(text))
  if loaded then
    args.loaded = { path = "saved", model = loaded }
    require("moonshard.training.model").settle(args)
  end
  return ms.models.describe(ms.training.model(args))
end

t.test("Megatron's flags choose the family and its parts", function()
  local untied = "--untie-embeddings-and-output-weights "
  local llama = from_flags(untied .. "--model llama --hidden-size 4096 --group-query-attention")
  t.equal({ llama.hidden, llama.kv_heads, llama.head_size, llama.tied }, { 10880, 1, 1024, false })
  local parts = "--swiglu --normalization RMSNorm --position-embedding-type rope "
  llama = from_flags(parts .. "--disable-bias-linear --num-query-groups 2 --kv-channels 8 --rotary-base 5e5")
  t.equal({ llama.family, llama.kv_heads, llama.head_size, llama.rope_theta }, { "llama", 2, 8, 500000 })
  local gpt = from_flags(parts .. "--use-rope-scaling")
  t.equal({ gpt.family, gpt.norm, gpt.bias, gpt.rope_scaling.factor }, { "gpt", "rms", true, 8 })
  llama = from_flags "--model llama --no-position-embedding --rotary-percent 1 --rotary-seq-len-interpolation-factor 2"
  t.equal(llama.rope_scaling, { type = "linear", factor = 2 })
  t.fails(function()
    from_flags "--no-position-embedding"
  end, "without positions")
  t.fails(function()
    from_flags "--model llama --normalization LayerNorm"
  end, "--model llama", "--normalization asks for norm = layer, not rms")
end)

t.test("a loaded model gives the shape, and flags may repeat it but not contradict it", function()
  local loaded = ms.models.describe(ms.models.build(CONFIGS.llama3))
  t.equal(from_flags("--swiglu --num-layers 2 --rotary-base 50 --use-rope-scaling", loaded), loaded)
  t.equal(from_flags("--hidden-dropout 0.25", loaded).dropout, 0.25)
  t.fails(function()
    from_flags("--model gpt --num-layers 3", loaded)
  end, "the model in 'saved'", "family = gpt, not llama", "--num-layers asks for layers = 3, not 2")
end)

t.test("with dropout, the script's Llama takes one rank's 20 steps on tp = 2 x pp = 2", { slow = true }, function()
  local flags = "--model llama --num-query-groups 2 --train-iters 20 --optimizer sgd --lr 0.2 --vocab-size 131 "
    .. ("--global-batch-size 10 --micro-batch-size 3 --eval-iters 1 --data-path %s "):format(support.text_file())
  local want = support.train(1, { flags })[1]
  local got = support.train(4, { flags .. "--tp 2 --pp 2 --sequence-parallel --recompute-granularity full" })[1]
  assert(want[20].loss < want[1].loss - 0.2)
  t.close(support.column(got, "loss"), support.column(want, "loss"), { atol = 1e-5 })
  t.close(support.column(got, "grad_norm"), support.column(want, "grad_norm"), { rtol = 1e-4 })
end)
