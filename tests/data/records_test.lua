-- What a file is taken for, and which of its fields are read.
local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.data.support"
local t = require "tests.support"
local data, jsonl, joined = ms.data, support.jsonl, support.joined

local LFS = ("version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 548105171\n"):format(1)

local function open(text, suffix, options)
  options = options or {}
  options.cache = t.path()
  return data.open(t.file(text, suffix), options)
end

-- Each document as its bytes, with a bar where the scored part of a pair starts.
local function texts(corpus)
  local list = {}
  for i, ids in ipairs(support.documents(corpus)) do
    local start, _, completion = corpus.document(i - 1)
    local text = string.char(table.unpack(ids))
    list[i] = corpus.pairs and text:sub(1, completion - start) .. "|" .. text:sub(completion - start + 1) or text
  end
  return list
end

local function refused(text, suffix, options, ...)
  t.fails(function()
    open(text, suffix, options)
  end, ...)
end

t.test("the same pairs come from every container, whatever its name", function()
  local lines = '{"prompt": "a, \\"b\\" ]}", "completion": " é\\nc;"}\n{"completion": "e", "prompt": "d\\\\"}\n'
  local csv = 'prompt,completion\n"a, ""b"" ]}"," é\nc;"\nd\\,e\n'
  local semicolons = 'prompt;completion\n"a, ""b"" ]}";" é\nc;"\nd\\;e'
  local array = "[" .. lines:gsub("}\n{", "},{") .. "]"
  for name, text in pairs {
    ["JSON Lines"] = lines,
    ["an array on one line"] = array:gsub("\n", ""),
    ["an indented array"] = array:gsub('{"', '\n  {\n    "'):gsub('", "', '",\n    "'),
    ["indented objects"] = lines:gsub('{"', '{\n  "'),
    ["keys in capitals"] = lines:gsub('"prompt"', '"Prompt"'),
    CSV = csv,
    ["a spreadsheet's CSV"] = "\239\187\191" .. (csv .. ",\n\n"):gsub("\n", "\r\n"),
    semicolons = semicolons,
    ["a title"] = "My pairs;\n;\n" .. semicolons,
    ["another header"] = csv:gsub("prompt,completion", '"Prompt",COMPLETION '),
    ["spaces after commas"] = 'prompt, completion\n"a, ""b"" ]}", " é\nc;"\nd\\, e\n',
    ["TSV with an index"] = '\tprompt\tcompletion\n0\ta, "b" ]}\t" é\nc;"\n\td\\\te\n',
  } do
    local own = text:find '"[pP]rompt":' and ".json" or ".csv"
    for _, suffix in ipairs { own, ".txt", "" } do
      t.equal(texts(open(text, suffix)), { 'a, "b" ]}| é\nc;', "d\\|e" }, name .. suffix)
    end
  end
end)

t.test("records that cross the reader's windows are whole", function()
  local rows, objects, expected = { "id,text" }, {}, {}
  for i = 1, 400 do
    expected[i] = ('x"\n,]\\'):rep(i % 97) .. i
    rows[i + 1], objects[i] = ('%d,"%s"'):format(i, expected[i]:gsub('"', '""')), { text = expected[i] }
  end
  t.equal(texts(open(table.concat(rows, "\n"), ".csv")), expected)
  t.equal(texts(open(ms.json.encode(objects), ".json")), expected)
end)

t.test("every field of a prompt is read, even if the first record lacks it", function()
  local alpaca = jsonl {
    { instruction = "a", output = "A" },
    { instruction = "b", input = "", output = "B" },
    { instruction = "c", input = "7", output = "C", system = "s", id = 3 },
  }
  local whole = { "a|A", "b|B", "s\n\nc\n\n7|C" }
  t.equal(texts(open(alpaca, ".jsonl")), whole)
  t.equal(texts(open(alpaca, ".jsonl", { pair_keys = { "instruction", "output" } })), whole)
  t.equal(texts(open(alpaca, ".jsonl", { ignore_keys = { "system" } }))[3], "c\n\n7|C")
  t.equal(texts(open("q,doc,a\nx,y,z", ".csv", { pair_keys = { "doc", "q", "a" } })), { "y\n\nx|z" })
  t.equal(texts(open("question,Context,answer\nx,y,z", ".csv")), { "y\n\nx|z" })
  t.equal(texts(open("User,Assistant\nx,z", ".csv")), { "x|z" })
  local late = jsonl { { prompt = "a", completion = "b" }, { prompt = "a", completion = "b", history = { "c" } } }
  refused(late, ".jsonl", {}, ":2: 'history' belongs to the prompt, but is a list", "--ignore-keys")
  local rendered = { prompt = "Do this: add up the numbers", instruction = "add up the numbers", completion = "3" }
  refused(jsonl { rendered }, ".jsonl", {}, "one repeats the other", "--ignore-keys instruction")
end)

t.test("a text beside a pair does not hide it", function()
  local both = jsonl { { prompt = "ab", completion = " cd", text = "Q: ab A: cd" } }
  t.equal(texts(open(both, ".jsonl")), { "ab| cd" })
  t.equal(texts(open(both, ".jsonl", { key = "text" })), { "Q: ab A: cd" })
  refused(jsonl { { question = "ab", answer = "cd", text = "a passage" } }, ".jsonl", {}, "which differ")
end)

t.test("records that cannot be read are refused with the cause, and never taken for prose", function()
  local turns = { { role = "user", content = "a" } }
  for text, cause in pairs {
    [jsonl { { messages = turns } }] = "holds chat messages, but the tokenizer has no chat template",
    [jsonl(turns)] = "is a single message",
    [jsonl { { prompt = turns, completion = turns } }] = "--chat-template FILE",
    [jsonl { { en = "a", fr = "b" } }] = "the keys 'en', 'fr'",
    ["{'text': 'a'}\n"] = ":1: the record is not valid JSON",
    ['[{"text": "a"},\n{"text": "b"}\n'] = ":3: the file ends inside its array",
    [("Go.\tVa !\n"):rep(9)] = "the keys 'Go.', 'Va !'",
    ["id,text\n1,a\n2,b, c\n"] = ":3: the row has 3 cells",
    ['id,text\n1,"a" b\n'] = ":2: cell 2 starts with a quote",
    ['id,text\r1,"a\nb"\r'] = "end with a bare carriage return",
    ["text,text\na,b\n"] = "two columns are named 'text'",
  } do
    refused(text, ".txt", {}, cause)
    t.equal(open(text, ".txt", { format = "text" }).size, #text)
  end
  for _, prose in ipairs { "Well, well\nsaid he, and left\n", "[1] A note\n", "{ x = 1 }\n", ("\tverse\n"):rep(9) } do
    t.equal(open(prose, ".txt").size, #prose)
  end
  refused("\xFF\xFE" .. ("id,text\r\n1,a\r\n"):gsub(".", "%0\0"), ".csv", {}, "not UTF-8")
  refused("prose", ".txt", { format = "records" }, "is empty")
end)

t.test("text is UTF-8 with or without a tokenizer, and the format bytes takes anything", function()
  local coder = ms.tokenizer.load(support.TOKENIZERS .. "gpt2.json")
  for text, cause in pairs {
    ["\255\254a\0b\0"] = ":1: the text is not UTF-8 (it has the byte 0xFF)",
    [("é\n"):rep(400000) .. "caf\233"] = ":400001: the text is not UTF-8 (it has the byte 0xE9)",
    ["\31\139\8\0"] = "the gzip file is damaged",
    ["PAR1\21\4"] = "Parquet",
  } do
    refused(text, "", {}, cause)
    refused(text, "", { tokenizer = coder }, cause)
    assert(open(text, ".gz", { format = "bytes" }).read(0, #text) == text)
  end
  t.equal(texts(open("\239\187\191a\r\nb", ".txt")), { "a\nb" })
  local files = support.folder { ["a.png"] = "\137\r\n\0", b = "\239\187\191" }
  t.equal(texts(data.open(files, { format = "bytes", cache = t.path() })), { "\137\r\n\0", "\239\187\191" })
end)

t.test("a Git LFS pointer is named, whatever it stands for", function()
  for _, suffix in ipairs { ".txt", ".jsonl", ".csv", ".parquet", ".npy", ".bin", ".idx" } do
    refused(LFS, suffix, {}, "is a Git LFS pointer")
  end
  refused(LFS, "", { format = "bytes" }, "is a Git LFS pointer")
  t.fails(function()
    data.open(support.folder { ["train.parquet"] = LFS })
  end, "is a Git LFS pointer")
end)

t.test("a pipe's format is found from its start, which is not lost", function()
  local function piped(text)
    local words = { "tokenize", "--input", "/dev/stdin", "--output-prefix", t.path() }
    return t.run(joined({ "-c", 'cat "$0" | "$@"', t.file(text), t.program }, words), { program = "sh" }).stderr
  end
  t.contains(piped "id,text\n1,ab\n2,c\n", "as CSV: 2 records, 3 tokens; the loss covers all of 'text'; not read: 'id'")
  t.contains(piped(jsonl { { prompt = "a", completion = "b" } }), "holds prompts and completions")
  t.contains(piped(LFS), "is a Git LFS pointer")
end)

t.test("one line says how a path was read, also from the cache", function()
  local path = t.file(jsonl {
    { instruction = "a", output = "b", id = 1 },
    { instruction = "c", input = "d", output = "e" },
    { instruction = "f", output = "" },
  })
  local script = t.file 'require("moonshard").data.open(arg[1], { cache = arg[2] })'
  local words = { "run", script, path, t.path() }
  assert(t.run(words).code == 0)
  local line = "read '%s' as JSON Lines: 2 pairs (and 1 empty, skipped), 7 tokens; the prompt is 'instruction' + "
    .. "blank line + 'input', and the loss covers only 'output'; not read: 'id'\n"
  t.equal(t.run(words).stderr:match "read '.*", line:format(path))
end)

t.test("markers that a text has are not doubled", function()
  local coder = ms.tokenizer.load(support.TOKENIZERS .. "llama2.json")
  local plain = { prompt = "<s>the cat", completion = " sat</s>" }
  local records = jsonl { plain, { prompt = plain.prompt, completion = " sat</s>\n" } }
  local documents = support.documents(open(records, ".jsonl", { tokenizer = coder }))
  t.equal(documents, { coder:encode "<s>the cat sat</s>", coder:encode "<s>the cat sat</s>\n" })
  documents = support.documents(open(jsonl { "<s>a</s>", "a</s>b" }, ".jsonl", { tokenizer = coder }))
  t.equal(documents, { coder:encode "<s>a</s>", joined({ coder.bos }, coder:encode "a</s>b", { coder.eod }) })
  coder = ms.tokenizer.load(support.TOKENIZERS .. "bert.json")
  documents = support.documents(open(jsonl { "[CLS] the [SEP]" }, ".jsonl", { tokenizer = coder }))
  t.equal(documents, { coder:encode("the", { add_special = true }) })
end)

t.test("a prompt has the ids that generation starts from, wherever it ends", function()
  local text, records = "the  cat's 123 猫\n sat.", {}
  for at in utf8.codes(text) do
    records[#records + 1] = at > 1 and { prompt = text:sub(1, at - 1), completion = text:sub(at) } or nil
  end
  for _, name in ipairs { "gpt2", "llama2", "llama3" } do
    local coder = ms.tokenizer.load(support.TOKENIZERS .. name .. ".json")
    local corpus = open(jsonl(records), ".jsonl", { tokenizer = coder })
    for i, ids in ipairs(support.documents(corpus)) do
      local start, _, completion = corpus.document(i - 1)
      t.equal({ table.unpack(ids, 1, completion - start) }, coder:encode(records[i].prompt, { add_special = true }))
      t.equal(coder:decode(ids, { skip_special = true }), coder:decode(coder:encode(text)), name .. i)
    end
  end
end)

t.test("with a tokenizer, pairs need an end token", function()
  local records = jsonl { { prompt = "a", completion = "b" } }
  local source = core.read_file(support.TOKENIZERS .. "gpt2.json")
  local endless = ms.tokenizer.load(support.folder { ["tokenizer.json"] = source:gsub("endoftext", "other") })
  refused(records, ".jsonl", { tokenizer = endless }, "has no EOS token", "--eod-id")
  local absent = support.folder { ["tokenizer.json"] = source, ["tokenizer_config.json"] = '{"eos_token": "<new>"}' }
  refused(records, ".jsonl", { tokenizer = ms.tokenizer.load(absent) }, "needs an EOS token", "<new>")
end)
