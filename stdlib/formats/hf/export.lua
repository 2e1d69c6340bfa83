-- Writes a Hugging Face folder, a block of rows at a time. The folder appears whole or not at all.
local ms = require "moonshard.base"
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local config = require "moonshard.formats.hf.config"
local core = require "moonshard.core"
local json = require "moonshard.json"
local layout = require "moonshard.formats.layout"
local lora = require "moonshard.lora"
local parts = require "moonshard.formats.parts"
local paths = require "moonshard.paths"
local together = require "moonshard.together"
local tokens = require "moonshard.formats.hf.tokens"
local weights = require "moonshard.formats.hf.weights"

local export = {}

local STAGING = ".moonshard-partial"
local ORIGIN = "moonshard_origin" -- in the metadata of each file of weights

---@class ms.formats.ExportOptions
---@field dtype? string by default the source's, or float32 if it has adapters or several
---@field shard_size? integer bytes in a file; 5 GB by default
---@field origin? string what the export was made from, which `formats.origin` gives back

local OPTIONS = {
  origin = { "string" },
  dtype = { "string", choices = check.FLOAT_NAMES },
  shard_size = { "integer", 5000000000, min = 1 },
}

---@param folder string
local function check_free(folder)
  local about = core.stat(folder)
  local names = about and about.kind == "folder" and table.concat(core.list_folder(folder), "/")
  if about and names ~= "" and names ~= STAGING then
    check.fail("export: '%s' exists and is not an empty folder; remove it, or choose another", folder)
  end
end

---@param model? ms.models.Config
---@param folder any
---@return string folder without a slash at its end
local function check_arguments(model, folder)
  core.need_files "export"
  if not model then
    check.fail "export: this model is not one of ms.models, so Hugging Face has no class for it"
  end
  return (check.argument("export", "the folder", folder, "string"):gsub("(.)/+$", "%1"))
end

---@param folder string
---@return string staging a new, empty folder
local function make_staging(folder)
  local staging = folder .. (core.stat(folder) and "/" or "") .. STAGING
  core.remove(staging)
  core.make_folders(staging)
  return staging
end

---@param model? ms.models.Config
---@param folder string
function export.check(model, folder)
  folder = check_arguments(model, folder)
  check_free(folder)
  config.family_for(model --[[@as ms.models.Config]])
  if ms.rank() == 0 and not paths.spared(folder) then
    core.remove(make_staging(folder))
  end
end

---@param source ms.Source
---@return string dtype that of all parameters, or the one that holds any of them
local function common_dtype(source)
  local dtype
  for _, name in ipairs(source.names) do
    local own = source:describe(name).dtype
    dtype = own == (dtype or own) and own or "float32"
  end
  return dtype
end

---@param source ms.Source
---@param expanded ms.formats.Stored[]
---@param architecture string
---@param dtype string
---@return ms.formats.Parts by our names
local function gather_parts(source, expanded, architecture, dtype)
  local found, problems = {}, {}
  for _, stored in ipairs(expanded) do
    for _, ours in ipairs(stored.ours) do
      local part = parts.of(source, ours.name)
      problems[#problems + 1] = layout.compare(ours.name, part, ours.shape)
      local spoiled = ("export: '%s' holds NaN or infinity, so the model is of no use"):format(ours.name)
      found[ours.name] = part and parts.cast(parts.finite(part, spoiled), dtype, ours.name)
    end
  end
  for _, name in ipairs(source.names) do
    problems[#problems + 1] = not found[name] and ("%s is no part of a %s"):format(name, architecture) or nil
  end
  layout.report("export: the parameters do not fit the model's configuration", problems)
  return found
end

---@param source ms.Source
---@param family ms.formats.HfFamily
---@param dtype string
---@return (ms.formats.Part|{ name: string })[] tensors as they are stored
local function list_tensors(source, family, dtype)
  local model = source.model --[[@as ms.models.Config]]
  local expanded, architecture = layout.expand(family.names(model), model), family.architecture(model)
  local found, tensors, by_name = gather_parts(source, expanded, architecture, dtype), {}, {}
  if family.encode then
    family.encode(found, model)
  end
  local function add(name, part)
    name = architecture == family.bare and layout.without(family.prefix, name) or name
    tensors[#tensors + 1] = { name = name, shape = part.shape, dtype = part.dtype, read = part.read }
  end
  for _, stored in ipairs(expanded) do
    local pieces = {}
    for i, ours in ipairs(stored.ours) do
      pieces[i] = found[ours.name]
    end
    local part = parts.reshaped(parts.stacked(pieces), stored.shape)
    by_name[stored.name] = stored.row.transposed and parts.transposed(part) or part
    add(stored.name, by_name[stored.name])
  end
  for name, part in ms.sorted_pairs(family.extras and family.extras(by_name, model) or {}) do
    add(name, part)
  end
  return tensors
end

---@param tensors ms.formats.Part[]
---@param limit integer bytes; a larger tensor has a file to itself
---@return table[] shards lists of tensors, each with its file's `name`
---@return table? index if there are several
local function divide(tensors, limit)
  local shards, filled, index = {}, 0, { metadata = { total_size = 0 }, weight_map = {} }
  for _, tensor in ipairs(tensors) do
    if #shards == 0 or filled + parts.bytes(tensor) > limit then
      shards[#shards + 1], filled = {}, 0
    end
    table.insert(shards[#shards], tensor)
    filled, index.metadata.total_size = filled + parts.bytes(tensor), index.metadata.total_size + parts.bytes(tensor)
  end
  for i, shard in ipairs(shards) do
    shard.name = #shards == 1 and "model.safetensors" or ("model-%05d-of-%05d.safetensors"):format(i, #shards)
    for _, tensor in ipairs(shard) do
      index.weight_map[tensor.name] = shard.name
    end
  end
  return shards, #shards > 1 and index or nil
end

---A new folder is renamed into place. One that exists may be a mount or someone's working folder, so it stays, and
---gets the file that makes it a model last.
---@param staging string
---@param folder string
local function commit(staging, folder)
  if staging ~= folder .. "/" .. STAGING then
    return core.rename(staging, folder)
  end
  for _, name in ipairs(core.list_folder(staging)) do
    if name ~= "config.json" then
      core.rename(staging .. "/" .. name, folder .. "/" .. name)
    end
  end
  core.rename(staging .. "/config.json", folder .. "/config.json")
end

---A Trainer gathers a whole parameter for any slice of it, so each is held for all of its blocks.
---@param source ms.Source
---@param held table<string, ms.Tensor> the caller empties it
---@return ms.Source
local function holding(source, held)
  local function read(_, name, axis, first, last)
    held[name] = held[name] or source:read(name)
    return ms.slice(held[name], axis, first, last)
  end
  return source.kind == "trainer" and setmetatable({ read = read }, { __index = source }) or source
end

---A file that has gone since the run began is no reason to lose the run.
---@param files table<string, string>
---@return table<string, string>
local function remaining(files)
  local there = {}
  for name, path in ms.sorted_pairs(files) do
    if core.stat(path) then
      there[name] = path
    else
      core.notice(("'%s' is gone; exporting without it"):format(path))
    end
  end
  return there
end

---@param source ms.Source
---@param folder string
---@param options table
---@param on_first fun(action: function) runs it on the rank that writes
local function write(source, folder, options, on_first)
  local family, dtype, held = config.family_for(source.model), options.dtype or common_dtype(source), {}
  local shards, index = divide(list_tensors(holding(source, held), family, dtype), options.shard_size)
  local staging, file, files, objects ---@type string, any, table<string, string>, table<string, table>
  local function clean_up()
    local _ <close> = file
    if staging then
      pcall(core.remove, staging) -- an error here would hide the first
    end
  end
  local _ <close> = setmetatable({}, { __close = clean_up })
  on_first(function()
    check_free(folder)
    files = remaining(source.files)
    local settings = config.write(source.model, family, files["config.json"])
    settings.torch_dtype = dtype
    objects = tokens.describe(settings, setmetatable({ files = files }, { __index = source }), family)
    objects["config.json"], objects["model.safetensors.index.json"] = settings, index
    staging = make_staging(folder)
  end)
  for _, shard in ipairs(shards) do
    on_first(function()
      file = core.create_safetensors(staging .. "/" .. shard.name, shard, { format = "pt", [ORIGIN] = options.origin })
    end)
    for _, tensor in ipairs(shard) do
      for first, last in parts.blocks(tensor) do
        local rows = tensor.read(1, first, last)
        on_first(function()
          file:write(tensor.name, rows)
        end)
      end
      for name in pairs(held) do
        held[name] = nil
      end
    end
    on_first(function()
      file:commit()
    end)
  end
  on_first(function()
    for name, path in ms.sorted_pairs(files) do
      if not objects[name] then
        core.make_folders((staging .. "/" .. name):match "^(.*)/")
        core.copy_file(path, staging .. "/" .. name)
      end
    end
    for name, value in pairs(objects) do
      core.write_file(staging .. "/" .. name, json.encode(value, { indent = 2 }) .. "\n")
    end
    commit(staging, folder)
  end)
end

---@param source ms.Source
---@param folder string
---@param given? table
function export.write(source, folder, given)
  local options = check.options("export", given, OPTIONS)
  if type(source) ~= "table" or not source.names then
    check.fail("export: give trainer:source() or ms.checkpoint.open(path), not %s", check.describe(source))
  end
  folder = check_arguments(source.model, folder)
  source = lora.merged(options.dtype and parts.precise(source) or source)
  local _ <close> = ms.eager()
  local function on_first(action)
    together(("exporting to '%s'"):format(folder), function()
      if ms.rank() == 0 and not paths.spared(folder) then
        action()
      end
    end)
  end
  if source.kind == "trainer" then -- every rank takes part in each read
    return write(source, folder, options, on_first)
  end
  on_first(function()
    write(source, folder, options, function(action)
      action()
    end)
  end)
end

---@param folder string
---@return string? origin
function export.origin(folder)
  if not (core.stat(folder .. "/config.json") and weights.find(folder)) then -- config.json is the last to arrive
    return nil
  end
  local source <close> = Source.new("hf", folder)
  local whole, origins, origin = pcall(weights.open, source, folder), 0, nil
  for _, file in pairs(source.opened) do
    local own = file.metadata and file:metadata(ORIGIN) or false
    origins, origin = origins + (own ~= origin and 1 or 0), own
  end
  return whole and origins == 1 and origin or nil
end

return export
