local common = require "moonshard.nn.common"

---x Wᵀ + b, with the whole [outputs, inputs] weight on every rank.
---@param name string
---@param x ms.Value [..., inputs]
---@param outputs integer
---@param options? ms.nn.LinearOptions
---@return ms.Value y [..., outputs]
return function(name, x, outputs, options)
  return common.linear("linear", nil, name, x, outputs, options)
end
