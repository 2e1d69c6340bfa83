-- What a call prints through ms.print, on any rank.
local ms = require "moonshard"

return function(f, ...)
  local print, lines = ms.print, {}
  local _ <close> = setmetatable({}, {
    __close = function()
      ms.print = print
    end,
  })
  ms.print = function(text)
    table.insert(lines, text)
  end
  f(...)
  return table.concat(lines, "\n")
end
