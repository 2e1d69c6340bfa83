-- For published.py: logits.lua MODEL BATCH.json OUTPUTS.safetensors [EXPORT], with all ranks as tensor ranks.
local ms = require "moonshard"
local core = require "moonshard.core"

local from, feeds, into, export = ...
ms.init { tp = ms.world_size() }
local source <close> = ms.checkpoint.open(from)
local trainer = ms.Trainer { model = ms.models.build(source.model) }
trainer:load(source)
local batch, listed = {}, {}
for name, rows in pairs(ms.json.read(feeds)) do
  batch[name] = ms.tensor(rows, "int64")
end
local outputs = trainer:predict(batch)
for name, value in ms.sorted_pairs(outputs) do
  listed[#listed + 1] = { name = name, shape = value.shape, dtype = value.dtype }
end
if ms.rank() == 0 then
  local file = core.create_safetensors(into, listed)
  for _, output in ipairs(listed) do
    file:write(output.name, outputs[output.name])
  end
  file:commit()
end
if export then
  ms.formats.export(trainer:source(), export)
end
