-- Runs pretrain_gpt's flags for a few steps, and prints what its fullest rank took, as JSON.
local ms = require "moonshard"

local training, STEPS = ms.training, 9

local function resident()
  local file <close> = assert(io.open "/proc/self/status")
  return 1024 * tonumber(file:read("a"):match "VmRSS:%s*(%d+)")
end

local function most(number)
  return ms.all_reduce(ms.tensor(number, "int64"), { op = "max" }):item()
end

local args = assert(training.parse(arg))
ms.init { tp = args.tp, pp = args.pp, device = "cpu" }
local batch = training.datasets(args).train:batch(0, training.plan(args).batch_size)
local trainer = training.trainer(args, training.model(args))
collectgarbage()
local began, held, times = resident(), ms.usage().tensor_bytes, {}
for step = 1, math.min(args.train_iters, STEPS) do
  local start = ms.time()
  trainer:step(batch)
  times[step] = 1000 * (ms.time() - start)
end
collectgarbage()
table.sort(times)
local grown, allocated = resident() - began, ms.usage().tensor_bytes - held
ms.print(ms.json.encode { resident = most(grown), allocated = most(allocated), step_ms = times[#times // 2 + 1] })
