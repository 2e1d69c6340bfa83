local ms = require "moonshard"
local sample = require "moonshard.models.sampling"
local t = require "tests.support"

-- Evenly spread draws give each token its probability, to within one draw.
local function shares(probabilities, options)
  local logits, found, draws = ms.tensor(probabilities):log(), { 0, 0, 0, 0, 0 }, 2000
  options.temperature, options.top_p = options.temperature or 1, options.top_p or 1
  for i = 0, draws - 1 do
    local id = sample(logits, options, i / draws)
    found[id + 1] = found[id + 1] + 1 / draws
  end
  return found
end

t.test("temperature, top_k and top_p give the distributions that they name", function()
  local p, near = { 0.1, 0.4, 0, 0.3, 0.2 }, { atol = 1e-3 }
  t.close(shares(p, {}), p, near)
  t.close(shares(p, { temperature = 0 }), { 0, 1, 0, 0, 0 }, near)
  t.close(shares(p, { temperature = 0.5 }), { 1 / 30, 16 / 30, 0, 9 / 30, 4 / 30 }, near)
  t.close(shares(p, { top_k = 2 }), { 0, 4 / 7, 0, 3 / 7, 0 }, near)
  t.close(shares(p, { top_k = 99 }), p, near)
  t.close(shares(p, { top_p = 0.75 }), { 0, 4 / 9, 0, 3 / 9, 2 / 9 }, near)
  t.close(shares(p, { top_p = 0.01 }), { 0, 1, 0, 0, 0 }, near)
  t.close(shares(p, { top_k = 3, top_p = 0.75 }), { 0, 4 / 7, 0, 3 / 7, 0 }, near)
end)

t.test("logits that are not numbers are an error", function()
  t.fails(function()
    sample(ms.tensor { 1, 0 / 0, 2 }, { temperature = 1, top_p = 1 }, 0.5)
  end, "largest logit")
end)

local function untrained(family)
  local sizes = { layers = 2, heads = 2, width = 16, context = 96, vocabulary = 260, init_std = 0.5 }
  return ms.Trainer { model = ms.models[family](sizes) }
end

t.test("the cache and the layout change no token, also past the context", { ranks = { 2 } }, function()
  local prompt = ("Several chunks. "):rep(5)
  for _, family in ipairs { "gpt", "llama" } do
    local function generate(layout, cache)
      ms.init(layout)
      return { ms.models.generate(untrained(family), prompt, { length = 24, top_k = 20, cache = cache }) }
    end
    local want = generate({}, false)
    t.equal(#want[2], 24)
    for _, layout in ipairs { {}, { tp = 2 }, { pp = 2 } } do
      t.equal(generate(layout), want, family)
    end
  end
end)

t.test("the stream adds up to the text, which ends before the stop token", function()
  local trainer, pieces = untrained "gpt", {}
  local text, ids = ms.models.generate(trainer, { 65, 66 }, {
    length = 40,
    temperature = 9,
    stream = function(piece)
      pieces[#pieces + 1] = piece
    end,
  })
  t.equal(table.concat(pieces), text)
  t.equal(text, string.char(table.unpack(ids)))
  local stopped = ms.models.generate(trainer, "AB", { length = 40, temperature = 9, stop = ids[20] })
  t.equal(stopped, text:sub(1, text:find(string.char(ids[20]), 1, true) - 1))
end)

-- A model that always picks these ids in turn, and the prompt that it was given.
local function reciting(ids, size)
  local trainer, fed = { options = {} }, {}
  function trainer.predict(_, batch)
    fed[#fed + 1] = batch.tokens[1]:totable()
    local row = ms.cast(ms.arange(size):eq(ids[#fed]), "float32")
    return { logits = ms.zeros { 1, batch.tokens.shape[2], size } + row }
  end
  return trainer, fed
end

t.test("characters that span tokens survive the join of the prompt and its continuation", function()
  local tokenizer = ms.tokenizer.load "tests/tokenizer/fixtures/llama2.json"
  local ids = { table.unpack(tokenizer:encode "東京都", #tokenizer:encode "東" + 1) }
  local options = { tokenizer = tokenizer, length = #ids, temperature = 0, context = 16 }
  t.equal(ms.models.generate(reciting(ids, tokenizer.size), "東", options), "京都")
  options.length = #ids - 1
  t.equal(ms.models.generate(reciting(ids, tokenizer.size), "東", options), "京\u{FFFD}\u{FFFD}")
end)

t.test("the pieces of a continuation are the text that its ids spell", function()
  for _, name in ipairs { "gpt2", "llama2", "llama3", "t5", "affixed" } do
    local tokenizer = ms.tokenizer.load(("tests/tokenizer/fixtures/%s.json"):format(name))
    local ids = tokenizer:encode "the cat  said 🐈\n\né the end"
    local options = { tokenizer = tokenizer, length = #ids - 1, temperature = 0, context = 64 }
    local text = ms.models.generate(reciting({ table.unpack(ids, 2) }, tokenizer.size), { ids[1] }, options)
    t.equal(tokenizer:decode { ids[1] } .. text, tokenizer:decode(ids), name)
  end
end)

t.test("a template's closing token is not put after the prompt", function()
  local tokenizer = ms.tokenizer.load "tests/tokenizer/fixtures/t5.json"
  local trainer, fed = reciting({ 5 }, tokenizer.size)
  ms.models.generate(trainer, "the", { tokenizer = tokenizer, length = 1, temperature = 0, context = 16 })
  local own = tokenizer:encode "the"
  t.equal({ table.unpack(fed[1], 1, #own + 1) }, table.move(own, 1, #own, 1, { [#own + 1] = 0 }))
end)
