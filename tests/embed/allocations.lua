-- The work in which allocations_main.c fails each allocation. A stage follows the earlier ones, runs again after it
-- has failed, and checks its own results. Each trial has a `folder` of its own.
local ms = require "moonshard"
local nn = ms.nn

---@type any
local custom = ms

local stages = {}
local function stage(name, body)
  stages[#stages + 1] = { name = name, body = body }
end

local function near(a, b)
  assert(math.abs(a - b) <= 1e-5 * math.abs(b), "a wrong result")
end

local function model(batch)
  local x = batch.x
  for i = 1, 2 do
    local _ <close> = ms.layer("block" .. i)
    x = nn.row_linear("down", ms.dropout(nn.column_linear("up", nn.layer_norm("norm", x), 4), 0.1), 3)
  end
  return ms.mse_loss(custom.gate(x, ms.tensor { 1, 2, 3 }), batch.x), { x = x }
end

local batch, trainer, loss

local function new_trainer()
  return ms.Trainer { model = model, optimizer = ms.optim.lamb {}, micro_batch_size = 2, recompute = "full" }
end

stage("init", function()
  ms.init { seed = 1, tp = ms.world_size() }
end)

stage("eager", function()
  batch = { x = ms.randn({ 3, 3 }, { seed = 1 }) }
  near(ms.all_reduce(ms.tensor({ 1, 2 }, "bfloat16"):reshape { 2, 1 }[2]):item(), 2 * ms.world_size())
end)

stage("step", function()
  trainer = trainer or new_trainer()
  assert(not trainer:step(batch).skipped)
end)

stage("look", function()
  trainer:set_param("block1.up.weight", trainer:param "block1.up.weight")
  assert(#trainer:grad "block1.up.weight" == 4 and trainer:lowered(batch).listing:find "gate_grad")
  loss = trainer:evaluate(batch).loss
  assert(#trainer:predict(batch).x == 3)
end)

stage("blocks", function()
  local main, startup = ms.Program(), ms.Program()
  local _ <close> = ms.program_guard(main, startup)
  local w = main:global_block():create_parameter { name = "w", shape = { 2 }, dtype = "float32", initializer = 3 }
  local gradient = ms.gradients(ms.all_reduce(ms.sum(w * w)), { w })[1]
  local executor, scope = ms.Executor(), ms.Scope()
  executor:run(startup, { scope = scope })
  near(executor:run(main:clone(), { scope = scope, fetch = { gradient.name } }):totable()[1], 6 * ms.world_size())
end)

stage("save", function(folder)
  trainer:save(folder .. "/saved", { extra = { note = "kept" } })
end)

stage("load", function(_, earlier)
  local fresh <close> = new_trainer()
  assert(fresh:load(earlier.save .. "/saved").note == "kept")
  near(fresh:evaluate(batch).loss, loss)
end)

stage("json", function()
  assert(ms.json.decode(ms.json.encode { a = { 1.5, "b" } }).a[1] == 1.5)
end)

for _, name in ipairs { "gpt2.json", "llama2.json", "llama3.json", "t5.json", "bert/vocab.txt" } do
  stage("tokenizer " .. name, function()
    local tokenizer = ms.tokenizer.load("tests/tokenizer/fixtures/" .. name)
    assert(tokenizer:decode(tokenizer:encode "the rain in spain, é"):find "the rain in spain")
  end)
end

for _, name in ipairs { "hf-llama", "megatron-v3" } do
  stage("open " .. name, function()
    local source = assert(ms.formats.open("tests/formats/fixtures/" .. name))
    assert(#source:read "tokens.weight" == source.model.vocabulary)
    source:close()
  end)
end

stage("export", function(folder)
  local source = assert(ms.formats.open "tests/formats/fixtures/hf-gpt2")
  ms.formats.export(source, folder .. "/exported")
  source:close()
end)

stage("corpus", function(folder)
  local file <close> = assert(io.open(folder .. "/text.jsonl", "w"))
  assert(file:write('{"text": "the rain in spain"}\n{"text": "stays mainly"}\n'):flush())
  local corpus = ms.data.open(folder .. "/text.jsonl", { cache = folder .. "/cache" })
  assert(corpus.size == 29)
end)

stage("generate", function()
  local llama = ms.models.llama { layers = 1, heads = 2, width = 8, hidden = 8, context = 8, vocabulary = 256 }
  local writer <close> = ms.Trainer { model = llama }
  assert(ms.models.generate(writer, "ab", { length = 2, context = 8 }))
end)

local earlier = {}

function _G.stage_name(index)
  return stages[index] and stages[index].name
end

function _G.run_stage(index, folder)
  earlier[stages[index].name] = folder
  stages[index].body(folder, earlier)
end
