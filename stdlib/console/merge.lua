-- Merges the ranks' output. What all of them write shows once, as soon as all have; the rest waits for a flush, and is
-- then grouped and labelled by rank. An item is a line or a printed text, after a letter for its stream.
local sorted = require "moonshard.sorted"

-- A capital is for text that is meant for the whole job. Values with a tensor in them become "v".
local STREAMS = { stdout = "o", print = "o", values = "o", stderr = "e", once = "O", notice = "E" }

---@class ms.console.Queue
---@field first integer
---@field last integer
---@field counts table<string, integer> of the items in it
---@field unfinished table<string, string> the start of a line, by stream
---@field [integer] string

---@class ms.console.Merge
---@field waiting integer items that are held back
---@field private size integer
---@field private write fun(to_stderr: boolean, text: string)
---@field private queues table<integer, ms.console.Queue> by rank
---@field private holders table<string, table<integer, boolean>> the ranks that have shown a tensor, by its checksum
---@field private failures table<integer, string> by rank
---@field private in_line boolean whether the output so far lacks its last newline
local Merge = {}
Merge.__index = Merge

---@param size integer ranks
---@param write fun(to_stderr: boolean, text: string)
---@return ms.console.Merge
function Merge.new(size, write)
  local self = { size = size, write = write, waiting = 0, queues = {}, holders = {}, failures = {}, in_line = false }
  for rank = 0, size - 1 do
    self.queues[rank] = { first = 1, last = 0, counts = {}, unfinished = {} }
  end
  return setmetatable(self, Merge)
end

---@param ranks integer[] ascending
---@return string label such as "[ranks 0-2, 5] "
local function label_of(ranks)
  local runs = {}
  for i, rank in ipairs(ranks) do
    if ranks[i - 1] ~= rank - 1 then
      runs[#runs + 1] = tostring(rank)
    elseif ranks[i + 1] ~= rank + 1 then
      runs[#runs] = runs[#runs] .. "-" .. rank
    end
  end
  return ("[rank%s %s] "):format(#ranks > 1 and "s" or "", table.concat(runs, ", "))
end

---@private
---@param item string
---@param label? string
function Merge:show(item, label)
  local stream, text = item:sub(1, 1), item:sub(2)
  if stream == "v" then
    text = text:gsub("%z(%x+)%z", function(checksum)
      return #sorted.keys(self.holders[checksum]) == self.size and "replicated" or "local"
    end)
  end
  if label then
    text = (self.in_line and "\n" or "") .. text:gsub("\n$", ""):gsub("\n", "\n" .. label):gsub("^", label) .. "\n"
  end
  self.write(stream:lower() == "e", text)
  self.in_line = text:sub(-1) ~= "\n"
end

---Shows each distinct list of items once.
---@private
---@param lists table<integer, string[]> by rank
function Merge:show_grouped(lists)
  local groups = {}
  for rank = 0, self.size - 1 do
    local key = table.concat(lists[rank] or {}, "\0")
    if key ~= "" and not groups[key] then
      groups[key] = {}
      groups[#groups + 1] = groups[key]
    end
    table.insert(groups[key] or {}, rank)
  end
  for _, ranks in ipairs(groups) do
    for _, item in ipairs(lists[ranks[1]]) do
      self:show(item, #ranks < self.size and label_of(ranks) or nil)
    end
  end
end

---@private
---@param queue ms.console.Queue
---@param item string
function Merge:push(queue, item)
  queue.last, self.waiting = queue.last + 1, self.waiting + 1
  queue[queue.last], queue.counts[item] = item, (queue.counts[item] or 0) + 1
end

---@private
---@param queue ms.console.Queue
---@return string item
function Merge:pop(queue)
  local item = queue[queue.first]
  queue.counts[item] = queue.counts[item] > 1 and queue.counts[item] - 1 or nil
  queue[queue.first], queue.first, self.waiting = nil, queue.first + 1, self.waiting - 1
  return item
end

---@private
---@param queue ms.console.Queue
function Merge:end_lines(queue)
  for _, stream in ipairs { "o", "e" } do
    if queue.unfinished[stream] then
      self:push(queue, stream .. queue.unfinished[stream])
      queue.unfinished[stream] = nil
    end
  end
end

---@private
---@param item string
---@param next_up? boolean whether it must be first in every queue
---@return boolean
function Merge:is_common(item, next_up)
  for rank = self.size - 1, 0, -1 do
    local queue = self.queues[rank]
    if not queue.counts[item] or next_up and queue[queue.first] ~= item then
      return false
    end
  end
  return true
end

---Shows what needs no label.
---@private
function Merge:advance()
  local lead = self.queues[0]
  while lead[lead.first] do
    local item = lead[lead.first]
    local once = item:find "^%u"
    if not once and not self:is_common(item, true) then
      return
    end
    for rank = 0, once and 0 or self.size - 1 do
      self:pop(self.queues[rank])
    end
    self:show(item)
  end
end

---@param kind string a message's, as in bindings/cli/wire.h
---@param text string
---@param rank integer
function Merge:add(kind, text, rank)
  local queue, stream = self.queues[rank], STREAMS[kind]
  if kind == "failure" then
    self.failures[rank] = text
  elseif kind == "stdout" or kind == "stderr" then
    text = (queue.unfinished[stream] or "") .. text
    local after = text:match "^.*\n()" or 1
    for line in text:sub(1, after - 1):gmatch "[^\n]*\n" do
      self:push(queue, stream .. line)
    end
    queue.unfinished[stream] = after <= #text and text:sub(after) or nil
  else
    for checksum in (kind == "values" and text or ""):gmatch "%z(%x+)%z" do
      stream, self.holders[checksum] = "v", self.holders[checksum] or {}
      self.holders[checksum][rank] = true
    end
    self:end_lines(queue)
    self:push(queue, (rank == 0 and stream or stream:lower()) .. text)
  end
  self:advance()
end

---Shows all that is held back. Between two items that every rank has, each rank's items stay together.
function Merge:flush()
  for rank = 0, self.size - 1 do
    self:end_lines(self.queues[rank])
  end
  self:advance()
  while self.waiting > 0 do
    local lists, common = {}, nil
    for rank = 0, self.size - 1 do
      local queue, list = self.queues[rank], {}
      while queue[queue.first] do
        local item = queue[queue.first]
        if item == common or not common and (item:find "^%u" or self:is_common(item)) then
          common = rank == 0 and item:find "^%l" and item or common
          break
        end
        list[#list + 1] = self:pop(queue)
      end
      lists[rank] = list
    end
    self:show_grouped(lists)
    self:advance()
  end
end

---Ends an entry's output with its errors. Those that only pass on another rank's are left out.
---@return boolean failed
function Merge:finish()
  self:flush()
  local lists, count, all_interrupted, first = {}, 0, true, nil
  for rank = 0, self.size - 1 do
    local text = self.failures[rank]
    if text and not text:find "rank %d+ has failed: " then
      lists[rank], first = { "e" .. text }, first or text
      all_interrupted = all_interrupted and text:find "interrupted\n" ~= nil
    end
    count = count + (text and 1 or 0)
  end
  if count > 0 and self.in_line then
    self:show "e\n"
  end
  if count == self.size and all_interrupted or count > 0 and not first then -- wherever it found each of them
    self:show("e" .. (first or select(2, next(self.failures))))
  else
    self:show_grouped(lists)
  end
  self.failures, self.holders = {}, {}
  return count > 0
end

---For a prompt, which starts a line of its own.
function Merge:end_line()
  if self.in_line then
    self:show "o\n"
  end
end

return Merge
