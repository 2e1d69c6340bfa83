-- Sums that are taken in parts, over microbatches or ranks, give what one whole sum gives. The expected values are
-- worked out by hand.
local ms = require "moonshard"
local t = require "tests.support"

local HALVES = { "bfloat16", "float16" }

local function trainer_for(model, micro_batch_size, dtype)
  return ms.Trainer {
    model = model,
    optimizer = ms.optim.sgd { lr = 0 },
    micro_batch_size = micro_batch_size,
    dtype = dtype,
    loss_scale = dtype == "float16" and 1 or nil,
  }
end

-- Calls `body` under each mesh that puts all the ranks on one axis.
local function on_each_axis(body)
  for _, mesh in ipairs(ms.world_size() > 1 and { {}, { tp = ms.world_size() }, { pp = ms.world_size() } } or { {} }) do
    ms.init(mesh)
    body()
  end
end

-- x again, in the model's dtype, through a parameter on each of two stages.
local function through_layers(x)
  for _, name in ipairs { "a", "b" } do
    local _ <close> = ms.layer(name)
    local gain = ms.param("gain", {}, { init = 1 })
    x = x:cast(gain.dtype) * gain
  end
  return x
end

local function rounded(value, dtype)
  return ms.tensor(value):cast(dtype):item()
end

t.test("a 16-bit sum over many microbatches is rounded once", { ranks = { 1, 2 } }, function()
  local rows = 1200 -- 3 * rows is exact in float16, but a running total stops being so at 2048
  local batch = { x = ms.ones { rows, 2 } * 3, mask = ms.ones({ rows, 2 }):gt(0) }
  local function model(b)
    local y = through_layers(b.x)
    local column = y:slice(2, 1, 1)
    return (y * b.mask):sum() / b.mask:sum(), {
      mean = y:mean(),
      total = column:sum(),
      items = b.mask:sum():cast(y.dtype),
      narrowed = column:cast("float32"):sum():cast(y.dtype),
      gram = ms.matmul(column, column, { transpose_x = true }):sum(),
      columns = y:sum(1),
    }
  end
  on_each_axis(function()
    for _, dtype in ipairs(HALVES) do
      local trainer <close> = trainer_for(model, 1, dtype)
      local total = rounded(3 * rows, dtype)
      local expected = {
        loss = rounded(rounded(6 * rows, dtype) / (2 * rows), dtype),
        mean = 3,
        total = total,
        narrowed = total,
        gram = rounded(9 * rows, dtype),
        items = rounded(2 * rows, dtype),
      }
      local stepped, evaluated, predicted = trainer:step(batch), trainer:evaluate(batch), trainer:predict(batch)
      for name, value in ms.sorted_pairs(expected) do
        t.equal({ stepped[name], evaluated[name] }, { value, value }, dtype .. " " .. name)
        t.equal(name == "loss" and value or predicted[name], value, dtype .. " predicted " .. name)
      end
      t.equal(predicted.columns, { total, total })
    end
  end)
end)

t.test("a rank's term of a reduction is not rounded, and does not overflow", { ranks = 2 }, function()
  -- The halves of each list sum to 257 and -256, or to 80,000 and -80,000.
  local cases = { bfloat16 = { 256, 1, -128, -128 }, float16 = { 40000, 40000, -40000, -40000 } }
  local totals = { bfloat16 = 1, float16 = 0 }
  for _, tp in ipairs { 1, 2 } do
    ms.init { tp = tp }
    for dtype, values in ms.sorted_pairs(cases) do
      local trainer <close> = trainer_for(function(b)
        local y = through_layers(b.x)
        y = tp > 1 and ms.place(y, { tp = ms.split(2) }) or y
        return y:sum(), { scaled = (y:sum() * 2 - y:mean() * 4):cast "float32" }
      end, nil, dtype)
      local result = trainer:evaluate { x = ms.tensor(values):reshape(tp > 1 and { 1, 4 } or { 4, 1 }) }
      t.equal({ result.loss, result.scaled }, { totals[dtype], totals[dtype] }, dtype)
    end
  end
end)

t.test("a 16-bit product's terms travel in 16 bits, and are added in 32", { ranks = 3 }, function()
  ms.init { tp = 3 }
  local trainer <close> = trainer_for(function(b)
    local w = ms.param("w", { 3, 1 }, { init = 1, placement = { tp = ms.split(1) } })
    return nil, { y = ms.matmul(b.x:cast(w.dtype), w) }
  end, nil, "bfloat16")
  local batch, dtypes = { x = ms.tensor { { 256, 1, 1 } } }, {}
  t.equal(trainer:predict(batch).y, { { 258 } })
  for _, op in ipairs(trainer:lowered(batch, "predict").ops) do
    dtypes[#dtypes + 1] = op.communicates and op.inputs[1].dtype or nil
  end
  t.equal(dtypes, { "bfloat16" })
end)

t.test("a float16 mean over ranks does not overflow on the way", { ranks = 2 }, function()
  t.equal(ms.all_reduce(ms.tensor({ 60000, 1 + ms.rank() }):cast "float16", { op = "mean" }), { 60000, 1.5 })
end)

t.test("a sum is taken before it meets an infinity or a divisor of 0", { ranks = { 1, 2 } }, function()
  local function outputs(z, b) -- z is 2, from the terms 3 and -1
    local infinite = b.big:reshape { 1, 1 }
    local results = {
      divided = z / b.zero,
      by_integer = z / b.zero:cast "int64",
      by_number = z / 0,
      by_count = z / b.x:gt(9):sum(),
      by_weight = z / ms.param("temperature", {}, { init = 0 }),
      multiplied = b.big * z,
      scaled = ms.op("scale", { z }, { scale = math.huge }),
      times_number = z * math.huge,
      product = ms.matmul(z:reshape { 1, 1 }, infinite),
      gated = ms.swiglu(infinite, z:reshape { 1, 1 }),
    }
    for name, value in ms.sorted_pairs(results) do
      results[name] = ms.sigmoid(value):sum()
    end
    return results
  end
  local function check(x, micro_batch_size, sum)
    local trainer <close> = trainer_for(function(b)
      local z = sum(through_layers(b.x))
      return z, outputs(z, b)
    end, micro_batch_size)
    local batch = { x = x, zero = 0.0, big = math.huge }
    for _, result in ipairs { trainer:evaluate(batch), trainer:step(batch) } do
      for _, name in ipairs { "divided", "by_integer", "by_number", "by_count", "by_weight", "multiplied", "scaled" } do
        t.equal(result[name], 1, name)
      end
      t.equal({ result.times_number, result.product, result.gated }, { 1, 1, 1 })
    end
  end
  on_each_axis(function()
    check(ms.tensor { { 3 }, { -1 } }, nil, ms.sum)
    check(ms.tensor { { 3 }, { -1 } }, 1, ms.sum)
    check(ms.tensor { { 3, -1 } }, nil, function(y)
      return ms.place(y, { tp = ms.split(2) }):sum()
    end)
  end)
end)

t.test("a count of the feeds may meet parameters in any way", { ranks = { 1, 2 } }, function()
  -- The masked sum is 9 and the count is 3. Each case has the loss and the gradient of s, at s = 2.
  local batch = { x = ms.tensor { 1, 2, 4, 6 }, mask = ms.tensor { 1, 1, 0, 1 } }
  local function cases(sum, count, s)
    return {
      { sum / count * s, 6, 3 },
      { s * sum / count, 6, 3 },
      { sum / (count * s), 1.5, -0.75 },
      { sum / (count + s), 1.8, -0.36 },
      { sum * count * s, 54, 27 },
      { sum / count / s, 1.5, -0.75 },
      { (sum - count) / count * s * s, 8, 8 },
      { ms.where(count:gt(0), sum / count, 0) * s, 6, 3 },
      { ms.place(sum / count, { dp = "replicated" }) * s, 6, 3 },
    }
  end
  on_each_axis(function()
    for i, expected in ipairs(cases(ms.tensor(9.0), ms.tensor(3.0), ms.tensor(2.0))) do
      for _, dtype in ipairs { "float32", "bfloat16" } do
        local trainer <close> = trainer_for(function(b)
          local y = through_layers(b.x)
          local mask = b.mask:cast(y.dtype)
          return cases((y * mask):sum(), mask:sum(), ms.param("s", {}, { init = 2 }))[i][1]
        end, 1, dtype)
        local tolerance = { rtol = dtype == "float32" and 1e-6 or 2 ^ -6 }
        t.close({ trainer:step(batch).loss, trainer:grad "s" }, { expected[2], expected[3] }, tolerance, "case " .. i)
      end
    end
  end)
end)

t.test("a parameter may be an output or the loss, whichever stage holds it", { ranks = 2 }, function()
  ms.init { pp = 2 }
  for _, as_loss in ipairs { false, true } do
    local trainer <close> = trainer_for(function(b)
      local y = through_layers(b.x)
      local s = ms.param("s", {}, { init = 5 })
      local placed = ms.place(s, { tp = "replicated" })
      return as_loss and placed or y:mean() * s, { s = placed, twice = ms.place(placed, { dp = "replicated" }) }
    end, 1)
    local batch = { x = ms.tensor { 1, 3 } }
    local result = trainer:step(batch)
    t.equal({ result.loss, result.s, result.twice }, { as_loss and 5 or 10, 5, 5 })
    t.equal({ trainer:grad "s", trainer:predict(batch).s }, { as_loss and 1 or 2, 5 })
  end
end)
