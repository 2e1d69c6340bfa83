local common = require "moonshard.nn.common"

---Looks ids up in a table that every rank holds whole.
---@param name string
---@param ids ms.Value integers from 0 to count - 1, of any shape
---@param count integer
---@param width integer
---@param options? ms.nn.EmbeddingOptions
---@return ms.Value rows [..., width]
return function(name, ids, count, width, options)
  return common.embedding("embedding", false, name, ids, count, width, options)
end
