-- The standard library and the prompt itself stand on Lua's own globals, so a slip such as `table = {}` or `type = 1`
-- is undone. A function may still replace a function.
local _G, next, rawequal, rawget, rawset, type = _G, next, rawequal, rawget, rawset, type

local OWN = {}
for name in ([[assert collectgarbage coroutine debug error getmetatable io ipairs load math next os package pairs pcall
  rawequal rawget rawlen rawset require select setmetatable string table tonumber tostring type utf8
  xpcall]]):gmatch "%w+" do
  OWN[name] = _G[name]
end

---@param notify fun(text: string)
return function(notify)
  for name, own in next, OWN do
    local now = rawget(_G, name)
    if not rawequal(now, own) and not (type(now) == "function" and type(own) == "function") then
      rawset(_G, name, own)
      notify("Moonshard needs Lua's own global '" .. name .. "', and has put it back; use `local " .. name .. "`\n")
    end
  end
end
