-- A plan's pictures, as SVG that stands alone. They hold only numbers and our own words.
local Costs = require "moonshard.plan.costs"
local core = require "moonshard.core"
local text = require "moonshard.plan.text"

local charts = {}

local WIDTH, LEFT, RIGHT, TOP, BOTTOM = 960, 70, 16, 30, 26
local PLOT = WIDTH - LEFT - RIGHT
local MOST_POINTS = 1000 -- of one line

-- A name for the legend, and a colour for even chunks and one for odd ones.
local KINDS = {
  forward = { "forward", "#2f6fbd", "#7fb0e8" },
  backward = { "backward", "#2e8b57", "#86cfa5" },
  backward_input = { "input gradient", "#2e8b57", "#86cfa5" },
  backward_weight = { "weight gradient", "#b8791a", "#ecc277" },
  transfer = { "transfer", "#c43c39" },
  update = { "optimizer", "#7a5aa6" },
}
local ORDER = { "forward", "backward", "backward_input", "backward_weight", "transfer", "update" }

---@param height integer
---@param title string
---@param body string[]
---@return string
local function svg(height, title, body)
  local start = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" role="img" aria-label="%s" '
    .. 'font-family="sans-serif" font-size="12"><rect width="100%%" height="100%%" fill="#fff"/>'
  return ("%s\n%s\n</svg>"):format(start:format(WIDTH, height, title), table.concat(body, "\n"))
end

---@param x number
---@param y number
---@param words string|integer
---@param anchor? string
---@param colour? string
local function label(x, y, words, anchor, colour)
  local format = '<text x="%.1f" y="%.1f" text-anchor="%s" fill="%s">%s</text>'
  return format:format(x, y, anchor or "start", colour or "#333", words)
end

---@param body string[]
---@param entries string[][] words and their colour
local function legend(body, entries)
  local x = LEFT
  for _, entry in ipairs(entries) do
    body[#body + 1] = ('<rect x="%d" y="7" width="12" height="12" fill="%s"/>'):format(x, entry[2])
    body[#body + 1], x = label(x + 17, 17, entry[1]), x + 36 + 7 * #entry[1]
  end
end

---@param body string[]
---@param seconds number
---@param bottom number
local function time_axis(body, seconds, bottom)
  local tick = 10 ^ math.floor(math.log(seconds / 2, 10))
  if seconds / tick > 10 then
    tick = 2 * tick
  elseif seconds / tick < 4 then
    tick = tick / 2
  end
  for i = 0, math.floor(seconds / tick) do
    local x = LEFT + PLOT * i * tick / seconds
    body[#body + 1] = ('<path d="M%.1f %dV%d" stroke="#ddd"/>'):format(x, TOP, bottom + 4)
    body[#body + 1] = label(x, bottom + 18, text.time(1000 * i * tick), x < WIDTH - 30 and "middle" or "end")
  end
end

---A row for each pipeline rank, with each pass as a box, and what the rank receives as a strip below them.
---@param timelines ms.plan.Timeline[]
---@param seconds number how much of the step to show
---@return string
function charts.schedule(timelines, seconds)
  local body, paths, labels, entries = {}, {}, {}, {}
  local row = math.max(math.min(480 // #timelines, 30), 10)
  local function draw(spans, y, height)
    local drawn = {}
    for _, span in ipairs(spans) do
      local kind, x = KINDS[span.kind], LEFT + PLOT * span.start / seconds
      local width = math.min(LEFT + PLOT * span.finish / seconds, LEFT + PLOT) - x
      -- Boxes are at least a quarter of a pixel apart, which bounds the size of the page.
      if kind and width > 0 and x >= (drawn[kind] or 0) then
        local colour = kind[2 + (span.stage or 0) // #timelines % 2]
        paths[colour], entries[span.kind], drawn[kind] = paths[colour] or {}, kind, x + 0.25
        local shown = width > 4 and width - 0.8 or width
        table.insert(paths[colour], ("M%.2f %dh%.2fv%dh-%.2fz"):format(x, y, shown, height, shown))
        if span.microbatch and row >= 18 and width >= 7 * #tostring(span.microbatch) + 1 then
          local ink = colour == kind[2] and "#fff" or "#111"
          labels[#labels + 1] = label(x + shown / 2, y + row / 2 + 3, span.microbatch, "middle", ink)
        end
      end
    end
  end
  time_axis(body, seconds, TOP + row * #timelines)
  for r, timeline in ipairs(timelines) do
    local y = TOP + row * (r - 1)
    if row >= 14 or r % 2 == 1 then
      body[#body + 1] = label(LEFT - 8, y + row / 2 + 3, "stage " .. r - 1, "end")
    end
    draw(timeline.spans, y, row - 3)
    draw(timeline.arrivals, y + row - 3, 3)
  end
  local shown = {}
  for _, name in ipairs(ORDER) do
    for c = 2, entries[name] and #KINDS[name] or 0 do
      local colour = KINDS[name][c]
      body[#body + 1] = paths[colour] and ('<path fill="%s" d="%s"/>'):format(colour, table.concat(paths[colour]))
      paths[colour] = nil
    end
    shown[#shown + 1] = entries[name]
  end
  legend(body, shown)
  table.move(labels, 1, #labels, #body + 1, body)
  return svg(TOP + row * #timelines + BOTTOM, "The schedule", body)
end

---Calls `add` with the bytes in use over some span of time, in order.
---@param timeline ms.plan.Timeline
---@param costs ms.plan.Costs
---@param add fun(start: number, finish: number, bytes: number)
local function bytes_in_use(timeline, costs, add)
  local rank, most, times = timeline.rank, 0, costs:sequence(timeline.rank.ops, 1)
  local in_pipeline, part = #rank.summary.frame_bytes > 0, -1 -- with one microbatch, all ops run before the loop
  for _, held in ipairs(timeline.held) do
    most = math.max(most, held)
  end
  for _, op in ipairs(rank.ops) do
    part = math.max(part, op.part)
  end
  for s, span in ipairs(timeline.spans) do
    if in_pipeline then -- all but the frames of microbatches that are not in flight
      add(span.start, span.finish, rank.bytes - most + timeline.held[s])
    elseif span.microbatch and rank.summary.microbatches <= MOST_POINTS // 8 then
      local time = span.start
      for i, op in ipairs(rank.ops) do
        if op.part == part and op.backward == (span.kind == "backward") then
          local finish = math.min(time + times[i], span.finish)
          add(time, finish, rank.bytes - rank.summary.arena_bytes + op.in_use)
          time = finish
        end
      end
    else
      add(span.start, span.finish, rank.bytes - (span.microbatch and 0 or rank.summary.arena_bytes))
    end
  end
end

---@param timeline ms.plan.Timeline
---@param costs ms.plan.Costs
---@param seconds number
---@param y_of fun(bytes: number): number
---@return string path through the most in use at each of a fixed number of moments
local function memory_line(timeline, costs, seconds, y_of)
  local peaks, steps, level = {}, {}, nil
  bytes_in_use(timeline, costs, function(start, finish, bytes)
    for i = math.floor(start / seconds * MOST_POINTS), math.floor(finish / seconds * MOST_POINTS) do
      peaks[i] = math.max(peaks[i] or 0, bytes)
    end
  end)
  for i = 0, MOST_POINTS - 1 do
    if peaks[i] and peaks[i] ~= level then
      local format = level and "H%.1fV%.1f" or "M%.1f %.1f"
      steps[#steps + 1], level = format:format(LEFT + PLOT * i / MOST_POINTS, y_of(peaks[i])), peaks[i]
    end
  end
  return ("%sH%d"):format(table.concat(steps), LEFT + PLOT)
end

---A line for each pipeline rank, from the first in blue to the last in orange.
---@param timelines ms.plan.Timeline[]
---@param result ms.plan.Result
---@return string
function charts.memory(timelines, result)
  local hardware, body, height, seconds = result.hardware, {}, 220, result.step_ms / 1000
  local room, costs = hardware.memory - hardware.reserved, Costs.new(hardware, result.layout)
  local top = 1.05 * math.max(result.peak_bytes, room < 3 * result.peak_bytes and room or 0)
  local function y_of(bytes)
    return TOP + height * (1 - bytes / top)
  end
  local function colour_of(r)
    local share = (r - 1) / math.max(#timelines - 1, 1)
    return ("#%02x%02x%02x"):format(47 + 170 * share // 1, 111 + 8 * share // 1, 189 - 170 * share // 1)
  end
  time_axis(body, seconds, TOP + height)
  local tick = 2 ^ math.floor(math.log(top / 3, 2))
  for bytes = 0, top, tick do
    body[#body + 1] = ('<path d="M%d %.1fh%d" stroke="#ddd"/>'):format(LEFT, y_of(bytes), PLOT)
    body[#body + 1] = label(LEFT - 8, y_of(bytes) + 4, core.bytes_text(bytes), "end")
  end
  for r = #timelines, 1, -1 do
    local line = memory_line(timelines[r], costs, seconds, y_of)
    body[#body + 1] = ('<path fill="none" stroke="%s" stroke-width="1.3" d="%s"/>'):format(colour_of(r), line)
  end
  local entries = { { "stage 0", colour_of(1) } }
  if #timelines > 1 then
    entries[2] = { "stage " .. #timelines - 1, colour_of(#timelines) }
  end
  if room > 0 and room <= top then
    body[#body + 1] = ('<path d="M%d %.1fh%d" stroke="#c43c39" stroke-dasharray="6 4"/>'):format(LEFT, y_of(room), PLOT)
    entries[#entries + 1] = { "available", "#c43c39" }
  end
  legend(body, entries)
  return svg(TOP + height + BOTTOM, "Memory in use over the step", body)
end

return charts
