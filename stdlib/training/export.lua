-- The exports that end a run, for a script with the flags --export, --export-adapter and --export-dtype.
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

---@param args table
---@return { flag: string, path: string, format: string }[] those that the flags ask for
local function wanted(args)
  local list = {}
  list[#list + 1] = args.export_adapter and { flag = "--export-adapter", path = args.export_adapter, format = "peft" }
  list[#list + 1] = args.export and { flag = "--export", path = args.export, format = "hf" }
  return list
end

---Beside the folder, which must stay empty.
---@param path string
---@return string
local function lock_path(path)
  return (folder.canonical(path):gsub("([^/]*)$", ".%1.lock", 1))
end

---Without this, the slower of two runs would find the folder taken at its end, with nowhere to put its weights.
---@param args table
---@param path string
local function reserve(args, path)
  together("reserving the export's folder", function()
    local file <close> = ms.rank() == 0 and not paths.spared(path) and io.open(lock_path(path), "a") or nil
    if file then -- an empty folder may lie in one that cannot be written
      lock.acquire(path, args, lock_path(path))
    end
  end)
end

---@param args table
---@param target { flag: string, path: string, format: string }
local function check_alone(args, target)
  local inside = folder.canonical(target.path):gsub("/*$", "/", 1)
  local other = args[target.format == "hf" and "export_adapter" or "export"]
  for _, path in pairs { args.save, args.metrics, args.tensorboard_dir, args.data_cache_path, other } do
    if (folder.canonical(path) .. "/"):sub(1, #inside) == inside then
      check.fail("%s needs a folder to itself, but the run writes '%s' there; choose another", target.flag, path)
    end
  end
  if (args.exit_interval or args.exit_duration_in_mins) and not args.save then
    check.fail("a run that stops early needs --save, or it could never reach its %s; add it", target.flag)
  end
end

---Raises now if the flags' exports could not be written at the end, and keeps other runs from their folders. Every rank
---calls it.
---@param args table
---@param model function the one to export
---@param plan ms.training.Plan
function export.check(args, model, plan)
  local loaded = args.loaded
  if args.export_adapter and loaded and loaded.adapter then
    local message = "the new adapters would be trained on top of '%s', so they would not work alone; give "
      .. "--export in place of --export-adapter, or --load a model with that adapter merged by `moonshard convert`"
    check.fail(message, loaded.adapter)
  end
  args.exported = {}
  for _, target in ipairs(wanted(args)) do
    check_alone(args, target)
    if args.resumed and loop.count_steps(plan, loaded) <= loaded.steps then
      local found = together("looking for an export", function()
        return ms.rank() == 0 and formats.origin(target.path) or nil
      end)[1]
      args.exported[target.path] = found == origin(args, Run.name_of(loaded.run), loaded.steps)
    end
    if not args.exported[target.path] then
      formats.check_export(models.describe(model), target.path)
      reserve(args, target.path)
    end
  end
end

---Writes the flags' exports, unless an earlier launch has. Every rank calls it.
---@param args table
---@param trainer ms.Trainer
---@param last? { stopped: any } what training.run gave
---@return boolean done false if the run has stopped early, and still owes one
function export.write(args, trainer, last)
  local save, targets = Run.of(trainer).latest, wanted(args)
  for _, target in ipairs(targets) do
    local path = target.path
    if last and last.stopped then
      ms.print(("%s is not written until the run has ended"):format(path))
    elseif args.exported and args.exported[path] then
      ms.print(path .. " already holds this run's export")
    else
      local source = (trainer.options.ema and trainer:averaged() or trainer):source()
      local options = { format = target.format, dtype = args.export_dtype }
      options.origin = save and origin(args, save, trainer.steps)
      formats.export(source, path, options)
      if ms.rank() == 0 and not paths.spared(path) then
        core.remove(lock_path(path))
      end
      local base = target.format == "peft" and source.lora and source.lora.base
      ms.print(base and ("exported the adapter for '%s' to %s"):format(base, path) or "exported to " .. path)
    end
  end
  lock.release(args)
  return not (targets[1] and last and last.stopped)
end

return export
