-- GPT-2's and BERT's own files hold only a vocabulary. These give the `model` of a tokenizer.json for each.
local check = require "moonshard.check"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"

local plain = {}

---Byte-level BPE, from vocab.json and merges.txt.
---@param found ms.TokenizerFiles
---@return table
function plain.bpe(found)
  local path = found["merges.txt"]
  if not path then
    check.fail("'%s' needs its merges.txt; put it in the same folder, or give --merge-file", found["vocab.json"])
  end
  local vocab, merges = files.object(found["vocab.json"]), json.array()
  for number, line in ipairs(files.lines(path)) do
    if line:find "[^ \t]" and not line:find "^#version" then
      local a, b = line:match "^([^ ]+) ([^ \t]+)[ \t]*$"
      if not a then
        check.fail("'%s', line %d: a merge must be two tokens with a space between them", path, number)
      elseif not (vocab[a] and vocab[b] and vocab[a .. b]) then
        local lacking = vocab[a] and b or a
        if vocab[lacking] then
          lacking = a .. b
        end
        local message = "'%s', line %d: '%s' is not in '%s'; are both files from the same tokenizer?"
        check.fail(message, path, number, lacking, found["vocab.json"])
      end
      merges[#merges + 1] = a .. " " .. b
    end
  end
  if #merges == 0 then
    check.fail("'%s' holds no merges", path)
  end
  return { type = "BPE", vocab = vocab, merges = merges }
end

---WordPiece, from vocab.txt: a token on each line.
---@param found ms.TokenizerFiles
---@return table model
---@return boolean cased whether a token starts with a capital
function plain.wordpiece(found)
  local vocab, cased = {}, false
  for number, line in ipairs(files.lines(found["vocab.txt"])) do
    local token = line:match "^.*[^ \t]"
    if token then
      vocab[token], cased = number - 1, cased or token:find "^[A-Z]" ~= nil
    end
  end
  if not next(vocab) then
    check.fail("'%s' holds no tokens", found["vocab.txt"])
  end
  return { type = "WordPiece", vocab = vocab }, cased
end

return plain
