-- What tokenizer_config.json and special_tokens_map.json say, as transformers merges them.
local check = require "moonshard.check"
local components = require "moonshard.tokenizer.components"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"
local sorted = require "moonshard.sorted"

local settings = {}

---@class ms.tokenizer.Settings
---@field values table without nulls, and with each NAME_token as a string
---@field tokens table[] the special ones, in the order in which new ones get their ids
---@field is_special table<string, boolean>
---@field is_named table<string, boolean> those that are some NAME_token

-- In the order in which new ones get their ids.
local NAMES = { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }

---The keys of both files. The second is the older form, and counts only beside the older form of the first.
---@param found ms.TokenizerFiles
---@return table
function settings.read(found)
  local given = files.object(found["tokenizer_config.json"])
  local extras = given.extra_special_tokens
  if type(extras) ~= "table" or not next(extras) then
    given.extra_special_tokens = given.additional_special_tokens or extras
  end
  local older = not given.added_tokens_decoder and found["special_tokens_map.json"] or nil
  for key, value in pairs(files.object(older)) do
    given[key] = value
  end
  if found["tokenizer.json"] then -- whose template holds
    given.add_bos_token, given.add_eos_token = nil, nil
  end
  return given
end

---@param value any
---@return table? token
local function as_token(value)
  if type(value) == "string" then
    value = { content = value }
  end
  return type(value) == "table" and type(value.content) == "string" and value.content ~= "" and value or nil
end
settings.as_token = as_token

---@param tokens table[] as a tokenizer.json lists them. Of two with one id, the later holds
---@return table added_tokens_decoder
function settings.decoder(tokens)
  local listed = {}
  for _, token in ipairs(tokens) do
    local entry = { content = token.content }
    for _, flag in ipairs(components.TOKEN_FLAGS) do
      entry[flag] = token[flag] == true
    end
    listed[tostring(token.id)] = entry
  end
  return listed
end

local SWITCHES = [[add_bos_token add_eos_token add_prefix_space do_lower_case legacy split_special_tokens strip_accents
  tokenize_chinese_chars]]

---@param given table from settings.read
---@param defaults table
---@param class? ms.tokenizer.Class
---@param where? string the file, for errors
---@return ms.tokenizer.Settings
function settings.complete(given, defaults, class, where)
  local values, self = {}, { tokens = {}, is_special = {}, is_named = {} }
  for _, layer in ipairs { defaults, given } do
    for key, value in pairs(layer) do
      values[key] = value
      if value == json.null then
        values[key] = nil
      end
    end
  end
  for key in SWITCHES:gmatch "%S+" do
    if values[key] ~= nil and type(values[key]) ~= "boolean" then
      check.fail("'%s': %s must be true or false, not %s", where, key, json.encode(values[key]))
    end
  end

  local function add(value, is_named)
    local token = as_token(value)
    if token then
      self.tokens[#self.tokens + 1], self.is_special[token.content] = token, true
      self.is_named[token.content] = self.is_named[token.content] or is_named
    end
    return token and token.content
  end
  local is_usual = {}
  for _, key in ipairs(NAMES) do
    if values[key] and values[key] ~= "" and not as_token(values[key]) then
      check.fail("'%s': %s must be a string, not %s", where, key, json.encode(values[key]))
    end
    values[key], is_usual[key] = add(values[key], true), true
  end
  for key, value in sorted.pairs(values) do
    if key:find "_token$" and not is_usual[key] then
      add(value, true)
    end
  end
  local extras = values.extra_special_tokens or values.additional_special_tokens
  extras = extras or class and class.extras and class.extras(values)
  for key, value in sorted.pairs(type(extras) == "table" and extras or {}) do
    add(value, type(key) == "string")
  end
  self.values = values
  return self
end

return settings
