-- ms.formats: models in Hugging Face's and Megatron's files.
local Source = require "moonshard.formats.source"
local check = require "moonshard.check"
local export = require "moonshard.formats.hf.export"

local formats = {}

-- A Megatron folder may hold a config.json too, so it is asked first.
local KINDS = { "megatron", "hf" }
local READERS = { megatron = require "moonshard.formats.megatron", hf = (require "moonshard.formats.hf") }

---@param what string
---@param path string
---@return string? kind
---@return string? place where its reader starts
local function find(what, path)
  check.argument(what, "the path", path, "string")
  for _, kind in ipairs(KINDS) do
    local place = READERS[kind].find(path)
    if place then
      return kind, place
    end
  end
end

---Says whose files are at a path, without opening them.
---@param path string
---@return "hf"|"megatron"|nil
function formats.kind(path)
  return (find("formats.kind", path))
end

---Opens a Hugging Face or Megatron model, and checks its settings and shapes. No weight is read until it is asked for.
---@param path string
---@param options? { heads: integer? } for a Megatron checkpoint that lacks its arguments
---@return ms.formats.Source? source nil if the path is neither
function formats.open(path, options)
  options = check.options("formats.open", options, { heads = { "integer", min = 1 } })
  local kind, place = find("formats.open", path)
  if not kind then
    return nil
  end
  local source = Source.new(kind, path)
  local ok, problem = pcall(READERS[kind].read, source, place, options)
  if not ok then
    source:close()
    error(problem, 0)
  end
  return source
end

---Writes a model as a new Hugging Face folder, with its tokenizer files. Every rank calls it, and rank 0 writes.
---@param source ms.Source from `trainer:source()` or `ms.checkpoint.open`
---@param folder string which must be empty or absent
---@param options? { dtype: string?, shard_size: integer? } by default the source's dtype, and files of at most 5 GB
function formats.export(source, folder, options)
  export.write(source, folder, options)
end

---Raises the error that an export of such a model to this folder would, so that a script can ask before it trains.
---@param model? ms.models.Config
---@param folder string
function formats.check_export(model, folder)
  export.check(model, folder)
end

return check.entries(formats)
