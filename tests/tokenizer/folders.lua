-- Tokenizers' folders for tests. A file is a JSON object, or the name of a fixture to copy.
local ms = require "moonshard"
local core = require "moonshard.core"
local t = require "tests.support"

local folders = { FIXTURES = "tests/tokenizer/fixtures/" }

function folders.make(files, path)
  path = path or t.path()
  for name, content in pairs(files) do
    local file = path .. "/" .. name
    core.make_folders(file:match "^(.*)/")
    core.write_file(file, type(content) == "table" and ms.json.encode(content) or t.read(folders.FIXTURES .. content))
  end
  return path
end

-- An untrained model with these options of a Trainer.
function folders.trainer(family, options)
  options.model = ms.models[family] { layers = 1, heads = 2, width = 8, context = 16, vocabulary = 512 }
  local trainer = ms.Trainer(options)
  trainer:predict { tokens = ms.tensor({ { 0, 1 } }, "int64") }
  return trainer
end

function folders.exported(family, options)
  local path = t.path()
  folders.trainer(family, options):export(path)
  return path
end

return folders
