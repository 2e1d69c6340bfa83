-- The ranks' side of the prompt. The program starts one of these, and front.lua is the other side.
local Session = require "moonshard.console.session"
local boundary = require "moonshard.engine.boundary"
local check = require "moonshard.check"
local ms = require "moonshard"
local pause = require "moonshard.console.pause"

local console = {}

---@param session ms.console.Session
---@return table<string, any>
local function globals_of(session)
  return {
    ms = ms,
    help = check.entry(function(...)
      return require "moonshard.help"(...)
    end),
    print = function(...)
      session:print(...)
    end,
    detach = function()
      session.wish = Session.DETACH
    end,
  }
end

---@param link ms.console.Link
---@param name string
---@return string block
---@return string chunk_name
local function read_script(link, name)
  local text, path = link.built_in(name)
  if not text then
    local file <close>, reason = io.open(name, "rb")
    text, path = file and file:read "a" or error("cannot open script " .. reason, 0), name
    text = text:gsub("^\u{FEFF}", ""):gsub("^#[^\n]*", "") -- as Lua's own loader does
  end
  local _, problem = load(text, "@" .. path, "t")
  return problem and error(problem, 0) or text, "@" .. path
end

---`moonshard repl`: runs entries until the front end or os.exit ends the job.
---@param link ms.console.Link
---@param words table<integer, string> a script, from 0, and its arguments
function console.serve(link, words)
  local session = Session.new(link)
  for name, value in pairs(globals_of(session)) do
    _G[name] = value
  end
  local wish = words[0] and session:perform(function()
    rawset(_G, "arg", words)
    local block, chunk_name = read_script(link, words[0])
    session:call(block, chunk_name, table.unpack(words))
  end)
  while true do
    if wish == Session.DETACH then
      link.dismiss()
    end
    local entry = session:next ""
    if not entry then
      return
    end
    wish = session:run(entry)
  end
end

---`moonshard run --listen`: lets a front end pause the script that runs next.
---@param link ms.console.Link
function console.listen(link)
  local session = Session.new(link)
  boundary.listener = pause(session, globals_of(session))
end

return console
