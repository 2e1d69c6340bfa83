-- A conversation with a causal language model, through its chat template.
local check = require "moonshard.check"
local configs = require "moonshard.models.config"
local core = require "moonshard.core"
local generate = require "moonshard.models.generate"
local tables = require "moonshard.tables"

---@class ms.models.ChatOptions: ms.models.GenerateOptions
---@field system? string the first message
---@field variables? table<string, any> for the template, such as enable_thinking

---@class ms.Chat
---@field messages table[] those that the model still sees
---@field private trainer ms.Trainer
---@field private options table for `generate`
---@field private variables? table
---@field private memory ms.models.Memory
local Chat = { __name = "ms.Chat" }
Chat.__index = Chat

local OPTIONS = tables.merged(generate.OPTIONS, {
  system = { "string" },
  variables = { "table" },
  tokenizer = { "table", required = true },
  length = { "integer", 512, min = 0, max = 1 << 24 },
})

---Frees its key-value cache.
function Chat:close()
  self.memory:close()
end
Chat.__close = Chat.close

---Leaves out the oldest exchanges until there is room for an answer.
---@private
---@param text string
---@return table[] messages the last of which is the new one
---@return integer[] ids
function Chat:fit(text)
  local options, messages = self.options, tables.joined(self.messages)
  local oldest = messages[1] and messages[1].role == "system" and 2 or 1
  local room = options.context - math.min(options.length, options.context // 4)
  table.insert(messages, { role = "user", content = text })
  while true do
    local how = { add_generation_prompt = true, variables = self.variables, score_from = #messages + 1 }
    local ids = options.tokenizer:encode_chat(messages, how)
    if #ids <= room or #messages == oldest then
      return messages, ids
    end
    table.remove(messages, oldest)
    table.remove(messages, oldest)
  end
end

---Adds a message of the user's, and gives the answer. Every rank calls it with the same text. One that is too long
---for the model gets none, and leaves the conversation as it was.
---@param text string
---@return string? answer
---@return string? problem why there is none, or that it was cut short
function Chat:say(text)
  local messages, ids = self:fit(check.argument("say", "the text", text, "string"))
  local options, forgotten = tables.merged(self.options), #self.messages + 1 - #messages
  if #ids >= self.options.context then
    local message = "the message is %d tokens long with its template, but the model's context is %d; shorten it"
    return nil, message:format(#ids, self.options.context)
  elseif forgotten > 0 then
    local message = "the model's context is %d tokens, so the conversation drops its %d oldest messages"
    core.notice(message:format(self.options.context, forgotten))
  end
  options.length = math.min(options.length, options.context - #ids)
  local _, added = generate.resume(self.trainer, ids, options, self.memory)
  local answer = options.tokenizer:decode(added):gsub("^ ", "") -- a template that wants that space writes it again
  table.insert(messages, { role = "assistant", content = answer })
  self.messages, self.options.seed = messages, options.seed + 1
  local limit = options.length < self.options.length and "the context is full" or "--length allows no more"
  local problem = #added == options.length and ("the answer is cut at %d tokens: %s"):format(#added, limit) or nil
  return answer, problem
end

check.entries(Chat)

---Starts a conversation. Its options are those of `generate`, with `length` for each answer.
---@param trainer ms.Trainer
---@param given ms.models.ChatOptions
---@return ms.Chat
return function(trainer, given)
  local options = check.options("chat", given, OPTIONS)
  local config = configs.describe(check.argument("chat", "the trainer", trainer, "table").options.model)
  local self = { trainer = trainer, options = options, variables = options.variables, memory = generate.memory() }
  self.messages = { options.system and { role = "system", content = options.system } }
  options.context = options.context or config and config.context
  options.system, options.variables = nil, nil
  if config and (config.family == "bert" or config.family == "t5") then
    check.fail("chat: a %s model does not hold a conversation", config.family)
  elseif not options.context then
    check.fail "chat: give the option context, your model's maximum sequence length"
  end
  -- A template that is missing, or that refuses a system message, says so before anyone has typed.
  local first = { self.messages[1] }
  table.insert(first, { role = "user", content = "?" })
  options.tokenizer:chat(first, { add_generation_prompt = true, variables = self.variables })
  return setmetatable(self, Chat)
end
