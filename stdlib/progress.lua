-- How far long work has come: one bar on a terminal, and elsewhere the times at which a line for the log is due. The
-- library draws nothing. The program attaches its terminal (bindings/cli/bar.c), and only on rank 0.
local core = require "moonshard.core"

local progress = {}

local REDRAW_SECONDS = 0.1
local WINDOW_SECONDS = 30 -- the rate is that of the last one to two of these

local draw ---@type fun(state: string)?
local open = {} ---@type ms.progress.Task[] the last one has the bar
local drawn ---@type ms.progress.Task?
local drawn_at = -math.huge

---@param host fun(state: string) takes the title, percent, amount, rate and time left with tabs between them, or ""
function progress.attach(host)
  draw = host
end

---@param seconds number
---@return string such as "1:02:03"
function progress.clock(seconds)
  return ("%.0f:%02.0f:%02.0f"):format(seconds // 3600, seconds // 60 % 60, seconds // 1 % 60)
end

---@class ms.progress.Work
---@field title string
---@field unit string "bytes", or a plural such as "steps"
---@field total? integer
---@field done? integer before this start
---@field log_seconds? number between lines for the log

---@class ms.progress.Task
---@field private work ms.progress.Work
---@field private done integer
---@field private older { time: number, done: integer } where the rate is measured from
---@field private newer { time: number, done: integer }
---@field private logged_at number
local Task = {}
Task.__index = Task

---@return number units in a second
function Task:rate()
  return math.max(self.done - self.older.done, 0) / math.max(core.time() - self.older.time, 1e-9)
end

---@param rate number
---@param unit string
---@return string
local function rate_text(rate, unit)
  if unit == "bytes" then
    return core.bytes_text(rate // 1) .. "/s"
  elseif rate < 1 then
    return ("%.1f s/%s"):format(1 / rate, unit:sub(1, -2))
  end
  return (rate < 100 and "%.1f %s/s" or "%.0f %s/s"):format(rate, unit)
end

---@package
---@return string
function Task:state()
  local done, total, unit, rate = self.done, self.work.total, self.work.unit, self:rate()
  local number = unit == "bytes" and core.bytes_text or tostring
  local fields = { self.work.title:sub(1, 200):gsub("\t", " "), "", number(done), "", "" }
  if total then
    fields[2] = ("%.0f"):format(100.0 * done // math.max(total, done, 1))
    fields[3] = ("%s/%s"):format(fields[3], number(total))
  end
  if unit ~= "bytes" then
    fields[3] = ("%s %s"):format(fields[3], unit)
  end
  if rate > 0 then
    fields[4] = rate_text(rate, unit)
    fields[5] = total and progress.clock(math.max(total - done, 0) / rate) .. " left" or ""
  end
  return table.concat(fields, "\t")
end

local function redraw()
  if draw then
    drawn, drawn_at = open[#open], core.time()
    draw(drawn and drawn:state() or "")
  end
end

---@param done integer in all
---@return boolean logs whether a line for the log is due, which it never is beside a bar
function Task:update(done)
  local now = core.time()
  self.done = done
  if now - self.newer.time > WINDOW_SECONDS and done ~= self.newer.done then
    self.older, self.newer = self.newer, { time = now, done = done }
  end
  if now - drawn_at >= REDRAW_SECONDS then
    redraw()
  end
  if draw or now - self.logged_at < (self.work.log_seconds or math.huge) then
    return false
  end
  self.logged_at = now
  return true
end

---@param amount integer
function Task:advance(amount)
  self:update(self.done + amount)
end

function Task:__close()
  for i = #open, 1, -1 do
    if open[i] == self then
      table.remove(open, i)
    end
  end
  if drawn == self or not open[1] then
    redraw()
  end
end

---Work inside other work, such as a validation, has the bar until it ends.
---@param work ms.progress.Work
---@return ms.progress.Task task for <close>
function progress.start(work)
  local mark = { time = core.time(), done = work.done or 0 }
  local task = setmetatable({ work = work, done = mark.done, older = mark, newer = mark, logged_at = mark.time }, Task)
  open[#open + 1] = task
  if #open == 1 then
    redraw()
  end
  return task
end

return progress
