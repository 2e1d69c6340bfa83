local t = require "tests.support"

-- Runs code that must fail with each of the given parts, at the line marked "-- here" or else at its first.
return function(code, ...)
  local environment = setmetatable({ ms = require "moonshard" }, { __index = _G })
  local first, last = code:find "%-%- here"
  local line = first and select(2, code:sub(1, last):gsub("\n", "")) + 1 or 1
  local message = t.fails(assert(load(code, "@user.lua", "t", environment)), ...)
  t.equal(message:match "^[^ ]*", ("user.lua:%d:"):format(line), message)
  t.equal(message:find "stdlib/", nil, message)
  t.equal(message:find "^[^ ]* user%.lua:", nil, message)
  return message
end
