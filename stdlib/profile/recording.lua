-- One rank's profile events, summed by op and by line, and the first of them as a trace.
local json = require "moonshard.json"
local printable = require "moonshard.data.printable"

local EVENT = "=di4i4" -- ms_profile_event
local START, REDUCE, PROGRESS = -1, -4, -8
local OTHERS = {
  [-2] = "(handshake)",
  [-3] = "(feeds)",
  [REDUCE] = "(gradient reduction)",
  [-5] = "(pipeline send)",
  [-6] = "(pipeline receive)",
  [-7] = "(optimizer)",
  [PROGRESS] = "(started calls)",
  [-9] = "(results)",
}
local SHORTEST_POLL = 2e-6 -- seconds; transports are polled after every op, and shorter polls only clutter a trace

---@class ms.profile.Row
---@field name string
---@field calls integer
---@field seconds number
---@field flops number
---@field bytes number

---@class ms.profile.Totals
---@field runs integer
---@field seconds number
---@field by_op table<string, ms.profile.Row>
---@field by_line table<string, ms.profile.Row>

---@class ms.profile.Recording
---@field first ms.profile.Totals of each program's first run, which also touches its memory for the first time
---@field later ms.profile.Totals
---@field events string[]
---@field private rank integer
---@field private began number
---@field private most_events integer
---@field private launches table<any, table> by job, then by event
local Recording = {}
Recording.__index = Recording

---@param rank integer
---@param began number the trace's time 0
---@param most_events integer
---@return ms.profile.Recording
function Recording.new(rank, began, most_events)
  return setmetatable({
    first = { runs = 0, seconds = 0, by_op = {}, by_line = {} },
    later = { runs = 0, seconds = 0, by_op = {}, by_line = {} },
    events = {},
    rank = rank,
    began = began,
    most_events = most_events,
    launches = setmetatable({}, { __mode = "k" }),
  }, Recording)
end

---@param op ms.OpCost
---@param ops ms.OpCost[]
---@return string
local function name_of(op, ops)
  local name = op.type
  if op.waits_for then
    name = ops[op.waits_for].type .. " wait"
  elseif op.starts then
    name = name .. " start"
  end
  if op.backward and not op.type:find "_grad$" then
    return name .. ", backward"
  end
  return name
end

---@param job any
---@return table launches by event
local function describe(job)
  local launches = {}
  for what, name in pairs(OTHERS) do
    launches[what] = { name = name, line = name, flops = 0, bytes = 0 }
  end
  local ops = job:costs()
  for i, op in ipairs(ops) do
    op.name = name_of(op, ops)
    -- A built-in model has one line in the script, so its scopes tell the rest. Layers add up.
    op.line = (op.origin or "?") .. (op.scope and " " .. op.scope:gsub("^(%a[%a_]*)%d+", "%1N") or "")
    launches[i - 1] = op
  end
  return launches
end

---@param rows table<string, ms.profile.Row>
---@param name string
---@param launch table
---@param seconds number
local function count(rows, name, launch, seconds)
  local row = rows[name] or { name = name, calls = 0, seconds = 0, flops = 0.0, bytes = 0.0 }
  row.calls, row.seconds = row.calls + 1, row.seconds + seconds
  row.flops, row.bytes, rows[name] = row.flops + launch.flops, row.bytes + launch.bytes, row
end

---@private
---@param launch table
---@param start number
---@param seconds number
---@param microbatch integer
function Recording:trace(launch, start, seconds, microbatch)
  launch.json = launch.json
    or ('"name":%s,"args":{"line":%s,"scope":%s'):format(
      json.encode(launch.name),
      json.encode(printable(launch.origin or "")),
      json.encode(printable(launch.scope or ""))
    )
  local format = '{"ph":"X","pid":%d,"tid":0,"ts":%.3f,"dur":%.3f,%s,"microbatch":%d}}'
  local from, to = (start - self.began) * 1e9 // 1, (start + seconds - self.began) * 1e9 // 1 -- so that none overlap
  table.insert(self.events, format:format(self.rank, from / 1e3, (to - from) / 1e3, launch.json, microbatch + 1))
end

---@param job any
---@param events string
function Recording:add(job, events)
  local totals = self.launches[job] and self.later or self.first
  self.launches[job] = self.launches[job] or describe(job)
  local launches, size, start = self.launches[job], EVENT:packsize(), 0
  totals.runs = totals.runs + 1
  for at = 1, #events, size do
    local time, what, microbatch = EVENT:unpack(events, at)
    if what ~= START then
      local launch, seconds = launches[what], time - start
      totals.seconds = totals.seconds + seconds
      count(totals.by_op, launch.name, launch, seconds)
      count(totals.by_line, launch.line, launch, seconds)
      local is_poll = what == REDUCE or what == PROGRESS
      if #self.events < self.most_events and (not is_poll or seconds > SHORTEST_POLL) then
        self:trace(launch, start, seconds, microbatch)
      end
    end
    start = time
  end
end

return Recording
