-- Models other than GPT, and more than one of them in a process.
local ms = require "moonshard"
local t = require "tests.support"

local function line(batch)
  local y = ms.nn.linear("line", batch.x, 1)
  return batch.y and ms.mse_loss(y, batch.y), { y = y }
end

t.test("two models with the same names share weights only when asked to", function()
  local function trainer(scope)
    return ms.Trainer { model = line, optimizer = ms.optim.sgd { lr = 0.1 }, scope = scope }
  end
  local batch = { x = ms.ones { 2, 3 }, y = ms.full({ 2, 1 }, 5) }
  local first, second = trainer(), trainer()
  first:prepare(batch)
  second:prepare(batch)
  local sharing, before = trainer(first.scope), second:param("line.weight"):totable()
  sharing:prepare(batch)
  local loss = first:step(batch).loss
  assert(first:evaluate(batch).loss < loss / 2)
  t.equal(second:param("line.weight"):totable(), before)
  t.equal(second:evaluate(batch).loss, loss)
  t.equal(sharing:param("line.weight"):totable(), first:param("line.weight"):totable())
end)

t.test("ranks with 5, 0 and 8 rows of their own fit the line through all 13", { ranks = 3 }, function()
  local x = ms.randn({ 13, 2 }, { seed = 1 })
  local y = ms.matmul(x, ms.tensor { { 2 }, { -3 } }) + 0.5
  local first, last = table.unpack(({ { 1, 5 }, { 6, 5 }, { 6, 13 } })[ms.rank() + 1])
  local own = { x = ms.from_rows(x:rows(first, last)), y = ms.from_rows(y:rows(first, last)) }
  local trainer = ms.Trainer { model = line, optimizer = ms.optim.sgd { lr = 0.2 }, micro_batch_size = 3 }
  trainer:prepare(own)

  -- Every row weighs the same, whichever rank holds it.
  local errors = ms.matmul(x, trainer:param "line.weight", { transpose_y = true }) - y
  t.close(trainer:step(own, { update = false }).loss, errors:square():mean():item(), { rtol = 1e-5 })
  t.close(trainer:grad "line.weight", ms.matmul(errors, x, { transpose_x = true }) * (2 / 13), { rtol = 1e-5 })

  for _ = 1, 200 do
    trainer:step(own)
  end
  t.equal(trainer.samples, 2600)
  t.close(trainer:param("line.weight"):totable(), { { 2, -3 } }, { atol = 1e-3 })
  t.close(trainer:param("line.bias"):totable(), { 0.5 }, { atol = 1e-3 })
  t.close(trainer:predict({ x = own.x }).y, y:rows(first, last), { atol = 1e-2 })
end)

local function example(name)
  local result = t.run { "run", "-n", "2", name }
  assert(result.code == 0, result.stderr)
  return result.stdout
end

t.test("the GAN example learns its data's mean and deviation", function()
  local mean, deviation = example("gan"):match "generated: mean (%S+), deviation (%S+)"
  t.close({ tonumber(mean), tonumber(deviation) }, { 1, 2 }, { atol = 0.2 })
end)

t.test("the regression example learns a sine", function()
  t.close(tonumber(example("regression"):match "predicted (%S+)"), math.sin(1), { atol = 0.03 })
end)
