-- The decoders after Llama, against transformers. hf_decoders.py made the folders and the expected values.
local ms = require "moonshard"
local support = require "tests.formats.support"
local t = require "tests.support"

local FOLDER = "tests/formats/decoders/"
local expected = ms.json.read(FOLDER .. "expected.json")
local TOKENS, NEAR, NAMES = expected.tokens, { atol = 5e-5 }, {}
for name in ms.sorted_pairs(expected) do
  NAMES[#NAMES + 1] = name ~= "tokens" and name or nil
end

local function load(name, options)
  local source = ms.checkpoint.open(FOLDER .. name) -- read at the first run
  options = options or {}
  options.model, options.optimizer = ms.models.build(source.model), ms.optim.sgd {}
  local trainer = ms.Trainer(options)
  trainer:load(source)
  return trainer
end

local function ids(rows)
  return ms.tensor(rows, "int64")
end

local function training_batch(rows)
  local labels = { table.unpack(TOKENS, 2) }
  labels[#TOKENS] = -100
  return { tokens = ids({ TOKENS }):expand { rows, #TOKENS }, labels = ids({ labels }):expand { rows, #TOKENS } }
end

local function compare(name, options)
  local trainer <close> = load(name, options)
  local batch = training_batch(3)
  t.close(trainer:predict({ tokens = batch.tokens }).logits[3], expected[name].logits, NEAR, name)
  local result = trainer:step(batch, { update = false })
  t.close({ result.loss, result.grad_norm }, { expected[name].loss, expected[name].grad_norm }, { rtol = 5e-5 }, name)
  t.equal(trainer:lowered(batch, "step").warnings, {}, name)
end

local function edited(name, changes)
  return support.with_settings("../decoders/" .. name, changes)
end

t.test("each has transformers' logits, loss and gradient norm", function()
  for _, name in ipairs(NAMES) do
    compare(name)
  end
end)

t.test("so it has on tp 2 x pp 2", { ranks = 4, slow = true }, function()
  ms.init { tp = 2, pp = 2 }
  for _, name in ipairs(NAMES) do
    compare(name, { micro_batch_size = 2 })
  end
end)

t.test("and with a split sequence, sharded parameters and recomputation", { ranks = 4, slow = true }, function()
  ms.init { tp = 2 }
  for _, name in ipairs { "gemma3", "olmo2", "phi3-long", "gpt-neox" } do
    compare(name, { micro_batch_size = 1, sequence_parallel = true, shard_parameters = true, recompute = "full" })
  end
end)

t.test("an export has the bits and the model that came in, and slices agree", { slow = true }, function()
  for _, name in ipairs(NAMES) do
    local source <close>, folder = ms.checkpoint.open(FOLDER .. name), t.path()
    ms.formats.export(source, folder)
    local again <close> = ms.checkpoint.open(folder)
    t.equal(again.model, source.model, name)
    if name ~= "gemma3-vision" then
      t.equal(support.tensors_of(folder), support.tensors_of(FOLDER .. name), name)
    end
    if source.model.rope_share then
      support.check_slices(source)
    end
  end
end)

t.test("an export keeps its type and its settings, those not in use too, and needs no earlier file", function()
  local function exported(name, files)
    local source <close>, folder = ms.checkpoint.open(FOLDER .. name), t.path()
    source.files = files or source.files
    ms.formats.export(source, folder)
    local again <close> = ms.checkpoint.open(folder)
    t.equal(again.model, source.model, name)
    return ms.json.read(folder .. "/config.json")
  end
  local qwen, mistral, gemma = exported "qwen2", exported "mistral-whole", exported "gemma3-vision"
  t.equal({ qwen.sliding_window, qwen.max_window_layers, qwen.use_sliding_window }, { 2, 0, false })
  t.equal({ mistral.model_type, mistral.sliding_window == ms.json.null }, { "mistral", true })
  t.equal({ gemma.model_type, gemma.architectures[1] }, { "gemma3_text", "Gemma3ForCausalLM" })
  t.equal({ gemma.eos_token_id, gemma.vision_config }, { { 1, 2 } })
  t.equal(exported("phi3", {}).auto_map, nil)
  for _, name in ipairs { "qwen2-window", "gemma3", "smollm3-window", "phi3-long" } do
    exported(name, {})
  end
end)

t.test("a cache gives the same logits, beyond the window too", { slow = true }, function()
  for _, name in ipairs(NAMES) do
    local trainer <close> = load(name)
    local cache <close> = trainer:cache(#TOKENS)
    local first = 1
    for _, count in ipairs { 5, 1, 5, 1 } do
      local last = first + count - 1
      local batch = { tokens = ids { { table.unpack(TOKENS, first, last) } } }
      batch.positions = ms.arange(count, { start = first - 1, dtype = "int64" }):reshape { 1, count }
      local logits = trainer:predict(batch, { cache = cache }).logits[1]
      t.close(logits, { table.unpack(expected[name].logits, first, last) }, NEAR, name)
      first = last + 1
    end
  end
end)

t.test("generating reads a text again once LongRoPE takes it for long", function()
  local trainer <close> = load "phi3-long"
  local want = { table.unpack(TOKENS, 1, 4) }
  for length = 4, 11 do
    want[length + 1] = trainer:predict({ tokens = ids { want } }).logits[1][length]:argmax():item()
  end
  local predict, seen = trainer.predict, {}
  function trainer.predict(...) -- the ids alone may hide a small error
    local outputs = predict(...)
    seen[#seen + 1] = outputs.logits[1]
    return outputs
  end
  for _, cache in ipairs { true, false } do
    for _, length in ipairs { 3, 8 } do
      local options = { temperature = 0, length = length, stop = false, cache = cache }
      local _, got = ms.models.generate(trainer, { table.unpack(want, 1, 4) }, options)
      t.equal(got, { table.unpack(want, 5, 4 + length) })
      local last, read = seen[#seen], 3 + length
      local whole = predict(trainer, { tokens = ids { { table.unpack(want, 1, read) } } }).logits[1][read]
      t.close(last[cache and last.shape[1] or read], whole, NEAR)
    end
  end
end)

t.test("a packed document has the logits that it has alone, though LongRoPE takes only one for long", function()
  local batch = { tokens = {}, positions = {}, key_start = {} }
  for _, length in ipairs { 6, 12, 6 } do
    local start = #batch.tokens
    for i = 1, length do
      batch.tokens[start + i], batch.positions[start + i], batch.key_start[start + i] = TOKENS[i], i - 1, start
    end
  end
  for feed, row in pairs(batch) do
    batch[feed] = ids { row }
  end
  for _, name in ipairs { "phi3-long", "gemma3" } do
    local trainer <close> = load(name)
    local logits, case = trainer:predict(batch).logits[1], expected[name]
    local short = case.short or { table.unpack(case.logits, 1, 6) }
    t.close(logits:rows(1, 6), short, NEAR, name)
    t.close(logits:rows(7, 18), case.logits, NEAR, name)
    t.close(logits:rows(19, 24), short, NEAR, name)
  end
end)

t.test("a soft-capped head runs in chunks, and biases and partial rotary leave Q, K and V one product", function()
  local batch, case = training_batch(4), expected.gemma2
  local trainer <close> = load("gemma2", { logit_bytes = 12 * 11 * 4 })
  local result = trainer:step(batch, { update = false })
  t.close({ result.loss, result.grad_norm }, { case.loss, case.grad_norm }, { rtol = 5e-5 })
  t.equal(trainer:lowered(batch, "step").listing:find("[4, 12, 11]", 1, true), nil, "whole logits")
  for _, name in ipairs { "qwen2-window", "gpt-neox" } do
    local other <close> = load(name)
    t.contains(other:lowered(batch, "step").listing:match "[^\n]*matmul_joint[^\n]*", "query", "key", "value")
  end
end)

t.test("a zero-centered norm keeps a weight that 1 + w would lose in bfloat16", function()
  local x, w = ms.tensor({ { 1, 3 } }, "bfloat16"), 7 * 2 ^ -11
  local options = { zero_centered = true, weight = ms.tensor({ w, w }, "bfloat16"), epsilon = 1e-12 }
  local want = ms.tensor({ { (1 + w) / math.sqrt(5), 3 * (1 + w) / math.sqrt(5) } }, "bfloat16")
  t.equal(ms.nn.rms_norm("norm", x, options), want)
  t.equal(want:bytes() == ms.rms_norm(x, nil, { epsilon = 1e-12 }):bytes(), false)
end)

t.test("the model's type overrules a tokenizer's class, as in transformers", function()
  local folder = support.copy "hf-gpt2"
  local vocabulary = ms.json.read(folder .. "/tokenizer.json").model.vocab
  support.edit(folder .. "/tokenizer_config.json", { tokenizer_class = "GPT2Tokenizer" })
  local apart = { type = "Split", pattern = { String = "b" }, behavior = "Isolated", invert = false }
  support.edit(folder .. "/tokenizer.json", { pre_tokenizer = apart })
  t.equal(ms.tokenizer.load(folder):encode "ab", { vocabulary.ab })
  support.edit(folder .. "/config.json", { model_type = "olmo2" })
  t.equal(ms.tokenizer.load(folder):encode "ab", { vocabulary.a, vocabulary.b })
end)

t.test("a setting that is not implemented, or makes no sense, is refused by name", function()
  local linear = { rope_type = "linear", factor = 2 }
  local cases = {
    { "qwen3", { model_type = "qwen2_moe" }, 'model_type = "qwen2_moe" is not implemented', "qwen3, " },
    { "mistral", { model_type = "mistrall" }, "did you mean 'mistral'?" },
    { "qwen2", { use_mrope = true }, "use_mrope = true" },
    { "qwen2", { partial_rotary_factor = 0.5 }, "partial_rotary_factor = 0.5" },
    { "qwen2", { rope_scaling = { type = "dynamic", factor = 2 } }, '"dynamic" is not implemented' },
    { "qwen3", { use_sliding_window = false }, "no sliding_window is in use" },
    { "qwen3", { layer_types = { "full_attention" } }, "layer_types has 1 entries" },
    { "qwen3", { layer_types = { "full_attention", "linear_attention" } }, "layer_types", "'linear_attention'" },
    { "mistral", { layer_types = { "full_attention", "full_attention" } }, "layer_types" },
    { "gemma2", { hidden_activation = "gelu" }, 'hidden_activation = "gelu"' },
    { "gemma3", { use_bidirectional_attention = true }, "use_bidirectional_attention" },
    { "gemma3", { rope_parameters = { sliding_attention = linear } }, "sliding_attention.rope_type" },
    { "gemma3-vision", { text_config = "text" }, "text_config must be a table" },
    { "phi3", { auto_map = { AutoModelForCausalLM = "mine.Model" } }, "mine.Model" },
    { "phi3-long", { partial_rotary_factor = 1 }, "short_factor has 3 numbers", "5 rotary frequencies" },
    { "smollm3", { no_rope_layers = { 1, 0 } }, "no_rope_layers has 2 entries" },
    { "olmo2", { clip_qkv = 8 }, "clip_qkv" },
    { "gpt-neox", { rope_theta = 7 }, "rope_theta = 7", "rotary_emb_base" },
    { "gpt-neox", { rotary_pct = 0.01 }, "rotates no part" },
  }
  for _, case in ipairs(cases) do
    support.refuses(edited(case[1], case[2]), "config.json", table.unpack(case, 3))
  end
end)
