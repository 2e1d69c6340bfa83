-- `moonshard run --listen` and `moonshard attach`.
local Process = require "tests.console.process"
local t = require "tests.support"

local CTRL_C, CTRL_D = "\3", "\4"

-- Its data comes from both kinds of random stream. It waits for a line before step 4, and after step 12 it prints its
-- parameters' bits and goes on until `done`.
local JOB = [[
  local ms = require "moonshard"
  local tp, pp, dtype, done = math.tointeger(arg[1]), math.tointeger(arg[2]), arg[3], arg[4]
  ms.init { tp = tp, pp = pp, seed = 5 }
  local function model(batch)
    local x = ms.cast(batch.x, ms.compute_dtype())
    for i = 1, 2 do
      local _ <close> = ms.layer("block" .. i)
      x = ms.nn.row_linear("down", ms.dropout(ms.gelu(ms.nn.column_linear("up", x, 6)), 0.2), 3)
    end
    return ms.mse_loss(ms.cast(x, "float32"), batch.y)
  end
  local learner = ms.Trainer {
    model = model, optimizer = ms.optim.lamb { lr = 1e-2 }, micro_batch_size = 2, dtype = dtype, shard_optimizer = true,
  }
  local function batch(rows)
    return { x = ms.randn { rows, 3 }, y = ms.full({ rows, 3 }, math.random()) }
  end
  for step = 1, 12 do
    if step == 4 and ms.rank() == 0 then
      print "at the gate"
      io.read()
    end
    ms.print(("loss %a"):format(learner:step(batch(5)).loss))
  end
  for _, param in ipairs(learner:params()) do
    ms.print("bits " .. learner:param(param.name):bytes():gsub(".", function(c) return ("%02x"):format(c:byte()) end))
  end
  while not done do
    if learner:step(batch(5)).lr == 0.25 and learner.steps % 20 == 0 then ms.print "still going" end
  end
]]

local function results(log)
  local lines = {}
  for line in log:gmatch "[^\n]+" do
    lines[#lines + 1] = (line:find "^loss " or line:find "^bits ") and line or nil
  end
  t.equal(#lines, 12 + 8, "lines of results")
  return lines
end

-- A terminal at a job that has paused before step 4.
local function attach_at_gate(job, socket)
  job:await "at the gate\n"
  local term = Process.terminal { "attach", socket }
  term:await "next step.\n"
  job:type "\n"
  t.equal(select(2, term:prompt()), "step 3> ")
  return term
end

local function check_attached_run(tp, pp, dtype)
  local script, socket, saved = t.file(JOB), t.path(), t.path()
  local alone = t.run({ "run", "-n", "4", script, tp, pp, dtype, "done" }, { stdin = "\n" })
  t.equal(alone.stderr, "")
  local job <close> = Process.piped { "run", "-n", "4", "--listen", socket, script, tp, pp, dtype }
  local term <close> = attach_at_gate(job, socket)

  t.contains(term:enter "trainer:param 'block1.up.weight'", "float32[6, 3] (cpu, replicated)\n")
  t.contains(term:enter "trainer:grad 'block2.down.weight'", "float32[3, 6] (cpu, replicated)\n")
  t.contains(term:enter "trainer:trust_ratios()", '["block1.up.weight"] = ')
  t.contains(term:enter "trainer:evaluate(batch(7))", "count = 21", "loss = ")
  t.contains(term:enter "trainer:step(batch(9), { update = false })", "grad_norm = ")
  t.equal(term:enter "_G.trainer == learner", "true\n")
  t.contains(term:enter "@1 trainer:evaluate(batch(5))", "[rank 1] ", "has ended the entry")
  t.contains(term:enter "os.exit(3)", "os.exit would end the job")
  term:start "print 'going' while true do trainer:evaluate(batch(4)) end"
  term:await "\ngoing\n"
  term:type(CTRL_C)
  t.contains(term:prompt(), "interrupted")
  term:enter(("trainer:save %q"):format(saved))
  local shown, prompt = term:enter "step(2)"
  t.equal({ select(2, shown:gsub("loss 0x", "")), prompt }, { 2, "step 5> " })
  term:enter(("local copy = ms.Trainer(trainer.options) copy:load %q"):format(saved))
  t.equal(term:enter "copy.steps", "3\n")
  term:start "print 'going' while true do end"
  term:await "\ngoing\n"
  term:drop()
  job:await "\nbits "

  local again <close> = Process.terminal { "attach", socket }
  again:prompt()
  again:start "trainer:set { lr = 0.25 } resume()"
  again:await "still going\n"
  again:type(CTRL_C)
  again:prompt()
  t.equal(again:enter "copy.steps", "3\n")
  again:enter "done = true"
  again:type(CTRL_D)
  t.equal(again:finish(), 0)

  local code, log = job:finish()
  t.equal(code, 0, log)
  t.equal(results(log), results(alone.stdout))
  t.contains(log, "[step 3] paused\n[step 3] > trainer:param 'block1.up.weight'\n", "[step 5] > copy.steps\n")
  t.equal(t.run({ "-e", socket }, { program = "test" }).code, 1, "the socket is gone")
end

t.test("a run that is inspected, evaluated, saved, stepped and dropped has the bits of one left alone", function()
  check_attached_run(2, 2, "float32")
end)

t.test("so has one in bf16, with its optimizer sharded over dp", { slow = true }, function()
  check_attached_run(2, 1, "bfloat16")
end)

local ENDLESS = [[
  local ms, core = require "moonshard", require "moonshard.core"
  local trainer = ms.Trainer { optimizer = ms.optim.sgd { lr = 0.1 }, model = function(batch)
    return ms.mse_loss(ms.nn.linear("only", batch.x, 1), batch.x)
  end }
  local _ <close> = core.stoppable()
  debug, load = true, 0.5 -- a script's names that the prompt must not depend on, or undo
  ms.print "started"
  repeat trainer:step { x = ms.ones { 2, 1 } } until done or core.stop_requested()
  ms.print "stopped"
]]

t.test("piped entries reach a job under a launcher, slips are refused, and a signal ends a pause", function()
  local socket = t.path()
  local job <close> = Process.piped { "launch", "-n", "2", t.program, "run", "--listen", socket, t.file(ENDLESS) }
  job:await "started\n"
  local input = "local from = trainer.steps\nstep(3)\ntrainer.steps - from\nresume()\nstep(0)\nms.rank()\n"
    .. "load\nresume()\n"
  t.equal(t.run({ "attach", socket }, { stdin = input }), {
    code = 1,
    stdout = "3\n[rank 0] 0\n[rank 1] 1\n0.5\n",
    stderr = "stdin:1: step: the count must be at least 1, not 0\n",
  })
  local term <close> = Process.terminal { "attach", socket }
  term:prompt()
  t.contains(term:enter "trainer:set { lr = function() return rtae end }", "schedule gave nil")
  t.contains(term:enter "@0 trainer:set { lr = 1 }", "has ended the entry")
  t.contains(term:enter "ms.init { tp = 2 }", "paused script's Trainer")
  t.contains(term:enter "trainer:close()", "about to step this Trainer")
  t.contains(term:enter "_ = 1", "keeps its value")
  term:enter "step()" -- none of those slips costs the job
  term:start "print 'going' while true do end"
  term:await "\ngoing\n"
  job:signal "USR1"
  t.contains(select(2, term:finish()), "the job received a signal")
  local code, log = job:finish()
  t.contains(log, "\nstopped\n")
  t.equal(code, 0)
end)

t.test("a paused script's model sees what an entry assigns, unless that would end the job", function()
  local script = t.file [[
    local ms = require "moonshard"
    local beta, width, done = 1, 1, false
    local batch = { x = ms.ones { 2, 1 } }
    local trainer = ms.Trainer { optimizer = ms.optim.sgd { lr = 0 }, model = function(b)
      if deeper then return ms.param("new", { 1 }):sum() end
      return beta * (b.x * ms.param("w", { width }, { init = 1 })):mean()
    end }
    trainer:step(batch)
    ms.print "started"
    repeat local loss = trainer:step(batch).loss until done
    ms.print("last", trainer.losses[trainer.steps])]]
  local socket = t.path()
  local job <close> = Process.piped { "run", "-n", "2", "--listen", socket, script }
  job:await "started\n"
  local entries = { "beta = 100 ms.print(trainer:step(batch, { update = false }).loss)", "beta = nil", "@0 beta = 5",
    "width = 2", "deeper = true", "beta, width, deeper", "done = true" }
  local result = t.run({ "attach", socket }, { stdin = table.concat(entries, "\n") })
  t.equal(result.stdout, "100.0\n100\t1\tnil\n")
  t.equal(select(2, result.stderr:gsub("was undone", "")), 4, result.stderr)
  local code, log = job:finish()
  t.contains(log, "last\t100.0\n")
  t.equal(code, 0)
end)

t.test("a prompt under a launcher waits for front ends", { slow = true }, function()
  local socket = t.path()
  local words = { "launch", "-n", "2", t.program, "repl", "--listen", socket, t.file "local x = 4 ms.print 'set'" }
  local job <close> = Process.piped(words)
  job:await "set\n"
  t.equal(t.run({ "attach", socket }, { stdin = "x + ms.world_size()\nos.exit(3)" }).stdout, "6\n")
  t.equal(job:finish(), 3)
  t.contains(t.run({ "repl" }, { ranks = 2 }).stderr, "add --listen SOCKET")
end)

t.test("the socket is its owner's alone, and never takes another file's place", function()
  local folder, script = t.path(("é "):rep(50)), t.file(ENDLESS)
  t.run({ "-m", "755", folder }, { program = "mkdir" })
  local socket = folder .. "/job"
  local killed <close> = Process.piped { "run", "--listen", socket, script }
  killed:await "started\n"
  killed:drop()
  t.contains(t.run({ "attach", socket }).stderr, "Connection refused", "is its job still running")

  local job <close> = Process.piped { "run", "--listen", socket, script }
  job:await "started\n"
  t.equal(t.run({ "-c", "%a", socket }, { program = "stat" }).stdout, "600\n")
  t.contains(t.run({ "run", "-n", "2", "--listen", socket, script }).stderr, "another job is using it")
  t.contains(t.run({ "repl", "--listen", socket }).stderr, "another job is using it")
  t.contains(t.run({ "run", "--listen", script, script }).stderr, "is not a socket")
  t.contains(t.run({ "run", "--listen", folder .. "/no/job", script }).stderr, "No such file")

  -- With the file's permissions gone, the job still checks who calls. Only root can pose as another user.
  local function call(as, bytes)
    local code = [[chdir shift; chmod 0666, "job"; $> = shift; $s = IO::Socket::UNIX->new("job") or die $!;
      $SIG{PIPE} = "IGNORE"; print $s pack("H*", shift); shutdown $s, 1; print <$s>]]
    return t.run({ "-MIO::Socket::UNIX", "-e", code, folder, as, bytes }, { program = "perl" }).stdout
  end
  local uid = t.run({ "-u" }, { program = "id" }).stdout:match "%d+"
  if uid == "0" then
    t.contains(call(65534, ""), "belongs to another user")
  end
  t.contains(call(uid, ("ff"):rep(12)), "another version")
  t.equal(t.run({ "attach", socket }, { stdin = "done = true" }).code, 0)
  local code, log = job:finish()
  t.equal({ code, select(2, log:gsub("paused", "")) }, { 0, 1 })
end)
