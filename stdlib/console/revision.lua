-- What an entry at a paused script does to the values that its model reads.
local Snapshot = require "moonshard.snapshot"
local core = require "moonshard.core"
local graphs = require "moonshard.engine.graphs"
local trainable = require "moonshard.engine.trainable"

local revision = {}

---The values that the model reads. Its `functions` also has those within reach of the script's locals and globals.
---@param trainer ms.Trainer
---@param variables table<string, ms.console.Local>
---@return ms.Snapshot
function revision.before(trainer, variables)
  local snapshot = Snapshot.new()
  snapshot:add(trainer.options, "model", "the model")
  for _, cache in pairs(trainer.graphs) do
    for _, graph in ipairs(cache:list()) do
      for _, global in ipairs(graph.reads.globals) do
        snapshot:add(global.env, global.name, tostring(global.name))
      end
    end
  end
  local functions = Snapshot.new()
  for name, variable in pairs(variables) do
    functions:add(variable, "value", name)
  end
  functions:add({ _G }, 1, "_G")
  table.move(functions.functions, 1, #functions.functions, #snapshot.functions + 1, snapshot.functions)
  return snapshot
end

---Why the script could not go on with its model as it is now, or nil. Collective.
---@param trainer ms.Trainer
---@return string?
local function obstacle(trainer)
  local lines = {}
  local built, problem = pcall(graphs.preview, trainer, function(graph)
    if graph.training and trainer.optimizer then
      trainable.check(trainer, graph)
    end
    local batch = core.hash(tostring(graph.training), graph.outline.key)
    lines[#lines + 1] = ("%d %d"):format(batch, core.hash(graph.signature))
  end)
  local own = built and table.concat(lines, "\n") or "!" .. tostring(problem)
  local signatures, reason = {}, nil -- by batch; an entry on chosen ranks may have left graphs that the others lack
  for _, report in ipairs(core.gather_strings(own, "checking the paused script's model")) do
    if report:find "^!" then
      return report:sub(2)
    end
    for batch, signature in report:gmatch "(%S+) (%S+)" do
      if (signatures[batch] or signature) ~= signature then
        reason = "the ranks' models would differ"
      end
      signatures[batch] = signature
    end
  end
  return reason
end

---Undoes the entry's changes to what the model reads if they would end the job. Collective.
---@param trainer ms.Trainer
---@param before ms.Snapshot
---@param model function the Trainer's, at that time
function revision.review(trainer, before, model)
  local reason = obstacle(trainer)
  if reason and trainer.options.model == model then
    before:restore()
    core.notice("the change to variables that the model uses was undone, since it would end the job: " .. reason)
  end
end

return revision
