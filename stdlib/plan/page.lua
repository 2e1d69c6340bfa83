-- A plan as one HTML page, with no scripts and nothing to fetch.
local charts = require "moonshard.plan.charts"
local printable = require "moonshard.data.printable"
local text = require "moonshard.plan.text"
local timeline_of = require "moonshard.plan.timeline"

local page = { START = '<!doctype html>\n<meta name="generator" content="moonshard plan">\n' }

local HEAD = [[
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1080px; margin: 2em auto; }
body { padding: 0 1em; overflow-wrap: anywhere; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.8em; } p { margin: 0.3em 0; }
svg { width: 100%; } div { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 10px; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e4e4; }
th, .number { white-space: nowrap; } .number { text-align: right; }
meter { width: 140px; } span { white-space: nowrap; }
</style>
]]

local CLOSE_UP = 40 -- passes on the first rank
local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;" }

---@param tag string
---@param words string any text
---@param class? string
---@return string
local function element(tag, words, class)
  local escaped = printable(words):gsub('[&<>"]', ENTITIES)
  escaped = escaped:gsub("%-%-%l[%l%-]*", "<span>%0</span>") -- a flag is not broken at its hyphens
  return ("<%s%s>%s</%s>"):format(tag, class and (' class="%s"'):format(class) or "", escaped, tag)
end

---@param rows ms.plan.Table
---@param bars? number[] from 0 to 1, before each row after the heading
---@return string
local function tabulate(rows, bars)
  local lines = {}
  for r, row in ipairs(rows) do
    local cells = { bars and (r == 1 and "<th></th>" or ('<td><meter value="%.4f"></meter></td>'):format(bars[r - 1])) }
    for c, cell in ipairs(row) do
      cells[#cells + 1] = element(r == 1 and "th" or "td", cell, rows.numbers[c] and "number" or nil)
    end
    lines[r] = ("<tr>%s</tr>"):format(table.concat(cells))
  end
  return ("<div><table>\n%s\n</table></div>"):format(table.concat(lines, "\n"))
end

---@param timeline ms.plan.Timeline
---@return number? seconds after which it has made a few passes, if it makes many more
local function close_up(timeline)
  local passes, seconds = 0, nil
  for _, span in ipairs(timeline.spans) do
    passes = passes + (span.microbatch and 1 or 0)
    if passes == CLOSE_UP and not seconds then
      seconds = span.finish
    end
  end
  return passes > 3 * CLOSE_UP and seconds or nil
end

---The script's own layout comes first.
---@param result ms.plan.Result
---@return string
local function compare(result)
  local plans, bars, slowest = { result, table.unpack(result.search and result.search.layouts or {}) }, {}, 0
  for _, plan in ipairs(plans) do
    slowest = math.max(slowest, plan.step_ms)
  end
  for i, plan in ipairs(plans) do
    bars[i] = plan.step_ms / slowest
  end
  local rows = text.layouts(plans)
  rows[2][5] = ("as given%s: %s"):format(result.fits and "" or ", which does not fit", rows[2][5])
  return tabulate(rows, bars)
end

---@param result ms.plan.Result
---@param tracks ms.plan.Track[]
---@return string
function page.render(result, tracks)
  local title, traffic = "Plan for " .. result.script, text.traffic(result)
  local parts = { page.START .. HEAD .. element("title", title):gsub("</?span>", ""), element("h1", title) }
  local function add(...)
    table.move({ ... }, 1, select("#", ...), #parts + 1, parts)
  end
  for _, lines in ipairs { text.summary(result, result.hardware), text.notes(result, result.hardware) } do
    for _, line in ipairs(lines) do
      add(element("p", line))
    end
  end
  local timelines = {}
  for r, track in ipairs(tracks) do
    timelines[r] = timeline_of(track, r - 1, result.use == "step")
  end
  local caption = "Numbers are microbatches, and gaps are waiting. A rank's chunks take turns in two shades. "
    .. "What it receives is drawn below its passes."
  add(element("h2", "Schedule"), charts.schedule(timelines, result.step_ms / 1000), element("p", caption))
  local seconds = close_up(timelines[1])
  if seconds then
    seconds = math.max(seconds, close_up(timelines[#timelines]) or 0)
    add(element("h2", "The start of the schedule"), charts.schedule(timelines, seconds))
  end
  caption = "Memory in use during a step. A rank allocates its total once, and keeps it."
  add(element("h2", "Memory"), charts.memory(timelines, result), element("p", caption))
  add(tabulate(text.memory(result)))
  caption = text.search(result) or "Add --search to compare it with the fastest layouts that fit."
  add(element("h2", "Layouts"), element("p", caption), compare(result))
  if traffic[2] then
    add(element("h2", "Traffic of one rank in a step"), tabulate(traffic))
  end
  return table.concat(parts, "\n") .. "\n"
end

return page
