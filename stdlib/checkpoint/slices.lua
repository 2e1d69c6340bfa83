-- Fills a rank's part of a tensor from a Source that knows nothing of parts.
local core = require "moonshard.core"
local functions = require "moonshard.functions"

local slices = {}

local WORTH_COLLECTING = 1 << 18 -- elements

---@param part table
---@param read fun(axis: integer?, first: integer?, last: integer?): ms.Tensor
local function fill(part, read)
  local about = core.describe_part(part)
  if about.count > 0 then
    local slice
    for axis, size in ipairs(about.shape) do
      local first, last = about.offset[axis] + 1, about.offset[axis] + size
      if size < about.whole[axis] then -- a source reads along one axis
        slice = slice and functions.slice(slice, axis, first, last) or read(axis, first, last)
      end
    end
    core.fill_part(part, slice or read())
  end
  if about.count >= WORTH_COLLECTING then
    collectgarbage()
  end
end

---@param part table
---@param whole ms.Tensor
function slices.fill_from_whole(part, whole)
  fill(part, function(axis, first, last)
    return axis and functions.slice(whole, axis, first, last) or whole --[[@as ms.Tensor]]
  end)
end

---Reads only this rank's slice, unless the ranks must read together.
---@param part table
---@param source ms.Source
---@param name string
function slices.fill(part, source, name)
  if source.kind == "trainer" then
    slices.fill_from_whole(part, source:read(name))
    return
  end
  fill(part, function(...)
    return source:read(name, ...)
  end)
end

return slices
