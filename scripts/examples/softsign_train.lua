-- Trains with the op of softsign.c, split over all ranks and in microbatches. `require` must find softsign.so.
local ms = require "moonshard"
local softsign = require "softsign"
local nn = ms.nn

ms.init { tp = ms.world_size(), seed = 1 }

local trainer = ms.Trainer {
  model = function(batch)
    local hidden = softsign(nn.column_linear("up", batch.x, 32), { width = 0.5 })
    return ms.mse_loss(nn.row_linear("down", hidden, 1), batch.y)
  end,
  optimizer = ms.optim.adamw { lr = 0.02 },
  micro_batch_size = 24,
}

local x = ms.randn({ 64, 1 }, { seed = 1 })
for step = 1, 200 do
  local result = trainer:step { x = x, y = ms.sin(2 * x) }
  if step == 1 or step % 50 == 0 then
    ms.print(("step %3d  loss %.4f"):format(step, result.loss))
  end
end
