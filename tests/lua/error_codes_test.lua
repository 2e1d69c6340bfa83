-- An error is a string, and `ms.error_code` says what kind it is.
local ms = require "moonshard"
local t = require "tests.support"

local function code_of(f, ...)
  local done, message = pcall(f, ...)
  t.equal({ done, type(message) }, { false, "string" })
  return ms.error_code(message) or "none", message
end

local function evaluate(model)
  local trainer <close> = ms.Trainer { model = model }
  return trainer:evaluate { x = ms.ones { 4, 2 } }
end

t.test("an error has the code of its cause", function()
  t.equal(code_of(ms.matmul, ms.ones { 2, 3 }, ms.ones { 2, 3 }), "shape")
  t.equal(code_of(ms.op, "matmul", { ms.arange(2), ms.arange(2) }), "dtype")
  t.equal(code_of(ms.op, "no_such_op", {}), "invalid")
  t.equal(code_of(ms.op, "embedding", { ms.ones { 2, 3 }, ms.tensor({ 2 }, "int64") }), "data")
  t.equal(code_of(ms.zeros, { 1 << 50 }), "memory")
end)

t.test("a script's own error has no code, whatever its words", function()
  code_of(ms.zeros, { 1 << 50 })
  t.equal(code_of(error, "my model needs 2 GiB, but has 1 GiB free for it"), "none")
  t.equal({ ms.error_code {}, ms.error_code(nil) }, {})
end)

t.test("a code outlasts words that are put around its message", function()
  local _, message = code_of(ms.zeros, { 1 << 50 })
  t.equal(code_of(error, "while loading: " .. message .. "; giving up"), "memory")
end)

t.test("a model that does not fit is an error about memory, also with advice added", function()
  local code, message = code_of(evaluate, function(batch)
    return (batch.x:sum() * ms.param("w", { 1 << 44 })):sum()
  end)
  t.equal(code, "memory")
  t.contains(message, "the parameters need", "layout")
end)
