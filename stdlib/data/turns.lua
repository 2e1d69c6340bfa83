-- From the values of a record to the messages that a chat template takes. What is wrong with one is raised as a cause.
local check = require "moonshard.check"
local json = require "moonshard.json"

local turns = {}

-- Beside the usual names, those of ShareGPT and of the tools that write it.
local ROLES = {
  system = "system",
  developer = "developer",
  user = "user",
  human = "user",
  assistant = "assistant",
  gpt = "assistant",
  chatgpt = "assistant",
  model = "assistant",
  function_call = "assistant",
  tool = "tool",
  ipython = "tool",
  observation = "tool",
  ["function"] = "tool",
  function_response = "tool",
}

---@param value any
---@return any value nil for null, which is how a table with columns says that a key is absent
local function present(value)
  if value ~= json.null then
    return value
  end
end

---@param value any
---@return boolean
local function is_message(value)
  return type(value) == "table" and (value.role or value.from) ~= nil
end

---Whether a value is a message, or a list of them.
---@param value any
---@return boolean
function turns.are_messages(value)
  return is_message(value) or type(value) == "table" and is_message(value[1])
end

---A list or an object, also if it comes as JSON text, as it does in a table's cell.
---@param value any
---@param what string
---@return table? value nil if it is absent or empty
function turns.structure(value, what)
  if type(value) == "string" and value:find "%S" then
    local is_json, decoded = pcall(json.decode, value, nil, { ordered = true })
    if not is_json and value:find "^%s*%[?%s*{%s*'" then
      local message = "%s is a Python literal (as pandas' to_csv writes lists), not JSON; use to_json or to_parquet, "
        .. "or apply json.dumps to the column"
      check.fail(message, what)
    elseif not is_json or type(decoded) ~= "table" and present(decoded) then
      check.fail("%s is plain text; it must be a JSON list or object", what)
    end
    value = decoded
  elseif type(value) == "number" or type(value) == "boolean" then
    check.fail("%s is a %s; it must be a list or an object", what, type(value))
  end
  return type(value) == "table" and next(value) ~= nil and value or nil
end

---@param content any
---@param what string
---@return string? text
local function text_of(content, what)
  if type(content) == "string" or not present(content) and content ~= false then
    return present(content)
  elseif type(content) ~= "table" or not content[1] then
    check.fail("the content of %s is not text; write it as a string", what)
  end
  local texts = {}
  for i, part in ipairs(content) do
    texts[i] = type(part) == "table" and part.text
    if type(texts[i]) ~= "string" then
      check.fail("item %d in the content of %s is not text, and only text is supported", i, what)
    end
  end
  return table.concat(texts)
end

---OpenAI's files have a call's arguments as JSON text, which a template would quote a second time.
---@param calls? table
---@param what string
---@return table? calls
local function with_arguments(calls, what)
  calls = calls and (calls[1] and calls or json.array { calls })
  for _, call in ipairs(calls or {}) do
    local inner = type(call) == "table" and (present(call["function"]) or call)
    if type(inner) ~= "table" then
      check.fail("a tool call of %s is not an object", what)
    elseif type(inner.arguments) == "string" then
      inner.arguments = turns.structure(inner.arguments, "'arguments' in " .. what) or {}
    end
  end
  return calls
end

---@param given any
---@param what string
---@return table message with its other keys, for the template to read
local function message_of(given, what)
  if not is_message(given) then
    check.fail("%s is not an object with a 'role' and a 'content'", what)
  end
  local message, role = {}, tostring(present(given.role) or present(given.from)):lower():match "^%s*(.-)%s*$"
  for key, value in pairs(given) do
    message[key] = present(value)
  end
  message.role, message.content = ROLES[role], text_of(message.content or message.value, what)
  message.from, message.value = nil, nil
  if role == "function_call" then
    local call = turns.structure(message.content, what)
    message.content, message.tool_calls = "", { type = "function", ["function"] = call or false }
  end
  message.tool_calls = with_arguments(turns.structure(message.tool_calls, "'tool_calls' in " .. what), what)
  if not message.role then
    check.fail("%s has the role '%s'; use system, user, assistant or tool", what, role:sub(1, 40))
  elseif not (message.content or message.tool_calls) then
    check.fail("%s has no 'content'", what)
  end
  if message.weight and message.weight ~= 0 and message.weight ~= 1 then
    check.fail("the 'weight' of %s must be 0 or 1", what)
  end
  message.content = message.content or ""
  return message
end

---@param value any a message, or a list of them
---@param key string that it is under
---@return table[] messages
function turns.messages(value, key)
  local list, messages = turns.structure(value, ("'%s'"):format(key)) or {}, {}
  for i, message in ipairs(list[1] == nil and next(list) ~= nil and { list } or list) do
    messages[i] = message_of(message, ("message %d of '%s'"):format(i, key))
  end
  return messages
end

---@param value any Alpaca's list of earlier questions with their answers, or messages
---@param key string
---@return table[] messages
function turns.history(value, key)
  local list, messages = turns.structure(value, ("'%s'"):format(key)) or {}, {}
  if turns.are_messages(list) then
    return turns.messages(list, key)
  end
  for i = 1, next(list) ~= nil and math.max(#list, 1) or 0 do
    local exchange = type(list[i]) == "table" and list[i] or {}
    if #exchange ~= 2 or type(exchange[1]) ~= "string" or type(exchange[2]) ~= "string" then
      check.fail("'%s' is neither messages nor a list of [question, answer]; give --ignore-keys %s", key, key)
    end
    messages[2 * i - 1] = { role = "user", content = exchange[1] }
    messages[2 * i] = { role = "assistant", content = exchange[2] }
  end
  return messages
end

return turns
