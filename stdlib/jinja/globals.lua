-- The functions that every template has: Jinja's, and those that transformers adds.
local limits = require "moonshard.jinja.limits"
local printing = require "moonshard.jinja.printing"
local text = require "moonshard.jinja.text"
local values = require "moonshard.jinja.values"

local globals = {}

for name, kind in pairs { dict = "dict", namespace = "namespace" } do
  globals[name] = values.callable(function(args, named)
    local dict = values.dict(kind)
    for _, from in ipairs { args[1] or values.dict(), named } do
      if values.kind(from) ~= "dict" or args[2] ~= nil then
        limits.lacks("%s() of anything but a dict and named arguments", name)
      end
      values.update(dict, from)
    end
    return dict
  end)
end

globals.range = values.callable(function(args)
  local start, stop, step = 0, values.integer(args[1]), values.integer(args[3], 1)
  if args[2] ~= nil then
    start, stop = stop, values.integer(args[2])
  end
  if step == 0 then
    limits.fail "the step of a range is 0"
  end
  local list = {}
  for i = start, stop, step do
    if i ~= stop and #list == limits.ITEMS then
      limits.fail("a range has more than %d items", limits.ITEMS)
    end
    list[#list + 1] = i ~= stop and i or nil
  end
  return values.list(list)
end)

globals.raise_exception = values.callable(function(args)
  limits.fail("the template raised an error: %s", text.bytes(printing.str(args[1] or "")))
end)

-- It is always midnight on 26 July 2024, so that the same records give the same tokens on any day. Llama 3's templates
-- name that day when they have no clock.
local DATE = { Y = "2024", y = "24", m = "07", d = "26", e = "26", j = "208", F = "2024-07-26", ["%"] = "%" }
DATE.b, DATE.B, DATE.a, DATE.A, DATE["-d"], DATE["-m"] = "Jul", "July", "Fri", "Friday", "26", "7"
DATE.H, DATE.I, DATE.M, DATE.S, DATE.p, DATE.T, DATE.z, DATE.Z = "00", "12", "00", "00", "AM", "00:00:00", "", ""

globals.strftime_now = values.callable(function(args)
  local format = values.bytes(args[1])
  limits.spend(#format)
  limits.fit(5 * #format)
  return (format:gsub("%%(%-?.?[\128-\191]*)", function(field)
    return DATE[field] or limits.lacks("%%%s in a date", field)
  end))
end)

return globals
