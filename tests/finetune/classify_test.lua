-- Texts with labels, and the scripts classify and label.
local ms = require "moonshard"
local support = require "tests.models.support"
local t = require "tests.support"

local WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c d good bad" -- so "a" is 5, and "bad" 10

local function published(options)
  options = options or {}
  options.layers, options.heads, options.width, options.context, options.vocabulary = 2, 2, 16, 12, 11
  options.init_std = 0.1
  local files = { ["vocab.txt"] = t.file(WORDS:gsub(" ", "\n") .. "\n") }
  local trainer <close>, folder = ms.Trainer { model = ms.models.bert(options), files = files }, t.path()
  trainer:prepare { tokens = ms.tensor({ { 0 } }, "int64") }
  ms.formats.export(trainer:source(), folder)
  return folder
end

local base
local FLAGS = {
  { "--text-keys", { "string" }, "", args = "+" },
  { "--label-key", { "string" }, "" },
  { "--label-names", { "string" }, "", args = "+" },
  { "--problem-type", { "string" }, "" },
}

local function read(text, flags, suffix, model)
  base = base or published()
  local words = "--load %s --no-shuffle " .. (flags and flags:find "valid" and "--train-data-path" or "--data-path")
  words = (words .. " %s %s"):format(model or base, t.file(text, suffix or ".csv"), flags or "--split 1")
  return ms.training.labelled(ms.training.parse(support.words(words), { flags = FLAGS }))
end

t.test("a table, a spreadsheet's and JSON Lines give the same padded batch", function()
  for text, suffix in pairs {
    ["text,label\nb bad,no\ngood,yes\n"] = ".csv",
    ["\u{FEFF}Reviews;;\r\nId;Review;Sentiment\r\n1;b bad; no\r\n;;\r\n2;good;yes\r\n"] = ".csv",
    ['{"sentence": "b bad", "label": "no"}\n{"Label": "yes", "sentence": "good"}\n'] = ".jsonl",
  } do
    local datasets, head = read(text, nil, suffix)
    local batch = datasets.train:batch(0, 2)
    t.equal(head, { task = "sequence", labels = { "no", "yes" }, problem_type = "single_label_classification" })
    t.equal({ batch.tokens, batch.mask }, { { { 2, 6, 10, 3 }, { 2, 9, 3, 0 } }, { { 1, 1, 1, 1 }, { 1, 1, 1, 0 } } })
    t.equal(batch.labels, { 0, 1 })
  end
end)

t.test("a pair has two token types, a long one loses the end of its longer text, and a short batch is short", function()
  local data = read("premise,hypothesis,label\na,b c,1\n" .. ("a "):rep(30) .. ",b c d,0\n").train
  local short, long = data:batch(0, 1), data:batch(1, 1)
  t.equal({ short.tokens[1], short.types[1] }, { { 2, 5, 3, 6, 7, 3, 0, 0 }, { 0, 0, 0, 1, 1, 1, 0, 0 } })
  t.equal(long.tokens[1], { 2, 5, 5, 5, 5, 5, 5, 3, 6, 7, 8, 3 })
end)

t.test("labels are names in any case, numbers in their order, places among names, values or lists", function()
  for _, case in ipairs {
    { "a,Yes\nb,no\nc,yes\nd,Yes", "", { "no", "Yes" }, { 1, 0, 1, 1 } },
    { "a,10\nb,2.0\nc,-1\nd,2", "", { "-1", "2", "10" }, { 2, 1, 0, 1 } },
    { "a,1\nb,0\nc,up", " --label-names down up", { "down", "up" }, { 1, 0, 1 } },
    { "a,0.5\nb,-2", "", { "score" }, { 0.5, -2 } },
    { "a,1\nb,5", " --problem-type regression", { "score" }, { 1, 5 } },
  } do
    local datasets, head = read("text,label\n" .. case[1], "--split 1" .. case[2])
    t.equal({ head.labels, datasets.train:batch(0, #case[4]).labels }, { case[3], case[4] }, case[1])
  end
  local datasets, head = read('{"text": "a", "labels": ["y", "x"]}\n{"text": "b", "labels": []}\n', nil, ".jsonl")
  t.equal(head.problem_type, "multi_label_classification")
  t.equal(datasets.train:batch(0, 2).labels, { { 1, 1 }, { 0, 0 } })
end)

t.test("a classifier keeps its classes for labels that name or number them, and otherwise gets new ones", function()
  local model = published { task = "sequence", labels = { "POS", "NEG" } }
  local own = { "POS", "NEG" }
  for rows, labels in pairs { ["a,neg\nb,pos"] = own, ["a,1\nb,0"] = own, ["a,y\nb,x"] = { "x", "y" } } do
    local datasets, head = read("text,label\n" .. rows, nil, nil, model)
    t.equal({ head.labels, datasets.train:batch(0, 2).labels }, { labels, { 1, 0 } })
  end
end)

t.test("a sorted file gives each class its share of the validation, and a lone record trains", function()
  local datasets = read("text,label\n" .. ("a,x\n"):rep(30) .. ("b,y\n"):rep(10) .. "c,z\n", "--split 80,20")
  local held = datasets.validation:batch(0, datasets.validation.count).labels
  t.equal({ datasets.train.count, held:numel(), held:eq(1):cast("int64"):sum():item() }, { 33, 8, 2 })
end)

t.test("what cannot be learned is refused with its place or its cause", { slow = true }, function()
  local ids = { "text,label" }
  for i = 1, 20 do
    ids[i + 1] = "a," .. i
  end
  for _, case in ipairs {
    { "text,label\na,x\nb,\nc,y\n", nil, ":3: the label 'label' is missing or empty (--skip-bad-records" },
    { "text,label\na,x\n ,y\n", nil, ":3: the text 'text' is missing or empty" },
    { "text,label\na,x\nb,x\n", nil, "only one class: 'x' (2)" },
    { "text,label\na,x\nb,y\n", "--valid-data-path " .. t.file("text,label\na,z\n", ".csv"), ":2: the label 'z' is" },
    { "text,label\na,0\nb,1\nc,n/a\n", nil, ":4: the label 'n/a' is not a number" },
    { "text;label\na;3\nb;4,5\nc;0,25\n", nil, ":3: the label '4,5' is not a number such as 3 or 4.5" },
    { "words,kind\na,x\n", nil, "has the columns 'words', 'kind'" },
    { "text,label\na,x\n", "--label-key mood", "but not 'mood'" },
    { "text,label\na,0\nb,2\n", "--label-names no yes", "the label '2', which is not in --label-names" },
    { table.concat(ids, "\n"), nil, "20 different values in 20 records" },
    { "text,label\na,x\nb,y\n", "--json-keys text", "--json-keys has no meaning" },
  } do
    t.fails(function()
      read(case[1], case[2])
    end, case[3])
  end
  t.equal(read("text,label\na,x\nb,\nc,y\n", "--split 1 --skip-bad-records 1").train.count, 2)
end)

local function run(ranks, script, flags, ...)
  local words = support.words(flags:format(...) .. " --device cpu")
  local result = t.run { "run", "-n", ranks, "--threads", "1", script, table.unpack(words) }
  assert(result.code == 0, result.stderr)
  return result.stdout
end

local function reviews()
  local rows = { "text,label" }
  for i = 1, 60 do
    rows[i + 1] = ("%s%s %s"):format(("a "):rep(i % 9), i % 2 == 0 and "b" or "c", i <= 30 and "good,up" or "bad,down")
  end
  return t.file(table.concat(rows, "\n"), ".csv")
end

t.test("classify learns, reports accuracy and exports, and label applies the result", { slow = true }, function()
  local tuned = t.path()
  local flags = "--load %s --data-path %s --lr 5e-3 --export %s"
  t.contains(run(1, "classify", flags, published { form = "distilbert" }, reviews(), tuned), "accuracy 1")
  t.equal(ms.json.read(tuned .. "/config.json").id2label, { ["0"] = "down", ["1"] = "up" })
  local lines, new = {}, t.file "id,text,prediction\n7,d bad,mine\n8,good,too\n"
  for line in run(1, "label", "--load %s --data-path %s", tuned, new):gmatch "[^\n]+" do
    local record = ms.json.decode(line)
    lines[#lines + 1] = { record.id, record.prediction, record.probability > 0.8, record.given_prediction }
  end
  t.equal(lines, { { "7", "down", true, "mine" }, { "8", "up", true, "too" } })
end)

t.test("label scores its predictions against --label-key, and takes a pair only by --text-pair", function()
  local function label(model, ...)
    return t.run { "run", "--threads", "1", "label", "--device", "cpu", "--load", model, ... }
  end
  local model = published { task = "sequence", labels = { "no", "yes" } }
  local data = t.file("text,truth\na,yes\na,NO\na,0\n", ".csv") -- one text, so one prediction
  local result = label(model, "--data-path", data, "--label-key", "truth")
  t.contains(result.stderr, result.stdout:find '"prediction": ?"no"' and "0.6667 (2 of 3" or "0.3333 (1 of 3")
  t.contains(label(model, "--text", "a", "b").stderr, "unexpected argument 'b'; put quotes")
  t.equal(ms.json.decode(label(model, "--text", "a", "--text-pair", "b").stdout).text_pair, "b")
  t.contains(t.run({ "run", "evaluate", "--load", model, "--data-path", data }).stderr, "label with --label-key")
end)

t.test("label scores several labels by exact matches, and a regression by its squared error", function()
  local function scored(options, rows)
    local words = { "--load", published(options), "--data-path", t.file(rows, ".jsonl"), "--label-key", "y" }
    local result = t.run { "run", "--threads", "1", "label", "--device", "cpu", table.unpack(words) }
    return ms.json.decode(result.stdout:match "[^\n]+").prediction, result.stderr
  end
  local value, report = scored({ task = "sequence", labels = { "score" } }, '{"text": "a", "y": 2.5}\n')
  t.close(tonumber(report:match "squared error (%S+)"), (value - 2.5) ^ 2, { atol = 1e-4 })
  local options = { task = "sequence", labels = { "p", "q" }, problem_type = "multi_label_classification" }
  local rows = ('{"text": "a", "y": [%s]}\n'):rep(4):format("", '"p"', '"q"', '"p", "q"') -- exactly one is right
  t.contains(select(2, scored(options, rows)), "accuracy 0.2500 (1 of 4 records)")
end)

t.test("a table that is not UTF-8 gets only advice that classify takes", function()
  local message = t.fails(function()
    read "text,label\na,x\ncaf\233,y\n"
  end, "not UTF-8")
  assert(not message:find "%-%-data%-format", message)
end)

t.test("classify with LoRA resumes on another layout with the losses of one rank", { slow = true }, function()
  local model, data, save, metrics = published(), reviews(), t.path(), { t.path(), t.path() }
  local flags = "--pretrained-checkpoint %s --data-path %s --lora-rank 2 --global-batch-size 20 --epochs 2 --metrics %s"
  run(1, "classify", flags, model, data, metrics[1])
  flags = flags .. " --save %s --load %s --micro-batch-size 4 %s"
  run(2, "classify", flags, model, data, metrics[2], save, save, "--exit-interval 4")
  run(2, "classify", flags, model, data, metrics[2], save, save, "--tp 2")
  local losses = { {}, {} }
  for i, path in ipairs(metrics) do
    for loss in t.read(path):gmatch '"loss": ?([^,]+)' do
      table.insert(losses[i], tonumber(loss))
    end
  end
  t.equal(#losses[1], 6)
  t.close(losses[2], losses[1], { atol = 1e-5 })
end)
