-- Models of awkward shapes give the one-rank result in a pipeline.
local ms = require "moonshard"
local support = require "tests.pipeline.support"
local t = require "tests.support"
local nn = ms.nn

local LENGTH, WIDTH, VOCABULARY = support.LENGTH, support.WIDTH, support.VOCABULARY

local function batches(...)
  local list = {}
  for i, rows in ipairs { ... } do
    list[i] = support.tokens(rows, i)
  end
  return list
end

t.test("every schedule runs 1, 2, 3 and 5 microbatches", { ranks = 4 }, function()
  local variants = support.each_schedule { micro_batch_size = 2 }
  support.compare({ model = support.gpt(8) }, batches(2, 3, 6, 9), { pp = 4 }, variants)
end)

t.test("a user's schedule may reorder the microbatches and choose the owners", { ranks = 2 }, function()
  local function backwards(p)
    local actions = {}
    for _, pass in ipairs { { "forward", 1, 2, 1 }, { "backward_input", 2, 1, -1 }, { "backward_weight", 1, 2, 1 } } do
      for m = p.microbatches, 1, -1 do
        for chunk = pass[2], pass[3], pass[4] do
          actions[#actions + 1] = { pass[1], m, chunk }
        end
      end
    end
    return actions, function(stage)
      return 1 - stage // 2
    end
  end
  local variant = { schedule = backwards, chunks = 2, micro_batch_size = 2 }
  support.compare({ model = support.gpt(4) }, batches(5, 2), { pp = 2 }, { variant })
end)

local function cross_attention(x, memory)
  local _ <close> = ms.name_scope "cross"
  local by_head = { unit = WIDTH // 2 }
  local q = nn.column_linear("query", nn.layer_norm("norm", x), WIDTH, by_head)
  local k, v = nn.column_linear("key", memory, WIDTH, by_head), nn.column_linear("value", memory, WIDTH, by_head)
  return nn.row_linear("out", ms.attention(q, k, v, { heads = 2 }), WIDTH, by_head)
end

-- Both halves and the head read one token table, and both halves one position table.
local function encoder_decoder(split_rank)
  return function(batch)
    local x = nn.vocab_embedding("tokens", batch.source, VOCABULARY, WIDTH, { init = ms.initializers.normal {} })
    local tokens = ms.get_param "tokens.weight"
    local positions = ms.param("positions", { LENGTH + 2, WIDTH })
    x = x + positions
    for i = 1, 3 do
      local _ <close> = ms.layer("encoder" .. i)
      x = x + ms.dropout(nn.attention("attn", nn.layer_norm("norm", x), 2), 0.1)
    end
    local memory, y = nn.layer_norm("encoder_norm", x), nil
    for i = 1, 3 do
      local _ <close> = ms.layer("decoder" .. i, { stage = i == 1 and split_rank or nil })
      y = y
        or nn.vocab_embedding("tokens", batch.tokens, VOCABULARY, WIDTH, { weight = tokens })
          + positions:slice(1, 1, LENGTH)
      y = y + nn.attention("attn", nn.layer_norm("norm", y), 2, { causal = true })
      y = y + ms.dropout(cross_attention(y, memory), 0.1)
    end
    local logits = nn.column_linear("head", nn.layer_norm("norm", y), VOCABULARY, { weight = tokens, bias = false })
    return ms.cross_entropy(logits, batch.labels)
  end
end

t.test("an encoder-decoder is cut at its split rank, with its tables tied across it", { ranks = 4 }, function()
  local pairs_of_text = batches(5, 6)
  for i, batch in ipairs(pairs_of_text) do
    batch.source = support.tokens(batch.tokens.shape[1], 10 + i, LENGTH + 2).tokens
  end
  for split, embedding_group in ipairs { { 0, 1, 3 }, { 0, 2, 3 }, { 0, 3 } } do
    local common = { model = encoder_decoder(split), micro_batch_size = 2 }
    support.compare(common, pairs_of_text, { pp = 4 }, { { schedule = split == 2 and "zb-h1" or "1f1b" } })
    local trainer <close> = ms.Trainer(common)
    trainer:prepare(pairs_of_text[1])
    local holders = {}
    for _, param in ipairs(trainer:params()) do
      holders[param.name] = param.ranks
    end
    t.equal({ holders["tokens.weight"], holders.positions }, { embedding_group, { 0, split } })
    t.equal({ holders["encoder_norm.weight"], holders["decoder1.norm.weight"] }, { { split - 1 }, { split } })
  end
  local variant = { micro_batch_size = 2, sequence_parallel = true, recompute = "full" }
  support.compare({ model = encoder_decoder(1) }, pairs_of_text, { pp = 2, tp = 2 }, { variant })
end)

-- A U-Net's skips, a layer that is used twice, ids that cross a cut, a detached value and a loss on the first stage.
local function tangled(batch)
  local x, skips, ids = nn.embedding("tokens", batch.tokens, VOCABULARY, WIDTH, { init = 0.3 }), {}, nil
  x = x * ms.param("positions", { LENGTH, WIDTH }, { init = ms.initializers.normal {} })
  local early = ms.mse_loss(nn.linear("probe", x, 1), ms.zeros { 1 }:expand { x.shape[1], LENGTH, 1 })
  for i = 1, 8 do
    local _ <close> = ms.layer("block" .. (i == 7 and 2 or i), { reuse = true })
    x = ms.tanh(nn.linear("mix", i > 4 and x + skips[9 - i] or x, WIDTH))
    skips[i], ids = x, ids or ms.argmax(x)
  end
  x = x + ms.detach(skips[2]) + nn.embedding("codes", ids, WIDTH, WIDTH)
  return ms.cross_entropy(nn.linear("head", x, VOCABULARY), batch.labels) + 0.5 * early
end

t.test("values skip stages, and layers share weights across them", { ranks = 4 }, function()
  local variants = support.each_schedule { micro_batch_size = 2, recompute = "full", recompute_layers = 2 }
  support.compare({ model = tangled }, batches(7, 3), { pp = 4 }, { variants[3], variants[4], variants[6] })
end)

t.test("shares of values may be uneven, skip stages, or stay on their rank", { ranks = 6, slow = true }, function()
  local variants = support.each_schedule { micro_batch_size = 2 }
  support.compare({ model = tangled }, batches(7, 3), { tp = 3, pp = 2 }, variants)
  support.compare({ model = tangled }, batches(7, 3), { tp = 2, pp = 3 }, { variants[3], variants[4], variants[6] })
end)

-- Each of three stages adds a parameter to a [rows, 64] activation. The last also reads the first's result.
local function with_skip(batch)
  local x, first = batch.x, nil
  for i = 1, 3 do
    local _ <close> = ms.layer("layer" .. i)
    x = ms.tanh(x + ms.param("bias", { 64 }, { init = 0.1 * i }))
    first = first or ms.exp(x)
  end
  return ms.mse_loss(x * first, 0)
end

t.test("each tp rank sends half of an activation, which only its readers gather", { ranks = 6 }, function()
  local batch = { x = ms.randint({ 6, 64 }, { high = 3, seed = 1 }):cast "float32" }
  support.compare({ model = with_skip }, { batch }, { tp = 2, pp = 3 }, { { micro_batch_size = 2 } })
  local trainer <close> = ms.Trainer { model = with_skip, micro_batch_size = 2 }
  trainer:evaluate(batch)
  local before = ms.usage().traffic
  trainer:evaluate(batch)
  local after, whole, stage = ms.usage().traffic, 6 * 64 * 4, ms.mesh().pp.rank + 1
  local results = 8 -- the loss and its count are broadcast
  t.close(after.pp.bytes - before.pp.bytes, ({ 2, 4, 2 })[stage] * whole / 2, { atol = results })
  t.equal(after.pp.starts - before.pp.starts, ({ 3, 6, 3 })[stage])
  t.equal(after.tp.bytes - before.tp.bytes, ({ 0, 1, 2 })[stage] * whole)
  local line = stage == 1 and "send(activations from stage 0 to 1" or "recv(activations from stage " .. stage - 2
  t.contains(trainer:lowered(batch, "evaluate").listing, "start " .. line, "-- 512 bytes")
end)

t.test("a stage that runs ahead does not fill a box that is still being sent", { ranks = 2 }, function()
  local function lopsided(batch) -- its boxes are too large for MPI to copy when a send starts
    local x = batch.x
    for i = 1, 40 do
      local _ <close> = ms.layer("layer" .. i, { stage = i == 2 and 1 or nil })
      x = x + ms.tanh(x * ms.param("gain", {}, { init = 0.01 }))
    end
    return ms.mse_loss(x, batch.x)
  end
  local batch = { x = ms.randint({ 16 * 64, 128 }, { high = 2, seed = 1 }):cast "float32" }
  support.compare({ model = lopsided }, { batch }, { pp = 2 }, { { schedule = "gpipe", micro_batch_size = 64 } })
end)

t.test("stages may be frozen, at either end or all but a tied table", { ranks = 4 }, function()
  for _, pattern in ipairs { "^block4", "^block1", "^tokens" } do
    local common = { model = support.gpt(4), micro_batch_size = 2, shard_optimizer = true }
    function common.trainable(name)
      return name:find(pattern)
    end
    support.compare(common, batches(7, 3), { pp = 2 }, { {}, { schedule = "zb-v" } })
  end
end)

t.test("DistributedFusedLamb clips and adapts whole tensors", { ranks = 4 }, function()
  local function common(options)
    local lamb = ms.optim.DistributedFusedLamb(support.merged({ learning_rate = 0.01, grad_clip = 0.1 }, options))
    return { model = support.gpt(2), optimizer = lamb, micro_batch_size = 2, trainable = support.has_gradient }
  end
  support.compare(common(), batches(7, 4, 5), { pp = 2 }, { {} })
  local each_replica = common { clip_after_allreduce = false } -- this depends on dp, so both meshes have dp = 2
  local expected = support.train({ tp = 2 }, each_replica, batches(7, 4, 5))
  support.same_run(support.train({ pp = 2 }, each_replica, batches(7, 4, 5)), expected)
end)

t.test("a sequence that is shorter than tp, or does not divide by it, is split too", { ranks = 4 }, function()
  local short = { support.tokens(3, 1, 1), support.tokens(3, 2, 3), support.tokens(3, 3, 5) }
  support.compare({ model = support.gpt(2) }, short, { tp = 4 }, { { sequence_parallel = true } })
  support.compare({ model = support.gpt(2) }, short, { tp = 2, pp = 2 }, { { sequence_parallel = true } })
end)

t.test("recomputation repeats the dropout masks, to the bit", function()
  local options = { model = support.gpt(3), micro_batch_size = 2 }
  local expected = support.train({}, options, batches(5, 4))
  for _, mode in ipairs { { "selective", 1 }, { "full", 1 }, { "full", 2 } } do
    options.recompute, options.recompute_layers = table.unpack(mode)
    t.equal(support.train({}, options, batches(5, 4)), expected, mode[1])
  end
end)

local function random_setting(seed)
  math.randomseed(seed)
  local function pick(...)
    return (select(math.random(select("#", ...)), ...))
  end
  local ranks, mesh = ms.world_size(), {}
  repeat
    mesh.pp, mesh.tp = pick(1, 2, 2, 3, 4), pick(1, 2, 4)
  until ranks % (mesh.pp * mesh.tp) == 0
  local schedule = pick(table.unpack(support.SCHEDULES))
  local chunks = ({ ["1f1b"] = 1, ["zb-h1"] = 1, ["zb-v"] = 2 })[schedule] or math.random(3)
  local method = pick("sgd", "adamw", "lamb")
  local common = {
    model = support.gpt(mesh.pp * chunks + math.random(0, 2)),
    optimizer = ms.optim[method] { lr = method == "sgd" and 0.05 or 1e-3, clip = pick(0, 0.5), weight_decay = 0.1 },
    trainable = method ~= "sgd" and support.has_gradient or nil,
  }
  local variant = {
    schedule = schedule,
    chunks = chunks,
    micro_batch_size = pick(1, 2, 3, nil),
    shard_optimizer = pick(true, false),
    sequence_parallel = pick(true, false),
    recompute = pick("full", "selective", nil),
    recompute_layers = math.random(3),
  }
  return common, batches(math.random(9), math.random(9), math.random(9)), mesh, { variant }
end

local function compare_random(first_seed, last_seed)
  for seed = first_seed, last_seed do
    local ok, why = pcall(support.compare, random_setting(seed))
    assert(ok, ("seed %d: %s"):format(seed, why))
  end
end

t.test("random layouts, schedules, optimizers and options train as one rank does", { ranks = 4 }, function()
  compare_random(1, 5)
end)

t.test("many more of them do", { ranks = { 6, 8 }, slow = true }, function()
  compare_random(6, 20)
end)
