-- A model of your own and a loop written by hand: a small network learns a sine.
--   moonshard run -n 2 regression
local ms = require "moonshard"
local nn = ms.nn

ms.init { tp = ms.world_size() % 2 == 0 and 2 or 1, seed = 7 }

local function model(batch)
  local hidden = ms.gelu(nn.column_linear("up", batch.x, 64, { init = ms.initializers.normal { std = 1 } }))
  local y = nn.row_linear("down", hidden, 1)
  return batch.y and ms.mse_loss(y, batch.y), { y = y }
end

local STEPS = 2000
local trainer = ms.Trainer {
  model = model,
  optimizer = ms.optim.adamw { lr = ms.schedules.decay { lr = 0.02, warmup = 20, total = STEPS, style = "cosine" } },
}

for step = 1, STEPS do
  local x = ms.rand({ 64, 1 }, { low = -3, high = 3, seed = step })
  local result = trainer:step { x = x, y = ms.sin(x) }
  if step % 400 == 0 then
    ms.print(("step %d  loss %.5f"):format(step, result.loss))
  end
end

ms.print(("sin(1) = %.3f, predicted %.3f"):format(math.sin(1), trainer:predict({ x = ms.tensor { { 1 } } }).y:item()))
