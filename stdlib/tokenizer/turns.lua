-- The tokens of a conversation: which end a turn, and which are the assistant's.
local check = require "moonshard.check"
local read = require "moonshard.tokenizer.read"
local templates = require "moonshard.tokenizer.templates"

local turns = {}

---@alias ms.tokenizer.Stretch { first: integer, last: integer, label: ms.tokenizer.Origin } of bytes

---@param output ms.jinja.Output
---@return ms.tokenizer.Stretch[] given what came from the messages and the tools
---@return ms.tokenizer.Stretch[] generated the generation blocks
local function stretches(output)
  local given, generated, marks = {}, {}, output.marks
  for i = 1, #marks, 3 do
    local stretch = { first = marks[i], last = marks[i + 1], label = marks[i + 2] }
    table.insert(marks[i + 2] == "generation" and generated or given, stretch)
  end
  return given, generated
end

---@class ms.tokenizer.Encoded
---@field native any
---@field text string
---@field ids integer[]
---@field found integer[] the first byte, the last byte and the place among the ids of each special token in turn
---@field spelled? integer[]
local Encoded = {}
Encoded.__index = Encoded

---@param native any
---@param text string
---@param spelled? integer[] the first bytes of special tokens that are to be plain text
---@return ms.tokenizer.Encoded
local function encode(native, text, spelled)
  local ids, found = native:locate(text, spelled or {})
  return setmetatable({ native = native, text = text, ids = ids, found = found, spelled = spelled }, Encoded)
end

---@param native any
---@param ids integer[]
---@param first integer
---@param last integer
---@return integer length as the vocabulary spells them
local function spelled_length(native, ids, first, last)
  local length = 0
  for i = first, last do
    length = length + #(native:token(ids[i]) or "?")
  end
  return length
end

---Encodes the text again from the special token before a byte up to that byte, and sees how far the ids reach.
---@param byte integer
---@return integer count of the tokens that end at it or before
---@return boolean is_between whether no token holds both it and the next
function Encoded:count_to(byte)
  local found, low, high = self.found, 0, #self.found // 3
  while low < high do
    local middle = (low + high + 1) // 2
    if found[3 * middle - 2] <= byte then
      low = middle
    else
      high = middle - 1
    end
  end
  local start, before = found[3 * low - 2] or 1, (found[3 * low] or 1) - 1
  if low > 0 and byte < found[3 * low - 1] then
    return before, false
  end
  local spelled = {}
  for _, at in ipairs(self.spelled or {}) do
    spelled[#spelled + 1] = at >= start and at <= byte and at - start + 1 or nil
  end
  local part, same = self.native:locate(self.text:sub(start, byte), spelled), 0
  while same < #part and part[same + 1] == self.ids[before + same + 1] do
    same = same + 1
  end
  local count, left = before + same, spelled_length(self.native, part, same + 1, #part)
  while count < #self.ids and spelled_length(self.native, self.ids, count + 1, count + 1) <= left do
    count, left = count + 1, left - spelled_length(self.native, self.ids, count + 1, count + 1)
  end
  return count, left == 0
end

---@param byte integer
---@return integer place of the token that holds it
function Encoded:holder(byte)
  local count, is_between = self:count_to(byte)
  return math.min(#self.ids, is_between and count or count + 1)
end

---@param first integer
---@param last integer
---@return integer? place of the first special token among these
function Encoded:first_special(first, last)
  for place = first, last do
    if read.is_special(self.native, self.ids[place]) then
      return place
    end
  end
end

local QUESTION, ANSWER = { role = "user", content = "Why?" }, { role = "assistant", content = "So." }
local REASONED = { role = "assistant", content = "So.", reasoning_content = "Well." }

---@param tokenizer table an ms.Tokenizer, or its fields
---@param messages table[]
---@param add_generation_prompt boolean
---@return integer[][] specials the ids of those before the first message, and after each up to the next
local function probe(tokenizer, messages, add_generation_prompt)
  local output = templates.render(templates.prepare(tokenizer, messages, {}), add_generation_prompt)
  local specials, given, from = { [0] = {}, {}, {}, {} }, output and stretches(output) or {}, 1
  for i = 0, output and #given or -1 do ---@cast output -nil
    local label = given[i] and given[i].label.message or 0
    local between = output.text:sub(from, given[i + 1] and given[i + 1].first - 1 or -1)
    for _, id in ipairs(tokenizer.native:encode(between)) do
      table.insert(specials[label], read.is_special(tokenizer.native, id) and id or nil)
    end
    from = given[i + 1] and given[i + 1].last + 1
  end
  return specials
end

---The first special token that the template writes after an answer. It may write another, or only then any, when a turn
---follows. That one does not count if it also ends the reasoning before an answer.
---@param tokenizer table an ms.Tokenizer, or its fields
---@return integer[] ids
function turns.ends(tokenizer)
  if not templates.of(tokenizer).default then
    return {}
  end
  local last = probe(tokenizer, { QUESTION, ANSWER }, false)[2][1]
  local earlier = probe(tokenizer, { QUESTION, ANSWER, QUESTION }, true)[2][1]
  for _, id in ipairs(last and probe(tokenizer, { QUESTION, REASONED }, false)[2] or {}) do
    if id == earlier then
      return { last }
    end
  end
  return last and { last, earlier } or { earlier }
end

---The special tokens that start and end turns and texts.
---@param tokenizer ms.Tokenizer
---@return table<integer, boolean>
local function framing(tokenizer)
  local set = {}
  local lists = templates.of(tokenizer).default and probe(tokenizer, { QUESTION, ANSWER, QUESTION }, false) or {}
  -- After a question's end and the answer's start may come the marks of reasoning, which a content is free to spell.
  local header = table.move(lists[1] or {}, 1, #(lists[3] or {}) + 1, 1, {})
  for _, list in pairs { tokenizer.end_tokens, { tokenizer.bos }, header, lists[0], lists[2], lists[3] } do
    for _, id in ipairs(list) do
      set[id] = true
    end
  end
  return set
end

local framings = setmetatable({}, { __mode = "k" })

---A message cannot forge a turn: in it, the tokens that frame turns are plain text. Other special tokens keep their id.
---@param tokenizer ms.Tokenizer
---@param text string
---@param given ms.tokenizer.Stretch[]
---@return ms.tokenizer.Encoded
local function encode_guarded(tokenizer, text, given)
  framings[tokenizer] = framings[tokenizer] or framing(tokenizer)
  local encoded, spelled, i = encode(tokenizer.native, text), {}, 1
  local found = encoded.found
  for at = 1, #found, 3 do
    while given[i] and (given[i].last < found[at] or given[i].last < given[i].first) do
      i = i + 1
    end
    if given[i] and given[i].first <= found[at + 1] and framings[tokenizer][encoded.ids[found[at + 2]]] then
      spelled[#spelled + 1] = found[at]
    end
  end
  return spelled[1] and encode(tokenizer.native, text, spelled) or encoded
end

---What follows the earlier messages when the model is asked for an answer.
---@param conversation ms.tokenizer.Conversation
---@param index integer of the answer
---@return string?
local function prompt_for(conversation, index)
  local output = templates.render(conversation, true, index - 1)
  local given = output and stretches(output) or {}
  return output and output.text:sub(given[1] and given[#given].last + 1 or 1)
end

---@param text string
---@param from integer the byte after the message before
---@param first integer the first that came from the answer
---@param prompt string
---@return integer byte the first that the model would have to write itself
local function after_prompt(text, from, first, prompt)
  if text:sub(from, from + #prompt - 1) == prompt then
    return from + #prompt
  end
  local at = from
  while at < first and text:byte(at) == prompt:byte(at - from + 1) do
    at = at + 1
  end
  return utf8.offset(text, 0, at)
end

---@param encoded ms.tokenizer.Encoded
---@param is_end table<integer, boolean>
---@param answered integer the place of the answer's last token
---@param limit integer that of the last one before the next message
---@return integer? place of the token that ends the turn
local function turn_end(encoded, is_end, answered, limit)
  for place = answered + 1, limit do
    if is_end[encoded.ids[place]] then
      return place
    end
  end
  return encoded:first_special(answered + 1, limit)
end

---@class ms.tokenizer.Run the stretches of one message that follow each other
---@field message integer
---@field from integer the byte after the run before
---@field first integer
---@field last? integer nil if it only repeats the names of tools, as a tool's turn does
---@field has_call? boolean

---@param text string
---@param given ms.tokenizer.Stretch[]
---@return ms.tokenizer.Run[]
local function runs_of(text, given)
  local runs, named = {}, {}
  for i, stretch in ipairs(given) do
    local origin = stretch.label
    if i == 1 or runs[#runs].message ~= origin.message then
      runs[#runs + 1] = { message = origin.message, from = i > 1 and given[i - 1].last + 1 or 1, first = stretch.first }
    end
    local run, name = runs[#runs], origin.is_name and origin.message .. " " .. text:sub(stretch.first, stretch.last)
    if not named[name] then
      run.last, run.has_call = stretch.last, run.has_call or origin.is_call
    end
    if name then
      named[name] = true
    end
  end
  return runs
end

---Finds the answers by where their text went.
---@param tokenizer ms.Tokenizer
---@param conversation ms.tokenizer.Conversation
---@param encoded ms.tokenizer.Encoded
---@param given ms.tokenizer.Stretch[]
---@param wanted table<integer, boolean> the messages to score
---@param score fun(first: integer, last: integer)
local function score_tracked(tokenizer, conversation, encoded, given, wanted, score)
  local runs, is_end, prompts, seen, called = runs_of(encoded.text, given), {}, {}, {}, {}
  for _, id in ipairs(tokenizer.end_tokens) do
    is_end[id] = true
  end
  for i, run in ipairs(runs) do
    local index, first, following = run.message, run.first, runs[i + 1]
    if wanted[index] and run.last then
      if not seen[index] then -- answers that come after the same text share a prompt, so time stays linear
        local gap = encoded.text:sub(run.from, first - 1)
        prompts[gap] = prompts[gap] or prompt_for(conversation, index) or gap
        first = after_prompt(encoded.text, run.from, first, prompts[gap])
      end
      local answered = encoded:holder(run.last)
      local limit = following and encoded:count_to(following.first - 1) or #encoded.ids
      local stop = turn_end(encoded, is_end, answered, limit)
      if not stop and not following then -- or the model would never learn to stop
        table.insert(encoded.ids, tokenizer.end_of_turn or tokenizer.eod)
        stop = #encoded.ids
      end
      score(encoded:count_to(first - 1) + 1, stop or answered)
      seen[index], called[index] = true, called[index] or run.has_call
    end
  end
  for index, message in ipairs(conversation.variables.messages) do
    local calls = message.map.tool_calls
    if wanted[index] and not seen[index] then
      check.fail("%s leaves out message %d, an assistant message to train on", conversation.template.where, index)
    elseif wanted[index] and type(calls) == "table" and calls[1] and not called[index] then
      local problem = "%s leaves out the tool calls of message %d; give a --chat-template that writes them"
      check.fail(problem, conversation.template.where, index)
    end
  end
end

---@param encoded ms.tokenizer.Encoded
---@param given ms.tokenizer.Stretch[]
---@param generated ms.tokenizer.Stretch[]
---@param messages table[]
---@param from integer
---@param score fun(first: integer, last: integer)
local function score_tagged(encoded, given, generated, messages, from, score)
  local prompted = 0
  for _, stretch in ipairs(given) do
    local index = stretch.label.message
    local is_earlier = index > 0 and index < from and not stretch.label.is_name
    if is_earlier and (index == from - 1 or messages[index].role == "assistant") then
      prompted = stretch.last
    end
  end
  for _, block in ipairs(generated) do
    if block.first > prompted and block.first <= block.last then
      score(encoded:count_to(block.first - 1) + 1, encoded:holder(block.last))
    end
  end
end

---@param tokenizer ms.Tokenizer
---@param messages table[]
---@param options ms.ChatOptions
---@return integer[] ids
---@return boolean[] scored
function turns.encode(tokenizer, messages, options)
  local conversation = templates.prepare(tokenizer, messages, options)
  local output, problem = templates.render(conversation, options.add_generation_prompt)
  local given, generated = stretches(output or check.fail("%s", problem) --[[@as ms.jinja.Output]])
  local encoded, scored, wanted = encode_guarded(tokenizer, output.text, given), {}, {}
  local function score(first, last)
    for place = first, last do
      scored[place] = true
    end
  end
  for i = options.score_from, #messages do
    wanted[i] = messages[i].role == "assistant" or nil
  end
  if next(wanted) and conversation.template.compiled.has_generation then
    score_tagged(encoded, given, generated, messages, options.score_from, score)
  elseif next(wanted) then
    score_tracked(tokenizer, conversation, encoded, given, wanted, score)
  end
  if next(wanted) and not next(scored) then
    check.fail("%s leaves no assistant tokens to train on", conversation.template.where)
  end
  for place = 1, #encoded.ids do
    scored[place] = scored[place] or false
  end
  return encoded.ids, scored
end

return turns
