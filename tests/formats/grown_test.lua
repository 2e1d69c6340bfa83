local ms = require "moonshard"
local grown = require "moonshard.formats.grown"
local parts = require "moonshard.formats.parts"
local support = require "tests.formats.support"
local t = require "tests.support"

local TOKENS = ms.tensor({ { 3, 22, 0, 7 } }, "int64")

local function logits(source)
  local trainer <close> = ms.Trainer { model = ms.models.build(source.model) }
  trainer:load(source)
  return trainer:predict({ tokens = TOKENS, decoder_tokens = source.model.family == "t5" and TOKENS or nil }).logits[1]
end

-- The mean is rounded to the table's type.
local function check_grown(after, before, rounding, label)
  t.close(after:slice(2, 1, 23), before, { atol = 1e-5 }, label)
  for column = 24, after.shape[2] do
    t.close(after:slice(2, column, column):reshape { 4 }, before:mean(2), { atol = rounding }, label)
  end
end

t.test("new tokens get the mean logit and leave the others alone, in every family", function()
  for name in ("hf-gpt2 hf-gpt2-untied hf-llama hf-bert hf-bert-untied hf-t5 hf-yuan megatron-t5"):gmatch "%S+" do
    local source <close> = support.open(name)
    if source.model.vocabulary == 23 then
      check_grown(logits(grown(source, 26)), logits(source), name == "hf-llama" and 2e-3 or 5e-4, name)
    end
    support.check_slices(grown(source, source.model.vocabulary + 3))
    assert(rawequal(grown(source, 20), source))
  end
  for family, more in pairs { rnn = {}, xl = { layers = 1, heads = 2, context = 4 } } do
    more.width, more.vocabulary = 8, 23
    local trainer <close> = ms.Trainer { model = ms.models[family](more) }
    trainer:prepare { tokens = TOKENS }
    local source <close> = ms.checkpoint.open(trainer:save(t.path()))
    check_grown(logits(grown(source, 25)), logits(source), 1e-5, family)
  end
end)

t.test("each rank reads its own rows of a grown table", { ranks = 2 }, function()
  local source <close> = support.open "hf-gpt2"
  ms.init { tp = 2 }
  check_grown(logits(grown(source, 50)), logits(source), 1e-5)
end)

t.test("a save grows with its masters and its adapters", function()
  local trainer <close> = ms.Trainer {
    model = ms.models.llama { layers = 1, heads = 2, width = 8, context = 4, vocabulary = 23 },
    optimizer = ms.optim.adamw { lr = 0.1 },
    dtype = "bfloat16",
    lora = { targets = { "tokens" }, trainable = function(name)
      return name == "head.weight"
    end },
  }
  trainer:step { tokens = TOKENS, labels = TOKENS }
  local source <close> = ms.checkpoint.open(trainer:save(t.path()))
  local view = grown(source, 26)
  t.equal(view.grown, { ["tokens.weight"] = true, ["head.weight"] = true })
  t.equal(view:describe "tokens.weight.lora_b", { dtype = "bfloat16", shape = { 26, 8 } })
  t.equal(parts.precise(view):read("head.weight", 1, 1, 23), trainer:param "head.weight")
  check_grown(logits(view), logits(source), 1e-5)
end)

t.test("convert grows a model to fit its new tokenizer", function()
  local small, folder, from = t.path(), t.path(), support.FIXTURES .. "hf-gpt2"
  local bare = support.copy "hf-gpt2"
  for _, path in pairs(ms.tokenizer.find(bare)) do
    os.remove(path)
  end
  support.succeeds { "convert", bare, small, "--to", "moonshard", "--vocab-size", 20 }
  support.succeeds { "convert", small, folder, "--to", "hf", "--tokenizer", from }
  local source <close> = assert(ms.formats.open(folder))
  local original <close> = support.open "hf-gpt2"
  t.equal(source.model.vocabulary, 23)
  t.close(source:read("tokens.weight")[23], original:read("tokens.weight", 1, 1, 20):mean(1))
end)
