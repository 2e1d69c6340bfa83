-- The stdlib, and a host's own state, have Lua's `pairs`, whose order differs between processes. So anything that ranks
-- must agree on is walked in this one.
local core = require "moonshard.core"

local sorted = {}

local RANKS = { number = 1, string = 2, boolean = 3 }

---@param a number|string|boolean
---@param b number|string|boolean
local function before(a, b)
  if type(a) ~= type(b) then
    return RANKS[type(a)] < RANKS[type(b)]
  elseif type(a) == "boolean" then
    return b and not a
  end
  return a < b
end

---Numbers, then strings, then booleans.
---@param t table
---@return any[]
function sorted.keys(t)
  if type(t) ~= "table" then
    core.fail("sorted_pairs: expected a table, not " .. core.describe(t))
  end
  local keys = {}
  for key in pairs(t) do
    if not RANKS[type(key)] then
      local message = "%s as a key cannot be sorted the same way on all ranks; use strings or numbers"
      core.fail(message:format(core.describe(key)))
    end
    keys[#keys + 1] = key
  end
  table.sort(keys, before)
  return keys
end

---Like `pairs`, in the same order on every rank.
---@generic K, V
---@param t table<K, V>
---@return fun(): K, V
function sorted.pairs(t)
  local keys, i = sorted.keys(t), 0
  return function()
    i = i + 1
    return keys[i], t[keys[i]]
  end
end

return sorted
