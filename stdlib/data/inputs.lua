-- From the paths of texts and records to what a corpus builder takes.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local formats = require "moonshard.data.formats"
local records = require "moonshard.data.records"

local inputs = {}

---@class ms.data.Input: ms.data.Format
---@field path string
---@field size? integer nil for a pipe
---@field reader? any holds what has been read of a pipe
---@field record? ms.data.Record its first

---@class ms.data.Counts
---@field documents integer
---@field tokens integer
---@field empty integer documents that were left out
---@field used integer a bit for each field that had text

---@param path string
---@param wanted { format?: string, keys: string[] }
---@param reads_record boolean
---@return ms.data.Input
local function describe(path, wanted, reads_record)
  local about = core.stat(path)
  if not about then
    check.fail("cannot read '%s': No such file or directory; give the path of a file or a folder", path)
  end
  local size = about.kind == "file" and about.size or nil
  if wanted.format == "bytes" then
    return { path = path, format = "bytes", size = size }
  end
  local reader, head = core.open_text(path)
  local _ <close> = size and reader
  local input = formats.of(path, head, wanted) --[[@as ms.data.Input]]
  input.path, input.size, input.reader = path, size, not size and reader or nil
  input.record = reads_record and input.format ~= "text" and reader:first_record(input) or nil
  return input
end

---@param paths string[] of files
---@param format? string as the user gave it
---@param keys? string[] likewise
---@return ms.data.Input[] list
---@return ms.data.Input? leader the first that has a record
function inputs.list(paths, format, keys)
  local list, leader = {}, nil
  for i, path in ipairs(paths) do
    list[i] = describe(path, { format = format, keys = keys or {} }, not leader)
    leader = leader or list[i].record and list[i]
  end
  return list, leader
end

---Takes a builder of these files to its end, with a line of progress now and then.
---@param builder table from core.build_corpus
---@param list ms.data.Input[]
---@param options { name: string, interval?: integer, after_step?: function } interval: documents between those lines
---@return ms.data.Counts
function inputs.tokenize(builder, list, options)
  local total = 0 ---@type integer?
  for _, input in ipairs(list) do
    total = total and input.size and total + input.size
  end
  local start, told = ms.time(), 0
  local now
  repeat
    now = builder:step()
    local seconds = ms.time() - start
    local mark = options.interval and now.documents // options.interval or seconds // 5
    if mark > told and not now.done then
      local share = total and (" (%d%%)"):format(100 * now.bytes // math.max(total, now.bytes)) or ""
      local read, speed = core.bytes_text(now.bytes), core.bytes_text(now.bytes / seconds)
      ms.notice(("read %s%s at %s/s: %d documents, %d tokens"):format(read, share, speed, now.documents, now.tokens))
      told = mark
    end
    if options.after_step then
      options.after_step()
    end
  until now.done
  if now.documents == 0 then
    check.fail("%s is empty, or all its texts are; give some text", options.name)
  end
  return now
end

---@param count integer
---@param noun string
---@return string
function inputs.counted(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or "s")
end

---@param count integer
---@param first string
---@return string
local function some_files(count, first)
  return count == 1 and ("'%s'"):format(first) or ("'%s' and %s"):format(first, inputs.counted(count - 1, "more file"))
end

---Says in one line how some files were read.
---@param source { name: string, list: ms.data.Input[], leader?: ms.data.Input, others?: string[] }
---@param fields ms.data.Fields
---@param counts ms.data.Counts
function inputs.report(source, fields, counts)
  local names = {}
  for _, input in ipairs(source.list) do
    local name = formats.name(input)
    names[#names + 1], names[name] = not names[name] and name or nil, true
  end
  local files = source.others and ", from " .. some_files(#source.list, source.list[1].path) or ""
  local noun = source.leader and "record" or "document"
  if fields[2] then
    noun = "pair"
  end
  local empty = counts.empty > 0 and (" (and %d empty, left out)"):format(counts.empty) or ""
  local scored = source.leader and records.describe(fields, source.leader.record, counts.used) or "all is scored"
  if source.others and source.others[1] then
    scored = ("%s; left out: %s"):format(scored, some_files(#source.others, source.others[1]))
  end
  local amount = inputs.counted(counts.documents, noun) .. empty .. ", " .. inputs.counted(counts.tokens, "token")
  ms.notice(("read %s as %s%s: %s; %s"):format(source.name, table.concat(names, " and "), files, amount, scored))
end

return inputs
