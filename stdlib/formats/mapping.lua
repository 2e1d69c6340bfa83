-- Turns a format's table of names into the tensors that it stores for a model, and says how files differ from that.
local check = require "moonshard.check"
local models = require "moonshard.models.built"
local parts = require "moonshard.formats.parts"
local rotary = require "moonshard.rotary"

local mapping = {}

local MOST_EXPERTS = 1 << 17 -- in all layers, since each is listed

---A layer's name in the format, then those of ours whose rows it holds in turn. Each stands for its weight and its
---bias, unless it ends in one of those, and `#` for a block's number, which the format counts from 0. `image` marks a
---convolution stored as one over images, with a last axis of size 1, and `by_head` rows that go head by head, each
---with its share of all of ours. A name with `*` is that of one expert's weight, from 0, where ours has them all. Other
---fields are the format's own. Of two rows that name a layer of ours, the later one holds.
---@alias ms.formats.Row table

---@class ms.formats.Stored
---@field name string in the format
---@field row ms.formats.Row
---@field ours { name: string, shape: integer[] }[]
---@field shape integer[] of those stacked
---@field expert? integer from 1, if it holds only that one's share

---@param where string the file that the sizes came from
---@param layers integer
---@param experts integer in each
function mapping.check_experts(where, layers, experts)
  if layers * experts > MOST_EXPERTS then
    check.fail("%s: %d layers of %d experts exceed the limit of %d", where, layers, experts, MOST_EXPERTS)
  end
end

---@param list ms.formats.Stored[]
---@return ms.formats.Stored[] list with a tensor for each expert
local function by_expert(list)
  local all = {}
  for _, stored in ipairs(list) do
    if stored.name:find "%*" then
      local shape = { table.unpack(stored.shape, 2) }
      for i = 1, stored.shape[1] do
        local name = stored.name:gsub("%*", i - 1)
        all[#all + 1] = { name = name, row = stored.row, ours = stored.ours, shape = shape, expert = i }
      end
    else
      all[#all + 1] = stored
    end
  end
  return all
end

---@param rows ms.formats.Row[]
---@param model ms.models.Config
---@return ms.formats.Stored[]
function mapping.expand(rows, model)
  local row_of, list, by_name = {}, {}, {}
  for _, row in ipairs(rows) do
    for i = 2, #row do
      row_of[row[i]] = row
    end
  end
  for _, parameter in ipairs(models.shapes(model)) do
    local layer, suffix = parameter.name:match "^(.*)(%.%a+)$"
    local block = tonumber(layer:match "^%a+(%d+)%.")
    local row = row_of[parameter.name] or row_of[layer:gsub("^(%a+)%d+%.", "%1#.")]
    local name = row[1]:gsub("#", block and block - 1 or "") .. (row_of[parameter.name] and "" or suffix)
    if not by_name[name] then
      by_name[name] = { name = name, row = row, ours = {} }
      list[#list + 1] = by_name[name]
    end
    table.insert(by_name[name].ours, parameter)
    by_name[name].shape = parts.joined_shape(by_name[name].ours, name:find "%*" and 2 or 1)
    if row.image and suffix == ".weight" then
      by_name[name].shape[4] = 1
    end
  end
  return by_expert(list)
end

---Where a head's rows lie in a file. If only a part of it turns, we pair element i with i + size / 2 all the same, and
---other programs pair within that part. Scores do not depend on an order that queries and keys share.
---@param name string of ours
---@param model ms.models.Config
---@return integer[][] runs the rows before each, and its own, in our order
local function runs_of_head(name, model)
  local size = model.head_size --[[@as integer]]
  local turning = rotary.pairs(size, model.rope_share)
  local still = size // 2 - turning
  if still <= 0 or not (name:find "%.query[._]" or name:find "%.key[._]") then
    return { { 0, size } }
  end
  return { { 0, turning }, { 2 * turning, still }, { turning, turning }, { 2 * turning + still, still } }
end

---@param stored ms.formats.Stored
---@param model ms.models.Config
---@return { here: integer, there: integer, size: integer }[]? runs in our order; nil if that is the format's too
local function runs_of(stored, model)
  local runs, before, size = {}, 0, model.head_size --[[@as integer]]
  if not (stored.row.by_head or #runs_of_head(stored.ours[1].name, model) > 1) then
    return nil
  end
  for i, ours in ipairs(stored.ours) do
    local here, of_head = before, runs_of_head(ours.name, model)
    for head = 0, ours.shape[1] // size - 1 do
      local start = stored.row.by_head and (head * #stored.ours + i - 1) * size or before + head * size
      for _, run in ipairs(of_head) do
        runs[#runs + 1], here = { here = here, there = start + run[1], size = run[2] }, here + run[2]
      end
    end
    before = here
  end
  return runs
end

---@param part ms.formats.Part
---@param runs? table[]
---@param from string the field that says where each lies in the part
---@param to string and where it goes
---@return ms.formats.Part
local function reordered(part, runs, from, to)
  if not runs then
    return part
  end
  table.sort(runs, function(a, b)
    return a[to] < b[to]
  end)
  local pieces = {}
  for i, run in ipairs(runs) do
    pieces[i] = parts.narrowed(part, 1, run[from], run.size)
  end
  return parts.stacked(pieces)
end

---A stored tensor's rows in our order, those of each of `stored.ours` in turn.
---@param stored ms.formats.Stored
---@param model ms.models.Config
---@param part ms.formats.Part that tensor, or any with its rows, such as an adapter's B
---@return ms.formats.Part
function mapping.in_our_order(stored, model, part)
  return reordered(part, runs_of(stored, model), "there", "here")
end

---The same for one parameter that a format's reader has taken out of a fused tensor by itself.
---@param ours { name: string, shape: integer[] }
---@param model ms.models.Config
---@param part ms.formats.Part
---@return ms.formats.Part
function mapping.with_our_heads(ours, model, part)
  return mapping.in_our_order({ name = ours.name, row = {}, ours = { ours }, shape = ours.shape }, model, part)
end

---The reverse of `in_our_order`.
---@param stored ms.formats.Stored
---@param model ms.models.Config
---@param part ms.formats.Part
---@return ms.formats.Part
function mapping.in_stored_order(stored, model, part)
  return reordered(part, runs_of(stored, model), "here", "there")
end

---@param prefix string
---@param name string
---@return string
function mapping.without(prefix, name)
  return name:sub(1, #prefix) == prefix and name:sub(#prefix + 1) or name
end

---@param name string
---@param found? { shape: integer[], dtype: string }
---@param shape integer[]
---@return string? problem
function mapping.compare(name, found, shape)
  if not found then
    return name .. " is missing"
  elseif check.shape_text(found.shape) ~= check.shape_text(shape) then
    return ("%s is %s, but should be %s"):format(name, check.shape_text(found.shape), check.shape_text(shape))
  elseif not check.FLOATS[found.dtype] then
    return ("%s is %s, but should be float32, float16 or bfloat16"):format(name, found.dtype)
  end
end

---Raises an error if there are any problems.
---@param heading string
---@param problems string[]
function mapping.report(heading, problems)
  if #problems > 0 then
    check.fail("%s:\n  %s", heading, (check.listed(problems, "\n  "):gsub("[^\n%C]", "?")))
  end
end

---Checks a family's options, and fills in the rest.
---@param where string the file that they came from
---@param options table with `family`
---@return ms.models.Config
function mapping.model(where, options)
  local ok, model = pcall(models.build, options)
  if not ok then
    check.fail("%s: %s", where, (tostring(model):gsub("^[^\n]-:%d+: ", "")))
  end
  return models.describe(model) --[[@as ms.models.Config]]
end

return mapping
