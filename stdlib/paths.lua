-- What the writers and readers of saves, exports and logs have in common.
local paths = { MANIFEST = "manifest.json" }

---Whether a path must be left as it is. `moonshard check` replaces this.
---@param _path string
---@return boolean
function paths.spared(_path)
  return false
end

---Whether weights, a model's tokenizer and data may be missing. `moonshard plan` replaces this.
---@return boolean
function paths.are_optional()
  return false
end

---@param dir string
---@param name string
---@return string
function paths.join(dir, name)
  return dir:sub(-1) == "/" and dir .. name or dir .. "/" .. name
end

---@return string? folder for what Moonshard caches; nil if the environment names no home
function paths.cache()
  local base, home = os.getenv "XDG_CACHE_HOME", os.getenv "HOME"
  if base and base ~= "" then
    return base .. "/moonshard"
  end
  return home and home .. "/.cache/moonshard"
end

return paths
