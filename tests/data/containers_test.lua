-- Compressed files, Parquet and bare tokens.
local ms = require "moonshard"
local core = require "moonshard.core"
local inputs = require "moonshard.data.inputs"
local new_skipped = require "moonshard.data.skipped"
local shell = require "tests.shell"
local support = require "tests.data.support"
local t = require "tests.support"
local data = ms.data

local PARQUET = support.FIXTURES .. "parquet/"
local PROGRAMS = { [".gz"] = "gzip", [".zst"] = "zstd", [".xz"] = "xz" }
local LINES = support.jsonl { "one", "é,\n", "three" }

local function packed(suffix, text, ...)
  local result = t.run({ "-1", "-c", ... }, { program = PROGRAMS[suffix], stdin = text })
  t.equal(result.code, 0, result.stderr)
  return result.stdout
end

local function texts(path, options)
  options = options or {}
  options.cache = t.path()
  local list = {}
  for i, ids in ipairs(support.documents(data.open(path, options))) do
    list[i] = string.char(table.unpack(ids))
  end
  return list
end

-- With any number of bad records allowed.
local function streamed(path)
  local list = {}
  for text in inputs.records(inputs.list({ path }, "records", nil, 1 << 30)[1], new_skipped(1 << 30)) do
    list[#list + 1] = text
  end
  return list
end

local function refused(path, options, ...)
  t.fails(function()
    texts(path, options)
  end, ...)
end

local function flipped(bytes, at, bit)
  return bytes:sub(1, at - 1) .. string.char(bytes:byte(at) ~ 1 << bit) .. bytes:sub(at + 1)
end

local function need_parquet()
  if not core.stat(t.program:gsub("[^/]*$", "moonshard-parquet", 1)) then
    t.skip "it needs `make parquet`"
  end
end

t.test("text and every container of records read the same in gzip, zstd and xz, in any number of members", function()
  local want = { "one", "é,\n", "three" }
  for suffix in pairs(PROGRAMS) do
    local csv = packed(suffix, '\239\187\191Title;\r\nText;id\r\none;1\r\n;\r\n"é,\r\n";2\r\nthree;3')
    local members = packed(suffix, LINES:sub(1, 7)) .. packed(suffix, "") .. packed(suffix, LINES:sub(8))
    t.equal(texts(t.file(members, ".jsonl" .. suffix:upper())), want)
    t.equal(texts(t.file(csv, ".csv" .. suffix)), want)
    t.equal(texts(t.file(packed(suffix, "[" .. LINES:gsub("}\n{", "},{") .. "]"))), want)
    t.equal(texts(t.file(packed(suffix, "a\r\nb"), ".txt" .. suffix)), { "a\nb" })
  end
  t.equal(texts(t.file(packed(".gz", LINES) .. ("\0"):rep(70000), ".gz")), want)
  t.equal(texts(t.file("\80\42\77\24\1\0\0\0x" .. packed(".zst", LINES, "--long=31"), ".zst")), want)
end)

t.test("a table of one column may have a title too", function()
  t.equal(texts(t.file('My data\r\n\r\nText\r\na\r\n"b, c"\r\n', ".csv")), { "a", "b, c" })
  refused(t.file("id;body\ntext\n", ".csv"), {}, "the row has 1 cell,")
end)

t.test("a CRLF that lies across two reads is one LF", function()
  for _, ending in ipairs { "\r\nb", "\rb", "\r", "\r\r\n" } do
    local text = ("a"):rep(65535) .. ending
    local corpus = data.open(t.file(packed(".gz", text), ".txt.gz"), { cache = t.path() })
    t.equal(data.tensor(corpus, 65534), { text:gsub("\r\n", "\n"):byte(65535, -1) })
  end
end)

t.test("a compressed pipe is read", function()
  local words = { "tokenize", "--input", "/dev/stdin", "--output-prefix", t.path(), "--workers", "1" }
  local shell_words = { "-c", 'zstd -c "$0" | "$@"', t.file(LINES), t.program }
  t.contains(t.run(support.joined(shell_words, words), { program = "sh" }).stderr, "as JSON Lines in zstd: 3 records")
end)

t.test("a folder's compressed files count as their kind, but not beside their own copy", function()
  local folder = support.folder {
    ["train-1.jsonl"] = support.jsonl { "a" },
    ["train-1.jsonl.gz"] = packed(".gz", support.jsonl { "a" }),
    ["train-2.jsonl.xz"] = packed(".xz", support.jsonl { "b" }),
    ["val.jsonl.zst"] = packed(".zst", support.jsonl { "c" }),
    ["notes.txt.gz"] = "",
  }
  t.equal({ texts(folder), texts(folder, { part = "validation" }) }, { { "a", "b" }, { "c" } })
  t.equal(texts(support.folder { ["a.csv"] = "text\nd", ["a.parquet"] = "" }), { "d" })
end)

t.test("an archive that is cut, has a bit flipped or has more after it is an error, or reads as it did", function()
  local want = streamed(t.file(LINES))
  for suffix in pairs(PROGRAMS) do
    local bytes, path = packed(suffix, LINES), t.path(".jsonl" .. suffix)
    for at = 1, #bytes do
      t.fails(function()
        streamed(shell.write(path, bytes:sub(1, at - 1)))
      end, "damaged")
      local is_read, got = pcall(streamed, shell.write(path, flipped(bytes, at, at % 8)))
      if is_read then -- a header's time stamp, say
        t.equal(got, want)
      else
        t.contains(got, path, "damaged")
      end
    end
    refused(shell.write(path, bytes .. "trailing words"), {}, "damaged")
  end
  refused(t.file(packed(".gz", LINES) .. "\0\0" .. packed(".gz", LINES), ".gz"), {}, "a gap of zeros")
end)

t.test("damage is named, though a bad record or bad text comes long before the checksum", { slow = true }, function()
  local records, prose = LINES .. "{\n" .. LINES:rep(40000), "\255" .. (" a"):rep(1000000)
  for name, text in pairs { [".jsonl.gz"] = records, [".txt.gz"] = prose } do
    local bytes = packed(".gz", text)
    refused(t.file(bytes, name), {}, name == ".txt.gz" and ":1: the text is not UTF-8" or ":4: the record is not")
    refused(t.file(flipped(bytes, #bytes - 5, 0), name), {}, "the gzip file is damaged (incorrect data check)")
  end
end)

t.test("what is not read is named", function()
  local tar = t.run({ "-c", "-C", support.folder { a = LINES }, "a" }, { program = "tar" }).stdout
  refused(t.file(packed(".gz", tar), ".gz"), {}, "is a tar file")
  refused(t.file(packed(".gz", packed(".xz", LINES))), {}, "is a twice-compressed file")
  refused(t.file(LINES, ".jsonl.gz"), {}, "is not a gzip file")
  refused(t.file("PK\3\4", ".xlsx"), {}, "is an Excel file")
end)

t.test("a fault that may have swallowed other records is not skipped", function()
  local options = { skip_bad_records = 9 }
  refused(t.file('text\na\n"b\nc\nd\n', ".csv"), options, ":3: in the 3 lines that start here: cell 1 starts with")
  refused(t.file('{\n"text": "a"}\n{"text": "b"\n{"text": "c"}', ".json"), options, ":3: the record does not end")
  t.equal(texts(t.file('text\na\n"b"x\n"c\nd",e\nf\n"g\n', ".csv"), options), { "a", "f" })
end)

t.test("Parquet's rows are those that pyarrow wrote, with any codec, page version and dictionary", function()
  need_parquet()
  local want = ms.json.read(PARQUET .. "rows.json")
  for _, name in ipairs { "none", "snappy", "gzip", "zstd", "lz4", "brotli" } do
    local rows = streamed(PARQUET .. name .. ".parquet")
    t.equal(#rows, #want)
    for i, row in ipairs(rows) do
      row = ms.json.decode(row)
      t.equal(row, name == "brotli" and { text = want[i].text } or want[i], name)
    end
  end
  local folder = support.folder { ["data/train-0.parquet"] = t.read(PARQUET .. "snappy.parquet"), ["a.json"] = "{}" }
  t.equal(texts(folder, { key = "text" }), texts(PARQUET .. "rows.json", { key = "text" }))
  t.equal(streamed(PARQUET .. "types.parquet"), {
    '{"bool":true,"int8":-3,"uint16":65535,"uint32":4294967295,"int64":-9007199254740993,"float":0.5,"nan":null,'
      .. '"null":null,"category":"x","large":["y",null],"bytes":"z","image":null,"date":null,"map":{"k":1,"j":2},'
      .. '"json":[{"b": 1, "a": 2.0},"{"]}',
  })
end)

t.test("a bad row of Parquet is named and may be skipped, and damage is not", function()
  need_parquet()
  refused(PARQUET .. "null_text.parquet", {}, "null_text.parquet:2: 'text' is null")
  t.equal(texts(PARQUET .. "null_text.parquet", { skip_bad_records = 1 }), { "a", "b" })
  refused(PARQUET .. "no_rows.parquet", {}, "is empty")
  refused(PARQUET .. "none.parquet", { format = "text" }, "holds records")
  local bytes, path = t.read(PARQUET .. "checksums.parquet"), t.path ".parquet"
  for at = 1, #bytes, 7 do
    refused(shell.write(path, bytes:sub(1, at - 1)), { skip_bad_records = 9 }, "damaged")
  end
  refused(shell.write(path, flipped(bytes, bytes:find "inside", 0)), { skip_bad_records = 9 }, "damaged")
end)

t.test("without Parquet's library, or from a pipe, the message says what to do", function()
  local words = { "tokenize", "--input", PARQUET .. "none.parquet", "--output-prefix", t.path() }
  t.contains(t.run(words, { env = { MOONSHARD_PARQUET_LIBRARY = t.path() } }).stderr, "carquet", "make parquet")
  t.contains(t.run(words, { env = { MOONSHARD_PARQUET_LIBRARY = "libz.so.1" } }).stderr, "is not carquet 0.")
  local shell_words = { "-c", 'cat "$0" | "$@"', words[3], t.program }
  words[3] = "/dev/stdin"
  t.contains(t.run(support.joined(shell_words, words), { program = "sh" }).stderr, "Parquet needs a regular file")
end)

local function bare(format, ids)
  return string.pack("<" .. format:rep(#ids), table.unpack(ids))
end

t.test("bare tokens are uint16, unless their upper halves show that they are wider", function()
  local ids = { 50256, 7, 0, 300, 1, 2, 65, 9, 11 }
  for format, stored in pairs { I2 = "uint16", I4 = "uint32", i8 = "int64" } do
    local corpus = data.open(t.file(bare(format, ids), ".bin"))
    t.equal({ corpus.stored, data.tensor(corpus):totable(), data.tensor(corpus, 3, 1):item() }, { stored, ids, 300 })
  end
  local wide = { 128000, 7, 70000, 300 }
  t.equal(data.tensor(data.open(t.file(bare("I4", wide), ".bin"), { vocabulary = 128256 })), wide)
  refused(t.file(bare("I2", { 1, 50257 }), ".bin"), {}, "the id 50257, outside GPT-2's vocabulary of 50257")
  refused(t.file(bare("I2", ids), ".bin"), { vocabulary = 256 }, "the token id 50256", "--vocab-size 50257")
  refused(t.file(bare("I2", ids) .. "\0", ".bin"), {}, "19 bytes are not a whole number of uint16")
  refused(t.file("Some words\n ", ".bin"), {}, "it holds text")
  refused(t.file("", ".bin"), {}, "it is empty")
end)

t.test("nanoGPT's folder is split by its names, and its meta.pkl gives the vocabulary", function()
  local meta, train = t.read(support.FIXTURES .. "meta.pkl"), { 1, 2, 0, 1, 2, 2, 1, 0, 1, 0 }
  local files = { ["train.bin"] = bare("I2", train), ["val.bin"] = bare("I2", { 2, 1 }), ["meta.pkl"] = meta }
  local folder = support.folder(files)
  t.equal(data.tensor(data.open(folder)), train)
  t.equal(data.tensor(data.open(folder, { part = "validation" })), { 2, 1 })
  local script = t.file(("require('moonshard').data.open %q"):format(folder))
  t.contains(t.run({ "run", script }).stderr, "assuming meta.pkl's vocabulary of 3: 10 tokens of uint16")
  refused(folder, { tokenizer = ms.tokenizer.load(support.TOKENIZERS .. "gpt2.json") }, "would mean other tokens")
  refused(shell.write(folder .. "/test.bin", bare("I2", { 3 })), {}, "the id 3, outside meta.pkl's vocabulary of 3")
  shell.write(folder .. "/meta.pkl", meta:sub(1, -9))
  refused(folder, {}, "meta.pkl'", "ends too early")
end)
