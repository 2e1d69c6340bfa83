-- From parsed flags to a classifier's datasets and head, and to its labels for new texts.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local data_flags = require "moonshard.training.flags.data"
local dataset = require "moonshard.data.dataset"
local duration = require "moonshard.training.duration"
local fingerprint = require "moonshard.data.fingerprint"
local folder = require "moonshard.data.folder"
local groups = require "moonshard.training.flags.groups"
local json = require "moonshard.json"
local limit_microbatch = require("moonshard.training.length").limit_microbatch
local models = require "moonshard.models.config"
local new_classes = require "moonshard.data.classes"
local new_segments = require "moonshard.data.segments"
local new_spool = require "moonshard.data.spool"
local open_labelled = require "moonshard.data.labelled"
local padding = require "moonshard.data.padding"
local tasks = require "moonshard.models.tasks"
local tokenizers = require "moonshard.training.flags.tokenizer"

local classifier = {}

-- A new head needs some steps, however few the records are.
local USUAL_PASSES, MOST_PASSES, FEWEST_STEPS = 3, 20, 150
local TAKEN = [[ data_path split train_data_path valid_data_path test_data_path no_shuffle skip_bad_records tokenizer
  vocab_file merge_file tokenizer_type ]]

---@param args table
---@return ms.data.Segments
local function segments_of(args)
  local model, path = args.loaded.model, args.loaded.path
  if not (model and models.rules(model.family).task) then
    check.fail("'%s' holds a %s model, which cannot take a classification head; load an encoder", path, args.model)
  elseif args.lacks_tokenizer and not ms.mesh().pretended then
    check.fail("'%s' has a vocabulary of %d but no tokenizer; give --tokenizer", path, args.vocab_size)
  elseif args.text_keys and args.text_keys[3] then
    check.fail "--text-keys takes the column of a text, or the two of a pair"
  end
  return new_segments(tokenizers.tokenizer(args), model, args.seq_length)
end

---@param args table
---@param segments ms.data.Segments
local function report_cuts(args, segments)
  if segments.cut > 0 then
    local message = "%d of the records are longer than --seq-length %d, and are truncated"
    ms.notice(message:format(segments.cut, args.seq_length))
  end
end

---@class ms.training.LabelledSource
---@field records ms.data.Labelled
---@field part? string nil if --split cuts it

---@param args table
---@return ms.training.LabelledSource[] sources those for training first
local function open_sources(args)
  local sources, options = {}, { label_key = args.label_key, skip_bad_records = args.skip_bad_records }
  local function add(files, name, part)
    options.text_keys = args.text_keys
    sources[#sources + 1] = { records = open_labelled(files, name, options), part = part }
    if #sources[#sources].records.text_keys ~= #sources[1].records.text_keys then
      check.fail("of %s and %s, only one has pairs of texts; give --text-keys", sources[1].records.name, name)
    end
  end
  for _, part in ipairs(folder.PARTS) do
    local blend = args.data_parts and args.data_parts[part] or not args.data_parts and { paths = args.data_path } or {}
    if blend.weights or args.data_weights then
      check.fail "each labelled record is used once per epoch, so the paths take no weights; leave them out"
    end
    for _, path in ipairs(blend.paths or {}) do
      local found, name = folder.read(path, nil) or { files = { path } }, ("'%s'"):format(path)
      if found.parts and found.parts[part] then
        add(found.parts[part], folder.split_name(part, name), part)
      elseif found.parts and (args.data_parts or part == "train") then
        check.fail("%s is split by file names, but has no %s file; give the files' paths", name, part)
      elseif not found.parts and (args.data_parts or part == "train") then
        add(found.files, name, args.data_parts and part)
      end
    end
  end
  return sources
end

---Deals the records of each class out in the shares of --split, so that their order in the file does not matter. The
---first of a class is for training.
---@param shares number[]
---@return fun(class: any): string part
local function dealer(shares)
  local total, dealt = shares[1] + shares[2] + shares[3], {}
  return function(class)
    local counts, choice = dealt[class] or { 0, 0, 0 }, 1
    local seen = counts[1] + counts[2] + counts[3]
    local function owed(i)
      return (seen + 1) * shares[i] / total - counts[i]
    end
    for i = 2, seen > 0 and 3 or 0 do
      choice = shares[i] > 0 and owed(i) > owed(choice) and i or choice
    end
    dealt[class], counts[choice] = counts, counts[choice] + 1
    return folder.PARTS[choice]
  end
end

---@param args table
---@param sources ms.training.LabelledSource[]
---@return ms.data.Classes
local function find_classes(args, sources)
  local classes, first = new_classes(), sources[1].records
  for _, source in ipairs(sources) do
    if (source.part or "train") == "train" then
      source.records:each(function(_, label)
        classes:add(label)
      end)
    end
  end
  local typed, seen = { names = args.label_names, problem_type = args.problem_type }, {}
  for _, name in ipairs(typed.names or {}) do
    seen[name] = seen[name] and check.fail("--label-names has '%s' twice; give each class its own", name) or true
  end
  classes:settle(("the column '%s' of %s"):format(first.label_key, first.name), typed, args.loaded.model)
  return classes
end

---@param args table
---@param sources ms.training.LabelledSource[]
---@param classes ms.data.Classes
---@param segments ms.data.Segments
---@return table<string, ms.data.Spool> spools by part
---@return table<integer, integer> histogram of the lengths
local function tokenize(args, sources, classes, segments)
  local spools, histogram, deal, is_cut = {}, {}, dealer(args.split), false
  for _, source in ipairs(sources) do
    local count = 0
    local skipped = source.records:each(function(texts, label)
      local target, problem = classes:target(label)
      if not target then
        return problem
      end
      local ids, first = segments:encode(texts)
      if not ids[1] then
        return "its text has no tokens"
      end
      local part = source.part or deal(classes.problem_type == tasks.SINGLE and target[1])
      spools[part] = spools[part] or new_spool(("the %s data"):format(part))
      spools[part]:add(json.encode { ids, first, target })
      count, histogram[#ids] = count + 1, (histogram[#ids] or 0) + 1
    end)
    source.records:report(count, skipped)
    is_cut = is_cut or not source.part
  end
  if not spools.train then
    check.fail("%s has no valid record to train on", sources[1].records.name)
  elseif args.given.split and not is_cut then
    check.fail "the data is already split by file names, so --split has no effect; leave it out"
  elseif is_cut and args.split[2] > 0 and not spools.validation then
    ms.notice(("no class has enough records for --split %s to hold one out"):format(table.concat(args.split, ",")))
  end
  return spools, histogram
end

---The defaults that follow the data.
---@param args table
---@param count integer of training records
---@param longest integer
local function fit_run(args, count, longest)
  local size = duration.batch_size(args)
  limit_microbatch(args, longest)
  if args.epochs and args.defaulted.epochs then
    args.epochs = math.min(math.max(-(-FEWEST_STEPS * size // count), USUAL_PASSES), MOST_PASSES)
  end
  if not args.given.eval_interval then
    args.eval_interval = math.min(args.eval_interval, math.max(-(-count // size), FEWEST_STEPS // USUAL_PASSES))
  end
  args.samples_per_pass = count
  duration.follow_data(args)
end

---`moonshard plan` reads no data, so rows of the full length stand for it.
---@param args table
---@param segments ms.data.Segments
---@param size integer
---@return ms.data.Batch
local function blank_batch(args, segments, size)
  local row, rows, firsts = ms.zeros({ args.seq_length }, { dtype = "int64" }):totable(), {}, {}
  for i = 1, size do
    rows[i], firsts[i] = row, args.seq_length
  end
  return segments:batch(rows, firsts, { args.seq_length })
end

local BLANK_RECORDS = 1 << 30

---@param args table
---@return ms.training.Datasets
---@return ms.models.TaskOptions head with the classes of the flags, or else of the model, or else two
local function blank_datasets(args)
  local segments, model = segments_of(args), args.loaded.model
  local problem = args.problem_type or model.task == "sequence" and tasks.problem(model) or tasks.SINGLE
  local labels = args.label_names or model.task == "sequence" and model.labels or { "0", "1" }
  labels = problem == "regression" and { labels[1] } or labels
  local train = dataset.new(BLANK_RECORDS, function(_, size)
    local batch, shape = blank_batch(args, segments, size), { size, problem == tasks.MULTIPLE and #labels or nil }
    batch.labels = ms.zeros(shape, { dtype = problem == tasks.SINGLE and "int64" or "float32" })
    return batch
  end)
  train.blank = true
  fit_run(args, BLANK_RECORDS, args.seq_length)
  return { train = train }, { task = "sequence", labels = labels, problem_type = problem }
end

---@param lengths integer[] rising
---@param padded ms.data.Samples to the last of them
---@return ms.data.Samples
local function cut_to(lengths, padded)
  local function needs(batch)
    return { batch.mask:sum(2):max():item() }
  end
  local function cut(batch, least)
    local length = padding.shortest(lengths, least[1], lengths[#lengths])
    for name, feed in pairs(batch) do
      batch[name] = name == "labels" and feed or feed:slice(2, 1, length)
    end
    return batch
  end
  return dataset.cut { padded = padded, needs = needs, cut = cut }
end

---The labelled records of the data flags, and the head that they need. It also reads `args.text_keys`, `label_key`,
---`label_names` and `problem_type`, and fits a default of --epochs to the data. Every rank calls it.
---@param args table
---@return ms.training.Datasets datasets with the feeds `tokens`, `mask`, `labels` and perhaps `types`
---@return ms.models.TaskOptions head the `config` for training.load
function classifier.datasets(args)
  for key in groups.each { data_flags } do
    if args.given[key] and not TAKEN:find("%s" .. key .. "%s") then
      check.fail("%s has no meaning for texts with labels; leave it out", groups.spelled(key))
    end
  end
  if not args.data_path then
    check.fail "there is no data; give --data-path or --train-data-path a table or JSON Lines file of texts and labels"
  elseif ms.mesh().pretended then
    return blank_datasets(args)
  end
  local segments, sources = segments_of(args), open_sources(args)
  local classes = find_classes(args, sources)
  local spools, histogram = tokenize(args, sources, classes, segments)
  report_cuts(args, segments)
  local lengths, datasets = padding.choose(histogram, { size = duration.batch_size(args) }), {}
  local longest = lengths[#lengths]
  args.fingerprints = {}
  for part, spool in ms.sorted_pairs(spools) do
    fingerprint.check_copies(spool)
    args.fingerprints[part] = ("%016x"):format(fingerprint.of { spool })
    -- What is held out is shuffled too, since --eval-iters may take only its start.
    local order = dataset.order(spool.count, { seed = args.seed, shuffle = not (args.no_shuffle and part == "train") })
    local padded = dataset.new(spool.count, function(first, size)
      local rows, firsts, targets = {}, {}, {}
      for i = 1, size do
        rows[i], firsts[i], targets[i] = table.unpack(json.decode(spool:get((order(first + i - 1)))))
      end
      local batch = segments:batch(rows, firsts, { longest })
      batch.labels = classes:feed(targets)
      return batch
    end)
    datasets[part] = cut_to(lengths, padded)
    datasets[part].length = longest
  end
  fit_run(args, spools.train.count, longest)
  return datasets, { task = "sequence", labels = classes.labels, problem_type = classes.problem_type }
end

---@param model ms.models.Config
---@param logits ms.Tensor [classes]
---@return table prediction
local function prediction_of(model, logits)
  local problem = tasks.problem(model)
  if problem == tasks.SINGLE then
    return { prediction = model.labels[logits:argmax():item() + 1], probability = logits:softmax(1):max():item() }
  elseif problem == "regression" then
    return { prediction = model.labels[2] and logits:totable() or logits:item() }
  end
  local names, probabilities = json.array(), json.array()
  for i, probability in ipairs(logits:sigmoid():totable()) do
    if probability > 0.5 then
      names[#names + 1], probabilities[#names + 1] = model.labels[i], probability
    end
  end
  return { prediction = names, probability = probabilities }
end

---@param problem string
---@param logits ms.Tensor [classes]
---@param labels ms.Tensor the record's row of the feed
---@return number score 1 if the prediction is right and 0 if not, or a regression's squared error
local function score_of(problem, logits, labels)
  if problem == tasks.SINGLE then
    return logits:argmax():item() == labels:item() and 1 or 0
  elseif problem == tasks.MULTIPLE then
    return logits:gt(0):eq(labels:gt(0.5)):cast("float32"):min():item()
  end
  return (logits:item() - labels:item()) ^ 2
end

---@param problem string
---@param sum number of the records' scores
---@param count integer
local function report_score(problem, sum, count)
  if problem == "regression" then
    ms.notice(("mean squared error %.6g over %s"):format(sum / count, check.counted(count, "record")))
  else
    ms.notice(("accuracy %.4f (%d of %s)"):format(sum / count, sum, check.counted(count, "record")))
  end
end

---Labels `args.text` and any `args.text_pair`, or the records of --data-path in their order, with the loaded
---classifier. With `args.label_key`, a notice gives the accuracy against that column. Every rank calls it.
---@param args table
---@param trainer ms.Trainer
---@param emit fun(record: table) gets each with its `prediction`, and for classes its `probability`
function classifier.label(args, trainer, emit)
  local segments, model, lengths = segments_of(args), args.loaded.model, { args.seq_length }
  if model.task ~= "sequence" then
    check.fail("'%s' has no head that classifies a text; train one with the script classify", args.loaded.path)
  elseif ms.mesh().pretended then
    trainer:predict(blank_batch(args, segments, duration.batch_size(args)), { outputs = { "logits" } }) -- it ends here
  end
  while #lengths < 8 and lengths[1] > 16 do -- the texts to come are not known
    table.insert(lengths, 1, lengths[1] * 3 // 5)
  end
  local classes, sum = new_classes(), 0
  classes:adopt(model)
  if args.label_key and classes.problem_type == "regression" and model.labels[2] then
    check.fail("--label-key gives one number a record, but the model predicts %d; leave it out", #model.labels)
  end
  local rows, firsts, records, targets = {}, {}, {}, {}
  local function flush()
    local logits = rows[1] and trainer:predict(segments:batch(rows, firsts, lengths), { outputs = { "logits" } }).logits
    for i, record in ipairs(records) do
      for key, value in pairs(prediction_of(model, logits[i]:cast "float32")) do
        while value ~= nil do -- a record's own value moves aside
          record[key], value, key = value, record[key], "given_" .. key
        end
      end
      if targets[i] then
        sum = sum + score_of(classes.problem_type, logits[i]:cast "float32", classes:feed({ targets[i] })[1])
      end
      emit(record)
    end
    rows, firsts, records, targets = {}, {}, {}, {}
  end
  local count = 0
  local function add(texts, label, record)
    local ids, first = segments:encode(texts)
    if not ids[1] then
      return "its text has no tokens"
    elseif label then
      local target, problem = classes:target(label)
      if not target then
        return problem
      end
      targets[#rows + 1] = target
    end
    count, rows[#rows + 1], firsts[#rows + 1], records[#rows + 1] = count + 1, ids, first, record
    if #rows == duration.batch_size(args) then
      flush()
    end
  end
  local typed = { text = args.text, text_pair = args.text_pair }
  local problem = args.text and add({ args.text, args.text_pair }, nil, typed)
  if problem then
    check.fail("--text: %s", problem)
  end
  for _, path in ipairs(args.data_path or {}) do
    local options = { text_keys = args.text_keys, skip_bad_records = args.skip_bad_records }
    options.label_key, options.unlabelled = args.label_key, not args.label_key
    local source, before = open_labelled({ path }, ("'%s'"):format(path), options), count
    local skipped = source:each(add)
    source:report(count - before, skipped)
  end
  flush()
  report_cuts(args, segments)
  if args.label_key and count > 0 then
    report_score(classes.problem_type, sum, count)
  end
end

return classifier
