-- Random choices that are functions of their keys, so that every rank makes the same ones without keeping state.
local random = {}

---64 well-mixed bits from two integers, by SplitMix64's finaliser.
---@param key integer
---@param counter integer
---@return integer
local function hash(key, counter)
  local z = key + (counter + 1) * 0x9E3779B97F4A7C15
  z = (z ~ z >> 30) * 0xBF58476D1CE4E5B9
  z = (z ~ z >> 27) * 0x94D049BB133111EB
  return z ~ z >> 31
end
random.hash = hash

---@param key integer
---@param counter integer
---@return number uniform in [0, 1)
function random.uniform(key, counter)
  return (hash(key, counter) >> 11) / 2 ^ 53
end

---The choices of one sample, one after the other.
---@param seed integer
---@param index integer
---@return fun(count: integer): integer draw uniform from 0 to count - 1
function random.drawer(seed, index)
  local key, drawn = hash(~seed, index), 0
  return function(count)
    drawn = drawn + 1
    return (hash(key, drawn) >> 1) % count
  end
end

---Some of a list's items, or all if it has no more. The list is reordered.
---@param items integer[]
---@param count integer
---@param draw fun(count: integer): integer
---@return integer[]
function random.choose(items, count, draw)
  local chosen = {}
  for i = 1, math.min(count, #items) do
    local other = i + draw(#items - i + 1)
    chosen[i], items[other] = items[other], items[i]
  end
  return chosen
end

---A shuffle of 0 .. count - 1 that needs no table. A Feistel network permutes the next power of 4, and is applied
---again to a result that falls outside.
---@param count integer
---@return fun(key: integer, index: integer): integer
function random.permutation(count)
  local bits = 1
  while 1 << 2 * bits < count do
    bits = bits + 1
  end
  local mask = (1 << bits) - 1
  return function(key, index)
    repeat
      local left, right = index >> bits, index & mask
      for round = 0, 3 do
        left, right = right, left ~ hash(key, right << 2 | round) & mask
      end
      index = left << bits | right
    until index < count
    return index
  end
end

return random
