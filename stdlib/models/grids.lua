-- What the models that map one grid to another share: the feeds `x` and `y`, and the output `prediction`.
local ms = require "moonshard.base"
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"

local grids = {}

---@class ms.models.GridOptions
---@field outputs? integer channels; as many as the input's by default
---@field residual? boolean the network predicts a change to the input, and starts at none

grids.OPTIONS = { outputs = { "integer", min = 1 }, residual = { "boolean", false } }

---@param what string
---@param o ms.models.GridOptions
---@param body fun(x: ms.Value, outputs: integer, head_init: number?): ms.Value
---@return function model whose loss is the mean squared error
function grids.model(what, o, body)
  return function(batch)
    local x = batch.x
    axes.check_grid(what, "batch.x", x)
    local outputs = o.outputs or x.shape[2]
    if o.residual and outputs > x.shape[2] then
      local message = "%s: `residual` adds the first %d channels of batch.x, which is only %s"
      check.fail(message, what, outputs, check.shape_text(x.shape))
    end
    local prediction = body(x, outputs, o.residual and 0 or nil)
    if o.residual then
      prediction = prediction + x:slice(2, 1, outputs)
    end
    return batch.y and ms.mse_loss(prediction, batch.y), { prediction = prediction }
  end
end

return grids
