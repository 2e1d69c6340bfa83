-- Undoes an entry's slips with what Lua itself provides, such as `table = {}` or `string.format = nil`. A global could
-- not be had back, and the prompt itself stands on the libraries' fields. A function may still replace a function.

local GLOBALS = [[assert collectgarbage error getmetatable io ipairs math next os pairs pcall rawequal rawget rawlen
  rawset require select setmetatable string table tonumber tostring type xpcall]]
local LIBRARIES = { debug = debug, io = io, math = math, os = os, string = string, table = table }

---@param notify fun(text: string)
---@return function undo puts back those that have changed since this call
return function(notify)
  local before = {}
  local function watch(holder, key, title)
    before[#before + 1] = { holder = holder, key = key, own = rawget(holder, key), title = title }
  end
  for name in GLOBALS:gmatch "%w+" do
    watch(_G, name, "global '" .. name .. "'")
  end
  for name, library in pairs(LIBRARIES) do
    for key, value in pairs(library) do
      if type(value) == "function" then
        watch(library, key, name .. "." .. tostring(key))
      end
    end
  end
  return function()
    for _, was in ipairs(before) do
      local now = rawget(was.holder, was.key)
      if not rawequal(now, was.own) and not (type(now) == "function" and type(was.own) == "function") then
        rawset(was.holder, was.key, was.own)
        notify("Lua's own " .. was.title .. " has been restored; use another name, or a local\n")
      end
    end
  end
end
