-- Text as training data: corpora of bytes, their split, and the samples cut from them.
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
  builtin = corpus.builtin,
  file = corpus.file,
  printable = printable,
  samples = require "moonshard.data.samples",
  split = corpus.split,
  text = corpus.text,
}
