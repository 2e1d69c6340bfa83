-- Times the optimizer's update of GPT-2 124M's tensors, in turns with a copy on the same device.
-- It needs only the program:  moonshard run tests/bench/lamb.lua [--device cuda]
local core = require "moonshard.core"
local ms = require "moonshard"

local parser = require "argparse"("lamb.lua")
parser:option("--device"):default "cpu"
parser:option("--layers"):default("12"):convert(math.tointeger)
parser:option("--width"):default("768"):convert(math.tointeger)
parser:option("--vocabulary"):default("50257"):convert(math.tointeger)
parser:option("--rounds"):default("7"):convert(math.tointeger)
local args = parser:parse(arg)

ms.init { seed = 1, device = args.device }
local on_gpu = ms.device() ~= "cpu"
local REPEATS, TARGET = on_gpu and 20 or 1, on_gpu and 85 or 70
local WIDTH = args.width

local shapes = { { args.vocabulary, WIDTH }, { 1024, WIDTH }, { WIDTH }, { WIDTH } }
for _ = 1, args.layers do
  for _, linear in ipairs { { 3 * WIDTH, WIDTH }, { WIDTH, WIDTH }, { 4 * WIDTH, WIDTH }, { WIDTH, 4 * WIDTH } } do
    table.move({ linear, { linear[1] }, { WIDTH } }, 1, 3, #shapes + 1, shapes) -- with a bias, and half a layer norm
  end
end
local count = 0
for _, shape in ipairs(shapes) do
  count = count + shape[1] * (shape[2] or 1)
end

-- Its only job is to leave a dense gradient in every tensor.
local function model(batch)
  local loss = batch.x:sum()
  for i, shape in ipairs(shapes) do
    local p = ms.param("p" .. i, shape, { init = ms.initializers.uniform { low = -0.03, high = 0.03 } })
    loss = loss + (p * p):sum():cast "float32"
  end
  return loss
end

local function copy_buffers()
  local program, scope = ms.Program(), ms.Scope()
  local block = program:global_block()
  for _, name in ipairs { "from", "to" } do
    local var = block:create_var { name = name, shape = { count }, dtype = "float32", persistable = true }
    block:append_op { type = "fill_constant", outputs = { out = var }, attrs = { value = 1 } }
  end
  ms.Executor():run(program, { scope = scope })
  return scope
end

local function seconds(work)
  local start = ms.time()
  work()
  return (ms.time() - start) / REPEATS
end

local function median(list)
  table.sort(list)
  return list[(#list + 1) // 2]
end

local buffers = copy_buffers()

-- `bytes` is the least traffic per parameter that a step is credited with.
local function measure(name, bytes, optimizer, dtype)
  local trainer = ms.Trainer { model = model, optimizer = optimizer, dtype = dtype }
  trainer:step { x = ms.zeros { 1 } }
  local hyper = trainer.optimizer:hyper { step = 2 }
  local updates, copies = {}, {}
  for round = 1, args.rounds do
    copies[round] = seconds(function()
      core.repeat_copy(buffers, "to", "from", REPEATS)
    end)
    updates[round] = seconds(function()
      local result = core.repeat_update(trainer.optimizer.handle, hyper, REPEATS)
      assert(result.updates == 1 + round * REPEATS, "a skipped step would be timed without its update")
    end)
  end
  trainer:close()
  local speed, limit = bytes * count / median(updates), 8 * count / median(copies)
  local row = "%-24s %9.3f %6d %9.1f %10.1f %8.1f%%"
  ms.print(row:format(name, 1e3 * median(updates), bytes, speed / 1e9, limit / 1e9, 100 * speed / limit))
end

ms.print(("%d parameters in %d tensors, on %s (%s)"):format(count, #shapes, ms.device()))
ms.print(("%-24s %9s %6s %9s %10s %9s"):format("update", "ms", "bytes", "GB/s", "copy GB/s", "of copy"))
measure("lamb", 40, ms.optim.lamb {})
measure("lamb, clipped", 44, ms.optim.lamb { clip = 1 })
measure("lamb, clipped, bfloat16", 46, ms.optim.lamb { clip = 1 }, "bfloat16")
measure("adamw, clipped", 32, ms.optim.adamw { clip = 1 })
ms.print(("LAMB's target is %d%% of the copy, whose GB/s counts both the reading and the writing."):format(TARGET))
