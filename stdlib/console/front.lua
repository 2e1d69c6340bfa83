-- The front end: reads entries from a terminal or a pipe, and shows what the ranks answer.
local Merge = require "moonshard.console.merge"
local core = require "moonshard.core"
local syntax = require "moonshard.console.syntax"

-- How long, in seconds, and how many items of output wait for the other ranks to write the same.
local TERMINAL_PATIENCE, PIPE_PATIENCE, MOST_WAITING = 0.5, 10, 20000
local MOST_LISTED = 300 -- completions
local SIGNAL_CODES = { interrupt = 130, leave = 131, terminate = 143 }

---The program's side: bindings/cli/terminal.c.
---@class ms.console.Terminal
---@field read fun(prompt: string, complete: function): string, string?
---@field receive fun(seconds: number?): string, string, integer
---@field send fun(kind: string, text: string?)
---@field columns fun(): integer
---@field interactive boolean
---@field owns_job boolean this process started it
---@field path string of the socket
---@field version string
---@field longest integer bytes in a message

---@class ms.console.Front
---@field terminal ms.console.Terminal
---@field merge? ms.console.Merge once the job has answered
---@field state "busy"|"ready"|"resumed"
---@field label string before the prompt
---@field input string what a pipe has given, from `at` on not yet used
---@field at integer
---@field code integer
---@field interrupts integer since the latest entry was sent
---@field fate? "lives"|"ends"|"lost"|"unwanted" the job's, once the conversation is over
local Front = {}
Front.__index = Front

---@param to_stderr boolean
---@param text string
local function write(to_stderr, text)
  local stream = to_stderr and io.stderr or io.stdout
  if not (stream:write(text) and stream:flush()) and not to_stderr then
    error("some of the output could not be written", 0)
  end
end

---Advice, which only a person needs.
---@param format string
---@param ... any
function Front:hint(format, ...)
  if self.terminal.interactive then
    io.stderr:write(format:format(...), "\n")
  end
end

function Front:end_output()
  if self.merge and self.merge:finish() and not self.terminal.interactive then
    self.code = math.max(self.code, 1)
  end
  if self.merge and self.terminal.interactive then
    self.merge:end_line()
  end
end

---@param fate "lives"|"ends"|"lost"|"unwanted"
---@param complaint? string
function Front:part(fate, complaint)
  self:end_output()
  self.fate = fate
  if complaint then
    self.code = math.max(self.code, 1)
    write(true, "moonshard: " .. complaint .. "\n")
  end
  if fate == "lives" and self.merge then
    self:hint("The job is still running. To come back: moonshard attach %s", self.terminal.path)
  end
end

---@param text string
function Front:greet(text)
  local size, role = text:match "^(%d+) (%a+)$"
  local terminal = self.terminal
  self.merge = Merge.new(math.tointeger(size) --[[@as integer]], write)
  local ranks = size == "1" and "1 rank" or size .. " ranks"
  self:hint("Moonshard %s on %s. The module is 'ms'; try help().", terminal.version, ranks)
  if terminal.owns_job then
    self:hint("Ctrl-D ends the job. If this terminal drops: moonshard attach %s", terminal.path)
  elseif role == "script" then
    self:hint "The job is paused: see 'trainer'. step(n) and resume() continue it; so does Ctrl-D, which detaches."
  else
    self:hint "Ctrl-D detaches, and os.exit() ends the job."
  end
end

---@param signal "interrupt"|"leave"|"terminate"
function Front:on_signal(signal)
  local terminal = self.terminal
  if signal ~= "interrupt" or not terminal.interactive or not self.merge then
    self.code = SIGNAL_CODES[signal]
  end
  local can_interrupt = self.merge and (terminal.interactive or self.interrupts == 0 and self.state == "busy")
  if signal == "interrupt" and can_interrupt then
    self.interrupts = self.interrupts + 1
    terminal.send "interrupt"
    self:hint(self.interrupts == 3 and " Waiting for a step or a call to end. Ctrl-\\ detaches." or "")
  else
    self:part(terminal.owns_job and not (signal == "leave" and terminal.interactive) and "unwanted" or "lives")
  end
end

---Deals with the next message or signal.
---@param seconds? number
---@return string kind
---@return string text
function Front:listen(seconds)
  local kind, text, rank = self.terminal.receive(seconds)
  if SIGNAL_CODES[kind] then
    self:on_signal(kind)
  elseif kind == "hello" then
    self:greet(text)
  elseif kind == "ready" or kind == "resumed" then
    self:end_output()
    self.state, self.label = kind, text
  elseif kind == "goodbye" then
    self:part("lives", text ~= "" and text or nil)
  elseif kind == "ended" then
    self:part "ends"
    if not self.terminal.owns_job then
      self:hint "The job has ended."
    end
  elseif kind == "lost" then
    self:part("lost", not self.terminal.owns_job and "the job has ended, or has disconnected this prompt" or nil)
  elseif kind ~= "timeout" and kind ~= "complete" then
    self.merge:add(kind, text, rank)
  end
  return kind, text
end

---Shows output while the job is busy. At a terminal, that includes a resumed script.
function Front:await()
  local patience = self.terminal.interactive and TERMINAL_PATIENCE or PIPE_PATIENCE
  local due, told ---@type number?, boolean?
  while not self.fate and (self.state == "busy" or self.state == "resumed" and self.terminal.interactive) do
    due = due or core.time() + patience
    local kind = self:listen(due - core.time())
    if self.merge and (core.time() >= due or self.merge.waiting > MOST_WAITING) then
      self.merge:flush()
      due = nil
    elseif core.time() >= due then
      due, told = nil, told or self:hint "Waiting for the job to reach its next step." or true
    elseif self.merge and self.merge.waiting == 0 and kind ~= "stdout" and kind ~= "stderr" then -- or part of a line
      due = nil
    end
  end
end

---@param names string[]
function Front:list(names)
  local widest, lines = 0, { "" }
  for _, name in ipairs(names) do
    widest = math.max(widest, #name + 2)
  end
  local columns = math.max(1, self.terminal.columns() // widest)
  for i = 1, math.min(#names, MOST_LISTED) do
    local row = (i - 1) // columns + 2
    lines[row] = (lines[row] or "") .. names[i] .. (" "):rep(widest - #names[i])
  end
  write(false, table.concat(lines, "\n") .. (#names > MOST_LISTED and "\n...\n" or "\n"))
end

---@param line string up to the cursor
---@return string insertion
---@return boolean? listed
function Front:complete(line)
  if line:find "^%s*$" then
    return "  "
  end
  self.terminal.send("complete", line)
  local kind, text
  repeat
    kind, text = self:listen()
  until kind == "complete" or self.fate
  local names, common, typed = {}, nil, #line:match "[%w_]*$"
  for name in (self.fate and "" or text):gmatch "[^\n]+" do
    names[#names + 1], common = name, common or name
    while name:sub(1, #common) ~= common do
      common = common:sub(1, -2)
    end
  end
  if #names > 1 and #common == typed then
    self:list(names)
    return "", true
  end
  return (common or ""):sub(typed + 1)
end

---@param prompt string
---@return string? line nil at the end of the input, or of the conversation
---@return boolean? cancelled by Ctrl-C
function Front:read_line(prompt)
  while not self.fate do
    local line, ending, after = self.input:match("^([^\r\n]*)(\r?\n?)()", self.at)
    if ending:find "\n" or after <= #self.input then
      self.at = after
      return (line:gsub("^\u{FEFF}", ""))
    end
    local event, text = self.terminal.read(prompt, function(typed)
      return self:complete(typed)
    end)
    self.input, self.at = self.input:sub(self.at) .. (text or ""), 1
    if not text and self.terminal.interactive then
      io.stderr:write "\n"
    end
    if event == "message" then
      self:listen()
    elseif event == "interrupt" and self.terminal.interactive then
      return nil, true
    elseif event == "unreadable" then
      self:part("unwanted", "the input cannot be read")
    elseif event ~= "input" then
      self:on_signal(event)
    elseif not text and self.input == "" then
      return nil
    elseif not text then
      self.input = self.input .. "\n"
    end
  end
end

---@return string? entry
function Front:read_entry()
  local entry
  while true do
    local line, cancelled = self:read_line(self.label .. (entry and ">> " or "> "))
    if line then
      entry = entry and entry .. "\n" .. line or line:find "%S" and line
      if entry and not select(3, syntax.block((syntax.split(entry)))) then
        return entry
      end
    elseif cancelled then
      entry = nil
    else
      if entry and not self.fate then
        self.merge:add("notice", "stdin: the input ended in the middle of an entry\n", 0)
        self.code = self.terminal.interactive and self.code or 1
      end
      return nil
    end
  end
end

---@param kind "entry"|"interrupt"|"quit"
---@param text? string
function Front:request(kind, text)
  self.terminal.send(kind, text)
  self.state, self.interrupts = "busy", 0
  self:await()
end

---@param terminal ms.console.Terminal
---@return string fate of the job
---@return integer code to exit with, unless the job's is worse
return function(terminal)
  local self = { terminal = terminal, state = "busy", label = "", input = "", at = 1, code = 0, interrupts = 0 }
  setmetatable(self, Front)
  self:await()
  while not self.fate do
    local entry = self.code ~= SIGNAL_CODES.interrupt and self:read_entry()
    if entry and self.state == "resumed" then
      self:request "interrupt"
    end
    if entry and #entry > terminal.longest then
      self.merge:add("failure", ("an entry may have %d bytes; use dofile for more\n"):format(terminal.longest), 0)
      self:end_output()
    elseif entry and self.fate then
      self:part(self.fate, "the job did not pause again, so the rest of the input has not run")
    elseif entry then
      self:request("entry", entry)
    elseif not self.fate and terminal.owns_job then
      self:request "quit"
    elseif not self.fate then
      self:part "lives"
    end
  end
  return self.fate, self.code
end
