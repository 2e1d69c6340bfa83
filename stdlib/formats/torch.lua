-- Tensors in files of torch.save. Each is a strided view, so cutting and reordering one is arithmetic on its strides.
local core = require "moonshard.core"
local parts = require "moonshard.formats.parts"

local torch = {}

---@class ms.formats.View
---@field file userdata
---@field dtype string
---@field storage integer
---@field offset integer in elements, as the strides are
---@field shape integer[]
---@field strides integer[]

---Nested keys are joined with dots, as in "args.num_layers".
---@type fun(path: string): userdata, table<string, ms.formats.View>, table<string, any> file, tensors, other values
torch.open = core.torch_open

---@param view ms.formats.View
---@param axis integer
---@param first integer
---@param last integer
---@param step? integer
---@return ms.formats.View
function torch.slice(view, axis, first, last, step)
  step = step or 1
  return {
    file = view.file,
    dtype = view.dtype,
    storage = view.storage,
    offset = view.offset + (first - 1) * view.strides[axis],
    shape = parts.resized(view.shape, axis, (last - first) // step + 1),
    strides = parts.resized(view.strides, axis, view.strides[axis] * step),
  }
end

---@param views ms.formats.View[] of one dtype
---@param along integer
---@return ms.formats.Part joined
function torch.part(views, along)
  local shape = #views > 1 and parts.joined_shape(views, along) or views[1].shape
  local function read(axis, first, last)
    local pieces = parts.pick(views, along, axis, first, last, torch.slice)
    return core.torch_read(pieces, along, parts.resized(shape, axis, last - first + 1), views[1].dtype)
  end
  return { shape = shape, dtype = views[1].dtype, read = read }
end

return torch
