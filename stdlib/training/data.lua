-- From parsed flags to datasets.
local ms = require "moonshard"
local check = require "moonshard.check"

local data = {}

---The file of --data-path, or else the built-in text.
---@param args table
---@return ms.data.Corpus
function data.corpus(args)
  local options = { vocabulary = args.vocab_size }
  return args.data_path and ms.data.file(args.data_path, options) or ms.data.builtin(options)
end

---The corpus, cut by --split into samples. A test part that cannot fill a sample is left out.
---@param args table
---@param corpus ms.data.Corpus
---@return ms.training.Datasets
function data.datasets(args, corpus)
  local parts = { ms.data.split(corpus, args.split) }
  local options = { length = args.seq_length, seed = args.seed, shuffle = not args.no_shuffle }
  local datasets = {}
  for i, name in ipairs { "train", "validation", "test" } do
    local wanted = i == 1 or args.eval_iters > 0 and args.split[i] > 0
    if wanted and parts[i].size > args.seq_length then
      datasets[name] = ms.data.samples(parts[i], options)
    elseif wanted and name ~= "test" then
      local message = "%s is too short: --split %s gives the %s part %d of its %d bytes, and a sample of "
        .. "--seq-length %d needs %d; use more text, a shorter sequence or another split"
      local split, length = table.concat(args.split, ","), args.seq_length
      check.fail(message, corpus.name, split, name, parts[i].size, corpus.size, length, length + 1)
    end
  end
  return datasets
end

return data
