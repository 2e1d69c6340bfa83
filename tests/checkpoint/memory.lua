-- moonshard run -n RANKS tests/checkpoint/memory.lua FOLDER [TP]
-- Prints, as JSON, by how much a save and a load raise the peak of any rank's resident memory, and what they read.
local ms = require "moonshard"

local WIDTH, LAYERS = 2048, 3
ms.init { tp = math.tointeger(arg[2]) or 1, device = "cpu" }

local function model(batch)
  local x = batch.x
  for i = 1, LAYERS do
    x = ms.nn.column_linear("layer" .. i, x, WIDTH)
  end
  return ms.mean(x * x)
end

local function field(file, name)
  local status <close> = assert(io.open("/proc/self/" .. file))
  return tonumber(status:read("a"):match(name .. ":%s*(%d+)"))
end

local function cost(work)
  collectgarbage()
  assert(io.open("/proc/self/clear_refs", "w")):write("5"):close() -- resets the peak
  local resident, read = field("status", "VmRSS"), field("io", "rchar")
  work()
  local own = ms.tensor { 1024 * (field("status", "VmHWM") - resident), field("io", "rchar") - read }
  local most = ms.all_reduce(own, { op = "max" }):totable()
  return { extra = most[1], read = most[2] }
end

local function prepared(dtype)
  local trainer = ms.Trainer { model = model, optimizer = ms.optim.adamw {}, dtype = dtype, shard_optimizer = true }
  trainer:step { x = ms.ones { ms.world_size(), WIDTH } }
  return trainer
end

local trainer, other = prepared "float32", prepared "bfloat16"
local report = { tensor = 4 * WIDTH * WIDTH, checkpoint = 3 * LAYERS * 4 * WIDTH * WIDTH }
report.save = cost(function()
  trainer:save(arg[1], { keep = 1 })
end)
report.load = cost(function()
  trainer:load(arg[1])
end)
report.converting_load = cost(function()
  other:load(arg[1])
end)
ms.print(ms.json.encode(report))
