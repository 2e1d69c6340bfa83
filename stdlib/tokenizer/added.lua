-- The tokens that a folder adds to its vocabulary, from all the files that may list them, as transformers merges them.
local check = require "moonshard.check"
local components = require "moonshard.tokenizer.components"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"
local sorted = require "moonshard.sorted"

---@class ms.tokenizer.Added
---@field list table[] for a tokenizer.json
---@field private places table<string, integer> in the list
---@field private ids table<string, integer> of all tokens
---@field private next_id integer
local Added = {}
Added.__index = Added

---@param vocab any a model's: ids by token, or a list of tokens with their scores
---@return ms.tokenizer.Added
function Added.new(vocab)
  local self = setmetatable({ list = json.array(), places = {}, ids = {}, next_id = 0 }, Added)
  for token, id in next, type(vocab) == "table" and vocab or {} do
    if math.type(token) and type(id) == "table" then
      token, id = id[1], token - 1
    end
    if type(token) == "string" and math.type(id) == "integer" then
      self.ids[token], self.next_id = id, math.max(self.next_id, id + 1)
    end
  end
  return self
end

---@param content? string
---@return integer?
function Added:id(content)
  return self.ids[content]
end

---Adds a token, or replaces its flags.
---@param token table
---@param id? integer for a new one; the next by default
function Added:put(token, id)
  local content, entry = token.content, {}
  if content == "" then
    return
  end
  for _, flag in ipairs(components.TOKEN_FLAGS) do
    entry[flag] = token[flag]
  end
  local place = self.places[content] or #self.list + 1
  if entry.normalized == nil then
    entry.normalized = entry.special ~= true
  end
  entry.special = (self.list[place] or {}).special or entry.special
  entry.content, entry.id = content, self.ids[content] or id or self.next_id
  self.list[place], self.places[content] = entry, place
  self.ids[content], self.next_id = entry.id, math.max(self.next_id, entry.id + 1)
end

---Adds the settings' special tokens. One that is listed already stays as it is.
---@param tokens table[]
---@param plainly? boolean all lose their other flags, even so
function Added:put_special(tokens, plainly)
  local listed = #self.list
  for _, token in ipairs(tokens) do
    if plainly then
      self:put { content = token.content, special = true }
    elseif (self.places[token.content] or math.huge) > listed then
      token.special = true
      self:put(token)
    end
  end
end

---@param path string
---@param id any
---@param token any
---@return integer
local function checked_id(path, id, token)
  if type(token) ~= "table" or type(token.content) ~= "string" then
    check.fail("'%s': the added token %s has no content", path, id)
  end
  return math.tointeger(id) or error(check.fail("'%s': the id of '%s' must be an integer", path, token.content))
end

---Adds what tokenizer_config.json lists; or without that list, what added_tokens.json and tokenizer.json do.
---@param found ms.TokenizerFiles
---@param settings ms.tokenizer.Settings
---@param own any tokenizer.json's list
---@param keep_own boolean whether that list holds in any case, with its ids
function Added:put_listed(found, settings, own, keep_own)
  local by_id, decoder = {}, settings.values.added_tokens_decoder
  for id, token in sorted.pairs(type(decoder) == "table" and decoder or {}) do
    by_id[checked_id(found["tokenizer_config.json"], id, token)] = token
  end
  for content, id in sorted.pairs(not decoder and files.object(found["added_tokens.json"]) or {}) do
    local token = { content = content, special = settings.is_special[content] }
    by_id[checked_id(found["added_tokens.json"], id, token)] = token
  end
  if own ~= nil and type(own) ~= "table" then
    check.fail("'%s': added_tokens must be a list", found["tokenizer.json"])
  end
  for i, token in ipairs(own or {}) do
    local id = checked_id(found["tokenizer.json"], type(token) == "table" and token.id or i, token)
    if keep_own then
      self:put(token, id)
    end
    if not decoder then
      by_id[id] = token
    end
  end
  for _, token in sorted.pairs(by_id) do
    token.special = settings.is_named[token.content] or token.special
    self:put(token)
  end
end

return Added
