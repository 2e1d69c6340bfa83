-- Reads a command's words with an argparse parser, without letting it print or exit.
local ms = require "moonshard"
local check = require "moonshard.check"

local words = {}

---@param parser table made with add_help(false)
---@param list string[]
---@return table? args nil after --help, which has been answered
function words.parse(parser, list)
  parser:help_max_width(110):flag("-h --help", "Show this text")
  for _, word in ipairs(list) do
    if word == "-h" or word == "--help" then
      ms.print(parser:get_help())
      return nil
    end
  end
  local ok, args = parser:pparse(list)
  return ok and args or check.fail("%s (--help shows the usage)", (args:gsub("\n", ". ")))
end

---A converter for an option that takes a count.
---@param word string
---@return integer? count
---@return string? problem
function words.count(word)
  local count = math.tointeger(tonumber(word))
  if count and count >= 1 then
    return count
  end
  return nil, ("'%s' should be a whole number above 0"):format(word)
end

return words
