-- BERT, T5, Transformer-XL, Yuan and the recurrent models against PyTorch, on one rank and on several.
local ms = require "moonshard"
local t = require "tests.support"
local expected = require "tests.models.other_expected"
local oracle = require "tests.models.oracle"
local other = require "tests.models.other"

local function each(body)
  for name, config in ms.sorted_pairs(other.CONFIGS) do
    body(name, config)
  end
end

t.test("the loss of each batch and every gradient match PyTorch's", function()
  each(function(name)
    other.compare(name, {})
    other.compare(name, {}, { recompute = "full" })
  end)
end)

t.test("so they do on tp, pp and dp, and nothing is gathered that need not be", { ranks = 4 }, function()
  each(function(name)
    other.compare(name, { tp = 2 }, { shard_optimizer = true })
    other.compare(name, { tp = 2, pp = 2 }, { sequence_parallel = true, recompute = "selective" })
  end)
end)

t.test("so they do with the other schedules", { ranks = 4, slow = true }, function()
  each(function(name, config)
    other.compare(name, { pp = 2 }, { schedule = "zb-h1", recompute = "full", shard_optimizer = true })
    if config.family == "t5" then -- the others have too few layers; other_scripts_test.lua has them
      other.compare(name, { tp = 2, pp = 2 }, { schedule = "zb-v", sequence_parallel = true })
      other.compare(name, { tp = 2, pp = 2 }, { chunks = 2, sequence_parallel = true, recompute = "full" })
    end
  end)
end)

t.test("a T5's decoder begins at the stage that it is told to", { ranks = 4 }, function()
  for stage = 1, 2 do
    other.compare("t5", { pp = 4 }, {}, { decoder_stage = stage })
    local trainer <close>, ranks = other.trainer("t5", {}, { decoder_stage = stage }), {}
    for _, parameter in ipairs(trainer:params()) do
      ranks[parameter.name] = parameter.ranks
    end
    t.equal({ ranks["encoder2.mlp.up.weight"], ranks["decoder1.attn.key.weight"] }, { { stage - 1 }, { stage } })
  end
end)

t.test("Yuan's filter sends only one position for each convolution, each way", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local trainer, sent = other.trainer("yuan", { sequence_parallel = true }), {}
  for _, op in ipairs(trainer:lowered(other.batch("yuan", 1), "step").ops) do
    if op.communicates and op.phase == "microbatch" and (op.scope or ""):find "^block1.filter.conv" then
      sent[#sent + 1] = op.type .. " " .. table.concat(op.inputs[1].shape, "x")
    end
  end
  local wide, narrow = "all_to_all 2x1x8", "all_to_all 2x1x4" -- 2 rows, of one position
  local forward = { wide, narrow, "all_to_all 2x0x4", "all_to_all 2x0x8" } -- the gradients come from the next rank
  local backward = { "all_to_all 2x0x8", "all_to_all 2x0x4", narrow, wide }
  t.equal(sent, ms.rank() == 0 and forward or backward)
end)

t.test("with a split sequence, a post-norm layer too has two reduce-scatters each way", { ranks = 2 }, function()
  ms.init { tp = 2 }
  for _, name in ipairs { "bert", "megatron_bert" } do
    local trainer, counts = other.trainer(name, { sequence_parallel = true }), { [0] = 0, 0 } -- forward, backward
    for _, op in ipairs(trainer:lowered(other.batch(name, 1), "step").ops) do
      if op.type == "reduce_scatter" and op.phase == "microbatch" then
        counts[op.role & 1] = counts[op.role & 1] + 1
      end
    end
    t.equal(counts, { [0] = 5, 5 }, name) -- two layers, and the embedding or the head
  end
end)

t.test("a 16-bit model's loss is within a rounding of PyTorch's", { ranks = 2 }, function()
  ms.init { tp = 2 }
  each(function(name)
    local trainer <close> = other.trainer(name, { dtype = "bfloat16", sequence_parallel = true })
    for step, loss in ipairs(expected[name].losses) do
      t.close(trainer:step(other.batch(name, step)).loss, loss, { rtol = 2 ^ -8 }, name)
    end
  end)
end)

t.test("BERT's fp32 options keep those parameters wide, and the activations narrow", function()
  for option, wide in pairs {
    fp32_embedding = { "^tokens%.", "^positions%.", "^types%." },
    fp32_tokentypes = { "^types%." },
    fp32_layernorm = { "norm%d?%." },
  } do
    for _, name in ipairs { "bert", "megatron_bert" } do
      local trainer <close> = other.trainer(name, { dtype = "float16" }, { [option] = true })
      for _, parameter in ipairs(trainer:params()) do
        local dtype = "float16"
        for _, pattern in ipairs(wide) do
          dtype = parameter.name:find(pattern) and "float32" or dtype
        end
        t.equal(parameter.dtype, dtype, option .. ": " .. parameter.name)
      end
      local batch = other.batch(name, 1)
      local out = trainer:predict(batch, { outputs = { "hidden", "logits" } })
      t.equal({ out.hidden.dtype, out.logits.dtype }, { "float16", "float16" }, option)
      t.close(trainer:step(batch).loss, expected[name].losses[1], { rtol = 2 ^ -11 }, option)
    end
  end
end)

t.test("an adapter of a float32 token table reaches a 16-bit tied head", function()
  local options = { dtype = "float16", lora = { targets = { "tokens" } } }
  local trainer, batch = other.trainer("bert", options, { fp32_embedding = true }), other.batch("bert", 1)
  trainer:set_param("tokens.weight.lora_b", ms.tensor(oracle.wave(19 * 8, 1)):reshape { 19, 8 } * 0.2)
  local merged = other.trainer("bert", { dtype = "float16" }, { fp32_embedding = true })
  merged:set_param("tokens.weight", ms.lora.merged(trainer:source()):read "tokens.weight")
  t.close(trainer:evaluate(batch).loss, merged:evaluate(batch).loss, { rtol = 2 ^ -11 })
  assert(math.abs(merged:evaluate(batch).loss - expected.bert.losses[1]) > 0.01)
end)

t.test("a Transformer-XL with no memory keeps packed documents apart", function()
  local trainer, tokens = other.trainer("xl", {}, { memory = 0 }), oracle.batch(1).tokens
  local key_start = ms.tensor({ { 0, 0, 2, 2, 2, 2 } }, "int64"):expand(tokens.shape)
  local alone = trainer:predict({ tokens = tokens:slice(2, 3) }).logits
  t.close(trainer:predict({ tokens = tokens, key_start = key_start }).logits:slice(2, 3), alone, { atol = 1e-5 })
end)

t.test("options and feeds that do not fit are refused by name", function()
  for _, case in ipairs {
    { "bert", { pooler = false }, "the next-sentence head reads the pooler" },
    { "bert", { activation = "swiglu" }, "activation must be" },
    { "bert", { context = 5 }, "at most context = 5" },
    { "t5", { form = "megatron" }, "needs `context`, and takes no buckets" },
    { "t5", { max_distance = 2 }, "max_distance = 2 must be above 3" },
    { "t5", { decoder_stage = 1, layers_per_stage = 1 }, "conflict" },
    { "xl", { width = 9, heads = 3 }, "must be even, not 9" },
    { "yuan", { head_size = 3 }, "must be even, not 3" },
    { "mlstm", { tied = true }, "tied embeddings must have the hidden state's width, 8, not 5" },
  } do
    t.fails(function()
      other.trainer(case[1], {}, case[2])
    end, case[3])
  end
  t.fails(function()
    ms.models.generate(other.trainer "bert", "a")
  end, "does not continue a text")
end)
