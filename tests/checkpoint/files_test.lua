local ms = require "moonshard"
local core = require "moonshard.core"
local t = require "tests.support"

local json = ms.json

t.test("JSON comes back as it went", function()
  local value = { list = { 1, 2.0, 0.1 + 0.2, 'é"\0\n' }, none = json.null, empty = json.array(), big = 1 << 62 }
  local back = json.decode(json.encode(value, { indent = 2 }))
  t.equal(back, value)
  t.equal({ math.type(back.list[1]), math.type(back.list[2]) }, { "integer", "float" })
  t.equal(json.encode { b = json.decode "[]", a = {}, c = 1e-5 }, '{"a": {}, "b": [], "c": 1e-5}')
  t.equal(json.read(t.file '\xEF\xBB\xBF{\r\n"a": 3, "b": 1000000000000000019884624838656}\r\n'), { a = 3, b = 1e30 })
end)

t.test("what is not JSON is refused, by name", function()
  local path, loop = t.file '{"a":\n  tru}', {}
  loop.again = loop
  for _, case in ipairs {
    { json.read, path, path, "line 2" },
    { json.read, "tests", "'tests': it is a folder" },
    { json.decode, ("["):rep(100000), "depth" },
    { json.encode, { a = { 1, print } }, "a: [2]: JSON has no function" },
    { json.encode, { 1, x = 2 }, "a list with no holes" },
    { json.encode, math.huge, "no infinity" },
    { json.encode, "\xFF", "not UTF-8" },
    { json.encode, loop, "contains itself" },
  } do
    t.fails(function()
      case[1](case[2])
    end, table.unpack(case, 3))
  end
end)

local function safetensors(header, data)
  return t.file(string.pack("<s8", header) .. data)
end

t.test("a safetensors file gives any slice", function()
  local header = '{"x":{"dtype":"I32","shape":[2,3],"data_offsets":[1,25]},"__metadata__":{},'
    .. '"mask":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'
  local file <close> = core.open_safetensors(safetensors(header, string.pack("<Bi4i4i4i4i4i4", 9, 1, 2, 3, 4, 5, 6)))
  t.equal(file:names(), { "mask", "x" })
  t.equal(file:read "x", { { 1, 2, 3 }, { 4, 5, 6 } })
  t.equal(file:read("x", 1, 2, 2), { { 4, 5, 6 } })
  t.equal(file:read("x", 2, 2, 3), { { 2, 3 }, { 5, 6 } })
  t.fails(function()
    file:read("x", 2, 2, 4)
  end, "no slice 2 to 4 of axis 2")
  t.fails(function()
    file:read "mask"
  end, "stores 'mask' as U8")
end)

t.test("a safetensors file is written aligned, and appears only when whole", function()
  local dir = t.path()
  core.make_folders(dir .. "/a/b")
  local path = dir .. "/x"
  local list = { { name = "h", shape = { 1 }, dtype = "bfloat16" }, { name = "f", shape = { 2 }, dtype = "float32" } }
  local file = core.create_safetensors(path, list)
  file:write("f", ms.tensor { 1 })
  t.fails(function()
    file:commit()
  end, "'f' has 4 of its 8 bytes")
  t.equal(core.list_folder(dir), { "a" })
  file = core.create_safetensors(path, list, { format = "pt" })
  file:write("f", ms.tensor { 1 })
  file:write("h", ms.tensor({ 1 }, "bfloat16"))
  file:write("f", ms.tensor { 2 })
  file:commit()
  local header, at = string.unpack("<s8", t.read(path))
  t.equal({ #header % 8, t.read(path):sub(at) }, { 0, string.pack("<ffH", 1, 2, 0x3F80) })
  t.equal(json.decode(header), {
    __metadata__ = { format = "pt" },
    f = { dtype = "F32", shape = { 2 }, data_offsets = { 0, 8 } },
    h = { dtype = "BF16", shape = { 1 }, data_offsets = { 8, 10 } },
  })
end)

t.test("a bad safetensors file is refused, by name", function()
  local function entry(name, shape, from, to)
    return ('"%s":{"dtype":"F32","shape":[%s],"data_offsets":[%d,%d]}'):format(name, shape, from, to)
  end
  local function file(bytes, ...)
    return safetensors("{" .. table.concat({ ... }, ",") .. "}", ("\0"):rep(bytes))
  end
  for path, reason in pairs {
    [t.file "abc"] = "cut short",
    [t.file "version https://git-lfs.github.com/spec/v1\n"] = "git lfs pull",
    [t.file "<!DOCTYPE html>"] = "truncated or is not a safetensors file",
    [safetensors("[]", "")] = "not a JSON object",
    [file(7, entry("a", 2, 0, 8))] = "cut short",
    [file(9, entry("a", 2, 0, 8))] = "its header describes",
    [file(8, entry("a", 3, 0, 8))] = "takes 12 bytes",
    [file(8, entry("a", 2, 0, 8), entry("b", 1, 4, 8))] = "overlaps",
    [file(8, entry("a", 1, 0, 4), entry("a", 1, 4, 8))] = "duplicate",
    [file(0, entry("a", "4294967296,4294967296", 0, 0))] = "2^56",
    [file(4, entry("a", "1,1,1,1,1,1,1,1,1", 0, 4))] = "at most 8 sizes",
  } do
    t.fails(function()
      core.open_safetensors(path)
    end, path, reason)
  end
end)
