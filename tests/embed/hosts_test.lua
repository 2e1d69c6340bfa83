local t = require "tests.support"

t.test("each half of a host's ranks opens, fails, goes on and closes, twice", function()
  t.equal(t.run({}, { program = t.build .. "/tests/embed_halves", ranks = 4 }), { code = 0, stdout = "", stderr = "" })
end)

t.test("the manual's smallest host builds against the shared library, as C and as C++", function()
  if t.sanitized then
    t.skip("a sanitized library needs a sanitized host")
  end
  local source, program = t.file(t.read("docs/embedding.md"):match("```c\n(.-)```")), t.path()
  for _, language in ipairs { "c", "c++" } do
    local built = t.run({ "-x", language, "-Wall", "-Werror", "-Ibindings/embed", source, "-L" .. t.build,
      "-lmoonshard", "-o", program }, { program = "cc" })
    t.equal(built.stderr, "")
    local path = t.build .. ":" .. (os.getenv("LD_LIBRARY_PATH") or "/usr/lib")
    t.equal(t.run({}, { program = program, env = { LD_LIBRARY_PATH = path } }),
      { code = 0, stdout = "6.0\n", stderr = "" })
  end
end)

t.test("the shared library exports what the public headers declare, and nothing else", function()
  local declared, exported = {}, {}
  local headers = t.read("bindings/embed/moonshard.h") .. t.read("bindings/embed/moonshard_mpi.h")
  for name in headers:gmatch("(ms_[%w_]+)%(") do
    declared[name] = true
  end
  local symbols = t.run({ "-D", "--defined-only", t.build .. "/libmoonshard.so" }, { program = "nm" })
  for name in symbols.stdout:gmatch("(%S+)\n") do
    exported[name] = true
  end
  t.equal(exported, declared)
end)
