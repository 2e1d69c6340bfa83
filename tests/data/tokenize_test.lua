-- Text and JSON Lines to tokens, by `moonshard tokenize` and through the cache.
local ms = require "moonshard"
local core = require "moonshard.core"
local shell = require "tests.shell"
local support = require "tests.data.support"
local t = require "tests.support"
local data, jsonl, joined = ms.data, support.jsonl, support.joined

local GPT2 = support.TOKENIZERS .. "gpt2.json"
local TEXTS = { "The cat sat.", "naïve 猫 🐈\n  two\tlines\r\n", "NUL \0 inside" }

local function tokenizer(name)
  return ms.tokenizer.load(support.TOKENIZERS .. name .. ".json")
end

-- The command, in this process. Returns the start of its results' paths.
local function tokenize(input, ...)
  local prefix = support.folder() .. "/new folder/é"
  require "moonshard.commands.tokenize" { "--input", input, "--output-prefix", prefix, ... }
  return prefix
end

local function documents_of(input, ...)
  return support.documents(data.open(tokenize(input, ...) .. "_text_document"))
end

local function encoded(name, texts, ending)
  local coder, documents = tokenizer(name), {}
  for i, text in ipairs(texts) do
    documents[i] = joined(coder:encode(text, { add_special = true }), { ending and coder.eod })
  end
  return documents
end

t.test("the program takes Megatron's flags, and writes the very files that megatron-core does", function()
  local folder = support.folder { ["mes textes.json"] = jsonl { "one", "é!", "three" } }
  local words = { "tokenize", "--input", folder .. "/mes textes.json", "--output-prefix", folder .. "/my" }
  local result = t.run(joined(words, { "--dataset-impl", "mmap", "--workers", "2", "--chunk-size", "25" }))
  t.equal(result.code, 0, result.stderr)
  t.contains(result.stdout, "my_text_document.bin and .idx: 11 tokens in 3 documents")
  t.equal(core.list_folder(folder), { "mes textes.json", "my_text_document.bin", "my_text_document.idx" })
  for _, suffix in ipairs { ".bin", ".idx" } do
    t.equal(t.read(folder .. "/my_text_document" .. suffix), t.read(support.FIXTURES .. "narrow" .. suffix))
  end
  result = t.run(joined(words, { "--append-eod" }))
  t.equal({ result.code, result.stderr:match "^%-%-append%-eod needs the id" }, { 1, "--append-eod needs the id" })
end)

t.test("a pipe is read once, with progress", function()
  local words = { "tokenize", "--input", "/dev/stdin", "--json-keys", "text", "--output-prefix", t.path() }
  words = joined(words, { "--log-interval", "5000", "--workers", "1" })
  local result = t.run(joined({ "-c", 'cat "$0" | "$@"', t.file(jsonl({ "abc" }):rep(9000)), t.program }, words), {
    program = "sh",
  })
  t.contains(result.stderr, "8192 documents, 24576 tokens")
  t.contains(result.stdout, "27000 tokens in 9000 documents")
end)

t.test("Ctrl-C stops it, and leaves no file", function()
  local script = [[
    yes '{"text": "a"}' | "$0" tokenize --input /dev/stdin --json-keys text --output-prefix "$1/a" --workers 1 &
    until [ -n "$(ls "$1")" ]; do sleep 0.02; done
    kill -INT $!
    wait $!]]
  local folder = support.folder()
  local result = t.run({ "-c", script, t.program, folder }, { program = "sh" })
  t.equal({ result.code, core.list_folder(folder) }, { 130, {} }, result.stderr)
end)

t.test("a document gets the template of a Hugging Face tokenizer, and one eod", function()
  local path = t.file(jsonl(TEXTS), ".jsonl")
  for name, has_eod in pairs { gpt2 = false, llama2 = false, bert = true, t5 = true } do
    local flags = { "--tokenizer", support.TOKENIZERS .. name .. ".json" }
    t.equal(documents_of(path, table.unpack(flags)), encoded(name, TEXTS), name)
    t.equal(documents_of(path, "--append-eod", table.unpack(flags)), encoded(name, TEXTS, not has_eod or nil), name)
  end
  local vocab = support.TOKENIZERS .. "bert/vocab.txt"
  local documents = documents_of(path, "--vocab-file", vocab, "--tokenizer-type", "BertWordPieceLowerCase")
  t.equal(documents[1], ms.tokenizer.load(vocab):encode(TEXTS[1]))
end)

t.test("ids above 65,535 are kept", function()
  local words = { "[UNK]" }
  for i = 1, 70000 do
    words[i + 1] = "w" .. i
  end
  local vocab = t.file(table.concat(words, "\n"), ".txt")
  t.equal(documents_of(t.file "w70000 w1 w65536", "--vocab-file", vocab), { { 70000, 1, 65536 } })
end)

t.test("JSON Lines as people save them give what the clean file gives", function()
  local clean = jsonl(TEXTS)
  for name, text in pairs {
    ["a byte-order mark"] = "\239\187\191" .. clean,
    ["joined files with such marks"] = clean:gsub("{", "\239\187\191{"),
    CRLF = clean:gsub("\n", "\r\n"),
    ["blank lines"] = "\n \t\n" .. clean:gsub("\n", "\n\r\n\n"),
    ["empty texts"] = clean:gsub("\n", '\n{"text": ""}\n'),
    ["extra keys"] = clean:gsub("{", '{"id": 123456789012345678901234, "meta": {"text": [1.5, null]}, '),
    ["no final newline"] = clean:sub(1, -2),
    escapes = clean:gsub("🐈", "\\ud83d\\udc08"):gsub("ï", "\\u00ef"),
  } do
    local documents = documents_of(t.file(text, ".JSONL"), "--tokenizer", GPT2, "--append-eod")
    t.equal(documents, encoded("gpt2", TEXTS, true), name)
  end
  t.equal(documents_of(t.file(clean, ".jsonl.01"), "--tokenizer", GPT2), encoded("gpt2", TEXTS))
end)

t.test("a bad line is reported with its file and line, and the files of before stay as they were", function()
  local folder = support.folder { ["a_text_document.bin"] = "old", ["a_text_document.idx"] = "old" }
  local path, before = folder .. "/in.jsonl", "\239\187\191" .. jsonl({ "fine" }):rep(9000) .. "\r\n"
  for line, part in pairs {
    ['{"text": "cut'] = "the record is not valid JSON",
    ['{"text": "a"} {"text": "b"}'] = "the record is not valid JSON",
    ['{"text": "\\ud83d"}'] = "invalid Unicode",
    ['{"body": "a", "id": 1}'] = "there is no key 'text' (the record has 'body', 'id')",
    ['{"text": null}'] = "'text' is null",
    ['["text"]'] = "the record is a list",
    ['{"text": "caf\233"}'] = "not UTF-8 (it has the byte 0xE9)",
    ['{"text": "a", "deep": ' .. ("["):rep(100000)] = "nested more than 2048 deep",
  } do
    shell.write(path, before .. line .. "\n" .. ("broken too\n"):rep(50))
    t.fails(function()
      tokenize(path, "--output-prefix", folder .. "/a", "--workers", "2")
    end, path .. ":9002: ", part)
    t.equal(core.list_folder(folder), { "a_text_document.bin", "a_text_document.idx", "in.jsonl" })
    t.equal(t.read(folder .. "/a_text_document.bin"), "old")
  end
  path = t.file(("a line of text\r\n"):rep(30000) .. "caf\233\n")
  t.fails(function()
    tokenize(path, "--tokenizer", GPT2)
  end, path .. ":30001: the text is not UTF-8")
  t.fails(function()
    tokenize(t.file(("UTF-16 with no mark"):gsub(".", "%0\0") .. "", ".txt"), "--tokenizer", GPT2)
  end, ":1: the text is not UTF-8 (it has the byte 0x00)")
end)

t.test("an endless line is refused at the limit", function()
  t.fails(function()
    tokenize("/dev/zero", "--json-keys", "text")
  end, "/dev/zero:1: the record is longer than the limit of 64 MiB")
end)

t.test("each key makes a dataset, and a fault in one leaves none", function()
  local folder = support.folder { data = jsonl { { a = "x", b = "" }, { a = "y", b = "z", c = "w" } } }
  local prefix = tokenize(folder .. "/data", "--json-keys", "a", "b")
  t.equal(support.documents(data.open(prefix .. "_a_document")), { { 120 }, { 121 } })
  t.equal(support.documents(data.open(prefix .. "_b_document")), { { 122 } })
  for _, keys in ipairs { { "a", "c" }, { "c", "a" } } do
    t.fails(function()
      tokenize(folder .. "/data", "--output-prefix", folder .. "/out", "--json-keys", table.unpack(keys))
    end, "data:1: there is no key 'c'")
    t.equal(core.list_folder(folder), { "data" })
  end
  t.fails(function()
    tokenize(folder .. "/data", "--json-keys", "../a")
  end, "slash")
end)

t.test("a long text, read in pieces with its CRLF and mark, has the ids of the whole, on any threads", function()
  local parts, fillers = {}, { "the cat", "it's", "12345", "猫が。", "...", " ", "  ", "\n", "\n\n", " \n", "\t", "é" }
  for i = 1, 110000 do
    parts[i] = fillers[math.random(#fillers)]
  end
  local text = table.concat(parts)
  local path = t.file("\239\187\191" .. text:gsub("\n", "\r\n"))
  for name, workers in pairs { gpt2 = "1", llama2 = "2", llama3 = "3", bert = "1", t5 = "2" } do
    local flags = { "--tokenizer", support.TOKENIZERS .. name .. ".json", "--workers", workers }
    t.equal(documents_of(path, table.unpack(flags)), encoded(name, { text }), name)
  end
end)

t.test("a text with no white space is cut between characters, and loses none", { slow = true }, function()
  local text = ("猫"):rep(1500000)
  local corpus = data.open(tokenize(t.file(text)) .. "_text_document")
  assert(data.tensor(corpus):bytes() == ms.from_bytes(text, nil, "uint8"):bytes())
end)

t.test("a folder is its JSON Lines in the order of their paths, or else its texts", function()
  local folder = support.folder {
    ["b.jsonl"] = jsonl { "c" },
    ["a/é.jsonl"] = jsonl { "a", "b" },
    ["empty.jsonl"] = "",
    [".hidden.jsonl"] = "broken",
    ["info.json"] = "{\n}",
    ["README.txt"] = "no",
  }
  t.equal(documents_of(folder .. "/"), { { 97 }, { 98 }, { 99 } })
  folder = support.folder { ["2.txt"] = "b", ["1.txt"] = "a\r\n", ["3.txt"] = "" }
  t.equal(documents_of(folder, "--append-eod", "--eod-id", "0"), { { 97, 10, 0 }, { 98, 0 } })
  for path, part in pairs {
    [support.folder { ["a.md"] = "" }] = "has no .jsonl, .parquet, .json, .txt, .csv or .tsv files",
    [t.file("", ".jsonl.bz2")] = "unpack or convert it",
    [t.file('\n{"text": ""}', ".jsonl")] = "is empty",
    [folder .. "/none"] = "No such file",
  } do
    t.fails(function()
      tokenize(path)
    end, part)
  end
end)

t.test("the cache is used again until the text, the tokenizer or an option changes", function()
  local path, cache = t.file(jsonl(TEXTS), ".jsonl"), t.path()
  local function opens(options, documents, entries)
    options.cache = cache
    t.equal(support.documents(data.open(path, options)), documents)
    t.equal(#core.list_folder(cache), 3 * entries)
  end
  opens({ tokenizer = tokenizer "gpt2" }, encoded("gpt2", TEXTS, true), 1)
  local entry = cache .. "/" .. core.list_folder(cache)[1]
  local stamp = core.file_stamp(entry)
  opens({ tokenizer = tokenizer "gpt2" }, encoded("gpt2", TEXTS, true), 1)
  t.equal(core.file_stamp(entry), stamp)
  opens({ tokenizer = tokenizer "llama2" }, encoded("llama2", TEXTS, true), 2)
  shell.write(path, jsonl { { text = "a", other = "b" } })
  opens({}, { { 97 } }, 3)
  opens({ key = "other" }, { { 98 } }, 4)
  opens({ eod = 10 }, { { 97, 10 } }, 5)
  path = t.file "The cat sat."
  opens({ tokenizer = tokenizer "gpt2" }, encoded("gpt2", { "The cat sat." }), 6)
  t.fails(function()
    data.open(path, { tokenizer = tokenizer "gpt2", cache = path })
  end, "cannot make the folder", "--data-cache-path")
end)

t.test("of a pair only the completion and its eod are scored, and a long one is left out or cut", function()
  local records = {
    { prompt = "ab", completion = "c" },
    { prompt = "", completion = "de" },
    { prompt = "unanswered", completion = "" },
    { prompt = "f\1gh", completion = "ijk" },
  }
  local corpus = data.open(t.file(jsonl(records), ".jsonl"), { eod = 1, cache = t.path() })
  local options = { length = 5, shuffle = false, eod = 1, reset_positions = true, mask_eod = true, long_pairs = "cut" }
  local samples, positions = data.samples(corpus, options), { 0, 1, 2, 3, 4 }
  t.equal(samples.count, 3)
  t.equal(samples:batch(0, 3), {
    tokens = { { 97, 98, 99, 1, 0 }, { 100, 101, 1, 0, 0 }, { 102, 1, 103, 104, 105 } },
    labels = { { -100, 99, 1, -100, -100 }, { 101, 1, -100, -100, -100 }, { -100, -100, -100, 105, 106 } },
    positions = { positions, positions, positions },
  })
  local _, last = data.split(corpus, { 2, 1 })
  t.equal(data.samples(last, options):batch(0, 1), samples:batch(2, 1))
  options.long_pairs = nil
  t.equal(data.samples(corpus, options).count, 2)
end)

t.test("a completion goes on from its prompt's own ids, with no space put before it", function()
  local coder = tokenizer "llama2"
  local path = t.file(jsonl { { q = "the cat", a = "." }, { q = "the ", a = "the" } }, ".txt")
  local corpus = data.open(path, { tokenizer = coder, pair_keys = { "q", "a" }, cache = t.path() })
  local documents = support.documents(corpus)
  t.equal(documents[1], encoded("llama2", { "the cat." }, true)[1])
  local start, _, completion = corpus.document(1)
  t.equal(data.tensor(corpus, start, completion - start), encoded("llama2", { "the " })[1])
  t.equal(coder:decode(documents[2], { skip_special = true }), "the the")
end)

t.test("two writers of one entry keep their drafts apart, even with the same process id", function()
  local prefix, native = support.folder() .. "/a", ms.tokenizer.bytes().native
  local function started(text)
    local builder = core.build_corpus(prefix, native, { { path = t.file(text) } }, { fields = {} })
    assert(builder:step().done)
    return builder
  end
  local first <close> = started "first"
  started("second"):close()
  first:commit()
  t.equal(support.documents(data.open(prefix)), { { ("first"):byte(1, -1) } })
end)

t.test("ranks whose copies of a file differ are stopped", { ranks = 2 }, function()
  t.fails(function()
    data.open(t.file(("a"):rep(5 + ms.rank()), ".txt"))
  end, ("has %d bytes here, but %d on rank %d"):format(5 + ms.rank(), 6 - ms.rank(), 1 - ms.rank()))
  t.fails(function()
    data.open(t.file("rank " .. ms.rank(), ".txt"))
  end, "is different here and on rank " .. 1 - ms.rank())
end)

t.test("ten times the corpus takes no more memory", { slow = true }, function()
  if t.sanitized then
    t.skip "the sanitizer holds on to freed memory"
  end
  local words = { "run", "tests/data/scaling.lua", t.program, t.path(), "1.5" }
  local result = t.run(words, { env = { OMP_NUM_THREADS = "1" } })
  local peaks = {}
  for peak in result.stdout:gmatch "(%S+) MiB" do
    peaks[#peaks + 1] = tonumber(peak)
  end
  assert(#peaks == 12, result.stdout .. result.stderr)
  for i = 1, #peaks, 2 do
    assert(peaks[i + 1] < peaks[i] + 2, result.stdout)
  end
end)
