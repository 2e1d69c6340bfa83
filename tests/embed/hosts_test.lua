local t = require "tests.support"

local TESTS = t.build .. "/tests/"
local EXACT_HEAP = { GLIBC_TUNABLES = "glibc.malloc.tcache_count=0" }
local MODULES = { LUA_CPATH = ("%s?.so;%s/lua/?.so"):format(TESTS, t.build) }

local function succeeds(arguments, options)
  local result = t.run(arguments, options)
  assert(result.code == 0 and result.stderr == "", result.stdout .. result.stderr)
  return result.stdout
end

local function need_plain_build()
  if t.sanitized then
    t.skip "a sanitized library needs a sanitized host"
  end
end

t.test("each half of a host's ranks opens, fails, trains with tp = 2 and closes, twice", function()
  t.equal(succeeds({}, { program = TESTS .. "embed_halves", ranks = 4 }), "")
end)

t.test("the smallest host builds as C and as C++ beside every header", function()
  need_plain_build()
  local source, program = "scripts/examples/hello.c", t.path()
  local build = 'cc -x "$1" -Wall -Wextra -Wpedantic -Werror -Ibindings/embed -include moonshard_lua.h '
    .. '$(pkg-config --cflags "$5") "$2" -L"$3" -lmoonshard -Wl,-rpath,"$(realpath "$3")" -o "$4"'
  for _, language in ipairs { "c", "c++" } do
    succeeds({ "-c", build, "sh", language, source, t.build, program, t.lua }, { program = "sh" })
    t.equal(succeeds({}, { program = program }), "6.0\n")
  end
end)

t.test("the shared library exports what the public headers declare, and nothing else", function()
  local declared, exported = {}, {}
  for _, header in ipairs { "", "_mpi", "_op", "_lua" } do
    for line in io.lines(("bindings/embed/moonshard%s.h"):format(header)) do
      local name = line:match "^%a[%w_ *]-([%w_]+)%("
      if name and not line:find "^static" and not line:find "^typedef" then
        declared[name] = true
      end
    end
  end
  local symbols = succeeds({ "-D", "--defined-only", t.build .. "/libmoonshard.so" }, { program = "nm" })
  for name in symbols:gmatch "(%S+)\n" do
    exported[name] = true
  end
  t.equal(exported, declared)
end)

t.test("the example op trains alike in the program on one rank and in a stock lua on two", function()
  need_plain_build()
  local script = "scripts/examples/softsign_train.lua"
  local alone = succeeds({ "run", script }, { env = MODULES })
  local first, last = alone:match "loss (%S+).*loss (%S+)"
  assert(tonumber(last) < tonumber(first) / 20, alone)
  local split = succeeds({ script }, { program = t.lua, ranks = 2, env = MODULES })
  t.equal(split:match "^.-\n.-\n", alone:match "^.-\n.-\n")
end)

t.test("a stock lua's ranks know their place before ms.init, and one's error ends the job", function()
  need_plain_build()
  local script = t.file [[
    local ms = require "moonshard"
    local kept = ms.tensor(ms.rank() + 1)
    ms.print(ms.world_size(), select(2, pcall(ms.all_reduce, kept)))
    ms.init()
    ms.init { tp = 2 }
    ms.print(ms.all_reduce(kept):item())
    ms.barrier()
    assert(ms.rank() == 0, "the second fails")
    ms.barrier()]]
  local result = t.run({ script }, { program = t.lua, ranks = 2, env = MODULES })
  assert(result.code ~= 0)
  t.contains(result.stdout, "2\t", "call ms.init first", "\n3.0\n")
  t.contains(result.stderr, "the second fails")
end)

t.test("the heat solver's surrogate learns alike from one rank and three uneven ones", { slow = true }, function()
  local losses = {}
  for i, ranks in ipairs { 1, 3 } do
    local output = succeeds({ "scripts/examples/heat.lua" }, { program = TESTS .. "example_heat", ranks = ranks })
    losses[i] = output:match "^episode +1 +loss (%S+)"
    t.contains(output, "the surrogate is off by")
  end
  t.equal(losses[2], assert(losses[1]))
end)

local function fail_allocations(last_stage)
  local folder = t.path()
  local options = { program = TESTS .. "embed_allocations", env = EXACT_HEAP, timeout = 600 }
  local ran, output = pcall(succeeds, { folder, last_stage }, options)
  t.run({ "-rf", folder }, { program = "rm" })
  assert(ran, output)
  return output
end

t.test("failing each allocation of the C API gives an error, and leaks nothing", function()
  assert(fail_allocations("eager"):find "ms_open +[1-9].*arrays +[1-9].*eager +[1-9]")
end)

t.test("so does failing each allocation of training, saving and loading", { slow = true, timeout = 600 }, function()
  assert(fail_allocations("load"):find "step +[1-9].*save +[1-9].*load +[1-9]")
end)

-- The live heap moves by a few blocks, as Lua resizes its tables; a leak of one byte a step would be 100 kB.
t.test("100,000 steps leave memory flat", { slow = true }, function()
  need_plain_build()
  local output = succeeds({}, { program = TESTS .. "embed_steady", env = EXACT_HEAP, timeout = 600 })
  local first_heap, first_resident, heap, resident = output:match "\n(%d+) (%d+)\n.*\n(%d+) (%d+)\n$"
  assert(heap - first_heap < 32 << 10 and resident - first_resident < 1 << 20, output)
end)
