-- What the labels of some training data make of a classifier: its problem, its classes, and each record's target.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local printable = require "moonshard.data.printable"
local sorted = require "moonshard.sorted"
local tasks = require "moonshard.models.tasks"

local MOST_CLASSES = 65536
local FEW_RECORDS = 20 -- among fewer, it says nothing that most labels come only once

---@class ms.data.Classes
---@field problem_type string
---@field labels string[]
---@field private counts table<string, integer> of records, by label
---@field private distinct integer
---@field private records integer
---@field private numbers integer of those, whose label is a number or is written like one
---@field private has { lists: boolean?, fractions: boolean? }
---@field private are_numbers boolean any other label is then a mistake, such as "n/a"
---@field private ids table<string, integer> by each spelling
local Classes = {}
Classes.__index = Classes

---@param name string
---@return number?
local function number_of(name)
  return tostring(tonumber(name)) == name and tonumber(name) or nil
end

---@param label ms.data.Label
---@return string[]
local function listed(label)
  return type(label) == "table" and label or { label }
end

---Counts a record of the training data.
---@param label ms.data.Label
function Classes:add(label)
  self.records, self.has.lists = self.records + 1, self.has.lists or type(label) == "table"
  for _, name in ipairs(listed(label)) do
    local number = number_of(name) or name:find "^%-?%d+,%d+$" and 0.0
    self.numbers = self.numbers + (number and 1 or 0)
    self.has.fractions = self.has.fractions or number and math.type(number) == "float"
    if self.counts[name] or self.distinct <= MOST_CLASSES then
      self.distinct = self.distinct + (self.counts[name] and 0 or 1)
      self.counts[name] = (self.counts[name] or 0) + 1
    end
  end
end

---A label is a class's name in any letter case, or else its number.
---@private
---@param labels string[]
---@param numbered? boolean
function Classes:use(labels, numbered)
  self.labels, self.ids = labels, {}
  for i, name in ipairs(labels) do
    self.ids[numbered and tostring(i - 1) or name:lower()] = i - 1
  end
  for i, name in ipairs(labels) do
    self.ids[name:lower()] = self.ids[name:lower()] or i - 1
    self.ids[name] = i - 1
  end
end

---@private
---@param name string
---@return integer?
function Classes:id(name)
  return self.ids[name] or self.ids[name:lower()]
end

---@private
---@return string? label the first that is not a class
function Classes:unknown_label()
  for name in sorted.pairs(self.counts) do
    if not self:id(name) then
      return name
    end
  end
end

---Each label in its commonest letter case, in order.
---@private
---@return string[]
function Classes:own_labels()
  local spellings, labels = {}, {}
  for name, count in sorted.pairs(self.counts) do
    local other = spellings[name:lower()]
    if other then
      local message = "'%s' and '%s' are treated as one class; list both in --label-names to keep them apart"
      ms.notice(printable(message:format(other, name)))
    end
    spellings[name:lower()] = other and self.counts[other] >= count and other or name
  end
  for _, name in sorted.pairs(spellings) do
    labels[#labels + 1] = name
  end
  local has_names = false
  for _, name in ipairs(labels) do
    has_names = has_names or not number_of(name)
  end
  if not has_names then
    table.sort(labels, function(a, b)
      return tonumber(a) < tonumber(b)
    end)
  end
  return labels
end

---A loaded classifier keeps its classes if the data has only those: by name, or all of them by number.
---@private
---@param labels string[]
---@return boolean
function Classes:keeps(labels)
  self:use(labels, self.distinct == #labels and not number_of(labels[1]))
  return not self:unknown_label()
end

---@private
---@param where string
function Classes:check_and_report(where)
  local counts, words, lone, present = {}, {}, {}, 0
  for name, count in pairs(self.counts) do
    counts[self:id(name)] = (counts[self:id(name)] or 0) + count
  end
  for i, name in ipairs(self.labels) do
    words[i], present = ("'%s' (%d)"):format(name, counts[i - 1] or 0), present + (counts[i - 1] and 1 or 0)
    lone[#lone + 1] = counts[i - 1] == 1 and ("'%s'"):format(name) or nil
  end
  local text, is_single = printable(check.listed(words, ", ")), self.problem_type == tasks.SINGLE
  if present < (is_single and 2 or 1) then
    local found = present == 1 and "only one class" or "no class"
    check.fail("%s has %s: %s; a classifier needs examples of at least two classes", where, found, text)
  end
  ms.notice(("%d classes%s: %s"):format(#self.labels, is_single and "" or " (multi-label)", text))
  if lone[1] and #lone < present then
    ms.notice(printable(("only one record has the label %s; is it a typo?"):format(check.listed(lone, ", or "))))
  end
end

---Decides, once all are counted.
---@param where string the labels' column, for messages
---@param typed { names?: string[], problem_type?: string }
---@param model ms.models.Config that is loaded
function Classes:settle(where, typed, model)
  local has, own = self.has, model.task == "sequence" and model.labels or nil
  self.are_numbers = 2 * self.numbers > self.records and not (has.lists or typed.names or typed.problem_type)
  local are_values = self.are_numbers and (has.fractions or own and #own == 1)
  self.problem_type = typed.problem_type or has.lists and tasks.MULTIPLE or are_values and "regression" or tasks.SINGLE
  if self.problem_type == "regression" then
    if typed.names and typed.names[2] then
      check.fail "a regression predicts one number, so --label-names takes only one name"
    end
    self.labels = typed.names or own and #own == 1 and own or { "score" }
    local message = "%s holds numbers, so this is a regression; if they are classes, give --problem-type %s"
    return ms.notice(message:format(where, tasks.SINGLE))
  end
  local is_named = typed.names or own and self:keeps(own)
  for name in pairs(self.are_numbers and not is_named and self.counts or {}) do
    self.counts[name] = number_of(name) and self.counts[name]
  end
  local are_rare = self.records >= FEW_RECORDS and 2 * self.distinct > self.records and not has.lists
  if self.distinct > MOST_CLASSES or are_rare and not (is_named or typed.problem_type) then
    local message = "%s has %s%d different values in %d records, too many for classes; name the labels' column with "
      .. "--label-key, or give --problem-type"
    check.fail(message, where, self.distinct > MOST_CLASSES and "at least " or "", self.distinct, self.records)
  elseif typed.names then
    self:use(typed.names, not number_of(typed.names[1]))
    local unknown_label = self:unknown_label()
    if unknown_label then
      local message = "%s has the label '%s', which is not in --label-names, and is not an index into it (from 0)"
      check.fail(message, where, printable(unknown_label))
    end
  elseif is_named then
    ms.notice "the labels match the model's own classes, so it keeps those; --label-names sets others"
  else
    self:use(self:own_labels())
  end
  self:check_and_report(where)
end

---Takes a trained classifier's problem and classes, in place of counting any labels.
---@param model ms.models.Config
function Classes:adopt(model)
  self.problem_type = tasks.problem(model)
  self:use(model.labels, not number_of(model.labels[1]))
end

---@param label ms.data.Label
---@return number[]? target a class, or a number, or the classes that apply
---@return string? problem
function Classes:target(label)
  local target = {}
  if type(label) == "table" and self.problem_type ~= tasks.MULTIPLE then
    return nil, "it has a list of labels, but this is not a multi-label problem"
  end
  for i, name in ipairs(listed(label)) do
    if self.problem_type == "regression" then
      target[i] = number_of(name)
    else
      target[i] = self:id(name)
    end
    if not (target[i] or number_of(name)) and (self.are_numbers or self.problem_type == "regression") then
      local message = "the label '%s' is not a number such as 3 or 4.5; if the labels are names, give --problem-type %s"
      return nil, message:format(name, tasks.SINGLE)
    elseif not target[i] then
      return nil, ("the label '%s' is not in the training data, so the model could never predict it"):format(name)
    end
  end
  return target
end

---@param targets number[][]
---@return ms.Tensor labels the feed
function Classes:feed(targets)
  if self.problem_type ~= tasks.MULTIPLE then
    return ms.tensor(targets, self.problem_type == tasks.SINGLE and "int64" or "float32"):reshape { #targets }
  end
  local rows = {}
  for i, target in ipairs(targets) do
    rows[i] = {}
    for class = 1, #self.labels do
      rows[i][class] = 0
    end
    for _, id in ipairs(target) do
      rows[i][id + 1] = 1
    end
  end
  return ms.tensor(rows)
end

---@return ms.data.Classes
return function()
  return setmetatable({ counts = {}, distinct = 0, records = 0, numbers = 0, has = {} }, Classes)
end
