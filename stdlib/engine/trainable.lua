-- Which of a graph's parameters the optimizer trains.
local Executable = require "moonshard.engine.executable"
local check = require "moonshard.check"

local trainable = {}

---The trainable parameters that reach the loss.
---@param graph ms.Graph
---@return ms.ParamSpec[]
local function reaching(graph)
  local handle, specs, variables, trained = graph.program.handle, {}, {}, {}
  for _, spec in ipairs(graph.params) do
    if spec.trainable then
      specs[#specs + 1], variables[#variables + 1] = spec, handle:find_var(spec.name)
    end
  end
  Executable.loss_of("step", graph)
  for i, reaches in ipairs(handle:reaches(graph.objective, variables)) do
    trained[#trained + 1] = reaches and specs[i] or nil
  end
  return trained
end

---What the first training graph gives the optimizer.
---@param options ms.TrainerOptions
---@param graph ms.Graph
---@param store ms.ParamStore
---@return ms.Binding
function trainable.binding(options, graph, store)
  local params = reaching(graph)
  if #params == 0 then
    local message = "step: none of the model's %d parameters is trainable and reaches the loss; "
      .. "check `trainable` and ms.detach, or use evaluate"
    check.fail(message, #graph.params)
  end
  local binding = { scope = store.scope, sharding = store.sharding, params = params, dtype = options.dtype }
  binding.shard, binding.loss_scale = options.shard_optimizer, options.loss_scale
  binding.reproducible = options.reproducible
  return binding
end

---Checks a later graph against the parameters that the optimizer has.
---@param self ms.Trainer
---@param graph ms.Graph
function trainable.check(self, graph)
  for _, spec in ipairs(reaching(graph)) do
    if not self.optimizer:has(spec.name) then
      local message = "step: this batch trains '%s', which the first one did not; the first step sets the optimizer's "
        .. "parameters, so prepare with a batch that uses them all, or use a second Trainer with scope = "
        .. "trainer.scope. If the model has changed, call trainer:set_model"
      check.fail(message, spec.name)
    end
  end
end

return trainable
