-- Continues a text with a causal language model, a token at a time.
local ms = require "moonshard.base"
local answering = require "moonshard.models.answering"
local check = require "moonshard.check"
local configs = require "moonshard.models.config"
local core = require "moonshard.core"
local random = require "moonshard.data.random"
local rotary = require "moonshard.rotary"
local sample = require "moonshard.models.sampling"
local tokenizers = require "moonshard.tokenizer"

local generate = {}

---@class ms.models.GenerateOptions
---@field tokenizer? ms.Tokenizer bytes by default
---@field length? integer the most tokens to add
---@field temperature? number 0 is greedy
---@field top_k? integer choose among this many tokens
---@field top_p? number and among the fewest whose probabilities come to this
---@field seed? integer
---@field stop? integer|integer[]|boolean the ids that end the text; the Trainer's and the tokenizer's by default
---@field context? integer the most positions that the model takes; a built-in model knows its own
---@field cache? boolean keep keys, values and state; by default for the built-in models that can
---@field stream? fun(text: string) gets each new piece of the text

local OPTIONS = {
  tokenizer = { "table" },
  length = { "integer", 200, min = 0, max = 1 << 24 },
  temperature = { "number", 0.8, min = 0, below = math.huge },
  top_k = { "integer", min = 1 },
  top_p = { "number", 1, above = 0, max = 1 },
  seed = { "integer", 0 },
  stop = { "integer|table|boolean", true },
  context = { "integer", min = 1 },
  cache = { "boolean" },
  stream = { "function" },
}
generate.OPTIONS = OPTIONS

-- Each shape is compiled once, so the model is fed only a few lengths.
local CHUNKS = { 64, 8, 1 }
local LOGITS = { "logits" }

---@param count integer
---@param most integer
---@return integer
local function rounded_up(count, most)
  local size = 16
  while size < count do
    size = 2 * size
  end
  return math.min(size, most)
end

---@param ids integer[]
---@param first integer
---@param count integer
---@return ms.Tensor tokens [1, count], padded with 0
local function row(ids, first, count)
  local tokens = {}
  for i = 1, count do
    tokens[i] = ids[first + i - 1] or 0
  end
  return ms.tensor({ tokens }, "int64")
end

---@alias ms.models.Reader fun(ids: integer[], first: integer): ms.Tensor the logits after ids[first], ..., ids[#ids]

---Runs the whole window each time. A causal model does not see the padding.
---@param trainer ms.Trainer
---@param context integer
---@return ms.models.Reader
local function rereader(trainer, context)
  return function(ids, first)
    local count = #ids - first + 1
    local tokens = row(ids, first, rounded_up(count, context))
    return trainer:predict({ tokens = tokens }, { outputs = LOGITS }).logits[1][count]
  end
end

---@class ms.models.Memory what one text leaves for the next, which saves running the start that they share
---@field cache? ms.History
---@field ids integer[] those that the cache holds
local Memory = {}
Memory.__index = Memory

function Memory:close()
  if self.cache then
    self.cache:close()
  end
  self.cache, self.ids = nil, {}
end
Memory.__close = Memory.close

---@return ms.models.Memory
function generate.memory()
  return setmetatable({ ids = {} }, Memory)
end

---Runs only the tokens that the cache lacks.
---@param trainer ms.Trainer
---@param memory ms.models.Memory
---@param capacity integer
---@param can_go_back boolean false if the model may carry a state
---@return ms.models.Reader
local function cached_reader(trainer, memory, capacity, can_go_back)
  local start, known = 0, 0
  return function(ids, first)
    if not memory.cache or memory.cache.capacity ~= capacity then
      memory:close()
      memory.cache, start = trainer:cache(capacity), 0
    end
    local cache = memory.cache --[[@as ms.History]]
    if first ~= start then
      known, start = 0, first
      while first + known < #ids and memory.ids[known + 1] == ids[first + known] do
        known = known + 1
      end
      if known == 0 or known < #memory.ids and not can_go_back then
        cache.carried:clear()
        known = 0
      end
      memory.ids = table.move(memory.ids, 1, known, 1, {})
    end
    local logits
    for _, size in ipairs(CHUNKS) do
      while first + known + size - 1 <= #ids do
        local positions = ms.arange(size, { start = known, dtype = "int64" }):reshape { 1, size }
        local batch = { tokens = row(ids, first + known, size), positions = positions }
        logits = trainer:predict(batch, { outputs = LOGITS, cache = cache }).logits[1][size]
        table.move(ids, first + known, first + known + size - 1, known + 1, memory.ids)
        known = known + size
      end
    end
    return logits
  end
end

---A prompt gets the start of the template, unless it has it. It is to go on, so it does not get the end.
---@param tokenizer ms.Tokenizer
---@param prompt string
---@return integer[]
local function encode_prompt(tokenizer, prompt)
  local ids, before = tokenizer:encode(prompt), tokenizer.before
  for i, id in ipairs(before) do
    if ids[i] ~= id then
      return table.move(ids, 1, #ids, #before + 1, table.move(before, 1, #before, 1, {}))
    end
  end
  return ids
end

---@param stop integer|integer[]|boolean
---@param trainer ms.Trainer
---@param tokenizer ms.Tokenizer
---@return table<integer, boolean>
local function stop_set(stop, trainer, tokenizer)
  local lists, set = { type(stop) == "table" and stop or { stop or nil } }, {}
  if stop == true then
    lists = { tokenizer.end_tokens, trainer.end_tokens }
  end
  for _, list in ipairs(lists) do
    for _, id in ipairs(list) do
      set[check.argument("generate", "each id of stop", id, { "integer", min = 0 })] = true
    end
  end
  return set
end

---@param text string
---@return boolean
local function ends_inside_a_character(text)
  local last = text:match "[\192-\255][\128-\191]*$"
  return last ~= nil and (last == "\u{FFFD}" or not utf8.len(last))
end

---Turns ids into text as they come. Each piece is decoded behind the one before, since a tokenizer may drop the space
---that starts a text, and waits until its last character is whole.
---@param tokenizer ms.Tokenizer
---@param ids integer[] the prompt, which will grow
---@param emit fun(piece: string)
---@return fun(is_final: boolean) catch_up
local function decoder(tokenizer, ids, emit)
  local from, done = 1, #ids -- the piece before
  local function decode(first, last)
    return tokenizer:decode(table.move(ids, first, last, 1, {}))
  end
  return function(is_final)
    local before, both = decode(from, done), decode(from, #ids)
    local piece = both:sub(1, #before) == before and both:sub(#before + 1) or decode(done + 1, #ids)
    if piece ~= "" and (is_final or not ends_inside_a_character(piece)) then
      from, done = done + 1, #ids
      emit(piece)
    end
  end
end

---@param ids integer[] of a prompt
---@param tokenizer table that gave them
---@param vocabulary integer the model's
local function check_fit(ids, tokenizer, vocabulary)
  for _, id in ipairs(ids) do
    if id >= vocabulary then
      local message = "generate: the prompt has token id %d, from a tokenizer with %d tokens, but the model's "
        .. "vocabulary has only %d; give the tokenizer that it was trained with"
      check.fail(message, id, tokenizer.size, vocabulary)
    end
  end
end

---@param trainer ms.Trainer
---@param prompt string|integer[]
---@param given? ms.models.GenerateOptions
---@param memory ms.models.Memory
---@return string text
---@return integer[] ids
function generate.resume(trainer, prompt, given, memory)
  local options = check.options("generate", given, OPTIONS)
  local config = configs.describe(check.argument("generate", "the trainer", trainer, "table").options.model)
  local tokenizer, context = options.tokenizer or tokenizers.bytes(), options.context or config and config.context
  check.argument("generate", "the prompt", prompt, "string|table")
  local family = config and config.family
  local encode = family == "t5" and tokenizer.encode or encode_prompt
  local ids = type(prompt) == "string" and encode(tokenizer, prompt)
    or table.move(prompt --[[@as integer[] ]], 1, #prompt, 1, {})
  ids[1] = ids[1] or tokenizer.bos or tokenizer.eod
  context = context or (family == "rnn" or family == "t5") and #ids + options.length or nil
  if family == "bert" or config and config.task then
    local what = config and config.task and "classifier" or "bert model"
    check.fail("generate: a %s does not continue a text; use trainer:predict", what)
  elseif not ids[1] then
    check.fail 'generate: the prompt is empty; give at least one token, such as "\\n"'
  elseif not context then
    check.fail "generate: give the option context, your model's maximum sequence length"
  end
  ---@cast context integer
  if config and type(prompt) == "string" then
    check_fit(ids, tokenizer, config.vocabulary)
  end
  local stops = stop_set(options.stop, trainer, tokenizer)
  local cached = options.cache or options.cache == nil and config ~= nil and family ~= "xl"
  -- LongRoPE uses other frequencies once a text is long, so that text is read again from its start.
  local most = math.min(#ids + options.length, context)
  local short = math.min(config and rotary.short_context(config.rope_scaling) or context, context)
  local function reader(limit)
    return cached and cached_reader(trainer, memory, rounded_up(most, limit), family ~= nil and family ~= "rnn")
      or rereader(trainer, limit)
  end
  local read, read_long, size = reader(short), reader(context), tokenizer.size
  if config and family == "t5" then -- its answer is a text of its own
    local _, eos = answering.markers(config, tokenizer)
    options.length, size = math.min(options.length, context), math.max(size, eos + 1)
    memory.cache = cached and trainer:cache(rounded_up(options.length, config.context or math.maxinteger)) or nil
    read, ids = answering.reader(trainer, config, ids, tokenizer, memory.cache), {}
    stops[eos] = stops[eos] or options.stop == true
  end

  local prompted, first, pieces = #ids, math.max(1, #ids - context + 1), {}
  if first > 1 then
    core.notice(("generate: the model sees only the last %d of the prompt's %d tokens"):format(context, prompted))
  end
  local catch_up = decoder(tokenizer, ids, function(piece)
    pieces[#pieces + 1] = piece
    if options.stream then
      options.stream(piece)
    end
  end)
  for i = 1, options.length do
    first = #ids - first < context and first or #ids - context // 2
    local logits = (#ids - first < short and read or read_long)(ids, first)
    logits = logits:rows(1, math.min(size, logits:numel())) -- a padded vocabulary has ids without a text
    local id = sample(logits, options, random.uniform(options.seed, i))
    if stops[id] or id >= tokenizer.size then
      break
    end
    ids[#ids + 1] = id
    catch_up(false)
  end
  catch_up(true)
  return table.concat(pieces), table.move(ids, prompted + 1, #ids, 1, {})
end

---Continues a prompt with a causal model that maps `tokens` to `logits`. Every rank calls it and gets the same result.
---When the context is full, the older half of it is forgotten. A T5 answers the prompt.
---@param trainer ms.Trainer
---@param prompt string|integer[] a text, or ids
---@param given? ms.models.GenerateOptions
---@return string text without the prompt
---@return integer[] ids likewise
function generate.run(trainer, prompt, given)
  local memory <close> = generate.memory()
  return generate.resume(trainer, prompt, given, memory)
end

return generate
