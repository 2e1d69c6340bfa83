-- Keeps a script from changing files. What it writes goes to nameless ones, so it runs on unaware.
local core = require "moonshard.core"

---@param command string for its notices
return function(command)
  local own, told = {}, {} -- the script's temporary files are left to it

  ---@param path any
  ---@return boolean
  local function spared(path)
    if type(path) ~= "string" or own[path] or path:find "^/dev/std" then
      return false
    elseif not told[path] then
      told[path] = true
      core.notice(("%s: leaving '%s' as it is"):format(command, path))
    end
    return true
  end

  require("moonshard.paths").spared = spared

  local open, output, tmpname, remove, rename = io.open, io.output, os.tmpname, os.remove, os.rename
  rawset(io, "open", function(path, mode)
    if type(mode) == "string" and mode:find "[wa+]" and spared(path) then
      return io.tmpfile()
    end
    return open(path, mode)
  end)
  rawset(io, "output", function(file)
    return output(spared(file) and assert(io.tmpfile()) or file)
  end)
  rawset(os, "tmpname", function()
    local path = tmpname()
    own[path] = true
    return path
  end)
  rawset(os, "remove", function(path)
    return spared(path) or remove(path)
  end)
  rawset(os, "rename", function(from, to)
    if spared(to) or spared(from) then
      return not own[from] or remove(from)
    end
    return rename(from, to)
  end)
end
