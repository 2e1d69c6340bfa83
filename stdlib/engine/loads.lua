-- The loads that wait for a scope's parameters to be made. Trainers that share the scope share these, since any of them
-- may be the first to make one.
local sorted = require "moonshard.sorted"

---@class ms.Loads
---@field private pending ms.Load[] the oldest first
---@field private trainers table<ms.Trainer, boolean>
local Loads = {}
Loads.__index = Loads

---@type table<ms.Scope, ms.Loads>
local by_scope = setmetatable({}, { __mode = "k" })

---@param trainer ms.Trainer
---@return ms.Loads
function Loads.join(trainer)
  local given = trainer.options.scope or trainer.scope
  local self = by_scope[given] or setmetatable({ pending = {}, trainers = setmetatable({}, { __mode = "k" }) }, Loads)
  by_scope[given], by_scope[trainer.scope], self.trainers[trainer] = self, self, true
  return self
end

---@private
---@param is_over fun(load: ms.Load): boolean
function Loads:drop(is_over)
  local i = 1
  while self.pending[i] do
    if is_over(self.pending[i]) then
      table.remove(self.pending, i):close()
    else
      i = i + 1
    end
  end
end

---@param trainer ms.Trainer
function Loads:leave(trainer)
  self.trainers[trainer] = nil
  self:drop(function(load)
    return load.trainer == trainer
  end)
end

---@param trainer ms.Trainer
---@return boolean
function Loads:is_shared(trainer)
  return trainer.options.scope ~= nil or next(self.trainers, (next(self.trainers))) ~= nil
end

---Has the loads of a Trainer with no parameters yet take what fits its next model.
---@param trainer ms.Trainer
---@return ms.Load? latest
function Loads:relax(trainer)
  local latest
  for _, load in ipairs(self.pending) do
    if load.trainer == trainer then
      latest = load
      load:relax()
    end
  end
  return latest
end

---@param later ms.Load
function Loads:add(later)
  self:drop(function(load)
    return load:yields_to(later)
  end)
  self.pending[#self.pending + 1] = later
  self:advance()
end

---@private
---@param spec ms.ParamSpec
---@return boolean
function Loads:will_fill(spec)
  for _, load in ipairs(self.pending) do
    if load:will_fill(spec) then
      return true
    end
  end
  return false
end

---A loaded model fills those of its parameters that are about to be made, unless another load will. Its tokenizer is
---the Trainer's, unless that has one.
---@private
---@param trainer ms.Trainer
---@param graph ms.Graph
function Loads:add_inner(trainer, graph)
  for _, loaded in sorted.pairs(graph.inner) do
    local names = {}
    for _, spec in ipairs(graph.params) do
      if spec.loaded == loaded and not (trainer.store:stored(spec.name) or self:will_fill(spec)) then
        names[#names + 1] = spec.name
      end
    end
    if names[1] then
      table.insert(self.pending, 1, require("moonshard.checkpoint.load").fitted(trainer, loaded:weights(names)))
    end
  end
  local inner = require "moonshard.checkpoint.inner"
  local main = inner.main(inner.records(graph.inner))
  local source = main and graph.inner[main.name].source
  trainer.started_from = trainer.started_from or source and require("moonshard.checkpoint.live").origin(source)
  if source and not next(trainer.files) then
    trainer.files, trainer.end_tokens = source.files, trainer.end_tokens or source.end_tokens
  end
end

---Call it before a graph's parameters are made.
---@param trainer ms.Trainer
---@param graph ms.Graph
function Loads:compare(trainer, graph)
  for _, load in ipairs(self.pending) do
    if load.trainer == trainer and not load.compared then
      load:compare(graph.params)
    end
  end
  if next(graph.inner) then
    self:add_inner(trainer, graph)
  end
end

---@param load ms.Load
local function advance(load)
  return load:advance()
end

---Call it once parameters or an optimizer have been made, and before they are used: an error may have cut a load short.
function Loads:advance()
  self:drop(advance)
end

---@param trainer ms.Trainer
---@return boolean
function Loads:are_ahead(trainer)
  for _, load in ipairs(self.pending) do
    if load.trainer == trainer and load:is_ahead() then
      return true
    end
  end
  return false
end

---Where to read the loaded parameters that the model has not made yet.
---@param trainer ms.Trainer
---@return table<string, ms.Source> sources by parameter
function Loads:unplaced(trainer)
  local sources = {}
  for _, load in ipairs(self.pending) do
    if load.trainer == trainer then
      load:add_unplaced(sources)
    end
  end
  return sources
end

return Loads
