-- From parsed flags to datasets. Every rank calls these, after ms.init.
local ms = require "moonshard"
local check = require "moonshard.check"
local corpora = require "moonshard.data.corpus"
local samples = require "moonshard.training.samples"
local setup = require "moonshard.training.setup"
local tokenizers = require "moonshard.training.flags.tokenizer"

local data = { tokenizer = tokenizers.tokenizer }

---@param args table
---@return ms.data.Corpus
local function builtin(args)
  if not args.tokenizer_files then
    return ms.data.builtin { vocabulary = args.vocab_size }
  end
  local text = ms.data.builtin()
  if text.blank then
    return text
  end
  local ids = ms.tensor(data.tokenizer(args):encode(text.read(0, text.size)), "int32")
  local function read(offset, count)
    return ids:rows(offset + 1, offset + count):bytes()
  end
  return { name = text.name, size = ids:numel(), stored = "int32", read = read }
end

---A corpus for each path of --data-path, or else the built-in text.
---@param args table
---@return ms.data.Corpus[]
local function open_all(args)
  local list = { not args.data_path and builtin(args) or nil }
  for i, path in ipairs(args.data_path or {}) do
    list[i] = ms.data.open(path, {
      tokenizer = data.tokenizer(args),
      key = args.json_keys,
      pair_keys = args.pair_keys,
      eod = args.eod_id,
      add_special = tokenizers.adds_special(args),
      cache = args.data_cache_path,
      vocabulary = args.vocab_size,
    })
  end
  return list
end

---@param args table
---@param parts ms.data.Corpus[]
---@param weights? number[]
---@param for_training boolean
---@param shuffle boolean
---@return ms.data.Samples
local function blend(args, parts, weights, for_training, shuffle)
  local datasets = {}
  for i, part in ipairs(parts) do
    local rows = setup.global_batch_size(args) -- a short text is scored in fewer streams
    rows = for_training and rows or math.min(rows, math.max((part.size - 1) // args.seq_length, 1))
    datasets[i] = samples.of(args, part, shuffle, rows)
  end
  return #datasets == 1 and datasets[1] or ms.data.blend(datasets, weights)
end

---@param args table
---@param name string of the part
---@param whole ms.data.Corpus
---@param part ms.data.Corpus
local function check_share(args, name, whole, part)
  if part.size > (part.pairs and 0 or args.seq_length) then
    return
  end
  local split = table.concat(args.split, ",")
  local start = ("%s is too short: --split %s gives the %s part"):format(whole.name, split, name)
  if whole.pairs then
    check.fail("%s none of its %d pairs; use more pairs or another split", start, whole.documents)
  end
  local message = "%s %d of its %d %s, and a sample of --seq-length %d needs %d; "
    .. "use more text, a shorter sequence or another split"
  check.fail(message, start, part.size, whole.size, corpora.unit(whole), args.seq_length, args.seq_length + 1)
end

---@param args table
---@param count integer samples in a pass
---@return integer
local function steps_of_epochs(args, count)
  local steps = math.max(math.floor(args.epochs * count / setup.global_batch_size(args) + 1e-9), 1)
  if steps > 1 << 53 then
    check.fail("--epochs %g makes more than 2^53 steps; give fewer", args.epochs)
  elseif not args.lr_decay_iters and (args.lr_warmup_iters or 0) >= steps then
    local message = "--lr-warmup-iters %d is not below the %d steps of --epochs %g; shorten it, or give a share of the "
      .. "run with --lr-warmup-fraction"
    check.fail(message, args.lr_warmup_iters, steps, args.epochs)
  end
  return steps
end

---The data of --data-path, cut by --split into samples. A test part that cannot fill a sample is left out. This also
---turns --epochs into steps.
---@param args table
---@return ms.training.Datasets
function data.datasets(args)
  local wholes, splits, datasets = open_all(args), {}, {}
  for i, whole in ipairs(wholes) do
    splits[i] = { ms.data.split(whole, args.split) }
  end
  for n, name in ipairs { "train", "validation", "test" } do
    local parts, weights = {}, {}
    for i, split in ipairs((n == 1 or args.eval_iters > 0 and args.split[n] > 0) and splits or {}) do
      if name ~= "test" then
        check_share(args, name, wholes[i], split[n])
      end
      if name ~= "test" or corpora.fills(split[n], (args.model == "t5" and 2 or 1) * args.seq_length) then
        parts[#parts + 1], weights[#parts + 1] = split[n], args.data_weights and args.data_weights[i]
      end
    end
    datasets[name] = parts[1] and blend(args, parts, args.data_weights and weights, n == 1, not args.no_shuffle)
  end
  if args.epochs then
    args.train_iters = steps_of_epochs(args, datasets.train.count)
  end
  return datasets
end

---All the data of --data-path, with no split and no shuffle: one pass takes every sample once.
---@param args table
---@return ms.data.Samples
function data.dataset(args)
  return blend(args, open_all(args), nil, false, false)
end

return data
