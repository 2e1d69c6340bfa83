-- `moonshard plan`: runs a script as rank 0 of a job that does not exist, up to its Trainer's first call. The report
-- ends the process through os.exit, which no pcall of the script's can catch.
local History = require "moonshard.engine.history"
local Search = require "moonshard.plan.search"
local blocks = require "moonshard.engine.blocks"
local boundary = require "moonshard.engine.boundary"
local check = require "moonshard.check"
local core = require "moonshard.core"
local feeds = require "moonshard.engine.feeds"
local guards = require "moonshard.engine.guards"
local hardware = require "moonshard.plan.hardware"
local json = require "moonshard.json"
local measure = require "moonshard.plan.measure"
local mesh = require "moonshard.mesh"
local ms = require "moonshard"
local outlines = require "moonshard.plan.outline"
local page = require "moonshard.plan.page"
local paths = require "moonshard.paths"
local predict = require "moonshard.plan.predict"
local reader = require "moonshard.training.flags.reader"
local rules = require "moonshard.training.flags.rules"
local spare_files = require "moonshard.compare.files"
local tables = require "moonshard.tables"
local text = require "moonshard.plan.text"

local plan = {}

---@class ms.plan.Result: ms.plan.Prediction
---@field script string
---@field hardware ms.plan.Hardware
---@field search? { layouts: ms.plan.Prediction[], estimated: integer, planned: integer, problem: string? }

local LAYOUTS, EXIT_INTERRUPTED = 10, 130
local FLAGS = {
  "Flags, which come before SCRIPT",
  { "-n", { "integer", 1, min = 1, max = 1 << 20 }, "Number of ranks" },
  { "--hardware", { "string", "here" }, "a100, h100, h200, a Lua file, or here to measure this machine" },
  { "--search", rules.SWITCH, "Also list the fastest layouts that fit" },
  { "--json", rules.SWITCH, "Print the plan as JSON" },
  { "--html", rules.PATH, "Also write the plan to this file, with charts" },
  { "--help -h", rules.SWITCH, "Show this text" },
}
local COMMAND = {
  usage = "moonshard plan -n RANKS [FLAGS...] SCRIPT [ARGS...]",
  description = "Predicts a script's memory, traffic and speed on any number of ranks, without running a step.",
  groups = { FLAGS },
  ignored = "",
  elsewhere = function(flag)
    return ("if %s is the script's, give it after the script's name"):format(flag)
  end,
}
local TAKES_A_VALUE = { ["-n"] = true, ["--hardware"] = true, ["--html"] = true }

local exit, write = os.exit, core.write
local wants_help = false -- of the script
local has_blank_data = false
local run_steps ---@type integer? of the script's training.run, at its full batch size
local saves_in_background = false

---@param name string
---@return ms.data.Corpus zeros that never run out
local function blank_corpus(name)
  local function read(_, count)
    return ("\0"):rep(count)
  end
  has_blank_data = true
  return { name = name, size = 1 << 40, read = read, blank = true }
end

---Notes how long the loop would run. Passes over data that is not read have no known length.
local function watch_loop()
  local run = ms.training.run
  rawset(ms.training, "run", function(trainer, datasets, given)
    local train = type(datasets) == "table" and datasets.train
    local is_blank = has_blank_data or type(train) == "table" and rawget(train, "blank")
    if type(given) == "table" and not (is_blank and given.drop_last == false) then
      local counts, steps = pcall(ms.training.count_steps, { -- the loop itself reports a mistake
        steps = given.steps,
        samples = given.samples,
        batch_size = given.batch_size,
        drop_last = given.drop_last,
      })
      run_steps = counts and math.tointeger(steps) or nil
    end
    saves_in_background = type(given) == "table" and given.async_save and given.save_interval and true or false
    return run(trainer, datasets, given)
  end)
end

---What the script prints goes to standard error, it changes no file, and it needs no weights, data or other ranks.
local function set_the_scene()
  spare_files "plan"
  function paths.are_optional()
    return true
  end
  io.output(io.stderr)
  rawset(io, "stdout", io.stderr)
  rawset(core, "write", function(words)
    io.stderr:write(words)
  end)
  rawset(_G, "print", ms.print)
  rawset(ms.data, "open", blank_corpus)
  rawset(ms.data, "builtin", function()
    return blank_corpus "the built-in text"
  end)
  for name, collective in pairs((require "moonshard.collectives")) do
    rawset(ms, name, function(...)
      ms.notice(("plan: %s runs as on one rank"):format(name))
      rawset(ms, name, check.entry(collective))
      return collective(...)
    end)
  end
end

---@param path string
local function check_page(path)
  local old, folder = core.stat(path), path:match "^(.+)/"
  if folder and not core.stat(folder) then
    check.fail("--html: there is no folder '%s'", folder)
  elseif old and (old.kind ~= "file" or old.size > 0 and core.read_file(path):sub(1, #page.START) ~= page.START) then
    check.fail("--html: '%s' exists and is not a plan; name another file", path)
  end
end

---@param args table
---@param trainer ms.Trainer
---@param call string
---@param given table
---@param options? table
local function report(args, trainer, call, given, options)
  guards.open(trainer, call)
  collectgarbage("incremental", 300) -- the ops of each rank are many small tables, which all stay
  local use = call
  if call == "prepare" then
    use = trainer.options.optimizer and "step" or "evaluate"
  end
  if use == "step" then
    guards.trains(trainer, call)
  end
  local work = { options = trainer.options, batch = feeds.read(call, given, trainer.mesh, false), use = use }
  work.steps, work.async_save = run_steps, saves_in_background
  if use == "predict" and type(options) == "table" then
    work.outputs, work.batch.fetch_blocks = options.outputs, blocks.of_outputs(options.blocks, work.batch)
    if options.cache then
      History.attach(options.cache, trainer, work.batch)
    end
  end
  local layout, machine = outlines.layout_of(trainer), args.machine(args.n, trainer.options.dtype)
  hardware.check(machine, trainer.options)
  local result, tracks = predict(work, layout, machine)
  ---@cast result ms.plan.Result
  local own = tables.merged(result)
  result.script, result.hardware = ms.data.printable(args.script), machine
  machine.name = ms.data.printable(machine.name)
  if args.search then
    local search = Search.new(work, machine)
    local layouts, estimated, planned = search:run(args.n, LAYOUTS, own)
    result.search = { layouts = json.array(layouts), estimated = estimated, planned = planned }
    result.search.problem = not layouts[1] and search.problem and ms.data.printable(search.problem) or nil
  end
  write(args.json and json.encode(result, { indent = 2 }) .. "\n" or text.report(result))
  if args.html then
    core.write_file(args.html, page.render(result, tracks))
  end
end

---Call it before the script runs.
---@param ... string the command's words
---@return integer count of those before the script's name
function plan.start(...)
  local words, count = { ... }, 0
  while (words[count + 1] or ""):find "^%-" do
    count = count + (TAKES_A_VALUE[words[count + 1]] and 2 or 1)
  end
  local args = reader(table.move(words, 1, math.min(count, #words), 1, {}), COMMAND) or exit(0)
  args.script = words[count + 1] or check.fail "plan needs a script, as in 'moonshard plan -n 8 pretrain_gpt --tp 2'"
  wants_help = words[#words] == "--help" or words[#words] == "-h"
  args.machine = hardware.choose(args.hardware, measure)
  if args.html then
    check_page(args.html)
  end
  set_the_scene()
  watch_loop()
  mesh.pretend(args.n)
  function boundary.watcher(trainer)
    for _, call in ipairs { "prepare", "step", "evaluate", "predict" } do
      trainer[call] = check.entry(function(self, given, settings)
        local done, problem = pcall(report, args, self, call, given, settings)
        if not done then
          core.notice(tostring(problem))
        end
        exit(not done and core.error_code(problem) == "interrupt" and EXIT_INTERRUPTED or done)
      end)
    end
    trainer.load = function(_, from)
      return nil, from
    end
  end
  rawset(os, "exit", function(code)
    if code == nil or code == true or code == 0 then
      return plan.finish() or exit(code)
    end
    return exit(code)
  end)
  return count
end

---Call it if the script ends.
function plan.finish()
  if wants_help then
    exit(true)
  end
  check.fail "plan: the script ended without a call of trainer:prepare or trainer:step"
end

return plan
