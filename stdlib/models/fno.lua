-- A Fourier neural operator over 1 to 3 spatial axes. Each layer mixes the channels of each low mode by its own complex
-- matrix. So few modes are kept that a product with their waves beats an FFT, and a split grid then sends only them.
-- Channels come last inside, which makes every step a plain product.
local ms = require "moonshard.base"
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local grids = require "moonshard.models.grids"
local nn = require "moonshard.nn"
local tables = require "moonshard.tables"

---@class ms.models.FnoOptions: ms.models.GridOptions
---@field width? integer the channels inside
---@field layers? integer
---@field modes? ms.PerAxis frequencies 0 to modes - 1, and on all axes but the last also -modes to -1
---@field hidden? integer the channels of the head
---@field activation? function ms.gelu by default

local OPTIONS = tables.merged(grids.OPTIONS, {
  width = { "integer", 32, min = 1 },
  layers = { "integer", 4, min = 1 },
  modes = { "integer|table", 12 },
  hidden = { "integer", 128, min = 1 },
  activation = { "function", ms.gelu },
})

---One axis's transform and its inverse, as matrices between (position, part) and (part, mode). The last axis's
---positions are real, and its inverse counts a mode twice if that has a conjugate. They come from a range, so that a
---rank makes only its own positions.
---@return { forward: ms.Value, back: ms.Value }
local function waves(size, modes, is_last)
  local count, parts = is_last and modes or 2 * modes, is_last and 1 or 2
  local frequencies, phases, weights = {}, {}, {}
  for i = 1, 2 * count do
    local k = (i - 1) % count
    frequencies[i], phases[i] = k < modes and k or k - count, i > count and 0.25 or 0.0
    weights[i] = is_last and k > 0 and 2 * k < size and 2.0 or 1.0
  end
  local at = ms.arange(size * parts):reshape { -1, 1 }
  local turns = (at // parts * ms.tensor(frequencies, "int64") % size) / size + ms.tensor(phases) - at % parts / 4
  local matrix = ms.cos(2 * math.pi * turns)
  return { forward = matrix:transpose() / size, back = matrix * ms.tensor(weights) }
end

---@param o ms.models.FnoOptions
---@param x ms.Value
local function waves_by_axis(o, x)
  local list = {}
  for i, modes in ipairs(axes.per_spatial("fno", "modes", o.modes, x, { "integer", min = 1 })) do
    local d = i + 2
    local most = x.shape[d] // 2 + (d == x.ndim and 1 or 0)
    if modes > most then
      local message = "fno: axis %d of batch.x %s has room for modes = %d, not %d; lower modes"
      check.fail(message, d, check.shape_text(x.shape), most, modes)
    end
    list[i] = waves(x.shape[d], modes, d == x.ndim)
  end
  return list
end

---A matrix times x, seen as [x's first `kept` axes, the matrix's columns, the rest].
local function along(matrix, x, kept)
  local shape = table.move({ matrix.shape[2], -1 }, 1, 2, kept + 1, { table.unpack(x.shape, 1, kept) })
  return ms.matmul(matrix:cast(x.dtype), x:reshape(shape))
end

---x is [batch, ..., width]. The weight is [modes, inputs, real and then imaginary outputs].
local function spectral(x, transforms)
  local rows, width, y = x.shape[1], x.shape[x.ndim], x
  for d = #transforms, 1, -1 do
    y = along(transforms[d].forward, y, d)
  end
  y = ms.place(y, { cp = "replicated", tp = "replicated" }):reshape({ 2 * rows, -1, width }):transpose(1, 2)
  local init = ms.initializers.uniform { low = -width ^ -0.5, high = width ^ -0.5 }
  y = ms.matmul(y, ms.param("spectral.weight", { y.shape[1], width, 2 * width }, { init = init }):cast(x.dtype))
  y = y:reshape({ -1, 4 * rows, width }):transpose(1, 2):reshape { rows, -1 }
  y = along(ms.tensor { { 1.0, 0, 0, -1 }, { 0, 1, 1, 0 } }, y, 1) -- (a + ib)(c + id) from ac, ad, bc and bd
  for d, transform in ipairs(transforms) do
    local shape = { table.unpack(x.shape, 1, d + 1) }
    shape[d + 2] = -1
    y = along(transform.back, y, d):reshape(shape)
  end
  return y
end

---A Fourier neural operator over 1 to 3 spatial axes. Its feeds are `x` and, for a loss, `y`; it gives `prediction`.
---@param given? ms.models.FnoOptions
---@return function model
return function(given)
  local o = config.options("fno", given, OPTIONS)
  return grids.model("fno", o, function(x, outputs, head_init)
    local transforms, last, first = waves_by_axis(o, x), { 1 }, { 1, x.ndim }
    for d = 1, #transforms do
      last[d + 1], last[d + 2], first[d + 2] = d + 2, 2, d + 1
    end
    x = nn.linear("lift", x:permute(last), o.width)
    for i = 1, o.layers do
      local _ <close> = ms.layer("layer" .. i)
      x = nn.linear("skip", x, o.width) + spectral(x, transforms)
      x = i < o.layers and o.activation(x) or x
    end
    x = o.activation(nn.linear("project", x, o.hidden))
    return nn.linear("head", x, outputs, { init = head_init }):permute(first)
  end)
end
