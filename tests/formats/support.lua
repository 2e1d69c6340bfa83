-- What the tests of foreign formats share.
local ms = require "moonshard"
local core = require "moonshard.core"
local t = require "tests.support"

local support = { FIXTURES = "tests/formats/fixtures/" }

function support.open(name)
  return assert(ms.formats.open(support.FIXTURES .. name, { heads = name == "megatron-bare.pt" and 4 or nil }))
end

-- A Trainer that holds a source's weights, and the logits that it gives for the fixtures' tokens.
function support.run(source)
  local batch = { tokens = ms.tensor(ms.json.read(support.FIXTURES .. "logits.json").tokens, "int64") }
  local trainer = ms.Trainer { model = ms.models.build(source.model) }
  trainer:load(source)
  return trainer:predict(batch).logits[1], trainer
end

function support.check_logits(source, name)
  local logits, trainer = support.run(source)
  trainer:close()
  t.close(logits, ms.json.read(support.FIXTURES .. "logits.json")[name], { atol = 5e-5 }, name)
end

local function copy(from, to)
  if core.stat(from).kind == "file" then
    return assert(io.open(to, "wb")):write(core.read_file(from)):close()
  end
  core.make_folders(to)
  for _, name in ipairs(core.list_folder(from)) do
    copy(from .. "/" .. name, to .. "/" .. name)
  end
end

function support.copy(name, to)
  to = to or t.path(" copié " .. name:gsub("/", "-"))
  copy(support.FIXTURES .. name, to)
  return to
end

-- A copy of a Hugging Face fixture with other settings.
function support.with_settings(name, changes)
  local folder = support.copy(name)
  local settings = ms.json.read(folder .. "/config.json")
  for key, value in pairs(changes) do
    settings[key] = value
  end
  core.write_file(folder .. "/config.json", ms.json.encode(settings))
  return folder
end

-- Replaces the first occurrence of plain text in a file.
function support.patch(path, old, new)
  local text = core.read_file(path)
  local first, last = text:find(old, 1, true)
  core.write_file(path, text:sub(1, assert(first, old) - 1) .. new .. text:sub(last + 1))
end

function support.refuses(path, ...)
  return t.fails(function()
    ms.formats.open(path)
  end, ...)
end

return support
