-- Settles the end tokens, for training, export and generation alike: the one that training writes, and all that stop a
-- text. A flag, a save, the tokenizer and the model's settings may each name some.
local check = require "moonshard.check"
local core = require "moonshard.core"
local files = require "moonshard.tokenizer.files"
local json = require "moonshard.json"
local paths = require "moonshard.paths"
local read = require "moonshard.tokenizer.read"
local sorted = require "moonshard.sorted"
local turns = require "moonshard.tokenizer.turns"

local ends = {}

---@class ms.tokenizer.Claims
---@field typed? integer
---@field trained? integer[] a save's or a Trainer's, which hold over all files
---@field listed? integer[] eos_token_id
---@field listed_in? string the file that has it

---@alias ms.tokenizer.Owner { files: ms.TokenizerFiles, end_tokens: integer[]? }

-- For a tokenizer that nothing names an end for.
local USUAL = { "<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>", "[SEP]" }

---@param path? string
---@return integer[]?
local function listed_in(path)
  local ids = files.object(path).eos_token_id
  if not ids or ids == json.null then
    return nil
  end
  local list = type(ids) == "table" and ids or { ids }
  for key, id in pairs(list) do
    if not math.type(key) or math.type(id) ~= "integer" then
      check.fail("'%s': eos_token_id must be an id or a list of ids, not %s", path, json.encode(ids))
    end
  end
  return list[1] and list
end

---What a model's files, and its record of training, say.
---@param source ms.tokenizer.Owner
---@return ms.tokenizer.Claims
function ends.of_source(source)
  local path = source.files["generation_config.json"]
  local listed = listed_in(path)
  if not listed then
    path = files.model_config(source.files)
    listed = listed_in(path)
  end
  return { trained = source.end_tokens, listed = listed, listed_in = path }
end

---What the folder of a tokenizer says, which may be a save's.
---@param tokenizer { files: ms.TokenizerFiles }
---@return ms.tokenizer.Claims
function ends.of_tokenizer(tokenizer)
  local claims, folder = ends.of_source { files = tokenizer.files }, files.folder(tokenizer.files)
  if folder and core.stat(folder .. paths.MANIFEST) then
    local manifest = json.read(folder .. paths.MANIFEST)
    local trainers = type(manifest) == "table" and manifest.trainers
    for _, state in sorted.pairs(type(trainers) == "table" and trainers or {}) do
      claims.trained = claims.trained or type(state) == "table" and state.end_tokens or nil
    end
  end
  return claims
end

---For a tokenizer that takes the place of a model's own. The model's ids hold if they are the same tokens in both.
---@param tokenizer ms.Tokenizer
---@param source ms.tokenizer.Owner
---@return ms.tokenizer.Claims
---@return boolean agrees whether they are
function ends.of_replacement(tokenizer, source)
  local claims, own = ends.of_source(source), ends.of_tokenizer(tokenizer)
  local old = read.if_possible(source.files)
  local ids = claims.trained or claims.listed or {}
  for _, id in ipairs(ids) do
    local token = tokenizer:token(id)
    if old and token ~= old.native:token(id) or not old and not token then
      return own, false
    end
  end
  if not ids[1] then
    return own, true
  end
  if old and tokenizer.eos and tokenizer.eos.id ~= (old.eos and old.eos.id or ids[1]) then
    claims.trained, claims.listed = nil, ids -- it names another end, which holds over the save's
  end
  return claims, true
end

---The ids that the files name, the one to write first.
---@param tokenizer table
---@param claims ms.tokenizer.Claims
---@return integer[] ids
---@return string? problem with the one to write
local function from_files(tokenizer, claims)
  local native, eos, listed, ids = tokenizer.native, tokenizer.eos, claims.listed or {}, {}
  if not next(tokenizer.files) then -- files of tokens may hold any ids
    return listed
  end
  -- An ordinary token cannot be the tokenizer's eos_token without changing how text is cut, so an export leads with it.
  local leads = listed[2] and native:token(listed[1]) and not read.is_special(native, listed[1])
  ids[1] = leads and listed[1] or nil
  ids[#ids + 1] = eos and eos.id
  for _, id in ipairs(listed) do
    ids[#ids + 1] = native:token(id) and id
  end
  if eos and not eos.id and not leads then
    local path = tokenizer.files[files.vocabulary(tokenizer.files)]
    return ids, ("the tokenizer's eos_token '%s' is not in '%s'"):format(eos.token, path)
  elseif listed[1] and not ids[1] then
    local message = "the eos_token_id of '%s' is %d, but the tokenizer's ids are 0 to %d"
    return { read.first_special(native, USUAL) }, message:format(claims.listed_in, listed[1], tokenizer.size - 1)
  end
  ids[1] = ids[1] or read.first_special(native, USUAL)
  return ids
end

---Sets `eod`, `end_of_turn`, `end_tokens` and `bad_eod`.
---@param tokenizer table an ms.Tokenizer, or its fields
---@param claims ms.tokenizer.Claims
function ends.settle(tokenizer, claims)
  local ids, problem = claims.trained, nil
  if not ids then
    ids, problem = from_files(tokenizer, claims)
  end
  local list, seen = { claims.typed }, { [claims.typed or false] = true }
  for _, id in ipairs(ids) do
    if not seen[id] and id >= 0 then
      list[#list + 1], seen[id] = id, true
    end
  end
  tokenizer.end_tokens, tokenizer.bad_eod, tokenizer.eod = list, nil, claims.typed
  if not claims.typed and problem then
    tokenizer.bad_eod = problem
  elseif not claims.typed and list[1] and tokenizer.native:token(list[1]) then
    tokenizer.eod = list[1]
  end
  local of_turns = turns.ends(tokenizer)
  tokenizer.claims, tokenizer.end_of_turn = claims, of_turns[1]
  for _, id in ipairs(of_turns) do
    list[#list + 1] = not seen[id] and id or nil
  end
end

---Raises if the tokenizer's files name an EOS token that it lacks.
---@param tokenizer ms.Tokenizer
---@param user string what needs the token
function ends.check(tokenizer, user)
  if tokenizer.bad_eod then
    check.fail("%s needs an EOS token, but %s; fix that, or give --eod-id", user, tokenizer.bad_eod)
  end
end

return ends
