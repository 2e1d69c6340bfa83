-- Convolutions and their layers, against what conv_oracle.py got from PyTorch.
local expected = require "tests.lua.conv_expected"
local merged = require("tests.pipeline.support").merged
local ms = require "moonshard"
local oracle = require "tests.lua.oracle"
local t = require "tests.support"

local wave, check = oracle.wave, oracle.checker(expected)

-- luacheck: push no max line length
local CASES = {
  ["line"] = { { 3, 2, 9 }, { 3, 2, 3 }, { stride = 2, padding = 2, dilation = 2 } },
  ["same with an even kernel"] = { { 3, 2, 3, 4 }, { 2, 2, 2, 4 }, { padding = "same" } },
  ["groups"] = { { 3, 4, 4, 3 }, { 6, 2, 3, 2 }, { stride = { 2, 1 }, padding = { 1, 0 }, groups = 2 } },
  ["circular"] = { { 3, 2, 5, 4 }, { 2, 2, 3, 3 }, { stride = 2, padding = 1, padding_mode = "circular" } },
  ["channel"] = { { 3, 2, 3, 4 }, { 2, 2, 3, 3 }, { padding = "same", padding_mode = { "zeros", "circular" } } },
  ["volume"] = { { 3, 2, 3, 2, 4 }, { 2, 2, 2, 3, 2 }, { padding = { 0, 1, 0 }, stride = { 1, 1, 2 } } },
  ["transposed line"] = { { 3, 2, 4 }, { 2, 3, 3 }, { dilation = 2, output_padding = 1 } },
  ["transposed groups"] = { { 3, 4, 2, 2 }, { 4, 1, 3, 2 }, { stride = 2, padding = { 1, 0 }, output_padding = { 1, 0 }, groups = 2 } },
  ["transposed volume"] = { { 3, 2, 1, 2, 2 }, { 2, 2, 2, 1, 2 }, { stride = { 2, 2, 1 } } },
  ["transposed circular"] = { { 3, 2, 2, 3 }, { 2, 2, 3, 3 }, { stride = 2, padding = 1, output_padding = 1, padding_mode = "circular" } },
}
-- luacheck: pop

local function kind_of(name)
  return name:find "^transposed" and "conv_transpose" or "conv"
end

t.test("values and two orders of derivatives are PyTorch's", function()
  for name, case in ms.sorted_pairs(CASES) do
    local program, shape = ms.Program(), expected[name].shape
    local feed, v = { x = wave(1, case[1]), weight = wave(2, case[2]), bias = wave(3, { shape[2] }) }, {}
    local fetch
    do
      local _ <close> = ms.program_guard(program)
      for key, value in ms.sorted_pairs(feed) do
        v[key] = program:global_block():create_var { name = key, shape = value.shape, dtype = "float32" }
      end
      local out = ms[kind_of(name)](v.x, v.weight, merged(case[3], { bias = v.bias }))
      t.equal(out.shape, shape)
      local first = ms.gradients(out:sin():sum(), { v.x, v.weight, v.bias })
      local second = ms.gradients((first[1] * first[1]):sum() + (first[2] * first[2]):sum(), { v.weight })
      fetch = { out, first[1], first[2], first[3], second[1] }
    end
    local results = { ms.Executor():run(program, { feed = feed, fetch_list = fetch }) }
    for i, field in ipairs { "out", "dx", "dweight", "dbias", "second" } do
      check(name, field, results[i])
    end
  end
end)

t.test("layers give PyTorch's gradients under dp, and under tp over either channels", { ranks = 2 }, function()
  for _, layout in ipairs { { {} }, { { tp = 2 }, "outputs" }, { { tp = 2 }, "inputs" } } do
    ms.init(layout[1])
    for _, name in ipairs { "circular", "groups", "transposed groups", "transposed line" } do
      local case, outputs = CASES[name], expected[name].shape[2]
      local trainer <close> = ms.Trainer {
        optimizer = ms.optim.sgd { lr = 0 },
        micro_batch_size = 1,
        model = function(b)
          local options = merged(case[3], { split = layout[2], init = wave(2, case[2]) })
          local y = ms.nn[kind_of(name)]("c", b.x, outputs, { table.unpack(case[2], 3) }, options)
          return (y + wave(3, { outputs, 1, b.x.ndim == 4 and 1 or nil })):sin():sum()
        end,
      }
      trainer:step { x = wave(1, case[1]) }
      check(name, "dweight", trainer:grad "c.weight")
      check(name, "dbias", trainer:grad "c.bias")
    end
  end
end)

t.test("layers start uniform within PyTorch's bounds", function()
  ms.init {}
  local trainer <close> = ms.Trainer {
    model = function(b)
      return ms.nn.conv_transpose("up", ms.nn.conv("down", b.x, 400, 3, { groups = 2 }), 100, 2):mean()
    end,
  }
  trainer:evaluate { x = ms.ones { 1, 8, 3, 3 } }
  for name, fan in pairs { ["down.weight"] = 36, ["down.bias"] = 36, ["up.weight"] = 400, ["up.bias"] = 400 } do
    local largest = trainer:param(name):abs():max():item() * math.sqrt(fan)
    assert(largest > 0.9 and largest <= 1 + 1e-6, name)
  end
end)

t.test("padding 'same' divides or multiplies the size by the stride", function()
  for size = 1, 6 do
    for taps = 1, 4 do
      local x, weight, options = ms.ones { 1, 1, size }, ms.ones { 1, 1, taps }, { padding = "same", stride = 3 }
      t.equal(ms.conv(x, weight, options).shape[3], (size + 2) // 3)
      t.equal(ms.conv_transpose(x, weight, options).shape[3], size * 3)
    end
  end
end)

t.test("mistakes give the script's line and the sizes", function()
  local x, w = ms.ones { 2, 4, 5, 6 }, ms.ones { 4, 4, 3, 3 }
  for _, case in ipairs {
    { "x [2, 4, 5, 6] has 4 channels", ms.conv, x, ms.ones { 8, 3, 3, 3 } },
    { "must be [4, outputs / groups, ...], not [3, 4, 3, 3]", ms.conv_transpose, x, ms.ones { 3, 4, 3, 3 } },
    { "spans 7 positions along axis 3, but x [2, 4, 5, 6] has 5", ms.conv, x, w, { dilation = 3 } },
    { "give 7 positions along axis 3, and the padding takes 8", ms.conv_transpose, x, w, { padding = 4 } },
    { "groups = 3 must divide the 4 channels", ms.conv, x, w, { groups = 3 } },
    { "weight [4, 4, 3] must have as many", ms.conv, x, ms.ones { 4, 4, 3 } },
    { "stride has 3 entries", ms.conv, x, w, { stride = { 1, 1, 1 } } },
    { "stride must be at least 1", ms.conv, x, w, { stride = 0 } },
    { "'zeros' or 'circular', not 'reflect'", ms.conv, x, w, { padding_mode = "reflect" } },
    { "must be float32[4], one for each channel", ms.conv, x, w, { bias = ms.ones { 1 } } },
    { "below the stride or the dilation, 2, not 2", ms.conv_transpose, x, w, { stride = 2, output_padding = 2 } },
    { "conv 'c': groups = 3 must divide both 6 and 4", ms.nn.conv, "c", x, 6, 3, { groups = 3 } },
    { "conv 'c': the kernel has 1 entries", ms.nn.conv, "c", x, 6, { 3 } },
    { "x gives the input channels", ms.nn.conv, "c", x, 4, 6, 3 },
  } do
    t.fails(function()
      case[2](table.unpack(case, 3))
    end, "conv_test.lua:", case[1])
  end
end)
