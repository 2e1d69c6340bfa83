-- The functions that PyTorch has too, against what functions_oracle.py got from it.
local array = require "tests.ops.array"
local expected = require "tests.lua.functions_expected"
local ms = require "moonshard"
local oracle = require "tests.lua.oracle"
local t = require "tests.support"

local NAN, INF = 0 / 0, math.huge
local NEAR = { rtol = 2e-5, atol = 2e-6 }

local wave = oracle.wave

local function ids(list)
  return ms.tensor(list, "int64")
end

local function scaled(values, indices)
  return values * (indices + 1)
end

local WEIGHT, MIX = ms.tensor { 0.5, 0.01, 0, 0.25 }, wave(3, { 3, 4 })

-- x and y are [5, 2, 4], and `b` is the batch.
-- luacheck: push no max line length
local CASES = {
  ["topk"] = function(x) return scaled(x:topk(2)) end,
  ["topk of the smallest"] = function(x) return scaled(x:topk(1, 2, { largest = false })) end,
  ["sort"] = function(x) return scaled(x:sort()) end,
  ["sort descending"] = function(x) return scaled(x:sort(2, { descending = true })) end,
  ["cumsum"] = function(x, y) return x:cumsum(3) + y:cumsum(2) end,
  ["scatter_add"] = function(x, y, b) return x:scatter_add(3, b.ids:unsqueeze(2):expand { 5, 2, 2 }, y:slice(3, 1, 2)) end,
  ["scatter_add over the batch"] = function(x, _, b) return ms.ones({ 4, 2 }):scatter_add(1, b.ids, x:sum(3)) end,
  ["one_hot"] = function(x, _, b) return x * b.ids:one_hot(4) end,
  ["stack"] = function(x, y) return ms.stack({ x, y }, -2) end,
  ["unsqueeze and squeeze"] = function(x, y)
    return (x:unsqueeze(2) * y:sum(3, { keepdim = true }):unsqueeze(-1)):sum(3, { keepdim = true }):squeeze()
  end,
  ["pad"] = function(x) return x:pad({ 2, -1, 0, 1 }, { value = 1.5 }) end,
  ["pad reflect"] = function(x) return x:pad({ 3, 1 }, { mode = "reflect" }) end,
  ["pad replicate"] = function(x) return x:pad({ 1, 2, 1, 0 }, { mode = "replicate" }) end,
  ["pad circular"] = function(x) return x:pad({ 1, 2 }, { mode = "circular" }) end,
  ["flip"] = function(x, y) return x:flip { 2, 3 } * y end,
  ["logsumexp"] = function(x, y) return (x * 100):logsumexp(3) / 100 + y:logsumexp({ 2, 3 }, { keepdim = true }):sum(3) end,
  ["var"] = function(x, y) return x:var(3) + y:var({ 2, 3 }, { correction = 0, keepdim = true }):sum(3) end,
  ["std"] = function(x) return x:std(-1) end,
  ["einsum of batches"] = function(x, y) return ms.einsum("bik,bjk->bji", x, y) end,
  ["einsum with dots"] = function(x) return ms.einsum("...k,jk", x, MIX) end,
  ["einsum of three"] = function(x, y) return ms.einsum("bik, jk, bil -> blj", x, MIX, y) end,
  ["einsum over the batch"] = function(x, y) return ms.einsum("bik,bil->kl", x, y) end,
  ["einsum of a diagonal"] = function(x, y) return ms.einsum("bii,bjk->bk", x:slice(3, 1, 2), y) end,
  ["einsum that stretches"] = function(x, y) return ms.einsum("...k,...k->...", x, y:slice(2, 1, 1)) end,
  ["bce_loss"] = function(x, y) return ms.bce_loss(x:sigmoid(), y:sigmoid(), { weight = WEIGHT }) end,
  ["bce_loss of logits"] = function(x, y) return ms.bce_loss(x * 50, y:sigmoid(), { logits = true, pos_weight = WEIGHT }) / 50 end,
  ["kl_loss"] = function(x, y) return ms.kl_loss(x:log_softmax(), y:softmax()) end,
  ["kl_loss of logs"] = function(x, y) return ms.kl_loss(x:log_softmax(), y:log_softmax(), { reduction = "sum", log_target = true }) end,
  ["soft labels"] = function(x, y) return ms.cross_entropy(x, y:softmax()) end,
  ["soft labels with weights"] = function(x, y) return ms.cross_entropy(x, y:softmax(), { weight = WEIGHT, label_smoothing = 0.2 }) end,
  ["class weights"] = function(x, _, b) return ms.cross_entropy(x, b.labels, { weight = WEIGHT / 10 }) end,
  ["class weights with smoothing"] = function(x, _, b) return ms.cross_entropy(x, b.labels, { weight = WEIGHT, label_smoothing = 0.2 }) end,
  ["class weights of each item"] = function(x, _, b) return ms.cross_entropy(x, b.labels, { weight = WEIGHT, reduction = "none" }) end,
}
-- luacheck: pop

local GAINS = wave(4, { 2, 2, 4 }) / 2 + 1
local BATCH = {
  x = wave(1, { 5, 2, 4 }),
  y = wave(2, { 5, 2, 4 }),
  ids = ids { { 0, 3 }, { 2, 2 }, { 1, 0 }, { 3, 3 }, { 2, 1 } },
  labels = ids { { 0, 3 }, { -100, 2 }, { 1, 0 }, { -100, -100 }, { 2, 3 } },
}

t.test("on tensors, each function gives PyTorch's values", function()
  for name, want in pairs(expected) do
    local out = CASES[name](BATCH.x * GAINS[1], BATCH.y * GAINS[2], BATCH)
    t.equal(out.shape, want.shape, name)
    t.close(out:reshape { -1 }, want.out, NEAR, name)
  end
end)

-- These work along the last axis without gathering it.
local function keeps_split(name)
  return name:find "labels" or name:find "weights" or name:find "loss" or name == "logsumexp" or name == "var"
end

-- tp splits the last axis, and five rows are uneven over dp and microbatches.
local function check_trainers(mesh, micro_batch_size)
  ms.init(mesh)
  for name, want in pairs(expected) do
    local trainer <close> = ms.Trainer {
      optimizer = ms.optim.sgd { lr = 0 },
      micro_batch_size = micro_batch_size,
      model = function(b)
        local function gain(key, init)
          return ms.param(key, { 2, 4 }, { init = init, placement = { tp = ms.split(2) } })
        end
        local out = CASES[name](b.x * gain("x", GAINS[1]), b.y * gain("y", GAINS[2]), b)
        return (out * wave(5, out.shape)):sum() + 0 * (b.y * ms.get_param "y"):sum(), { out = out }
      end,
    }
    trainer:step(BATCH)
    t.close(ms.stack({ trainer:grad "x", trainer:grad "y" }):reshape { -1 }, want.grad, NEAR, name .. "'s gradient")
    t.close(trainer:predict(BATCH).out:reshape { -1 }, want.out, NEAR, name)
    if keeps_split(name) then
      t.equal(trainer:lowered(BATCH, "step").warnings, {}, name)
    end
  end
end

t.test("on the device, values and gradients are PyTorch's", function()
  check_trainers {}
end)

t.test("values and gradients are PyTorch's on tp 2 with dp 2, in microbatches", { ranks = 4, slow = true }, function()
  check_trainers({ tp = 2 }, 2)
end)

t.test("values and gradients are PyTorch's on tp 2 or dp 2 alone", { ranks = 2, slow = true }, function()
  check_trainers { tp = 2 }
  check_trainers({}, 2)
end)

local function evaluated(f, batch)
  local trainer <close> = ms.Trainer {
    model = function(b)
      return nil, { first = (f(b.x)), second = select(2, f(b.x)) }
    end,
  }
  local outputs = trainer:predict { x = batch }
  return { outputs.first, outputs.second }
end

t.test("on the device, topk and cumsum are exact on short and long lines with many ties", function()
  ms.init {}
  for _, case in ipairs { { 1, 1 }, { 8, 2 }, { 67, 16 }, { 67, 17 }, { 300, 33 }, { 1100, 3 }, { 1100, 1100 } } do
    local count, k = table.unpack(case)
    local x = ms.randint({ 3, count }, { low = -20, high = 20, seed = count })
    local values, indices, sums = {}, {}, {}
    for r, row in ipairs(x:totable()) do
      local order = {}
      values[r], sums[r] = {}, {}
      for i, element in ipairs(row) do
        order[i], sums[r][i] = i - 1, (sums[r][i - 1] or 0) + element
      end
      table.sort(order, function(i, j)
        return row[i + 1] > row[j + 1] or row[i + 1] == row[j + 1] and i < j
      end)
      indices[r] = array.part(order, 1, k)
      for i, index in ipairs(indices[r]) do
        values[r][i] = row[index + 1]
      end
    end
    for _, dtype in ipairs { "float32", "int32" } do
      local function top(v)
        return v:topk(k)
      end
      t.equal(evaluated(top, x:cast(dtype)), { values, indices }, dtype .. " " .. count)
      t.equal(evaluated(ms.cumsum, x:cast(dtype)), { sums }, dtype .. " " .. count)
    end
  end
end)

t.test("NaN sorts last, zeros are equal, and integers keep all their bits", function()
  local x = ms.tensor { { NAN, 0.0, INF, -0.0, -NAN, -INF } }
  t.equal(evaluated(ms.sort, x), { { { -INF, 0, 0, INF, NAN, NAN } }, { { 5, 1, 3, 2, 0, 4 } } })
  t.equal(select(2, x:cast("bfloat16"):topk(5)), { { 0, 4, 2, 1, 3 } })
  local wide = ids { { math.maxinteger, math.mininteger, math.maxinteger - 1 } }
  t.equal(evaluated(ms.sort, wide), { { { math.mininteger, math.maxinteger - 1, math.maxinteger } }, { { 1, 2, 0 } } })
  t.equal({ ms.zeros({ 2, 0 }):sort().shape, x:topk(0).shape }, { { 2, 0 }, { 1, 0 } })
end)

t.test("infinities and zeros that have a limit give it", function()
  t.equal(ms.tensor({ { -INF, -INF }, { INF, 0 }, { -INF, 2 } }):logsumexp(2), { -INF, INF, 2 })
  t.equal(ms.bce_loss(ms.tensor { 0, 1, 0 }, ms.tensor { 0, 1, 1 }, { reduction = "none" }), { 0, 0, 100 })
  local masked, certain = ms.tensor { { 0, -INF } }, ms.tensor { { 1, 0 } }
  t.equal({ ms.cross_entropy(masked, certain), ms.kl_loss(masked, certain) }, { 0, 0 })
  t.equal(ms.cross_entropy(certain, ids { -100 }, { weight = ms.ones { 2 } }), 0)
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd { lr = 0 },
    model = function()
      local flat = ms.param("flat", { 3 }, { init = 1 })
      return flat:std() + ms.bce_loss(flat, 1) + ms.kl_loss(flat - 1, ms.tensor { 1, 0, 0 })
    end,
  }
  trainer:step { x = ms.ones { 1 } }
  t.close(trainer:grad "flat", { -4 / 3, -1 / 3, -1 / 3 })
end)

t.test("einsum takes integers, traces and scalars", function()
  local square = ids { { 1, 2 }, { 3, 4 } }
  t.equal(ms.einsum("ij,jk", square, square), { { 7, 10 }, { 15, 22 } })
  t.equal({ ms.einsum("ii", square), ms.einsum("ji", square) }, { 5, { { 1, 3 }, { 2, 4 } } })
  t.equal(ms.einsum("i,i,", ms.tensor { 1, 2 }, ms.tensor { 3, 4 }, ms.tensor(2)), 22)
end)

t.test("mistakes get the values seen and a way out", function()
  local x = ms.zeros { 2, 3 }
  for _, case in ipairs {
    { "k is 4, but must be from 0 to the 3 elements", ms.topk, x, 4 },
    { "sort: there is no axis 0", ms.sort, x, 0 },
    { "below the number of classes", ms.one_hot, ids { 3 }, 3 },
    { "below the size of the axis", ms.scatter_add, x, 2, ids { { 3 }, { 0 } }, 1 },
    { "[2, 3] and the index [1, 1] may differ only along axis 2", ms.scatter_add, x, 2, ids { { 0 } }, 1 },
    { "value 2 has shape [3], but the first has [2, 3]", ms.stack, { x, x[1] } },
    { "must be 1 to 3", ms.unsqueeze, x, 0 },
    { "takes up to 4 numbers, not 1", ms.pad, x, { 1 } },
    { "'reflect' adds at most 2", ms.pad, x, { 3, 0 }, { mode = "reflect" } },
    { "listed twice", ms.flip, x, { 2, -1 } },
    { "'j' has size 2 in operand 2, of shape [2, 3], but size 3 before", ms.einsum, "ij,jk", x, x },
    { "describes 2 operands, but there are 1", ms.einsum, "ij,jk", x },
    { "the index comes before the axis", ms.gather, x, 2, ids { { 0 }, { 1 } } },
    { "not a table; give it before any options", ms.softmax, x, { dim = -1 } },
    { "not a table; give it before any options", ms.topk, x, 1, { largest = false } },
    { "not a table; give it before any options", ms.sort, x, { descending = true } },
    { "to cut a tensor, use ms.slice", ms.split, x, 1 },
    { "the output label 'z' must appear in an operand", ms.einsum, "ij->z", x },
    { "the prediction is [2, 3], but the target is [3]", ms.bce_loss, x, x[1] },
    { "the weight must be [3]", ms.cross_entropy, x, ids { 0, 1 }, { weight = x } },
    { "label 3", ms.cross_entropy, x, ids { 0, 3 }, { weight = x[1] } },
    { "ignore_index is for class indices", ms.cross_entropy, x, x, { ignore_index = 0 } },
  } do
    t.fails(function()
      case[2](table.unpack(case, 3))
    end, case[1])
  end
end)

t.test("calling a missing function suggests another, and reading it gives nil", function()
  t.equal({ ms.cat, ms.ones({ 1 }).view }, {})
  for code, hint in pairs {
    ["ms.cat {}"] = "; use ms.concat(list, axis)",
    ["ms.ones({ 1 }):sofmax()"] = "; did you mean 'softmax'?",
    ["ms.Trainer { model = function(b) return b.x:view(1) end }:evaluate { x = ms.ones { 1 } }"] = "; use ms.reshape",
    ["ms.nn.Linear(3, 4)"] = "; use ms.nn.linear(name, x, width)",
    ["ms.nn.Embedding(3, 4)"] = "; did you mean 'embedding'?",
    ["ms.nn.GELU()"] = "; use ms.gelu",
    ["ms.grad()"] = "; use ms.gradients(",
    ["ms.nn.instance_norm()"] = "; use ms.nn.group_norm(",
    ["ms.nn.functional.relu()"] = "; use the functions of ms itself",
    ["ms.fft.rfft2()"] = "; use ms.rfft(",
    ["local o = { ms.view } print(o.view.x)"] = "(field 'view')\n",
    ["string.cat()"] = "(field 'cat')\n",
  } do
    local script = t.file("local ms = require 'moonshard'\n" .. code, ".lua")
    t.contains(t.run({ "run", script }).stderr, ":2: attempt to ", hint)
  end
end)

t.test("class weights hold for a split head in chunks, and in a pipeline", { ranks = 4, slow = true }, function()
  local weight = wave(6, { 7 }):abs() / 100
  local results = {}
  for i, layout in ipairs { { {} }, { { tp = 2 }, logit_bytes = 32 }, { { pp = 2 }, shard_parameters = true } } do
    ms.init(table.remove(layout))
    layout.micro_batch_size, layout.optimizer = i > 1 and 1 or nil, ms.optim.sgd { lr = 0 }
    function layout.model(b)
      local x = b.x
      for layer = 1, 2 do
        local _ <close> = ms.layer("block" .. layer)
        x = ms.nn.linear("mix", x, 4):tanh()
      end
      local logits = ms.nn.column_linear("head", x, 7)
      return ms.cross_entropy(logits, b.labels, { weight = weight }), { logits = logits }
    end
    local trainer <close> = ms.Trainer(layout)
    local batch = { x = BATCH.x:rows(1, 3), labels = BATCH.labels:rows(1, 3) }
    local result = trainer:step(batch)
    t.close(result.loss, ms.cross_entropy(trainer:predict(batch).logits, batch.labels, { weight = weight }):item())
    results[i] = { result.count, trainer:grad "head.weight", trainer:grad "block1.mix.weight" }
    t.close(results[i], results[1])
  end
  t.equal(results[1][1], 5)
end)
