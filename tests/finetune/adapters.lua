-- For published.py: writes to arg[4] each adapter's initial A, for the model arg[1], seed arg[2] and rank arg[3].
local ms = require "moonshard"

ms.init { seed = tonumber(arg[2]), device = "cpu" }
local source = ms.checkpoint.open(arg[1])
local trainer = ms.Trainer { model = ms.models.build(source.model), lora = { rank = tonumber(arg[3]) } }
trainer:load(source)
trainer:prepare { tokens = ms.tensor({ { 0 } }, "int64") }
local initial = {}
for _, param in ipairs(trainer:params()) do
  if param.name:find "lora_a$" then
    initial[ms.lora.weight_of(param.name)] = trainer:param(param.name):totable()
  end
end
local file <close> = assert(io.open(arg[4], "w"))
file:write(ms.json.encode(initial))
