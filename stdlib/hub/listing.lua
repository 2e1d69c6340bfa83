-- What the hub says that a model has, and which of that Moonshard reads.
local Client = require "moonshard.hub.client"
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local hf = require "moonshard.formats.hf"
local sorted = require "moonshard.sorted"
local tokenizer_files = require "moonshard.tokenizer.files"

local listing = {}

---@class ms.hub.File
---@field name string
---@field size integer
---@field sum string its blob's name: SHA-256 of a large file, or else Git's SHA-1
---@field is_large boolean

---@class ms.hub.Listing
---@field commit string
---@field entries table<string, table> by path, as the server gave them
---@field is_gated boolean

local MOST_PAGES = 100 -- of 1,000 files

---@param client ms.hub.Client
---@param name ms.hub.Name
---@return ms.hub.Listing
function listing.fetch(client, name)
  local api, entries = ("%s/api/models/%s"):format(client.endpoint, name.id), {}
  local about = client:json(("%s/revision/%s"):format(api, Client.escaped(name.revision)), "the model")
  if not cache.is_commit(about.sha) or cache.is_commit(name.revision) and about.sha ~= name.revision then
    check.fail("the hub does not give the commit of '%s'; check HF_ENDPOINT", name.text)
  end
  local url = ("%s/tree/%s?recursive=true&expand=false"):format(api, about.sha)
  for _ = 1, MOST_PAGES do
    local page, headers = client:json(url, "the list of files")
    for _, entry in ipairs(page) do
      if type(entry) == "table" and entry.type == "file" and type(entry.path) == "string" then
        entries[entry.path] = entry
      end
    end
    local next_url = (headers.link or ""):match '<([^>]*)>;%s*rel="next"'
    if not next_url then
      return { commit = about.sha, entries = entries, is_gated = type(about.gated) == "string" }
    end
    client:check_next(url, next_url)
    url = next_url
  end
  return check.fail("'%s' has more than %d pages of files", name.text, MOST_PAGES)
end

---@param client ms.hub.Client
---@param found ms.hub.Listing
---@param name string
---@return ms.hub.File file whose name and sum are safe in a path
function listing.file(client, found, name)
  local entry = found.entries[name]
  if not entry or name:find "[%c\\]" or ("/" .. name .. "/"):find "/%.?%.?/" then
    check.fail("the model needs '%s', which is not among its files", client:shown(name))
  end
  local is_large = type(entry.lfs) == "table"
  local about = is_large and entry.lfs or entry
  local sum, size = about.oid, math.type(about.size) and math.tointeger(about.size)
  if not (size and size >= 0 and type(sum) == "string" and #sum == (is_large and 64 or 40)) or sum:find "[^0-9a-f]" then
    if found.is_gated then -- the hub hides checksums from those who may not read the files
      client:refuse_gated()
    end
    check.fail("the hub gives no size or checksum for '%s'; check HF_ENDPOINT", client:shown(name))
  end
  return { name = name, size = size, sum = sum, is_large = is_large }
end

---@param found ms.hub.Listing
---@return string[] names of the model's settings and of its tokenizer's files
function listing.settings(found)
  local names = {}
  for name in sorted.pairs(found.entries) do
    local is_models = not name:find "/" and (hf.is_models_file(name) or name == "adapter_config.json")
    names[#names + 1] = (is_models or tokenizer_files.is_name(name)) and name or nil
  end
  return names
end

---@param found ms.hub.Listing
---@param names string[]
---@return string? first that the model has
function listing.first(found, names)
  for _, name in ipairs(names) do
    if found.entries[name] then
      return name
    end
  end
end

return listing
