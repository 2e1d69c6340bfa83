-- The state of the two random streams that scripts draw from: that of ms.randn and its kin, and math.random's.
local ops = require "moonshard.ops"

local streams = {}

local random, randomseed = math.random, math.randomseed
local LEAP = 1 << 32 -- more calls than any run makes

---@class ms.console.Streams
---@field position integer
---@field generator string

---@param link ms.console.Link
---@return ms.console.Streams
function streams.save(link)
  return { position = ops.random_position(), generator = link.generator(random) }
end

---@param link ms.console.Link
---@param saved ms.console.Streams
function streams.restore(link, saved)
  ops.random_position(saved.position)
  link.generator(random, saved.generator)
end

---@param link ms.console.Link
---@param saved ms.console.Streams
---@return boolean
function streams.have_moved(link, saved)
  local now = streams.save(link)
  return now.position ~= saved.position or now.generator ~= saved.generator
end

---Goes on with new numbers that depend on `saved` alone, so ranks that agreed then agree again.
---@param link ms.console.Link
---@param saved ms.console.Streams
function streams.leap(link, saved)
  streams.restore(link, saved)
  ops.random_position(saved.position + LEAP)
  randomseed(random(0), random(0))
end

return streams
