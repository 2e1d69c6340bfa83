-- A stored model with rows for more tokens. Each new row is the mean of the old ones, so a new token's logit is the
-- mean of theirs: it takes at most 1 / vocabulary of the probability, and the other logits stay as they are.
local ms = require "moonshard.base"
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local models = require "moonshard.models.built"
local parts = require "moonshard.formats.parts"

---@param part ms.formats.Part
---@return ms.Tensor row [1, ...]
local function mean_row(part)
  local sum
  for first, last in parts.blocks(part) do
    local own = ms.sum(ms.cast(part.read(1, first, last), "float32"), 1)
    sum = sum and sum + own or own
  end
  return ms.tensor(ms.reshape(sum / part.shape[1], parts.resized(part.shape, 1, 1)), part.dtype)
end

---@param part ms.formats.Part
---@param rows integer
---@return ms.formats.Part
local function extended(part, rows)
  local shape, mean = parts.resized(part.shape, 1, rows - part.shape[1]), nil
  local function read(axis, first, last)
    mean = mean or mean_row(part)
    local row = axis == 1 and mean or ms.slice(mean, axis, first, last)
    return ms.zeros(parts.resized(shape, axis, last - first + 1), { dtype = part.dtype }) + row
  end
  return parts.stacked { part, { shape = shape, dtype = part.dtype, read = read } }
end

---A view of a source with at least this many tokens. Its `grown` has the names of the model's parameters that grew.
---@param source ms.Source closing the view closes it
---@param vocabulary? integer nil for a model without tokens
---@return ms.Source|{ grown: table<string, boolean>? } view the source itself, if it has that many
return function(source, vocabulary)
  local before = source.model
    or check.fail("'%s' is not one of ms.models, so its embeddings cannot be resized", source.path)
  if not vocabulary or vocabulary <= before.vocabulary then
    return source
  end
  local model, grown = config.public(config.complete("load", before)), {}
  model.vocabulary = vocabulary
  local old = models.shapes(before)
  for i, parameter in ipairs(models.shapes(model)) do
    grown[parameter.name] = parameter.shape[1] ~= old[i].shape[1] or nil
  end
  return Source.view(source, { model = model, grown = grown }, function(inner, name)
    local part = parts.of(inner, name)
    -- An adapter's B has its weight's rows, and the mean of W + B A is that of W plus that of B, times A.
    return part and grown[name:gsub("%.lora_b$", "")] and extended(part, vocabulary) or part
  end)
end
