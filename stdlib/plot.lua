-- A curve in the terminal.
local check = require "moonshard.check"
local core = require "moonshard.core"
local ms = require "moonshard.base"
local json = require "moonshard.json"
local sorted = require "moonshard.sorted"

local HEIGHTS = { [true] = 1, [false] = 0 } -- anything else that is no number leaves a gap

---@class ms.PlotOptions
---@field field? string what to draw of a metrics file; "loss" by default, with `val_loss` beside it
---@field last? integer only this many of the latest steps
---@field smooth? integer draw the mean of this many steps
---@field log? boolean a logarithmic scale
---@field width? integer columns of the curve, 68 by default
---@field height? integer its rows, 12 by default
---@field ascii? boolean for a terminal that lacks Braille patterns

local OPTIONS = {
  field = { "string", "loss" },
  last = { "integer", min = 1 },
  smooth = { "integer", 1, min = 1 },
  log = { "boolean" },
  width = { "integer", 68, min = 10, max = 1000 },
  height = { "integer", 12, min = 2, max = 1000 },
  ascii = { "boolean" },
}

---@alias ms.plot.Series table<number, number> values by step

---@param path string
---@param field string
---@return ms.plot.Series curve
---@return ms.plot.Series marks the validation losses
local function read_metrics(path, field)
  local curve, marks, keys, number = {}, {}, {}, 0
  for line, ending in core.read_file(path):gmatch "([^\n]*)(\n?)" do
    number = number + 1
    local half_written = ending == "" and number > 1 and not line:find "}%s*$"
    if line:find "%S" and not half_written then
      local record = json.decode(line, ("%s, line %d"):format(path, number))
      if type(record) ~= "table" or type(record.step) ~= "number" then
        check.fail("plot: line %d of '%s' has no step; give a file that --metrics wrote", number, path)
      end
      for key, value in pairs(record) do
        local series = ({ [field] = curve, ["val_" .. field] = marks })[key]
        keys[key] = true
        if series then
          series[record.step] = type(value) == "number" and value or HEIGHTS[value] or 0 / 0
        end
      end
    end
  end
  if next(keys) and not keys[field] then
    local names = sorted.keys(keys)
    local hint = check.nearest(field, names, "; it has " .. table.concat(names, ", "))
    check.fail("plot: '%s' has no '%s'%s", path, field, hint)
  end
  return curve, marks
end

---@param source any
---@param field string
---@return ms.plot.Series curve
---@return ms.plot.Series marks
local function read(source, field)
  if type(source) == "string" then
    return read_metrics(source, field)
  elseif check.is_tensor(source) and source.ndim == 1 then
    source = source:totable()
  elseif type(source) == "table" and getmetatable(source) and source.losses then
    if field ~= "loss" then
      check.fail("plot: a Trainer keeps only its losses; for '%s', plot the file of --metrics", field)
    end
    source = source.losses
  elseif type(source) ~= "table" then
    local message = "plot: give a Trainer, the path of a metrics file, a list of numbers or a vector, not %s"
    check.fail(message, check.describe(source))
  end
  for step, value in pairs(source) do
    if type(step) ~= "number" or type(value) ~= "number" then
      local message = "plot: a table must map steps to numbers, but it has %s at the key %s"
      check.fail(message, check.describe(value), check.describe(step))
    end
  end
  return source, {}
end

---The points from step `first` on that can be drawn, in order.
---@param series ms.plot.Series
---@param first number
---@param smooth integer
---@param log? boolean
---@return { step: number, value: number }[] points
---@return integer left_out
local function points_of(series, first, smooth, log)
  local points, values, sum, left_out = {}, {}, 0.0, 0
  for step, value in sorted.pairs(series) do
    if value - value ~= 0 or log and value <= 0 then
      left_out = left_out + (step >= first and 1 or 0)
    else
      values[#values + 1] = value
      sum = smooth == 1 and value or sum + value - (values[#values - smooth] or 0)
      table.insert(points, step >= first and { step = step, value = sum / math.min(#values, smooth) } or nil)
    end
  end
  return points, left_out
end

---The least and the greatest of one field of the points.
---@param lists table[][]
---@param key string
---@return number, number
local function range(lists, key)
  local low, high = math.huge, -math.huge
  for _, points in ipairs(lists) do
    for _, point in ipairs(points) do
      low, high = math.min(low, point[key]), math.max(high, point[key])
    end
  end
  return low, high
end

---Maps [low, high] onto the integers from 0 to count - 1.
---@return fun(value: number): integer
local function scale(low, high, count)
  return function(value)
    return math.floor((high > low and (value / 2 - low / 2) / (high / 2 - low / 2) or 0.5) * (count - 1) + 0.5)
  end
end

local BRAILLE = { { 0x40, 0x04, 0x02, 0x01 }, { 0x80, 0x20, 0x10, 0x08 } } -- a cell's bits by column, from the bottom

---@param points { step: number, value: number }[] joined by lines
---@param marks { step: number, value: number }[] each an "o"
---@param options table
---@return string[] lines
local function draw(points, marks, options)
  local width, height, ascii = options.width, options.height, options.ascii
  local across, up = ascii and 1 or 2, ascii and 1 or 4 -- dots in a cell
  local warp = options.log and math.log or tonumber
  local first, last = range({ points, marks }, "step")
  local low, high = range({ points, marks }, "value")
  if low == high then
    low, high = low - math.abs(low) / 2, high + math.abs(high) / 2
  end
  local to_x, to_y = scale(first, last, width * across), scale(warp(low), warp(high), height * up)

  local cells = {} ---@type table<integer, integer|string>
  local x0, y0
  for _, point in ipairs(points) do
    local x1, y1 = to_x(point.step), to_y(warp(point.value))
    local dx, dy = (x0 or x1) - x1, (y0 or y1) - y1
    local dots = math.max(math.abs(dx), math.abs(dy), 1)
    for i = 0, dots - 1 do
      local x, y = x1 + (2 * i * dx + dots) // (2 * dots), y1 + (2 * i * dy + dots) // (2 * dots)
      local cell = y // up * width + x // across
      cells[cell] = (cells[cell] or 0) | BRAILLE[x % across + 1][y % up + 1]
    end
    x0, y0 = x1, y1
  end
  for _, mark in ipairs(marks) do
    cells[to_y(warp(mark.value)) // up * width + to_x(mark.step) // across] = "o"
  end

  local lines = {}
  for row = height - 1, 0, -1 do
    local share, text = row / (height - 1), {}
    local level = options.log and low ^ (1 - share) * high ^ share or low * (1 - share) + high * share
    for column = 1, width do
      local cell = cells[row * width + column - 1] or " "
      if type(cell) ~= "string" then
        cell = ascii and "*" or utf8.char(0x2800 + cell)
      end
      text[column] = cell
    end
    local label = (row == 0 or (height - 1 - row) % 3 == 0 and row > 1 or row == height - 1) and ("%.4g"):format(level)
    lines[#lines + 1] = ("%10s |%s"):format(label or "", (table.concat(text):gsub(" +$", "")))
  end
  local left, right = ("%.10g"):format(first), last > first and ("%.10g"):format(last) or ""
  lines[#lines + 1] = (" "):rep(11) .. "+" .. ("-"):rep(width)
  local gap = right == "" and 0 or math.max(1, width - #left - #right)
  lines[#lines + 1] = (" "):rep(12) .. left .. (" "):rep(gap) .. right
  return lines
end

---Prints a curve: the latest losses of a Trainer, a file that --metrics wrote, or numbers. It does not communicate.
---@param source ms.Trainer|string|number[]|ms.Tensor
---@param given? ms.PlotOptions
return check.entry(function(source, given)
  local options = check.options("plot", given, OPTIONS)
  if type(source) == "string" and ms.rank() ~= 0 then -- the file may be on rank 0's host alone
    return
  end
  local curve, validation = read(source, options.field)
  local steps = sorted.keys(curve)
  local first = options.last and steps[#steps - options.last + 1] or -math.huge
  local points, left_out = points_of(curve, first, options.smooth, options.log)
  local marks = points_of(validation, first, 1, options.log)

  local named = type(source) == "string" or getmetatable(source) and not check.is_tensor(source)
  local title = { named and options.field or "values" }
  if #points == 0 then
    title[1] = title[1] .. ": nothing to draw"
  else
    title[1] = ("%s: last %.5g, lowest %.5g"):format(title[1], points[#points].value, (range({ points }, "value")))
  end
  table.insert(title, options.smooth > 1 and ("means of %d"):format(options.smooth) or nil)
  table.insert(title, marks[1] and ("o is val_%s, last %.5g"):format(options.field, marks[#marks].value) or nil)
  local unfit = options.log and "not finite or not above 0" or "not finite"
  table.insert(title, left_out > 0 and ("%d %s"):format(left_out, unfit) or nil)
  local lines = points[1] and draw(points, marks, options) or {}
  table.insert(lines, 1, table.concat(title, "; "))
  ms.print(table.concat(lines, "\n"))
end)
