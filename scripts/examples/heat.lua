-- The surrogate of heat.c: from a cell and its two neighbours, the change of that cell over one time step.
local ms = require "moonshard"
local nn = ms.nn

ms.init { seed = 1 } -- every rank holds the whole model, and gives its own cells

local trainer = ms.Trainer {
  model = function(batch)
    local centre = ms.slice(batch.stencil, 2, 2, 2)
    local differences = 10 * (batch.stencil - centre) -- about 1 in size, as networks like
    local hidden = ms.tanh(nn.linear("in", ms.concat({ centre, differences }, 2), 32))
    local change = nn.linear("out", hidden, 1) / 100
    return ms.mse_loss(100 * change, 100 * batch.change), { change = change }
  end,
  optimizer = ms.optim.adamw { lr = 0.01, weight_decay = 0 },
}

local surrogate = {}
_G.surrogate = surrogate -- for ms_call to find

---@param stencil ms.Tensor [cells, 3]
---@param change ms.Tensor [cells, 1]
---@param lr number
---@return number loss over the cells of all ranks
function surrogate.train(stencil, change, lr)
  trainer:set { lr = lr }
  return trainer:step({ stencil = ms.from_rows(stencil), change = ms.from_rows(change) }).loss
end

---@param stencil ms.Tensor [cells, 3]
---@return ms.Tensor change [cells, 1]
function surrogate.predict(stencil)
  return trainer:predict({ stencil = ms.from_rows(stencil) }).change
end
