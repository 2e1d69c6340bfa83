local blamed = require "tests.lua.blame"
local ms = require "moonshard"
local t = require "tests.support"

local function types(program)
  local list = {}
  for i, op in ipairs(program:global_block().ops) do
    list[i] = op.type
  end
  return list
end

t.test("append_op infers shapes, and takes names, lists and Paddle's slot spellings", function()
  local program = ms.Program()
  local block = program:global_block()
  local x = block:create_var { name = "x", shape = { 2, 1 }, dtype = "float32" }
  local y = block:create_var()
  t.equal({ y.shape, y.dtype }, {})
  local op =
    block:append_op { type = "concat", inputs = { X = { x, "x" } }, outputs = { Out = y }, attrs = { axis = 2 } }
  t.equal({ y.shape, y.dtype }, { { 2, 2 }, "float32" })
  t.equal({ op.type, op.attrs.axis, op.outputs[1].name }, { "concat", 2, y.name })
  local by_variable, by_name = ms.Executor():run(program, { feed = { x = { { 1 }, { 2 } } }, fetch = { y, "x" } })
  t.equal({ by_variable, by_name }, { { { 1, 1 }, { 2, 2 } }, { { 1 }, { 2 } } })
end)

t.test("create_var reuses a name unless it conflicts", function()
  local block = ms.Program():global_block()
  local x = block:create_var { name = "x", shape = { 2 }, dtype = "int64", persistable = true }
  assert(block:create_var { name = "x" } == x and block:var "x" == x and x.block == block)
  t.equal({ block:has_var "x", block:has_var "y", #block.vars }, { true, false, 1 })
  for _, conflict in ipairs { { shape = { 3 } }, { dtype = "float32" }, { persistable = false } } do
    conflict.name = "x"
    t.fails(function()
      block:create_var(conflict)
    end, "'x'")
  end
end)

t.test("writing a variable again makes a new version, and gradients see the old one", function()
  local program = ms.Program()
  local block = program:global_block()
  local x = block:create_var { name = "x", shape = { 2 }, dtype = "float32" }
  local h = x * 2
  block:append_op { type = "mul", inputs = { x = h, y = h }, outputs = { out = h } }
  local gradient = ms.gradients(h:sum(), { x })[1]
  t.equal(gradient.name, "x@GRAD")
  local fetched = { ms.Executor():run(program, { feed = { x = { 1, 3 } }, fetch = { h, gradient } }) }
  t.equal(fetched, { { 4, 36 }, { 8, 24 } })
end)

t.test("startup and main programs meet by name in a scope", function()
  local main, startup, scope, executor = ms.Program(), ms.Program(), ms.Scope(), ms.Executor()
  startup:global_block():create_parameter { name = "n", shape = { 1 }, initializer = 5 }
  startup:global_block():create_parameter { name = "n", shape = { 1 }, initializer = 9 } -- filled already
  local n = main:global_block():create_parameter { name = "n", shape = { 1 } }
  main:global_block():append_op { type = "add", inputs = { x = n, y = 1 }, outputs = { out = n } }
  t.fails(function()
    executor:run(main, { scope = scope })
  end, "'n'", "startup")
  t.equal(scope:find_var "n", nil)
  executor:run(startup, { scope = scope })
  executor:run(main, { scope = scope }) -- every op runs, though nothing is fetched
  local before = scope:find_var("n"):get_tensor()
  executor:run(main, { scope = scope:new_scope() })
  t.equal({ before, scope:find_var("n"):get_tensor(), scope:names() }, { { 6 }, { 7 }, { "n" } })
  scope:find_var("n"):set_tensor(ms.tensor { 40 })
  t.equal(executor:run(main, { scope = scope, fetch_list = { n } }), { 41 })
  t.equal(ms.global_scope():find_var "n", nil)
end)

t.test("under program_guard every op is appended, and a hand-built descent converges", function()
  local main, startup, scope = ms.Program(), ms.Program(), ms.Scope()
  local loss, pairs_
  do
    local _ <close> = ms.program_guard(main, startup)
    assert(ms.default_main_program() == main and ms.default_startup_program() == startup)
    assert(ms.is_variable(ms.ones { 1 }) and ms.is_variable(ms.tensor(1) + 1))
    local _ <close> = ms.name_scope "fit"
    local w = ms.param("w", { 2 }, { init = 0 })
    ms.param("unused", { 2 })
    local frozen = ms.param("frozen", { 2 }, { init = 1, trainable = false })
    loss = ms.mse_loss(w * frozen, ms.tensor { 3, -1 })
    pairs_ = ms.append_backward(loss)
    local _ <close> = main:optimized_guard()
    main:global_block():append_op { type = "sub", inputs = { x = w, y = pairs_[1][2] * 0.5 }, outputs = { out = w } }
  end
  assert(ms.is_tensor(ms.ones { 1 }))
  t.equal({ #pairs_, pairs_[1][1].name, pairs_[1][2].name }, { 1, "fit.w", "fit.w@GRAD" })
  local executor <close> = ms.Executor()
  executor:run(startup, { scope = scope })
  t.equal(executor:run(main, { scope = scope, fetch = { loss } }), 5)
  t.equal(scope:find_var("fit.w"):get_tensor(), { 1.5, -0.5 })

  local test = main:clone { for_test = true }
  for _ = 1, 2 do
    t.equal(executor:run(test, { scope = scope, fetch = { loss } }), 1.25)
  end
  local roles = {}
  for _, op in ipairs(main:global_block().ops) do
    roles[op.role] = true
  end
  t.equal(roles, { [0] = true, [256] = true, [257] = true, [1] = true, [2] = true })
end)

t.test("stop_gradient, detach and no_grad_set each cut a branch", function()
  local function gradient(cut)
    local program = ms.Program()
    local x = program:global_block():create_var { name = "x", shape = {}, dtype = "float32" }
    local square = x * x
    square.stop_gradient = cut == "stop_gradient"
    local loss = (cut == "detach" and ms.detach(square) or square) + x
    local dx = ms.gradients(loss, { x }, { no_grad_set = { cut == "no_grad_set" and square or nil } })[1]
    return ms.Executor():run(program, { feed = { x = 3 }, fetch = { dx } })
  end
  t.equal({ gradient(), gradient "stop_gradient", gradient "detach", gradient "no_grad_set" }, { 7, 1, 1, 1 })
end)

t.test("dropout changes with each run, and a clone for testing has none", function()
  local program, executor = ms.Program(), ms.Executor()
  local _ <close> = ms.program_guard(program)
  local y = ms.dropout(ms.ones { 64 }, 0.5)
  local test, copy = program:clone(true), program:clone()
  ms.exp(y)
  t.equal(types(copy), { "fill_constant", "dropout" })
  assert(executor:run(program, { fetch = { y } }):bytes() ~= executor:run(program, { fetch = { y } }):bytes())
  t.equal(executor:run(test, { fetch = { y } }):bytes(), string.pack("f", 1):rep(64))
end)

t.test("an executor sees the ops appended since its last run", function()
  local program, executor = ms.Program(), ms.Executor()
  local block = program:global_block()
  local x = block:create_var { name = "x" }
  for value = 1, 20 do
    block:append_op { type = "fill_constant", outputs = { out = x }, attrs = { value = value } }
    t.equal(executor:run(program, { fetch = { x } }), value)
  end
end)

t.test("unique names count per key, and a guard starts afresh", function()
  local _ <close> = ms.unique_name.guard()
  t.equal({ ms.unique_name.generate "a", ms.unique_name.generate "b" }, { "a_0", "b_0" })
  do
    local _ <close> = ms.unique_name.guard "inner_"
    t.equal(ms.unique_name.generate "a", "inner_a_0")
  end
  t.equal(ms.unique_name.generate "a", "a_1")
end)

t.test("an error inside a guard ends it", function()
  blamed("local _ <close> = ms.program_guard(ms.Program()) ms.name_scope 'left open' ms.exp()", "exp")
  t.equal({ ms.is_tensor(ms.ones { 1 }), ms.scoped_name() }, { true, "" })
end)

t.test("a variable keeps its program alive", function()
  local x = ms.Program():global_block():create_var { name = "x", shape = { 2 }, dtype = "float32" }
  collectgarbage()
  collectgarbage()
  t.equal({ tostring(x), (x + x).shape, types(x.program) }, { "variable 'x': float32[2]", { 2 }, { "add" } })
end)

t.test("gradients are per rank, and a collective's is its transpose", { ranks = 2 }, function()
  local program = ms.Program()
  local x = program:global_block():create_var { name = "x", shape = { 1 }, dtype = "float32" }
  local gathered = ms.all_gather(x * x, { group = ms.mesh().dp })
  local loss = (gathered * ms.tensor { 1, 10 } * (ms.rank() + 1)):sum()
  local dx = ms.gradients(loss, { x })[1]
  local all, gradient = ms.Executor():run(program, { feed = { x = { ms.rank() + 2 } }, fetch = { gathered, dx } })
  t.equal({ all, gradient }, { { 4, 9 }, { ms.rank() == 0 and 4 * 3 or 6 * 30 } })
end)

t.test("ranks may build different ops around a send and its recv", { ranks = 2 }, function()
  local program = ms.Program()
  local guard = ms.program_guard(program)
  local fetch = ms.rank() == 1 and { ms.recv({ 2 }, 0) + 1 } or { ms.send(ms.tensor { 5, 6 }, 1) }
  guard:close()
  t.equal(ms.Executor():run(program, { fetch = fetch }), ms.rank() == 1 and { 6, 7 } or nil)
end)

t.test("ranks that disagree on a program's collectives get an error, and can go on", { ranks = 2 }, function()
  local function run(build)
    local program = ms.Program()
    local _ <close> = ms.program_guard(program)
    return ms.Executor():run(program, { fetch = { build() } })
  end
  for _, disagreement in ipairs {
    function()
      return ms.all_reduce(ms.ones { 2 + ms.rank() })
    end,
    function()
      return ms.all_reduce(ms.ones { 2 }, { op = ms.rank() == 0 and "sum" or "max" })
    end,
    function()
      local x = ms.all_reduce(ms.ones { 2 })
      return ms.rank() == 0 and ms.broadcast(x) or x
    end,
  } do
    t.fails(function()
      run(disagreement)
    end, "block_test.lua:", "rank")
  end
  t.equal(ms.all_reduce(ms.ones { 1 }), { 2 })
end)

t.test("a bad op is refused when it is appended, and leaves the program as it was", function()
  local prelude = "P = ms.Program() local b = P:global_block() "
    .. "local x = b:create_var { name = 'x', shape = { 2 }, dtype = 'float32' } "
  local function append(fields, ...)
    blamed(prelude .. "_G.refused = P b:append_op { " .. fields .. " }", ...)
    t.equal(types(_G.refused), {})
  end
  append("type = 'al_reduce'", "unknown op 'al_reduce'", "'all_reduce'")
  append("type = 'exp', input = {}", "unknown option 'input'", "'inputs'")
  append("type = 'exp', inputs = { x = x }, outputs = { ou = x }", "unknown output 'ou'", "'out'")
  append("type = 'exp', outputs = { out = x }", "the input 'x' is missing")
  append("type = 'exp', inputs = { x = x }", "the output 'out' is missing")
  append("type = 'exp', inputs = { x = { x, x } }, outputs = { out = x }", "takes one variable")
  append("type = 'exp', inputs = { x = x, X = x }, outputs = { out = x }", "given twice")
  append("type = 'exp', inputs = { x = 'y' }, outputs = { out = x }", "no variable 'y'")
  append("type = 'exp', inputs = { x = x }, outputs = { out = 1 }", "an output must be a variable")
  append("type = 'reduce_sum', inputs = { x = x }, outputs = { out = x }", "'x'", "[2]", "[]")
  local reduce = "type = 'all_reduce', inputs = { x = x }, outputs = { out = x }, attrs = "
  append(reduce .. "{ ringid = 0 }", "unknown attribute 'ringid'", "'ring_id'")
  append(reduce .. "{ ring_id = 'zero' }", "ring_id must be an integer")
  append("type = 'sum'", "'reduce_sum'")
  append("type = 'elementwise_add'", "'add'")
  append("type = 'c_allreduce_max'", "all_reduce with reduce_type = 'max'")
  append(reduce .. "{ reduce_type = 'summ' }", "'summ'", "'sum'")
  append(reduce .. "{ op_role = 'optimise' }", "'optimize'")
  append("type = 'softmax', inputs = { x = x }, outputs = { out = x }, attrs = { axis = 0 }", "count from 1")
  _G.refused = nil

  blamed(prelude .. "b.create_var { name = 'y' }", "colon")
  blamed(prelude .. "return x:item()", "no values")
  blamed(prelude .. "x.shape = { 3 }", "cannot set 'shape'")
  blamed(prelude .. "return b:create_var { name = 'y', dtype = 'float32' } + 1", "'y'", "shape")
  blamed(prelude .. "local _ <close> = ms.program_guard(ms.Program()) return x + 1", "another program")
  blamed(prelude .. "ms.append_backward(x * 2)", "one float", "[2]")
  blamed(prelude .. "ms.Executor():run(P, { fetch = { x + 1 } })", "'x'")
  blamed(prelude .. "ms.Executor():run(P, { feed = { x = { 1 } }, fetch = { x + 1 } })", "'x'", "[1]", "[2]")
  blamed(prelude .. "ms.Executor():run(P, { feed = { xx = { 1, 2 } } })", "no variable 'xx'")
  blamed(prelude .. "ms.all_reduce(x, { group = 7 }) ms.Executor():run(P, { feed = { x = { 1, 2 } } })", "no ring 7")
  blamed(prelude .. "local q = ms.Program() ms.Executor():run(q, { fetch = { x } })", "'x'", "another program")
  blamed(prelude .. "ms.Executor():run(b)", "must be an ms.Program")
  blamed(prelude .. "local s = ms.Scope() s:close() ms.Executor():run(P, { scope = s })", "closed")
  blamed("ms.param('w', { 2 })", "model or a program_guard")
end)
