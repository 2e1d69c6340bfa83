-- What a test needs to put a model on the mock hub, and to keep the user's own settings out.
local t = require "tests.support"

local support = {}

local CLEARED = [[HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH HF_HUB_DISABLE_IMPLICIT_TOKEN HF_HUB_CACHE
  HUGGINGFACE_HUB_CACHE HF_HUB_OFFLINE TRANSFORMERS_OFFLINE XDG_CACHE_HOME http_proxy HTTP_PROXY all_proxy ALL_PROXY
  no_proxy NO_PROXY]]

---@param home string where the cache goes
---@return table<string, string|false> env for t.run
function support.environment(home)
  local env = { HF_HOME = home } ---@type table<string, string|false>
  for name in CLEARED:gmatch "%S+" do
    env[name] = false
  end
  return env
end

---A folder's files as the hub lists them, with the checksums of coreutils.
---@param folder string
function support.listing(folder)
  local entries = {}
  for name in t.run({ folder, "-type", "f", "-printf", "%P\n" }, { program = "find" }).stdout:gmatch "[^\n]+" do
    local bytes = t.read(folder .. "/" .. name)
    local entry = { type = "file", path = name, size = #bytes, oid = ("0"):rep(40) }
    if name:find "%.safetensors$" then
      entry.lfs = { oid = t.run({}, { program = "sha256sum", stdin = bytes }).stdout:match "%x+", size = #bytes }
    else
      entry.oid = t.run({}, { program = "sha1sum", stdin = ("blob %d\0%s"):format(#bytes, bytes) }).stdout:match "%x+"
    end
    entries[#entries + 1] = entry
  end
  table.sort(entries, function(a, b)
    return a.path < b.path
  end)
  return entries
end

return support
