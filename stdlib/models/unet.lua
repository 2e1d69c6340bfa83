-- A U-Net over 1 to 3 spatial axes. Each level halves the grid and doubles the channels, and the way up joins each
-- level's features again. It keeps whatever split its input has.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local grids = require "moonshard.models.grids"
local nn = require "moonshard.nn"
local tables = require "moonshard.tables"

---@class ms.models.UnetOptions: ms.models.GridOptions
---@field width? integer the channels at full resolution
---@field levels? integer how often the grid is halved
---@field groups? integer of the norms; 0 for no norms
---@field padding_mode? "zeros"|"circular"|string[]
---@field activation? function ms.silu by default

local OPTIONS = tables.merged(grids.OPTIONS, {
  width = { "integer", 32, min = 1 },
  levels = { "integer", 3, min = 0, max = 16 },
  groups = { "integer", 4, min = 0 },
  padding_mode = { "string|table", "zeros" },
  activation = { "function", ms.silu },
})

---@param o ms.models.UnetOptions
---@param x ms.Value
local function check_levels(o, x)
  for axis = 3, x.ndim do
    if x.shape[axis] % (1 << o.levels) ~= 0 then
      local message = "unet: levels = %d needs a grid in multiples of %d, but batch.x is %s; pad it, or lower levels"
      check.fail(message, o.levels, 1 << o.levels, check.shape_text(x.shape))
    end
  end
end

---A U-Net over 1 to 3 spatial axes. Its feeds are `x` and, for a loss, `y`; it gives `prediction`.
---@param given? ms.models.UnetOptions
---@return function model
return function(given)
  local o = config.options("unet", given, OPTIONS)
  if o.groups > 0 and o.width % o.groups ~= 0 then
    check.fail("unet: groups = %d must divide width = %d", o.groups, o.width)
  end

  local function block(x, channels)
    for i = 1, 2 do
      x = nn.conv("conv" .. i, x, channels, 3, { padding = 1, padding_mode = o.padding_mode, bias = o.groups == 0 })
      x = o.activation(o.groups > 0 and nn.group_norm("norm" .. i, x, o.groups) or x)
    end
    return x
  end

  return grids.model("unet", o, function(x, outputs, head_init)
    check_levels(o, x)
    local skips = {}
    for level = 0, o.levels do
      local _ <close> = ms.layer("down" .. level)
      x = block(level > 0 and ms.max_pool(x, 2) or x, o.width << level)
      skips[level] = x
    end
    for level = o.levels - 1, 0, -1 do
      local _ <close> = ms.layer("up" .. level)
      x = nn.conv_transpose("grow", x, o.width << level, 2, { stride = 2 })
      x = block(ms.concat({ skips[level], x }, 2), o.width << level)
    end
    return nn.conv("head", x, outputs, 1, { init = head_init })
  end)
end
