local ms = require "moonshard"
local compare = require "tests.tokenizer.compare"
local core = require "moonshard.core"
local t = require "tests.support"

local FIXTURES = "tests/tokenizer/fixtures/"

local function expected()
  local lines = {}
  for line in io.lines(FIXTURES .. "expected.jsonl") do
    lines[#lines + 1] = ms.json.decode(line)
    lines[lines[#lines].name or "texts"] = lines[#lines]
  end
  return table.remove(lines, 1), lines
end

-- A fixture with some fields replaced, and some of its model's.
local function varied(base, fields)
  local spec = ms.json.read(FIXTURES .. base .. ".json")
  for key, value in pairs(fields or {}) do
    spec[key] = key == "model" and spec.model or value
  end
  for key, value in pairs(fields and fields.model or {}) do
    spec.model[key] = value
  end
  return ms.tokenizer.load(t.file(ms.json.encode(spec), ".json"))
end

local function folder(files)
  local path = t.path " modèle"
  core.make_folders(path)
  for name, text in pairs(files) do
    core.write_file(path .. "/" .. name, text)
  end
  return path
end

local function gpt2_files(more)
  more = more or {}
  more["vocab.json"] = more["vocab.json"] or t.read(FIXTURES .. "gpt2/vocab.json")
  more["merges.txt"] = more["merges.txt"] or t.read(FIXTURES .. "gpt2/merges.txt")
  return folder(more)
end

t.test("every kind of tokenizer gives the ids and the text that the tokenizers library gave", function()
  local texts, entries = expected()
  t.equal(#entries, 34)
  for _, entry in ipairs(entries) do
    local tokenizer = varied(entry.base, entry.fields)
    for pass = 1, 2 do -- the second finds its words in the cache
      t.equal(table.concat(compare(tokenizer, texts, entry.cases), "\n"), "", entry.name .. ", pass " .. pass)
    end
  end
end)

t.test("vocab.json with merges.txt, and vocab.txt, give the same however they were saved", function()
  local texts, entries = expected()
  local function as_windows(name)
    return "\u{FEFF}" .. t.read(FIXTURES .. name):gsub("\n", "\r\n"):gsub("\r\n$", "")
  end
  local vocab = t.read(FIXTURES .. "gpt2/vocab.json"):gsub("}%s*$", ',"<|endoftext|>":336}')
  local named = { vocab = t.file(vocab, "-gpt2.json"), merges = t.file(as_windows "gpt2/merges.txt" .. "\r\n\r\n") }
  local added = gpt2_files { ["added_tokens.json"] = '{"<|endoftext|>": 336}' }
  local listed = '{"added_tokens_decoder": {"336": {"content": "<|endoftext|>", "special": true}}}'
  for i, source in ipairs { named, added, added .. "/vocab.json", gpt2_files { ["tokenizer_config.json"] = listed } } do
    t.equal(table.concat(compare(ms.tokenizer.load(source), texts, entries.gpt2.cases), "\n"), "", "GPT-2's " .. i)
  end
  t.equal(ms.tokenizer.load(named).files, { ["vocab.json"] = named.vocab, ["merges.txt"] = named.merges })
  local windows = t.file(as_windows "bert/vocab.txt")
  for i, source in ipairs { FIXTURES .. "bert", FIXTURES .. "bert/vocab.txt", { vocab = windows } } do
    t.equal(table.concat(compare(ms.tokenizer.load(source), texts, entries.bert.cases), "\n"), "", "BERT's " .. i)
  end
end)

t.test("a vocab.txt is lower-cased unless it has capitals or is told otherwise", function()
  local lower, mixed = t.file("[UNK]\n\nhi\n", ".txt"), t.file("[UNK]\nHi\nhi\n", ".txt")
  t.equal(ms.tokenizer.load(lower):encode "Hi", { 2 })
  t.equal(ms.tokenizer.load({ vocab = lower, lowercase = false }):encode "Hi", { 0 })
  t.equal(ms.tokenizer.load(mixed):encode "Hi", { 1 })
  local told = folder { ["vocab.txt"] = t.read(mixed), ["tokenizer_config.json"] = '{"do_lower_case": true}' }
  t.equal(ms.tokenizer.load(told):encode "Hi", { 2 })
end)

t.test("a folder gives its files and its end of document", function()
  local json = t.read(FIXTURES .. "llama3.json")
  local config = '{"eos_token": {"content": "<mask>"}, "pad_token": null, "add_bos_token": true}'
  local path = folder { ["tokenizer.json"] = json, ["tokenizer_config.json"] = config, ["config.json"] = "{}" }
  local tokenizer = ms.tokenizer.load(path .. "/")
  local files = { "tokenizer.json", "tokenizer_config.json" }
  t.equal(tokenizer.files, { [files[1]] = path .. "/" .. files[1], [files[2]] = path .. "/" .. files[2] })
  t.equal(ms.tokenizer.find(path), tokenizer.files)
  t.equal(ms.tokenizer.find(folder { ["tokenizer_config.json"] = "{}" }), nil)
  t.equal({ tokenizer.size, tokenizer.bos, tokenizer.eod }, { 341, 336, 338 })
  t.equal(varied("llama3").eod, 337)
  t.equal({ tokenizer:id "<tool>", tokenizer:token(339) }, { 339, "<tool>" })
  t.equal(tokenizer:id "no such token" or tokenizer:token(341) or tokenizer:token(-1), nil)
end)

t.test("the tokenizer of bytes takes and gives any bytes", function()
  local bytes = ms.tokenizer.bytes()
  t.equal(bytes:encode "a\0\255", { 97, 0, 255 })
  t.equal(bytes:decode(ms.tensor({ 97, 0, 255 }, "int64")), "a\0\255")
  t.equal({ bytes.size, bytes.files, bytes.eod }, { 256, {} })
end)

t.test("bytes that make no character decode as Unicode recommends", function()
  local gpt2, llama2 = varied "gpt2", varied "llama2"
  local a, b, c = table.unpack(gpt2:encode "😀") -- F0 9F 98 80, a token each
  t.equal(gpt2:decode { a, b, c, gpt2:id "x", b, c, a }, "\u{FFFD}x\u{FFFD}\u{FFFD}\u{FFFD}")
  t.equal(llama2:decode { llama2:id "<0xF0>", llama2:id "<0x9F>", llama2:id "e" }, "\u{FFFD}\u{FFFD}e")
end)

-- Quadratic time would take hours here, and a frame for each character would overflow the stack.
t.test("a million equal characters are no trouble", { slow = true }, function()
  local tokenizers = { gpt2 = varied "gpt2", llama3 = varied "llama3", llama2 = varied "llama2" }
  for name, tokenizer in pairs(tokenizers) do
    for _, character in ipairs { " ", "\n", ".", "日" } do
      local text = character:rep(1000000)
      t.equal(tokenizer:decode(tokenizer:encode(text)) == text, true, name)
    end
  end
  local bert, t5, nfc = varied "bert", varied "t5", varied("gpt2", { normalizer = { type = "NFC" } })
  t.equal(bert:encode(("e"):rep(1000000)), { bert:id "[UNK]" })
  t.equal(t5:decode(t5:encode(("e"):rep(1000000))) == ("e"):rep(1000000), true)
  t.equal(t5:encode(("\u{35C}"):rep(1000000)), { t5:id "▁", t5:id "<unk>" })
  local marks = ("\u{F71}"):rep(1000000) .. ("\u{F72}"):rep(1000000) -- U+0F73 is these two, which sorting parts
  t.equal(nfc:decode(nfc:encode(("\u{F73}"):rep(1000000))) == marks, true)
end)

t.test("a component that we lack is refused by name", function()
  local function refused(fields, ...)
    t.fails(function()
      varied("gpt2", fields)
    end, ".json'", ...)
  end
  local function split(pattern, behavior)
    return { pre_tokenizer = { type = "Split", pattern = { Regex = pattern }, behavior = behavior } }
  end
  local sequence = { type = "Sequence", pretokenizers = { { type = "UnicodeScripts" } } }
  refused({ pre_tokenizer = sequence }, "pre_tokenizer: 'UnicodeScripts' is not supported", "Metaspace")
  refused({ normalizer = { type = "Soundex" } }, "normalizer: 'Soundex' is not supported")
  refused({ decoder = { type = "CTC" } }, "decoder: 'CTC' is not supported")
  refused({ post_processor = { type = "Pairs" } }, "post_processor: 'Pairs' is not supported")
  refused({ model = { type = "WordLevel" } }, "model: 'WordLevel' is not supported", "BPE, WordPiece, Unigram")
  refused({ model = { dropout = 0.1 } }, "BPE: dropout is not supported")
  refused(split "[a-z&&[^e]]", "Split: the pattern '[a-z&&[^e]]'", "'&&' inside a character class is not supported")
  refused(split("a", "Isolate"), "the behavior 'Isolate' is not supported; did you mean 'Isolated'?")
  t.fails(function()
    ms.tokenizer.load(folder { ["tokenizer.model"] = "" })
  end, "tokenizer.model': it has no pieces")
end)

t.test("damaged files are errors that say where", function()
  local function fails(source, ...)
    t.fails(function()
      return type(source) == "table" and varied("gpt2", source) or ms.tokenizer.load(source)
    end, ...)
  end
  fails("no/such.json", "no/such.json", "No such file")
  fails(folder {}, "holds no tokenizer")
  fails(t.file('{"model":\n{', ".json"), ".json'", "line 2")
  fails(t.file("[]", ".json"), 'it has no "model"')
  fails(folder { ["vocab.json"] = "{}" }, "vocab.json' needs its merges.txt")
  fails(gpt2_files { ["merges.txt"] = "#version: 0.2\n\nt h e\n" }, "merges.txt', line 3: a merge must be two")
  fails(gpt2_files { ["merges.txt"] = "q q\n" }, "merges.txt', line 1: 'qq' is not in", "vocab.json")
  fails(gpt2_files { ["merges.txt"] = "" }, "merges.txt' holds no merges")
  fails(gpt2_files { ["tokenizer_config.json"] = "[1]" }, "tokenizer_config.json' must hold a JSON object")
  fails(t.file("[UNK]\ncaf\xe9\n", ".txt"), "line 2: the text is not UTF-8")
  fails(t.file("a\nb\n", ".txt"), "the unknown token, '[UNK]', is not in the vocabulary")
  fails({ model = { merges = { { "t" } } } }, "merge 1: it must be two tokens")
  fails({ model = { merges = { "q q" } } }, "merge 1: 'q' and 'q'")
  fails({ model = { vocab = { a = 1 << 24 } } }, "the id of 'a' must be an integer from 0 to 16777215")
  fails({ added_tokens = { { content = "<x>", id = 0 } } }, "added token 1: '<x>' has the id 0", "belongs to '!'")
  fails(t.file('{"model": {"type": "BPE"}}', ".json"), 'BPE: "vocab" is missing')
  fails({ normalizer = { type = "Precompiled", precompiled_charsmap = "/////wAAAAAA" } }, "charsmap is damaged")
  fails({ normalizer = { type = "Replace", pattern = { Regex = "(" }, content = "" } }, "Replace: the pattern '('")
  local many = {}
  for i = 1, 65 do
    many[i] = { type = "NFC" }
  end
  fails({ normalizer = { type = "Sequence", normalizers = many } }, "more than 64 steps")
end)

t.test("bad text, ids and calls are errors", function()
  local tokenizer = varied "gpt2"
  local function fails(method, argument, options, ...)
    t.fails(function()
      tokenizer[method](tokenizer, argument, options)
    end, "tokenizer_test.lua:", ...)
  end
  fails("encode", "caf\xe9 au lait", nil, "encode: the text is not UTF-8: byte 4 is 0xE9")
  fails("encode", "\xed\xa0\x80", nil, "byte 1 is 0xED")
  fails("encode", 7, nil, "the text must be a string")
  fails("encode", "a", { add_specials = true }, "did you mean 'add_special'?")
  fails("decode", { 1, 337 }, nil, "there is no token with the id 337; the tokenizer's ids are 0 to 336")
  fails("decode", { 1.5 }, nil, "each id must be an integer")
  fails("decode", ms.zeros { 2, 2 }, nil, "must have one dimension")
  t.fails(function()
    tokenizer.encode "a"
  end, "call it with a colon")
  tokenizer = varied("gpt2", { pre_tokenizer = { type = "Split", pattern = { Regex = "(a+)+$" } } })
  fails("encode", ("a"):rep(60) .. "b", nil, "a regular expression of the tokenizer failed on this text")
  t.equal(tokenizer:encode "b", { tokenizer:id "b" })
end)
