-- Runs Lua test files and Criterion programs, from the repository's root and under a plain Lua 5.4.
local argparse = require "argparse"
local shell = require "tests.shell"

local parser = argparse("lua5.4 tests/run.lua", "Runs tests that are already built.")
parser:argument("files", "*_test.lua files and Criterion programs"):args("*")
parser:option("--build", "the build folder", "build")
parser:option("--only", "only tests whose 'file: name' contains this text", "")
parser:flag("--slow", "the slow tests too")
parser:flag("--no-quick", "only those")
parser:flag("--exhaustive", "only the sweeps that are too long for --slow")
parser:flag("--sanitized", "the build has sanitizers")
parser:flag("--emulated", "its programs run under an emulator")
parser:flag("--verbose", "a line for every test, with its time")
parser:option("--jobs", "how many files run at once", "1"):convert(math.tointeger)
parser:option("--tally", "as one of those jobs: the file that gets the verdicts"):hidden(true)
local options = parser:parse()

local JOB_SECONDS = options.exhaustive and 1800 or options.slow and 600 or 240 -- for a file's tests together
local totals, failures = { passed = 0, failed = 0, skipped = 0 }, {}

local function temporary_folder()
  local pipe <close> = assert(io.popen("mktemp -d"))
  return assert(pipe:read("l"))
end

local scratch = temporary_folder()
local jobs = 0

local function clean_up()
  os.execute("rm -rf " .. shell.quote(scratch))
end

local function run(words, seconds)
  jobs = jobs + 1
  local folder = scratch .. "/" .. jobs
  assert(os.execute("mkdir " .. shell.quote(folder)))
  local result = shell.run(words, {
    timeout = seconds * ((options.sanitized or options.emulated) and 5 or 1),
    env = {
      MOONSHARD_TEST_BUILD = options.build,
      MOONSHARD_TEST_FOLDER = folder,
      MOONSHARD_TEST_SANITIZED = options.sanitized and "1" or false,
      MOONSHARD_DEVICE = os.getenv("MOONSHARD_DEVICE") or "cpu",
      OMPI_MCA_orte_tmpdir_base = scratch, -- two mpiruns race to make and remove a folder that they share
      PRTE_MCA_prte_tmpdir_base = scratch,
      OMP_WAIT_POLICY = "passive", -- tests start more threads than there are cores
      ASAN_OPTIONS = os.getenv("ASAN_OPTIONS") or "allocator_may_return_null=1",
      UBSAN_OPTIONS = os.getenv("UBSAN_OPTIONS") or "print_stacktrace=1",
    },
  })
  if result.code == 130 then
    clean_up()
    os.exit(130)
  end
  result.ok = result.code == 0 and not shell.has_sanitizer_report(result)
  result.output = result.stdout .. result.stderr
    .. (result.code == 124 and "timed out" or result.code > 1 and "exit code " .. result.code or "")
  return result
end

local function record(verdict, name, detail)
  totals[verdict] = totals[verdict] + 1
  if verdict == "failed" then
    table.insert(failures, name)
    print(("FAILED %s\n    %s"):format(name, (detail:gsub("%s+$", ""):gsub("\n", "\n    "))))
  elseif verdict == "skipped" or options.verbose then
    print(("%s %s: %s"):format(verdict, name, detail))
  end
end

local TIERS = { quick = not options.no_quick, slow = options.slow }
if options.exhaustive then
  TIERS = { exhaustive = true }
end

local function wanted(name, tier)
  return TIERS[tier] and name:find(options.only, 1, true)
end

local function run_worker(file, ranks, tests, seconds)
  local report = shell.write(scratch .. "/report", "")
  local words = { options.build .. "/moonshard", "run", "-n", ranks, "tests/worker.lua", file, report }
  for _, test in ipairs(tests) do
    table.insert(words, test.index)
    seconds = seconds + test.timeout
  end
  return run(words, seconds), shell.read(report)
end

-- One job runs all of a file's tests for a rank count, since starting MPI costs more than most tests.
local function run_on_ranks(file, ranks, tests)
  while #tests > 0 do
    local result, report = run_worker(file, ranks, tests, JOB_SECONDS)
    for verdict, seconds, why in report:gmatch("(%a+)\t([^\t]*)\t([^\n]*)\n") do
      record(verdict, table.remove(tests, 1).name, verdict == "passed" and ("%.2f s"):format(seconds) or why)
    end
    if #tests > 0 then
      record("failed", table.remove(tests, 1).name, result.output)
    elseif not result.ok then
      record("failed", ("%s: at exit (-n %d)"):format(file, ranks), result.output)
    end
  end
end

local function run_lua_file(file)
  local result, listing = run_worker(file, 1, {}, JOB_SECONDS)
  if not result.ok or listing == "" then
    if file:find(options.only, 1, true) then
      record("failed", file, result.ok and "it has no tests" or result.output)
    end
    return
  end
  local by_ranks, counts = {}, {}
  for index, list, speed, timeout, claim in listing:gmatch("(%d+)\t([%d,]+)\t(%a+)\t([^\t]+)\t([^\n]*)\n") do
    for ranks in list:gmatch("%d+") do
      local name = ("%s: %s%s"):format(file, claim, ranks == "1" and "" or " (" .. ranks .. " ranks)")
      local count = tonumber(ranks)
      if count and wanted(name, speed) then
        if not by_ranks[count] then
          by_ranks[count] = {}
          table.insert(counts, count)
        end
        table.insert(by_ranks[count], { index = index, name = name, timeout = tonumber(timeout) })
      end
    end
  end
  table.sort(counts)
  for _, ranks in ipairs(counts) do
    run_on_ranks(file, ranks, by_ranks[ranks])
  end
end

-- Suites whose names start with "slow" are the slow tests.
local function run_criterion(program)
  local listing = run({ program, "--list", "--ascii" }, JOB_SECONDS)
  local chosen, suite, left_out = {}, "", false
  for line in listing.stdout:gmatch("[^\n]+") do
    suite = line:match("^([%w_]+): %d+ test") or suite
    local test = line:match("^%W+ ([%w_]+)")
    if test and wanted(("%s: %s/%s"):format(program, suite, test), suite:find "^slow" and "slow" or "quick") then
      table.insert(chosen, suite .. "/" .. test)
    elseif test then
      left_out = true
    end
  end
  if #chosen == 0 then
    if not left_out then
      record("failed", program, "it lists no tests\n" .. listing.output)
    end
    return
  end

  local report = shell.write(scratch .. "/report", "")
  local filter = left_out and "--filter=@(" .. table.concat(chosen, "|") .. ")" or nil
  local result = run({ program, "--tap=" .. report, filter }, JOB_SECONDS)
  local verdicts = {}
  for status, name, rest in shell.read(report):gmatch("\n([not ]*ok) %- ([%w_:]+)([^\n]*)") do
    verdicts[name:gsub("::", "/")] = status ~= "ok" and "failed" or rest:find("# SKIP") and "skipped" or "passed"
  end
  local explained = false
  for _, name in ipairs(chosen) do
    local verdict = verdicts[name] or "failed"
    local detail = verdict ~= "failed" and "by Criterion" or explained and "see above" or result.output
    explained = explained or verdict == "failed"
    record(verdict, program .. ": " .. name, detail)
  end
  if not result.ok and not explained then
    record("failed", program .. ": at exit", result.output)
  end
end

local function count()
  return totals.passed + totals.failed + totals.skipped
end

local function run_file(file)
  local before, started = count(), os.time()
  if file:find("%.lua$") then
    run_lua_file(file)
  elseif os.execute("pkg-config --exists criterion") then
    run_criterion(file)
  elseif file:find(options.only, 1, true) then
    record("skipped", file, "its tests need Criterion")
  end
  if count() > before then
    print(("%-52s %4d tests %4d s"):format(file, count() - before, os.time() - started))
  end
end

-- Each file gets a runner of its own, which adds a line to the tally: the file, its totals, and what failed.
local function run_side_by_side()
  local tally, list = shell.write(scratch .. "/tally", ""), scratch .. "/files"
  local words = { "xargs", "-d", "\n", "-a", shell.write(list, table.concat(options.files, "\n")), "-n", 1, "-P" }
  table.move({ options.jobs, arg[-1], arg[0], "--tally", tally }, 1, 5, #words + 1, words)
  for _, name in ipairs { "build", "only", "slow", "no_quick", "exhaustive", "sanitized", "emulated", "verbose" } do
    words[#words + 1] = options[name] and "--" .. name:gsub("_", "-") or nil
    words[#words + 1] = type(options[name]) == "string" and options[name] or nil
  end
  for i, word in ipairs(words) do
    words[i] = shell.quote(word)
  end
  os.execute(table.concat(words, " "))
  local ended = {}
  for file, passed, skipped, failed in shell.read(tally):gmatch("([^\t]*)\t(%d+)\t(%d+)\t([^\n]*)\n") do
    ended[file], totals.passed, totals.skipped = true, totals.passed + passed, totals.skipped + skipped
    for name in failed:gmatch("[^\t]+") do
      totals.failed, failures[#failures + 1] = totals.failed + 1, name
    end
  end
  for _, file in ipairs(options.files) do
    if not ended[file] then
      record("failed", file, "its runner did not finish")
    end
  end
end

io.stdout:setvbuf(options.tally and "full" or "line")
if options.jobs > 1 then
  run_side_by_side()
else
  for _, file in ipairs(options.files) do
    run_file(file)
  end
end
clean_up()

if options.tally then
  local line = table.concat({ options.files[1], totals.passed, totals.skipped, table.concat(failures, "\t") }, "\t")
  shell.write(options.tally, line .. "\n", "ab")
  os.exit(true)
end
if count() == 0 then
  print(("no test matches '%s'"):format(options.only))
end
for _, name in ipairs(failures) do
  print("failed: " .. name)
end
print(("%d passed, %d failed%s"):format(totals.passed, totals.failed,
  totals.skipped > 0 and (", %d skipped"):format(totals.skipped) or ""))
os.exit(totals.failed == 0 and count() > 0)
