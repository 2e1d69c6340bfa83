-- Training data: corpora of tokens, the samples cut from them, blends, arrays and iterators.
local check = require "moonshard.check"
local corpus = require "moonshard.data.corpus"

---Bytes made safe for a terminal: control characters and broken UTF-8 become question marks.
---@param bytes string
---@return string
local function printable(bytes)
  local text = bytes:gsub("[\0-\8\11-\31\127]", "?"):gsub("[\128-\255]+", function(run)
    return utf8.len(run) and run or ("?"):rep(#run)
  end)
  return text
end

return check.entries {
  arrays = require "moonshard.data.arrays",
  blend = require "moonshard.data.blend",
  builtin = corpus.builtin,
  file = corpus.file,
  iterator = require "moonshard.data.iterator",
  masked = require "moonshard.data.masked",
  npy = corpus.npy,
  open = require "moonshard.data.open",
  printable = printable,
  samples = require("moonshard.data.samples").next_token,
  spans = require "moonshard.data.spans",
  split = corpus.split,
  tensor = corpus.tensor,
  text = corpus.text,
}
