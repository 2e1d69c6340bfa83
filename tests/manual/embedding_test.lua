-- The guide to embedding, against an installation. Its later blocks are parts of host.c.in.
local guide = require "tests.manual.guide"
local install = require "tests.install.support"
local t = require "tests.support"

local numbers = require("tests.manual.reader").numbers

local build_and_run

guide("docs/embedding.md", {
  { "int main(void)", "cc hello.c", function(reader, source, command)
    t.contains(t.read "scripts/examples/hello.c", source)
    local prefix = t.path()
    install.installed("PREFIX=" .. prefix)
    reader.env.PKG_CONFIG_PATH, build_and_run = prefix .. "/lib/pkgconfig", command
    reader:save("hello.c", source)
    t.equal(reader:run(command), "6.0\n")
  end },
  { "trainer = ms.Trainer", "ms_lend", function(reader, script, part)
    local before, after = reader:read("hello.c"):match "(.*)(ms_close.*)"
    reader:save("model.lua", script)
    reader:save("hello.c", before .. part .. after)
    local losses = numbers(reader:run(build_and_run):match "^6.0\n(.*)", "%S+")
    assert(#losses == 100 and losses[100] < losses[1] / 1000, table.concat(losses, " "))
  end },
  { "ms_register", "ms_join", ".lua = L", function(reader, callback, join, own_lua)
    local definition, registration = callback:match "(.*\n}\n)(.*)"
    local parts = { DEFINITION = definition, REGISTRATION = registration, JOIN = join, OWN_LUA = own_lua }
    reader:save("host.c", (t.read("tests/manual/host.c.in"):gsub("@([%u_]+)@", parts)))
    reader:save("train.lua", [[
      local ms = require "moonshard"
      assert(ms.rank() == 0, "the second rank fails")
      ms.barrier()]])
    local output, errors = reader:run [[
      cc -Wall -Werror host.c $(pkg-config --cflags --libs moonshard) -o host && moonshard launch -n 2 ./host]]
    t.contains(output, "residual 2.5\n", "it takes a tensor", "own Lua on 2 ranks\n")
    t.equal(select(2, errors:gsub("train.lua:2: the second rank fails", "")), 1, errors)
  end },
})
