-- A running program that a test talks to, through pipes or on a pseudo-terminal.
local shell = require "tests.shell"
local t = require "tests.support"

local PATIENCE = 120 * (t.sanitized and 5 or 1) -- seconds that the program may live

local Process = {}
Process.__index = Process

local function quoted(words)
  local parts = {}
  for i, word in ipairs(words) do
    parts[i] = shell.quote(word)
  end
  return table.concat(parts, " ")
end

local function start(command)
  local fifo = t.path()
  assert(os.execute("mkfifo " .. shell.quote(fifo)))
  local wrapper = "exec timeout --foreground -s KILL %d sh -c %s >%s 2>&1"
  local line = wrapper:format(PATIENCE, shell.quote("echo $$; exec " .. command), shell.quote(fifo))
  local input = assert(io.popen(line, "w"))
  local output = assert(io.open(fifo))
  return setmetatable({ input = input, output = output, pid = output:read "l", seen = {}, bytes = {} }, Process)
end

-- Runs moonshard with these arguments. Its stdout and stderr are read as one.
function Process.piped(arguments)
  return start(quoted { t.program, table.unpack(arguments) })
end

-- Runs a line of the shell on a terminal of 300 columns.
function Process.shell(line, history)
  local folder = t.path():match "^(.*)/"
  local env = { "env", "TERM=vt100", "SHELL=/bin/sh", "MOONSHARD_HISTORY=" .. (history or ""), "TMPDIR=" .. folder }
  local command = "stty cols 300; " .. line
  return start(quoted(env) .. " " .. quoted { "script", "-qefc", command, "/dev/null" })
end

function Process.terminal(arguments, history)
  return Process.shell("exec " .. quoted { t.program, table.unpack(arguments) }, history)
end

function Process:type(keys)
  assert(self.input:write(keys))
  assert(self.input:flush())
end

-- Reads until the text since the last call ends in a match of the pattern. Returns that text, or the captures.
function Process:await(pattern)
  local from = #self.seen + 1
  repeat
    local byte = self.output:read(1)
    if not byte then
      error(("the output ended before %q:\n%s"):format(pattern, table.concat(self.seen):sub(-3000)), 2)
    end
    self.bytes[#self.bytes + 1] = byte
    self.seen[#self.seen + 1] = byte ~= "\r" and byte or nil
    local tail = table.concat(self.seen, "", math.max(from, #self.seen - 300))
    local found = { (from + 300 >= #self.seen and "\n" .. tail or tail):match(pattern .. "$") }
    if #found > 0 then
      return table.concat(self.seen, "", from), table.unpack(found)
    end
  until false
end

-- The output up to the next prompt, and that prompt.
function Process:prompt()
  local text, prompt = self:await "\n([step %d]*>?> )"
  return text:sub(1, -#prompt - 1), prompt
end

-- Types a line, and skips its echo.
function Process:start(line)
  self:type(line .. "\n")
  self:await ".\n"
end

function Process:enter(line)
  self:start(line)
  return self:prompt()
end

function Process:signal(name)
  assert(os.execute(("kill -%s %s"):format(name, self.pid)))
end

-- The exit code, all that was written, and the same with its carriage returns.
function Process:finish()
  local raw = table.concat(self.bytes) .. self.output:read "a"
  local text = raw:gsub("\r", "")
  local _, how, code = self.input:close()
  self.output:close()
  assert(not text:find "Sanitizer", text)
  return how == "exit" and code or 128 + code, text, raw
end

-- As when a connection drops: the terminal's other side goes away.
function Process:drop()
  os.execute("kill -KILL 2>/dev/null " .. self.pid)
  self:finish()
end

function Process:__close()
  if io.type(self.input) == "file" then
    self:drop()
  end
end

-- A prompt's job outlives its terminal, so a test that fails must kill it.
function Process:guard_job()
  local pid = self:enter("@0 io.open('/proc/self/stat'):read 'n'"):match "(%d+)\n"
  return setmetatable({ pid = pid }, {
    __close = function(_, failure)
      if failure then
        os.execute("kill -KILL " .. pid)
      end
    end,
  })
end

return Process
