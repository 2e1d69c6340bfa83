-- What the ops say about bad input: the op, the values seen and a way out, at the script's line.
local ms = require "moonshard"
local t = require "tests.support"

local function x(...)
  return ms.zeros { ... }
end

local function typed(dtype, ...)
  return ms.zeros({ ... }, { dtype = dtype })
end

local function ids(list)
  return ms.tensor(list, "int64")
end

local function refuses(op, operands, attrs, ...)
  t.fails(function()
    ms.op(op, operands, attrs)
  end, "errors_test.lua:", op .. ": ", ...)
end

t.test("creation refuses impossible shapes and ranges", function()
  refuses("fill_constant", {}, { shape = { 2, -3 } }, "[2, -3]", "negative")
  refuses("fill_constant", {}, { shape = { 1 << 40, 1 << 40 } }, "beyond the limit")
  refuses("fill_constant", {}, { shape = { 1, 1, 1, 1, 1, 1, 1, 1, 1 } }, "9 dimensions", "limit is 8")
  refuses("fill_constant", {}, { dtype = "int32", value = 2 ^ 31 }, "2147483648", "int32")
  refuses("fill_constant", {}, { dtype = "int64", value = 0.5 }, "0.5", "int64", "float32")
  refuses("arange", {}, { count = -1 }, "count = -1")
  refuses("arange", {}, { count = 3, step = 0.5 }, "step = 0.5", "use dtype float32")
  refuses("random_uniform", {}, { min = 2, max = 1 }, "min = 2 and max = 1")
  refuses("random_uniform", {}, { max = math.huge }, "finite")
  refuses("random_normal", {}, { std = -1 }, "std = -1", "at least 0")
  refuses("random_normal", {}, { dtype = "int64" }, "not int64")
  refuses("random_integers", {}, { min = 3, max = 3 }, "max is excluded")
  refuses("random_integers", {}, { max = 1 << 40, dtype = "int32" }, "2^31")
end)

t.test("element-wise ops name both shapes and the axis that differs", function()
  refuses("add", { x(3, 7), x(5) }, {}, "x [3, 7] and y [5]", "axis -1 has sizes 7 and 5", "reshape")
  refuses("where", { typed("bool", 2, 1), x(3), x(4, 3) }, {}, "condition [2, 1] and y [4, 3]", "axis -2")
  refuses("where", { x(3), x(3), x(3) }, {}, "condition", "float32[3]", "comparison")
  refuses("clamp", { x(3) }, { min = 1, max = 0 }, "min = 1 is above max = 0")
  refuses("clamp", { x(3) }, { min = 0 / 0 }, "min")
end)

t.test("matmul names its operands' shapes and dtypes", function()
  refuses("matmul", { x(2, 3), x(4, 5) }, {}, "x [2, 3] and y [4, 5]", "3 and 4", "transpose_y")
  refuses("matmul", { x(2, 3), x(3, 5) }, { transpose_y = true }, "y [3, 5] transposed", "3 and 5")
  refuses("matmul", { x(2, 2, 3), x(4, 3, 5) }, {}, "[2, 2, 3]", "[4, 3, 5]", "batch dimensions", "expand")
  refuses("matmul", { x(2, 3), typed("bfloat16", 3, 5) }, {}, "float32[2, 3]", "bfloat16[3, 5]", "cast")
  refuses("matmul", { typed("int64", 2, 2), typed("int64", 2, 2) }, {}, "int64[2, 2]", "cast it to float32")
  refuses("matmul", { x(), x(3, 5) }, {}, "[..., k]", "[]")
  refuses("matmul", { x(2, 3), x(3, 5), x(4) }, {}, "bias must be float32[5], but is float32[4]")
end)

t.test("axes are checked, and named from 1", function()
  refuses("reduce_sum", { x(2, 3) }, { axes = { 3 } }, "no axis 3 in shape [2, 3]")
  refuses("reduce_max", { x(2, 3) }, { axes = { 2, -1 } }, "axis 2", "twice")
  refuses("argmax", { x(2, 0) }, {}, "[2, 0]", "no element")
  refuses("softmax", { x(2, 3) }, { axis = -3 }, "no axis -3")
  refuses("transpose", { x(2, 3, 4) }, { axes = { 2, 1 } }, "3 axes, but 2 are listed")
  refuses("transpose", { x(2, 3) }, { axes = { 1, 1 } }, "axis 1", "twice")
  refuses("transpose", { x(3) }, {}, "[3]", "[..., rows, columns]")
end)

t.test("shape ops say what does not fit", function()
  refuses("reshape", { x(2, 3) }, { shape = { 4, -1 } }, "[2, 3] has 6 elements", "[4, -1]")
  refuses("reshape", { x(2, 3) }, { shape = { -1, -1 } }, "one size of -1")
  refuses("reshape", { x(0, 3) }, { shape = { 0, -1 } }, "give the size")
  refuses("reshape", { x(0) }, { shape = { 1 << 32, 1 << 32 } }, "beyond the limit")
  refuses("expand", { x(2, 3) }, { shape = { 4, 3 } }, "[2, 3] does not broadcast to [4, 3]")
  refuses("slice", { x(2, 5) }, { axis = 2, first = 0, last = 2 }, "0 to 2", "axis 2", "from 1 to 5")
  refuses("slice", { x(2, 5) }, { axis = 2, last = 6 }, "1 to 6", "[2, 5]")
  refuses("slice", { x(2, 5) }, { axis = 2, step = 0 }, "step = 0")
  refuses("concat", { { x(2, 3), x(2, 3), x(2, 4) } }, {}, "item 3 has [2, 4]", "only along axis 1")
  refuses("gather", { x(2, 3), ids { 0, 1 } }, {}, "x [2, 3] and index [2]")
end)

t.test("layers check their parameters and rates", function()
  refuses("layer_norm", { x(3, 7), x(5) }, {}, "gain [5]", "x [3, 7]")
  refuses("layer_norm", { x(3, 7), typed("float16", 7) }, {}, "float16[7]", "cast")
  refuses("layer_norm", { x(3, 7) }, { epsilon = -1 }, "epsilon = -1")
  refuses("dropout", { x(3) }, { rate = 1 }, "rate = 1", "below 1")
  refuses("embedding", { x(7, 3), x(2) }, {}, "ids must hold integers", "float32[2]", "int64")
  refuses("cross_entropy", { x(4, 7), ids { 1, 2 } }, {}, "logits [4, 7] need labels of shape [4]", "[2]")
  refuses("cross_entropy", { x(1, 7), ids { 1 } }, { label_smoothing = 2 }, "label_smoothing = 2")
end)

t.test("attention checks its heads and lengths", function()
  local q = x(2, 4, 12)
  refuses("attention", { q, q, q }, { heads = 5 }, "[2, 4, 12]", "heads = 5")
  refuses("attention", { q, x(2, 4, 9), x(2, 4, 9) }, { heads = 4 }, "4 heads of size 3", "[2, 4, 9]", "divisor of 4")
  refuses("attention", { q, q, x(2, 3, 12) }, { heads = 4 }, "k [2, 4, 12] and v [2, 3, 12]")
  refuses("attention", { q, x(2, 3, 12), x(2, 3, 12) }, { heads = 4, causal = true }, "no key", "drop causal")
  refuses("attention", { q, q, q }, { heads = 4, dropout = -0.1 }, "dropout = -0.1")
end)

t.test("an id, label or index out of range is named", function()
  refuses("embedding", { x(7, 3), ids { 2, 9 } }, {}, "id 9", "vocabulary size")
  refuses("embedding", { x(7, 3), ms.tensor({ -1 }, "int32") }, {}, "id -1")
  refuses("cross_entropy", { x(2, 7), ids { -100, 7 } }, {}, "label 7", "ignore_index")
  refuses("gather", { x(2, 3), ids { { 3 }, { 0 } } }, {}, "index 3", "size of the axis") -- not the next row's first
end)

t.test("a gradient op appended by hand checks what it reads", function()
  refuses("softmax_grad", { x(2, 3), x(2, 2) }, {}, "y must be float32[2, 3]")
  refuses("layer_norm_grad", { x(2, 3), x(3), x(2, 3), x(1), x(2) }, {}, "mean must be float32[2]")
  refuses("cross_entropy_grad", { x(2, 3), ids { 0, 1 }, x(2), x(3) }, {}, "dloss must be float32[2]")
  refuses("matmul_weight_grad", { x(2, 3), x(4, 5) }, {}, "y must be float32[2, 5]")
  refuses("slice_grad", { x(4) }, { axis = 1, first = 2, size = 4 }, "dy must be float32[3]")
  refuses("embedding_grad", { x(3, 2), ids { 0, 1 } }, { rows = 4 }, "[3, 2]", "[2]")
end)

t.test("a loss that depends on a by-product is refused, not given a wrong gradient", function()
  local program = ms.Program()
  local _ <close> = ms.program_guard(program)
  local input = program:global_block():create_var { name = "x", shape = { 2, 3 }, dtype = "float32" }
  local out, mean = ms.op("layer_norm", { input }, {})
  t.fails(function()
    ms.gradients(out:sum() + mean:sum(), { input })
  end, "layer_norm", "'mean'", "ms.detach")
end)
