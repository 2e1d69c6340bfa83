-- This machine as hardware for a plan, from a few profiled steps of one small layer.
local Trainer = require "moonshard.engine"
local boundary = require "moonshard.engine.boundary"
local hardware = require "moonshard.plan.hardware"
local ms = require "moonshard.base"
local mesh = require "moonshard.mesh"
local nn = require "moonshard.nn"
local optim = require "moonshard.optim"
local profile = require "moonshard.profile"

local WIDTH, HEADS, ROWS, LENGTH = 384, 6, 2, 256
local TABLE_ROWS = 6144 -- so that the optimizer's buffers are beyond most caches
local SECONDS = 0.25

---@param batch table
local function layer(batch)
  local x = nn.embedding("table", batch.tokens, TABLE_ROWS, WIDTH)
  x = x + nn.attention("attn", nn.layer_norm("norm1", x), HEADS, { causal = true })
  return ms.mse_loss(x + nn.mlp("mlp", nn.layer_norm("norm2", x), 4 * WIDTH), 0)
end

---@param rows ms.profile.Row[]
---@param pattern string
---@return number flops per second
local function rate_of(rows, pattern)
  local flops, seconds = 0, 0
  for _, row in ipairs(rows) do
    if row.name:find(pattern) then
      flops, seconds = flops + row.flops, seconds + row.seconds
    end
  end
  return flops / seconds
end

---@param samples number[]
---@return number
local function median(samples)
  table.sort(samples)
  return samples[#samples // 2 + 1]
end

---@param ranks integer
---@param dtype string
---@return ms.plan.Hardware
return function(ranks, dtype)
  local _ <close> = mesh.pretend()
  local _ <close> = boundary.unwatched()
  local options = { model = layer, optimizer = optim.adamw {}, dtype = dtype, loss_scale = false }
  local trainer <close> = Trainer(options)
  local batch = { tokens = ms.randint({ ROWS, LENGTH }, { high = TABLE_ROWS, seed = 1 }) }
  trainer:step(batch)
  local moved = 8 * trainer.optimizer:layout().gradient_bytes -- as vm/run/update_ops.c counts AdamW
  local products, attention, bytes, began = {}, {}, {}, ms.time()
  while #products < 3 or ms.time() - began < SECONDS do
    profile.start()
    trainer:step(batch)
    local rows = profile.finish({ quiet = true }).by_op
    products[#products + 1], attention[#products + 1] = rate_of(rows, "^matmul"), rate_of(rows, "^attention")
    for _, row in ipairs(rows) do
      bytes[#bytes + 1] = row.name == "(optimizer)" and moved / row.seconds or nil
    end
  end
  trainer:close()
  return hardware.shared(ranks, { products = median(products), attention = median(attention), bytes = median(bytes) })
end
