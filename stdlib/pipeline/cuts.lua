-- Chooses where a pipeline cuts a model: at its ms.layer marks, so that the stages' costs are as even as they can be.
local check = require "moonshard.check"

---@class ms.LayerMark
---@field name string
---@field stage? integer from 0. The first mark with a number begins that stage

---The first layer of each stage that a mark fixes.
---@param marks ms.LayerMark[]
---@param count integer
---@return table<integer, integer> firsts
local function fixed_firsts(marks, count)
  local firsts = {}
  for layer, mark in ipairs(marks) do
    if mark.stage and mark.stage >= count then
      check.fail("layer '%s' asks for stage %d, but the stages are 0 to %d", mark.name, mark.stage, count - 1)
    elseif mark.stage and mark.stage > 0 then
      firsts[mark.stage] = firsts[mark.stage] or layer
    end
  end
  firsts[0] = 1
  return firsts
end

---@param marks ms.LayerMark[]
---@param flops number[] of what comes before the first mark, then of each layer with what follows it
---@param count integer of stages
---@return integer[] stages in the order of `flops`
return function(marks, flops, count)
  if #marks < count then
    local message = "the model has %d ms.layer marks, too few for %d stages; mark more, or lower pp or chunks"
    check.fail(message, #marks, count)
  end
  local firsts = fixed_firsts(marks, count)
  -- best[s][last]: the least sum of squared costs with which stages 0 to s hold layers 1 to last, and where s begins.
  local best = { [-1] = { [0] = { total = 0 } } }
  for stage = 0, count - 1 do
    best[stage] = {}
    for last = stage + 1, #marks - (count - 1 - stage) do
      local cost, choice = stage == 0 and flops[1] or 0, nil
      for first = last, 1, -1 do
        cost = cost + flops[first + 1] + 1 -- so that layers of no cost spread evenly too
        if (marks[first].stage or stage) ~= stage or choice and cost * cost >= choice.total then
          break
        end
        local before = (firsts[stage] or first) == first and best[stage - 1][first - 1]
        if before and (not choice or before.total + cost * cost < choice.total) then
          choice = { total = before.total + cost * cost, first = first }
        end
      end
      best[stage][last] = choice
    end
  end
  if not best[count - 1][#marks] then
    check.fail("the layers' stage options must increase, and leave a layer for each of the %d stages", count)
  end
  local stages, last = { 0 }, #marks
  for stage = count - 1, 0, -1 do
    local first = best[stage][last].first
    for layer = first, last do
      stages[layer + 1] = stage
    end
    last = first - 1
  end
  return stages
end
