-- A tokenizer's chat templates: which files hold them, and the text that they make of a conversation.
local check = require "moonshard.check"
local core = require "moonshard.core"
local files = require "moonshard.tokenizer.files"
local import = require "moonshard.jinja.import"
local json = require "moonshard.json"

local templates = {}

---@class ms.tokenizer.Template
---@field source string
---@field where string for errors
---@field compiled? ms.jinja.Template
---@field problem? string why it cannot be compiled, which matters only to those who use it

---@alias ms.tokenizer.Templates table<string, ms.tokenizer.Template> by name

---@param path string
---@param key any the value of its chat_template
---@return ms.tokenizer.Templates
local function listed(path, key)
  local found = {}
  if key == nil or key == json.null then
    return found
  end
  for _, entry in ipairs(type(key) == "table" and key or { { name = "default", template = key } }) do
    if type(entry) ~= "table" or type(entry.name) ~= "string" or type(entry.template) ~= "string" then
      local problem = "chat_template must be a string, or a list of objects with a name and a template"
      return { default = { source = "", where = ("'%s'"):format(path), problem = problem } }
    end
    found[entry.name] = { source = entry.template, where = ("the chat template in '%s'"):format(path) }
  end
  return found
end

---Files of their own hold over tokenizer_config.json.
---@param found ms.TokenizerFiles
---@return ms.tokenizer.Templates
local function read(found)
  local own = {}
  for file, path in pairs(found) do
    local name = file == files.TEMPLATE and "default" or files.template_name(file)
    if name then
      own[name] = { source = core.read_file(path):gsub("^\u{FEFF}", ""), where = ("'%s'"):format(path) }
    end
  end
  for _, file in ipairs { "tokenizer_config.json", "chat_template.json" } do
    own = next(own) and own or listed(found[file], files.object(found[file]).chat_template)
  end
  return own
end

local known = setmetatable({}, { __mode = "k" })

---@param tokenizer { files: ms.TokenizerFiles }
---@return ms.tokenizer.Templates
function templates.of(tokenizer)
  known[tokenizer.files] = known[tokenizer.files] or read(tokenizer.files)
  return known[tokenizer.files]
end

---@param template ms.tokenizer.Template
---@return ms.jinja.Template? compiled
---@return string? problem
local function compile(template)
  if not (template.compiled or template.problem) then
    template.compiled, template.problem = require("moonshard.jinja").compile(template.source)
  end
  return template.compiled, template.problem and ("%s, %s"):format(template.where, template.problem)
end

---Raises unless the template of a file that the user named is one, and can be run.
---@param tokenizer { files: ms.TokenizerFiles }
function templates.verify(tokenizer)
  local template = templates.of(tokenizer).default
  local compiled, problem = compile(template)
  if not compiled then
    check.fail("%s", problem)
  elseif not template.source:find("messages", 1, true) or template.source:find '^%s*{%s*"' then
    check.fail("%s is not a chat template; give a Jinja file that loops over `messages`", template.where)
  end
end

---@class ms.tokenizer.Conversation the variables of a template, and the one that they are for
---@field template ms.tokenizer.Template
---@field variables table<string, any>

---@class ms.tokenizer.Origin the label of what a template writes of its input
---@field message integer its index, or 0 for tools and documents
---@field is_call? boolean it is part of a tool call
---@field is_name? boolean it says which tool a call is for, which a template may repeat in the tool's turn

local OTHER = { message = 0 }
local NAMING = { name = true, id = true, type = true }

---A role is the template's own word.
---@param key string
---@param origin? ms.tokenizer.Origin
---@param depth integer
---@return ms.tokenizer.Origin?
local function relabel(key, origin, depth)
  if depth == 1 and key == "role" or not origin then
    return nil
  elseif depth == 1 and key == "tool_calls" or origin.is_call and NAMING[key] then
    return { message = origin.message, is_call = true, is_name = NAMING[key] }
  end
  return origin
end

---@param message any
---@param index integer
---@return ms.jinja.Dict
local function import_message(message, index)
  if type(message) ~= "table" or type(message.role) ~= "string" then
    check.fail("message %d must be an object with a role and a content", index)
  end
  local dict = import(message, { message = index }, relabel)
  -- As in transformers, a null is no key at all, and templates find the reasoning under either of their names for it.
  for i = #dict.keys, 1, -1 do
    local key = dict.keys[i]
    if message[key] == json.null then
      dict.map[table.remove(dict.keys, i)] = nil
    end
  end
  local map = dict.map
  local reasoning = map.reasoning_content or map.thinking or map.reasoning
  for _, key in ipairs(reasoning and { "thinking", "reasoning_content" } or {}) do
    if map[key] == nil then
      dict.keys[#dict.keys + 1], map[key] = key, reasoning
    end
  end
  return dict
end

---@param tokenizer table an ms.Tokenizer, or its fields
---@param messages table[]
---@param options ms.ChatOptions
---@return ms.tokenizer.Conversation
function templates.prepare(tokenizer, messages, options)
  local all, variables = templates.of(tokenizer), {}
  local template = options.tools and all.tool_use or all.default
  if not template then
    check.fail "the tokenizer has no chat template; use an instruction-tuned model's, or give --chat-template FILE"
  elseif not messages[1] then
    check.fail "a conversation must be a list of at least one message"
  end
  for name, token in pairs(tokenizer.named or {}) do
    variables[name] = token
  end
  variables.tools, variables.documents = import(options.tools, OTHER), import(options.documents, OTHER)
  for name, value in pairs(options.variables or {}) do
    variables[check.argument("chat", "each name of variables", name, "string")] = import(value)
  end
  variables.messages = import(json.array())
  for i, message in ipairs(messages) do
    variables.messages[i] = import_message(message, i)
  end
  return { template = template, variables = variables }
end

---@param conversation ms.tokenizer.Conversation
---@param add_generation_prompt boolean
---@param count? integer only this many of the messages
---@return ms.jinja.Output? output whose labels are ms.tokenizer.Origin
---@return string? problem
function templates.render(conversation, add_generation_prompt, count)
  local compiled, problem = compile(conversation.template)
  if not compiled then
    return nil, problem
  end
  local variables = conversation.variables
  local messages = variables.messages
  variables.messages = count and table.move(messages, 1, count, 1, import(json.array())) or messages
  variables.add_generation_prompt = add_generation_prompt
  local output, fault = compiled:render(variables)
  variables.messages = messages
  return output, fault and ("%s, %s"):format(conversation.template.where, fault)
end

return templates
