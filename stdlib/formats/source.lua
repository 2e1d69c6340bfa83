-- A source made of parts: a model in another program's files, seen in our names and layouts, or a view of any source.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local parts = require "moonshard.formats.parts"

---@class ms.formats.Source: ms.Source
---@field notes string[][] labels and texts that describe the files
---@field recipe? ms.training.Recipe that of the save that it is made from
---@field parts table<string, ms.formats.Part>
---@field opened table<string, any> the files that it closes, by path
local Source = { __name = "ms.Source" }
Source.__index = Source

---Makes an empty one, for a reader to fill.
---@param kind string
---@param path string
---@return ms.formats.Source
function Source.new(kind, path)
  return setmetatable({ kind = kind, path = path, names = {}, files = {}, notes = {}, parts = {}, opened = {} }, Source)
end

---Adds a parameter.
---@param name string
---@param part ms.formats.Part
function Source:add(name, part)
  self.names[#self.names + 1], self.parts[name] = name, part
end

---@package
---@param name string
---@return ms.formats.Part?
function Source:part(name)
  return self.parts[name]
end

---A parameter's shape and dtype, or nil if there is none of that name.
---@param name string
---@return { shape: integer[], dtype: string }?
function Source:describe(name)
  local part = self:part(name)
  return part and { shape = { table.unpack(part.shape) }, dtype = part.dtype }
end

---Reads a parameter, or only a slice of it.
---@param name string
---@param axis? integer
---@param first? integer from 1
---@param last? integer inclusive
---@return ms.Tensor
function Source:read(name, axis, first, last)
  local part = self:part(check.argument("read", "the name", name, "string"))
  if not part then
    local message = "read: '%s' has no parameter '%s'%s"
    return check.fail(message, self.path or self.kind, name, check.suggest(name, self.names))
  elseif axis == nil and #part.shape == 0 then
    return part.read()
  elseif axis == nil then
    axis, first, last = 1, 1, part.shape[1]
  end
  local what = ("read: '%s' is %s"):format(name, check.shape_text(part.shape))
  axis = check.argument(what, "the axis", axis, { "integer", min = 1, max = #part.shape })
  last = check.argument(what, "last", last, { "integer", min = 0, max = part.shape[axis] })
  first = check.argument(what, "first", first, { "integer", min = 1, max = last + 1 })
  local _ <close> = ms.eager()
  if first > last then
    return ms.zeros(parts.resized(part.shape, axis, 0), { dtype = part.dtype })
  end
  return part.read(axis, first, last)
end

---Checks the files' checksums, and raises an error that names the first damaged one.
---@return boolean checked false if a file has none, as safetensors and the older container of torch.save do not
function Source:verify()
  local checked = true
  for _, file in ms.sorted_pairs(self.opened) do
    checked = file.verify and file:verify() and checked or false
  end
  return checked
end

---Closes the files.
function Source:close()
  for _, file in pairs(self.opened) do
    file:close()
  end
end

Source.__close = Source.close

---A source whose parameters are made from another's. What `view` does not set is the other's, and closing it closes
---the other.
---@param source ms.Source
---@param view table
---@param make fun(source: ms.Source, name: string): ms.formats.Part? gets the masters if the view is made `precise`
---@return ms.Source view
function Source.view(source, view, make)
  local stored, precise = {}, {}
  function view:part(name)
    local made = self.precise and precise or stored
    made[name] = made[name] or make(self.precise and parts.precise(source) or source, name)
    return made[name]
  end
  function view.close()
    source:close()
  end
  view.describe, view.read = Source.describe, Source.read
  return setmetatable(view, { __index = source, __close = view.close })
end

return Source
