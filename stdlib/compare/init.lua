-- `moonshard check`: watches a script's Trainers, and compares their first steps with one rank. The verdict ends the
-- job through os.exit, which no pcall of the script's can catch.
local Twin = require "moonshard.compare.twin"
local boundary = require "moonshard.engine.boundary"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local draws = require "moonshard.compare.draws"
local layouts = require "moonshard.layouts"
local mesh = require "moonshard.mesh"
local ms = require "moonshard"
local spare_files = require "moonshard.compare.files"

local compare = {}

---@class ms.Watch
---@field twin ms.Twin
---@field title string
---@field compared integer steps that agreed

local exit = os.exit
local watches = {} ---@type ms.Watch[]
local wanted_steps, steps_taken = 0, 0

---@param lines string[]
local function fail(lines)
  for _, line in ipairs(lines) do
    core.notice(line)
  end
  exit(1)
end

---@return string
local function layout()
  return layouts.mesh_text(mesh.current())
end

---Gives the verdict on a script that has shown no difference, and ends the job.
function compare.finish()
  local steps = 0
  for _, watch in ipairs(watches) do
    steps = steps + watch.compared
    if watch.compared == 0 then
      core.notice(("check: no step of %s was compared"):format(watch.title))
    end
  end
  if steps == 0 then
    local reason = steps_taken == 0 and "the script ended without a call of trainer:step"
      or "every step of the script was skipped; let it take more, or lower the loss scale"
    fail { "check: nothing was compared, since " .. reason }
  end
  ms.print(("check: the layout agrees with one rank (%s)"):format(check.counted(steps, "step")))
  exit(0)
end

---@return ms.Watch? watch of a Trainer that can still take steps, and has not had enough compared
local function unfinished()
  for _, watch in ipairs(watches) do
    local trainer = watch.twin.trainer
    if watch.compared < wanted_steps and not trainer.closed and trainer.mesh == mesh.current() then
      return watch
    end
  end
end

---@param watch ms.Watch
---@param step fun(): table
---@param given table
---@return table result
local function compare_step(watch, step, given)
  local _ <close> = building.eager()
  local start = watch.twin:before(given)
  local result = step()
  local comparison = watch.twin:after(start, result)
  local title = ("step %d of %s"):format(start.step + 1, watch.title)
  steps_taken = steps_taken + 1
  if #comparison.findings > 0 then
    table.insert(comparison.findings, ("check: %s does not match one rank on %s"):format(title, layout()))
    fail(comparison.findings)
  elseif comparison.skipped then
    ms.print(("check: %s is not compared: %s"):format(title, comparison.skipped))
    return result
  end
  local message = "check: %s on %s: the loss and %d gradients agree, using at most %.2g%% of the %s tolerances"
  if comparison.dtype == "exact" then
    message = "check: %s on %s: the loss and %d gradients are equal, bit for bit"
  end
  ms.print(message:format(title, layout(), comparison.gradients, 100 * comparison.share, comparison.dtype))
  watch.compared = watch.compared + 1
  if watch.compared == wanted_steps then
    watch.twin:close()
    local other = unfinished()
    if not other then
      compare.finish()
    elseif other.compared == 0 then
      ms.print(("check: going on until %s has taken its steps"):format(other.title))
    end
  end
  return result
end

---@param trainer ms.Trainer
local function watch_steps(trainer)
  local title = ("Trainer %d (%s)"):format(#watches + 1, core.origin())
  local watch = { twin = Twin.new(trainer), title = title, compared = 0 }
  local step = trainer.step
  watches[#watches + 1] = watch
  local function watched(self, given, options)
    if self == trainer and watch.compared < wanted_steps then
      return compare_step(watch, function()
        return step(self, given, options)
      end, given)
    elseif not unfinished() and watch.compared > 0 then -- the one that was waited for has been closed
      compare.finish()
    end
    return step(self, given, options)
  end
  rawset(trainer, "step", check.entry(watched))
end

---Call it before the script runs.
---@param steps integer for each Trainer
function compare.start(steps)
  wanted_steps = steps
  spare_files "check"
  draws.record()
  function boundary.watcher(trainer)
    if trainer.options.optimizer then
      watch_steps(trainer)
    end
  end
  rawset(os, "exit", function(code)
    if code == nil or code == true or code == 0 then
      compare.finish()
    end
    exit(code)
  end)
end

return compare
