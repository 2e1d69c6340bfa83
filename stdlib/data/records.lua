-- Which fields of a record are read, and which of them is scored.
local check = require "moonshard.check"
local json = require "moonshard.json"
local printable = require "moonshard.data.printable"
local turns = require "moonshard.data.turns"

local records = {}

---@alias ms.data.Record { key: string, text?: string }[]

---@alias ms.data.Field { key: string, optional?: boolean }

---The text; or the parts of a prompt, and then its completion, its conversation or its chosen answer.
---@class ms.data.Fields
---@field kind? "pair"|"conversation"|"preference" nil for a text
---@field templated? boolean a chat template renders it
---@field has_messages? boolean it cannot do without one
---@field passes_template? boolean it is plain by default, though the tokenizer has a template
---@field of_messages? table<string, boolean> the keys, folded, under which a string is messages in JSON
---@field shares_start? boolean the prompt of a preference is what both answers start with
---@field [integer] ms.data.Field

---@class ms.data.Keys
---@field key? string
---@field pair_keys? string[]
---@field ignore_keys? string[]
---@field pair_format? "chat"|"plain"

local PAIRS = {
  { "prompt", "completion" },
  { "instruction", "output" },
  { "instruction", "response" },
  { "prompt", "response" },
  { "question", "answer" },
  { "input", "output" },
  { "user", "assistant" },
  { "human", "assistant" },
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
local CONVERSATIONS = { "messages", "conversations", "conversation" }
local BESIDE_MESSAGES = { system = true, system_prompt = true, system_message = true, tools = true }
local OF_A_PREFERENCE = { "prompt", "instruction", "question", "input", table.unpack(CONVERSATIONS) }
local SHORTEST_COPY = 16 -- bytes; a shorter text may be inside another by chance

---@param key string
---@return string
local function folded(key)
  return key:lower():match "^ *(.-) *$"
end
records.folded = folded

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
local KNOWN =
  places_of { "text", "completion", "output", "response", "answer", "chosen", "prompt", table.unpack(CONVERSATIONS) }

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
    words[i] = ("'%s'"):format(printable(key:sub(1, 40)):gsub("%c", "?"))
  end
  return check.listed(words, separator)
end
records.quoted = quoted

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
  if found.role and found.content then
    local message = "each record of '%s' is a single message; put a conversation's messages in a list under the key "
      .. "'messages'"
    check.fail(message, path)
  end
  local message = "cannot tell what to train on in '%s': its records have %s, and need 'text', 'messages', 'prompt' "
    .. "with 'completion', or 'chosen' with 'rejected'; name the text with --json-keys KEY, or a prompt and its "
    .. "completion with --pair-keys KEY KEY (add --pair-format chat for a chat model). For labelled texts, run "
    .. "classify; for plain text, give --data-format text"
  check.fail(message, path, #keys > 0 and "the keys " .. quoted(keys, ", ") or "no keys")
end

---@param path string
---@param record ms.data.Record
---@param texts table<string, string>
---@param found table<string, any> by folded key
---@return string[]? pair nil for a text
local function find_pair(path, record, texts, found)
  for _, pair in ipairs(PAIRS) do
    if found[pair[1]] and found[pair[2]] then
      if found.text and not (holds(texts, "text", pair[1]) and holds(texts, "text", pair[2])) then
        local message = "'%s' has both a 'text' and the pair '%s' and '%s', which differ; choose with --json-keys "
          .. "text, or with --pair-keys PROMPT COMPLETION"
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

---@param key string
---@param prompt? string the key of a prompt before it
---@param ignored table<string, any>
---@return ms.data.Fields fields with those that may stand beside messages
local function with_system(key, prompt, ignored)
  local fields = {}
  for _, other in ipairs(OF_A_PROMPT) do
    fields[#fields + 1] = BESIDE_MESSAGES[other] and not ignored[other] and { key = other, optional = true } or nil
  end
  fields[#fields + 1] = prompt and { key = prompt }
  fields[#fields + 1] = { key = key }
  return fields
end

---@param keys string[]
---@param found table<string, any>
---@return string?
local function first_found(keys, found)
  for _, key in ipairs(keys) do
    if found[key] then
      return key
    end
  end
end

---A record's values by folded key, without nulls. Objects keep the order of their keys, which a template may print.
---@param text string a JSON object
---@return table<string, any>
function records.values(text)
  local values = {}
  for key, value in pairs(json.decode(text, nil, { ordered = true })) do
    if value ~= json.null and (key == folded(key) or values[folded(key)] == nil) then
      values[folded(key)] = value
    end
  end
  return values
end

---@param key string
---@param value any
---@param fields ms.data.Fields
---@return boolean
function records.holds_messages(key, value, fields)
  return turns.are_messages(value) or fields.of_messages[folded(key)] == true
end

---The keys under which the first record has messages. A table's cells have them as JSON text.
---@param input ms.data.Input
---@return table<string, boolean>
local function keys_of_messages(input)
  local keys, usual = {}, places_of(CONVERSATIONS)
  for key, value in pairs(records.values(input.first)) do
    local is_listed = input.format == "table" and value:find "^%s*%[%s*{%s*[\"']" and value:find "[\"']role[\"']%s*:"
    keys[key] = (usual[key] or is_listed or turns.are_messages(value)) and true or nil
  end
  return keys
end

---@param input ms.data.Input
---@param keys ms.data.Keys
---@param of_messages table<string, boolean>
---@return ms.data.Fields fields
---@return boolean? is_finished whether its keys say that its prompt is ready for the model as it is
local function find_fields(input, keys, of_messages)
  local path, texts, found, ignored = input.path, {}, {}, places_of(keys.ignore_keys or {})
  for _, field in ipairs(input.record) do
    texts[folded(field.key)], found[folded(field.key)] = field.text, not ignored[folded(field.key)] or nil
  end
  local is_plain = keys.key or keys.pair_keys or found.text or found.prompt and found.completion
  local conversation = not is_plain and first_found(CONVERSATIONS, found)
  local fields
  if not is_plain and found.chosen and found.rejected then
    local prompt = first_found(OF_A_PREFERENCE, found)
    if prompt and not of_messages[prompt] then
      fields = with_whole_prompt(path, { prompt, "chosen" }, texts, ignored)
    else
      fields = with_system("chosen", prompt, ignored)
    end
    fields.kind, fields.shares_start = "preference", not prompt
    return fields, prompt == "prompt" or not prompt
  elseif conversation or keys.key and of_messages[folded(keys.key)] then
    fields = with_system(conversation or keys.key --[[@as string]], nil, ignored)
    fields.kind = "conversation"
    return fields
  end
  local pair = keys.pair_keys or not keys.key and find_pair(path, input.record, texts, found)
  if not pair then
    return { { key = keys.key or "text" } }
  end
  fields = with_whole_prompt(path, pair, texts, ignored)
  fields.kind = "pair"
  return fields, pair == keys.pair_keys or pair == PAIRS[1]
end

---@param input ms.data.Input that has its first record
---@param keys ms.data.Keys
---@param has_template? boolean the tokenizer has a chat template
---@return ms.data.Fields
function records.fields(input, keys, has_template)
  local of_messages = keys_of_messages(input)
  local fields, is_finished = find_fields(input, keys, of_messages)
  if not fields.kind then
    return fields
  end
  for _, field in ipairs(fields) do
    fields.has_messages = fields.has_messages or not field.optional and of_messages[folded(field.key)]
  end
  local format = keys.pair_format or has_template and not is_finished and "chat"
  fields.of_messages, fields.templated = of_messages, fields.has_messages or format == "chat"
  fields.passes_template = has_template and not (fields.templated or format or fields.shares_start)
  if fields.templated and fields.shares_start and not fields.has_messages then
    check.fail("'%s' has no prompt to use as the user's message; give --pair-format plain", input.path)
  end
  return fields
end

---@param fields ms.data.Fields
---@param prompt string[] the keys of it that some record had
---@return string text says what is scored
local function scoring(fields, prompt)
  local last, answers = fields[#fields].key, "'chosen' and 'rejected'"
  if fields.kind == "conversation" then
    local text = "the chat template renders %s, and the loss covers only the assistant's turns"
    return text:format(quoted({ last, table.unpack(prompt) }, " with "))
  elseif not fields.kind then
    return ("the loss covers all of '%s'"):format(last)
  elseif fields.kind == "pair" then
    answers = ("'%s'"):format(last)
  end
  if fields.shares_start then
    local text = "the prompt is the common start of 'chosen' and 'rejected', and the loss covers only the rest"
    return fields.templated and text .. ", as the chat template renders it" or text
  elseif fields.templated then
    local message = "the chat template renders the prompt from %s, and the loss covers only %s"
    return message:format(quoted(prompt, " + "), answers)
  end
  return ("the prompt is %s, and the loss covers only %s"):format(quoted(prompt, " + blank line + "), answers)
end

---@param fields ms.data.Fields
---@param record ms.data.Record the first
---@param used integer a bit for each field that had text in some record
---@return string text says what is read and what is scored
function records.describe(fields, record, used)
  local prompt, unread = {}, {}
  local read = { rejected = fields.kind == "preference", chat_template_kwargs = fields.templated }
  for i, field in ipairs(fields) do
    read[folded(field.key)] = true
    if i < #fields and (not field.optional or used >> i - 1 & 1 == 1) then
      prompt[#prompt + 1] = field.key
    end
  end
  for _, field in ipairs(record) do
    unread[#unread + 1] = not read[folded(field.key)] and field.key ~= "" and field.key or nil
  end
  local text = scoring(fields, prompt)
  if fields.passes_template then
    text = text .. "; the chat template is not used (--pair-format chat uses it)"
  end
  return unread[1] and ("%s; not read: %s"):format(text, quoted(unread, ", ")) or text
end

return records
