-- The regular expressions by which PEFT names layers, as far as Lua's patterns can stand for them.
local patterns = {}

local ESCAPES = { d = "%d", w = "[%w_]" }

---@param text string with no groups or alternatives
---@return string? pattern nil if it has more than classes, escapes and `*`, `+` or `?` after one character
local function translate(text)
  local known = not text:find "[(){}|^$%%]"
  local in_class = false
  local pattern = text:gsub("(\\?)(.)", function(escape, letter)
    if escape ~= "" then
      known = known and (ESCAPES[letter] or letter:find "%p") and not (in_class and letter == "w")
      return ESCAPES[letter] or ("%" .. letter)
    end
    in_class = letter == "[" or in_class and letter ~= "]"
    return letter == "-" and not in_class and "%-" or letter
  end)
  return known and not in_class and not text:find "[*+?][*+?]" and pattern or nil
end

---Whether a key matches the end of a layer's name, from a dot on, or the whole name if it starts with `^`.
---@param key string
---@param name string
---@return boolean? matches nil if the key is beyond this translation
function patterns.matches(key, name)
  local before, choices, after = key:match "^(.-)%(([^()]*)%)(.*)$"
  if not before and key:find "|" then
    before, choices, after = "", key, ""
  end
  if not before then
    local pattern = translate((key:gsub("^%^", ""):gsub("%$$", "")))
    return pattern and ("." .. name):find((key:find "^%^" and "^%." or "%.") .. pattern .. "$") ~= nil
  elseif after:find "^[*+?{]" or choices:find "^%?[^:]" or before:find "%(" or before:find "\\$" then
    return nil
  end
  for choice in (choices:gsub("^%?:", "") .. "|"):gmatch "([^|]*)|" do
    local found = patterns.matches(before .. choice .. after, name)
    if found ~= false then
      return found
    end
  end
  return false
end

return patterns
