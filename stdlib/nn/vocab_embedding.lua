local common = require "moonshard.nn.common"

---An embedding whose rows are split over tp, unevenly if need be. One all-reduce makes the result whole.
---@param name string
---@param ids ms.Value integers from 0 to count - 1, of any shape
---@param count integer
---@param width integer
---@param options? ms.nn.EmbeddingOptions
---@return ms.Value rows [..., width]
return function(name, ids, count, width, options)
  return common.embedding("vocab_embedding", true, name, ids, count, width, options)
end
