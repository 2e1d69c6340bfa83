-- What a plan knows of a machine. Sizes are bytes, rates are per second, and both are one rank's.
local check = require "moonshard.check"
local core = require "moonshard.core"
local tables = require "moonshard.tables"

local hardware = {}

---@class ms.plan.Hardware
---@field name string
---@field is_host? boolean its memory is the host's
---@field ranks_per_node integer
---@field memory number
---@field reserved number of that, for the driver, the libraries and the scratch memory of kernels but attention
---@field flops number the peak of 16-bit products
---@field fp32_flops number
---@field fp8_flops? number without it, fp8 products are priced as 16-bit ones
---@field bandwidth number of the memory
---@field link_bandwidth number each way, between ranks of a node
---@field link_latency number
---@field network_bandwidth number each way, between nodes
---@field network_latency number
---@field launch number seconds for each op, besides its work
---@field product_efficiency number the share of the peak that products reach
---@field capability? integer a GPU's, such as 90, which decides what cuDNN takes, and whether fp8 runs
---@field attention_efficiency number of cuDNN, or of a CPU
---@field tiled_attention_efficiency number
---@field plain_attention_efficiency number
---@field memory_efficiency number
---@field link_efficiency number
---@field overlap boolean communication that has been started runs beside arithmetic

local GIB = 2.0 ^ 30

-- The efficiencies of products, attention and memory are those of our kernels on an H200. The links' is assumed,
-- and so is the tiled kernel's: half of the 35% that FlashAttention-2 is reported to reach on an H100.
local GPU = {
  ranks_per_node = 8,
  memory = 80 * GIB,
  reserved = 4 * GIB,
  link_latency = 3e-6,
  network_latency = 8e-6,
  launch = 4e-6,
  product_efficiency = 0.66,
  attention_efficiency = 0.27,
  tiled_attention_efficiency = 0.175,
  plain_attention_efficiency = 0.043,
  memory_efficiency = 0.77,
  link_efficiency = 0.8,
  overlap = true,
}

-- NVIDIA's figures for the SXM parts, without sparsity, in nodes with an InfiniBand port for each GPU.
local PRESETS = {
  a100 = { flops = 312e12, fp32_flops = 19.5e12, bandwidth = 2039e9, link_bandwidth = 300e9, network_bandwidth = 25e9 },
  h100 = { flops = 989e12, fp32_flops = 67e12, bandwidth = 3350e9, link_bandwidth = 450e9, network_bandwidth = 50e9 },
  h200 = { flops = 989e12, fp32_flops = 67e12, bandwidth = 4800e9, link_bandwidth = 450e9, network_bandwidth = 50e9 },
}
PRESETS.a100.capability, PRESETS.h100.capability, PRESETS.h200.capability = 80, 90, 90
PRESETS.h100.fp8_flops, PRESETS.h200.fp8_flops, PRESETS.h200.memory = 1979e12, 1979e12, 140 * GIB

-- The same for other cards, by a part of the name that the driver gives. The first that matches holds.
local PEAKS = {
  { "H100 PCIe", flops = 756e12, fp32_flops = 51e12 },
  { "H100 NVL", flops = 835e12, fp32_flops = 60e12 },
  { "H200 NVL", flops = 835e12, fp32_flops = 60e12 },
  { "H100", flops = PRESETS.h100.flops, fp32_flops = PRESETS.h100.fp32_flops },
  { "H200", flops = PRESETS.h200.flops, fp32_flops = PRESETS.h200.fp32_flops },
  { "A100", flops = PRESETS.a100.flops, fp32_flops = PRESETS.a100.fp32_flops },
}

---@param description string a device's
---@param dtype string of the products
---@return number? flops a second, if it is a GPU that is known here
function hardware.peak(description, dtype)
  for _, card in ipairs(PEAKS) do
    if description:find(card[1], 1, true) then
      return dtype == "float32" and card.fp32_flops or card.flops
    end
  end
end

local FP8_CAPABILITY = 89

---Raises the error that a run would, if the GPU is too old for the Trainer's options.
---@param machine ms.plan.Hardware
---@param options table
function hardware.check(machine, options)
  local own = machine.capability
  if options.fp8 and own and own < FP8_CAPABILITY then
    local message = "fp8 needs a GPU of compute capability 8.9 or more, such as an L40S or an H100, but this one (%s) "
      .. "has %d.%d; train in bfloat16 (--bf16) instead"
    check.fail(message, machine.name, own // 10, own % 10)
  end
end

local AMOUNT, TIME = { "number", min = 1, below = math.huge }, { "number", min = 0, below = math.huge }
local SHARE = { "number", min = 1e-6, max = 1 }
local FIELDS = {
  base = { "string", "h100", choices = { "a100", "h100", "h200", "here" } },
  name = { "string" },
  ranks_per_node = { "integer", min = 1 },
  capability = { "integer", min = 80, below = 130 },
  reserved = TIME,
  overlap = { "boolean" },
}
for names, rule in pairs {
  ["memory flops fp32_flops fp8_flops bandwidth link_bandwidth network_bandwidth"] = AMOUNT,
  ["link_latency network_latency launch"] = TIME,
  ["product_efficiency memory_efficiency link_efficiency"] = SHARE,
  ["attention_efficiency tiled_attention_efficiency plain_attention_efficiency"] = SHARE,
} do
  for name in names:gmatch "%S+" do
    FIELDS[name] = rule
  end
end

local MOST_BYTES = 1 << 16

---@param path string
---@return table fields
local function read(path)
  if not core.stat(path) then
    local hint = check.nearest(path:lower(), FIELDS.base.choices, "; use a100, h100, h200, here or a Lua file")
    check.fail("--hardware: there is no preset or file '%s'%s", path, hint)
  end
  local text = core.read_file(path, MOST_BYTES):gsub("^\u{FEFF}", "")
  if text:find "\0" then
    check.fail("--hardware: '%s' contains NUL bytes, as UTF-16 does; save it as UTF-8", path)
  end
  local chunk, problem = load(text, "@" .. path, "t", { math = math })
  local given = (chunk or check.fail("--hardware: '%s' is not Lua text: %s", path, problem))()
  if type(given) ~= "table" then
    check.fail("--hardware: '%s' must return a table, such as return { base = 'a100', memory = 40 * 2^30 }", path)
  end
  local fields = check.options(("'%s'"):format(path), given, FIELDS)
  fields.name = fields.name or path
  return fields
end

---Ranks that share this machine's memory and cores equally.
---@param ranks integer
---@param rates { products: number, attention: number, bytes: number } of the whole machine
---@return ms.plan.Hardware
function hardware.shared(ranks, rates)
  local attention = math.min(rates.attention / rates.products, 1)
  return {
    name = "here",
    is_host = true,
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
    tiled_attention_efficiency = attention,
    plain_attention_efficiency = attention,
    memory_efficiency = 1,
    link_efficiency = 1,
    overlap = false,
  }
end

---Checks the choice at once, and leaves any measuring until the job is known.
---@param choice string a preset, "here" or a path
---@param measure? fun(ranks: integer, dtype: string): ms.plan.Hardware this machine, unless the choice is a preset
---@return fun(ranks: integer, dtype: string): ms.plan.Hardware
function hardware.choose(choice, measure)
  local fields = { base = choice }
  if not PRESETS[choice] and choice ~= "here" then
    fields = read(choice)
  end
  return function(ranks, dtype)
    local preset = PRESETS[fields.base]
    local machine = tables.merged(preset and GPU or {}, preset or assert(measure)(ranks, dtype), fields)
    machine.name, machine.base = fields.name or fields.base, nil
    if machine.memory <= machine.reserved then
      local message = "--hardware: memory (%s) must be more than reserved (%s); both are in bytes, as in 40 * 2^30"
      check.fail(message, core.bytes_text(machine.memory), core.bytes_text(machine.reserved))
    end
    return machine
  end
end

return hardware
