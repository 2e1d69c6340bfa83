-- How a Source differs from what it is to be loaded into.
local check = require "moonshard.check"
local json = require "moonshard.json"

local differences = {}

local DIFFERS = "'%s' is %s in the checkpoint, but %s in the model"

---@class ms.Differences
---@field kept string[]
---@field added string[] the model has them, and the source does not
---@field removed string[] the reverse
---@field reshaped string[]

---@param source ms.Source
---@param specs table<string|integer, { name: string, shape: integer[] }> by name, and in order
---@param optional? fun(name: string): any whether one side may lack it
---@return ms.Differences
---@return string[] lines
function differences.of_tensors(source, specs, optional)
  local found, lines = { kept = {}, added = {}, removed = {}, reshaped = {} }, {}
  for _, spec in ipairs(specs) do
    local stored, shape = source:describe(spec.name), check.shape_text(spec.shape)
    if stored and check.shape_text(stored.shape) == shape then
      table.insert(found.kept, spec.name)
    elseif stored then
      table.insert(found.reshaped, spec.name)
      lines[#lines + 1] = DIFFERS:format(spec.name, check.shape_text(stored.shape), shape)
    elseif not (optional and optional(spec.name)) then
      table.insert(found.added, spec.name)
      lines[#lines + 1] = ("'%s' %s is only in the model"):format(spec.name, shape)
    end
  end
  for _, name in ipairs(source.names) do
    if not specs[name] and not (optional and optional(name)) then
      table.insert(found.removed, name)
      lines[#lines + 1] = ("'%s' %s is not in the model"):format(name, check.shape_text(source:describe(name).shape))
    end
  end
  return found, lines
end

---@param theirs? ms.models.Config
---@param ours? ms.models.Config
---@param options string[]
---@return string[] lines for those of the options that differ
function differences.of_models(theirs, ours, options)
  local lines = {}
  if theirs and ours then
    local complete = require("moonshard.models.config").complete
    theirs, ours = complete("load", theirs), complete("load", ours)
    for _, option in ipairs(options) do
      local there, here = json.encode(theirs[option] or json.null), json.encode(ours[option] or json.null)
      lines[#lines + 1] = there ~= here and DIFFERS:format(option, there, here) or nil
    end
  end
  return lines
end

return differences
