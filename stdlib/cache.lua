-- A bounded table of things that are costly to make. The one unused for longest is closed to make room.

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
    self.values[oldest]:close()
    self.values[oldest], self.used[oldest], self.count = nil, nil, self.count - 1
  end
  self.values[key], self.count = value, self.count + 1
  return self:get(key)
end

function Cache:close()
  for _, value in pairs(self.values) do
    value:close()
  end
  self.values, self.used, self.count = {}, {}, 0
end

return Cache
