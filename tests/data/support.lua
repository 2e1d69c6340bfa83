-- What the tests of data share.
local ms = require "moonshard"
local core = require "moonshard.core"
local shell = require "tests.shell"
local t = require "tests.support"

local support = { FIXTURES = "tests/data/fixtures/", TOKENIZERS = "tests/tokenizer/fixtures/" }

-- A new folder, with a space and an accent in its name, that holds these texts by their relative paths.
function support.folder(files)
  local folder = t.path " données"
  core.make_folders(folder)
  for name, text in pairs(files or {}) do
    core.make_folders((folder .. "/" .. name):match "^(.*)/")
    shell.write(folder .. "/" .. name, text)
  end
  return folder
end

function support.documents(corpus)
  local documents = {}
  for i = 1, corpus.documents do
    local start, ending = corpus.document(i - 1)
    documents[i] = ms.data.tensor(corpus, start, ending - start):totable()
  end
  return documents
end

function support.jsonl(records)
  local lines = {}
  for i, record in ipairs(records) do
    lines[i] = ms.json.encode(type(record) == "string" and { text = record } or record) .. "\n"
  end
  return table.concat(lines)
end

function support.llmc(magic, version, format, ids)
  local header = string.pack("<i4i4i4", magic, version, #ids)
  return header .. ("\0"):rep(1024 - #header) .. string.pack("<" .. format:rep(#ids), table.unpack(ids))
end

support.joined = require("moonshard.tables").joined

return support
