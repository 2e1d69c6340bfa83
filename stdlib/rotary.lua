-- The frequencies of rotary positions.
local check = require "moonshard.check"

local rotary = { THETA = 10000 }

---Slows the rotation, for a longer context. "linear" divides every frequency by `factor`. "llama3" divides those that
---turn fewer than `low_freq_factor` times in `original_context` positions, keeps those that turn more than
---`high_freq_factor` times, and blends between the two.
---@class ms.RotaryScaling
---@field type? "llama3"|"linear"
---@field factor number
---@field low_freq_factor? number
---@field high_freq_factor? number
---@field original_context? integer

local TYPE = { "string", "llama3", choices = { "llama3", "linear" } }
local FACTOR = { "number", above = 0, below = math.huge, required = true }
local SCALINGS = {
  linear = { type = TYPE, factor = FACTOR },
  llama3 = {
    type = TYPE,
    factor = FACTOR,
    low_freq_factor = { "number", 1, above = 0, below = math.huge },
    high_freq_factor = { "number", 4, above = 0, below = math.huge },
    original_context = { "integer", 8192, min = 1 },
  },
}

---@param what string
---@param given? ms.RotaryScaling
---@return ms.RotaryScaling? checked with its defaults
function rotary.scaling(what, given)
  what = what .. ": the rotary scaling"
  local s = given and check.options(what, given, SCALINGS[given.type] or SCALINGS.llama3)
  if s and s.type == "llama3" and s.low_freq_factor >= s.high_freq_factor then
    check.fail("%s: low_freq_factor %s must be below high_freq_factor %s", what, s.low_freq_factor, s.high_freq_factor)
  end
  return s
end

---@param size integer of a head
---@param theta number
---@param s? ms.RotaryScaling checked
---@return number[] frequencies size / 2 of them, in radians for each position
function rotary.frequencies(size, theta, s)
  local frequencies = {}
  for i = 1, size // 2 do
    local frequency, kept = theta ^ (-2 * (i - 1) / size), 0
    if s and s.type == "llama3" then
      local turns = s.original_context * frequency / (2 * math.pi)
      kept = math.max(0, math.min(1, (turns - s.low_freq_factor) / (s.high_freq_factor - s.low_freq_factor)))
    end
    frequencies[i] = s and frequency * (kept + (1 - kept) / s.factor) or frequency
  end
  return frequencies
end

return rotary
