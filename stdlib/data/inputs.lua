-- From the paths of texts and records to what a corpus builder takes.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local formats = require "moonshard.data.formats"
local progress = require "moonshard.progress"
local records = require "moonshard.data.records"
local new_skipped = require "moonshard.data.skipped"

local inputs = {}

---@class ms.data.Input: ms.data.Format
---@field path string
---@field size? integer nil for a pipe
---@field reader? any holds what has been read of a pipe
---@field record? ms.data.Record its first good one
---@field first? string the same as JSON text
---@field faults? string[] of the bad records before it, if a pipe has lost them

---@class ms.data.Counts
---@field documents integer
---@field tokens integer
---@field scored? integer of those
---@field empty integer documents that were left out
---@field used integer a bit for each field that had text
---@field faults? string[] of the bad records that were left out

local MOST_VERIFIED_BYTES = 256 << 20
local LOG_SECONDS = 5

---An archive's checksum comes after its text, so damage first shows as a bad record or as bad text. When an error that
---names such a file closes this, the archive's own error takes its place.
---@param list ms.data.Input[]
---@param reader? any to close too
---@return table guard
local function damage_guard(list, reader)
  local function close(_, fault)
    local _ <close> = reader
    for _, input in ipairs(type(fault) == "string" and list or {}) do
      local is_archive = input.compression and input.compression ~= "Parquet"
      if input.size and is_archive and fault:find(input.path .. ":", 1, true) then
        local again <close> = core.open_text(input.path)
        again:skip(MOST_VERIFIED_BYTES)
      end
    end
  end
  return setmetatable({}, { __close = close })
end

---The next good record: its place, its JSON text and, if it is to stay unread, its fields.
---@param reader any
---@param input ms.data.Input
---@param skipped ms.data.Skipped
---@param peeks? boolean
---@return string? place
---@return string? text
---@return ms.data.Record?
local function next_good(reader, input, skipped, peeks)
  while true do
    local place, text, fields = reader:record(input, peeks)
    if place ~= false then
      return place, text, fields
    end
    skipped:add(text)
  end
end

---Streams a file's records: `for text, place, bytes in inputs.records(input, skipped) do`. The text is a JSON object,
---in which a table's cells are strings; `bytes` is how much of the file has been read. What is no object goes to
---`skipped`, and the loop's body reports the rest: `skipped:add(place .. ": " .. cause)`.
---@param input ms.data.Input whose format is one of records
---@param skipped ms.data.Skipped
---@return fun(): string?, string?, integer?
---@return nil
---@return nil
---@return table guard for the loop to close
function inputs.records(input, skipped)
  skipped:add_all(input.faults)
  local reader = input.reader or core.open_text(input.path)
  local function next_record()
    local place, text = next_good(reader, input, skipped)
    return text, place, reader:bytes()
  end
  return next_record, nil, nil, damage_guard({ input }, reader)
end

---@param path string
---@param wanted { format?: string, keys: string[], most_bad?: integer }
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
  local reader, head, compression = core.open_text(path)
  local _ <close> = size and reader
  local input = formats.of(path, head, wanted, compression) --[[@as ms.data.Input]]
  input.path, input.size, input.reader = path, size, not size and reader or nil
  if reads_record and input.format ~= "text" then
    local _ <close> = damage_guard { input }
    local skipped = new_skipped(wanted.most_bad)
    input.first, input.record = select(2, next_good(reader, input, skipped, true))
    input.faults = not size and skipped.faults or nil
  end
  return input
end

---@param paths string[] of files
---@param format? string as the user gave it
---@param keys? string[] likewise
---@param most_bad? integer records that may be skipped
---@return ms.data.Input[] list
---@return ms.data.Input? leader the first that has a record
function inputs.list(paths, format, keys, most_bad)
  local list, leader = {}, nil
  for i, path in ipairs(paths) do
    list[i] = describe(path, { format = format, keys = keys or {}, most_bad = most_bad }, not leader)
    leader = leader or list[i].record and list[i]
  end
  return list, leader
end

---Which fields are read. The first record says, unless it has no known shape and may be skipped for one that has.
---@param leader ms.data.Input is given that record
---@param most_bad? integer
---@param ... any as records.fields takes them after the input
---@return ms.data.Fields
function inputs.fields(leader, most_bad, ...)
  local is_known, fields = pcall(records.fields, leader, ...)
  if is_known then
    return fields
  elseif most_bad and leader.size then
    local reader <close>, skipped = core.open_text(leader.path), new_skipped(most_bad)
    for _ = 1, most_bad do
      next_good(reader, leader, skipped)
      leader.first, leader.record = select(2, next_good(reader, leader, skipped, true))
      if not leader.first then
        break
      end
      local is_found, found = pcall(records.fields, leader, ...)
      if is_found then
        return found
      end
    end
  end
  error(fields, 0)
end

---@param list ms.data.Input[]
---@return integer? bytes nil if one is a pipe
function inputs.size(list)
  local total = 0 ---@type integer?
  for _, input in ipairs(list) do
    total = total and input.size and total + input.size
  end
  return total
end

---Takes a builder of these files to its end, with a progress bar, or else a line for the log now and then.
---@param builder table from core.build_corpus
---@param list ms.data.Input[]
---@param options { name: string, most_bad?: integer, interval?: integer, after_step?: function } interval: documents
---between those lines
---@return ms.data.Counts
function inputs.tokenize(builder, list, options)
  local _ <close> = damage_guard(list)
  local skipped = new_skipped(options.most_bad)
  for _, input in ipairs(list) do
    skipped:add_all(input.faults)
  end
  local total, start, intervals = inputs.size(list), ms.time(), 0
  local task <close> = progress.start { title = "tokenizing", unit = "bytes", total = total, log_seconds = LOG_SECONDS }
  local now, faults
  repeat
    now, faults = builder:step()
    skipped:add_all(faults)
    local logs = task:update(now.bytes)
    if options.interval then
      logs, intervals = now.documents // options.interval > intervals, now.documents // options.interval
    end
    if logs and not now.done then
      local share = total and (" (%d%%)"):format(100 * now.bytes // math.max(total, now.bytes)) or ""
      local read, speed = core.bytes_text(now.bytes), core.bytes_text(now.bytes / (ms.time() - start))
      ms.notice(("read %s%s at %s/s: %d documents, %d tokens"):format(read, share, speed, now.documents, now.tokens))
    end
    if options.after_step then
      options.after_step()
    end
  until now.done
  if now.documents == 0 and skipped.faults[1] then
    check.fail("%s has no valid record; the first error is at %s", options.name, skipped.faults[1])
  elseif now.documents == 0 then
    check.fail("%s is empty, or has only empty texts", options.name)
  end
  now.faults = skipped.faults[1] and skipped.faults
  return now
end

---@param count integer
---@param first string
---@return string
local function some_files(count, first)
  return count == 1 and ("'%s'"):format(first) or ("'%s' and %s"):format(first, check.counted(count - 1, "more file"))
end

---Says in one line how some files were read, after a line for each record that was skipped.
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
  local noun = fields.kind or source.leader and "record" or "document"
  local empty = counts.empty > 0 and (" (and %d empty, skipped)"):format(counts.empty) or ""
  if counts.faults then
    empty = ("%s (and %d bad, skipped)"):format(empty, #counts.faults)
    local skipped = new_skipped(#counts.faults)
    skipped:add_all(counts.faults)
    skipped:print()
  end
  local scored = "the loss covers all tokens"
  if source.leader then
    scored = records.describe(fields, source.leader.record, counts.used)
  end
  if source.others and source.others[1] then
    scored = ("%s; ignored: %s"):format(scored, some_files(#source.others, source.others[1]))
  end
  local amount = check.counted(counts.documents, noun) .. empty .. ", " .. check.counted(counts.tokens, "token")
  amount = counts.scored and ("%s (%d in the loss)"):format(amount, counts.scored) or amount
  ms.notice(("read %s as %s%s: %s; %s"):format(source.name, table.concat(names, " and "), files, amount, scored))
end

return inputs
