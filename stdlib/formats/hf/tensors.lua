-- From our parameters to the tensors that a family stores.
local mapping = require "moonshard.formats.mapping"
local parts = require "moonshard.formats.parts"

local tensors = {}

---@param source ms.Source
---@return ms.formats.Parts ours all of its parameters, in float32
function tensors.ours(source)
  local ours = {}
  for _, name in ipairs(source.names) do
    ours[name] = parts.cast(parts.of(source, name) --[[@as ms.formats.Part]], "float32", name)
  end
  return ours
end

---@param stored ms.formats.Stored
---@param model ms.models.Config
---@param ours ms.formats.Parts by our names: the parameters, or others with their rows, after the family's `encode`
---@return ms.formats.Part rows in the family's order
function tensors.rows(stored, model, ours)
  local pieces = {}
  for i, parameter in ipairs(stored.ours) do
    pieces[i] = ours[parameter.name]
  end
  return mapping.in_stored_order(stored, model, parts.stacked(pieces))
end

---The same, in the shape in which it is stored.
---@param stored ms.formats.Stored
---@param model ms.models.Config
---@param ours ms.formats.Parts
---@return ms.formats.Part
function tensors.stored(stored, model, ours)
  if stored.expert then
    return parts.member(ours[stored.ours[1].name], stored.expert)
  end
  local part = parts.reshaped(tensors.rows(stored, model, ours), stored.shape)
  return stored.row.transposed and parts.transposed(part) or part
end

return tensors
