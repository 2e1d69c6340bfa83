-- From parsed flags to datasets. Every rank calls these, after ms.init.
local library = require "moonshard.data"
local ms = require "moonshard.base"
local check = require "moonshard.check"
local corpora = require "moonshard.data.corpus"
local dataset = require "moonshard.data.dataset"
local duration = require "moonshard.training.duration"
local fingerprint = require "moonshard.data.fingerprint"
local folder = require "moonshard.data.folder"
local groups = require "moonshard.training.flags.groups"
local length = require "moonshard.training.length"
local paired = require "moonshard.data.pairs"
local samples = require "moonshard.training.samples"
local tokenizers = require "moonshard.training.flags.tokenizer"

local data = { tokenizer = tokenizers.tokenizer }

local FOR_PAIRS = { ignore_keys = true, pair_format = true, long_pairs = true }
local SHORTEST_VALIDATION = 32 -- the default length is not lowered below this for what the default --split holds out
local MOST_UNSCORED = 20 -- at the default length, no more than one part in this many of a scored text is left over

---@param args table
---@return ms.data.Corpus
local function builtin(args)
  if args.mock_data then
    local tokenizer, added = data.tokenizer(args), select(2, samples.special_ids(args, 0))
    local size = next(tokenizer.files) and tokenizer.size or math.max(args.vocab_size - added, 1)
    return library.mock { vocabulary = size, eod = args.end_tokens and args.end_tokens[1] }
  elseif not args.tokenizer_files then
    return library.builtin { vocabulary = args.vocab_size }
  end
  local text = library.builtin()
  if text.blank then
    return text
  end
  local ids = ms.tensor(data.tokenizer(args):encode(text.read(0, text.size)), "int32")
  local function read(offset, count)
    return ids:rows(offset + 1, offset + count):bytes()
  end
  return { name = text.name, size = ids:numel(), stored = "int32", read = read }
end

---What one path gives to one part.
---@class ms.training.Member
---@field corpus ms.data.Corpus
---@field weight? number
---@field whole? ms.data.Corpus that --split cut it from
---@field room? integer for length.settle

---@param args table
---@param path string
---@param part? string
---@return ms.data.Corpus
local function open(args, path, part)
  local corpus = library.open(path, {
    tokenizer = data.tokenizer(args),
    format = args.data_format,
    part = part,
    key = args.json_keys,
    pair_keys = args.pair_keys,
    ignore_keys = args.ignore_keys,
    pair_format = args.pair_format,
    skip_bad_records = args.skip_bad_records,
    eod = args.eod_id,
    apart = args.model == "t5",
    add_special = tokenizers.adds_special(args),
    cache = args.data_cache_path,
    vocabulary = args.vocab_size,
  })
  return args.pack and paired.of_documents(corpus) or corpus
end

---@param args table
---@param path string
---@return table<string, string[]>? parts if it is a folder whose names split it
local function named_parts(args, path)
  return (folder.read(path, args.data_format) or {}).parts
end

---Opens a path, or the first of these parts that it has.
---@param args table
---@param path string
---@param choices string[]
---@return ms.data.Corpus
local function open_first(args, path, choices)
  local parts = named_parts(args, path)
  for _, name in ipairs(parts and choices or {}) do
    if parts and parts[name] then
      return open(args, path, name)
    end
  end
  return open(args, path, parts and choices[1])
end

---A shell's pattern may list the files of a split, and --split would cut each as if it were for training.
---@param paths string[]
local function check_unsplit(paths)
  local named = {}
  for _, path in ipairs(paths) do
    named[folder.part_of(path:match "([^/]*)/*$") or "none"] = path
  end
  if named.train and (named.validation or named.test) then
    local message = "--data-path would train on '%s' as well as on '%s'; give their folder, or name them with "
      .. "--train-data-path, --valid-data-path and --test-data-path"
    check.fail(message, named.validation or named.test, named.train)
  end
end

---@param args table
---@param members table<string, ms.training.Member[]> by part, to add to
local function split_paths(args, members)
  local function cut(whole, weight)
    for n, part in ipairs { library.split(whole, args.split) } do
      if args.split[n] > 0 then
        table.insert(members[folder.PARTS[n]], { corpus = part, weight = weight, whole = whole })
      end
    end
  end
  if not args.data_path then
    return cut(builtin(args))
  end
  check_unsplit(args.data_path)
  local is_cut = false
  for i, path in ipairs(args.data_path) do
    local named, weight = named_parts(args, path), args.data_weights and args.data_weights[i]
    if named then
      for _, name in ipairs(folder.PARTS) do
        if named[name] or name == "train" then -- which is an error if it has none
          table.insert(members[name], { corpus = open(args, path, name), weight = weight })
        end
      end
    else
      cut(open(args, path), weight)
      is_cut = true
    end
  end
  if args.given.split and not is_cut then
    local message = "'%s' is already split by file names, so --split has no effect; leave it out"
    check.fail(message, args.data_path[1])
  end
end

---@param args table
---@return table<string, ms.training.Member[]> members by part
local function open_parts(args)
  local members = { train = {}, validation = {}, test = {} }
  if not args.data_parts then
    split_paths(args, members)
    return members
  end
  for name, others in ms.sorted_pairs { train = {}, validation = { "test" }, test = { "validation" } } do
    local blend = args.data_parts[name] or { paths = {} }
    for i, path in ipairs(blend.paths) do
      local corpus = open_first(args, path, { name, table.unpack(others) })
      members[name][i] = { corpus = corpus, weight = blend.weights and blend.weights[i] }
    end
  end
  return members
end

---@param corpus ms.data.Corpus
---@param wanted boolean
local function check_preferences(corpus, wanted)
  if corpus.kind == "preference" and not wanted then
    check.fail("%s holds preference pairs; train on them with the script dpo", corpus.name)
  elseif wanted and corpus.kind ~= "preference" and not corpus.blank then
    local message = "%s holds %s, not preferences with 'chosen' and 'rejected'; train on it with the script finetune"
    check.fail(message, corpus.name, corpus.pairs and paired.noun(corpus) or "text")
  end
end

---Refuses flags that none of the data has a use for, and text for a model whose tokenizer is missing.
---@param args table
---@param members ms.training.Member[]
---@param preferences boolean
local function check_kinds(args, members, preferences)
  local has_text, has_pairs = false, false
  for _, member in ipairs(members) do
    local corpus = member.whole or member.corpus
    check_preferences(corpus, preferences)
    has_text, has_pairs = has_text or not corpus.pretokenized, has_pairs or corpus.pairs or corpus.blank or false
  end
  if has_text and args.tokenizer_type == "NullTokenizer" and not members[1].corpus.blank then
    check.fail "--tokenizer-type NullTokenizer reads no text; give files of tokens, or --mock-data"
  end
  local resumes = args.loaded and args.loaded.kind == "moonshard" and not args.finetune
  if has_text and args.data_path and args.lacks_tokenizer and not (resumes or members[1].corpus.blank) then
    local message = "'%s' has a vocabulary of %d but no tokenizer; give --tokenizer, or --data-format if the model's "
      .. "tokens are bytes"
    check.fail(message, args.loaded.path, args.vocab_size)
  end
  for key in ("data_format json_keys pair_keys ignore_keys pair_format long_pairs skip_bad_records"):gmatch "%S+" do
    local flag = groups.spelled(key)
    if args.given[key] and not (has_text and args.data_path) then
      check.fail("%s says how to read files of text or records, but none is given; leave it out", flag)
    elseif args.given[key] and not has_pairs and FOR_PAIRS[key] then
      check.fail("%s is for prompts and completions, but the data has none; leave it out", flag)
    end
  end
end

---@param members ms.training.Member[]
---@return ms.data.Corpus[]
---@return number[]? weights
local function unzip(members)
  local list, weights = {}, {}
  for i, member in ipairs(members) do
    list[i], weights[i] = member.corpus, member.weight
  end
  return list, weights[1] and weights
end

---@param args table
---@param members ms.training.Member[]
---@param role "train"|"held out"|"whole"
---@return ms.data.Samples
local function blend(args, members, role)
  local datasets, list, weights = {}, unzip(members)
  for i, part in ipairs(list) do
    local rows = duration.batch_size(args) -- a short text is scored in fewer streams
    rows = role == "train" and rows or math.min(rows, math.max((part.size - 1) // args.seq_length, 1))
    local long_pairs = args.long_pairs or role == "held out" and "drop" or nil
    datasets[i] = samples.of(args, part, role ~= "whole" and not args.no_shuffle, rows, long_pairs)
  end
  return #datasets == 1 and datasets[1] or library.blend(datasets, weights)
end

---@param args table
---@param name string of the part
---@param member ms.training.Member
---@return string? reason why it gives no sample
local function shortfall(args, name, member)
  local part, whole = member.corpus, member.whole
  if part.pairs and paired.survey(part, args.seq_length, args.long_pairs).scored > 0 then
    return nil
  elseif not part.pairs and length.room(args, part) >= args.seq_length then
    return nil
  end
  local start = ("%s is too short: --split %s gives the %s split"):format(
    whole and whole.name,
    table.concat(args.split, ","),
    name
  )
  if part.pairs and part.documents == 0 then
    return ("%s none of its %d %s"):format(start, whole and whole.documents, paired.noun(part))
  elseif part.pairs then
    return ("every %s of %s is longer than %d tokens"):format(part.kind or "pair", part.name, args.seq_length)
  end
  local needed = (args.model == "t5" and 2 or 1) * args.seq_length + 1
  local size = whole and ("%s %d of its %d"):format(start, part.size, whole.size)
    or ("%s is too short: it has %d"):format(part.name, part.size)
  return ("%s %s, and a sample of --seq-length %d needs %d"):format(size, corpora.unit(part), args.seq_length, needed)
end

---Whether a run cannot do without it. A small file has no room for what the default --split holds out, or for the
---thousandth that Megatron's usual splits keep for a test.
---@param args table
---@param name string of the part
---@param member ms.training.Member
---@return boolean
local function is_needed(args, name, member)
  return name == "train" or not member.whole or name == "validation" and args.given.split == true
end

---@param args table
---@param name string of the part
---@param members ms.training.Member[]
---@return ms.training.Member[] members those that give a sample
local function filled(args, name, members)
  local kept, reason = {}, nil
  for _, member in ipairs(members) do
    local is_judged_later = name == "train" and member.corpus.size > (member.corpus.pairs and 0 or args.seq_length)
    local why = not is_judged_later and shortfall(args, name, member)
    if why and is_needed(args, name, member) then
      check.fail("%s; use more data, another --seq-length or another split", why)
    end
    kept[#kept + 1], reason = not why and member or nil, reason or why
  end
  if reason and (name == "validation" or args.given.split) then
    ms.notice(("%s; it is left out of the %s"):format(reason, name))
  end
  return kept
end

---`moonshard plan` reads no data, so the windows of a blank text stand for both answers.
---@param windows ms.data.Samples
---@return ms.data.Samples
local function blank_preferences(windows)
  return dataset.new(windows.count, function(first, size)
    local batch = {}
    for name, feed in pairs(windows:batch(first, size)) do
      batch["chosen_" .. name], batch["rejected_" .. name] = feed, feed
    end
    return batch
  end)
end

---The samples of each part of the data. This also settles the default of --seq-length, and sets `args.fingerprints`
---and `args.samples_per_pass`.
---@param args table
---@param given? { preferences?: boolean } the data must be preferences, which otherwise it must not
---@return ms.training.Datasets
function data.datasets(args, given)
  local options = check.options("training.datasets", given, { preferences = { "boolean", false } })
  local members, all, datasets = open_parts(args), {}, {}
  args.fingerprints = {}
  for _, name in ipairs(folder.PARTS) do
    for _, member in ipairs(members[name]) do
      local room, is_used = length.room(args, member.corpus, name == "train"), name == "train" or args.eval_iters > 0
      local counts = is_needed(args, name, member) or name == "validation" and room >= SHORTEST_VALIDATION
      all[#all + 1], member.room = member, is_used and counts and room or nil
      if member.whole and member.whole.size > member.corpus.size then -- the whole was compared, but by other windows
        fingerprint.check_copies(member.corpus)
      end
    end
    args.fingerprints[name] = members[name][1] and ("%016x"):format(fingerprint.of(unzip(members[name])))
  end
  check_kinds(args, all, options.preferences)
  length.settle(args, all)
  local first = members.train[1].corpus
  length.fit_microbatch(args, first)
  local sizes = { batch_size = duration.batch_size(args) }
  for _, name in ipairs(args.eval_iters > 0 and folder.PARTS or { "train" }) do
    local kept = filled(args, name, members[name])
    local made = kept[1] and blend(args, kept, name == "train" and name or "held out")
    if made and first.blank and options.preferences then
      made = blank_preferences(made)
    end
    datasets[name] = made and library.trimmed(made, sizes)
    sizes.lengths = datasets.train.lengths
  end
  args.samples_per_pass = datasets.train.count
  if first.templated or options.preferences then
    duration.default_to_passes(args)
  end
  duration.follow_data(args)
  return datasets
end

---All the data of --data-path, with no split, weights or shuffle: one pass takes every sample once. Of a folder whose
---names split it, that is the test part, or else the validation part.
---@param args table
---@return ms.data.Samples
function data.dataset(args)
  local members = {}
  for i = 1, args.data_path and #args.data_path or 1 do
    local corpus = args.data_path and open_first(args, args.data_path[i], { "test", "validation" }) or builtin(args)
    local room = length.room(args, corpus)
    if room > args.seq_length and room % args.seq_length > room // MOST_UNSCORED then
      room = room // (room // args.seq_length + 1) -- one more sample, so that the text's end is scored too
    end
    members[i] = { corpus = corpus, room = room }
  end
  check_kinds(args, members, false)
  length.settle(args, members)
  length.fit_microbatch(args, members[1].corpus)
  local whole = library.trimmed(blend(args, members, "whole"), { batch_size = duration.batch_size(args) })
  args.samples_per_pass = whole.count
  duration.follow_data(args)
  return whole
end

return data
