-- The Lua values that one call of a model may have read, so that a change in them does not go unseen.
local Snapshot = require "moonshard.snapshot"
local streams = require "moonshard.streams"

local FALSE_ALARMS = 3 -- from a field that the model's code never names, until it counts as unread

---@class ms.Reads
---@field globals { env: table, name: any }[] that the latest call read
---@field private snapshot ms.Snapshot
---@field private drawn? ms.Streams before the first call
---@field private unread table<any, table<any, boolean>> slots, by holder and key
---@field private alarms table<string, integer> by name
local Reads = {}
Reads.__index = Reads

local real_env = setmetatable({}, { __mode = "k" }) -- by stand-in, for a model that runs another Trainer

---@return ms.Reads
function Reads.new()
  return setmetatable({ unread = setmetatable({}, { __mode = "k" }), alarms = {} }, Reads)
end

---@private
---@param slot ms.Slot
function Reads:ignore(slot)
  self.unread[slot.holder] = self.unread[slot.holder] or {}
  self.unread[slot.holder][slot.key] = true
end

---Until the result is closed, the snapshot's functions have a stand-in for _ENV, which adds each global that they read.
---@param snapshot ms.Snapshot
---@param globals { env: table, name: any }[] gets those too
---@return table guard
local function watch_globals(snapshot, globals)
  local replaced, stand_ins, done, watching = {}, {}, 0, true
  local cover

  local function stand_in_for(env)
    local real, known = real_env[env] or env, {}
    local stand_in = setmetatable({}, {
      __index = function(_, name)
        if watching and not known[name] then
          known[name], globals[#globals + 1] = true, { env = real, name = name }
          snapshot:add(real, name, tostring(name))
          cover()
        end
        return env[name]
      end,
      __newindex = function(_, name, value) -- one that is written first is the model's own scratch space
        known[name], env[name] = true, value
      end,
    })
    real_env[stand_in], stand_ins[env], stand_ins[stand_in] = real, stand_in, stand_in
    return stand_in
  end

  function cover()
    while snapshot.functions[done + 1] do
      done = done + 1
      local f = snapshot.functions[done]
      for i = 1, debug.getinfo(f, "u").nups do
        local name, env = debug.getupvalue(f, i)
        if name == "_ENV" and type(env) == "table" and stand_ins[env] ~= env then -- closures may share an upvalue
          replaced[#replaced + 1] = { f, i, env }
          debug.setupvalue(f, i, stand_ins[env] or stand_in_for(env))
        end
      end
    end
  end

  cover()
  return setmetatable({}, {
    __close = function()
      watching = false
      for _, upvalue in ipairs(replaced) do
        debug.setupvalue(table.unpack(upvalue))
      end
    end,
  })
end

---Calls `build`, which calls the model. Each later call draws the first one's random numbers, and shifts no stream.
---@generic T
---@param model function
---@param build fun(): T
---@return T
function Reads:during(model, build)
  local _ <close> = self.drawn and streams.replay(self.drawn)
  self.drawn = self.drawn or streams.save()
  local words, globals, root = {}, {}, { model }
  local before = Snapshot.new(words, self.unread)
  before:add(root, 1, "the model")
  local result
  do
    local _ <close> = watch_globals(before, globals)
    result = build()
  end
  for _, slot in ipairs(before:changes() or {}) do
    if slot.value ~= nil then -- the model changes it itself, and does more than give it a default
      self:ignore(slot)
    end
  end
  self.globals, self.snapshot = globals, Snapshot.new(words, self.unread)
  self.snapshot:add(root, 1, "the model")
  for _, global in ipairs(globals) do
    self.snapshot:add(global.env, global.name, tostring(global.name))
  end
  return result
end

---@return ms.Slot[]? changes since the latest call
function Reads:changes()
  return self.snapshot:changes()
end

---Those changes left the graph as it was.
---@param changes ms.Slot[]
function Reads:dismiss(changes)
  local counted = {}
  for _, slot in ipairs(changes) do
    local guess = slot.guess
    if guess and not counted[guess] then
      counted[guess], self.alarms[guess.name] = true, (self.alarms[guess.name] or 0) + 1
      if self.alarms[guess.name] >= FALSE_ALARMS then
        self:ignore(guess)
      end
    end
  end
end

---Reads for a trial call, which leaves these as they are.
---@return ms.Reads
function Reads:copy()
  return setmetatable({ unread = self.unread, alarms = self.alarms, drawn = self.drawn }, Reads)
end

return Reads
