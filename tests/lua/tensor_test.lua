local blamed = require "tests.lua.blame"
local ms = require "moonshard"
local t = require "tests.support"

t.test("a tensor keeps the shape and values of its tables", function()
  local x = ms.tensor({ { 1, 2, 3 }, { 4, 5, 6.5 } }, "float32")
  t.equal({ x.shape, x.dtype, x.ndim, x:numel(), x:size(-1), #x }, { { 2, 3 }, "float32", 2, 6, 3, 2 })
  t.equal(x:totable(), { { 1, 2, 3 }, { 4, 5, 6.5 } })
  t.equal({ ms.tensor(2.5).shape, ms.tensor(2.5):item(), ms.tensor(2.5):totable() }, { {}, 2.5, 2.5 })
  t.equal(ms.tensor({ {}, {} }).shape, { 2, 0 })
  t.equal({ ms.tensor({ true, false }).dtype, ms.tensor { true, false } }, { "bool", { true, false } })
  t.equal(ms.tensor({ math.maxinteger, -1 }, "int64"), { math.maxinteger, -1 })
  t.equal(math.type(ms.tensor(3, "int32"):item()), "integer")
end)

t.test("16-bit tensors round to nearest", function()
  t.equal(ms.tensor({ 1 + 2 ^ -7, 1 + 2 ^ -9 }, "bfloat16"), { 1 + 2 ^ -7, 1 })
  t.equal(ms.tensor(ms.tensor { 1 + 2 ^ -10, 1e6 }, "float16"), { 1 + 2 ^ -10, math.huge })
end)

t.test("bytes go in and out in the machine's order", function()
  t.equal(ms.from_bytes("a\0\255", nil, "uint8"), { 97, 0, 255 })
  t.equal(ms.from_bytes(string.pack("i2i2", -2, 300), { 2, 1 }, "int16", "int32"), { { -2 }, { 300 } })
  t.equal(ms.from_bytes(string.pack("I4", 4000000000), {}, "uint32"), 4000000000)
  t.equal(ms.from_bytes(string.pack("dd", 0.5, -3), nil, "float64").dtype, "float32")
  t.equal(ms.from_bytes("\0\7", nil, "bool"):bytes(), "\0\1")
  t.equal(ms.tensor({ 1.5, -2 }):bytes(), string.pack("ff", 1.5, -2))
end)

t.test("rows are views that outlive their tensor", function()
  local x = ms.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 } }
  local rows, row, none = x:rows(2, -1), x[-1], x:rows(4, 3)
  x = nil -- luacheck: ignore 311
  collectgarbage()
  t.equal({ rows, row, row[1]:item(), none.shape }, { { { 3, 4 }, { 5, 6 } }, { 5, 6 }, 5, { 0, 2 } })
end)

t.test("operators follow Lua's, with numbers on either side", function()
  local values = { -7, 2.5, 4 }
  local operators = { "a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "(a * a) ^ b", "-a + b" }
  for _, text in ipairs(operators) do
    local f = assert(load("local a, b = ... return " .. text))
    local left, right, both = {}, {}, {}
    for i, value in ipairs(values) do
      left[i], right[i], both[i] = f(value, 3), f(1.5, value), f(value, value)
    end
    local x = ms.tensor(values)
    t.close({ f(x, 3), f(1.5, x), f(x, x) }, { left, right, both }, nil, text)
  end
end)

t.test("a number does not widen a tensor", function()
  local ids, half = ms.tensor({ 7, -7 }, "int32"), ms.tensor({ 1, 2 }, "bfloat16")
  t.equal({ (ids + 1).dtype, ids // 2, ids % 2, ms.neg(ids).dtype }, { "int32", { 3, -4 }, { 1, 1 }, "int32" })
  t.equal({ (ids * 0.5).dtype, ids / 2 }, { "float32", { 3.5, -3.5 } })
  t.equal({ (half * 0.5).dtype, ms.div(1, half).dtype }, { "bfloat16", "bfloat16" })
end)

t.test("comparisons are methods, and give bools that combine", function()
  local x = ms.tensor { 1, 2, 3 }
  t.equal({ x:eq(2), x:ne(2) }, { { false, true, false }, { true, false, true } })
  t.equal({ x:lt(2), x:le(2) }, { { true, false, false }, { true, true, false } })
  t.equal({ x:gt(1) & ~x:ge(3), x:lt(2) | x:gt(2) }, { { false, true, false }, { true, false, true } })
  t.equal(ms.where(x:gt(1), x, -1), { -1, 2, 3 })
  blamed("return ms.ones { 2 } < 1", "x:lt(y)")
  blamed("local x = ms.ones { 2 } return ms.where(x == x, x, 0)", "where", "boolean", "x:eq(y)")
  blamed("local x = ms.ones { 2 } return x * (x ~= x)", "mul", "boolean")
end)

t.test("axes and slices count from 1, and stored indices from 0", function()
  local x = ms.arange(6):reshape { 2, 3 }
  t.equal({ x:sum(1), x:sum(-1, { keepdim = true }), x:sum { 1, 2 } }, { { 3, 5, 7 }, { { 3 }, { 12 } }, 15 })
  t.equal({ x:argmax(2), x:argmin(1), x:max(), x:mean(2) }, { { 2, 2 }, { 0, 0, 0 }, 5, { 1, 4 } })
  t.equal({ x:slice(2, 2, 3), x:slice(1, -1) }, { { { 1, 2 }, { 4, 5 } }, { { 3, 4, 5 } } })
  t.equal(x:transpose(), { { 0, 3 }, { 1, 4 }, { 2, 5 } })
  t.equal(ms.zeros({ 2, 3, 4 }):transpose(1, -1).shape, { 4, 3, 2 })
  t.equal(ms.zeros({ 2, 3, 4 }):permute({ 2, 3, 1 }).shape, { 3, 4, 2 })
  t.equal(ms.concat({ x, x:slice(2, 1, 1) }, 2), { { 0, 1, 2, 0 }, { 3, 4, 5, 3 } })
  t.equal(x:cast("float32"):gather(ms.tensor({ { 2 }, { 0 } }, "int64")), { { 2 }, { 3 } })
  t.equal(ms.matmul(x:cast "float32", ms.tensor { 1, 0, 2 }), { 4, 13 })
  t.equal(ms.tensor({ 3, 4 }):norm(), 5)
  blamed("return ms.ones { 2 }:sum(0)", "count from 1")
end)

t.test("losses divide once, by the count of scored items", function()
  t.close(ms.mse_loss(ms.tensor { 1, 2, 4 }, ms.tensor { 1, 0, 1 }), 13 / 3)
  local logits = ms.tensor({ { 0, math.log(3) }, { 5, 1 }, { 0, 0 } }, "float32")
  local labels = ms.tensor({ 1, -100, 0 }, "int64")
  local first, third = -math.log(0.75), math.log(2)
  t.close(ms.cross_entropy(logits, labels), (first + third) / 2)
  t.close(ms.cross_entropy(logits, labels, { reduction = "sum" }), first + third)
  t.close(ms.cross_entropy(logits, labels, { reduction = "none" }), { first, 0, third })
  t.equal(ms.cross_entropy(logits, ms.full({ 3 }, -100, { dtype = "int64" })), 0)
  t.equal(ms.mse_loss(ms.ones({ 2 }, { dtype = "bfloat16" }), 0).dtype, "float32")
end)

t.test("random numbers follow ms.init's seed, or their own", function()
  local function draws(seed)
    ms.init { seed = seed }
    return { ms.randn({ 3 }):totable(), ms.randn({ 3 }):totable(), ms.randn({ 3 }, { seed = 5 }):totable() }
  end
  local first, other = draws(1), draws(2)
  t.equal(draws(1), first)
  t.equal(other[3], first[3])
  assert(first[1][1] ~= first[2][1] and first[1][1] ~= other[1][1])
  local dice = ms.randint({ 200 }, { low = 1, high = 7 })
  t.equal({ dice:min(), dice:max() }, { 1, 6 })
end)

t.test("tensors print their type and values, and large ones only their edges", function()
  t.equal(tostring(ms.tensor { { 1, 2.5 }, { 3, 0 / 0 } }), "float32[2, 2]\n{{1, 2.5},\n {3, nan}}")
  t.equal(tostring(ms.arange(1000)), "int64[1000] {0, 1, 2, ..., 997, 998, 999}")
  t.equal(tostring(ms.tensor(true)), "bool[] true")
end)

t.test("the collector frees large tensors without being asked", function()
  local alive, most = setmetatable({}, { __mode = "k" }), 0
  for _ = 1, 60 do
    alive[ms.zeros { 1 << 20 }] = true
    local count = 0
    for _ in pairs(alive) do
      count = count + 1
    end
    most = math.max(most, count)
  end
  assert(most <= 8, most .. " tensors of 4 MiB were alive at once")
end)

t.test("sorted_pairs orders numbers, then strings, then booleans", function()
  local keys = {}
  for key, value in ms.sorted_pairs { b = 1, a = 1, [10] = 1, [2.5] = 1, [true] = 1, [false] = 1 } do
    keys[#keys + value] = key
  end
  t.equal(keys, { 2.5, 10, "a", "b", false, true })
  blamed("ms.sorted_pairs { [{}] = 1 }", "cannot be sorted")
end)

t.test("the clock moves forward, and the sources are the library's text", function()
  local start = ms.time()
  t.equal(ms.sources()["stdlib/init.lua"], t.read "stdlib/init.lua")
  assert(ms.time() > start)
end)

t.test("bad tensors and operands are errors at the script's line", function()
  blamed("ms.tensor { { 1, 2 }, { 3 } }", "data[2] has 1 elements", "[2, 2]")
  blamed("ms.tensor { 1, 'two' }", "data[2] must be a number", "'two'")
  blamed("ms.tensor({ 1.5 }, 'int64')", "must be an integer, not 1.5")
  blamed("ms.tensor({ 1 << 40 }, 'int32')", "a 32-bit integer")
  blamed("ms.tensor({ 1 }, 'flaot32')", "float32")
  blamed("ms.tensor { a = 1 }", "the key a")
  blamed("local loop = {} loop[1] = loop ms.tensor(loop)", "nested more than 8")
  blamed("ms.from_bytes('abc', { 2 }, 'uint16')", "takes 4 bytes", "has 3")
  blamed("ms.zeros { 2, -1 }", "zeros", "{ 2, -1 }")
  blamed("ms.zeros { 1 << 40, 1 << 40 }", "elements")
  blamed("ms.zeros { 1 << 20, 1 << 25 }", "128", "TiB")
  blamed("ms.randn({ 2 }, { sed = 1 })", "unknown option 'sed'", "'seed'")
  blamed("return ms.ones { 2, 3 } + ms.ones { 4 }", "add", "[2, 3]", "[4]")
  blamed("return ms.ones { 2 } + nil", "add", "'y' is missing")
  blamed("return ms.ones { 2 } + { 1, 2 }", "ms.tensor")
  blamed("return ms.ones { 2 } + 'one'", "the string 'one'")
  blamed("return ms.ones { 2 }:item()", "one element", "[2]")
  blamed("return ms.ones { 2 }[0]", "no row 0")
  blamed("return ms.ones { 2 }:rows(2, 3)", "2 to 3")
  blamed("ms.ones { 2 }[1] = 0", "never changes")
  blamed("return ms.mse_loss(ms.ones { 4, 1 }, ms.ones { 4 })", "[4, 1]", "[4]", "reshape")
  blamed("return ms.embedding(ms.ones { 3, 2 }, ms.tensor({ 3 }, 'int64'))", "embedding", "3")
  blamed("return ms.op('mat_mul')", "unknown op", "'matmul'")
  blamed("return ms.dropout(ms.ones { 2 }, 1)", "below 1")
end)

t.test("integers keep every digit from float64 bytes and in full", function()
  local bytes = string.pack("ddd", 16777217, -2.9, 1e300)
  t.equal(ms.from_bytes(bytes, nil, "float64", "int64"):totable(), { 16777217, -2, math.maxinteger })
  t.equal(ms.from_bytes(bytes:sub(1, 8), nil, "float64", "int32"):item(), 16777217)
  t.equal(ms.full({ 1 }, (1 << 53) + 1, { dtype = "int64" }):item(), (1 << 53) + 1)
  t.equal(ms.tensor({ 0.5 }, "float64").dtype, "float32")
end)

t.test("matmul broadcasts batches, ~ is exclusive or, and an option among the axes is refused", function()
  local x, y = ms.tensor { { { { 1, 2 } } }, { { { 3, 4 } } } }, ms.tensor { { { 1 }, { 0 } }, { { 1 }, { 1 } } }
  t.equal(ms.matmul(x, y):totable(), { { { { 1 } }, { { 3 } } }, { { { 3 } }, { { 7 } } } })
  t.equal(ms.matmul(ms.tensor { { 1, 2 } }, y):totable(), { { { 1 } }, { { 3 } } })
  t.equal((ms.tensor { true, true, false } ~ ms.tensor { true, false, false }):totable(), { false, true, false })
  t.fails(function()
    return x:sum { 1, keepdim = true }
  end, "'keepdim'")
end)
