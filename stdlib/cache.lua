-- A bounded table of things that are costly to make. The one unused for longest is closed to make room.
local sorted = require "moonshard.sorted"

---@class ms.Cache
---@field private limit integer
---@field private count integer
---@field private clock integer
---@field private values table<string, { close: function }>
---@field private used table<string, integer>
local Cache = {}
Cache.__index = Cache

---@param limit integer
---@return ms.Cache
function Cache.new(limit)
  return setmetatable({ limit = limit, count = 0, clock = 0, values = {}, used = {} }, Cache)
end

---@param key string
---@return any
function Cache:get(key)
  local value = self.values[key]
  if value then
    self.clock = self.clock + 1
    self.used[key] = self.clock
  end
  return value
end

---@generic T
---@param key string one that is absent
---@param value T
---@return T
function Cache:add(key, value)
  if self.count == self.limit then
    local oldest, earliest = "", math.huge
    for other, time in pairs(self.used) do
      if time < earliest then
        oldest, earliest = other, time
      end
    end
    self:take(oldest):close()
  end
  self.values[key], self.count = value, self.count + 1
  return self:get(key)
end

---Removes a value without closing it.
---@param key string
---@return any
function Cache:take(key)
  local value = self.values[key]
  self.values[key], self.used[key], self.count = nil, nil, self.count - (value and 1 or 0)
  return value
end

---@return any[] values in the order of their keys
function Cache:list()
  local values = {}
  for _, value in sorted.pairs(self.values) do
    values[#values + 1] = value
  end
  return values
end

function Cache:close()
  for _, value in pairs(self.values) do
    value:close()
  end
  self.values, self.used, self.count = {}, {}, 0
end

return Cache
