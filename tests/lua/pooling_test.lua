-- Pooling, interpolation and group norm, against what pooling_oracle.py got from PyTorch.
local expected = require "tests.lua.pooling_expected"
local ms = require "moonshard"
local oracle = require "tests.lua.oracle"
local t = require "tests.support"

local function tied_max(x, kernel)
  return ms.max_pool(x:floor() + (x - x:detach()), kernel)
end

local function group_norm(x, groups)
  return ms.nn.group_norm("norm", x + 5, groups, { affine = false })
end

local LINE, PLANE, VOLUME = { 1, 2, 11 }, { 2, 1, 6, 7 }, { 1, 1, 4, 5, 3 }
local CASES = {
  ["max of a line"] = { LINE, ms.max_pool, 3, { stride = 2, padding = 1, dilation = 2, ceil_mode = true } },
  ["max of a plane"] = { PLANE, ms.max_pool, 3, { stride = 2, padding = 1 } },
  ["max with ties"] = { PLANE, tied_max, { 2, 3 } },
  ["max of a volume"] = { VOLUME, ms.max_pool, 2, { ceil_mode = true } },
  ["mean of a line"] = { LINE, ms.avg_pool, 2, { stride = 3 } },
  ["mean of a plane"] = { PLANE, ms.avg_pool, 3, { stride = 2, padding = 1, ceil_mode = true } },
  ["inner mean"] = { VOLUME, ms.avg_pool, 3, { stride = { 1, 2, 2 }, padding = 1, count_include_pad = false } },
  ["nearest"] = { PLANE, ms.interpolate, { size = { 9, 3 } } },
  ["nearest twice"] = { LINE, ms.interpolate, { scale_factor = 2 } },
  ["linear"] = { LINE, ms.interpolate, { size = 4, mode = "linear" } },
  ["bilinear"] = { PLANE, ms.interpolate, { scale_factor = { 0.5, 2 }, mode = "bilinear" } },
  ["corners"] = { VOLUME, ms.interpolate, { size = { 7, 3, 1 }, mode = "linear", align_corners = true } },
  ["group norm"] = { { 2, 6, 2, 3 }, group_norm, 2 },
}

local function check(name, field, value)
  local ok, message = pcall(t.close, value:reshape({ -1 }):totable(), expected[name][field], { rtol = 0, atol = 1e-5 })
  assert(ok, ("%s, %s: %s"):format(name, field, message))
end

t.test("values and two orders of derivatives are PyTorch's", function()
  for name, case in ms.sorted_pairs(CASES) do
    local program = ms.Program()
    local fetch
    do
      local _ <close> = ms.program_guard(program)
      local x = program:global_block():create_var { name = "x", shape = case[1], dtype = "float32" }
      local out = case[2](x, table.unpack(case, 3))
      t.equal(out.shape, expected[name].shape)
      local dx = ms.gradients(out:sin():sum(), { x })[1]
      fetch = { out, dx, ms.gradients((dx * dx):sum(), { x })[1] }
    end
    local results = { ms.Executor():run(program, { feed = { x = oracle.wave(1, case[1]) }, fetch_list = fetch }) }
    for i, field in ipairs { "out", "dx", "second" } do
      check(name, field, results[i])
    end
  end
end)

t.test("a grid in blocks gives the same derivatives, and gathers nothing", { ranks = 2 }, function()
  for _, over in ipairs { "cp", "tp" } do
    ms.init { [over] = 2 }
    for name, case in ms.sorted_pairs(CASES) do
      local trainer <close> = ms.Trainer {
        model = function(b)
          local x = ms.place(b.x, { [over] = ms.split(over == "cp" and 3 or math.min(b.x.ndim, 4)) })
          local out = case[2](x, table.unpack(case, 3))
          local dx = ms.gradients(out:sin():sum(), { x })[1]
          return nil, { out = out, dx = dx, second = ms.gradients((dx * dx):sum(), { x })[1] }
        end,
      }
      local batch = { x = oracle.wave(1, case[1]) }
      for field, value in ms.sorted_pairs(trainer:predict(batch)) do
        check(name, field, value)
      end
      t.equal(trainer:lowered(batch, "predict").warnings, {}, name)
    end
  end
end)

t.test("lines longer than the kernels' pieces are pooled alike", function()
  local x = ms.randn { 1, 2, 600, 6 }
  for _, field in ipairs { x, x:transpose(3, 4) } do
    local pairs_of = field:reshape { 1, 2, field.shape[3] // 2, 2, field.shape[4] // 2, 2 }
    t.equal(ms.max_pool(field, 2):totable(), pairs_of:max({ 4, 6 }):totable())
    t.close(ms.avg_pool(field, 2):totable(), pairs_of:mean({ 4, 6 }):totable(), { atol = 1e-6 })
  end
end)

t.test("NaN and infinity reach only the windows that hold them", function()
  local x = ms.tensor { { { 1, 0 / 0, 2, 3, -math.huge, -math.huge, 4.0 } } }
  for _, pool in ipairs { ms.max_pool, ms.avg_pool } do
    local y = pool(x, 2, { ceil_mode = true }):totable()[1][1]
    t.equal({ y[1] ~= y[1], y[2], y[3], y[4] }, { true, pool == ms.max_pool and 3 or 2.5, -math.huge, 4 })
  end
end)

t.test("mistakes give the script's line and the sizes", function()
  local x = ms.ones { 2, 4, 5, 6 }
  for _, case in ipairs {
    { "spans 6 positions along axis 3, but x [2, 4, 5, 6] has 5", ms.max_pool, x, 6 },
    { "padding = 2 is more than half of the kernel size 3", ms.avg_pool, x, 3, { padding = 2 } },
    { "the kernel has 3 entries", ms.max_pool, x, { 2, 2, 2 } },
    { "x is [5, 6]; give [batch, channels]", ms.avg_pool, ms.ones { 5, 6 }, 2 },
    { "x is int64", ms.max_pool, x:cast "int64", 2 },
    { "either `size` or `scale_factor`", ms.interpolate, x },
    { "gives 2.5 positions along axis 3", ms.interpolate, x, { scale_factor = 0.5 } },
    { "align_corners needs", ms.interpolate, x, { size = 3, align_corners = true } },
    { "group_norm 'n': groups = 3 must divide the 4 channels", ms.nn.group_norm, "n", x, 3 },
  } do
    t.fails(function()
      case[2](table.unpack(case, 3))
    end, "pooling_test.lua:", case[1])
  end
end)
