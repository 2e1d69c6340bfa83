-- Tells text from records, and one container of records from another, by a file's name and its start.
local check = require "moonshard.check"
local records = require "moonshard.data.records"

local formats = { CHOICES = { "text", "bytes", "records" } }

---@class ms.data.Format
---@field format "text"|"bytes"|"jsonl"|"json"|"table"
---@field separator? string of a table, with the space after it if there is one
---@field title_lines? integer above a table's first row
---@field compression? "gzip"|"zstd"|"xz"|"Parquet" whose rows come as JSON Lines

-- What is read, by the extensions that promise it. A file's start says what it is.
local COMPRESSIONS = { gz = "gzip", zst = "zstd", zstd = "zstd", xz = "xz", parquet = "Parquet" }
-- What is not read: a name, its extensions, and how it starts.
local UNREAD = {
  { "a bzip2", " bz2 ", "^BZh%d1AY&SY" },
  { "an Excel", " xlsx xls " },
  { "a zip", " zip npz ", "^PK\3\4" },
  { "a tar", " tar tgz ", "^" .. ("."):rep(257) .. "ustar[ \0]+%d*\0" },
  { "an Arrow", " arrow feather ", "^ARROW1\0" },
  { "a twice-compressed", "", "^\31\139" }, -- these are found only inside a compressed file
  { "a twice-compressed", "", "^\40\181\47\253" },
  { "a twice-compressed", "", "^\2537zXZ" },
  { "a compressed Parquet", "", "^PAR1\21" },
}
local SEPARATORS = { "\t", ",", ";", "|" }
local MOST_LINES, MOST_TITLE_LINES, FEWEST_ROWS = 50, 5, 5

---@param path string
---@return string extension in lower case; "" if it has none
function formats.extension(path)
  return (path:match "%.(%w+)$" or ""):lower()
end

---@param path string
---@return string path without the extension of a compression
function formats.unpacked(path)
  local extension = formats.extension(path)
  return COMPRESSIONS[extension] and extension ~= "parquet" and path:sub(1, -#extension - 2) or path
end

---Refuses the archives and binary tables that are not read.
---@param path string
---@param head? string
function formats.check_name(path, head)
  local extension = (" %s "):format(formats.extension(formats.unpacked(path)))
  for _, unread in ipairs(UNREAD) do
    local name, extensions, start = table.unpack(unread)
    if extensions:find(extension, 1, true) or head and start and head:find(start) then
      local message = "'%s' is %s file, which is not supported; unpack or convert it to text, JSON Lines or CSV"
      check.fail(message, path, name)
    end
  end
end

---@param line string
---@param separator string
---@param keys string[] that the user named
---@return integer cells
---@return integer filled those with text
---@return boolean names_keys whether it reads as the first row of records
local function survey_row(line, separator, keys)
  local cells, filled, known, plain = 0, 0, false, true
  for cell in (line .. separator):gmatch(("([^%s]*)%s"):format(separator, separator)) do
    cells, filled = cells + 1, filled + (cell:find "%S" and 1 or 0)
    known = known or records.is_known((cell:gsub('"', "")), keys)
    plain = plain and #cell <= 40 and not cell:find "[!?]"
  end
  return cells, filled, known and plain
end

---@param line string a table's first row
---@param separator string
---@param title_lines integer
---@return ms.data.Format
local function table_of(line, separator, title_lines)
  local spaced = line:find(separator .. " ") and not line:find(separator .. "[^ ]")
  return { format = "table", separator = spaced and separator .. " " or separator, title_lines = title_lines }
end

---The table whose first row has a key that we know. A spreadsheet may have a title above that row.
---@param lines string[]
---@param keys string[]
---@return ms.data.Format?
local function keyed_table(lines, keys)
  for _, separator in ipairs(SEPARATORS) do
    for i = 1, math.min(#lines, MOST_TITLE_LINES + 1) do
      local cells, filled, names_keys = survey_row(lines[i], separator, keys)
      if names_keys and cells > 1 and (lines[i + 1] or separator):find("[\"" .. separator .. "]") then
        return table_of(lines[i], separator, i - 1)
      elseif names_keys or filled > 1 then
        break
      end
    end
  end
end

---The table whose separator is the commonest in its first row.
---@param line string
---@param usual string
---@return ms.data.Format
local function any_table(line, usual)
  local best, most = usual, survey_row(line, usual, {})
  for _, separator in ipairs(SEPARATORS) do
    local cells = survey_row(line, separator, {})
    if cells > most then
      best, most = separator, cells
    end
  end
  return table_of(line, best, 0)
end

---A table of one column has no separator, so only its key tells its first row from a title.
---@param lines string[]
---@param keys string[]
---@param separator string
---@return ms.data.Format?
local function keyed_column(lines, keys, separator)
  for i = 1, math.min(#lines, MOST_TITLE_LINES + 1) do
    if records.is_known((lines[i]:gsub('"', "")), keys) then
      return table_of(lines[i], separator, i - 1)
    elseif select(2, survey_row(lines[i], any_table(lines[i], separator).separator:sub(1, 1), {})) > 1 then
      return nil
    end
  end
end

---@param lines string[]
---@return boolean objects whether most start as JSON objects do
---@return boolean tabbed whether all have the same columns
local function survey_lines(lines)
  local objects, rows, columns = 0, 0, survey_row(lines[1] or "", "\t", {})
  for _, line in ipairs(lines) do
    objects = objects + (line:find '^{%s*"' and 1 or 0)
    rows = rows + (line:find "^%S.*\t" and survey_row(line, "\t", {}) == columns and 1 or 0)
  end
  return 2 * objects > #lines, rows >= FEWEST_ROWS and rows >= #lines - 1 -- the last may be cut
end

---@param extension string
---@param head string
---@param wanted { format?: string, keys: string[] }
---@return ms.data.Format
local function guess(extension, head, wanted)
  local lines = {}
  for line in head:gmatch "([^\n]*)\n?" do
    lines[#lines + 1] = #lines < MOST_LINES and line or nil
  end
  local is_json = extension == "jsonl" or extension == "ndjson" or extension == "json"
  local is_table, first = extension == "csv" or extension == "tsv", head:match "[^\n]*%S[^\n]*" or ""
  local objects, tabbed = survey_lines(lines)
  if head:find '^%s*%[%s*[{%[]%s*"' or head:find '^%s*%[%s*"[^\n]*",' or head:find '^%s*{%s*\n%s*"' then
    return { format = "json" }
  elseif is_json then
    return { format = head:find "^%s*%[" and "json" or "jsonl" }
  elseif head:find "^%s*{%s*[\"'][^\n]*:" or objects then
    return { format = "jsonl" }
  end
  local keyed, is_records = keyed_table(lines, wanted.keys), wanted.format == "records" or wanted.keys[1]
  if keyed then
    return keyed
  elseif is_table or tabbed or is_records and not head:find "\0" then
    local usual = (tabbed or extension == "tsv") and "\t" or ","
    return is_table and keyed_column(lines, wanted.keys, usual) or any_table(first, usual)
  end
  return { format = is_records and "jsonl" or "text" }
end

---@param path string
---@param head string the start of its text
---@param wanted { format?: string, keys: string[] } as the user gave them
---@return ms.data.Format
local function of_text(path, head, wanted)
  if wanted.format == "text" then
    return { format = "text" }
  end
  local has_returns = head:find "^[^\r\n\0]*\r[^\r\n\0]" -- NULs are UTF-16's, which the reader names
  local extension = formats.extension(formats.unpacked(path))
  local format = guess(extension, has_returns and head:gsub("\r", "\n") or head, wanted)
  if has_returns and (format.format == "jsonl" or format.format == "table") then
    check.fail("the lines of '%s' end with a bare carriage return (CR); save it with LF or CRLF line endings", path)
  end
  return format
end

---@param path string
---@param head string the start of its text
---@param wanted { format?: string, keys: string[] } as the user gave them
---@param compression? "gzip"|"zstd"|"xz"|"Parquet" that the file has
---@return ms.data.Format
function formats.of(path, head, wanted, compression)
  formats.check_name(path, head)
  local promised = COMPRESSIONS[formats.extension(path)]
  if promised and not compression then
    local message = "'%s' is damaged, or is not a %s file; download it again, or rename it if it is plain text"
    check.fail(message, path, promised)
  elseif compression == "Parquet" and wanted.format == "text" then
    check.fail("'%s' is a Parquet file, which holds records; leave out --data-format text", path)
  end
  local format = compression == "Parquet" and { format = "jsonl" } or of_text(path, head, wanted)
  format.compression = compression
  return format
end

---@param format ms.data.Format
---@return string
local function unpacked_name(format)
  if format.format ~= "table" then
    return ({ text = "text", bytes = "bytes", jsonl = "JSON Lines", json = "JSON" })[format.format]
  end
  local name = ({ [","] = "CSV", ["\t"] = "TSV" })[format.separator] or ("CSV with '%s'"):format(format.separator)
  return (format.title_lines or 0) > 0 and ("%s from line %d"):format(name, format.title_lines + 1) or name
end

---@param format ms.data.Format
---@return string name for messages. The cache of tokens is keyed by it too
function formats.name(format)
  if format.compression == "Parquet" then
    return "Parquet"
  end
  return unpacked_name(format) .. (format.compression and " in " .. format.compression or "")
end

return formats
