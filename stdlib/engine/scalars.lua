-- The numbers that a step or an evaluation gives back: the loss, its count and the model's scalar outputs.
local check = require "moonshard.check"
local core = require "moonshard.core"
local sorted = require "moonshard.sorted"

local scalars = {}

---Fields that a step's result has of its own.
local RESERVED = {}
local FIELDS = "loss count grad_norm lr weight_decay loss_scale skipped reason found_inf empty updates culprit bad_feed"
for name in (FIELDS .. " expert_counts"):gmatch "%S+" do
  RESERVED[name] = true
end

---@class ms.ScalarFetches where each number lies among an executable's fetches; the loss and its count come first
---@field [integer] { name: string, at: integer, count_at: integer }
---@field counted { name: string, at: integer }[] the counts of each mixture of experts

---@class ms.Scalar
---@field name string
---@field value number a boolean is 0 or 1
---@field count number of the items that it is a mean over; only an evaluation has each output's own

---@param use ms.Use
---@param graph ms.Graph
---@param loss ms.Variable
---@return ms.ScalarFetches places
---@return ms.Variable[] fetches
function scalars.fetches(use, graph, loss)
  local places, fetches, at = { counted = {} }, { loss, graph.count }, {}
  for name, output in sorted.pairs(graph.outputs) do
    if check.is_variable(output) and output.ndim == 0 and not (name == "loss" and output == graph.loss) then
      if RESERVED[name] then
        check.fail("%s: the model's scalar output '%s' has the name of a built-in result field; rename it", use, name)
      end
      fetches[#fetches + 1] = output
      places[#places + 1], at[name] = { name = name, at = #fetches, count_at = 2 }, #fetches
    end
  end
  for _, place in ipairs(places) do
    local own = graph.output_counts[place.name]
    if at[place.name .. "_count"] then
      place.count_at = at[place.name .. "_count"]
    elseif own then
      fetches[#fetches + 1] = own
      place.count_at = #fetches
    end
  end
  for i, mixture in ipairs(graph.counted) do
    fetches[#fetches + 1] = mixture.counts
    places.counted[i] = { name = mixture.name, at = #fetches }
  end
  return places, fetches
end

local of_result = setmetatable({}, { __mode = "k" })

---@param value number|boolean
---@return number
local function as_number(value)
  if type(value) == "boolean" then
    return value and 1 or 0
  end
  return value
end

---Adds `expert_counts`, and the least and the greatest load of any expert, where an even share is 1.
---@param result table
---@param outputs ms.Scalar[]
---@param places ms.ScalarFetches
---@param fetched ms.Tensor[]
local function fill_loads(result, outputs, places, fetched)
  local least, most = math.huge, 0.0
  result.expert_counts = {}
  for _, place in ipairs(places.counted) do
    local counts, total = core.tensor(fetched[place.at], "int64"):totable(), 0
    for _, count in ipairs(counts) do
      total = total + count
    end
    for _, count in ipairs(counts) do
      local load = total > 0 and count * #counts / total or 1.0
      least, most = math.min(least, load), math.max(most, load)
    end
    result.expert_counts[place.name] = counts
  end
  for name, value in sorted.pairs { load_max = most, load_min = least } do
    if result[name] == nil then -- an output of the model's own holds
      result[name], outputs[#outputs + 1] = value, { name = name, value = value, count = result.count }
    end
  end
end

---@param result table
---@param places ms.ScalarFetches
---@param fetched ms.Tensor[]
---@return table result
function scalars.fill(result, places, fetched)
  local outputs = {}
  result.loss, result.count = core.item(fetched[1]), math.tointeger(core.item(fetched[2]))
  for i, place in ipairs(places) do
    local value, count = core.item(fetched[place.at]), core.item(fetched[place.count_at])
    result[place.name], outputs[i] = value, { name = place.name, value = as_number(value), count = as_number(count) }
  end
  if places.counted[1] then
    fill_loads(result, outputs, places, fetched)
  end
  of_result[result] = outputs
  return result
end

---The model's own among the fields of a result, in the order of their names, and then the experts' loads.
---@param result table from a step or an evaluation
---@return ms.Scalar[]
function scalars.outputs(result)
  return of_result[result] or {}
end

return scalars
