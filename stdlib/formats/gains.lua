-- A stored model whose norms hold their gains, for a format that cannot say that a gain is 1 + w.
local ms = require "moonshard.base"
local Source = require "moonshard.formats.source"
local config = require "moonshard.models.config"
local parts = require "moonshard.formats.parts"
local tables = require "moonshard.tables"

---@param source ms.Source closing the view closes it
---@return ms.Source view the source itself, unless the option `zero_centered` was chosen for it
return function(source)
  if not (source.model and source.model.zero_centered and config.rules(source.model.family).zero_centered) then
    return source
  end
  local model = tables.merged(source.model)
  model.zero_centered = nil
  return Source.view(source, { model = model }, function(inner, name)
    local part = parts.of(inner, name)
    if not (part and name:find "norm%d?%.weight$") then
      return part
    end
    local master = parts.of(parts.precise(inner), name) --[[@as ms.formats.Part]]
    local function read(...)
      return ms.tensor(ms.cast(master.read(...), "float32") + 1, part.dtype)
    end
    return { shape = part.shape, dtype = part.dtype, read = read }
  end)
end
