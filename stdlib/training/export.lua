-- The export that ends a run, for a script with the flags --export and --export-dtype.
local formats = require "moonshard.formats"
local models = require "moonshard.models"
local ms = require "moonshard.base"
local Run = require "moonshard.checkpoint.run"
local check = require "moonshard.check"
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local lock = require "moonshard.checkpoint.lock"
local loop = require "moonshard.training.loop"
local paths = require "moonshard.paths"
local together = require "moonshard.together"

local export = {}

---What an export holds of where it came from, by which a resumed run knows its own.
---@param args table
---@param save string the name of the run's latest
---@param steps integer
---@return string
local function origin(args, save, steps)
  return ("%s step %d %s"):format(save, steps, args.export_dtype or "default")
end

---Beside the folder, which must stay empty.
---@param args table
---@return string path
local function lock_path(args)
  return (folder.canonical(args.export):gsub("([^/]*)$", ".%1.lock", 1))
end

---Without this, the slower of two runs would find the folder taken at its end, with nowhere to put its weights.
---@param args table
local function reserve(args)
  together("reserving the export's folder", function()
    local file <close> = ms.rank() == 0 and not paths.spared(args.export) and io.open(lock_path(args), "a") or nil
    if file then -- an empty folder may lie in one that cannot be written
      lock.acquire(args.export, args, lock_path(args))
    end
  end)
end

---Raises now if the export could not be written at the end, and keeps other runs from its folder. Every rank calls it.
---@param args table
---@param model function
---@param plan ms.training.Plan
function export.check(args, model, plan)
  local inside = folder.canonical(args.export):gsub("/*$", "/", 1)
  for _, path in pairs { args.save, args.metrics, args.tensorboard_dir, args.data_cache_path } do
    if (folder.canonical(path) .. "/"):sub(1, #inside) == inside then
      check.fail("--export needs a folder to itself, but the run writes '%s' there; choose another", path)
    end
  end
  if (args.exit_interval or args.exit_duration_in_mins) and not args.save then
    check.fail "a run that stops early needs --save, or it could never reach its --export; add it"
  end
  local loaded = args.loaded
  if args.resumed and loop.count_steps(plan, loaded) <= loaded.steps then
    local found = together("looking for an export", function()
      return ms.rank() == 0 and formats.origin(args.export) or nil
    end)[1]
    args.exported = found == origin(args, Run.name_of(loaded.run), loaded.steps)
  end
  if not args.exported then
    formats.check_export(models.describe(model), args.export)
    reserve(args)
  end
end

---Writes the export, with any adapters merged, unless an earlier launch has. Every rank calls it.
---@param args table
---@param trainer ms.Trainer
function export.write(args, trainer)
  if args.exported then
    ms.print(args.export .. " already holds this run's export")
    return
  end
  local save = Run.of(trainer).latest
  local options = { dtype = args.export_dtype, origin = save and origin(args, save, trainer.steps) }
  formats.export(trainer:source(), args.export, options)
  if ms.rank() == 0 and not paths.spared(args.export) then
    core.remove(lock_path(args))
  end
  lock.release(args)
  ms.print("exported to " .. args.export)
end

return export
