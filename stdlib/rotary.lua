-- The frequencies of rotary positions.
local check = require "moonshard.check"

local rotary = { THETA = 10000 }

---Slows the rotation, for a longer context than `original_context`. docs/models.md says how each type does.
---@class ms.RotaryScaling
---@field type? "llama3"|"linear"|"yarn"|"longrope"
---@field factor number
---@field original_context? integer
---@field low_freq_factor? number of llama3, like the next
---@field high_freq_factor? number
---@field beta_fast? number of yarn, like the next two
---@field beta_slow? number
---@field truncate? boolean
---@field short_factor? number[] of longrope, like the next: a divisor for each frequency
---@field long_factor? number[]
---@field attention_factor? number of yarn and longrope: it multiplies what turns

---@param default? number
---@return ms.Rule
local function positive(default)
  return { "number", default, above = 0, below = math.huge }
end

local TYPE = { "string", "llama3", choices = { "llama3", "linear", "yarn", "longrope" } }
local FACTOR = { "number", above = 0, below = math.huge, required = true }
local ORIGINAL, DIVISORS = { "integer", min = 2, required = true }, { "table", required = true }
local SCALINGS = {
  linear = { type = TYPE, factor = FACTOR },
  llama3 = {
    type = TYPE,
    factor = FACTOR,
    low_freq_factor = positive(1),
    high_freq_factor = positive(4),
    original_context = { "integer", 8192, min = 1 },
  },
  yarn = {
    type = TYPE,
    factor = FACTOR,
    original_context = ORIGINAL,
    beta_fast = positive(32),
    beta_slow = positive(1),
    truncate = { "boolean", true },
    attention_factor = positive(),
  },
  longrope = {
    type = TYPE,
    factor = FACTOR,
    original_context = ORIGINAL,
    short_factor = DIVISORS,
    long_factor = DIVISORS,
    attention_factor = positive(),
  },
}

---How many of a head's pairs turn.
---@param size integer of a head
---@param share? number
---@return integer
function rotary.pairs(size, share)
  return (math.floor(size * (share or 1)) + 1) // 2
end

---@param what string
---@param given? ms.RotaryScaling
---@param count integer of the pairs that turn
---@return ms.RotaryScaling? checked with its defaults
function rotary.scaling(what, given, count)
  what = what .. ": the rotary scaling"
  local s = given and check.options(what, given, SCALINGS[given.type] or SCALINGS.llama3)
  if s and s.type == "llama3" and s.low_freq_factor >= s.high_freq_factor then
    check.fail("%s: low_freq_factor %s must be below high_freq_factor %s", what, s.low_freq_factor, s.high_freq_factor)
  elseif s and s.type == "longrope" then
    for _, name in ipairs { "short_factor", "long_factor" } do
      s[name] = check.list(what, name, s[name], FACTOR)
      if #s[name] ~= count then
        local message = "%s: %s has %d numbers; give one for each of the %d rotary frequencies"
        check.fail(message, what, name, #s[name], count)
      end
    end
  end
  return s
end

---YaRN's ramp runs over the pairs, from the one that makes `beta_fast` turns to the one that makes `beta_slow`.
---@param s ms.RotaryScaling
---@param span integer the elements that turn
---@param theta number
---@return number first
---@return number last
local function yarn_ramp(s, span, theta)
  local function pair_of(turns)
    return span * math.log(s.original_context / (2 * math.pi * turns)) / (2 * math.log(theta))
  end
  local first, last = pair_of(s.beta_fast), pair_of(s.beta_slow)
  if s.truncate then
    first, last = math.floor(first), math.ceil(last)
  end
  first, last = math.max(first, 0), math.min(last, span - 1)
  return first, first == last and last + 0.001 or last
end

---@param s ms.RotaryScaling
---@return number
local function amplitude_of(s)
  if s.attention_factor or s.factor <= 1 then
    return s.attention_factor or 1
  elseif s.type == "yarn" then
    return 1 + 0.1 * math.log(s.factor)
  end
  return s.type == "longrope" and math.sqrt(1 + math.log(s.factor, s.original_context)) or 1
end

---Each list has size / 2 numbers. A pair that does not turn has a frequency of 0 and an amplitude of 1.
---@param size integer of a head
---@param options { theta: number, share: number, scaling: ms.RotaryScaling? } checked
---@param long? boolean whether the text is longer than the original context, which only LongRoPE minds
---@return number[] frequencies in radians for each position
---@return number[] amplitudes
function rotary.frequencies(size, options, long)
  local s, span, frequencies, amplitudes = options.scaling, math.floor(size * options.share), {}, {}
  local count = rotary.pairs(size, options.share)
  for i = 1, count do
    local frequency, kept, divisor = options.theta ^ (-2 * (i - 1) / span), 0, s and s.factor or 1
    if s and s.type == "llama3" then
      local turns = s.original_context * frequency / (2 * math.pi)
      kept = (turns - s.low_freq_factor) / (s.high_freq_factor - s.low_freq_factor)
    elseif s and s.type == "yarn" then
      local first, last = yarn_ramp(s, span, options.theta)
      kept = 1 - (i - 1 - first) / (last - first)
    elseif s and s.type == "longrope" then
      divisor = (long and s.long_factor or s.short_factor)[i]
    end
    kept = math.max(0, math.min(1, kept))
    frequencies[i], amplitudes[i] = frequency * (kept + (1 - kept) / divisor), s and amplitude_of(s) or 1
  end
  for i = count + 1, size // 2 do
    frequencies[i], amplitudes[i] = 0, 1
  end
  return frequencies, amplitudes
end

---The most positions of a text that LongRoPE counts as short.
---@param s? ms.RotaryScaling
---@return integer? nil with any other scaling
function rotary.short_context(s)
  return s and s.type == "longrope" and s.original_context or nil
end

return rotary
