-- What an export holds: a Hugging Face folder, PEFT's adapter, or any model's weights as they are.
local ms = require "moonshard.base"
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local config = require "moonshard.formats.hf.config"
local core = require "moonshard.core"
local gains = require "moonshard.formats.gains"
local inner = require "moonshard.checkpoint.inner"
local lora = require "moonshard.lora"
local mapping = require "moonshard.formats.mapping"
local parts = require "moonshard.formats.parts"
local peft = require "moonshard.formats.hf.peft"
local plain = require "moonshard.formats.plain"
local staging = require "moonshard.formats.staging"
local tensors = require "moonshard.formats.hf.tensors"
local tokens = require "moonshard.formats.hf.tokens"
local weights = require "moonshard.formats.hf.weights"

local export = {}

---@class ms.formats.ExportOptions
---@field format? "hf"|"peft"|"safetensors" the last by default if the path ends with .safetensors, else the first
---@field dtype? string by default the source's, or float32 if it has adapters or several
---@field shard_size? integer bytes in each file of "hf"; 5 GB by default
---@field model? string which one, by its name, of several from ms.models.load
---@field origin? string what the export was made from, which `formats.origin` gives back

local OPTIONS = {
  format = { "string", choices = { "hf", "peft", "safetensors" } },
  model = { "string" },
  origin = { "string" },
  dtype = { "string", choices = check.FLOAT_NAMES },
  shard_size = { "integer", min = 1 },
}

local SHARD_SIZE = 5000000000

---@param model? ms.models.Config
---@return ms.formats.HfFamily
local function family_of(model)
  if not model then
    check.fail(
      "export: this model is not one of ms.models, so Hugging Face has no class for it; export its weights to a "
        .. "NAME.safetensors (--to safetensors)"
    )
  end
  return config.family_for(model --[[@as ms.models.Config]])
end

---@param model? ms.models.Config
---@param folder string
function export.check(model, folder)
  family_of(model)
  staging.check(staging.path(folder))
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
      problems[#problems + 1] = mapping.compare(ours.name, part, ours.shape)
      local not_finite = ("export: '%s' holds NaN or infinity, so the model is unusable"):format(ours.name)
      found[ours.name] = part and parts.cast(parts.finite(part, not_finite), dtype, ours.name)
    end
  end
  for _, name in ipairs(source.names) do
    problems[#problems + 1] = not found[name] and ("%s is not part of a %s"):format(name, architecture) or nil
  end
  mapping.report("export: the parameters do not fit the model's configuration", problems)
  return found
end

---@param source ms.Source
---@param family ms.formats.HfFamily
---@param dtype string
---@return (ms.formats.Part|{ name: string })[] tensors as they are stored
local function list_tensors(source, family, dtype)
  local model = source.model --[[@as ms.models.Config]]
  local expanded, architecture = mapping.expand(family.names(model), model), family.architecture(model)
  local found, list, by_name = gather_parts(source, expanded, architecture, dtype), {}, {}
  if family.encode then
    family.encode(found, model)
  end
  local function add(name, part)
    name = architecture == family.bare and mapping.without(family.prefix, name) or name
    list[#list + 1] = { name = name, shape = part.shape, dtype = part.dtype, read = part.read, at_once = part.at_once }
  end
  for _, stored in ipairs(expanded) do
    by_name[stored.name] = tensors.stored(stored, model, found)
    add(stored.name, by_name[stored.name])
  end
  for name, part in ms.sorted_pairs(family.extras and family.extras(by_name, model) or {}) do
    add(name, part)
  end
  return list
end

---@param list ms.formats.Part[]
---@param limit integer bytes; a larger tensor has a file to itself
---@return table[] shards lists of tensors, each with its file's `name`
---@return table? index if there are several
local function divide(list, limit)
  local shards, filled, index = {}, 0, { metadata = { total_size = 0 }, weight_map = {} }
  for _, tensor in ipairs(list) do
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

---A file that has gone since the run began is no reason to lose the run.
---@param files table<string, string>
---@return table<string, string>
local function remaining(files)
  local there = {}
  for name, path in ms.sorted_pairs(files) do
    if core.stat(path) then
      there[name] = path
    else
      core.notice(("'%s' no longer exists; exporting without it"):format(path))
    end
  end
  return there
end

---@param source ms.Source
---@param family ms.formats.HfFamily
---@param dtype string
---@return table<string, table> objects config.json, and the tokenizer's files that change
---@return table<string, string> files
local function describe(source, family, dtype)
  local files = remaining(source.files)
  local settings = config.write(source.model, family, files["config.json"])
  settings.torch_dtype = dtype
  local remains = setmetatable({ files = files }, { __index = source })
  local objects = source.model.vocabulary and tokens.describe(settings, remains, family) or {}
  objects["config.json"] = settings
  return objects, files
end

---@type table<string, fun(source: ms.Source, options: ms.formats.ExportOptions): ms.formats.Contents>
local CONTENTS = {}

function CONTENTS.hf(source, options)
  local family, dtype = family_of(source.model), options.dtype or common_dtype(source)
  local shards, index = divide(list_tensors(source, family, dtype), options.shard_size or SHARD_SIZE)
  local function with_index()
    local objects, files = describe(source, family, dtype)
    objects["model.safetensors.index.json"] = index
    return objects, files
  end
  return { shards = shards, last = "config.json", describe = with_index }
end

function CONTENTS.peft(source, options)
  local family, dtype = family_of(source.model), options.dtype or "float32"
  if family.no_adapters then
    check.fail("export: %s; export the whole model, which has the adapters merged", family.no_adapters)
  end
  local shard, settings = peft.list(source, family, dtype) ---@type table, table
  local function without_config() -- with one, the folder would pass for a model
    local objects, files = describe(source, family, dtype)
    objects[peft.CONFIG], objects["config.json"], files["config.json"] = settings, nil, nil
    return objects, files
  end
  shard.name = peft.WEIGHTS
  return { shards = { shard }, last = peft.CONFIG, describe = without_config, metadata = peft.metadata(source.model) }
end

function CONTENTS.safetensors(source, options)
  local shard = { name = "weights.safetensors" }
  for i, name in ipairs(source.names) do
    local part = parts.of(source, name) --[[@as ms.formats.Part]]
    part = check.FLOATS[part.dtype] and parts.cast(part, options.dtype, name) or part
    shard[i] = { name = name, shape = part.shape, dtype = part.dtype, read = part.read }
  end
  return { shards = { shard }, metadata = { [plain.MARK] = "1" } }
end

---@param source ms.Source
---@param path string
---@param given? table
function export.write(source, path, given)
  local options = check.options("export", given, OPTIONS)
  if type(source) ~= "table" or not source.names then
    check.fail("export: give trainer:source() or ms.checkpoint.open(path), not %s", check.describe(source))
  end
  path = staging.path(path)
  local format = options.format or path:find "%.safetensors$" and "safetensors" or "hf"
  if options.shard_size and format ~= "hf" then
    check.fail("export: only a Hugging Face model has shards; leave shard_size out for '%s'", format)
  end
  if options.model or format ~= "safetensors" then
    source = inner.alone(source, options.model)
  end
  source = format ~= "safetensors" and gains(source) or source
  source = (options.dtype or format == "peft") and parts.precise(source) or source
  staging.write(format == "peft" and source or lora.merged(source), path, options.origin, function(held)
    return CONTENTS[format](held, options)
  end)
end

---@param folder string
---@return string? origin
function export.origin(folder)
  local source <close> = Source.new("hf", folder)
  local whole, origins, origin = false, 0, nil
  if core.stat(folder .. "/config.json") and weights.find(folder) then -- each description is the last to arrive
    whole = pcall(weights.open, source, folder)
  elseif core.stat(folder .. "/" .. peft.CONFIG) then
    whole = pcall(function()
      source.opened[peft.WEIGHTS] = core.open_safetensors(folder .. "/" .. peft.WEIGHTS)
    end)
  end
  for _, file in pairs(source.opened) do
    local own = file.metadata and file:metadata(staging.ORIGIN) or false
    origins, origin = origins + (own ~= origin and 1 or 0), own
  end
  return whole and origins == 1 and origin or nil
end

return export
