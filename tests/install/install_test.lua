local support = require "tests.install.support"
local t = require "tests.support"

local sh, make, installed = support.sh, support.make, support.installed

t.test("an installation trains, and builds the examples with pkg-config alone", { slow = true }, function()
  local prefix = t.path " caf\u{E9}"
  installed("PREFIX=" .. prefix)
  local env = {
    PATH = prefix .. "/bin:" .. os.getenv "PATH",
    PKG_CONFIG_PATH = prefix .. "/lib/pkgconfig",
    LUA_CPATH = prefix .. "/lib/lua/5.4/?.so",
  }
  local result = t.run({}, { program = "tests/install/use.sh", env = env })
  t.equal(result.code, 0, result.stdout .. result.stderr)
  t.equal(select(2, result.stdout:gsub(": ok\n", "")), 7)
end)

t.test("DESTDIR stages an installation, and uninstall leaves only what is not ours", { slow = true }, function()
  local stage = t.path()
  local settings = { "DESTDIR=" .. stage, "PREFIX=/opt/ms", "LIBDIR=/opt/ms/lib64" }
  installed(table.unpack(settings))
  local root, version = stage .. "/opt/ms/", t.run({ "--version" }).stdout:match "[%d.]+"
  t.equal(t.run({ "--version" }, { program = root .. "bin/moonshard" }).stdout, "moonshard " .. version .. "\n")
  t.contains(t.read(root .. "lib64/pkgconfig/moonshard.pc"), "\nlibdir=/opt/ms/lib64\n", "Version: " .. version)
  t.equal(t.read(root .. "share/moonshard/scripts/pretrain_gpt.lua"), t.read "scripts/pretrain_gpt.lua")
  t.contains(t.read(root .. "share/man/man1/moonshard.1"), ".TH MOONSHARD 1")
  t.contains(t.read(root .. "share/bash-completion/completions/moonshard"), "\ncomplete -F _moonshard moonshard\n")
  t.equal(t.read(root .. "share/zsh/site-functions/_moonshard"):match "[^\n]*", "#compdef moonshard")
  t.contains(t.read(root .. "share/moonshard/definitions/moonshard.lua"), "function ms.nn.linear(name, x, outputs")
  local pages = root .. "share/doc/moonshard/"
  t.contains(t.read(pages .. "own-loss.md"), "cat /opt/ms/share/doc/moonshard/*.md")
  t.contains(t.read(pages .. "models.md"), "stdlib/models (`stdlib/models` in the source)")
  for target in sh('cat "$1"*.md', pages).stdout:gmatch "%]%((%.%./[^)#]*)" do
    t.equal(sh('test -e "$1"', pages .. target).code, 0, target)
  end
  local library = root .. "lib64/libmoonshard.so"
  t.contains(sh('readelf -d "$1"', library .. "." .. version).stdout, "[libmoonshard.so." .. version:match "%d+" .. "]")
  local bytes = tonumber(sh('strip -o "$2" "$1" && wc -c <"$2"', library, t.path()).stdout)
  assert(bytes < 3e6, ("the stripped library has %d bytes"):format(bytes))

  sh('touch "$1"', root .. "share/moonshard/scripts/mine.lua")
  t.equal(make("uninstall", table.unpack(settings)).code, 0)
  t.equal(sh('find "$1" ! -type d', stage).stdout, root .. "share/moonshard/scripts/mine.lua\n")
end)

t.test("the installed program and module both find the CUDA back end", { slow = true }, function()
  local build, prefix = t.path(), t.path()
  local copy = 'mkdir "$2" && cd "$1" && ln -s "$PWD"/moonshard "$PWD"/libmoonshard.[as]* "$PWD"/definitions "$2"'
  sh(copy .. ' && touch "$2/libmoonshard_cuda.so"', t.build, build)
  local script = t.file 'require("moonshard").init { device = "cuda" }'
  local options = { env = { LUA_CPATH = prefix .. "/lib/lua/5.4/?.so", MOONSHARD_CUDA_OBJECT = false } }
  for _, nvcc in ipairs { "nvcc", "" } do
    installed("PREFIX=" .. prefix, "BUILD=" .. build, "NVCC=" .. nvcc)
    for program, words in pairs { [prefix .. "/bin/moonshard"] = { "run", script }, [t.lua] = { script } } do
      options.program = program
      local message = t.run(words, options).stderr
      local found = message:find "no NVIDIA driver" or message:find "cannot load the CUDA back end" -- it is empty
      assert(nvcc ~= "" and found or nvcc == "" and message:find "has no CUDA back end", message)
    end
  end
end)

t.test("the installed program and module both find Parquet's library", { slow = true }, function()
  if sh('test -d "$1/moonshard-parquet"', t.build).code ~= 0 then
    t.skip "it needs `make parquet`"
  end
  local prefix = t.path()
  installed("PREFIX=" .. prefix)
  local source = 'print(require("moonshard").data.open(%q, { cache = %q }).documents)'
  local script = t.file(source:format("tests/data/fixtures/parquet/checksums.parquet", t.path()))
  for program, words in pairs { [prefix .. "/bin/moonshard"] = { "run", script }, [t.lua] = { script } } do
    t.equal(t.run(words, { program = program, env = { LUA_CPATH = prefix .. "/lib/lua/5.4/?.so" } }).stdout, "5\n")
  end
end)

t.test("a relative PREFIX is refused", { slow = true }, function()
  t.contains(make("install", "PREFIX=here").stderr, "'here/bin' is not an absolute path")
end)

t.test("the man page has every command, flag and built-in script of --help", function()
  local page, help = t.read("docs/moonshard.1"):gsub("\\%-", "-"), t.run({ "--help" }).stdout
  for command in help:gmatch "\n  moonshard (%a+)" do
    t.contains(page, "\n.BI \"" .. command .. " ")
  end
  for word in help:gmatch "\n  (%-*[%a_]+)" do
    t.contains(page, word)
  end
end)
