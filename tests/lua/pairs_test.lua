-- `pairs` in the Lua states that Moonshard makes.
local ms = require "moonshard"
local t = require "tests.support"

local function keys_of(fields)
  local keys = {}
  for key in pairs(fields) do
    keys[#keys + 1] = key
  end
  return keys
end

t.test("pairs walks numbers, strings and booleans in one order, whatever the table's history", { ranks = 2 }, function()
  local big = 1 << 53
  local order = { -math.huge, -1, 0, 1, 1.5, 2, 3, big, big + 1, 2.0 ^ 63, "", "A", "a", "a\0b", "ab", "é" }
  table.move({ false, true }, 1, 2, #order + 1, order)
  local fields = {}
  for i = 1, #order do
    fields[order[(i * (5 + 2 * ms.rank())) % #order + 1]] = true
  end
  t.equal(keys_of(fields), order)
  fields[fields] = true
  t.equal(keys_of(fields)[#order + 1] == fields, true, "other keys come last")
  for _, value in pairs { loss = 1, accuracy = 2, recall = 3, precision = 4, f1 = 5, error = 6 } do
    t.equal(ms.all_reduce(ms.tensor(value), { op = "mean" }), value)
  end
end)

t.test("fields may be changed and cleared during a walk, and walks may nest", function()
  local fields, seen = { a = 1, b = 2, c = 3, d = 4, e = false, f = 6 }, {}
  for key, value in pairs(fields) do
    seen[#seen + 1] = ("%s%s/%d"):format(key, value, #keys_of(fields))
    fields[key], fields.c, fields.d = nil, nil, fields.d and 40
    collectgarbage()
  end
  t.equal(seen, { "a1/6", "b2/4", "d40/3", "efalse/2", "f6/1" })
end)

t.test("the iterator of pairs is called as next is", function()
  local step, fields, first = pairs { a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8 }
  t.equal(first, nil)
  t.equal({ { step(fields, "f") }, { step(fields) }, { step(fields, "h") } }, { { "g", 7 }, { "a", 1 }, {} })
  t.fails(function()
    step(fields, "absent")
  end, "invalid key")
  t.fails(function()
    keys_of(nil)
  end, "table expected, got nil")
end)

t.test("__pairs decides, and may yield", function()
  local proxy = setmetatable({ a = 1, b = 2 }, {
    __pairs = function()
      return ipairs { coroutine.yield "asked" }
    end,
  })
  local walk = coroutine.wrap(keys_of)
  t.equal({ walk(proxy), walk("x", "y", "z") }, { "asked", { 1, 2, 3 } })
end)

t.test("a host's own state keeps its pairs", function()
  local code = "package.cpath = '%s/lua/?.so' local own = pairs require 'moonshard' print(own == pairs)"
  if t.sanitized then
    t.skip "a stock lua cannot load a sanitized module"
  end
  t.equal(t.run({ "-e", code:format(t.build) }, { program = t.lua }).stdout, "true\n")
end)
