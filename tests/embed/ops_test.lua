-- The custom ops of ops.c, against the same formulas in built-in ops.
local ms = require "moonshard"
local t = require "tests.support"

package.cpath = t.build .. "/tests/?.so"
require "test_ops"

---@type any
local custom = ms

local built_in = {
  gate = function(x, gain, options)
    return ms.tanh(options.scale * x * gain)
  end,
  moments = function(x, w)
    return ms.sum(x * w, 2), ms.sum(x * x)
  end,
}

local NORMAL = ms.initializers.normal { std = 1 }
local BATCH = { x = ms.randn({ 7, 5 }, { seed = 1 }), y = ms.randn({ 7 }, { seed = 2 }) }

-- The hidden axis is split over tp, so `dots` is a partial sum there, and `squares` one over the batch too.
local function model_of(ops, uses_squares)
  return function(batch)
    local x = ms.cast(batch.x, ms.compute_dtype())
    for i = 1, 2 do
      local _ <close> = ms.layer("block" .. i)
      local gain = ms.param("gain", { 6 }, { init = NORMAL, placement = { tp = ms.split(1) } })
      x = ops.gate(ms.nn.column_linear("up", x, 6), gain, { scale = 1.5 })
    end
    local dots, squares = ops.moments(x, ms.param("w", { 1, 6 }, { init = NORMAL }))
    return ms.mse_loss(dots, batch.y) + (uses_squares and squares / 10 or 0)
  end
end

local function gradients(model, options)
  options.model, options.optimizer = model, ms.optim.sgd { lr = 0.1 }
  local trainer <close> = ms.Trainer(options)
  local all = { loss = trainer:step(BATCH, { update = false }).loss }
  for _, param in ipairs(trainer:params()) do
    all[param.name] = trainer:grad(param.name):totable()
  end
  return all, trainer:lowered(BATCH).warnings
end

t.test("custom ops give the built-in formulas' gradients on every layout", { ranks = { 1, 2, 4 } }, function()
  local size = ms.world_size()
  for _, layout in ipairs { {}, { tp = size }, { pp = math.min(size, 2), tp = size > 2 and 2 or 1 } } do
    ms.init(layout)
    for _, uses_squares in ipairs { true, false } do
      local want = gradients(model_of(built_in, uses_squares), {})
      local options = { micro_batch_size = 3, schedule = "zb-h1", recompute = uses_squares and "full" or nil }
      local got, warnings = gradients(model_of(custom, uses_squares), options)
      t.close(got, want)
      t.equal(warnings, {})
    end
  end
end)

t.test("a float32 kernel serves 16-bit models, rounding once", { ranks = { 1, 2 } }, function()
  ms.init { tp = ms.world_size() }
  local x, gain = ms.randn({ 3, 5 }, { seed = 1 }), ms.randn({ 5 }, { seed = 2 })
  local rounded = {
    gate = function(a, b, options)
      return ms.cast(built_in.gate(ms.cast(a, "float32"), ms.cast(b, "float32"), options), a.dtype)
    end,
    moments = function(a, b)
      return ms.cast(built_in.moments(ms.cast(a, "float32"), ms.cast(b, "float32")), a.dtype)
    end,
  }
  for dtype, unit in ms.sorted_pairs { bfloat16 = 2 ^ -8, float16 = 2 ^ -11 } do
    local got = custom.gate(ms.cast(x, dtype), gain, { scale = 2 })
    t.equal(got.dtype, dtype)
    t.close(got, built_in.gate(ms.cast(ms.cast(x, dtype), "float32"), gain, { scale = 2 }), { rtol = unit })
    local options = { dtype = dtype, loss_scale = false }
    local want = gradients(model_of(rounded), options)
    t.close(gradients(model_of(custom), options), want, { rtol = 4 * unit, atol = 4 * unit })
  end
end)

t.test("an op without a rule is gathered, and refuses microbatches", { ranks = { 2 } }, function()
  ms.init { tp = 2 }
  local model = model_of { gate = custom.bare_gate, moments = custom.moments }
  local got, warnings = gradients(model, {})
  t.close(got, (gradients(model_of(built_in), {})))
  t.contains(warnings[1], "bare_gate")
  t.fails(function()
    gradients(model, { micro_batch_size = 2 })
  end, "ops_test.lua", "bare_gate")
end)

t.test("a kernel's error on one rank is raised on all, and changes nothing", { ranks = { 1, 2 } }, function()
  local trainer = ms.Trainer {
    model = function(batch)
      return ms.mean(custom.gate(batch.x, ms.param("gain", { 1 }, { init = 1 }), { limit = 10 }))
    end,
    optimizer = ms.optim.sgd { lr = 1 },
  }
  t.fails(function()
    trainer:step { x = ms.tensor { { 1 }, { 99 } } }
  end, "ops_test.lua", "gate: 99 is beyond the limit")
  t.equal(trainer:param "gain", { 1 })
  t.close(trainer:step({ x = ms.tensor { { 1 }, { -1 } } }).loss, 0)
  t.fails(function()
    custom.gate(ms.tensor { 12 }, ms.tensor { 1 }, { limit = 10 })
  end, "gate: 12 is beyond the limit")
end)

t.test("shapes are checked against the rule, and a missing gradient is an error", function()
  local x = ms.ones { 2, 3 }
  t.fails(function()
    custom.gate(x, ms.ones { 4 })
  end, "gate: gain is [4], which does not fit the op's rule '...i, i -> ...i' when the first input is [2, 3]")
  t.fails(function()
    custom.gate(x, x)
  end, "gain is [2, 3]")
  t.fails(function()
    ms.op("gate_grad", { x, x[1], x[1], x })
  end, "out_grad")
  t.fails(function()
    gradients(model_of { gate = custom.forward_gate, moments = custom.moments }, {})
  end, "forward_gate", "gradient")
end)

t.test("a custom op runs in a hand-built program", function()
  local program = ms.Program()
  local block = program:global_block()
  local x, out = block:create_var { name = "x", shape = { 2 }, dtype = "float32" }, block:create_var { name = "out" }
  block:append_op { type = "gate", inputs = { x = x, gain = x }, outputs = { out = out }, attrs = { scale = 0.5 } }
  local values = ms.tensor { 1, 2 }
  t.close(ms.Executor():run(program, { feed = { x = values }, fetch = { out } }), ms.tanh(ms.tensor { 0.5, 2 }))
end)
