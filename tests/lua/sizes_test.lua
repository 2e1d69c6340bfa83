local blamed = require "tests.lua.blame"
local ms = require "moonshard"
local t = require "tests.support"

-- A classifier and a regression with hand-written SGD, over `rows` rows.
local function build(rows)
  local main, startup = ms.Program(), ms.Program()
  local _ <close> = ms.program_guard(main, startup)
  local block = main:global_block()
  local x = block:create_var { name = "x", shape = { rows, 3 } }
  t.equal({ x.shape, x.ndim, x.dtype }, { { rows, 3 }, 2, "float32" })
  local labels = block:create_var { name = "labels", shape = { rows }, dtype = "int64" }
  local gain = block:create_parameter { name = "gain", shape = { 3 }, initializer = 1 }
  local hidden, held = ms.dropout(ms.nn.linear("fit", x * gain, 3), 0.25), x * gain
  held.stop_gradient = true
  local loss = ms.cross_entropy(hidden, labels) + ms.mse_loss(hidden, held) + hidden:reshape({ -1 }):mean()
  local gradients = ms.append_backward(loss)
  local _ <close> = main:optimized_guard()
  for _, pair in ipairs(gradients) do
    block:append_op { type = "sub", inputs = { X = pair[1], Y = 0.1 * pair[2] }, outputs = { Out = pair[1] } }
  end
  return main, startup, loss, hidden
end

t.test("a program with sizes of -1 trains as one built for each batch size does", function()
  local open, startup, loss, hidden = build(-1)
  t.equal({ hidden.shape, ms.concat({ hidden, hidden }, 2).shape, loss.shape }, { { -1, 3 }, { -1, 6 }, {} })
  t.equal(tostring(open):find "5040", nil, tostring(open))
  local executor, scope, expected_scope = ms.Executor(), ms.Scope(), ms.Scope()
  executor:run(startup, { scope = scope })
  executor:run((select(2, build(1))), { scope = expected_scope })
  for step, rows in ipairs { 4, 1, 7, 4 } do
    local feed = { x = ms.randn({ rows, 3 }, { seed = step }), labels = ms.randint({ rows }, { high = 3 }) }
    local fixed, _, fixed_loss = build(rows)
    fixed.runs = open.runs -- the same dropout
    for _, pair in ipairs { { open, fixed }, { open:clone(true), fixed:clone(true) } } do
      collectgarbage()
      local found = { executor:run(pair[1], { feed = feed, fetch = { loss, "gain" }, scope = scope }) }
      local run = { feed = feed, fetch = { fixed_loss, "gain" }, scope = expected_scope }
      t.close(found, { executor:run(pair[2], run) }, { rtol = 1e-6 })
    end
  end
end)

t.test("an open size is checked against the feed, and is never a number to compute with", function()
  local prelude = "local P = ms.Program() local b = P:global_block() "
    .. "local x, y = b:create_var { name = 'x', shape = { -1, 2 } }, b:create_var { name = 'y', shape = { -1, 2 } } "
  local run = prelude .. "ms.Executor():run(P, { fetch = { x + y }, feed = "
  blamed(run .. "{ x = ms.ones { 3, 3 }, y = ms.ones { 3, 2 } } })", "'x'", "[3, 3]", "[-1, 2]")
  blamed(run .. "{ x = ms.ones { 3, 2 }, y = ms.ones { 4, 2 } } })", "add", "'x' as [3, 2], 'y' as [4, 2]")
  blamed(run .. "{ x = ms.ones { 3, 2 } } })", "'y'", "put it in the feed")
  blamed(prelude .. "return x + ms.ones { 3 }", "[-1, 2]", "[3]")
  blamed(prelude .. "return x:sum() / x:size(1)", "not known until it is fed")
end)

t.test("an initializer on a guard's main program fills the parameter at startup only", function()
  local main, startup, executor, scope = ms.Program(), ms.Program(), ms.Executor(), ms.Scope()
  do
    local _ <close> = ms.program_guard(main, startup)
    local w = main:global_block():create_parameter { name = "w", shape = { 1 }, initializer = 1 }
    main:global_block():append_op { type = "add", inputs = { w, 1 }, outputs = { w } }
  end
  for _, program in ipairs { startup, main, main } do
    executor:run(program, { scope = scope })
  end
  t.equal(scope:find_var("w"):get_tensor():item(), 3)
end)

t.test("a second loss leaves the first one's gradients alone", function()
  local program = ms.Program()
  local x = program:global_block():create_var { name = "x", shape = { 1 } }
  local first = ms.gradients((x * x * x):sum(), x)[1]
  local second, other = ms.gradients(first:sum(), x)[1], ms.gradients((5 * x):sum(), x)[1]
  local a, b, c = ms.Executor():run(program, { feed = { x = { 3 } }, fetch = { first, second, other } })
  t.equal({ a:item(), b:item(), c:item(), first.name, second.name }, { 27, 18, 5, "x@GRAD", "x@GRAD@1" })
end)

t.test("mse_loss refuses feeds whose open sizes differ, rather than broadcast them", function()
  local program = ms.Program()
  local _ <close> = ms.program_guard(program)
  local y = program:global_block():create_var { name = "y", shape = { -1, 2 } }
  local target = program:global_block():create_var { name = "target", shape = { -1, 2 } }
  local loss = ms.mse_loss(y, target)
  local function run(rows)
    local feed = { y = ms.tensor { { 1, 2 }, { 3, 4 } }, target = ms.tensor(rows) }
    return ms.Executor():run(program, { feed = feed, fetch = { loss } }):item()
  end
  t.equal(run { { 1, 2 }, { 3, 6 } }, 1)
  t.fails(function()
    run { { 1, 2 } }
  end, "the prediction is [2, 2], but the target is [1, 2]")
end)
