local ms = require "moonshard"
local t = require "tests.support"

t.test("saving and loading need less than one tensor, and a rank reads its own slices", { slow = true }, function()
  if t.sanitized then
    t.skip "the sanitizers hold on to freed memory"
  end
  local result = t.run { "run", "-n", 2, "--threads", 1, "tests/checkpoint/memory.lua", t.path(), 2 }
  t.equal(result.code, 0, result.stderr)
  local report = ms.json.decode(result.stdout)
  for _, name in ipairs { "save", "load", "converting_load" } do
    assert(report[name].extra < report.tensor / 2, result.stdout)
  end
  assert(report.load.read < 1.1 * 2 * report.checkpoint / 2, result.stdout) -- once to check, and once to load
end)
