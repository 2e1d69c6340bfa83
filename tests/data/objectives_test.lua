-- The samples of BERT, of T5 and of the models that carry state. In these corpora a token's id tells its place.
local ms = require "moonshard"
local t = require "tests.support"
local support = require "tests.data.support"
local words = require("tests.models.support").words

local PAD, CLS, SEP, MASK, FIRST = 0, 1, 2, 3, 100

local function counting(size)
  local ids = ms.arange(size, { start = FIRST }):totable()
  return ms.data.open(t.file(support.llmc(20240520, 1, "I2", ids), ".bin"))
end

local function rows(batch)
  local list = {}
  for name, feed in pairs(batch) do
    for i, row in ipairs(feed:totable()) do
      list[i] = list[i] or {}
      list[i][name] = row
    end
  end
  return list
end

local function masked(size, o)
  o.vocabulary, o.pad, o.cls, o.sep, o.mask = FIRST + size, PAD, CLS, SEP, MASK
  return ms.data.masked(counting(size), o)
end

local function spans(size, o)
  o.start, o.eos, o.sentinels = 0, 1, ms.arange(98, { start = 2 }):totable()
  return ms.data.spans(counting(size), o)
end

-- Within four deviations of a binomial's mean.
local function likely(count, trials, chance, label)
  t.close(count, trials * chance, { atol = 4 * math.sqrt(trials * chance * (1 - chance)) }, label)
end

t.test("a BERT sample is two runs of the text, with true labels and the published rates", function()
  local count, fates, scored, short, elsewhere = 1000, { masked = 0, kept = 0, other = 0 }, 0, 0, 0
  for _, row in ipairs(rows(masked(40001, { length = 43, short_rate = 0.2 }):batch(0, count))) do
    local text, seps, hidden = {}, {}, 0
    for i, id in ipairs(row.tokens) do
      text[i] = row.labels[i] >= 0 and row.labels[i] or id
      seps[#seps + 1] = text[i] == SEP and i or nil
      if row.labels[i] ~= -100 then
        assert(row.labels[i] >= FIRST, "a special token is scored")
        local fate = id == MASK and "masked" or id == text[i] and "kept" or "other"
        fates[fate], hidden = fates[fate] + 1, hidden + 1
      end
    end
    local middle, last = seps[1], seps[2]
    assert(text[1] == CLS and #seps == 2 and middle > 2 and last > middle + 1)
    for i = 1, 43 do
      assert(row.mask[i] == (i <= last and 1 or 0) and row.types[i] == (i > middle and i <= last and 1 or 0))
      assert((text[i] == PAD) == (i > last))
      assert(i == 1 or text[i] < FIRST or text[i - 1] < FIRST or text[i] == text[i - 1] + 1)
    end
    t.equal(row.next_labels, text[middle + 1] == text[middle - 1] + 1 and 0 or 1)
    assert(hidden >= 1 and (hidden == 1 or math.abs(hidden - 0.15 * (last - 3)) <= 0.5))
    scored, short, elsewhere = scored + hidden, short + (last < 43 and 1 or 0), elsewhere + row.next_labels
  end
  likely(fates.masked, scored, 0.8, "masked")
  likely(fates.kept, scored, 0.1, "kept")
  likely(fates.other, scored, 0.1, "replaced")
  likely(short, count, 0.2 * 38 / 39, "short") -- one of the 39 lengths is the full one
  likely(elsewhere, count, 0.5, "from elsewhere")
end)

t.test("with no next-sentence loss a sample is one segment, and each pass hides other tokens", function()
  local samples = masked(41, { length = 42, next_sentence = false, short_rate = 0, shuffle = false })
  local first, second = table.unpack(rows(samples:batch(0, 2)))
  t.equal({ samples.count, first.next_labels, math.max(table.unpack(first.types)) }, { 1, nil, 0 })
  t.equal({ first.tokens[1], first.tokens[42] }, { CLS, SEP })
  assert(table.concat(first.labels, " ") ~= table.concat(second.labels, " "))
end)

t.test("a T5 sample's input and target make up the text again", function()
  for _, o in ipairs {
    { length = 3 },
    { length = 4, rate = 0.5, mean_span = 1 },
    { length = 33, rate = 0.5, mean_span = 1 },
    { length = 20, rate = 0.01, mean_span = 50 },
    { length = 512, counts = { 85, 28 } }, -- as in T5: 568 tokens, and a target of 114
  } do
    local counts = o.counts
    o.counts = nil
    for _, row in ipairs(rows(spans(6000, o):batch(5, 12))) do
      t.equal({ #row.tokens, table.remove(row.tokens), row.labels[#row.labels] }, { o.length, 1, 1 })
      t.equal(row.decoder_tokens, { 0, table.unpack(row.labels, 1, #row.labels - 1) })
      local text, at, sentinel = {}, 1, 1
      for i, id in ipairs(row.tokens) do
        if id >= FIRST then
          text[#text + 1] = id
        else
          sentinel = sentinel + 1
          assert(id == sentinel and row.labels[at] == id and row.labels[at + 1] >= FIRST and row.tokens[i - 1] >= FIRST)
          repeat
            text[#text + 1], at = row.labels[at + 1] >= FIRST and row.labels[at + 1] or nil, at + 1
          until row.labels[at] < FIRST
        end
      end
      t.equal(at, #row.labels)
      t.equal(text, ms.arange(#text, { start = text[1] }):totable())
      t.equal(counts and { #row.labels - sentinel, sentinel - 1 }, counts)
    end
  end
end)

t.test("a sample depends on its index and the seed, and not on the batch around it", function()
  for _, make in ipairs { masked, spans } do
    local samples = make(200, { length = 24, seed = 1 })
    local together = rows(samples:batch(0, 30))
    for i = 30, 1, -1 do
      t.equal(rows(samples:batch(i - 1, 1))[1], together[i])
    end
    assert(samples:batch(0, 30).labels:bytes() ~= make(200, { length = 24, seed = 2 }):batch(0, 30).labels:bytes())
  end
end)

t.test("each row of a stream reads on, and is reset where it is told to be", function()
  local steps = { pass = { [0] = true, [3] = true }, sample = { [0] = true, true, true, true }, never = {} }
  for restart, starts in pairs(steps) do
    local samples = ms.data.samples(counting(4 * 7 + 3), { length = 4, streams = 2, restart = restart })
    t.equal({ samples.count, samples.rows }, { 6, 2 })
    for step = 0, 3 do
      for r, row in ipairs(rows(samples:batch(2 * step, 2))) do
        local at = FIRST + 12 * (r - 1) + 4 * (step % 3)
        t.equal({ row.tokens, row.labels[4] }, { { at, at + 1, at + 2, at + 3 }, at + 4 })
        t.equal(row.reset, { starts[step] or false, false, false, false }, restart)
      end
    end
  end
end)

t.test("a stream's document begins after an eod, even one that ended the batch before", function()
  local options = { length = 4, streams = 1, restart = "never", eod = ("."):byte(), reset_attention = true }
  local reset = ms.data.samples(ms.data.text "a.b.cd.efghi.", options):batch(0, 3).reset
  t.equal(reset:cast "int64", { { 0, 0, 1, 0 }, { 1, 0, 0, 1 }, { 0, 0, 0, 0 } })
end)

t.test("special tokens are the tokenizer's own, or else get new ids after it", function()
  local path = t.file(("the cat "):rep(99))
  local text = " --seq-length 40 --split 1 --data-cache-path " .. t.path() .. " --data-path " .. path
  local function first_row(model, flags)
    local args = ms.training.parse(words(flags .. text), { model = model })
    return rows(ms.training.datasets(args).train:batch(0, 1))[1], args.vocab_size, ms.training.tokenizer(args)
  end
  local function commonest_hidden(row)
    local counts, most = {}, nil
    for i, id in ipairs(row.tokens) do
      counts[id] = (counts[id] or 0) + (row.labels[i] >= 0 and 1 or 0)
      most = counts[id] > (counts[most] or 0) and id or most
    end
    return most
  end
  local whole = " --short-seq-prob 0 --mask-prob 0.5"
  local row, size, tokenizer = first_row("bert", "--vocab-file " .. support.TOKENIZERS .. "bert/vocab.txt" .. whole)
  t.equal({ row.tokens[1], row.tokens[40], commonest_hidden(row), size }, { 2, 3, 4, tokenizer.size }) -- its lines
  row, size = first_row("bert", whole)
  t.equal({ row.tokens[1], row.tokens[40], commonest_hidden(row), size }, { 257, 258, 259, 260 })

  row, size, tokenizer = first_row("t5", "--tokenizer " .. support.TOKENIZERS .. "t5.json")
  local own = { tokenizer:id "<pad>", tokenizer:id "</s>", tokenizer:id "<extra_id_0>", tokenizer.size + 99 }
  t.equal({ row.decoder_tokens[1], row.tokens[40], row.labels[1], size }, own)
  row, size = first_row("t5", "")
  t.equal({ row.decoder_tokens[1], row.tokens[40], row.labels[1], size }, { 256, 257, 258, 358 })
end)
