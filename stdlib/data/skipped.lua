-- What becomes of bad records. Every reader reports them here, and --skip-bad-records says how many may be left out.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local printable = require "moonshard.data.printable"

---@class ms.data.Skipped
---@field limit integer
---@field faults string[] each with its place and its cause, in UTF-8
local Skipped = {}
Skipped.__index = Skipped

---Returns if the record may be left out.
---@param fault string such as "a.jsonl:7: there is no key 'text'"
function Skipped:add(fault)
  fault = printable(fault)
  if self.limit == 0 then
    check.fail("%s (--skip-bad-records N skips up to N such records)", fault)
  elseif #self.faults == self.limit then
    local message = "%s (that makes %d bad records, more than --skip-bad-records %d; the first is at %s)"
    check.fail(message, fault, self.limit + 1, self.limit, self.faults[1]:match "^(.-): " or self.faults[1])
  end
  self.faults[#self.faults + 1] = fault
end

---@param faults? string[] such as those that a cache has kept
function Skipped:add_all(faults)
  for _, fault in ipairs(faults or {}) do
    self:add(fault)
  end
end

---Lists them for the user.
function Skipped:print()
  for _, fault in ipairs(self.faults) do
    ms.notice(("skipped %s"):format(fault))
  end
end

---One for each pass over some files.
---@param limit? integer 0 by default
---@return ms.data.Skipped
return function(limit)
  return setmetatable({ limit = limit or 0, faults = {} }, Skipped)
end
