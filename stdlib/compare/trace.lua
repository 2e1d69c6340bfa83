-- Finds where a difference begins: runs both forward passes again, and fetches every op's result.
local Executable = require "moonshard.engine.executable"
local check = require "moonshard.check"
local core = require "moonshard.core"
local functions = require "moonshard.functions"
local measure = require "moonshard.compare.measure"
local mesh = require "moonshard.mesh"

local MOST_ELEMENTS = 1 << 24 -- that are fetched at a time

---@class ms.Side a step that is ready to be taken again
---@field trainer ms.Trainer
---@field graph ms.Graph
---@field batch ms.Batch
---@field step integer

---@class ms.TracedResult
---@field key string
---@field op ms.Op
---@field variable ms.Variable

---The float results, in order and by key. Keys come from lines, since the two graphs need not have the same ops.
---@param graph ms.Graph
---@return table<string|integer, ms.TracedResult>
local function results_of(graph)
  local results, seen = {}, {}
  for _, op in ipairs(graph.program.block.ops) do
    local output = op.outputs[1]
    if output and output.name and check.FLOATS[output.dtype] then
      local place = ("%s %s %s"):format(op.type, op.origin, op.scope)
      seen[place] = (seen[place] or 0) + 1
      local result = { key = place .. " " .. seen[place], op = op, variable = graph.program.block:var(output.name) }
      results[#results + 1], results[result.key] = result, result
    end
  end
  return results
end

---@param side ms.Side
---@param results table<string|integer, ms.TracedResult>
---@param keys string[]
---@return ms.Executable
local function compile(side, results, keys)
  local trainer, outputs = side.trainer, {}
  for _, key in ipairs(keys) do
    outputs[key] = results[key].variable
  end
  local graph = setmetatable({ outputs = outputs }, { __index = side.graph })
  local batch = setmetatable({ has_own = false }, { __index = side.batch }) -- so that the results are whole
  local pipeline = trainer.stages and trainer.stages:request(side.graph, side.batch, false)
  return Executable.compile(trainer, graph, batch, "predict", keys, pipeline)
end

---Nothing if the passes cannot deliver one of them, such as a value that no microbatch holds whole.
---@param side ms.Side
---@param results table<string|integer, ms.TracedResult>
---@param keys string[]
---@return ms.Tensor[]?
local function fetch(side, results, keys)
  local compiled, executable = pcall(compile, side, results, keys)
  if measure.worst(compiled and 0 or 1) > 0 then
    return nil
  end
  local job <close> = executable.job
  local arena <close> = core.new_arena()
  return (job:run(side.trainer.carried.step.scope, arena, side.batch.tensors, side.batch.own, side.step))
end

---Every rank calls it.
---@param layout ms.Side
---@param alone ms.Side
---@param tolerance ms.Tolerance
---@return string? finding nil if the forward passes agree
return function(layout, alone, tolerance)
  local ours, theirs, shared = results_of(layout.graph), results_of(alone.graph), {}
  for _, result in ipairs(ours) do
    local other = theirs[result.key]
    if other and check.shape_text(other.variable.shape) == check.shape_text(result.variable.shape) then
      shared[#shared + 1] = result.key
    end
  end

  local function fetch_alone(keys)
    local _ <close> = mesh.alone()
    return fetch(alone, theirs, keys)
  end

  local function search(first, last)
    local keys, elements = table.move(shared, first, last, 1, {}), 0
    for _, key in ipairs(keys) do
      elements = elements + functions.numel(ours[key].variable)
    end
    local got = (first == last or elements <= MOST_ELEMENTS) and fetch(layout, ours, keys)
    local wanted = got and fetch_alone(keys)
    if not (got and wanted) then
      local middle = (first + last) // 2
      return first < last and (search(first, middle) or search(middle + 1, last)) or nil
    end
    for i, key in ipairs(keys) do
      local op, variable = ours[key].op, ours[key].variable
      local floor = tolerance.floor * math.sqrt(functions.numel(variable))
      local gap = measure.gap(got[i], wanted[i], tolerance.tensor, floor)
      if gap.share > 1 then
        return ("%s: the first tensor that differs is the result of %s%s, %s%s: %s"):format(
          op.origin,
          op.type,
          op.scope and (" in '%s'"):format(op.scope) or "",
          variable.dtype,
          check.shape_text(variable.shape),
          measure.describe(gap)
        )
      end
    end
  end
  return search(1, #shared)
end
