local t = require "tests.support"

local function script(text)
  return t.file('local ms = require "moonshard"\n' .. text, ".lua")
end

-- Runs `text` as line 2 onwards of a script. In the result's stderr the script is called "script".
local function run(ranks, text, ...)
  local path = script(text)
  local result = t.run { "run", "-n", ranks, path, ... }
  result.stderr = result.stderr:gsub("[^%s]*" .. path:match("[^/]*$"):gsub("%p", "%%%0"), "script")
  return result
end

local function refuses(arguments, code, ...)
  local result = t.run(arguments, arguments.options)
  t.contains(result.stderr, ...)
  t.equal(select(2, result.stderr:gsub("\n", "")), 1, "lines of " .. result.stderr)
  t.equal(result.code, code)
end

t.test("--help lists commands and built-in scripts, and --version is one line", function()
  for _, arguments in ipairs { { "--help" }, { "run", "-h" } } do
    local result = t.run(arguments)
    t.contains(result.stdout, "moonshard run", "--threads", "pretrain_gpt")
    t.equal(result.code, 0)
  end
  assert(t.run({ "--version" }).stdout:find("^moonshard %d+%.%d+%.%d+\n$"))
end)

t.test("a wrong command line gets one line with a way out", function()
  refuses({ "rnu" }, 2, "did you mean 'run'?")
  refuses({ "my_training.lua" }, 2, "moonshard run my_training.lua")
  refuses({ "run" }, 2, "needs a script")
  refuses({ "run", "--thread", "2", "x" }, 2, "did you mean '--threads'?")
  for _, flag in ipairs { "--reproducible", "--tp", "--seed", "--device", "--min-lr", "--steps" } do
    local message = "moonshard: run does not take %s; a script's flags go after its name: moonshard run SCRIPT %s\n"
    t.equal(t.run({ "run", flag, "x" }).stderr, message:format(flag, flag))
  end
  refuses({ "run", "--theads=2", "x" }, 2, "unknown flag '--theads'; did you mean '--threads'?")
  refuses({ "run", "-np", "2", "x" }, 2, "did you mean '-n'?")
  refuses({ "doctor", "--tp", "2" }, 2, "doctor does not take --tp; see --help")
  refuses({ "-n", "2", "run", "x" }, 2, "flags go after the command, as in 'moonshard run -n ...'")
  refuses({ "run", "--profile", "train.lua", "x" }, 2, "not the script 'train.lua'; a script's flags go after its name")
  refuses({ "gan" }, 2, "use 'moonshard run gan'")
  refuses({ "run", "-n" }, 2, "-n needs a value")
  for _, value in ipairs { "0", "-1", "1.5", "two", "", "nan", "1e9" } do
    refuses({ "run", "-n", value, "x" }, 2, "from 1 to 1024, not '" .. value .. "'")
  end
  refuses({ "run", "--deadline=0", "x" }, 2, "positive number of seconds")
  refuses({ "check", "--listen", "x", "y" }, 2, "does not take --listen")
  refuses({ "run", "-n", "2", "pretrain_gtp" }, 1, "No such file", "did you mean 'pretrain_gpt'?")
  refuses({ "run", "tests" }, 1, "Is a directory")
  refuses({ "run", t.file(string.dump(function() end)) }, 1, "binary chunk")
end)

t.test("a script's arguments reach every rank as they were typed", function()
  local words = { ":", "-n", "9", "--mca", "a", "b", "", "two words", "$HOME", "+x", "--help" }
  local result = run(2, [[
    assert(#arg == select("#", ...) and arg[0]:find("%.lua$"))
    if ms.rank() == 1 then print(ms.world_size(), table.concat(arg, "|")) end]], table.unpack(words))
  t.equal(result, { code = 0, stderr = "", stdout = "2\t" .. table.concat(words, "|") .. "\n" })
end)

t.test("threads come from --threads, or else from an equal share of the cores", function()
  local path = script("ms.print(select(2, ms.device()))")
  t.contains(t.run({ "run", "--threads", "3", path }).stdout, "3 threads")
  local env = { OMP_NUM_THREADS = false }
  local cores = tonumber(t.run({}, { program = "nproc", env = env }).stdout)
  t.contains(t.run({ "run", "-n", "2", path }, { env = env }).stdout, " " .. math.max(1, cores // 2) .. " thread")
end)

t.test("an error that every rank raises is one line, with the script's line", function()
  for _, ranks in ipairs { 1, 3 } do
    t.equal(run(ranks, "error('no good')"), { code = 1, stdout = "", stderr = "script:2: no good\n" })
  end
  t.equal(run(1, "error('no line', 0)").stderr, "script:2: no line\n")
  t.equal(run(1, "error({})").stderr, "script:2: the script raised a table instead of a message\n")
  t.equal(run(2, "x = = 1").stderr, "script:2: unexpected symbol near '='\n")
  assert(run(3, "ms.init { tp = 2 }").stderr:find("^script:2: [^\n]*3 ranks[^\n]*\n$"))
end)

t.test("an error on one rank ends the job and names that rank", function()
  local expected = { code = 1, stdout = "", stderr = "rank 2: script:2: alone\n" }
  for _, others in ipairs { "", "ms.barrier()", "while true do end" } do
    t.equal(run(3, "if ms.rank() == 2 then error('alone') end " .. others), expected)
  end
end)

t.test("a rank that ends while another waits for it is an error", function()
  local result = run(2, "if ms.rank() == 1 then ms.barrier() end")
  t.contains(result.stderr, "rank 1: script:2:", "rank 0 has ended while rank 1 waits for it")
  t.equal(result.code, 1)
end)

t.test("a stuck rank is named at the deadline", function()
  refuses({ "run", "-n", "3", "--deadline", "0.5", script("while ms.rank() == 1 do end ms.barrier()") }, 1,
    ".lua:2:", "has waited 0.5 s for rank", "deadline")
end)

t.test("os.exit gives the job's exit code, and closes files first", function()
  local path = t.path()
  t.equal(run(2, "if ms.rank() == 1 then f = io.open(..., 'w') f:write('kept') end os.exit(3)", path),
    { code = 3, stdout = "", stderr = "" })
  t.equal(t.read(path), "kept")
  t.equal(run(2, "pcall(os.exit, true) error('not reached')").code, 0)
  t.equal(run(1, "os.exit(false)").code, 1)
  t.equal(run(2, "if ms.rank() == 1 then os.exit(4) end ms.barrier()"),
    { code = 4, stdout = "", stderr = "rank 1: script:2: the script called os.exit(4)\n" })
end)

t.test("lines that look like a launcher's banner reach stderr", function()
  local text = ("-"):rep(74) .. "\nmine\n" .. ("-"):rep(74) .. "\n"
  t.equal(run(2, "if ms.rank() == 0 then io.stderr:write(...) end os.exit(75)", text),
    { code = 75, stdout = "", stderr = text })
end)

t.test("a killed rank ends the job", function()
  local result = run(2, "if ms.rank() == 1 then os.execute('kill -KILL $PPID') end ms.barrier()")
  require("tests.check.processes").check_killed(result)
end)

t.test("processes that are not one MPI job are refused", function()
  local torchrun = { RANK = "0", WORLD_SIZE = "4", LOCAL_WORLD_SIZE = "4" }
  local srun = { SLURM_PROCID = "0", SLURM_STEP_NUM_TASKS = "4" }
  local path = script("io.write('ran\\n')")
  refuses({ "run", path, options = { env = torchrun } }, 1, "torchrun started 4 processes", "not one MPI job")
  refuses({ "run", path, options = { env = srun } }, 1, "srun started 4 processes", "srun --mpi=pmi")
  refuses({ "run", "-n", "3", path, options = { ranks = 2 } }, 2, "has already started the ranks")
  refuses({ "run", "-n", "2", path, options = { env = { MOONSHARD_MPIRUN = t.path() } } }, 1, "cannot be run")
  t.equal(t.run({ "run", path }, { ranks = 2 }).stdout, "ran\nran\n")
  t.equal(t.run({ "run", path }, { env = { SLURM_PROCID = "0", SLURM_NTASKS = "4" } }).stdout, "ran\n")
end)

t.test("-n starts ranks from srun's only task, and from a command typed in its shell", function()
  local path = script("ms.print(ms.world_size(), os.getenv 'PMIX_MCA_mine')")
  local step = { SLURM_PROCID = "0", SLURM_STEP_NUM_TASKS = "1", PMIX_MCA_mine = "kept" }
  for _, plugin in ipairs { { PMIX_RANK = "0" }, { PMI_RANK = "0", PMI_SIZE = "1", PMI_FD = "99" } } do
    for name, value in pairs(step) do
      plugin[name] = value
    end
    t.equal(t.run({ "run", "-n", 2, path }, { env = plugin }), { code = 0, stdout = "2\tkept\n", stderr = "" })
  end
  -- As in `srun -n 4 --pty bash`, where `set -m` is the shell's job control. A task's own script has none.
  local function typed(job_control)
    local line = job_control .. 'SLURM_TASK_PID=$$ "$0" run "$1"; exit'
    local env = { SLURM_PROCID = "0", SLURM_STEP_NUM_TASKS = "4", SLURM_PTY_PORT = "1" }
    return t.run({ "-w", "bash", "-c", line, t.program, path }, { program = "setsid", env = env })
  end
  t.equal(typed("set -m; ").stdout, "1\tnil\n")
  t.contains(typed("").stderr, "srun started 4 processes")
end)

t.test("a rank can start a job of its own", { ranks = 2 }, function()
  if require("moonshard").rank() == 0 then
    t.equal(run(1, "print(ms.world_size())").stdout, "1\n")
    t.equal(run(3, "ms.print(ms.world_size())").stdout, "3\n")
  end
end)

t.test("Ctrl-C stops every rank as an error that unwinds the script", function()
  -- The shell turns into the program, so the script learns the process id that a terminal would signal.
  local path = script([[
    local _ <close> = setmetatable({}, { __close = function() print("unwound") end })
    ms.barrier()
    if ms.rank() == 0 then io.popen("kill -INT " .. arg[1]) end
    while true do if ms.rank() == 1 then ms.barrier() end end]])
  for ranks = 1, 2 do
    local result = t.run({ "-c", 'exec "$0" run -n "$1" "$2" $$', t.program, ranks, path }, { program = "sh" })
    assert(result.stderr:find("^[^\n]*%.lua:%d: [^\n]*interrupted\n$"), result.stderr)
    local stdout = result.stdout:gsub("%[mpiexec@[^\n]*\n", "") -- MPICH's launcher has lines of its own
    t.equal({ result.code, stdout }, { 130, ("unwound\n"):rep(ranks) })
  end
end)

t.test("output that cannot be written is an error", function()
  refuses({ "-c", 'exec "$0" run "$1" >/dev/full', t.program, script("ms.print(1)"), options = { program = "sh" } }, 1,
    "could not be written")
end)

t.test("a job whose output is no longer read ends quietly", function()
  local words = { "-c", '"$0" run -n 2 "$1" | head -n 1', t.program, script("while true do print(1) ms.barrier() end") }
  t.equal(t.run(words, { program = "sh" }), { code = 0, stdout = "1\n", stderr = "" })
end)

t.test("the prompt prints expressions, joins lines and survives errors", function()
  local input = "1 + 1, 'a'\nfunction f(x)\n  return 2 * x -- twice\nend\n\nf(21)\n1 +\n2\nms.world_size()"
  t.equal(t.run({}, { stdin = input }), { code = 0, stdout = "2\ta\n42\n3\n1\n", stderr = "" })
  t.equal(t.run({}, { stdin = "ms.ones({ 2, 3 }).shape, { lr = 1, loss = 2 }" }).stdout, "{2, 3}\t{loss = 2, lr = 1}\n")
  t.equal(t.run({ "repl" }, { stdin = "error('a')\nx = = 1\n7\nif x then\n" }), {
    code = 1,
    stdout = "7\n",
    stderr = "stdin:1: a\nstdin:1: unexpected symbol near '='\nstdin: the input ended in the middle of an entry\n",
  })
  t.equal(t.run({ "repl", script("given = ..."), "word" }, { stdin = "given\nos.exit(5)\n8\n" }),
    { code = 5, stdout = "word\n", stderr = "" })
end)
