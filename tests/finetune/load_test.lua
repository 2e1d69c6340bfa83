local ms = require "moonshard"
local core = require "moonshard.core"
local formats = require "tests.formats.support"
local support = require "tests.pipeline.support"
local t = require "tests.support"

local GPT, LLAMA = formats.FIXTURES .. "hf-gpt2", formats.FIXTURES .. "hf-llama"

local function batch(step)
  local chosen, rejected = support.tokens(5, step, 6), support.tokens(5, step + 50, 6)
  return { a = chosen.tokens, a_labels = chosen.labels, b = rejected.tokens, b_labels = rejected.labels }
end

local function score(model, feeds, side)
  local _, outputs = model { tokens = feeds[side] }
  return -ms.cross_entropy(outputs.logits, feeds[side .. "_labels"], { reduction = "none" }):sum(2)
end

-- A preference loss, in which each model is called twice.
local function preferring(policy, reference, options)
  local function model(feeds)
    local a, b = score(reference, feeds, "a"), score(reference, feeds, "b")
    return ms.softplus((score(policy, feeds, "b") - b) - (score(policy, feeds, "a") - a)):mean()
  end
  local optimizer = ms.optim.adamw { lr = 3e-3, epsilon = 1e-4 }
  return ms.Trainer(support.merged({ model = model, optimizer = optimizer }, options))
end

local function tuning(path, options, name)
  local policy = ms.models.load(path, { dropout = false, name = name })
  return preferring(policy, ms.models.reference(policy), options)
end

local function train(trainer, steps, alone)
  local losses = {}
  for i = 1, steps do
    losses[i] = trainer:step(alone and support.whole(batch(trainer.steps % 2)) or batch(trainer.steps % 2)).loss
  end
  return losses
end

local function shared_path()
  local path = ms.broadcast_table({ path = ms.tensor({ t.path():byte(1, -1) }, "int32") }).path:totable()
  return string.char(table.unpack(path))
end

-- What a stored model gives one side of the first batch, as a Trainer's whole model.
local function plain_scores(path, side)
  local source <close> = ms.checkpoint.open(path)
  local trainer <close> = ms.Trainer { model = ms.models.build(source.model) }
  trainer:load(path)
  local logits = trainer:predict({ tokens = batch(0)[side] }).logits
  return -ms.cross_entropy(logits, batch(0)[side .. "_labels"], { reduction = "none" }):sum(2)
end

local function plain_loss(policy, reference)
  local a = plain_scores(policy, "a") - plain_scores(reference, "a")
  return ms.softplus(plain_scores(policy, "b") - plain_scores(reference, "b") - a):mean():item()
end

t.test("a loaded model gives its stored logits without a load, alone or beside a frozen other", function()
  local logits = ms.json.read(formats.FIXTURES .. "logits.json")
  local alone <close> = ms.Trainer { model = ms.models.load(LLAMA) }
  t.close(alone:predict({ tokens = ms.tensor(logits.tokens, "int64") }).logits[1], logits["hf-llama"], { atol = 5e-5 })
  t.equal(ms.models.describe(alone.options.model).family, "llama")
  local teacher = ms.models.load(GPT, { name = "teacher", trainable = false })
  local both <close> = preferring(ms.models.load(LLAMA), teacher)
  t.close(train(both, 3)[1], plain_loss(LLAMA, GPT))
  t.equal(both:param "teacher.tokens.weight", ms.checkpoint.open(GPT):read "tokens.weight")
end)

for _, case in ipairs { { "in full" }, { "under a name", nil, "policy" }, { "with LoRA", { rank = 2 }, "policy" } } do
  local claim = ("a model tuned %s against its reference resumes, exports and loads alone"):format(case[1])
  t.test(claim, { slow = not case[2] }, function()
    local base, dir, folder = formats.copy "hf-gpt2", t.path(), t.path()
    local first <close> = tuning(base, { lora = case[2] }, case[3])
    t.close(train(first, 3)[1], math.log(2))
    first:save(dir)
    first:export(folder)
    core.remove(base)
    local want = first:evaluate(batch(0)).loss
    assert(want < 0.6)
    t.close(plain_loss(folder, GPT), want, { atol = 2e-5 })
    t.close(plain_loss(dir, GPT), want, { atol = 2e-5 })
    assert(core.stat(folder .. "/tokenizer.json"))
    local second <close> = tuning(dir, { lora = case[2] }, case[3])
    second:load(dir)
    t.equal(train(second, 2), train(first, 2))
    t.equal(second.store.specs["reference.tokens.weight"] == nil, case[2] ~= nil)
  end)
end

t.test("loaded models train as on one rank, on every layout", { ranks = 2, slow = true }, function()
  for _, lora in ipairs { false, { rank = 2 } } do
    ms.init {}
    local alone <close> = tuning(GPT, { lora = lora or nil })
    local want = train(alone, 4, true)
    for _, layout in ipairs {
      { { tp = 2 }, { sequence_parallel = true } },
      { {}, { micro_batch_size = 2, recompute = "full" } },
      { {}, { shard_parameters = true } },
      { { pp = 2 }, { micro_batch_size = 2 } },
    } do
      ms.init(layout[1])
      local options, dir = support.merged(layout[2], { lora = lora or nil }), shared_path()
      local first <close> = tuning(GPT, options)
      t.close(train(first, 2), { want[1], want[2] }, { atol = 2e-5 })
      first:save(dir)
      ms.init {}
      local second <close> = tuning(dir, { lora = lora or nil })
      second:load(dir)
      t.close(train(second, 2), { want[3], want[4] }, { atol = 2e-5 })
    end
  end
end)

t.test("what a changed configuration adds starts fresh, and LoRA trains it whole, also after a resume", function()
  local function tuned(path)
    local model = ms.models.load(path, { config = { tied = false } })
    return ms.Trainer { model = model, optimizer = ms.optim.adamw {}, lora = { rank = 2 } }
  end
  local first <close>, dir, data = tuned(GPT), t.path(), support.tokens(3, 1)
  first:step(data)
  assert(first:grad("head.weight"):max():item() > 0 and not first.store.specs["head.weight.lora_a"])
  t.equal(first:param "tokens.weight", ms.checkpoint.open(GPT):read "tokens.weight")
  first:save(dir)
  local second <close> = tuned(dir)
  second:load(dir)
  t.equal(second:step(data).loss, first:step(data).loss)
  t.equal(second:param "head.weight", first:param "head.weight")
end)

t.test("a loaded model has dropout while it trains, unless that is turned off", function()
  for dropout, differs in pairs { [true] = true, [false] = false } do
    local model, data = ms.models.load(GPT, { dropout = dropout }), support.tokens(3, 1)
    local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.adamw {} }
    t.equal(math.abs(trainer:evaluate(data).loss - trainer:step(data).loss) > 1e-4, differs)
  end
end)

t.test("mistakes with loaded models are named", function()
  t.fails(function()
    local trainer <close> = preferring(ms.models.load(GPT), ms.models.load(GPT, { trainable = false }))
    train(trainer, 1)
  end, "two models have no name", 'name = "reference"')
  t.fails(function()
    ms.models.load(GPT) { tokens = batch(0).a }
  end, "only in a Trainer")
  t.fails(function()
    ms.models.load(GPT, { config = { heads = 3, kv_heads = 3, head_size = 4 } })
  end, "'heads' is 6 in the checkpoint, but 3 in the model")
  local two <close> = preferring(ms.models.load(GPT, { name = "x" }), ms.models.load(LLAMA, { name = "y" }))
  local folder = t.path()
  two:prepare(batch(0))
  t.fails(function()
    two:export(folder)
  end, "'x', 'y'", "--model")
  two:export(folder, { model = "y" })
  formats.check_logits(ms.formats.open(folder), "hf-llama")
end)

t.test("each call's head runs in chunks, to the same losses", { slow = true }, function()
  for _, lora in ipairs { false, { rank = 2, targets = { "tokens", "query" } } } do
    local whole <close> = tuning(GPT, { lora = lora or nil })
    local chunked <close> = tuning(GPT, { lora = lora or nil, logit_bytes = 4 * 23 * 4 })
    t.close(train(chunked, 3), train(whole, 3))
    local most = 0
    for rows, length in chunked:lowered(batch(0)).listing:gmatch "%[(%d+), (%d+), 23%]" do
      most = math.max(most, rows * length)
    end
    t.equal(most, 4)
  end
end)
