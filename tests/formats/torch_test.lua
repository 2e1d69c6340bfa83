local core = require "moonshard.core"
local support = require "tests.formats.support"
local t = require "tests.support"
local torch = require "moonshard.formats.torch"

local function read(view)
  return torch.part({ view }, 1).read(1, 1, view.shape[1])
end

for _, name in ipairs { "zip.pt", "zip4.pt", "legacy.pt", "legacy5.pt" } do
  t.test(name .. " gives its strided views and settings, and its code is not run", function()
    local _ <close>, views, values = torch.open(support.FIXTURES .. "torch/" .. name)
    t.equal(read(views.window), { { 8, 9, 10 }, { 14, 15, 16 } })
    t.equal(read(views.turned), { { { 0, 4, 8 }, { 12, 16, 20 } }, { { 2, 6, 10 }, { 14, 18, 22 } } })
    t.equal(torch.part({ views.turned }, 1).read(3, 2, 2), { { { 4 }, { 16 } }, { { 6 }, { 18 } } })
    t.equal(torch.part({ views.window, views.repeated }, 2).read(2, 3, 4), { { 10, 5 }, { 16, 5 } })
    t.equal({ read(views.parameter), read(views.marked) }, { { 20, 21, 22 }, { 2, 3 } })
    t.equal({ read(views["listed.1.7"]), read(views.half) }, { { 1, -2 }, { 0.5, -3 } })
    t.equal({ views.empty.shape, views.double.dtype, views.half.dtype }, { { 0 }, "float64", "bfloat16" })
    t.equal(views.untyped and views.untyped.dtype, name == "zip4.pt" and "uint16" or nil)
    t.equal({ values["args.big"], values["args.rate"], values["args.on"] }, { -(1 << 40), 0.1, true })
    t.equal({ values["args.text"], values["args.dtype"], values["loop.depth"] }, { "é", "torch.float16", 1 })
    t.equal(values.trap, "<posix.mkdir>")
    t.equal(core.stat("pickle-was-run"), nil)
  end)
end

local function refuses(bytes, ...)
  local path = t.file(bytes, ".pt")
  t.fails(function()
    torch.open(path)
  end, path, ...)
end

-- The older container around a pickle's instructions, with one storage of four floats.
local STORAGE = "(U\7storagectorch\nFloatStorage\nU\1aU\3cpuK\4NtQ"
local function container(object)
  local magic = "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
  return magic .. "M\xe9\3.}." .. STORAGE .. "0" .. object .. ".]U\1aa." .. ("<i8ffff"):pack(4, 1, 2, 3, 4)
end

local function tensor(offset, size, stride)
  local numbers = ("<c2i8c2i8c3i8"):pack("\x8a\8", offset, "\x8a\8", size, "\x85\x8a\8", stride)
  return container("}U\1xctorch._utils\n_rebuild_tensor_v2\n(" .. STORAGE .. numbers .. "\x85tRs")
end

t.test("a view must lie inside its storage", function()
  local _ <close>, views = torch.open(t.file(tensor(1, 2, 2), ".pt"))
  t.equal(read(views.x), { 2, 4 })
  for _, view in ipairs { { 2, 2, 2 }, { -1, 2, 1 }, { 3, 2, -1 }, { 0, 5, 1 << 62 }, { math.maxinteger, 2, 1 } } do
    refuses(tensor(table.unpack(view)), "tensor 'x'", "outside its storage")
  end
end)

t.test("a pickle beyond the limits is refused", function()
  refuses(container(("]"):rep(100000) .. ("a"):rep(99999)), "nested more than 32 deep")
  refuses(container "X\xff\xff\xff\x7f", "larger than 100")
  refuses(container("Nq\0" .. ("h\0"):rep(1 << 22)), "more than 4194304 values")
  refuses(container("]q\0" .. ("h\0\x86q\0"):rep(30)), "expands to more than 262144 names")
  refuses(container("(" .. ("N"):rep(4096) .. "tq\0(" .. ("h\0"):rep(4096) .. "t"), "expands to more than 4194304")
  refuses(container("}" .. ("<c1s4"):pack("X", ("k"):rep(2000)) .. "Ns"), "longer than 1023 bytes")
  refuses(container "Nr\xff\xff\xff\x7f", "out of order")
end)

t.test("a damaged file is refused with its cause", function()
  refuses(container "h\9", "a value that it has not made")
  refuses(container "(R", "lacks a value")
  refuses(container "I1\n", "unknown instruction 0x49")
  refuses("", "torch.save did not write")
  refuses("version https://git-lfs.github.com/spec/v1\n", "git lfs pull")
  local zip, legacy = t.read(support.FIXTURES .. "torch/zip.pt"), t.read(support.FIXTURES .. "torch/legacy.pt")
  refuses(zip:sub(1, -30), "ends too early")
  refuses(legacy:sub(1, -2), "ends too early")
  refuses(zip:gsub("little", "big   "), "big-endian")
  refuses(zip:gsub("data/0", "data/x"), "storage '0' is missing")
end)

t.test("verifying finds a flipped bit in a zip container", function()
  local path = support.copy "torch/zip.pt"
  local whole <close> = torch.open(path)
  t.equal(whole:verify(), true)
  support.patch(path, ("<ff"):pack(21, 22), ("<ff"):pack(21, -22))
  local damaged <close> = torch.open(path)
  t.fails(function()
    damaged:verify()
  end, path, "data/0 is damaged")
end)
