-- What a save records of how it was trained, and what a resumed run makes of that.
local check = require "moonshard.check"
local core = require "moonshard.core"
local duration = require "moonshard.training.duration"
local groups = require "moonshard.training.flags.groups"
local sorted = require "moonshard.sorted"
local tokenizers = require "moonshard.training.flags.tokenizer"

---@class ms.training.Recipe
---@field flags table<string, number|string|boolean> by key, false where one is unset
---@field tokenizer? string its hash
---@field data? table<string, string> the fingerprints of the training, validation and test data
---@field pretrained? string the --pretrained-checkpoint that it started from
---@field adapter? string the --adapter that it started with
---@field grown? boolean whether its token tables were given more rows at its start

local recipe = {}

local tables = setmetatable({}, { __mode = "k" }) ---@type table<table, table[]> the groups of flags, by `args`

-- What `--optimizer muon` meant in the saves that have no recipe.
local FORMER_MUON =
  { muon_momentum = 0.95, muon_nesterov = true, muon_extra_scale_factor = 0.2, muon_coefficient_type = "simple" }

---A save that has no recipe has some of the flags in its `extra`, and shows others in its state.
---@param source ms.SavedSource
---@return ms.training.Recipe
function recipe.of_save(source)
  local state, extra = source.state, source.manifest.extra
  if state.recipe then
    return state.recipe
  end
  local flags = type(extra) == "table" and type(extra.flags) == "table" and extra.flags or {}
  local method = state.optimizer and state.optimizer.method
  if state.schedule then -- it was trained by flags
    flags.lr, flags.optimizer = state.schedule.lr, method == "adamw" and "adam" or method
    for key, value in pairs(method == "muon" and FORMER_MUON or {}) do
      flags[key] = value
    end
  end
  return { flags = flags }
end

---Fills in the defaults that depend on something. Since that may have changed, a resumed run takes them from its save.
---`args.defaulted` becomes the set of those that were not taken from the save.
---@param args table
---@param list table[] groups
function recipe.fill_defaults(args, list)
  local saved = args.resumed and args.loaded.recipe.flags or {}
  tables[args], args.defaulted = list, {}
  for key, flag in groups.each(list) do
    if flag.derive and not args.given[key] then
      local value = saved[key]
      if value == nil then
        value, args.defaulted[key] = flag.derive(args), true
      end
      if value ~= nil then
        args[key] = value or nil
      end
    end
  end
  if saved.reproducible and not args.given.micro_batch_size then
    args.micro_batch_size = saved.micro_batch_size
  end
end

---@param value any
---@return number|string|boolean
local function plain(value)
  if type(value) == "table" then
    local words = {}
    for i, item in ipairs(value) do
      words[i] = tostring(item)
    end
    return plain(table.concat(words, " "))
  elseif type(value) == "string" and not utf8.len(value) or type(value) == "number" and value - value ~= 0 then
    return (tostring(value):gsub("[\128-\255]", "?")) -- JSON can hold neither
  end
  return value or false
end

---@param args table
---@return ms.training.Recipe
function recipe.of(args)
  local flags = {}
  for key, flag, group in groups.each(tables[args] or {}) do
    if not (flag.neutral or group.neutral) then
      flags[key] = plain(args[key])
    end
  end
  flags.global_batch_size = duration.batch_size(args)
  flags.micro_batch_size = args.reproducible and args.micro_batch_size or nil -- it then decides the bits
  return {
    flags = flags,
    tokenizer = tokenizers.tokenizer(args).hash,
    data = args.fingerprints,
    grown = args.grown,
    adapter = args.resumed and args.loaded.recipe.adapter or plain(args.adapter) or nil,
    pretrained = args.resumed and args.loaded.recipe.pretrained or plain(args.pretrained_checkpoint) or nil,
  }
end

---@param value any
---@return string
local function shown(value)
  if type(value) == "number" then
    return ("%.15g"):format(value)
  elseif type(value) == "string" then
    return value
  end
  return value and "set" or "unset"
end

---@param key string
---@param before any
---@param now any
---@return string
function recipe.change(key, before, now)
  return ("%s was %s, and is now %s"):format(groups.spelled(key), shown(before), shown(now))
end

---@param args table
---@param saved ms.training.Recipe
---@param now ms.training.Recipe
local function check_tokenizer(args, saved, now)
  local path, is_same = args.loaded.path, saved.tokenizer == now.tokenizer
  if not saved.tokenizer then
    is_same = tokenizers.keeps_ids(args)
  elseif not next(args.loaded.files) and saved.data and now.data then -- files of tokens may gain their tokenizer
    is_same = is_same or saved.data.train == now.data.train
  end
  if not is_same then
    local message = "'%s' was trained with another tokenizer, so its ids would mean other tokens; give the same "
      .. "tokenizer flags, or start a new run from its weights with --finetune"
    check.fail(message, path)
  end
end

local PARTS = { train = "training", validation = "validation", test = "test" }

local NEW_RUN = "to start a new run from its weights, give --finetune, and another --save"

---Refuses a change with which the command would not do what it says.
---@param args table
---@param saved ms.training.Recipe
---@param now ms.training.Recipe
---@param is_finished boolean
local function check_same_run(args, saved, now, is_finished)
  local path, has_other_data = args.loaded.path, saved.flags.data_path and saved.flags.data_path ~= now.flags.data_path
  if saved.data and now.data then
    has_other_data = args.data_path and saved.data.train ~= now.data.train
  end
  if has_other_data and is_finished then
    check.fail("the run in '%s' has finished, so it would not train on this new data; %s", path, NEW_RUN)
  elseif has_other_data and saved.data and args.epochs then
    check.fail("'%s' is partway through --epochs on different data; give that data, or, %s", path, NEW_RUN)
  elseif saved.pretrained and args.pretrained_checkpoint and saved.pretrained ~= plain(args.pretrained_checkpoint) then
    local message = "'%s' started from '%s', so --pretrained-checkpoint %s would not be read; leave it out, or start "
      .. "a new run in another folder"
    check.fail(message, path, saved.pretrained, args.pretrained_checkpoint)
  elseif args.first_adapter and saved.adapter ~= plain(args.first_adapter) then
    local message = "'%s' did not start with --adapter %s, so that would not be read; leave it out, or start a new run "
      .. "in another folder"
    check.fail(message, path, args.first_adapter)
  end
  for key, flag in groups.each(saved.tokenizer and tables[args] or {}) do
    if flag.fixed and (saved.flags[key] or false) ~= now.flags[key] then
      local change = recipe.change(key, saved.flags[key], now.flags[key])
      check.fail("%s, which resuming '%s' cannot change; give it as it was, or, %s", change, path, NEW_RUN)
    end
  end
end

---Refuses what a resumed run cannot change, and announces the rest.
---@param args table
---@param is_finished boolean
function recipe.compare(args, is_finished)
  local saved, now, lines = args.loaded.recipe, recipe.of(args), {}
  if saved.data and saved.flags.data_path and not args.data_path then
    check.fail("'%s' would resume on the built-in text instead of its own data; give --data-path", args.loaded.path)
  end
  check_tokenizer(args, saved, now)
  check_same_run(args, saved, now, is_finished)
  for key, flag, group in groups.each(tables[args] or {}) do
    local before = saved.flags[key]
    local is_elsewhere = flag.in_schedule or group.in_schedule or flag.sets and not args.given[key] -- in the model
    if before ~= nil and before ~= now.flags[key] and not is_elsewhere then
      lines[#lines + 1] = recipe.change(key, before, now.flags[key])
    end
  end
  for part, fingerprint in sorted.pairs(saved.data or {}) do
    if now.data and now.data[part] and now.data[part] ~= fingerprint then
      lines[#lines + 1] = ("the %s data has changed"):format(PARTS[part] or part)
    end
  end
  if not saved.tokenizer and args.data_path then
    core.notice(("'%s' has no fingerprint of its data, so changes to it go undetected"):format(args.loaded.path))
  end
  if lines[1] then
    core.notice(("this run differs from the one that it resumes:\n  %s"):format(table.concat(lines, "\n  ")))
  end
end

---Whether a typed flag asks for something else than the resumed run had.
---@param args table
---@param key string
---@return boolean
function recipe.is_changed(args, key)
  local before = args.resumed and args.loaded.recipe.flags[key]
  return args.given[key] == true and before and before ~= plain(args[key]) or false
end

return recipe
