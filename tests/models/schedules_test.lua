-- The expected values are what Megatron's and sentiment-discovery's own classes give, apart from the faults named here.
local ms = require "moonshard"
local t = require "tests.support"
local schedules = ms.schedules

local function at_samples(schedule)
  local values = {}
  for i, samples in ipairs { 0, 50, 100, 325, 550, 900, 1000, 1001 } do
    values[i] = schedule(1, samples)
  end
  return values
end

local function first_steps(schedule, count)
  local values = {}
  for step = 1, count do
    values[step] = schedule(step, 0)
  end
  return values
end

local function decay(options)
  options.lr, options.min_lr, options.total, options.clock = 1, 0.1, 1000, "samples"
  options.warmup = not options.warmup_fraction and 100 or nil
  return schedules.decay(options)
end

local SIX_DIGITS, EXACT = { rtol = 5e-6, atol = 1e-12 }, { atol = 1e-12 }

t.test("each decay style gives Megatron's rates", function()
  for style, expected in pairs {
    linear = { 0, 0.5, 1, 0.775, 0.55, 0.2, 0.1, 0.1 },
    cosine = { 0, 0.5, 1, 0.868198, 0.55, 0.127138, 0.1, 0.1 },
    ["inverse-square-root"] = { 0, 0.5, 1, 0.5547, 0.426401, 0.333333, 0.316228, 0.1 },
    constant = { 0, 0.5, 1, 1, 1, 1, 1, 1 },
  } do
    t.close(at_samples(decay { style = style }), expected, SIX_DIGITS)
    t.close(at_samples(decay { style = style, warmup_fraction = 0.1 }), expected, SIX_DIGITS)
  end
  t.close(decay { init_lr = 0.2 }(1, 25), 0.4, EXACT)
end)

t.test("WSD holds the rate, then decays in each of its styles", function()
  t.close(at_samples(decay { style = "WSD", tail = 400 }), { 0, 0.5, 1, 1, 1, 0.270286, 0.1, 0.1 }, SIX_DIGITS)
  for style, expected in pairs { linear = 0.325, cosine = 0.231802, minus_sqrt = 0.220577 } do
    t.close(decay { style = "WSD", tail = 400, tail_style = style }(1, 900), expected, SIX_DIGITS)
  end
end)

t.test("the weight decay rises as Megatron's does", function()
  local ramp = { from = 0, to = 0.1, total = 1000, clock = "samples" }
  t.close(at_samples(schedules.ramp(ramp)), { 0, 0.005, 0.01, 0.0325, 0.055, 0.09, 0.1, 0.1 }, EXACT)
  ramp.style = "cosine"
  local expected = { 0, 0.000615583, 0.00244717, 0.0238751, 0.0578217, 0.0975528, 0.1, 0.1 }
  t.close(at_samples(schedules.ramp(ramp)), expected, SIX_DIGITS)
end)

t.test("annealing starts at 0, not at the full rate, and stays at 0 once there", function()
  local function annealing(style)
    return first_steps(schedules.annealing { lr = 1, warmup = 4, decay = 10, style = style }, 17)
  end
  local linear = { 0, 0.25, 0.5, 0.75, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0, 0, 0 }
  t.close(annealing "linear", linear, EXACT)
  for style, halfway in pairs { cosine = 0.5, exponential = math.sqrt(2) - 1 } do
    local rates = annealing(style)
    t.close({ rates[5], rates[10], rates[15], rates[17] }, { 1, halfway, 0, 0 }, EXACT)
  end
end)

t.test("warm-up does not compound, alone or over another schedule", function()
  t.close(first_steps(schedules.warmup { lr = 1, steps = 4 }, 6), { 0.25, 0.5, 0.75, 1, 1, 1 }, EXACT)
  local both = schedules.warmup { lr = schedules.linear { lr = 1, total = 10 }, steps = 2 }
  t.close(first_steps(both, 3), { 0.5, 0.9, 0.8 }, EXACT)
end)

t.test("the slanted triangle and the line stop at their floors", function()
  local triangle = schedules.slanted_triangular { lr = 1, ratio = 10, cut = 0.2, total = 10 }
  local expected = { 0.1, 0.55, 1, 0.8875, 0.775, 0.6625, 0.55, 0.4375, 0.325, 0.2125, 0.1, 0.1 }
  t.close(first_steps(triangle, 12), expected, EXACT)
  t.close(first_steps(schedules.linear { lr = 1, total = 4 }, 6), { 1, 0.75, 0.5, 0.25, 1e-8, 1e-8 }, EXACT)
end)

t.test("the batch ramps up as Megatron's does, and 1000 samples take 35 steps", function()
  local rampup = schedules.batch_rampup { start = 8, increment = 8, samples = 96, size = 32 }
  local sizes, samples = {}, 0
  for step = 1, 10 do
    sizes[step] = rampup(step, samples)
    samples = samples + sizes[step]
  end
  t.equal(sizes, { 8, 8, 8, 8, 16, 16, 24, 24, 32, 32 })
  t.equal(ms.training.count_steps { samples = 1000, batch_size = 32, rampup = rampup }, 35)
  t.equal(ms.training.count_steps { samples = 70, batch_size = 32, rampup = rampup }, 6)
  t.equal(ms.training.count_steps { samples = 1000, batch_size = 32 }, 31)
end)

t.test("a ramp-up with nothing to do gives the full batch", function()
  t.equal(schedules.batch_rampup { start = 32, increment = 8, samples = 96, size = 32 }(1, 0), 32)
  t.equal(schedules.batch_rampup { start = 8, increment = 8, samples = 0, size = 32 }(1, 0), 32)
end)

t.test("settings that contradict each other are refused", function()
  for _, case in ipairs {
    { "decay", { lr = 1, min_lr = 2, total = 10 }, "min_lr = 2 is above lr = 1" },
    { "decay", { lr = 1, warmup = 10, total = 10 }, "a warm-up of 10 steps does not end before" },
    { "decay", { lr = 1, warmup = 1, warmup_fraction = 0.1, total = 10 }, "give one" },
    { "decay", { lr = 1, total = 10, style = "WSD" }, "tail" },
    { "decay", { lr = 1, total = 10, style = "cosin" }, "cosine" },
    { "ramp", { from = 0.2, to = 0.1, total = 10 }, "from = 0.2 is above to = 0.1" },
    { "batch_rampup", { start = 8, increment = 7, samples = 96, size = 32 }, "use one that divides 24" },
  } do
    t.fails(function()
      schedules[case[1]](case[2])
    end, "schedules_test.lua:", case[3])
  end
end)
