-- Fourier transforms and the neural operator, against what fourier_oracle.py got from PyTorch.
local array = require "tests.ops.array"
local expected = require "tests.lua.fourier_expected"
local ms = require "moonshard"
local oracle = require "tests.lua.oracle"
local t = require "tests.support"

local wave, check = oracle.wave, oracle.checker(expected)

local TRANSFORMS = {
  ["rfft line"] = { { 3, 7 } },
  ["rfft plane"] = { { 2, 5, 4 }, { 2, 3 }, { norm = "ortho" } },
  ["rfft volume"] = { { 3, 2, 4, 3 }, { -1, 1, 3 }, { norm = "forward" } },
  ["rfft columns"] = { { 3, 19 }, 1 },
  ["irfft line"] = { { 3, 4, 2 } },
  ["irfft plane"] = { { 2, 4, 3, 2 }, { -2, -1 }, { size = 5, norm = "ortho" } },
  ["irfft volume"] = { { 3, 2, 3, 2, 2 }, { 4, 1, 3 }, { norm = "forward" } },
  ["irfft longer"] = { { 2, 3, 2, 2 }, { 2, 3 }, { size = 7 } },
  ["irfft shorter"] = { { 4, 19, 2 }, 1, { size = 4 } },
}

local MODELS = {
  ["fno line"] = { { 3, 2, 6 }, 4 },
  ["fno plane"] = { { 3, 2, 5, 7 }, { 2, 3 } },
  ["fno volume"] = { { 2, 2, 4, 3, 4 }, { 2, 1, 2 } },
}

-- Gives the lowered step.
local function check_transform(name, placement)
  local case, batch = TRANSFORMS[name], {}
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd { lr = 0 },
    model = function()
      local x = ms.param("x", case[1], { init = wave(1, case[1]) })
      local out = ms[name:match "%a+"](ms.place(x, placement), case[2], case[3])
      local dx = ms.gradients(out:sin():sum(), { x })[1]
      return (dx * dx):sum(), { out = out, dx = dx }
    end,
  }
  for _ = 1, 5 do -- a GPU replays the last ones
    trainer:step(batch)
  end
  local results = trainer:predict(batch)
  t.equal(results.out.shape, expected[name].shape)
  check(name, "out", results.out)
  check(name, "dx", results.dx)
  check(name, "second", trainer:grad "x")
  return trainer:lowered(batch, "step")
end

local function count(lowered, kind)
  local found = 0
  for _, op in ipairs(lowered.ops) do
    found = found + (op.type == kind and 1 or 0)
  end
  return found
end

local function check_model(name, placement, micro_batch_size)
  local shape, modes = table.unpack(MODELS[name])
  local fno = ms.models.fno { modes = modes, width = 3, layers = 2, hidden = 4, outputs = 1 }
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd { lr = 0 },
    micro_batch_size = micro_batch_size,
    model = function(b)
      return fno { x = ms.place(b.x, placement), y = b.y }
    end,
  }
  local batch = { x = wave(1, shape), y = wave(2, array.with(shape, 2, 1)) }
  trainer:prepare(batch)
  for _, parameter in ipairs(trainer:params()) do
    trainer:set_param(parameter.name, wave(#parameter.name, parameter.shape) / 2)
  end
  check(name, "loss", ms.tensor { trainer:step(batch).loss })
  for _, parameter in ipairs(trainer:params()) do
    check(name, parameter.name, trainer:grad(parameter.name))
  end
  check(name, "prediction", trainer:predict({ x = batch.x }).prediction)
  local lowered = trainer:lowered(batch, "step")
  t.equal(lowered.warnings, {})
  t.equal(count(lowered, "all_gather"), 0)
end

t.test("transforms have PyTorch's values and two orders of derivatives", function()
  ms.init {}
  for name, case in ms.sorted_pairs(TRANSFORMS) do
    check(name, "out", ms[name:match "%a+"](wave(1, case[1]), case[2], case[3]))
    check_transform(name, {})
  end
  assert(ms.device() == "cpu" or ms.usage().replays > 0, "no step was replayed")
end)

t.test("the neural operator has PyTorch's loss and gradients", function()
  ms.init {}
  for name in ms.sorted_pairs(MODELS) do
    check_model(name, {})
  end
end)

t.test("two ranks share the operator's batch or grid, and transpose a transform's", { ranks = 2 }, function()
  ms.init {}
  check_model("fno plane", {}, 1)
  for _, over in ipairs { "tp", "cp" } do
    ms.init { [over] = 2 }
    for axis = 2, 3 do
      for _, name in ipairs { "rfft plane", "irfft plane" } do
        local lowered = check_transform(name, { [over] = ms.split(axis) })
        t.equal(lowered.warnings, {})
        assert(count(lowered, "all_to_all") > 0)
      end
      check_model("fno plane", { [over] = ms.split(axis + 1) })
    end
  end
end)

t.test("a grid may be split along two axes", { ranks = 4, slow = true }, function()
  ms.init { cp = 2, tp = 2 }
  for _, name in ipairs { "rfft volume", "irfft volume" } do
    t.equal(check_transform(name, { cp = ms.split(1), tp = ms.split(3) }).warnings, {})
    check_transform(name, { cp = ms.split(3), tp = ms.split(3) }) -- this one gathers
  end
  check_model("fno plane", { cp = ms.split(3), tp = ms.split(4) })
  check_model("fno volume", { cp = ms.split(5), tp = ms.split(3) }, 1)
  ms.init { tp = 2 }
  check_model("fno line", { tp = ms.split(3) }, 1)
end)

t.test("a line's bits do not depend on the lines around it, and long odd ones come back", function()
  local x = wave(1, { 3, 101, 18 })
  local spectrum = ms.rfft(x, 2)
  if ms.device() == "cpu" then
    t.equal(spectrum:slice(3, 18, 18):totable(), ms.rfft(x:slice(3, 18, 18), 2):totable())
  end
  assert((ms.irfft(spectrum, 2, { size = 101 }) - x):abs():max():item() < 1e-5)
  t.equal(ms.rfft(ms.tensor { 3.0 }):totable(), { { 3, 0 } })
  t.equal(ms.rfft(ms.zeros { 0, 4 }).shape, { 0, 3, 2 })
end)

t.test("mistakes give the script's line and the sizes", function()
  local x = ms.ones { 2, 4, 5, 6 }
  for _, case in ipairs {
    { "axis 5 is not in [2, 4, 5, 6]", ms.rfft, x, 5 },
    { "axis -1 is not in [2, 4, 5, 6], or is listed twice", ms.rfft, x, { 4, -1 } },
    { "no axis is listed", ms.rfft, x, {} },
    { "not 'unit'", ms.rfft, x, 4, { norm = "unit" } },
    { "axis 2 of x [3, 0] must have a size from 1 to", ms.rfft, ms.ones { 3, 0 } },
    { "cast it", ms.rfft, ms.arange(4) },
    { "the spectrum is [2, 4, 5, 6]; give it a last axis of 2", ms.irfft, x },
    { "has 1 modes on axis 2; give `size`", ms.irfft, ms.ones { 3, 1, 2 } },
    { "a signal of length 6 has 1 to 4 modes, not 5", ms.op, "rfft", { x }, { modes = 5 } },
    { "axis 3 of batch.x [2, 4, 5, 6] has room for modes = 2, not 12", ms.models.fno {}, { x = x } },
    { "modes has 1 entries", ms.models.fno { modes = { 2 } }, { x = x } },
  } do
    t.fails(function()
      case[2](table.unpack(case, 3))
    end, "fourier_test.lua:", case[1])
  end
end)
