-- Tokenizes the records that go through a chat template, and preferences. Each becomes the sequences of one document.
local check = require "moonshard.check"
local joined = require("moonshard.data.lists").joined
local records = require "moonshard.data.records"
local templates = require "moonshard.tokenizer.templates"
local turns = require "moonshard.data.turns"

---@class ms.data.Dialogue one record on its way to tokens
---@field values table<string, any> by folded key
---@field recipe table
---@field tokenizer ms.Tokenizer
---@field used integer a bit for each field that had something
---@field system? table the turn that its key `system` makes
local Dialogue = {}
Dialogue.__index = Dialogue

---@param a any[]
---@param b any[]
---@return integer count of the items that both start with
local function common(a, b)
  local count = 0
  while count < #a and a[count + 1] == b[count + 1] do
    count = count + 1
  end
  return count
end

---@param a any
---@param b any
---@return boolean
local function is_same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then
    return a == b
  end
  for key, value in pairs(a) do
    if not is_same(value, b[key]) then
      return false
    end
  end
  for key in pairs(b) do
    if a[key] == nil then
      return false
    end
  end
  return true
end

---@param field ms.data.Field
---@return string|table value "" if an optional one is absent
function Dialogue:get(field)
  local value = self.values[records.folded(field.key)]
  if value == nil and not field.optional then
    check.fail("there is no key '%s'", field.key)
  elseif type(value) ~= "string" and type(value) ~= "table" and value ~= nil then
    local advice = field.optional and ", or give --ignore-keys " .. field.key or ""
    check.fail("'%s' is a %s; write it as a string%s", field.key, type(value), advice)
  elseif value == nil or type(value) == "table" and next(value) == nil then
    return ""
  end
  return value
end

---Calls `visit` with each part of the prompt that this record has.
---@param visit fun(key: string, value: string|table)
function Dialogue:each_part(visit)
  for i = 1, #self.recipe.fields - 1 do
    local field = self.recipe.fields[i]
    local value = self:get(field)
    if value ~= "" then
      self.used = self.used | 1 << i - 1
      visit(field.key, value)
    end
  end
end

---@param key string
---@param value string|table
---@return string
local function as_text(key, value)
  if type(value) ~= "string" then
    check.fail("'%s' must be a string, not a list or an object; fix the record, or give --ignore-keys %s", key, key)
  end
  return value --[[@as string]]
end

---What a record has before its answer: a system's turn, earlier turns, and the other parts as the user's.
---@return table[] messages
---@return table options for the template
function Dialogue:prompt()
  local system, messages, texts, options = {}, {}, {}, {}
  self:each_part(function(key, value)
    local folded = records.folded(key)
    if folded == "tools" then
      options.tools = turns.structure(value, "'tools'")
    elseif folded == "history" then
      messages = joined(messages, turns.history(value, key))
    elseif records.holds_messages(key, value, self.recipe.fields) then
      messages = joined(messages, turns.messages(value, key))
    else
      table.insert(folded:find "^system" and system or texts, as_text(key, value))
    end
  end)
  if texts[1] then
    messages[#messages + 1] = { role = "user", content = table.concat(texts, "\n\n") }
  end
  options.variables = turns.structure(self.values.chat_template_kwargs, "'chat_template_kwargs'")
  self.system = system[1] and { role = "system", content = table.concat(system, "\n\n") }
  return messages, options
end

---@param messages table[]
---@return table[] messages after the system's turn of the record's own key, unless they start with one
function Dialogue:with_system(messages)
  if self.system and (messages[1] or {}).role ~= "system" then
    return joined({ self.system }, messages)
  end
  return messages
end

---@param field ms.data.Field
---@return table[] messages none if it is empty
function Dialogue:answer(field)
  local value = self:get(field)
  if value == "" then
    return {}
  elseif records.holds_messages(field.key, value, self.recipe.fields) then
    return turns.messages(value, field.key)
  end
  return { { role = "assistant", content = as_text(field.key, value) } }
end

---@param messages table[]
---@param key string
local function check_answered(messages, key)
  for _, message in ipairs(messages) do
    if message.role == "assistant" and message.weight ~= 0 then
      return
    end
  end
  check.fail("'%s' has no assistant message, so there is nothing to train on", key)
end

---A template that knows nothing of tools would leave them out, and teach the model an empty answer in place of a call.
---@param messages table[]
---@param options ms.ChatOptions
---@return integer[] ids
---@return boolean[] scored
function Dialogue:encode(messages, options)
  local all = templates.of(self.tokenizer)
  local source = (options.tools and all.tool_use or all.default or { source = "" }).source
  if options.tools and not source:find "tools" then
    check.fail "the chat template ignores 'tools'; give a --chat-template that supports them, or --ignore-keys tools"
  end
  for _, message in ipairs(messages) do
    if message.tool_calls and not source:find "tool_calls" then
      check.fail "the chat template ignores 'tool_calls'; give a --chat-template that supports them"
    end
  end
  return self.tokenizer:encode_chat(messages, options)
end

---OpenAI's files give the `weight` 0 to an answer that is not to be learned.
---@param sequences integer[][] unscored and scored in turn
---@param messages table[] whose answers those score
---@return integer[][] sequences without what follows the last scored one, which would change nothing
local function without_unweighted(sequences, messages)
  local answers, has_zero = {}, false
  for _, message in ipairs(messages) do
    if message.role == "assistant" then
      answers[#answers + 1], has_zero = message, has_zero or message.weight == 0
    end
  end
  if has_zero and #answers ~= #sequences // 2 then
    check.fail "the chat template does not separate the assistant's messages, so the 'weight' 0 cannot be applied"
  end
  local kept, unscored = {}, {}
  for i = 2, #sequences, 2 do
    unscored = joined(unscored, sequences[i - 1])
    if has_zero and answers[i // 2].weight == 0 then
      unscored = joined(unscored, sequences[i])
    else
      kept[#kept + 1], kept[#kept + 2], unscored = unscored, sequences[i], {}
    end
  end
  return kept
end

---A conversation, or a pair.
---@return integer[][]? sequences nil if its answer is empty
function Dialogue:conversation()
  local fields, messages, options = self.recipe.fields, self:prompt()
  local answer = self:answer(fields[#fields])
  if not answer[1] then
    return nil
  elseif fields.kind == "pair" and not messages[1] and answer[1].role == "assistant" then
    check.fail "the prompt is empty, and a chat needs a message before the answer"
  end
  check_answered(answer, fields[#fields].key)
  messages = self:with_system(joined(messages, answer))
  options.score_from = #messages - #answer + 1
  local ids, scored = self:encode(messages, options)
  local sequences = { {} }
  for i, id in ipairs(ids) do
    if scored[i] ~= (#sequences % 2 == 0) then
      sequences[#sequences + 1] = {}
    end
    table.insert(sequences[#sequences], id)
  end
  return without_unweighted(sequences, answer)
end

---@return integer[] prompt
---@return integer[] chosen with the prompt
---@return integer[] rejected likewise
function Dialogue:turn_preference()
  local fields, prompt, options = self.recipe.fields, self:prompt()
  local chosen, rejected = self:answer(fields[#fields]), self:answer { key = "rejected" }
  check_answered(chosen, "chosen")
  check_answered(rejected, "rejected")
  if not prompt[1] or chosen[1].role ~= "assistant" and is_same(chosen[1], rejected[1]) then -- each is the whole chat
    prompt = {}
    while chosen[2] and rejected[2] and is_same(chosen[1], rejected[1]) do
      prompt[#prompt + 1] = table.remove(chosen, 1)
      table.remove(rejected, 1)
    end
  end
  if not prompt[1] then
    check.fail "there is no prompt, and 'chosen' and 'rejected' do not start with the same message"
  end
  prompt = self:with_system(prompt)
  local function encode(messages, is_prompt)
    options.add_generation_prompt, options.score_from = is_prompt, #prompt + 1
    return (self:encode(messages, options))
  end
  return encode(prompt, true), encode(joined(prompt, chosen)), encode(joined(prompt, rejected))
end

---@param chosen string
---@param rejected string
---@return integer bytes of the characters that both start with, but for a last space, which belongs to the next word
local function common_start(chosen, rejected)
  local count = 0
  while count + 1 < math.min(#chosen, #rejected) and chosen:byte(count + 1) == rejected:byte(count + 1) do
    count = count + 1
  end
  count = utf8.offset(chosen, 0, count + 1) - 1
  return chosen:sub(count, count) == " " and count - 1 or count
end

---@param text string
---@return integer[] ids with an end token
function Dialogue:ended(text)
  local recipe = self.recipe
  local ids = self.tokenizer:encode(text, { add_special = recipe.add_special })
  local is_ended = ids[#ids] == recipe.eod
  for _, id in ipairs(recipe.ends) do
    is_ended = is_ended or ids[#ids] == id
  end
  ids[#ids + 1] = not is_ended and recipe.eod or nil
  return ids
end

---@return integer[] prompt
---@return integer[] chosen with the prompt
---@return integer[] rejected likewise
function Dialogue:text_preference()
  local parts, fields = {}, self.recipe.fields
  self:each_part(function(key, value)
    parts[#parts + 1] = as_text(key, value)
  end)
  local prompt = table.concat(parts, "\n\n")
  local chosen = prompt .. as_text("chosen", self:get(fields[#fields]))
  local rejected = prompt .. as_text("rejected", self:get { key = "rejected" })
  if fields.shares_start then
    prompt = chosen:sub(1, common_start(chosen, rejected))
  end
  local ids = self.tokenizer:encode(prompt, { add_special = self.recipe.add_special })
  return ids, self:ended(chosen), self:ended(rejected)
end

---The answers start where either's ids part from the prompt's.
---@return integer[][] sequences
function Dialogue:preference()
  local prompt, chosen, rejected = (self.recipe.fields.templated and self.turn_preference or self.text_preference)(self)
  local count = math.min(common(prompt, chosen), common(prompt, rejected))
  if math.min(#chosen, #rejected) <= math.max(count, 1) then
    check.fail "'chosen' or 'rejected' is empty: it has no token after the prompt"
  end
  return {
    table.move(prompt, 1, count, 1, {}),
    table.move(chosen, count + 1, #chosen, 1, {}),
    table.move(rejected, count + 1, #rejected, 1, {}),
  }
end

---Raises the cause if the record is bad.
---@param text string a JSON object
---@param tokenizer ms.Tokenizer
---@param recipe { fields: ms.data.Fields, add_special: boolean, eod: integer?, ends: integer[] }
---@return integer[][]? sequences nil if it is empty
---@return integer used a bit for each field that had something
return function(text, tokenizer, recipe)
  local self = setmetatable({ recipe = recipe, tokenizer = tokenizer, used = 0 }, Dialogue)
  self.values = records.values(text)
  return (recipe.fields.kind == "preference" and self.preference or self.conversation)(self), self.used
end
