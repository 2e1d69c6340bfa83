-- Which fields of a record are read, and which of them is scored.
local check = require "moonshard.check"

local records = {}

---@alias ms.data.Record { key: string, text?: string }[]

---The text; or the parts of a prompt, and then its completion.
---@alias ms.data.Fields { key: string, optional?: boolean }[]

---@class ms.data.Keys
---@field key? string
---@field pair_keys? string[]
---@field ignore_keys? string[]

local PAIRS = {
  { "prompt", "completion" },
  { "instruction", "output" },
  { "instruction", "response" },
  { "prompt", "response" },
  { "question", "answer" },
  { "input", "output" },
}
-- Any record may have these, so each is searched for all of them. This is their order in the prompt.
local OF_A_PROMPT = {
  "system",
  "system_prompt",
  "system_message",
  "tools",
  "history",
  "instruction",
  "prompt",
  "context",
  "passage",
  "input",
  "question",
  "choices",
  "options",
}
local UNSUPPORTED = {
  { "chosen", "preferences" },
  { "messages", "conversations" },
  { "conversations", "conversations" },
  { "role", "conversations" },
}
local SHORTEST_COPY = 16 -- bytes; a shorter text may be inside another by chance

---@param key string
---@return string
local function folded(key)
  return key:lower():match "^ *(.-) *$"
end

---@param keys string[]
---@return table<string, integer> places by folded key
local function places_of(keys)
  local places = {}
  for i, key in ipairs(keys) do
    places[folded(key)] = i
  end
  return places
end

local PLACES = places_of(OF_A_PROMPT)
local KNOWN = places_of { "text", "completion", "output", "response", "answer", "messages", "chosen", "prompt" }

---Whether a table's first row would have this cell.
---@param cell string
---@param keys string[] that the user named
---@return boolean
function records.is_known(cell, keys)
  return #cell < 100 and (KNOWN[folded(cell)] or places_of(keys)[folded(cell)]) ~= nil
end

---@param keys string[]
---@param separator string
---@return string
local function quoted(keys, separator)
  local words = {}
  for i, key in ipairs(keys) do
    words[i] = ("'%s'"):format(key:sub(1, 40):gsub("[%c\128-\255]+", function(run)
      return utf8.len(run) and not run:find "%c" and run or "?"
    end))
  end
  return check.listed(words, separator)
end

---@param texts table<string, string> of a record, by folded key
---@param outer string
---@param inner string
---@return boolean
local function holds(texts, outer, inner)
  return texts[outer] ~= nil and texts[outer]:find((texts[inner] or ""):match "%S.*%S" or "", 1, true) ~= nil
end

---@param path string
---@param record ms.data.Record
---@param found table<string, any> by folded key
local function refuse(path, record, found)
  local keys = {}
  for i, field in ipairs(record) do
    keys[i] = field.key
  end
  for _, shape in ipairs(UNSUPPORTED) do
    if found[shape[1]] then
      local message = "'%s' holds %s (it has the key '%s'), which are not supported; write each record as a 'prompt' "
        .. "and a 'completion', or as a 'text'"
      check.fail(message, path, shape[2], shape[1])
    end
  end
  local message = "'%s' holds records with the keys %s, and neither a 'text' nor a 'prompt' and a 'completion'; name "
    .. "the keys with --json-keys or --pair-keys, or give --data-format text if it is prose"
  check.fail(message, path, #keys > 0 and quoted(keys, ", ") or "none")
end

---@param path string
---@param record ms.data.Record
---@param texts table<string, string>
---@param ignored table<string, any>
---@return string[]? pair nil for a text
local function find_pair(path, record, texts, ignored)
  local found = {}
  for _, field in ipairs(record) do
    found[folded(field.key)] = not ignored[folded(field.key)] or nil
  end
  for _, pair in ipairs(PAIRS) do
    if found[pair[1]] and found[pair[2]] then
      if found.text and not (holds(texts, "text", pair[1]) and holds(texts, "text", pair[2])) then
        local message = "'%s' has a 'text' beside '%s' and '%s', and it is not made of them; give --json-keys text, "
          .. "or --pair-keys with the prompt's keys and then the completion's"
        check.fail(message, path, pair[1], pair[2])
      end
      return pair
    end
  end
  return not found.text and refuse(path, record, found) or nil
end

---@param path string
---@param pair string[] the prompt's keys, then the completion's
---@param texts table<string, string>
---@param ignored table<string, any>
---@return ms.data.Fields
local function with_whole_prompt(path, pair, texts, ignored)
  local fields, named = {}, places_of(pair)
  local prompt, completion = folded(pair[1]), folded(pair[#pair])
  for place, key in ipairs(OF_A_PROMPT) do
    for i = 1, place == (PLACES[prompt] or PLACES.prompt) and #pair - 1 or 0 do
      fields[#fields + 1] = { key = pair[i] }
    end
    if not (named[key] or ignored[key]) then
      local long = math.min(#(texts[key] or ""), #(texts[prompt] or "")) >= SHORTEST_COPY
      if long and (holds(texts, key, prompt) or holds(texts, prompt, key)) then
        local message = "in '%s' the keys '%s' and '%s' both belong to the prompt, but one repeats the other; to train "
          .. "on '%s' and '%s' without it, give --ignore-keys %s"
        check.fail(message, path, prompt, key, prompt, completion, key)
      end
      fields[#fields + 1] = { key = key, optional = true }
    end
  end
  fields[#fields + 1] = { key = pair[#pair] }
  return fields
end

---@param path string
---@param record ms.data.Record the first
---@param keys ms.data.Keys
---@return ms.data.Fields
function records.fields(path, record, keys)
  local texts, ignored = {}, places_of(keys.ignore_keys or {})
  for _, field in ipairs(record) do
    texts[folded(field.key)] = field.text
  end
  local pair = keys.pair_keys or not keys.key and find_pair(path, record, texts, ignored)
  return pair and with_whole_prompt(path, pair, texts, ignored) or { { key = keys.key or "text" } }
end

---@param fields ms.data.Fields
---@param record ms.data.Record the first
---@param used integer a bit for each field that had text in some record
---@return string text says what is read and what is scored
function records.describe(fields, record, used)
  local prompt, read, unread = {}, {}, {}
  for i, field in ipairs(fields) do
    read[folded(field.key)] = true
    if i < #fields and (not field.optional or used >> i - 1 & 1 == 1) then
      prompt[#prompt + 1] = field.key
    end
  end
  for _, field in ipairs(record) do
    unread[#unread + 1] = not read[folded(field.key)] and field.key ~= "" and field.key or nil
  end
  local text = ("all of '%s' is scored"):format(fields[#fields].key)
  if #fields > 1 then
    text = ("the prompt is %s, and only '%s' is scored"):format(quoted(prompt, " + blank line + "), fields[#fields].key)
  end
  return unread[1] and ("%s; not read: %s"):format(text, quoted(unread, ", ")) or text
end

return records
