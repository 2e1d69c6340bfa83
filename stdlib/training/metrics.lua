-- Where a run records its numbers: a file of JSON lines, and TensorBoard's events.
local check = require "moonshard.check"
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local json = require "moonshard.json"
local ms = require "moonshard.base"
local paths = require "moonshard.paths"
local tensorboard = require "moonshard.tensorboard"

local START, FIRST_FIELDS = '{"step": ', '^{"step": (%d+), "[%a_]*loss": '

---@param path string that exists, such as "metrics.jsonl"
---@return string unused the first of "metrics.1.jsonl", "metrics.2.jsonl" and so on
local function numbered(path)
  local stem, extension = path:match "^(.*[^/])(%.[^./]*)$"
  local number, name = 0, path
  while core.stat(name) do
    number = number + 1
    name = ("%s.%d%s"):format(stem or path, number, extension or "")
  end
  return name
end

---Moves the lines after so many bytes to a file of their own. Nothing says whose they are, so none is dropped.
---@param path string
---@param file file*
---@param bytes integer
---@param step integer the last that stays
local function move_aside(path, file, bytes, step)
  local real = folder.canonical(path) -- so that a link stays one
  local aside = numbered(real)
  if bytes == 0 then -- a job that is still writing them follows the file
    core.rename(real, aside)
    ms.notice(("'%s' held earlier metrics; moved them to '%s'"):format(path, aside))
    return
  end
  file:seek("set", bytes)
  core.write_file(aside, file:read "a")
  core.truncate(path, bytes)
  ms.notice(("'%s' held metrics after step %d; moved them to '%s'"):format(path, step, aside))
end

---Ends a metrics file after the lines of a step, since this run takes the later steps itself. A file with any other
---line is left as it is, and is an error.
---@param path string
---@param step integer
local function keep_until(path, step)
  local is_stream = path:find "^/dev/std" or path:find "^/dev/fd/" -- which may lead to a log
  if is_stream or (core.stat(path) or {}).kind ~= "file" then
    return
  end
  local file <close> = io.open(path, "rb")
  if not file then
    return -- opening it to write will say why
  end
  local function refuse()
    check.fail("the metrics would replace '%s', which holds something else; name another file", path)
  end
  if (file:read(#START) or START) ~= START then -- before lines of any length are read
    refuse()
  end
  file:seek "set"
  local bytes, has_later = 0, false
  for line in file:lines "L" do
    local at, is_whole = tonumber(line:match(FIRST_FIELDS)), line:sub(-1) == "\n"
    if not at and (is_whole or file:seek() == #line) then -- a kill may have cut the last of several anywhere
      refuse()
    end
    has_later = has_later or is_whole and at > step
    if is_whole and not has_later then
      bytes = bytes + #line
    end
  end
  if has_later then
    move_aside(path, file, bytes, step)
  else
    core.truncate(path, bytes)
  end
end

---@param record table[] { key, value } pairs
---@return string
local function json_line(record)
  local fields = {}
  for i, pair in ipairs(record) do
    local key, value = table.unpack(pair, 1, 2)
    local finite = math.type(value) ~= "float" or value - value == 0
    fields[i] = ("%s: %s"):format(json.encode(key), finite and value ~= nil and json.encode(value) or "null")
  end
  return "{" .. table.concat(fields, ", ") .. "}\n"
end

---TensorBoard takes only numbers, so a table's get names such as "expert_counts/block1.mlp/0".
---@param values table<string, any>
---@param name string
---@param value any
local function flatten(values, name, value)
  if type(value) ~= "table" then
    values[name] = value
    return
  end
  for key, inner in pairs(value) do
    flatten(values, ("%s/%s"):format(name, math.type(key) and key - 1 or key), inner)
  end
end

---Only rank 0 writes. The file and the events can be followed as they grow.
---@param path? string
---@param steps_done? integer by a run that this one resumes; later steps are taken out of both
---@param events_dir? string for TensorBoard
---@return { write: fun(pairs: table[]) } metrics for <close>; `write` takes { key, value } pairs, the step first
return function(path, steps_done, events_dir)
  steps_done = steps_done or 0
  local function need(result, reason)
    if not result then
      check.fail("cannot write the metrics file '%s': %s; name another", path, (reason:gsub("^.*: ", "")))
    end
    return result
  end
  local file
  if path and ms.rank() == 0 and not paths.spared(path) then
    keep_until(path, steps_done)
    file = need(io.open(path, "a"))
  end
  local events = events_dir and tensorboard.open(events_dir, { first_step = steps_done + 1 })

  local function write(record)
    if file then
      need(file:write(json_line(record)))
      need(file:flush())
    end
    if events then
      local values = {}
      for i = 2, #record do
        flatten(values, record[i][1], record[i][2])
      end
      events:scalars(record[1][2], values)
    end
  end
  local function close()
    if events then
      events:close()
    end
    return file and file:close()
  end
  return setmetatable({ write = write }, { __close = close })
end
