-- Mistakes in a model or in the use of its Trainer.
local blamed = require "tests.lua.blame"
local ms = require "moonshard"
local t = require "tests.support"

local PRELUDE = "local batch = { x = ms.ones { 4, 2 }, y = ms.ones { 4, 2 } } "
  .. "local function plain(batch) return ms.mse_loss(batch.x * ms.param('w', { 2 }), batch.y), { y = batch.x } end "
  .. "local function new(model, micro) "
  .. "return ms.Trainer { model = model or plain, optimizer = ms.optim.sgd {}, micro_batch_size = micro } end\n"

-- The mistake is on the model's own line.
local function in_model(body, ...)
  return blamed(PRELUDE .. "new(function(batch)\n" .. body .. " -- here\nend, 2):step(batch)", ...)
end

-- The mistake only shows at the call.
local function in_call(code, ...)
  return blamed(PRELUDE .. code .. " -- here", ...)
end

t.test("an error names the function that was called, and not the ops that it is made of", function()
  in_call("ms.sum(batch.x, 3)", ": sum: there is no axis 3")
  in_call("ms.mean(batch.x, 'rows')", ": mean: axes")
  in_call("ms.max('x')", ": max: an operand")
  in_call("ms.permute(batch.x, { 1, 1 })", ": permute: ")
  in_model("return batch.x:prod(3)", ": prod: there is no axis 3")
  local beyond = "ms.scatter_add(batch.x * ms.param('w', { 2 }), 2, batch.y:cast 'int64' + 5, 1):sum()"
  in_model("return " .. beyond, ": scatter_add: index 6 is outside")
  local q = "local q = (batch.x * ms.param('w', { 2 })):reshape { 4, 1, 2 } "
  local slope = "return ms.gradients(ms.attention(q, q, q):sum(), { batch.x })[1]:sum()"
  in_model(q .. slope, ": attention: it has no second derivative")
end)

t.test("a mistake in a model names the model's line, even in a tail call", function()
  in_model("return ms.mse_loss(batch.x, batch.z)", "mse_loss", "target", "nil")
  in_model("return ms.nn.linear('a', batch.x, 0)", "linear 'a'")
  in_model("return batch.x:matmul(batch.y)", "matmul", "[4, 2]")
  in_model("if batch.x:sum() > 0 then end", "x:gt(y)")
  in_model("print(batch.x:item())", "'batch.x' is a variable")
  in_model("return ms.all_reduce(batch.x)", "no collectives")
  in_model("ms.init {}", "inside a model")
  in_model("ms.layer 'a' return batch.x:sum()", "ms.layer was never closed", "<close>")
  in_model("return (batch.x * ms.param('w', { 2 })):sum():exp()", "microbatch")
end)

t.test("a mistake in a parameter names it", function()
  in_model("ms.param('w', { 2 }) ms.param('w', { 2 })", "param 'w' already exists", "reuse = true")
  local reuse = "local _ <close> = ms.name_scope('s', { reuse = true }) "
  in_model(reuse .. "ms.param('w', { 2 }) ms.param('w', { 3 })", "'s.w'", "[2]", "[3]")
  in_model("ms.param('w', { 2, 0 })", "param 'w'", "at least 1")
  in_model("ms.param('w', 2)", "param 'w'", "list of sizes")
  in_model("ms.param('', { 2 })", "must not be empty")
  in_model("ms.param('w', { 2 }, { int = 1 })", "'int'", "'init'")
  in_model("ms.param('w', { 2 }, { init = ms.tensor { 1 } })", "param 'w'", "[2]", "[1]")
  in_model("ms.param('w', { 2 }, { init = function() end })", "param 'w'", "nil")
  in_model("ms.param('w', { 2 }, { placement = { tp = ms.split(2) } })", "no axis 2", "[2]")
  in_model("ms.param('w', { 6 }, { placement = { tp = ms.split(1, 4) } })", "multiple of the unit 4")
  in_model("ms.param('w', { 2 }, { placement = { tp = 1 } })", "tp must be")
  in_model("ms.param('w', {}, { init = function() return ms.param('u', {}) end })", "initializer of 'w'")
  in_model("batch.x.block:create_parameter { name = 'w', shape = { 2 } }", "'w'", "ms.param")
  in_model("ms.split(0)", "count from 1")
  in_model("ms.param('weight', { 2 }) ms.get_param 'wieght'", "no parameter 'wieght'", "'weight'")
end)

t.test("a mistake in a Trainer's options, batch or results names the call's line", function()
  in_call("ms.Trainer {}", "'model' is required")
  in_call("ms.Trainer { model = plain, microbatch_size = 2 }", "'micro_batch_size'")
  in_call("ms.Trainer { model = plain, dtype = 'int64' }", "'bfloat16'")
  in_call("ms.Trainer { model = plain, schedule = '1f2b' }", "'1f1b'")
  in_call("ms.Trainer { model = plain, optimizer = { lr = 1 } }", "ms.optim")
  in_call("ms.Trainer { model = plain, recompute = 'all' }", "'selective' or 'full'")
  in_call("ms.Trainer { model = plain }:step(batch)", "no optimizer")
  in_call("new().step(batch)", "colon")
  in_call("new():step(batch.x)", "table of feeds")
  in_call("new():step { batch.x }", "names its feeds")
  in_call("new():step { x = { 1, 2 } }", "the feed 'x'", "ms.tensor")
  in_call("new():step { x = batch.x, y = ms.ones { 3, 2 } }", "'y' has 3 rows", "'x' has 4", "ms.unbatched")
  in_call("new():step(batch, { updat = false })", "'update'")
  in_call("new(function() end):step(batch)", "no loss")
  in_call("new(function(b) return b.x end):step(batch)", "one float", "[4, 2]")
  in_call("new(function(b) return { y = b.x } end):step(batch)", "return nil, outputs")
  in_call("new(function(b) return b.x:sum(), b.x end):step(batch)", "named outputs")
  in_call("new(function(b) return b.x:sum() end):step(batch)", "reaches the loss")
  in_call("new(function(b) return plain(b), { lr = 1 } end):step(batch)", "'lr'", "rename")
  in_call("new():predict(batch, { outputs = { 'z' } })", "no output 'z'")
  in_call("new():param 'w'", "prepare")
  in_call("local t = new() t:prepare(batch) t:grad 'w'", "until a step has run")
  in_call("local t = new() t:prepare(batch) t:set_param('w', ms.ones { 3 })", "[2]", "[3]")
  in_call("new():set { rate = 1 }", "unknown option 'rate'")
  in_call("local t = new() ms.init {} t:step(batch)", "before the latest ms.init")
  in_call("local kept new(function(b) kept = b.x return plain(b) end):step(batch) ms.exp(kept)", "an earlier call")
end)

t.test("parameters cannot change with the batch", function()
  local sized = "local t = new(function(b) return (b.x * ms.param('w', b.x.shape)):sum() end) t:step(batch) "
  in_call(sized .. "t:step { x = ms.ones { 5, 2 } }", "'w' exists as float32[4, 2]", "float32[5, 2]")
  local grown = "local t = new(function(b) return plain(b) + (b.z and ms.param('v', {}) or 0) end) t:step(batch) "
  in_call(grown .. "batch.z = 1 t:step(batch)", "trains 'v'", "scope")
end)

t.test("parameters or a plan beyond the free memory are refused, and nothing is made", function()
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd {},
    model = function()
      return ms.param("small", { 2 }):sum() + ms.param("huge", { 1 << 22, 1 << 22 }):sum()
    end,
  }
  t.fails(function()
    trainer:step {}
  end, "mistakes_test.lua:", "128", "TiB", "free", "'huge'")
  t.equal(trainer.scope:names(), {})
  local wide = "(b.x:reshape { 4, 2, 1, 1 } * ms.ones { 1 << 22, 1 << 22 } * ms.param('w', {})):tanh():sum()"
  in_call("new(function(b) return " .. wide .. " end):step(batch)", "this run needs", "free")
end)

t.test("a bad id on one rank stops the step on all, with the weights as they were", { ranks = 2 }, function()
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd { lr = 1 },
    model = function(batch)
      return ms.embedding(ms.param("table", { 3, 1 }, { init = 1 }), batch.ids):sum()
    end,
  }
  t.fails(function()
    trainer:step { ids = ms.tensor({ 0, 3 }, "int64") }
  end, "mistakes_test.lua:", "embedding", "3")
  t.equal({ trainer:param "table", trainer.steps }, { ms.ones { 3, 1 }, 0 })
  t.equal(trainer:step({ ids = ms.tensor({ 0, 2 }, "int64") }).loss, 2)
end)

t.test("ranks that build different graphs or feed different data are stopped", { ranks = 2 }, function()
  in_call("new(function(b) return plain(b) * (1 + ms.rank()) end):step(batch)", "on the rank")
  in_call("new(function(b) return (b.x * ms.param('w' .. ms.rank(), { 2 })):sum() end):step(batch)", "on the rank")
  local own_start = "ms.param('w', { 2 }, { init = ms.tensor { 1, ms.rank() } })"
  in_call("new(function(b) return (b.x * " .. own_start .. "):sum() end):step(batch)", "same initial values")
  in_call("batch.x = batch.x * ms.rank() new():step(batch)", "ms.from_rows")
  in_call("local t = new() t:step(batch) t[ms.rank() == 0 and 'step' or 'evaluate'](t, batch)", "step")
  in_call("local t = new() t:prepare(batch) t:set_param('w', ms.full({ 2 }, ms.rank()))", "same values")
  in_call("batch.x = ms.rank() == 0 and ms.from_rows(batch.x) or batch.x new():step(batch)", "ms.from_rows")
  t.equal(ms.all_reduce(1), 2)
end)

t.test("the ranks of a tp group must hold the same rows, and read parameters together", { ranks = 2 }, function()
  ms.init { tp = 2 }
  in_call("new():step { x = ms.from_rows(ms.ones { 1 + ms.rank(), 2 }) }", "share one model", "mesh.dp.rank")
  local rows = "ms.from_rows(batch.x * ms.rank())"
  in_call("new():step { x = " .. rows .. ", y = ms.from_rows(batch.y) }", "feed")
  in_model("ms.param('w', { 1, 4 }, { placement = { tp = ms.split(1) } })", "tp = 2", "use tp = 1")
  for _, trainable in ipairs { "true", "false" } do
    local split = "ms.param('v', { 2 }, { placement = { tp = ms.split(1) }, trainable = " .. trainable .. " })"
    local make = "local t = new(function(b) return plain(b) + " .. split .. ":sum() end) t:prepare(batch) "
    in_call(make .. "if ms.rank() == 0 then t:param 'v' else ms.barrier() end", "barrier")
  end
end)
