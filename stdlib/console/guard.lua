-- The standard library stands on Lua's own globals, so an entry's slip such as `table = {}` or `type = 1` is undone. A
-- function may still replace a function. The prompt keeps its own copies of the other globals that it needs, since a
-- script may well have a `debug` or a `load` of its own.
local _G, next, rawequal, rawget, rawset, type = _G, next, rawequal, rawget, rawset, type

local NEEDED = [[assert collectgarbage error getmetatable io ipairs math next os pairs pcall rawequal rawget rawlen
  rawset require select setmetatable string table tonumber tostring type xpcall]]

---@param notify fun(text: string)
---@return function undo puts back those that have changed since this call
return function(notify)
  local before = {}
  for name in NEEDED:gmatch "%w+" do
    before[name] = rawget(_G, name)
  end
  return function()
    for name, own in next, before do
      local now = rawget(_G, name)
      if not rawequal(now, own) and not (type(now) == "function" and type(own) == "function") then
        rawset(_G, name, own)
        notify("Moonshard needs Lua's own global '" .. name .. "', and has put it back; use `local " .. name .. "`\n")
      end
    end
  end
end
