-- Which data is for training, validation and test, at what length, and its fingerprints.
local ms = require "moonshard"
local models = require "tests.models.support"
local support = require "tests.data.support"
local t = require "tests.support"
local training, jsonl = ms.training, support.jsonl

-- Pairs whose prompts are one letter. `sizes` are those of the completions.
local function pairs_of(letter, count, sizes)
  local records = {}
  for i = 1, count do
    records[i] = { prompt = letter, completion = string.char(47 + i % 75):rep(sizes and sizes[i] or 1) }
  end
  return jsonl(records)
end

local function parse(flags, ...)
  return training.parse(support.joined(models.words(flags), { ... }, { "--data-cache-path", t.path() }))
end

local function letters(dataset)
  local counts = {}
  for _, row in ipairs(dataset:batch(0, dataset.count).tokens:totable()) do
    counts[string.char(row[1])] = (counts[string.char(row[1])] or 0) + 1
  end
  return counts
end

local function members(args)
  local parts = {}
  for name, dataset in pairs(training.datasets(args)) do
    parts[name] = letters(dataset)
  end
  return parts
end

local A, B, C = pairs_of("a", 5), pairs_of("b", 3), pairs_of("c", 2)
local APART = { train = { a = 5 }, validation = { b = 3 }, test = { c = 2 } }

t.test("a folder is split by the names of its files or subfolders", function()
  for _, names in ipairs {
    { "train.jsonl", "valid.jsonl", "test.jsonl" },
    { "data/train-00000-of-00001.jsonl", "data/validation-00000.jsonl", "data/Test_1.jsonl" },
    { "train/test_cases.jsonl", "dev/a.jsonl", "test/train.jsonl" },
    { "ptb.train.txt", "ptb.val.txt", "ptb.test.txt" },
    { "trains.jsonl", "dev.jsonl", "test.jsonl" },
    { "data.jsonl", "val.jsonl", "testing.jsonl" },
    { "data.jsonl", "eval-00000-of-00001.jsonl", "test1.jsonl" },
    { "trainset.jsonl", "ValSet.jsonl", "testset.jsonl" },
    { "data.jsonl", "data_val.jsonl", "data.test.jsonl" },
  } do
    local folder = support.folder { [names[1]] = A, [names[2]] = B, [names[3]] = C, ["README.txt"] = "no" }
    t.equal(members(parse("--data-path", folder)), APART, names[1])
    t.equal(members(parse("", "--train-data-path", folder, "--valid-data-path", folder)), {
      train = APART.train,
      validation = APART.validation,
    })
    t.equal(letters(training.dataset(parse("--data-path", folder))), APART.test)
  end
  local books = support.folder { ["train_robbery.jsonl"] = A, ["a_test.jsonl"] = B, ["testament.jsonl"] = C }
  t.equal(members(parse("--split 1 --data-path", books)), { train = { a = 5, b = 3, c = 2 } })
  books = support.folder { ["values.jsonl"] = A, ["testing_tips.jsonl"] = B }
  t.equal(members(parse("--split 1 --data-path", books)), { train = { a = 5, b = 3 } })
end)

t.test("a split that is unclear, or that contradicts --split, is refused", function()
  local folder = support.folder { ["train.jsonl"] = A, ["test.jsonl"] = C }
  for cause, words in pairs {
    ["all.jsonl' is not"] = { support.folder { ["train.jsonl"] = A, ["test.jsonl"] = C, ["all.jsonl"] = A .. C } },
    ["has no train file"] = { support.folder { ["test.jsonl"] = C } },
    ["--split has no effect"] = { folder, "--split", "9,1" },
    ["would train on"] = { folder .. "/test.jsonl", folder .. "/train.jsonl" },
    ["--json-keys says how to read"] = { support.FIXTURES .. "wide", "--json-keys", "a" },
    ["--long-pairs is for prompts"] = { t.file "text", "--long-pairs", "cut" },
  } do
    t.fails(function()
      training.datasets(parse("--data-path", table.unpack(words)))
    end, cause)
  end
end)

t.test("ms.data.open and tokenize keep the parts of a folder apart", function()
  local folder, prefix = support.folder { ["train.txt"] = "a", ["test.txt"] = "c" }, t.path()
  require "moonshard.commands.tokenize" { "--input", folder, "--output-prefix", prefix }
  for part, id in pairs { train = 97, test = 99 } do
    t.equal(support.documents(ms.data.open(folder, { part = part, cache = t.path() })), { { id } })
    t.equal(support.documents(ms.data.open(("%s_%s_text_document"):format(prefix, part))), { { id } })
  end
end)

t.test("each part may have paths of its own, in a blend", function()
  local a, b, c = t.file(A), t.file(B), t.file(C)
  local args = parse(("--train-data-path %s --valid-data-path %s --test-data-path %s"):format(a, b, c))
  t.equal({ members(args), args.data_path, args.samples_per_pass }, { APART, { a }, 5 })
  t.equal(members(parse(("--train-data-path %s %s --valid-data-path 1 %s 2 %s"):format(a, b, b, c))), {
    train = { a = 5, b = 3 },
    validation = { b = 1, c = 2 },
  })
  t.fails(function()
    training.datasets(parse(("--seq-length 9 --train-data-path %s --test-data-path %s"):format(a, t.file "short")))
  end, "is too short: it has 5 bytes")
end)

t.test("each pass of a blend with no weights has every sample once", function()
  local parts, total = {}, 0
  for i, count in ipairs { 7, 1, 13, 3, 49, 2 } do
    parts[i], total = ms.data.arrays { x = ms.arange(count, { start = total }) }, total + count
  end
  local blend = ms.data.blend(parts)
  t.equal(blend.count, total)
  for pass = 0, 2 do
    local seen = blend:batch(pass * total, total).x:totable()
    table.sort(seen)
    t.equal(seen, ms.arange(total):totable())
  end
end)

t.test("the default split takes a small file", function()
  t.equal(members(parse("--data-path", t.file(pairs_of("a", 20)))), { train = { a = 19 }, validation = { a = 1 } })
  t.equal(members(parse("--data-path", t.file(A))), { train = { a = 5 } })
  t.equal(members(parse("--seq-length 50 --data-path", t.file(("a"):rep(200)))), { train = { a = 3 } })
  t.fails(function()
    members(parse("--split 99,1 --data-path", t.file(A)))
  end, "gives the validation split none of its 5 pairs")
end)

local function with_limit(limit, flags, ...)
  local args = parse(flags, ...)
  args.seq_length, args.seq_length_limit = 100, limit
  return training.datasets(args), args.seq_length
end

t.test("the default length fits the longest pair of all parts, and one above the limit is left out", function()
  local train, valid = t.file(pairs_of("a", 5, { 500, 2, 500, 3, 4 })), t.file(pairs_of("b", 1, { 150 }))
  local flags = ("--no-shuffle --eod-id 1 --train-data-path %s --valid-data-path %s"):format(train, valid)
  t.equal(select(2, with_limit(1000, flags)), 501)
  local datasets, length = with_limit(200, flags)
  t.equal({ length, datasets.train:batch(0, 4).labels:ge(0):sum(2):totable() }, { 151, { 3, 4, 5, 3 } })
  datasets, length = with_limit(200, flags .. " --long-pairs cut")
  t.equal({ length, datasets.train:batch(0, 3).labels:ge(0):sum(2):totable() }, { 200, { 200, 3, 200 } })
  flags = "--eod-id 1 --seq-length 3 --train-data-path " .. train
  t.fails(function()
    training.datasets(parse(flags))
  end, "4 of the 5 pairs", "the longest has 501", "--long-pairs")
  t.equal(training.datasets(parse(flags .. " --long-pairs drop")).train.count, 1)
end)

t.test("a new model gets the positions that its pairs need", function()
  local args = parse("--train-data-path", t.file(pairs_of("a", 1, { 300 })))
  training.datasets(args)
  t.equal({ args.seq_length, args.max_position_embeddings }, { 300, 300 })
end)

t.test("text is refused for a loaded model whose tokenizer is missing", function()
  local save, text = t.path(), t.file(("ab"):rep(99))
  local args = parse "--vocab-size 300 --num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 4"
  local trainer = training.trainer(args, training.model(args))
  trainer:prepare(training.dataset(args):batch(0, 1))
  trainer:save(save)
  local flags = ("--finetune --load %s --data-path %s"):format(save, text)
  t.fails(function()
    training.datasets(parse(flags))
  end, "a vocabulary of 300 but no tokenizer")
  t.equal(letters(training.dataset(parse(flags .. " --data-format bytes"))), { a = 49 })
end)

t.test("the default length is lowered for a short text", function()
  for size, length in pairs { [100000] = 100, [2000] = 59, [80] = 76 } do
    t.equal(select(2, with_limit(1000, "--data-path", t.file(("a"):rep(size)))), length, size)
  end
  local args = parse("--data-path", t.file(("a"):rep(191)))
  args.seq_length, args.seq_length_limit = 100, 1000
  t.equal({ training.dataset(args).count, args.seq_length }, { 2, 95 })
end)

t.test("fingerprints follow the content and the weights, and nothing else", function()
  local function fingerprints(flags, ...)
    local args = parse(flags, ...)
    training.datasets(args)
    return args.fingerprints
  end
  local text = ("abcdefghij\n"):rep(500)
  local first = fingerprints("--data-path", t.file(text))
  t.equal({ #first.train, #first.validation, #first.test }, { 16, 16, 16 })
  t.equal(fingerprints("--seed 5 --seq-length 7 --eval-iters 0 --data-path", t.file((text:gsub("\n", "\r\n")))), first)
  local edited = fingerprints("--data-path", t.file(text:sub(1, 999) .. "?" .. text:sub(1001)))
  t.equal({ edited.train == first.train, edited.validation }, { false, first.validation })
  local a, b = t.file(A), t.file(B)
  local blended = fingerprints("--train-data-path", "1", a, "3", b)
  t.equal(fingerprints("--train-data-path", "0.25", a, "0.75", b), blended)
  assert(fingerprints("--train-data-path", "1", a, "2", b).train ~= blended.train)
  local cut = fingerprints("--train-data-path", t.file(jsonl { { prompt = "ab", completion = "c" } }))
  assert(fingerprints("--train-data-path", t.file(jsonl { { prompt = "a", completion = "bc" } })).train ~= cut.train)
end)
