-- Gives an op that a host or a C module registers its function: ms.NAME(inputs..., attributes).
local absent = require "moonshard.absent"
local check = require "moonshard.check"
local ms = require "moonshard"
local ops = require "moonshard.ops"

---@param name string
---@param add fun() puts the op into the registry
---@return function
return function(name, add)
  if ms[name] ~= nil then
    check.fail("op '%s': there is an ms.%s already; use another name", name, name)
  end
  add()
  local count = #ops.schema(name).inputs
  ms[name] = check.entry(absent.passing(function(...)
    return ops.apply(name, table.move({ ... }, 1, count, 1, {}), (select(count + 1, ...)))
  end))
  return ms[name]
end
