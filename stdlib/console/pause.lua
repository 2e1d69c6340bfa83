-- A prompt inside a script, between two steps. What is done there leaves no trace in the run unless it is meant to.
local Locals = require "moonshard.console.locals"
local Session = require "moonshard.console.session"
local boundary = require "moonshard.engine.boundary"
local check = require "moonshard.check"
local core = require "moonshard.core"
local ms = require "moonshard"
local process = require("moonshard.mesh").process
local revision = require "moonshard.console.revision"
local streams = require "moonshard.streams"

local own_print = _G.print

---@class ms.console.Local
---@field level integer of its frame, for a function that the caller of `script_locals` calls
---@field index integer
---@field value any as the script has it

---The locals of the script's functions that are waiting for this step. Inner ones hide outer ones.
---@return table<string, ms.console.Local>
local function script_locals()
  local found, level = {}, 2
  while debug.getinfo(level, "S") do
    local frame, own = debug.getinfo(level, "S"), {}
    for index = 1, frame.what ~= "C" and not frame.source:find "^@stdlib/" and math.maxinteger or 0 do
      local name, value = debug.getlocal(level, index)
      if not name then
        break
      end
      own[name] = { level = level, index = index, value = value }
    end
    for name, variable in pairs(own) do
      found[name] = found[name] or variable
    end
    level = level + 1
  end
  return found
end

---@param value any
local function is_closable(value)
  return rawget(debug.getmetatable(value) or {}, "__close") ~= nil
end

---Joins the cells of locals to the functions that have captured those, so that they see an assignment at once.
---@param variables table<string, ms.console.Local>
---@param cells table<string, function>
---@param functions function[]
local function share(variables, cells, functions)
  local marker = {}
  for _, f in ipairs(functions) do
    for i = 1, debug.getinfo(f, "u").nups do
      local name = debug.getupvalue(f, i)
      local variable = cells[name] and variables[name]
      if variable and not is_closable(variable.value) then
        debug.setlocal(variable.level, variable.index, marker) -- since another variable may have the same name
        local is_same = rawequal(select(2, debug.getupvalue(f, i)), marker)
        debug.setlocal(variable.level, variable.index, variable.value)
        if is_same then
          debug.upvaluejoin(cells[name], 1, f, i)
        end
      end
    end
  end
end

---@param variables table<string, ms.console.Local>
---@param cells table<string, function>
local function write_back(variables, cells)
  for name, variable in pairs(variables) do
    local changed = cells[name] and not rawequal(cells[name](), variable.value)
    if changed and is_closable(variable.value) and not is_closable(cells[name]()) then -- closing would fail
      core.notice(("the script's '%s' may be a <close> variable, so it keeps its value"):format(name))
    elseif changed then
      debug.setlocal(variable.level, variable.index, cells[name]())
    end
  end
end

---Sets fields of a table until the result is closed. One that an entry has changed since stays so.
---@param target table
---@param fields table
---@return table guard
local function lend(target, fields)
  local before = {}
  for name, value in pairs(fields) do
    before[name] = rawget(target, name)
    rawset(target, name, value)
  end
  return setmetatable({}, {
    __close = function()
      for name, value in pairs(fields) do
        if rawequal(rawget(target, name), value) then
          rawset(target, name, before[name])
        end
      end
    end,
  })
end

---@param trainer ms.Trainer
---@param text string
local function log(trainer, text)
  for line in (process.rank == 0 and text or ""):gmatch "[^\r\n]+" do
    core.write(("[step %s] %s\n"):format(trainer.steps, (line:gsub("[\0-\8\11-\31\127]", "?"))))
  end
end

---@param session ms.console.Session
---@param globals table what every prompt has
---@return fun(trainer: ms.Trainer) at_boundary
return function(session, globals)
  local link, counted, steps_left = session.link, nil, 0
  local commands = {
    detach = globals.detach,
    resume = function()
      session.wish = Session.RESUME
    end,
    step = check.entry(function(count)
      session.wish = check.argument("step", "the count", count or 1, { "integer", min = 1, below = Session.RESUME })
    end),
  }

  ---@param trainer ms.Trainer
  ---@return integer wish
  local function converse(trainer)
    local lent = { trainer = trainer, ms = ms, help = globals.help }
    for name in pairs(lent) do
      lent[name] = rawget(_G, name) == nil and lent[name] or nil
    end
    lent.print = _G.print == own_print and globals.print or nil
    local _ <close> = lend(_G, lent)

    local wish = Session.STAY
    while wish == Session.STAY do
      local variables, cells = script_locals(), {}
      session.outer = {}
      for name, variable in pairs(variables) do
        cells[name] = not commands[name] and Locals.cell(variable.value) or nil
        session.outer[name] = cells[name]
      end
      for name, command in pairs(commands) do
        session.outer[name] = Locals.cell(command)
      end
      local entry = session:next(("step %s"):format(trainer.steps))
      if not entry then
        return Session.DETACH
      end
      log(trainer, "> " .. entry:gsub("\n", "\n>> "))
      local before, model = revision.before(trainer, variables), trainer.options.model
      share(variables, cells, before.functions)
      wish = session:run(entry)
      write_back(variables, cells)
      revision.review(trainer, before, model)
    end
    return wish
  end

  return function(trainer)
    if boundary.paused then -- a step that an entry takes
      return
    end
    steps_left = trainer == counted and steps_left - 1 or steps_left
    if not link.wanted(trainer == counted and steps_left == 0) then
      return
    end
    boundary.paused, counted = trainer, nil
    local since, drawn = core.time(), streams.save()
    log(trainer, "paused")
    local wish = converse(trainer)
    streams.restore(drawn)
    log(trainer, ("resumed after %.1f s"):format(core.time() - since))
    boundary.paused, session.outer = nil, {}
    if wish == Session.DETACH then
      link.dismiss()
    elseif wish < Session.RESUME then
      counted, steps_left = trainer, wish
    end
    link.resume(wish == Session.RESUME)
  end
end
