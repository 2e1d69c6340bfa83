-- Blends, arrays and iterators.
local ms = require "moonshard"
local support = require "tests.data.support"
local t = require "tests.support"
local data = ms.data

-- Sample i of part p is { part = p, index = i }.
local function numbered(part, count)
  local function batch(_, first, size)
    return { part = ms.full({ size }, part), index = ms.arange(size, { start = first }) }
  end
  return { count = count, batch = batch }
end

t.test("every start of a blend keeps to the weights, and takes each part's samples in order", function()
  local weights, parts = { 0.3, 0, 0.001, 5, 1, 0, 0 }, {}
  for i = 1, #weights do
    parts[i] = numbered(i, 10)
  end
  local blend, taken = data.blend(parts, weights), { 0, 0, 0, 0, 0, 0, 0 }
  local batch = blend:batch(0, 4000)
  local indices = batch.index:totable()
  for n, part in ipairs(batch.part:totable()) do
    t.equal(indices[n], taken[part])
    taken[part] = taken[part] + 1
    for i, weight in ipairs(weights) do
      assert(math.abs(taken[i] - n * weight / 6.301) <= (weight > 0 and 1.5 or 0))
    end
  end
  t.equal(blend:batch(3001, 7).index, batch.index:rows(3002, 3008))
  local far = blend:batch(6301 * 10 ^ 9 // 1, 1)
  t.close(far.index:item(), weights[far.part:item()] * 1e12, { atol = 2 })
end)

t.test("one pass of a blend takes no sample twice, and with no weights takes them all", function()
  local parts = { numbered(1, 7), numbered(2, 30), numbered(3, 12) }
  t.equal(data.blend(parts).count, 49)
  t.equal(data.blend(parts):batch(0, 49).index:sum():item(), 21 + 435 + 66)
  local even = data.blend({ parts[1], parts[2] }, { 1, 1 })
  t.equal({ even.count, even:batch(even.count, 1) }, { 14, { part = { 1 }, index = { 7 } } })
end)

t.test("a blend of unlike samples, or with a weight missing, is an error", function()
  t.fails(function()
    data.blend({ numbered(1, 2), data.samples(data.text "abc", { length = 2 }) }, { 1, 1 }):batch(0, 2)
  end, "one sample has index int64[], part float32[], but another has labels int64[2], tokens int64[2]")
  t.fails(function()
    data.blend({ numbered(1, 2), numbered(2, 2) }, { 1 })
  end, "2 datasets but 1 weights")
end)

t.test("arrays are shuffled together, by the seed and the index alone, and split by rows", function()
  local path = support.FIXTURES .. "column_major.npy"
  local x = data.tensor(data.npy(path))
  local arrays = data.arrays({ x = path, row = ms.arange(4, { start = 1 }) }, { seed = 3 })
  local batch = arrays:batch(0, 12)
  for i, row in ipairs(batch.row:totable()) do
    t.equal(batch.x[i], x[row])
    t.equal(arrays:batch(i - 1, 1).row, { row })
  end
  t.equal({ arrays.count, batch.row:rows(5, 8):prod():item(), batch.x.dtype }, { 4, 24, "float32" })
  assert(batch.row:bytes() ~= ms.arange(4, { start = 1 }):bytes():rep(3), "nothing was shuffled")
  local _, last = data.split(data.npy(path), { 3, 1 })
  t.equal(data.arrays({ x = last }):batch(0, 1).x, x:rows(4))
  t.fails(function()
    data.arrays { x = path, y = ms.ones { 5 } }
  end, "'y' has 5 rows, but 'x' has 4")
end)

local function counter(pass)
  return coroutine.wrap(function()
    for i = 1, 5 do
      coroutine.yield { n = 10 * pass + i, pair = { i, -i } }
    end
  end)
end

t.test("an iterator gives the same sample for an index, forwards, backwards and across passes", function()
  local all = { 11, 12, 13, 14, 15, 21, 22, 23, 24, 25, 31, 32, 33, 34, 35 }
  local function batches(pass)
    return ipairs { { n = { 10 * pass + 1 } }, { n = { 10 * pass + 2, 10 * pass + 3, 10 * pass + 4, 10 * pass + 5 } } }
  end
  for _, samples in ipairs { data.iterator(counter), data.iterator(batches, { batches = true }) } do
    for _, range in ipairs { { 0, 3 }, { 0, 3 }, { 3, 4 }, { 3, 1 }, { 4, 2 }, { 12, 3 }, { 2, 9 }, { 11, 1 } } do
      t.equal(samples:batch(range[1], range[2]).n, { table.unpack(all, range[1] + 1, range[1] + range[2]) })
    end
  end
  local batch = data.iterator(counter, { dtypes = { pair = "int64" } }):batch(1, 2)
  t.equal({ batch.pair, batch.pair.dtype, batch.n.dtype }, { { { 2, -2 }, { 3, -3 } }, "int64", "float32" })
end)

t.test("an iterator that is read in order runs once, and serves as its own source", function()
  local starts = 0
  local samples = data.iterator(function(pass)
    starts = starts + 1
    return counter(pass)
  end)
  for _, first in ipairs { 0, 0, 1, 2, 3 } do
    samples:batch(first, 2)
  end
  t.equal(starts, 1)
  samples = data.iterator(counter(1))
  t.equal({ samples:batch(2, 2).n, samples:batch(2, 3).n }, { { 13, 14 }, { 13, 14, 15 } })
  t.fails(function()
    samples:batch(0, 1)
  end, "is used up", "a function that returns")
end)

t.test("an iterator's mistakes are errors", function()
  for part, items in pairs {
    ["pass 1 has no items"] = {},
    ["must be a table of feeds"] = { "line" },
    ["one sample has x float32[1], but another has x float32[2]"] = { { x = { 1 } }, { x = { 1, 2 } } },
  } do
    t.fails(function()
      data.iterator(function()
        return ipairs(items)
      end):batch(0, 2)
    end, part)
  end
  t.fails(function()
    return data.iterator(counter).count
  end, "give the option count")
end)

t.test("a run on an iterator resumes with the samples that come next", { ranks = { 1, 2 } }, function()
  local function trainer()
    local function model(batch)
      return ms.mse_loss(ms.nn.linear("fit", batch.pair, 1):reshape { -1 }, batch.n)
    end
    return ms.Trainer { model = model, optimizer = ms.optim.adamw { lr = 0.1 } }
  end
  local function run(which, steps)
    local datasets = { train = data.iterator(counter), validation = data.iterator(counter, { count = 5 }) }
    return ms.training.run(which, datasets, { steps = steps, batch_size = 3 })
  end
  local folder, first, resumed = t.path():gsub("/%d+%-(%d+)$", "/saved-%1"), trainer(), trainer()
  run(first, 3)
  first:save(folder)
  resumed:load(folder)
  t.equal(run(resumed, 6), run(trainer(), 6))
end)
