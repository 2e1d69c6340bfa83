-- Files of texts and labels: which of their columns those are, and what each record has in them.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local formats = require "moonshard.data.formats"
local inputs = require "moonshard.data.inputs"
local json = require "moonshard.json"
local new_skipped = require "moonshard.data.skipped"
local progress = require "moonshard.progress"
local quoted = require("moonshard.data.records").quoted

-- The usual columns, the likeliest first.
local TEXTS = [[sentence1+sentence2 premise+hypothesis question1+question2 text1+text2 text_a+text_b text+text_pair
  question+sentence query+passage text sentence review content message comment tweet body document utterance]]
local LABELS = "label_text label_name label labels class category sentiment intent topic target rating score"
local LONGEST_LABEL = 200 -- bytes

---A number, or a name, or a list of either. A name that is a number has one spelling.
---@alias ms.data.Label string|string[]

---@class ms.data.LabelledOptions
---@field text_keys? string[]
---@field label_key? string
---@field unlabelled? boolean only the texts are read
---@field skip_bad_records? integer

---@class ms.data.Labelled
---@field name string for messages
---@field text_keys string[]
---@field label_key? string
---@field private list ms.data.Input[]
---@field package keys string[] of its first record
---@field private most_bad? integer
local Labelled = {}
Labelled.__index = Labelled

---@param key string
---@return string
local function folded(key)
  return (key:lower():match "^%s*(.-)%s*$":gsub("[ -]", "_"))
end

---@param record table
---@param key string
---@return any value under that key, however its case differs; nil for null
local function field(record, key)
  local value = record[key]
  for own, other in pairs(value == nil and record or {}) do
    if folded(own) == folded(key) then
      value = other
    end
  end
  if value ~= json.null then
    return value
  end
end

---@param value any
---@return string? text nil unless it is a string with something in it, a number or a boolean
local function text_of(value)
  if value ~= nil and type(value) ~= "table" and value ~= json.null then
    return tostring(value):find "%S" and tostring(value) or nil
  end
end

---@param value any
---@return string? name
local function name_of(value)
  local name = (text_of(value) or ""):match "%S.*%S" or (text_of(value) or ""):match "%S"
  local number = name and name:find "^[-+]?[%d.]+[eE]?[-+]?%d*$" and not name:find "^0%d" and tonumber(name)
  return number and tostring(math.tointeger(number) or number) or name
end

---@param value any
---@param key string
---@return ms.data.Label? label
---@return string? problem
local function label_of(value, key)
  local is_list = getmetatable(value) == core.JsonArray or type(value) == "table" and value[1] ~= nil
  local names, seen = {}, {}
  for i = 1, is_list and #value or 1 do
    names[i] = name_of(is_list and value[i] or not is_list and value)
    if not names[i] or value == nil then
      return nil, ("the label '%s' is missing or empty"):format(key)
    elseif #names[i] > LONGEST_LABEL then
      return nil, ("'%s' holds %d bytes, and a label has at most %d"):format(key, #names[i], LONGEST_LABEL)
    elseif seen[names[i]] then
      return nil, ("'%s' has %s twice; list the labels that apply, not a 0 or 1 for each class"):format(key, names[i])
    end
    seen[names[i]] = true
  end
  return is_list and names or names[1]
end

---@private
---@param record table
---@return string[]? texts
---@return string? problem
function Labelled:texts_of(record)
  local texts = {}
  for i, key in ipairs(self.text_keys) do
    texts[i] = text_of(field(record, key))
    if not texts[i] then
      return nil, ("the text '%s' is missing or empty"):format(key)
    end
  end
  return texts
end

---Streams the good records.
---@param visit fun(texts: string[], label: ms.data.Label, record: table): string? gives the cause if it is bad
---@return ms.data.Skipped
function Labelled:each(visit)
  local skipped = new_skipped(self.most_bad)
  local task <close> = progress.start { title = "reading records", unit = "bytes", total = inputs.size(self.list) }
  local before = 0 -- the bytes of the earlier files
  for _, input in ipairs(self.list) do
    for text, place, bytes in inputs.records(input, skipped) do
      task:update(before + bytes)
      local is_json, record = pcall(json.decode, text)
      local texts, label, problem
      if is_json then
        texts, problem = self:texts_of(record)
      else
        problem = record:gsub("^.-the text%p? ?", "")
      end
      if texts and self.label_key then
        label, problem = label_of(field(record, self.label_key), self.label_key)
      end
      problem = problem or visit(texts --[[@as string[] ]], label --[[@as string]], record)
      if problem then
        skipped:add(("%s: %s"):format(place, problem))
      end
    end
    before = before + (input.size or 0)
  end
  return skipped
end

---Says how it was read.
---@param count integer of its good records
---@param skipped ms.data.Skipped
function Labelled:report(count, skipped)
  local read, unread = { [folded(self.label_key or "")] = true, [""] = true }, {}
  for _, key in ipairs(self.text_keys) do
    read[folded(key)] = true
  end
  for _, key in ipairs(self.keys) do
    unread[#unread + 1] = not read[folded(key)] and key or nil
  end
  skipped:print()
  ms.notice(("read %s as %s: %s%s; the %s %s%s%s"):format(
    self.name,
    formats.name(self.list[1]),
    check.counted(count, "record"),
    skipped.faults[1] and (" (and %d bad, skipped)"):format(#skipped.faults) or "",
    self.text_keys[2] and "texts are" or "text is",
    quoted(self.text_keys, " and "),
    self.label_key and (", and the label is '%s'"):format(self.label_key) or "",
    unread[1] and "; not read: " .. quoted(unread, ", ") or ""
  ))
end

---The first choice whose keys it has all of, as it spells them.
---@package
---@param choices string[][]
---@return string[]?
function Labelled:find(choices)
  local spelled = {}
  for _, key in ipairs(self.keys) do
    if spelled[folded(key)] and key ~= "" then
      check.fail("%s has two columns named %s; rename one", self.name, quoted({ key }, ""))
    end
    spelled[folded(key)] = key
  end
  for _, choice in ipairs(choices) do
    local found = {}
    for _, key in ipairs(choice) do
      found[#found + 1] = spelled[folded(key)]
    end
    if #found == #choice then
      return found
    end
  end
end

---@param words string
---@return string[][]
local function choices_of(words)
  local choices = {}
  for word in words:gmatch "%S+" do
    choices[#choices + 1] = { word:match "^[^+]+", word:match "%+(.+)" }
  end
  return choices
end

---@param paths string[] of files
---@param name string for messages
---@param options ms.data.LabelledOptions
---@return ms.data.Labelled
return function(paths, name, options)
  local known = { options.label_key or "label", table.unpack(options.text_keys or {}) }
  for key in (TEXTS .. " " .. LABELS):gmatch "[^%s+]+" do
    known[#known + 1] = key
  end
  for _, path in ipairs(options.unlabelled and {} or paths) do
    if (core.stat(path) or {}).kind == "other" then
      check.fail("'%s' is a pipe or a device, which training cannot read twice; save it as a file", path)
    end
  end
  local list, leader = inputs.list(paths, "records", known, options.skip_bad_records)
  local self = setmetatable({ name = name, list = list, keys = {}, most_bad = options.skip_bad_records }, Labelled)
  if not leader then
    return check.fail("%s has no records; give JSON Lines, or a CSV file with a header row", name)
  end
  for i, entry in ipairs(leader.record) do
    self.keys[i] = entry.key
  end
  local function need(what, flag, typed, usual)
    local lacks = typed and "not " .. quoted(typed, " and ") or "none has a usual name for the " .. what
    local message = "%s has the columns %s, but %s; name the %s column with %s, or add a header row"
    return self:find(typed and { typed } or choices_of(usual))
      or check.fail(message, name, quoted(self.keys, ", "), lacks, what, flag)
  end
  self.text_keys = need("text", "--text-keys", options.text_keys, TEXTS)
  if not options.unlabelled then
    self.label_key = need("label", "--label-key", options.label_key and { options.label_key }, LABELS)[1]
  end
  return self
end
