-- Fill-in-the-middle (Bavarian et al., 2022): a text's middle is moved behind its end, so a causal model learns to
-- write between the two.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local corpora = require "moonshard.data.corpus"
local extend = require("moonshard.data.lists").extend
local random = require "moonshard.data.random"

---@class ms.data.InfillOptions
---@field tokenizer ms.Tokenizer which has the three markers
---@field rate number the share of the texts that is reordered
---@field spm_rate? number the share of those that have their suffix first
---@field seed? integer
---@field eod? integer the tokenizer's by default

local OPTIONS = {
  tokenizer = { "table", required = true },
  rate = { "number", min = 0, max = 1, required = true },
  spm_rate = { "number", 0.5, min = 0, max = 1 },
  seed = { "integer", 0 },
  eod = { "integer", min = 0 },
}

local FINE = 1 << 53 -- draws below this stand for numbers below 1

---@param tokenizer ms.Tokenizer
---@param role string
---@return integer? id of Yuan's, StarCoder's or Qwen's spelling
local function marker(tokenizer, role)
  local name = "fim_" .. role
  return tokenizer:id(("<%s>"):format(name:upper()))
    or tokenizer:id(("<%s>"):format(name))
    or tokenizer:id(("<|%s|>"):format(name))
end

---Cuts between any two characters, so that the model also sees words that are broken off.
---@param tokenizer ms.Tokenizer
---@param ids integer[]
---@param draw fun(count: integer): integer
---@return integer[] prefix
---@return integer[] middle
---@return integer[] suffix
local function cut(tokenizer, ids, draw)
  local text = tokenizer:decode(ids)
  local places = utf8.len(text) + 1
  local a, b = utf8.offset(text, draw(places) + 1), utf8.offset(text, draw(places) + 1)
  a, b = math.min(a, b), math.max(a, b)
  return tokenizer:encode(text:sub(1, a - 1)), tokenizer:encode(text:sub(a, b - 1)), tokenizer:encode(text:sub(b))
end

---A corpus for ms.data.samples. In each window that is read, each document's part is reordered by chance, and the whole
---is then cut or padded to its former length. The choices depend on the seed and the window's place alone.
---@param source ms.data.Corpus
---@param given ms.data.InfillOptions
---@return ms.data.Corpus
return function(source, given)
  corpora.check("data.infilled", source)
  local o, marks = check.options("data.infilled", given, OPTIONS), {}
  local tokenizer, eod = o.tokenizer, o.eod or o.tokenizer.eod
  if source.pairs then
    check.fail("fill-in-the-middle needs plain text, but %s holds prompts or chats; leave out --fim-rate", source.name)
  end
  for role in ("prefix suffix middle"):gmatch "%S+" do
    local message = "fill-in-the-middle needs the token <FIM_%s>, <fim_%s> or <|fim_%s|>; give a tokenizer that has it"
    marks[role] = { marker(tokenizer, role) or check.fail(message, role:upper(), role, role) }
  end
  local pad = marker(tokenizer, "pad") or tokenizer:id "<pad>" or eod or 0

  local function add(window, ids, draw)
    if #ids == 0 or draw(FINE) >= o.rate * FINE then
      return extend(window, ids)
    end
    local prefix, middle, suffix = cut(tokenizer, ids, draw)
    if draw(FINE) < o.spm_rate * FINE then
      return extend(window, marks.prefix, marks.suffix, suffix, marks.middle, prefix, middle)
    end
    extend(window, marks.prefix, prefix, marks.suffix, suffix, marks.middle, middle)
  end

  local function read(offset, count, checked)
    local window, part, draw = {}, {}, random.drawer(o.seed, offset)
    for _, id in ipairs(corpora.decode(source, source.read(offset, count, checked), count):totable()) do
      if id == eod then
        add(window, part, draw)
        window[#window + 1], part = eod, {}
      else
        part[#part + 1] = id
      end
    end
    add(window, part, draw)
    for i = #window + 1, count do
      window[i] = pad
    end
    return ms.tensor(table.move(window, 1, count, 1, {}), "int32"):bytes()
  end
  return { name = source.name, size = source.size, stored = "int32", read = read }
end
