-- Parameters with gradients of the test's own choosing, for a Trainer or a hand-built program.
local ms = require "moonshard"
local oracle = require "tests.optimizer.oracle"
local t = require "tests.support"

local problem = {}

function problem.wave(size, scale, phase, dtype)
  local values = {}
  for i = 1, size do
    values[i] = oracle.round(scale * math.sin(1.7 * i ^ 2 + phase), dtype or "float32")
  end
  return values
end

-- Fills in each tensor's size, dtype and values, in a copy of the list.
function problem.tensors(specs, dtype)
  local tensors = {}
  for k, spec in ipairs(specs) do
    local tensor = setmetatable({ dtype = spec.dtype or dtype or "float32" }, { __index = spec })
    tensor.size = spec.shape[1] * (spec.shape[2] or 1)
    tensor.values = spec.values or problem.wave(tensor.size, spec.scale or 1, k, tensor.dtype)
    tensors[k] = tensor
  end
  return tensors
end

-- Very different scales, a tensor of zeros, one that gets no gradient, and uneven slices under tp = 2.
function problem.awkward()
  return problem.tensors {
    { name = "gain", shape = { 7 }, scale = 100, gradient = 2 ^ -12, undecayed = true },
    { name = "small", shape = { 3, 11 }, scale = 1e-4, gradient = 2 ^ 6, split = 2 },
    { name = "large", shape = { 25, 40 }, split = 1 },
    { name = "zeros", shape = { 4, 2 }, scale = 0 },
    { name = "idle", shape = { 2, 3 }, gradient = 0 },
    { name = "head.bias", shape = { 1, 5 }, scale = 0, undecayed = true, split = 2 },
  }
end

function problem.modest(dtype)
  return problem.tensors({
    { name = "first", shape = { 3, 11 }, split = 2 },
    { name = "second", shape = { 10, 15 }, scale = 0.25, gradient = 2 },
    { name = "gain", shape = { 7 }, undecayed = true },
  }, dtype)
end

-- One row's part of a step's gradient. Its values have 4 bits, so up to 16 of them add up exactly in any dtype.
function problem.gradients(tensors, step, row)
  local gradients = {}
  for k, tensor in ipairs(tensors) do
    local values, unit = {}, (tensor.gradient or 1) / 16
    for i = 1, tensor.size do
      values[i] = unit * ((i * i * 7 + (i + row) * (step + 3) * 13 + row * row * 5 + k) % 29 - 13)
    end
    gradients[tensor.name] = values
  end
  return gradients
end

function problem.rows(tensors, step, count)
  local rows = {}
  for row = 1, count or 4 do
    rows[row] = problem.gradients(tensors, step, row)
  end
  return rows
end

function problem.sum(rows, factor)
  local sum = {}
  for name, first in pairs(rows[1]) do
    local total = {}
    for i = 1, #first do
      local x = 0.0
      for _, row in ipairs(rows) do
        x = x + row[name][i]
      end
      total[i] = x * (factor or 1)
    end
    sum[name] = total
  end
  return sum
end

function problem.tensor(tensor, values)
  local _ <close> = ms.eager()
  return ms.tensor(values or tensor.values, tensor.dtype):reshape(tensor.shape)
end

function problem.flat(tensor)
  return tensor:reshape({ -1 }):totable()
end

-- The loss is linear in every parameter, so a gradient is the sum of that parameter's feed over the rows.
function problem.trainer(tensors, optimizer, options)
  options = options or {}
  options.optimizer = optimizer
  function options.model(batch)
    local loss
    for _, tensor in ipairs(tensors) do
      local placement = tensor.split and { tp = ms.split(tensor.split) }
      local init = problem.tensor(tensor)
      local p = ms.param(tensor.name, tensor.shape, { init = init, dtype = tensor.dtype, placement = placement })
      local term = (p:cast "float32" * batch[tensor.name]):sum()
      loss = loss and loss + term or term
    end
    return loss
  end
  return ms.Trainer(options)
end

function problem.batch(tensors, rows)
  local batch = {}
  for _, tensor in ipairs(tensors) do
    local lists = {}
    for i, row in ipairs(rows) do
      lists[i] = row[tensor.name]
    end
    batch[tensor.name] = ms.tensor(lists):reshape { #rows, table.unpack(tensor.shape) }
  end
  return batch
end

-- Steps a trainer and its oracle together, checking each gradient norm.
function problem.train(trainer, expected, steps)
  for _ = 1, steps do
    local rows = problem.rows(expected.tensors, expected.t + 1)
    local result = trainer:step(problem.batch(expected.tensors, rows))
    t.equal(result.skipped, false)
    t.close(result.grad_norm, expected:step(problem.sum(rows)), { rtol = 1e-6, atol = 0 })
  end
end

-- Within `tolerance` of each tensor's own largest element. read(name) gives a tensor.
function problem.check(tensors, read, expected, tolerance)
  for _, tensor in ipairs(tensors) do
    local largest = 0
    for _, x in ipairs(expected[tensor.name]) do
      largest = math.max(largest, math.abs(x))
    end
    local actual = problem.flat(read(tensor.name))
    local bounds = { rtol = 0, atol = (tolerance or 2e-6) * largest }
    t.close({ [tensor.name] = actual }, { [tensor.name] = expected[tensor.name] }, bounds)
  end
end

function problem.check_weights(trainer, expected, tolerance)
  problem.check(expected.tensors, function(name)
    return trainer:param(name)
  end, expected.w, tolerance)
end

-- The bits of every weight and moment. `state` has :param(name) and :moment(name, which).
function problem.snapshot(state, tensors)
  local parts = {}
  for _, tensor in ipairs(tensors) do
    local name = tensor.name
    parts[name] = state:param(name):bytes() .. state:moment(name, 1):bytes() .. state:moment(name, 2):bytes()
  end
  return parts
end

function problem.same_on_all_ranks(tensor)
  t.equal(ms.broadcast(tensor, { root = 0 }):bytes() == tensor:bytes(), true)
end

-- A copy of `options` with more fields.
function problem.with(options, more)
  local all = {}
  for _, part in ipairs { options, more } do
    for key, value in pairs(part) do
      all[key] = value
    end
  end
  return all
end

return problem
