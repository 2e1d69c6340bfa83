-- The code blocks of the manual's pages.
local t = require "tests.support"

local page = {}

---@param path string
---@return { line: integer, text: string }[] blocks in order
---@return string prose the page, with an empty line for each line of a block
function page.parse(path)
  local blocks, prose, open = {}, {}, nil
  for line in t.read(path):gmatch "[^\n]*\n" do
    local is_fence = line:find "^%s*```"
    prose[#prose + 1] = (open or is_fence) and "\n" or line
    if is_fence and open then
      blocks[#blocks + 1], open = open, nil
    elseif is_fence then
      open = { line = #prose, text = "" }
    elseif open then
      open.text = open.text .. line
    end
  end
  assert(not open, path .. " has a code block that never ends")
  return blocks, table.concat(prose)
end

---The first block that contains `part`.
---@param path string
---@param part string
function page.block(path, part)
  for _, block in ipairs((page.parse(path))) do
    if block.text:find(part, 1, true) then
      return block.text
    end
  end
  error(("no block of %s has '%s'"):format(path, part), 2)
end

---Every line that a block shows must be in `output`. A line may end in "..." for the rest.
---@param output string
---@param shown string
function page.shows(output, shown)
  for line in shown:gmatch "[^\n]+" do
    t.contains(output, (line:gsub(" ?%.%.%.$", "")))
  end
end

return page
