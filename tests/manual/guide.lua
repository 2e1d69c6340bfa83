-- Declares the tests of a guide: a quick one that every code block has a step, and a slow one that takes the steps.
local Reader = require "tests.manual.reader"
local page = require "tests.manual.page"
local t = require "tests.support"

-- For each step, the text of its blocks.
local function blocks_of_steps(path, steps)
  local blocks, taken, texts = page.parse(path), 0, {}
  for i, step in ipairs(steps) do
    texts[i] = {}
    for j = 1, #step - 1 do
      taken = taken + 1
      local block = blocks[taken] or error(("%s has no block left for the step '%s'"):format(path, step[j]))
      if not block.text:find(step[j], 1, true) then
        error(("%s:%d: no step runs this block; the next expects one with '%s'"):format(path, block.line, step[j]))
      end
      texts[i][j] = block.text
    end
  end
  if blocks[taken + 1] then
    error(("%s:%d: no step runs this block"):format(path, blocks[taken + 1].line))
  end
  return texts
end

---A step lists a few words of each block that it takes, in the page's order, and then a function of a Reader and
---those blocks.
---@param path string
---@param steps table[]
return function(path, steps)
  t.test(("every block of %s has a step that runs it"):format(path), function()
    blocks_of_steps(path, steps)
  end)

  t.test(("%s does what it says"):format(path), { slow = true, timeout = Reader.PATIENCE }, function()
    local reader = Reader.new()
    for i, texts in ipairs(blocks_of_steps(path, steps)) do
      steps[i][#steps[i]](reader, table.unpack(texts))
    end
  end)
end
