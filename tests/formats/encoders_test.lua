-- RoBERTa, DistilBERT and the heads of tasks, in and out of Hugging Face's files.
local ms = require "moonshard"
local support = require "tests.formats.support"
local t = require "tests.support"

local FOLDER = support.FIXTURES .. "encoders/"
local CASES = ms.json.read(FOLDER .. "outputs.json")

local function batch_of(case)
  local batch = {}
  for feed, rows in pairs(case.batch) do
    local first = type(rows[1]) == "table" and rows[1][1] or rows[1]
    batch[feed] = ms.tensor(rows, math.type(first) == "float" and "float32" or "int64")
  end
  return batch
end

local function check(path, name, options)
  options = options or {}
  options.model = ms.models.load(path)
  local trainer <close>, batch = ms.Trainer(options), batch_of(CASES[name])
  local outputs = trainer:predict(batch)
  outputs.loss = CASES[name].outputs.loss and trainer:evaluate(batch).loss
  for key, values in pairs(CASES[name].outputs) do
    t.close(outputs[key], values, { atol = 5e-5 }, name .. ": " .. key)
  end
end

local function exported(source)
  local folder = t.path()
  ms.formats.export(source, folder)
  return folder, ms.json.read(folder .. "/config.json")
end

t.test("each encoder and head gives transformers' outputs and loss", function()
  for name in pairs(CASES) do
    check(FOLDER .. name, name)
  end
end)

t.test("they do so on tp 2 x pp 2, with a short microbatch", { ranks = 4, slow = true }, function()
  ms.init { tp = 2, pp = 2 }
  for name in pairs(CASES) do
    check(FOLDER .. name, name, { micro_batch_size = 2, sequence_parallel = name:find "t%-" ~= nil })
  end
end)

t.test("each head trains on two ranks as on one", { ranks = 2, slow = true }, function()
  local function losses(name, mesh, options)
    ms.init(mesh)
    options.model, options.optimizer = ms.models.load(FOLDER .. name), ms.optim.sgd { lr = 0.05 }
    local trainer <close>, list = ms.Trainer(options), {}
    for i = 1, 3 do
      list[i] = trainer:step(batch_of(CASES[name])).loss
    end
    return list
  end
  for name in ("roberta-sequence distilbert-span bert-token llama-sequence"):gmatch "%S+" do
    local sharded = losses(name, { dp = 2 }, { shard_parameters = true, micro_batch_size = 1 })
    t.close(losses(name, { tp = 2 }, { sequence_parallel = true }), sharded, { atol = 1e-5 }, name)
    t.close(losses(name, { pp = 2 }, { recompute = "full" }), sharded, { atol = 1e-5 }, name)
  end
end)

t.test("an export has transformers' tensors, class, labels and settings", { slow = true }, function()
  for name in pairs(CASES) do
    local source <close> = support.open("encoders/" .. name)
    local folder, written = exported(source)
    local theirs, tensors = ms.json.read(FOLDER .. name .. "/config.json"), support.tensors_of(FOLDER .. name)
    if tensors["lm_head.decoder.bias"] then -- the other bias is never used
      tensors["lm_head.bias"] = tensors["lm_head.decoder.bias"]
    end
    t.equal(support.tensors_of(folder), tensors, name)
    local KEPT = [[architectures model_type id2label problem_type pad_token_id max_position_embeddings
      classifier_dropout seq_classif_dropout qa_dropout]]
    for key in KEPT:gmatch "%S+" do
      if theirs[key] and theirs[key] ~= ms.json.null then
        t.equal(written[key], theirs[key], name .. ": " .. key)
      end
    end
    check(folder, name)
  end
end)

t.test("a task's head takes the place of the masked-LM head, and is exported under its class", function()
  for name, class in pairs { roberta = "Roberta", distilbert = "DistilBert", ["../hf-llama"] = "Llama" } do
    local model = ms.models.load(FOLDER .. name, { config = { task = "sequence", labels = { "no", "yes" } } })
    local trainer <close> = ms.Trainer { model = model }
    t.equal(trainer:predict({ tokens = ms.tensor({ { 5, 6 } }, "int64") }).logits.shape, { 1, 2 })
    local _, written = exported(trainer:source())
    t.equal(written.architectures, { class .. "ForSequenceClassification" })
    t.equal({ written.id2label, written.label2id }, { { ["0"] = "no", ["1"] = "yes" }, { no = 0, yes = 1 } })
  end
end)

t.test("a class's name without its head's tensors gives no task", function()
  local folder = support.with_settings("hf-bert-bare", { architectures = { "BertForSequenceClassification" } })
  local source <close> = ms.formats.open(folder)
  t.equal({ source.model.task or false, source.model.pooler }, { false, true })
end)

t.test("what the encoders lack is refused by name", function()
  for _, case in ipairs {
    { "roberta", { position_embedding_type = "relative_key" }, "position_embedding_type" },
    { "roberta", { is_decoder = true }, "is_decoder = true" },
    { "roberta", { pad_token_id = 10 }, "no position after pad_token_id = 10" },
    { "distilbert", { activation = "silu" }, 'activation = "silu" is not implemented' },
    { "distilbert", { pruned_heads = { ["0"] = { 1 } } }, "pruned_heads" },
    { "bert-sequence", { problem_type = "ranking" }, "problem_type" },
    { "bert-sequence", { id2label = { ["1"] = "a", ["2"] = "b", ["3"] = "c" } }, "no name for the class 0" },
    { "bert-sequence", { id2label = { ["0"] = "a", ["1"] = "b" } }, "classifier.weight is [3, 8]" },
    { "bert-regression", { architectures = { "BertForMultipleChoice" } }, "classifier.weight is not part of" },
  } do
    support.refuses(support.with_settings("encoders/" .. case[1], case[2]), case[3])
  end
end)
