-- The manual holds together: its links lead somewhere, and each of its guides has a test.
local core = require "moonshard.core"
local page = require "tests.manual.page"
local t = require "tests.support"

local function files(folder, pattern)
  local paths = {}
  for _, name in ipairs(core.list_folder(folder)) do
    paths[#paths + 1] = name:find(pattern) and folder .. "/" .. name or nil
  end
  return paths
end

local function prose(path)
  return (select(2, page.parse(path)))
end

-- As GitHub makes them: a heading in lower case, without punctuation, and numbered if it is not the first of its name.
local function anchors(path)
  local found, counts = {}, {}
  for heading in ("\n" .. prose(path)):gmatch "\n#+ ([^\n]+)" do
    local anchor = heading:gsub("%]%b()", ""):lower():gsub("[^%w _\128-\255-]", ""):gsub(" ", "-")
    found[counts[anchor] and anchor .. "-" .. counts[anchor] or anchor] = true
    counts[anchor] = (counts[anchor] or 0) + 1
  end
  return found
end

t.test("every relative link leads to a file, and to a heading if it names one", function()
  local broken, links, anchors_of = {}, 0, {}
  local paths = { "./README.md", "./CONTRIBUTING.md", "./CHANGELOG.md", table.unpack(files("docs", "%.md$")) }
  for _, path in ipairs(paths) do
    for link in prose(path):gsub("`[^`\n]*`", ""):gmatch "%]%(([^:)]+)%)" do
      local name, anchor = link:match "^([^#]*)#?(.*)"
      local target = name == "" and path or path:match ".*/" .. name
      local exists = core.stat(target) ~= nil
      if exists and anchor ~= "" then
        anchors_of[target] = anchors_of[target] or anchors(target)
        exists = anchors_of[target][anchor]
      end
      links, broken[#broken + 1] = links + 1, not exists and path .. ": " .. link or nil
    end
  end
  assert(links > 100 and #broken == 0, table.concat(broken, "\n"))
end)

t.test("the README lists every page", function()
  local index = prose "README.md"
  for _, path in ipairs(files("docs", "%.md$")) do
    assert(index:find("](" .. path .. ")", 1, true), path)
  end
end)

t.test("every guide that has code blocks has its steps in this folder", function()
  local tests = ""
  for _, path in ipairs(files("tests/manual", "_test%.lua$")) do
    tests = tests .. t.read(path)
  end
  for path in prose("README.md"):match("\n| Guide |(.-)\n\n"):gmatch "%((docs/[^)]+)%)" do
    assert(#page.parse(path) == 0 or tests:find(('guide("%s"'):format(path), 1, true), path)
  end
end)
