local common = require "moonshard.nn.common"

---A linear whose outputs are split over tp. The result stays split, ready for a row_linear.
---@param name string
---@param x ms.Value [..., inputs]
---@param outputs integer
---@param options? ms.nn.LinearOptions
---@return ms.Value y [..., outputs]
return function(name, x, outputs, options)
  return common.linear("column_linear", 1, name, x, outputs, options)
end
