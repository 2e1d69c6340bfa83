-- What would be a hang with plain MPI, through the program. Every job must be gone when it returns.
local processes = require "tests.check.processes"
local t = require "tests.support"

-- Runs `text` as line 2 onwards of a script, which the returned error calls "script".
local function failure(ranks, flags, text, code)
  local path, ids = t.file('local ms = require "moonshard" ' .. processes.SIGN_IN .. "\n" .. text, ".lua"), t.file ""
  local words = { "run", "-n", ranks, table.unpack(flags) }
  table.move({ path, ids }, 1, 2, #words + 1, words)
  local result = t.run(words, { timeout = 60, env = { MOONSHARD_UNBUFFERED_SENDS = "1" } })
  processes.all_end(ids, ranks, 5)
  if code == "killed" then
    return processes.check_killed(result)
  end
  t.equal(result.code, code or 1, result.stderr)
  return (result.stderr:gsub("[^%s(]*" .. path:match("[^/]*$"):gsub("%p", "%%%0"), "script"))
end

t.test("ranks that reduce 100 and 98 floats are told both sizes", function()
  t.contains(failure(2, {}, "ms.all_reduce(ms.ones { 100 - 2 * ms.rank() })"), "script:2:", "all_reduce",
    "float32[100]", "float32[98]")
  t.contains(failure(2, {}, [[
    local program = ms.Program()
    do local _ <close> = ms.program_guard(program)
      ms.all_reduce(ms.ones { 100 - 2 * ms.rank() })
    end
    ms.Executor():run(program, {})]]), "script:6:", "float32[100] at script:4", "float32[98] at script:4")
end)

t.test("a collective that one rank skips is found at its next one, or at its end", function()
  local skip = "if ms.rank() ~= 1 then ms.all_reduce(ms.ones { 3 }) end\n"
  local message = failure(3, {}, skip .. "ms.all_reduce(ms.ones { 4 })")
  t.contains(message, "rank 1 is", "float32[3] at script:2", "float32[4] at script:3")
  t.contains(failure(3, {}, skip), "script:2:", "rank 1 has ended while rank 0 waits for it", "all_reduce")
end)

-- Rank 2 is sent the signal once it has spent processor time in a step of many seconds. Rank 0 is not its neighbour.
local function pipeline(deadline, signal)
  return ([[
    ms.init { pp = 4, deadline = %s }
    local trainer = ms.Trainer { optimizer = ms.optim.sgd {}, micro_batch_size = 1, model = function(batch)
      local x = batch.x
      for i = 1, 4 do
        local _ <close> = ms.layer("block" .. i)
        x = ms.nn.linear("down", ms.nn.linear("up", x, 1 << 18), 2)
      end
      return ms.mean(x * x)
    end }
    local batch = { x = ms.ones { 2000, 2 } }
    trainer:prepare(batch)
    ms.barrier()
    local signal = ms.rank() == 2 and io.popen [=[ticks() { cut -d ' ' -f 14 /proc/$PPID/stat; }; start=$(ticks)
      while [ $(($(ticks) - start)) -lt 10 ]; do sleep 0.05; done; kill -%s $PPID]=]
    trainer:step(batch)]]):format(deadline, signal)
end

t.test("a rank that is stopped in a pipelined step is named by a neighbour at ms.init's deadline", function()
  local deadline = t.sanitized and 5 or 1.5
  local message = failure(4, {}, pipeline(deadline, "STOP"))
  t.contains(message, "script:16: stage ", " of microbatch ", deadline .. " s for rank 2 in a", "answer from rank 2)")
end)

t.test("a rank that is killed in a pipelined step ends the job", { slow = true }, function()
  failure(4, {}, pipeline(600, "KILL"), "killed")
end)

t.test("a rank that is stopped between collectives is named at --deadline", { slow = true }, function()
  local message = failure(3, { "--deadline", 1 }, [[
    if ms.rank() == 1 then os.execute "kill -STOP $PPID" end
    ms.all_reduce(ms.ones { 3 })]])
  t.contains(message, "script:3:", "has waited 1 s for rank 1 while", "all_reduce", "answer from rank 1)")
end)

local RING = [[
  local function pass(x, receives_first)
    local size, got = ms.world_size(), nil
    if receives_first then got = ms.recv({ 3 }, (ms.rank() - 1) % size) end
    ms.send(x, (ms.rank() + 1) % size)
    return got or ms.recv({ 3 }, (ms.rank() - 1) % size)
  end
  local function program_that(f)
    local program = ms.Program()
    local _ <close> = ms.program_guard(program)
    return program, { fetch = { f(ms.ones { 3 } * ms.rank()) } }
  end
]]

t.test("a program whose sends wait in a circle is refused before it starts", function()
  local message = failure(3, {}, RING .. [[
    local program, options = program_that(function(x) return pass(pass(x, ms.rank() == 1)) end)
    ms.Executor():run(program, options)]])
  local send = "about to run send of float32[3] at script:5, "
  t.contains(message, "script:14: ranks wait for each other in a circle: rank 0, " .. send .. "waits for rank 1, "
    .. send .. "which waits for rank 2, " .. send .. "which waits for rank 0;")
end)

t.test("eager sends that wait in a circle are found long before the deadline", { slow = true }, function()
  t.contains(failure(4, {}, RING .. "pass(ms.ones { 3 })"), "script:5:", "in a circle", "rank 3, calling send")
end)

t.test("a chain of ranks behind a slow one is no circle", { slow = true }, function()
  t.equal(failure(4, {}, RING .. [[
    local program, options = program_that(function(x) return pass(x, ms.rank() == 2) end)
    for turn = 1, 4 do
      if ms.rank() == 2 and turn % 2 == 1 then os.execute "sleep 1.5" end
      local got = turn > 2 and ms.Executor():run(program, options) or pass(ms.ones { 3 } * ms.rank(), ms.rank() == 2)
      assert(got:totable()[1] == (ms.rank() - 1) % 4)
    end]], 0), "")
end)
