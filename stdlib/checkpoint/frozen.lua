-- The weights that a run never changes, stored once beside its saves. Their folder has a manifest and shards as a save
-- does, and is named after that manifest's checksum, so a save that names it finds the same bytes or none.
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local lora = require "moonshard.lora"
local paths = require "moonshard.paths"

local frozen = { VERSION = 2 } -- of a save that needs one; an earlier reader must not take it for whole

local NAME = "^frozen%-%x+$"

---@param name string of a member of a folder of saves
---@return boolean
function frozen.is_name(name)
  return name:find(NAME) ~= nil
end

---Whether a parameter is a LoRA run's base, or of a frozen loaded model.
---@param options ms.TrainerOptions
---@param spec ms.ParamSpec
---@return boolean
function frozen.takes(options, spec)
  if spec.loaded and not spec.loaded.trainable then
    return true
  end
  return options.lora ~= nil and not spec.trainable and not lora.weight_of(spec.name)
end

---@param title string the Trainer's
---@param name string the parameter's
---@return string key
function frozen.key(title, name)
  return ("%s/frozen/%s"):format(title, name)
end

---@param key string
---@return boolean
function frozen.has(key)
  return key:find "^[^/]*/frozen/" ~= nil
end

---@param dir string of the saves
---@return string[] names
function frozen.list(dir)
  local names = {}
  for _, name in ipairs(core.list_folder(dir)) do
    names[#names + 1] = frozen.is_name(name) and name or nil
  end
  return names
end

---@param path string
---@return any? native
---@return string? damage
function frozen.open(path)
  local native, manifest = core.open_checkpoint(path, paths.join(path, paths.MANIFEST))
  if not native then
    return nil, manifest
  elseif not path:find("frozen%-" .. manifest.checksum .. "$") then
    native:close()
    return nil, ("'%s' holds weights that do not match the checksum in its name"):format(path)
  end
  return native
end

---Opens those that a save names.
---@param save string
---@param name any as its manifest has it
---@return any? native
---@return string? damage
function frozen.of_save(save, name)
  if type(name) ~= "string" or not frozen.is_name(name) then
    return nil, ("the manifest of '%s' is damaged: `frozen` must name a folder beside it"):format(save)
  end
  local path = paths.join(folder.canonical(paths.join(save, "..")), name)
  if not core.stat(path) then
    local message = "'%s' needs its run's frozen weights, the folder '%s', beside it; copy that too, or make a "
      .. "standalone checkpoint with `moonshard convert RUN NEW --to moonshard`"
    return nil, message:format(save, name)
  end
  return frozen.open(path)
end

---Gives a new copy its place. One that has the name already was found damaged, so this repairs the saves that need it.
---@param dir string
---@param draft string the save's, which is renamed or removed afterwards
---@param written string the copy, inside that
---@param checksum string of its manifest
---@return string name
function frozen.commit(dir, draft, written, checksum)
  local name = "frozen-" .. checksum
  local path, damaged = paths.join(dir, name), paths.join(draft, name)
  if core.stat(path) then
    core.rename(path, damaged)
  end
  core.rename(written, path)
  core.remove(damaged)
  return name
end

---Removes the copies that no save names. A save that cannot be read might name any.
---@param dir string
function frozen.prune(dir)
  local names, needed = frozen.list(dir), {}
  for _, save in ipairs(names[2] and folder.saves(dir) or {}) do
    local native <close>, manifest = core.open_checkpoint(save, paths.join(save, paths.MANIFEST))
    if not native then
      return
    end
    needed[manifest.frozen or ""] = true
  end
  for _, name in ipairs(names[2] and names or {}) do
    if not needed[name] then
      core.remove(paths.join(dir, name))
    end
  end
end

return frozen
