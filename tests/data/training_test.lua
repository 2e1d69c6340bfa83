-- From flags to datasets, and the real training script on them.
local ms = require "moonshard"
local core = require "moonshard.core"
local models = require "tests.models.support"
local support = require "tests.data.support"
local t = require "tests.support"
local training, words, column = ms.training, models.words, models.column

local GPT2 = support.TOKENIZERS .. "gpt2.json"

local function texts_file(as_pairs)
  local records = {}
  for i = 1, 200 do
    local question, answer = ("%d times %d is"):format(i % 13, i % 7), (" %d."):format(i % 13 * (i % 7))
    records[i] = as_pairs and { prompt = question, completion = answer } or question .. answer
  end
  return t.file(support.jsonl(records), ".jsonl")
end

local function tokenize(input, prefix, flags)
  require "moonshard.commands.tokenize"(words(("--input %s --output-prefix %s %s"):format(input, prefix, flags)))
end

local function parse(flags)
  return training.parse(words(flags .. " --data-cache-path " .. t.path()))
end

t.test("the vocabulary follows the tokenizer, and holds a file's ids", function()
  local size = ms.tokenizer.load(GPT2).size
  local args = parse("--tokenizer " .. GPT2)
  t.equal({ args.vocab_size, training.tokenizer(args).size }, { size, size })
  t.equal(args.tokenizer_files["tokenizer.json"], GPT2)
  t.equal(parse("--vocab-size 512 --tokenizer-model " .. GPT2).vocab_size, 512)
  t.equal({ parse("").vocab_size, parse("").tokenizer_files }, { 256 })
  t.fails(function()
    training.dataset(parse("--seq-length 7 --data-path " .. support.FIXTURES .. "wide")):batch(0, 1)
  end, "the token id 131071, outside the model's vocabulary of 256", "--vocab-size")
end)

t.test("flags for data that do not go together are refused by name", function()
  for flags, message in pairs {
    ["--data-path 0.5 a 0.5"] = "'0.5' is not a weight with a path after it",
    ["--data-path 0.5 a b c"] = "'b' is not a weight",
    ["--data-path 0 a 0 b"] = "every weight is 0",
    ["--vocab-size 300 --tokenizer " .. GPT2] = "--vocab-size 300 is below the tokenizer's",
    ["--tokenizer a --vocab-file b"] = "--tokenizer conflicts with --vocab-file",
    ["--merge-file a"] = "--merge-file needs --vocab-file",
    ["--vocab-file a.json"] = "needs --merge-file",
    ["--tokenizer-type GPT2BPETokenizer"] = "needs --vocab-file and --merge-file",
    ["--tokenizer-type TikTokenizer"] = "TikTokenizer is not supported",
    ["--json-keys a --pair-keys b c"] = "conflict",
    ["--train-data-path a --split 9,1"] = "leave --split out",
    ["--train-data-path a --data-path b"] = "leave --data-path out",
    ["--data-path a --valid-data-path b"] = "--valid-data-path goes with --train-data-path",
    ["--train-data-path a --test-data-path 0 b 0 c"] = "--test-data-path: every weight is 0",
    ["--data-format text --pair-keys a b"] = "--pair-keys names the fields of records",
    ["--data-format bytes --tokenizer " .. GPT2] = "there is a tokenizer",
    ["--eod-mask-loss"] = "--eod-mask-loss needs the id that ends a document",
  } do
    t.fails(function()
      parse(flags)
    end, message)
  end
end)

t.test("each member of a blend is split by itself, and the weights hold in every part", function()
  local a, b = t.file(("a"):rep(800) .. ("A"):rep(200)), t.file(("b"):rep(80) .. ("B"):rep(20))
  local flags = ("--seq-length 4 --split 8,2 --data-path 1 %s 0 absent 3 %s"):format(a, b)
  local datasets = training.datasets(parse(flags))
  for name, letters in pairs { train = "ab", validation = "AB" } do
    local tokens = datasets[name]:batch(0, 100).tokens
    t.equal({ tokens:eq(letters:byte(1)):sum():item(), tokens:eq(letters:byte(2)):sum():item() }, { 100, 300 })
  end
  t.equal(training.dataset(parse(flags)).count, 249 + 24)
  t.fails(function()
    training.datasets(parse(flags .. " --seq-length 30"))
  end, b .. "' is too short", "validation split 20 of its 100 bytes")
end)

t.test("a path that could be a weight is refused", function()
  local folder = support.folder { ["2023/a.txt"] = "a", ["2024/a.txt"] = "b" }
  local script = 'cd "$0" && exec "$1" run pretrain_gpt --data-path 2023 2024'
  local result = t.run({ "-c", script, folder, core.real_path(t.program) }, { program = "sh" })
  t.contains(result.stderr, "'2023' could be a weight or a path")
end)

t.test("a script takes only the built-in flags that it names, and the rest keep their defaults", function()
  local args = training.parse(words "--tp 2", { only = "--tp --seed" })
  t.equal({ args.tp, args.seed, args.pp, args.split, args.given }, { 2, 1234, 1, { 969, 30, 1 }, { tp = true } })
  t.fails(function()
    training.parse(words "--split 9,1", { only = "--tp" })
  end, "unknown option '--split'")
  t.fails(function()
    training.parse({}, { only = "--tensor-parallel" })
  end, "'--tensor-parallel', which is not the first name of a flag")
end)

t.test("JSON Lines give the samples that their tokenized files give", function()
  local path, prefix = texts_file(), t.path()
  tokenize(path, prefix, "--append-eod --tokenizer " .. GPT2)
  local flags = "--seq-length 8 --split 8,1,1 --tokenizer " .. GPT2 .. " --data-path "
  local direct = training.datasets(parse(flags .. path))
  local indexed = training.datasets(parse(flags .. prefix .. "_text_document"))
  for _, name in ipairs { "train", "validation", "test" } do
    t.equal(direct[name]:batch(0, 500), indexed[name]:batch(0, 500), name)
  end
end)

t.test("a blend of packed documents and pairs trains alike on every layout, and resumes", { slow = true }, function()
  local cache, save = t.path(), t.path()
  local plain = ("--tokenizer %s --data-path 2 %s 1 %s --data-cache-path %s --split 9,1 --eval-iters 2 ")
    :format(GPT2, texts_file(), texts_file(true), cache)
    .. "--train-iters 6 --global-batch-size 7 --micro-batch-size 2 --optimizer lamb --lr 0.01 "
  local packed = plain .. "--reset-attention-mask --reset-position-ids --eod-mask-loss "
  local runs, _, notices = models.train(4, {
    packed .. "--tp 2 --pp 2 --sequence-parallel",
    packed .. "--exit-interval 3 --save " .. save,
    packed .. "--pp 2 --load " .. save,
  })
  t.equal({ models.occurrences(notices, "tokenized '"), #core.list_folder(cache) }, { 2, 6 })
  local alone = models.train(1, {
    packed,
    plain .. "--reset-position-ids --eod-mask-loss",
    plain .. "--reset-attention-mask --eod-mask-loss",
    plain .. "--reset-attention-mask --reset-position-ids",
  })
  local losses = column(alone[1], "loss")
  t.close(column(runs[1], "loss"), losses, { rtol = 1e-5 })
  t.close(column(runs[1], "grad_norm"), column(alone[1], "grad_norm"), { rtol = 1e-4 })
  t.close(support.joined(column(runs[2], "loss"), column(runs[3], "loss")), losses, { rtol = 1e-5 })
  t.close(runs[3].validations, alone[1].validations, { rtol = 1e-5 })
  for i = 2, 4 do
    assert(math.abs(alone[i][1].grad_norm / alone[1][1].grad_norm - 1) > 1e-4, "a flag changes nothing")
  end
end)

t.test("a broken line ends a job of several ranks, with one message", function()
  local path, cache = t.file('{"text": "a"}\n{"text": 1}\n', ".jsonl"), t.path()
  local result = t.run { "run", "-n", "2", "pretrain_gpt", "--data-path", path, "--data-cache-path", cache }
  t.equal({ result.code, models.occurrences(result.stderr, path .. ":2: 'text' is a number") }, { 1, 1 }, result.stderr)
  t.equal(core.list_folder(cache), {})
end)

t.test("hosts that do not share the cache each fill their own", { slow = true }, function()
  local script = [[
    local ms = require "moonshard"
    local corpus = ms.data.open(arg[1], { cache = arg[2] .. ms.rank() // 2 })
    ms.print(table.concat(ms.all_gather(ms.data.tensor(corpus)):totable(), " "))]]
  local path, cache = t.file(support.jsonl { "a", "b" }, ".jsonl"), t.path "-host"
  local result = t.run({ t.program, "run", t.file(script), path, cache }, { program = "tests/check/hosts.sh" })
  if result.code == 77 then
    t.skip "network namespaces cannot be made here"
  end
  t.equal(result.stdout, ("97 98"):rep(4, " ") .. "\n", result.stderr)
  t.equal({ #core.list_folder(cache .. 0), #core.list_folder(cache .. 1) }, { 3, 3 })
end)

t.test("the flags of Megatron 23.06's example for tp and pp run, and run again to resume", { slow = true }, function()
  local prefix, checkpoints, files = t.path(), t.path(), support.TOKENIZERS .. "gpt2/"
  local vocab = t.file((t.read(files .. "vocab.json"):gsub("^{", '{"<|endoftext|>": 336, ')), "-vocab.json")
  local tokenizer = ("--vocab-file %s --merge-file %smerges.txt "):format(vocab, files)
  local input = t.file(t.read(texts_file()):rep(20), ".json")
  tokenize(input, prefix, tokenizer .. "--dataset-impl mmap --tokenizer-type GPT2BPETokenizer --append-eod")
  local flags = [[--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel
    --num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 4 --global-batch-size 16 --lr 0.00015 --train-iters %d --lr-decay-iters 320000
    --lr-decay-style cosine --min-lr 1.0e-5 --weight-decay 1e-2 --lr-warmup-fraction .01 --clip-grad 1.0 --fp16
    --data-path %s_text_document %s --data-impl mmap --split 949,50,1
    --log-interval 100 --save-interval 10000 --eval-interval 1000 --eval-iters 10
    --distributed-backend nccl --save %s --load %s]]
  for steps, first in ms.sorted_pairs { [3] = "step 1/3", [5] = "step 4/5" } do
    local filled = flags:format(steps, prefix, tokenizer, checkpoints, checkpoints)
    local result = t.run(words("run -n 4 pretrain_gpt " .. filled))
    t.equal(result.code, 0, result.stderr)
    t.contains(result.stdout, first, "validation loss", "test loss", "sample:")
  end
end)
