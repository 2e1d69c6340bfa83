-- For published.py: logits.lua MODEL TOKENS.json LOGITS.safetensors [EXPORT], with all ranks as tensor ranks.
local ms = require "moonshard"
local core = require "moonshard.core"

local from, tokens, into, export = ...
ms.init { tp = ms.world_size() }
local source <close> = ms.checkpoint.open(from)
local trainer = ms.Trainer { model = ms.models.build(source.model) }
trainer:load(source)
local logits = trainer:predict({ tokens = ms.tensor(ms.json.read(tokens), "int64") }).logits
if ms.rank() == 0 then
  local file = core.create_safetensors(into, { { name = "logits", shape = logits.shape, dtype = logits.dtype } })
  file:write("logits", logits)
  file:commit()
end
if export then
  ms.formats.export(trainer:source(), export)
end
