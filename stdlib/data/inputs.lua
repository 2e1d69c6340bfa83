-- From the paths of texts to the files to tokenize.
local ms = require "moonshard"
local check = require "moonshard.check"
local core = require "moonshard.core"

local inputs = {}

---@class ms.data.Input
---@field path string
---@field is_json boolean
---@field size? integer nil for a pipe

local MOST_DEPTH = 16
-- A folder stands for its files of the first of these kinds that it has, so a README or a .json beside them stays out.
local KINDS = { jsonl = 1, ndjson = 1, json = 2, txt = 3 }
local TEXT = 3
local PACKED = " gz zst bz2 xz zip tar parquet arrow npz "

---@param path string
---@return string extension in lower case; "" if it has none
function inputs.extension(path)
  return (path:match "%.(%w+)$" or ""):lower()
end

---@param folder string
---@param depth integer
---@param found string[]
---@return string[] found
local function walk(folder, depth, found)
  if depth > MOST_DEPTH then
    check.fail("'%s' is more than %d folders deep, which is the limit; is a link in a circle?", folder, MOST_DEPTH)
  end
  for _, name in ipairs(core.list_folder(folder)) do
    local path = folder:gsub("/+$", "") .. "/" .. name
    if name:sub(1, 1) ~= "." then
      if (core.stat(path) or {}).kind == "folder" then
        walk(path, depth + 1, found)
      else
        found[#found + 1] = path
      end
    end
  end
  return found
end

---@param folder string
---@return string[] paths
local function members(folder)
  local all, best = walk(folder, 1, {}), math.huge
  for _, path in ipairs(all) do
    best = math.min(best, KINDS[inputs.extension(path)] or best)
  end
  local chosen, others = {}, {}
  for _, path in ipairs(all) do
    table.insert(KINDS[inputs.extension(path)] == best and chosen or others, path)
  end
  if #chosen == 0 then
    check.fail("the folder '%s' has no .jsonl, .json or .txt files; name files of other kinds one by one", folder)
  elseif #others > 0 then
    ms.notice(("reading %d of the %d files in '%s', and none like '%s'"):format(#chosen, #all, folder, others[1]))
  end
  return chosen
end

---@param path string
---@return table? record the JSON object on the file's first line, if there is one
function inputs.first_record(path)
  local ok, record = pcall(function()
    return ms.json.decode(core.first_line(path):match "^{.*")
  end)
  return ok and record or nil
end

---@param path string
---@param all_json boolean
---@return ms.data.Input
local function describe(path, all_json)
  local about, extension = core.stat(path), inputs.extension(path)
  if not about then
    check.fail("cannot read '%s': No such file or directory; give the path of a file or a folder", path)
  elseif PACKED:find(" " .. extension .. " ", 1, true) then
    check.fail("'%s' is a .%s file, which is not read; unpack it to text or JSON Lines first", path, extension)
  end
  local size, is_json = about.kind == "file" and about.size or nil, all_json or (KINDS[extension] or TEXT) < TEXT
  if size and not is_json and not KINDS[extension] then
    is_json = inputs.first_record(path) ~= nil
  end
  return { path = path, is_json = is_json, size = size }
end

---@param paths string[] of files and folders
---@param all_json boolean whatever their names say
---@return ms.data.Input[]
function inputs.list(paths, all_json)
  local list = {}
  for _, given in ipairs(paths) do
    for _, path in ipairs((core.stat(given) or {}).kind == "folder" and members(given) or { given }) do
      list[#list + 1] = describe(path, all_json)
    end
  end
  return list
end

---Takes a builder of these files to its end, with a line of progress now and then.
---@param builder table from core.build_corpus
---@param list ms.data.Input[]
---@param options { name: string, interval?: integer, after_step?: function } interval: documents between those lines
---@return string summary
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
  local empty = now.empty > 0 and (", leaving out %d empty"):format(now.empty) or ""
  local plural = now.documents > 1 and "s" or ""
  return ("%d tokens in %d document%s%s (%.1f s)"):format(now.tokens, now.documents, plural, empty, ms.time() - start)
end

return inputs
