local core = require "moonshard.core"

local given = {} ---@type table<string, boolean>

---Gives a notice only the first time, since a run opens its model more than once.
---@param text string
return function(text)
  if not given[text] then
    given[text] = true
    core.notice(text)
  end
end
