-- Files of tokens and numbers. make_fixtures.py made the fixtures with megatron-core and NumPy.
local ms = require "moonshard"
local shell = require "tests.shell"
local support = require "tests.data.support"
local t = require "tests.support"
local data, FIXTURES = ms.data, support.FIXTURES

local expected = ms.json.read(FIXTURES .. "expected.json")

local function patched(text, offset, format, value)
  local bytes = string.pack("<" .. format, value)
  return text:sub(1, offset) .. bytes .. text:sub(offset + #bytes + 1)
end

t.test("megatron-core's files open by their prefix or by either name, with ids above 65,535", function()
  for name, documents in pairs(expected.indexed) do
    for _, suffix in ipairs { "", ".bin", ".idx" } do
      t.equal(support.documents(data.open(FIXTURES .. name .. suffix)), documents, name)
    end
  end
  local batch = data.samples(data.open(FIXTURES .. "wide"), { length = 3, shuffle = false }):batch(0, 2)
  t.equal(batch.tokens, { { 70000, 1, 65536 }, { 2, 131071, 3 } })
  t.equal(batch.labels, { { 1, 65536, 2 }, { 131071, 3, 65535 } })
end)

t.test("a damaged or mismatched index is refused with its name and the cause", function()
  local index, tokens = t.read(FIXTURES .. "wide.idx"), t.read(FIXTURES .. "wide.bin")
  for _, case in ipairs {
    { "", tokens, "a.idx': it is not a Megatron .idx file" },
    { "TNTIDX\0\0" .. index, tokens, "older 'lazy' index" },
    { patched(index, 9, "i8", 2), tokens, "version 2" },
    { patched(index, 17, "B", 7), tokens, "type code 7" },
    { patched(index, 18, "i8", 1 << 62), tokens, "4611686018427387904 sequences" },
    { index:sub(1, -2), tokens, "do not match" },
    { patched(index, 34, "i4", -1), tokens, "sequence 0" },
    { patched(index, 58, "i8", 16), tokens, "sequence 1 does not start where" },
    { patched(index, 90, "i8", 3), tokens, "document 1 ends before it starts" },
    { patched(index, #index - 8, "i8", 3), tokens, "do not cover" },
    { index, tokens:sub(1, -5), "a.bin' has 28 bytes, but its .idx file lists 32" },
    { index, nil, "a.bin': No such file" },
    { nil, tokens, "a.idx': No such file" },
  } do
    t.fails(function()
      data.open(support.folder { ["a.idx"] = case[1], ["a.bin"] = case[2] } .. "/a")
    end, case[3])
  end
end)

t.test("a sparse file of 5 GB reads right beyond 2^31 tokens and 2^32 bytes", function()
  local prefix, length = t.path(), 500000000
  local index = { "MMIDIDX\0\0", string.pack("<i8Bi8i8", 1, 8, 5, 6), string.pack("<i4", length):rep(5) }
  index[4] = string.pack("<i8i8i8i8i8", 0, 2 * length, 4 * length, 6 * length, 8 * length)
  index[5] = string.pack("<i8i8i8i8i8i8", 0, 1, 2, 3, 4, 5)
  shell.write(prefix .. ".idx", table.concat(index))
  local file = assert(io.open(prefix .. ".bin", "wb"))
  for id, token in ipairs { (1 << 30) - 1, (1 << 31) - 1, 4 * length, 5 * length - 2 } do
    assert(file:seek("set", 2 * token))
    assert(file:write(string.pack("<I2I2", id, 65535 - id)))
  end
  assert(file:close())

  local corpus = data.open(prefix)
  local samples = data.samples(corpus, { length = 1, shuffle = false })
  t.equal({ corpus.size, samples.count }, { 5 * length, 5 * length - 1 })
  t.equal(samples:batch((1 << 30) - 1, 1), { tokens = { { 1 } }, labels = { { 65534 } } })
  t.equal(samples:batch((1 << 31) - 1, 2), { tokens = { { 2 }, { 65533 } }, labels = { { 65533 }, { 0 } } })
  t.equal(samples:batch(samples.count - 1, 1), { tokens = { { 4 } }, labels = { { 65531 } } })
  local _, last = data.split(corpus, { 4, 1 })
  t.equal({ data.tensor(last, 0, 2), data.tensor(last, length - 2) }, { { 3, 65532 }, { 4, 65531 } })
  t.equal(data.samples(corpus, { length = 1024 }):batch(1 << 40, 64).tokens.shape, { 64, 1024 })
  os.remove(prefix .. ".bin")
end)

t.test("llm.c's files of GPT-2's and Llama 3's tokens open, and broken ones say why", function()
  local gpt2 = support.llmc(20240520, 1, "I2", { 50256, 7, 65535 })
  t.equal(data.tensor(data.open(t.file(gpt2, ".bin"))), { 50256, 7, 65535 })
  t.equal(data.tensor(data.open(t.file(support.llmc(20240801, 7, "I4", { 128000, 7 }), ".bin"))), { 128000, 7 })
  for text, part in pairs {
    [gpt2:sub(1, -2)] = "its 3 tokens take 6 bytes, but 5 follow",
    [patched(gpt2, 4, "i4", 2)] = "version 2",
    [gpt2:sub(1025)] = "no llm.c header and no Megatron .idx",
    [gpt2:sub(1, 600)] = "a complete llm.c header",
  } do
    t.fails(function()
      data.open(t.file(text, ".bin"))
    end, part)
  end
end)

t.test("an id beyond the vocabulary, or below 0, is an error that names the file", function()
  t.fails(function()
    data.samples(data.open(FIXTURES .. "wide"), { length = 7, vocabulary = 131071 }):batch(0, 1)
  end, "fixtures/wide' has the token id 131071, outside the model's vocabulary of 131071")
  data.samples(data.open(FIXTURES .. "wide"), { length = 7, vocabulary = 131072 }):batch(0, 1)
  t.fails(function()
    data.samples(data.open(FIXTURES .. "int8.npy"), { length = 2, vocabulary = 256 }):batch(0, 1)
  end, "the token id -128")
end)

t.test("a split falls between documents where Megatron's does, or between tokens if they are too few", function()
  local first, second = data.split(data.open(FIXTURES .. "narrow"), { 5, 1 }) -- 2.5 documents round to even
  t.equal(support.documents(first), { expected.indexed.narrow[1], expected.indexed.narrow[2] })
  t.equal(support.documents(second), { expected.indexed.narrow[3] })
  first, second = data.split(data.open(FIXTURES .. "narrow"), { 9, 1 })
  t.equal({ first.size, data.tensor(second) }, { 9, { ("ee"):byte(1, 2) } })
end)

t.test("packed documents get Megatron's positions, attention and loss mask, each only when asked", function()
  local packed = expected.packed
  local corpus = data.open(t.file(support.llmc(20240520, 1, "I2", packed.tokens), ".bin"))
  local function batch(option)
    local options = { length = packed.length, shuffle = false, eod = packed.eod, [option] = true }
    return data.samples(corpus, options):batch(0, 3)
  end
  local plain = data.samples(corpus, { length = packed.length, shuffle = false }):batch(0, 3)
  for option, feed in pairs { reset_attention = "key_start", reset_positions = "positions", mask_eod = "labels" } do
    local want = { tokens = plain.tokens, labels = plain.labels }
    want[feed] = packed.feeds[feed]
    t.equal(batch(option), want, option)
  end
end)

t.test(".npy files of every type, byte order, layout and version give NumPy's values", function()
  for name, values in pairs(expected.arrays) do
    local array = data.npy(FIXTURES .. name .. ".npy")
    t.equal(data.tensor(array), values, name)
    t.equal(data.tensor(array, #values // 2), { table.unpack(values, #values // 2 + 1) }, name)
  end
end)

t.test("an .npy file that holds no plain numbers, or is damaged, says so", function()
  local whole = t.read(FIXTURES .. "float32.npy")
  for path, part in pairs {
    [FIXTURES .. "strings.npy"] = "the type '<U2'",
    [FIXTURES .. "objects.npy"] = "the type '|O'",
    [FIXTURES .. "records.npy"] = "named fields",
    [t.file "PK\3\4"] = ".npz archive",
    [t.file ""] = "is not an .npy file",
    [t.file(whole:sub(1, 40))] = "ends inside its header",
    [t.file(whole:sub(1, -2))] = "takes 96 bytes, but 95 follow",
    [t.file(whole .. whole)] = "one array to each file",
    [t.file((whole:gsub("%(4, 2, 3%), } +", function(old)
      return ("(4611686018427387904, 4)}" .. old):sub(1, #old)
    end)))] = "header is damaged",
    [t.file((whole:gsub("%(4, 2, 3%), }         ", "(1,1,1,1,1,1,1,1,24)}")))] = "more than 8 dimensions",
  } do
    t.fails(function()
      data.npy(path)
    end, path, part)
  end
  t.fails(function()
    data.samples(data.open(FIXTURES .. "float32.npy"), { length = 2 })
  end, "holds float32[4, 2, 3], but tokens are integers in one dimension")
end)
