-- Moonshard's side of grids.py: MODEL SIZE=N...
-- Each line of input is "moonshard STEPS". Each answer is the last loss, then every step's milliseconds.
local ms = require "moonshard"

local sizes = {}
for i = 2, #arg do
  local name, value = arg[i]:match "^(.+)=(%d+)$"
  sizes[name] = math.tointeger(value)
end

local function random_fields()
  local shape = { sizes.batch, sizes.channels }
  for axis = 1, sizes.axes do
    shape[axis + 2] = sizes.size
  end
  return { x = ms.randn(shape, { seed = 1 }), y = ms.randn(shape, { seed = 2 }) }
end

ms.init { seed = 1, device = "cpu" }
local model, batch = dofile(("%sgrids/%s.lua"):format(arg[0]:match "^(.-)[^/]*$", arg[1]))(sizes)
local trainer = ms.Trainer { model = model, optimizer = ms.optim.adamw { lr = 1e-4, weight_decay = 0.1 } }
batch = batch or random_fields()
trainer:prepare(batch)

ms.print(("Moonshard on %s (%s)"):format(ms.device()))
for line in io.lines() do
  local times, result = {}, nil
  for i = 1, tonumber(line:match "%d+") do
    local start = ms.time()
    result = trainer:step(batch)
    times[i] = 1000 * (ms.time() - start)
    assert(not result.skipped, "a skipped step would be timed without its update")
  end
  ms.print(result.loss .. " " .. table.concat(times, " "))
end
