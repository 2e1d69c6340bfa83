local ms = require "moonshard"
local t = require "tests.support"
local data = ms.data

-- Byte i is i, so a sample's first token is its offset.
local function counting(size)
  local bytes = {}
  for i = 1, size do
    bytes[i] = string.char(i - 1)
  end
  return table.concat(bytes)
end

local function offsets(samples, first, size)
  return samples:batch(first, size).tokens:slice(2, 1, 1):reshape({ -1 }):totable()
end

t.test("unshuffled sample i is tokens i s to i s + s, and the last is followed by the first", function()
  local samples = data.samples(data.file(t.file(counting(12))), { length = 3, shuffle = false })
  t.equal(samples.count, 3)
  local batch = samples:batch(1, 3)
  t.equal(batch.tokens:totable(), { { 3, 4, 5 }, { 6, 7, 8 }, { 0, 1, 2 } })
  t.equal(batch.labels:totable(), { { 4, 5, 6 }, { 7, 8, 9 }, { 1, 2, 3 } })
end)

t.test("the first pass takes every window once, whatever their number", function()
  for _, count in ipairs { 1, 2, 3, 4, 5, 16, 17, 64, 127 } do
    local seen = offsets(data.samples(data.text(counting(2 * count + 1)), { length = 2, seed = count }), 0, count)
    table.sort(seen)
    t.equal(seen, ms.arange(count, { step = 2 }):totable())
  end
end)

t.test("a sample depends on the seed and its index alone", function()
  local function samples(seed)
    return data.samples(data.text(counting(256)), { length = 5, seed = seed })
  end
  local all = offsets(samples(1), 0, 200)
  for _, index in ipairs { 199, 0, 51, 50 } do
    t.equal(offsets(samples(1), index, 1), { all[index + 1] })
  end
  local first_pass = table.concat(all, " ", 1, 51)
  assert(first_pass ~= table.concat(offsets(samples(2), 0, 51), " "), "another seed has the same order")
  assert(first_pass ~= table.concat(all, " ", 52, 102), "the second pass has the first's order")
  local batch = samples(1):batch(0, 200)
  t.equal(batch.labels:totable(), (batch.tokens + 1):totable())
end)

t.test("a shuffle of a trillion tokens needs no table, and reaches all over them", function()
  local lowest, highest = math.maxinteger, 0
  local corpus = { name = "huge", size = 1 << 40 }
  function corpus.read(offset, count)
    lowest, highest = math.min(lowest, offset), math.max(highest, offset + count)
    return ("x"):rep(count)
  end
  data.samples(corpus, { length = 8 }):batch(0, 1000)
  assert(lowest < corpus.size // 100 and highest > corpus.size // 100 * 99 and highest <= corpus.size)
end)

t.test("a split's parts follow each other and lose nothing", function()
  local parts = {}
  for i, part in ipairs { data.split(data.text "abcdefghijk", { 7, 0, 2, 1 }) } do
    parts[i] = part.read(0, part.size)
  end
  t.equal(parts, { "abcdefg", "", "hi", "jk" })
end)

t.test("a byte-order mark, CRLF and NUL are bytes like any other", function()
  local samples = data.samples(data.file(t.file "\239\187\191a\r\n\0\255"), { length = 7 })
  t.equal(samples:batch(0, 1).tokens:totable(), { { 239, 187, 191, 97, 13, 10, 0 } })
  t.equal(samples:batch(0, 1).labels:totable(), { { 187, 191, 97, 13, 10, 0, 255 } })
end)

t.test("every vocabulary takes its last byte and refuses the next", function()
  for vocabulary = 1, 255 do
    t.equal(data.text(counting(vocabulary), { vocabulary = vocabulary }).size, vocabulary)
    t.fails(function()
      data.text(counting(256), { vocabulary = vocabulary })
    end, ("the byte %d at offset %d"):format(vocabulary, vocabulary))
  end
  t.fails(function()
    data.file(t.file(("a"):rep(1500000) .. "\200"), { vocabulary = 128 })
  end, "the byte 200 at offset 1500000, outside the vocabulary of 128")
end)

t.test("a directory, a huge batch, a short text and a file that shrinks are errors", function()
  t.fails(function()
    data.file "tests"
  end, "cannot read 'tests': it is a folder")
  t.fails(function()
    data.samples(data.builtin { vocabulary = 128 }, { length = 64 }):batch(0, 10000000)
  end, "above the limit of 2^27 tokens")
  t.fails(function()
    data.samples(data.text "abc", { length = 3 })
  end, "the text has 3 bytes, too short for one sample of length 3")
  local path = t.file(counting(100))
  local samples = data.samples(data.file(path), { length = 9 })
  assert(io.open(path, "w")):close()
  t.fails(function()
    samples:batch(0, 1)
  end, "now shorter than the 100 bytes")
end)

t.test("printable text keeps UTF-8 and drops what would upset a terminal", function()
  t.equal(data.printable "é\t\27[2J\0 \255\n", "é\t?[2J? ?\n")
  t.equal(data.printable "é\u{9B}2J\u{A0}", "é?2J\u{A0}")
end)

t.test("a dataset in place of a corpus is refused as such", function()
  t.fails(function()
    data.split(data.samples(data.text "abcdef", { length = 2 }), { 1, 1 })
  end, "data.split takes a corpus", "not a dataset")
end)
