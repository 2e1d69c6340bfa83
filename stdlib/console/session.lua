-- Runs entries, on every rank together.
local Locals = require "moonshard.console.locals"
local advice = require "moonshard.advice"
local boundary = require "moonshard.engine.boundary"
local complete = require "moonshard.console.complete"
local core = require "moonshard.core"
local guard = require "moonshard.console.guard"
local process = require("moonshard.mesh").process
local show = require "moonshard.console.show"
local streams = require "moonshard.streams"
local syntax = require "moonshard.console.syntax"

---The program's side of the socket: bindings/cli/console.c.
---@class ms.console.Link
---@field wanted fun(due: boolean): boolean
---@field next fun(label: string, complete: function): string?
---@field begin fun()
---@field emit fun(kind: string, text: string)
---@field finish fun(failure: string?, ...: integer): integer|false, integer, integer, integer
---@field resume fun(stays: boolean)
---@field dismiss fun()
---@field built_in fun(name: string): string?, string?

---@class ms.console.Session
---@field link ms.console.Link
---@field locals ms.console.Locals
---@field outer table<string, function> the cells of other names in scope, which the prompt's own locals hide
---@field wish integer what the entry asks for: that many steps, or one of the following
local Session = { STAY = 0, RESUME = math.maxinteger - 1, DETACH = math.maxinteger }
Session.__index = Session

---@param link ms.console.Link
---@return ms.console.Session
function Session.new(link)
  return setmetatable({ link = link, locals = Locals.new(), outer = {}, wish = Session.STAY }, Session)
end

---Like `print`, but the front end gets each call in one piece, to compare with the other ranks'.
---@param ... any
function Session:print(...)
  local texts = table.pack(...)
  for i = 1, texts.n do
    texts[i] = tostring(texts[i])
  end
  self.link.emit("print", table.concat(texts, "\t") .. "\n")
end

---@param label string goes before the prompt
---@return string? entry nil if there are no more
function Session:next(label)
  return self.link.next(label, function(line)
    local cells = {}
    for _, known in ipairs { self.outer, self.locals.cells } do
      for name, cell in pairs(known) do
        cells[name] = cell
      end
    end
    return complete(line, cells)
  end)
end

---Calls `body` as an entry. Every rank calls this, and has returned to the prompt when it returns.
---@param body function
---@param uneven? boolean only some ranks will do anything
---@return integer wish the largest of any rank's
function Session:perform(body, uneven)
  self.wish, boundary.entries = Session.STAY, boundary.entries + 1
  local before = streams.save()
  self.link.begin()
  local ran, failure = pcall(body)
  if not ran then
    failure = tostring(failure)
    self.link.emit("failure", failure .. "\n")
  end
  local drew = streams.have_moved(before)
  local exit_code, wish, any_failed, any_drew =
    self.link.finish(failure, ran and self.wish or Session.STAY, ran and 0 or 1, drew and 1 or 0)
  if exit_code then
    os.exit(exit_code)
  elseif any_drew == 1 and (uneven or any_failed == 1) then -- the ranks would go on to make different batches
    streams.leap(before)
  end
  return wish
end

---@param raised any
---@return string message that starts with the line of the entry or script
local function message_of(raised)
  local message, line = raised, core.origin()
  if type(raised) ~= "string" then
    message = show(raised):gsub("%z.-%z", "local"):sub(1, -2)
  end
  message = advice.add_to(message)
  if line ~= "" and (message:find "^stdlib/" or not message:find "^[^\n]-:%d+:") then
    message = line .. ": " .. message
  end
  return os.getenv "MOONSHARD_TRACEBACK" and debug.traceback(message, 3) or message
end

---Runs a block among the lasting locals, and gives its values as text.
---@param block string
---@param chunk_name string
---@param ... any
---@return string
function Session:call(block, chunk_name, ...)
  local f = self.locals:compile(block, chunk_name, self.outer)
  local undo_slips = guard(function(text)
    self.link.emit("stderr", text)
  end)
  local function describe(raised)
    undo_slips()
    self.locals:rescue(f, block)
    return (message_of(raised))
  end
  local function values(ran, ...)
    undo_slips()
    return ran and show(...) or error(..., 0)
  end
  return values(xpcall(f, describe, ...))
end

---@param entry string
---@return integer wish
function Session:run(entry)
  local code, choice = syntax.split(entry)
  return self:perform(function()
    local block, problem = syntax.block(code)
    local chosen = { [process.rank] = true } ---@type table?
    if block and choice then
      chosen, problem = syntax.ranks(choice, process.size)
    end
    if not (block and chosen) then
      error(problem, 0)
    elseif chosen[process.rank] then
      self.link.emit("values", self:call(block, "=stdin"))
    end
  end, choice ~= nil)
end

return Session
