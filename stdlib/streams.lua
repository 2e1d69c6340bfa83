-- The state of the two random streams that scripts draw from: that of ms.randn and its kin, and math.random's.
local core = require "moonshard.core"
local ops = require "moonshard.ops"

local streams = {}

local random, randomseed = math.random, math.randomseed
local LEAP = 1 << 32 -- more calls than any run makes

---@class ms.Streams
---@field position integer
---@field generator string

---@return ms.Streams
function streams.save()
  return { position = ops.random_position(), generator = core.random_state() }
end

---@param saved ms.Streams
function streams.restore(saved)
  ops.random_position(saved.position)
  core.random_state(saved.generator)
end

---Until the result is closed, the draws are those that followed `saved`. Then the streams go on from where they were.
---@param saved ms.Streams
---@return table guard
function streams.replay(saved)
  local now = streams.save()
  streams.restore(saved)
  return setmetatable({}, {
    __close = function()
      streams.restore(now)
    end,
  })
end

---@param saved ms.Streams
---@return boolean
function streams.have_moved(saved)
  local now = streams.save()
  return now.position ~= saved.position or now.generator ~= saved.generator
end

---Goes on with new numbers that depend on `saved` alone, so ranks that agreed then agree again.
---@param saved ms.Streams
function streams.leap(saved)
  streams.restore(saved)
  ops.random_position(saved.position + LEAP)
  randomseed(random(0), random(0))
end

return streams
