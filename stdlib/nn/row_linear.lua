local common = require "moonshard.nn.common"

---A linear whose inputs are split over tp. It sums the ranks' parts, then adds the bias.
---@param name string
---@param x ms.Value [..., inputs]
---@param outputs integer
---@param options? ms.nn.LinearOptions
---@return ms.Value y [..., outputs]
return function(name, x, outputs, options)
  return common.linear("row_linear", 2, name, x, outputs, options)
end
