-- The key-value cache, against the same model run on the whole sequence.
local ms = require "moonshard"
local t = require "tests.support"

local ROWS, LENGTH, VOCABULARY = 5, 13, 37
local SIZES = { layers = 2, heads = 4, kv_heads = 2, width = 24, context = 16, vocabulary = VOCABULARY, init_std = 0.2 }

local OWN_SIZES = {
  yuan = { layers = 2, heads = 4, width = 24, context = 16, vocabulary = VOCABULARY, init_std = 0.2 },
  rnn = { layers = 2, width = 24, vocabulary = VOCABULARY },
}

local function feeds(tokens, first, last)
  local positions = ms.arange(last - first + 1, { start = first - 1, dtype = "int64" })
  local part = tokens:slice(2, first, last)
  return { tokens = part, positions = positions:expand(part.shape) }
end

local function agrees(family, layout, options, tolerance)
  local tokens = ms.randint({ ROWS, LENGTH }, { high = VOCABULARY, seed = 3 })
  ms.init { seed = 5 }
  local sizes = OWN_SIZES[family] or SIZES
  local plain = ms.Trainer { model = ms.models[family](sizes), dtype = options.dtype }
  local want = plain:predict({ tokens = tokens }).logits:cast "float32"
  ms.init { seed = 5, tp = layout.tp, pp = layout.pp }
  options.model = ms.models[family](sizes)
  local trainer = ms.Trainer(options)
  local cache <close> = trainer:cache(15)
  local back = family ~= "rnn" and { 4, 4 } or nil -- a state cannot go back
  for _, range in ipairs { { 1, 1 }, { 2, 7 }, { 8, 8 }, { 9, 9 }, { 10, 12 }, { 13, 13 }, back } do
    local got = trainer:predict(feeds(tokens, range[1], range[2]), { cache = cache }).logits:cast "float32"
    t.close(got, want:slice(2, range[1], range[2]), { atol = tolerance or 2e-5 }, family .. " from " .. range[1])
  end
  t.equal(trainer:lowered({ tokens = tokens }, "predict").warnings, {})
  t.equal(trainer.warned, {}, family .. " with a cache")
end

t.test("a sequence fed in pieces gives the logits of the whole", { ranks = { 1, 2 } }, function()
  for _, family in ipairs { "gpt", "llama", "yuan", "rnn" } do
    agrees(family, {}, {})
    agrees(family, {}, { micro_batch_size = 2 })
    agrees(family, { tp = ms.world_size() }, {})
    agrees(family, { tp = ms.world_size() }, { sequence_parallel = true, micro_batch_size = 3 })
    agrees(family, { pp = ms.world_size() }, { micro_batch_size = 2 })
    agrees(family, { tp = ms.world_size() }, { dtype = "bfloat16" }, 2 ^ -4)
  end
end)

t.test("the cache works on tp, pp and dp at once", { ranks = { 8 }, slow = true }, function()
  agrees("llama", { tp = 2, pp = 2 }, { micro_batch_size = 2, sequence_parallel = true })
end)

t.test("a Yuan and the recurrent models write the same text with a cache and without", function()
  local lstm = { cell = "lstm", tied = true, width = 24, vocabulary = VOCABULARY }
  for _, model in ipairs { ms.models.yuan(OWN_SIZES.yuan), ms.models.rnn(OWN_SIZES.rnn), ms.models.rnn(lstm) } do
    local trainer <close>, texts = ms.Trainer { model = model }, {}
    for i, cache in ipairs { true, false, true } do
      local options = { length = 24, temperature = 0.1, cache = cache }
      texts[i] = select(2, ms.models.generate(trainer, { 3, 1, 4, 1, 5, 9, 2, 6, 5, 35 }, options))
    end
    t.equal({ #texts[1], texts[2], texts[3] }, { 24, texts[1], texts[1] })
  end
end)

local function small()
  return ms.Trainer { model = ms.models.gpt(SIZES) }, ms.randint({ 2, LENGTH }, { high = VOCABULARY, seed = 1 })
end

t.test("caches are apart from each other and from the parameters", function()
  local trainer, tokens = small()
  local other, want = tokens:slice(2, 3, LENGTH), trainer:predict({ tokens = tokens }).logits:slice(2, 6, 6)
  local names, a, b = trainer.scope:names(), trainer:cache(8), trainer:cache(8)
  trainer:predict(feeds(tokens, 1, 5), { cache = a })
  trainer:predict(feeds(other, 1, 5), { cache = b })
  t.close(trainer:predict(feeds(tokens, 6, 6), { cache = a }).logits, want, { atol = 2e-5 })
  t.equal(trainer.scope:names(), names)
end)

t.test("a position beyond the capacity is an error, and the cache lives on", function()
  local trainer, tokens = small()
  local cache, want = trainer:cache(6), trainer:predict({ tokens = tokens }).logits:slice(2, 6, 6)
  trainer:predict(feeds(tokens, 1, 5), { cache = cache })
  t.fails(function()
    trainer:predict(feeds(tokens, 7, 7), { cache = cache })
  end, "6 is outside 0 to 5")
  t.close(trainer:predict(feeds(tokens, 6, 6), { cache = cache }).logits, want, { atol = 2e-5 })
end)

t.test("a cache that would give wrong results is refused", function()
  local trainer, tokens = small()
  local cache = trainer:cache(8)
  local function refuses(owner, batch, message)
    t.fails(function()
      owner:predict(batch, { cache = cache })
    end, message)
  end
  refuses(trainer, { tokens = tokens:slice(2, 1, 4) }, "feed `positions`")
  refuses(trainer, feeds(tokens:rows(1, 1), 1, 4), "rows differ")
  refuses(small(), feeds(tokens, 1, 4), "must come from this Trainer")
  cache:close()
  refuses(trainer, feeds(tokens, 1, 4), "closed")
  local forgetful = ms.Trainer {
    model = function(batch)
      return nil, { logits = ms.nn.embedding("tokens", batch.tokens, VOCABULARY, VOCABULARY) }
    end,
  }
  cache = forgetful:cache(8)
  refuses(forgetful, feeds(tokens, 1, 4), "keeps nothing in the cache")
end)
