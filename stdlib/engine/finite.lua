-- Finds what is not finite in a Trainer or its batch. Every rank calls these, and all get the same answer.
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"

local finite = {}

---@param x number
---@return boolean
function finite.number(x)
  return x - x == 0
end

---The first trained parameter that holds an infinity or a NaN. An untrained one may be a mask.
---@param trainer ms.Trainer
---@return string? name
function finite.bad_weight(trainer)
  local specs, first = trainer.trained or {}, math.maxinteger
  for i, spec in ipairs(specs) do
    if not core.part_is_finite { scope = trainer.scope, name = spec.name } then
      first = i
      break
    end
  end
  for _, found in ipairs(core.gather_strings(tostring(first), "checking that the weights are finite")) do
    first = math.min(first, math.tointeger(found) --[[@as integer]])
  end
  return specs[first] and specs[first].name
end

---@class ms.BadFeed
---@field name string
---@field value "NaN"|"infinity"
---@field row? integer of the global batch, from 1; nil if the feed has no rows

---@param marks ms.Tensor booleans
---@param batched boolean
---@return integer? row the first that has a mark
local function first_marked(marks, batched)
  local rows = batched and marks.shape[1] or 1
  for row, mark in ipairs(marks:cast("float32"):reshape({ rows, -1 }):max(2):totable()) do
    if mark > 0 then
      return row
    end
  end
end

---A NaN is named before an infinity, which may be meant as a mask.
---@param batch ms.Batch
---@param dp_rank integer
---@return ms.BadFeed?
local function own_bad_feed(batch, dp_rank)
  local _ <close> = building.eager()
  for _, value in ipairs { "NaN", "infinity" } do
    for i, x in ipairs(batch.tensors) do
      local row = check.FLOATS[x.dtype]
        and x:numel() > 0
        and first_marked(value == "NaN" and x:ne(x) or (x - x):ne(0), batch.batched[i])
      if row then
        local before = batch.own[i] and batch.first_row[dp_rank + 1] or 0
        return { name = batch.names[i], value = value, row = batch.batched[i] and before + row or nil }
      end
    end
  end
end

---@param batch ms.Batch
---@param mesh ms.Mesh
---@return ms.BadFeed?
function finite.bad_feed(batch, mesh)
  local own = own_bad_feed(batch, mesh.dp.rank)
  local text = own and ("%d %s %s"):format(own.row or 0, own.value, own.name) or ""
  local first -- as one rank with all the rows would choose
  for _, found in ipairs(core.gather_strings(text, "looking for a feed that is not finite")) do
    local row, value, name = found:match "^(%d+) (%a+) (.*)$"
    local is_earlier = not first or value == first.value and name < first.name
    if row and (is_earlier or value == "NaN" and first.value ~= "NaN") then
      first = { name = name, value = value, row = row ~= "0" and math.tointeger(row) or nil }
    end
  end
  return first
end

---@param feed ms.BadFeed
---@return string
function finite.describe(feed)
  return ("the feed '%s' has %s%s"):format(feed.name, feed.value, feed.row and (" in row %d"):format(feed.row) or "")
end

return finite
