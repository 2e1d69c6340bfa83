-- Gradients of a model's outputs that come from outside, as from a solver's adjoint. Each travels as a feed, and a step
-- minimizes its product with the output, whose gradient in the output is that feed.
local check = require "moonshard.check"
local copy = require("moonshard.tables").merged
local functions = require "moonshard.functions"
local sorted = require "moonshard.sorted"

local adjoints = {}

local SUFFIX = "@gradient"

---@param what string
---@param batch table
---@param gradients? table<string, any> feeds, by output
---@return table batch with those too
function adjoints.join(what, batch, gradients)
  if not gradients then
    return batch
  end
  local joined = copy(check.argument(what, "the batch", batch, "table"))
  for name, feed in sorted.pairs(gradients) do
    joined[check.argument(what, "each name in gradients", name, "string") .. SUFFIX] = feed
  end
  return joined
end

---@param graph ms.Graph whose model has returned
---@param names string[] of its feeds
---@return ms.Variable? term for the objective; nil if the batch has no gradients
function adjoints.term(graph, names)
  local term
  for i, feed_name in ipairs(names) do
    local name, feed = feed_name:match("^(.*)" .. SUFFIX .. "$"), graph.feeds[i]
    local output = name and graph.outputs[name]
    if name and not output then
      local hint = check.nearest(name, sorted.keys(graph.outputs), "; return it, as in `return nil, { y = y }`")
      check.fail("step: a gradient is given for '%s', but the model has no such output%s", name, hint)
    elseif name then
      local has, given = check.shape_text(output.shape), check.shape_text(feed.shape)
      if has ~= given or not (check.FLOATS[output.dtype] and check.FLOATS[feed.dtype]) then
        local message = "step: the output '%s' is %s%s, but its gradient is %s%s; they must be floats of one shape"
        check.fail(message, name, output.dtype, has, feed.dtype, given)
      end
      local product = functions.sum(functions.cast(output, "float32") * functions.cast(feed, "float32"))
      term = term and term + product or product
    end
  end
  return term
end

return adjoints
