-- This machine as hardware for a plan, from a few profiled steps of one small layer.
local ms = require "moonshard"
local core = require "moonshard.core"
local mesh = require "moonshard.mesh"

local measure = {}

local WIDTH, HEADS, ROWS, LENGTH = 384, 6, 2, 256
local TABLE_ROWS = 6144 -- so that the optimizer's buffers are beyond most caches
local SECONDS = 0.25

---Ranks that share this machine's memory and cores equally.
---@param ranks integer
---@param rates { products: number, attention: number, bytes: number } of the whole machine
---@return ms.plan.Hardware
function measure.shared(ranks, rates)
  local attention = math.min(rates.attention / rates.products, 1)
  return {
    name = "here",
    ranks_per_node = ranks,
    memory = core.free_memory() // ranks,
    reserved = 0,
    flops = rates.products / ranks,
    fp32_flops = rates.products / ranks,
    bandwidth = rates.bytes / ranks,
    link_bandwidth = rates.bytes / ranks / 4, -- a message is read and written twice, by way of shared memory
    network_bandwidth = rates.bytes / ranks / 4,
    link_latency = 2e-6,
    network_latency = 2e-6,
    launch = 3e-6,
    product_efficiency = 1,
    attention_efficiency = attention,
    plain_attention_efficiency = attention,
    memory_efficiency = 1,
    link_efficiency = 1,
    overlap = false,
  }
end

---@param batch table
local function layer(batch)
  local x = ms.nn.embedding("table", batch.tokens, TABLE_ROWS, WIDTH)
  x = x + ms.nn.attention("attn", ms.nn.layer_norm("norm1", x), HEADS, { causal = true })
  return ms.mse_loss(x + ms.nn.mlp("mlp", ms.nn.layer_norm("norm2", x), 4 * WIDTH), 0)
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
function measure.machine(ranks, dtype)
  local _ <close> = mesh.pretend()
  local options = { model = layer, optimizer = ms.optim.adamw {}, dtype = dtype, loss_scale = false }
  local trainer <close> = require "moonshard.trainer"(options)
  local batch = { tokens = ms.randint({ ROWS, LENGTH }, { high = TABLE_ROWS, seed = 1 }) }
  trainer:step(batch)
  local moved = 8 * trainer.optimizer:layout().gradient_bytes -- as vm/run/update_ops.c counts AdamW
  local products, attention, bytes, began = {}, {}, {}, ms.time()
  while #products < 3 or ms.time() - began < SECONDS do
    ms.profile.start()
    trainer:step(batch)
    local rows = ms.profile.finish({ quiet = true }).by_op
    products[#products + 1], attention[#products + 1] = rate_of(rows, "^matmul"), rate_of(rows, "^attention")
    for _, row in ipairs(rows) do
      bytes[#bytes + 1] = row.name == "(optimizer)" and moved / row.seconds or nil
    end
  end
  trainer:close()
  return measure.shared(ranks, { products = median(products), attention = median(attention), bytes = median(bytes) })
end

return measure
