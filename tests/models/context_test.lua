-- Context parallelism: the run of one rank, with the traffic and the memory that its formulas give.
local ms = require "moonshard"
local t = require "tests.support"
local compiling = require "moonshard.engine.compiling"
local support = require "tests.models.support"

-- Each run is a model of context_runs.lua, and the source of its mesh and of its Trainer's options.
local function train(ranks, runs, steps)
  local lines = {}
  for i, run in ipairs(runs) do
    local line = "{ model = %q, mesh = { %s }, options = { %s, %s }, steps = %d },"
    local layout = ranks > 1 and run.options or ""
    lines[i] = line:format(run.model, ranks > 1 and run.mesh or "", run.always or "dtype = 'float32'", layout, steps)
  end
  local list = t.file("return {" .. table.concat(lines, "\n") .. "}")
  local command = { "run", "-n", ranks, "--threads", "1", "tests/models/context_runs.lua", list }
  local result = t.run(command, { timeout = 240 })
  assert(result.code == 0, result.stderr)
  return assert(load("return {" .. result.stdout .. "}"))()
end

-- A layout lists its models' names, and has the other fields of a run.
local function compare(ranks, layouts, steps)
  local runs = {}
  for _, layout in ipairs(layouts) do
    for model in layout[1]:gmatch "%S+" do
      runs[#runs + 1] = { model = model, mesh = layout.mesh, options = layout.options or "", always = layout.always }
    end
  end
  local expected, got = train(1, runs, steps), train(ranks, runs, steps)
  t.equal(#got, #runs)
  for i, run in ipairs(runs) do
    local label = ("%s on { %s } with { %s }"):format(run.model, run.mesh, run.options)
    t.close(got[i].losses, expected[i].losses, { atol = 1e-5 }, label .. ": losses")
    t.close(got[i].norms, expected[i].norms, { rtol = 1e-4 }, label .. ": norms")
    t.equal(got[i].warnings, "", label)
  end
end

t.test("cp = 3 gives one rank's run by heads, by repeated key heads and by folded queries", function()
  compare(3, { { "gpt llama few_llama", mesh = "cp = 3" } }, 4)
end)

local ALL = "gpt few_gpt llama few_llama mistral few_gemma olmo qwen bert few_bert t5 few_t5 xl few_xl yuan filter"

t.test("cp = 2 and 4 keep to it for 20 steps", { slow = true }, function()
  compare(2, { { "gpt odd_gpt llama mistral olmo", mesh = "cp = 2" } }, 20)
  compare(4, { { "gpt few_gpt llama few_gemma few_t5", mesh = "cp = 4" } }, 20)
end)

t.test("cp = 3 gives one rank's run of each family", { slow = true }, function()
  compare(3, { { ALL, mesh = "cp = 3" } }, 5)
end)

t.test("so it does with tp, with and without sequence parallelism", { slow = true }, function()
  compare(4, {
    { "gpt llama few_llama olmo bert t5 few_xl yuan", mesh = "cp = 2, tp = 2", options = "sequence_parallel = true" },
    { "llama few_t5", mesh = "cp = 2, tp = 2", options = "recompute = 'selective'" },
  }, 5)
end)

t.test("so it does with dp, pp, shards, recomputation, chunked heads and LoRA", { slow = true }, function()
  local chunks = "logit_bytes = 256, micro_batch_size = 2"
  compare(4, {
    { "gpt odd_gpt", mesh = "cp = 2", options = "shard_parameters = true, micro_batch_size = 1, recompute = 'full'" },
    { "llama odd_gpt", mesh = "cp = 2", options = "shard_optimizer = true, logit_bytes = 256" },
    { "llama odd_gpt t5 bert", mesh = "cp = 2, pp = 2", options = chunks .. ", schedule = 'zb-h1'" },
    { "gpt few_llama", mesh = "cp = 2, tp = 2", options = chunks .. ", sequence_parallel = true" },
    { "llama few_llama", mesh = "cp = 4", always = "lora = { rank = 2, dropout = 0.1 }" },
  }, 5)
end)

t.test("so does a mixture of experts, with and without ep", { slow = true }, function()
  compare(4, {
    { "mixtral sequence_mixtral", mesh = "cp = 2, ep = 2", options = "micro_batch_size = 1" },
    { "mixtral", mesh = "cp = 2, ep = 2", options = "shard_parameters = true" },
    { "mixtral sequence_mixtral", mesh = "cp = 2, tp = 2", options = "sequence_parallel = true" },
  }, 5)
end)

t.test("so do the heads that classify a text or find a span", { slow = true }, function()
  compare(3, { { "last_llama first_bert span_bert roberta", mesh = "cp = 3" } }, 5)
end)

t.test("so it does on 8 ranks", { slow = true }, function()
  local options = "sequence_parallel = true, micro_batch_size = 1, recompute = 'full'"
  compare(8, {
    { "llama few_gpt", mesh = "cp = 2, tp = 2, pp = 2", options = options },
    { "llama few_gpt", mesh = "cp = 2, tp = 2", options = options .. ", shard_parameters = true" },
  }, 3)
end)

local ROWS, LENGTH, SIZE, LAYERS = 2, 48, 8, 2

local function lowered(heads, kv_heads, options, length, layers)
  options.model = ms.models.llama {
    layers = layers or LAYERS,
    heads = heads,
    kv_heads = kv_heads,
    width = heads * SIZE,
    context = 4096,
    vocabulary = 31,
  }
  options.optimizer = ms.optim.sgd { lr = 0.1 }
  local trainer <close> = ms.Trainer(options)
  local ids = ms.randint({ ROWS * ms.mesh().dp.size, length or LENGTH }, { high = 31, seed = 1 })
  local batch = { tokens = ids, labels = ids }
  return trainer:lowered(batch, "step"), compiling.executable_for(trainer, "step", batch, "step").job:costs()
end

local function elements(value)
  local count = 1
  for _, extent in ipairs(value.shape) do
    count = count * extent
  end
  return count
end

-- The elements that go into the first layer's collectives, by direction and type.
local function traffic(heads, kv_heads)
  local sums = {}
  for _, op in ipairs(lowered(heads, kv_heads, {}).ops) do
    if op.communicates and (op.scope or ""):find "^block1" then
      local key = (op.role & 1 == 0 and "forward " or "backward ") .. op.type
      sums[key] = (sums[key] or 0) + elements(op.inputs[1])
    end
  end
  return sums
end

t.test("a layer's collectives are attention's, of the sizes that its form gives", { ranks = 3 }, function()
  ms.init { cp = 3 }
  local head = ROWS * LENGTH * SIZE // 3 -- a rank's positions of one
  t.equal(traffic(6, 3), { ["forward all_to_all"] = 2 * (6 + 3) * head, ["backward all_to_all"] = 2 * (6 + 3) * head })
  t.equal(traffic(6, 1), traffic(6, 3), "a key head for each rank")
  t.equal(traffic(4, 2), {
    ["forward all_to_all"] = 2 * 4 * head, -- the fold, of which half stays
    ["forward all_gather"] = 2 * 2 * head,
    ["backward all_to_all"] = 2 * 4 * head,
    ["backward all_gather"] = 2 * 2 * head,
    ["backward reduce_scatter"] = 3 * 2 * 2 * head,
  })
end)

t.test("every rank has an equal share of the causal work, which cuDNN can take", { ranks = 3 }, function()
  ms.init { cp = 3 }
  for _, heads in ipairs { 6, 4 } do
    local flops = 0
    for _, op in ipairs((select(2, lowered(heads, 2, { dtype = "bfloat16" })))) do
      flops = flops + (op.type == "attention" and op.flops or 0)
      assert(not op.attention or op.attention.cudnn[9] == "dense", op.type)
    end
    t.equal(flops, LAYERS * 4 * ROWS * heads * SIZE * LENGTH * (LENGTH + 1) / 2 / 3, heads)
  end
end)

t.test("activation memory falls as 1 / cp", { ranks = 4 }, function()
  for _, heads in ipairs { 8, 7 } do
    local bytes = {}
    for _, cp in ipairs { 1, 2, 4 } do
      ms.init { cp = cp }
      bytes[cp] = lowered(heads, heads == 8 and 4 or 1, {}, 4096).arena_bytes
    end
    -- Attention's result is kept twice, as attention and as the next linear read it. That is under a tenth of a layer.
    t.close({ 2 * bytes[2], 4 * bytes[4] }, { bytes[1], bytes[1] }, { rtol = 0.1 }, heads)
  end
end)

t.test("selective recomputation keeps no copy of attention's result, for one more all-to-all", { ranks = 3 }, function()
  ms.init { cp = 3 }
  local function exchanges(options)
    local counts = { [0] = 0, 0 }
    for _, op in ipairs(lowered(6, 3, options).ops) do
      counts[op.role & 1] = counts[op.role & 1] + (op.type == "all_to_all" and 1 or 0)
    end
    return { forward = counts[0], backward = counts[1] }
  end
  local kept = exchanges {}
  t.equal(exchanges { recompute = "selective" }, { forward = kept.forward, backward = kept.backward + LAYERS })
  local split = lowered(6, 3, { recompute = "selective" }, 768, 8).arena_bytes
  ms.init {}
  t.close(3 * split, lowered(6, 3, { recompute = "selective" }, 768, 8).arena_bytes, { rtol = 0.01 })
end)

t.test("a cp that splits nothing is an error, as is a recurrent model", { ranks = 3 }, function()
  ms.init { cp = 3 }
  local function step(model, batch)
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0.1 } }
    trainer:step(batch)
  end
  t.fails(function()
    step(function(batch)
      return ms.nn.linear("out", batch.x, 1):mean()
    end, { x = ms.ones { 2, 6, 4 } })
  end, "cp = 3 splits nothing", "ms.place(x, { cp = ms.split(2) })", "ms.from_block")
  local ids = ms.zeros({ 2, 6 }, { dtype = "int64" })
  t.fails(function()
    step(ms.models.rnn { width = 4, vocabulary = 5 }, { tokens = ids, labels = ids })
  end, "rnn: each time step needs the one before", "use cp = 1")
end)

t.test("more cp ranks than positions are refused", function()
  local result = t.run(support.words("plan -n 16 pretrain_gpt --cp 16 " .. support.TINY))
  assert(result.code ~= 0)
  t.contains(result.stderr, "--seq-length 13; use --cp 13 or less")
end)

t.test("the script's losses, validation and samples are one rank's", { slow = true }, function()
  local flags = "--train-iters 4 --global-batch-size 4 --split 90,10 --eval-iters 2 --sample-length 12 --data-path "
    .. support.text_file()
  local expected, wanted = support.train(1, { flags })
  local got, printed = support.train(3, { flags .. " --cp 3" })
  t.close(support.column(got[1], "loss"), support.column(expected[1], "loss"), { atol = 1e-5 })
  t.close(got[1].validations, expected[1].validations, { atol = 1e-5 })
  t.equal(assert(printed:match "sample:.*"), wanted:match "sample:.*")
end)

t.test("values and gradients move between any two placements on tp and cp", { ranks = 4, slow = true }, function()
  local placements = {}
  for _, tp in ipairs { "replicated", ms.split(2), ms.split(3), ms.split(3, 2) } do
    for _, cp in ipairs { "replicated", ms.split(2), ms.split(3, 3) } do
      placements[#placements + 1] = { tp = tp, cp = cp }
    end
  end
  local function run(mesh, shape, from)
    ms.init(mesh)
    local trainer <close> = ms.Trainer {
      model = function(batch)
        local outputs, total = {}, ms.place(batch.x, { cp = ms.split(2) }):sum()
        for i, to in ipairs(placements) do
          local x = ms.sin(ms.place(batch.x * ms.param("w" .. i, { shape[2], shape[3] }), from))
          outputs["y" .. i] = ms.dropout(ms.place(x, to), 0.2) * x + ms.shift(x, 2, 1)
          total = total + (outputs["y" .. i] ^ 2):mean()
        end
        return total, outputs
      end,
      optimizer = ms.optim.sgd { lr = 0.1 },
    }
    local batch = { x = ms.randn(shape, { seed = 1 }) }
    return { trainer:step(batch).grad_norm, trainer:predict(batch) }
  end
  for _, shape in ipairs { { 2, 8, 12 }, { 2, 7, 18 } } do
    local expected = run({}, shape, {})
    for i, from in ipairs(placements) do
      t.close(run({ tp = 2, cp = 2 }, shape, from), expected, nil, i)
    end
  end
end)
