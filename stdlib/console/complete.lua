-- Completion of names and fields. It only indexes, so it calls nothing that was typed.
local check = require "moonshard.check"
local core = require "moonshard.core"
local ms = require "moonshard"
local sorted = require "moonshard.sorted"

local next = next
local DEEPEST = 16 -- of a chain of __index tables

---@param value any
---@return table<string, any>
local function fields_of(value)
  local fields = {}
  if check.is_value(value) then
    fields = { shape = true, dtype = true, ndim = true }
    value = getmetatable(value).methods
  elseif value == ms then
    for path in pairs(core.sources()) do -- the libraries that load when first used
      local name = path:match "^stdlib/(%w+)"
      fields[name] = fields[name] or ms[name]
    end
  end
  for _ = 1, DEEPEST do
    for key, field in next, type(value) == "table" and value or {} do
      fields[key] = fields[key] or field
    end
    local meta = getmetatable(value)
    value = type(meta) == "table" and rawget(meta, "__index") or nil
  end
  return fields
end

---@param line string up to the cursor
---@param cells table<string, function> the locals in scope
---@return string names that the last word may become, one on each line
return function(line, cells)
  local path, stem = line:match("[%w_.:]*$"):gsub("^.*%.%.", ""):match "^(.-)([%w_]*)$"
  local fields = fields_of(_G)
  for name, cell in pairs(cells) do
    fields[name] = cell() or false
  end
  if path ~= "" then
    local value = fields
    for name in path:gmatch "(.-)[.:]" do
      value = value[name]
    end
    fields = fields_of(value)
  end
  local names = {}
  for name, field in pairs(fields) do
    local fits = type(name) == "string" and name:find "^[%a_][%w_]*$" and name:sub(1, #stem) == stem
    if fits and (stem ~= "" or not name:find "^_") and (path:sub(-1) ~= ":" or type(field) == "function") then
      names[name] = true
    end
  end
  return table.concat(sorted.keys(names), "\n")
end
