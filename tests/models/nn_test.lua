local ms = require "moonshard"
local t = require "tests.support"
local nn = ms.nn

local function outputs(model, batch)
  local trainer = ms.Trainer {
    model = function(feeds)
      return nil, { y = model(feeds) }
    end,
  }
  return trainer:predict(batch).y, trainer
end

local function local_elements(trainer)
  local counts = {}
  for _, parameter in ipairs(trainer:params()) do
    counts[parameter.name] = parameter.local_elements
  end
  return counts
end

t.test("each linear gives x W' + b, and holds its own share of W", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local weight = ms.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 }, { 7, 8 } }
  for layer, shares in ms.sorted_pairs { linear = { 8, 4 }, column_linear = { 4, 2 }, row_linear = { 4, 4 } } do
    local batch = { x = ms.tensor { { { 1, -1 }, { 2, 0 } } } }
    local _, trainer = outputs(function(feeds)
      return nn[layer]("fc", feeds.x, 4, { init = weight })
    end, batch)
    trainer:set_param("fc.bias", ms.tensor { 10, 20, 30, 40 })
    t.equal(trainer:predict(batch).y:totable(), { { { 9, 19, 29, 39 }, { 12, 26, 40, 54 } } })
    t.equal(local_elements(trainer), { ["fc.weight"] = shares[1], ["fc.bias"] = shares[2] })
  end
end)

t.test("both embeddings look up the same rows of an odd table", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local init = ms.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 } }
  for layer, total in ms.sorted_pairs { embedding = 12, vocab_embedding = 6 } do
    local y, trainer = outputs(function(feeds)
      return nn[layer]("table", feeds.ids, 3, 2, { init = init })
    end, { ids = ms.tensor({ 2, 0, 1, 2 }, "int64") })
    t.equal(y:totable(), { { 5, 6 }, { 1, 2 }, { 3, 4 }, { 5, 6 } })
    t.equal(ms.all_reduce(ms.tensor(local_elements(trainer)["table.weight"])):item(), total)
  end
end)

t.test("a layer that is given a weight makes none", function()
  local y, trainer = outputs(function(feeds)
    local h = nn.linear("first", feeds.x, 2, { init = 2, bias = false })
    return nn.linear("second", h, 2, { weight = ms.get_param "first.weight", bias = false })
  end, { x = ms.tensor { { 1, 2 } } })
  t.equal(y:totable(), { { 24, 24 } })
  t.equal(local_elements(trainer), { ["first.weight"] = 4 })
end)

t.test("a layer's errors name it, the values and a way out", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local function refuses(model, ...)
    t.fails(function()
      outputs(function(feeds)
        local _ <close> = ms.layer "block3"
        return model(feeds.x)
      end, { x = ms.ones { 1, 2, 18 } })
    end, "nn_test.lua:", ...)
  end
  refuses(function(x)
    return nn.attention("attn", x, 9)
  end, "attention 'block3.attn': 9 heads do not split over tp = 2; use tp = 1, 3 or 9")
  refuses(function(x)
    return nn.attention("attn", x, 4)
  end, "a width of 18 does not divide into 4 heads; use 1, 2, 3, 6, 9 or 18 heads")
  refuses(function(x)
    return nn.mlp("mlp", x, 1)
  end, "'block3.mlp.up': 1 outputs cannot be split over tp = 2; use tp = 1")
  refuses(function(x)
    return nn.linear("fc", x, 4, { weight = ms.param("w", { 18, 4 }) })
  end, "the given weight is [18, 4], but this layer's is [4, 18]")
  refuses(function(x)
    return nn.linear("fc", x:cast "int64", 4)
  end, "x is int64")
  refuses(function(x)
    return nn.layer_norm("norm", x, { epsilom = 1 })
  end, "did you mean 'epsilon'")
  refuses(function(x)
    return nn.linear(x, 4)
  end, "linear", "name")
end)
