-- The present values of what a script's functions can reach: their upvalues, the fields of the tables there, and so on.

local getinfo, getupvalue, setupvalue = debug.getinfo, debug.getupvalue, debug.setupvalue

local MOST_FIELDS, MOST_SLOTS = 1024, 4096 -- in a table, and behind one name; a dataset within reach costs little
local SIZE = {} -- the key of a table's slot for its number of fields
local PLAIN = { number = true, string = true, boolean = true, ["function"] = true }

---@class ms.Slot
---@field holder any a table or a function
---@field key any a field, or the index of an upvalue
---@field value any
---@field name string as a script would write it
---@field is_plain? boolean indexing and `==` tell whether it has changed, with no metamethod
---@field guess? ms.Slot the last field on the way here that no function names, so that they may never read this

---@class ms.Snapshot
---@field slots ms.Slot[]
---@field functions function[] the script's own
---@field private words table<string, boolean> the strings in their code
---@field private skipped table<any, table<any, boolean>> slots, by holder and key
---@field private limit integer of the slots
---@field private seen table<any, boolean>
local Snapshot = {}
Snapshot.__index = Snapshot

---@param fields table
---@return integer size of which the count stops above MOST_FIELDS
local function size_of(fields)
  local size = 0
  for _ in next, fields do
    size = size + 1
    if size > MOST_FIELDS then
      break
    end
  end
  return size
end

---@param holder table|function
---@param key any
---@return any
local function value_at(holder, key)
  if type(holder) == "function" then
    return (select(2, getupvalue(holder, key)))
  elseif key == SIZE then
    return size_of(holder)
  end
  return rawget(holder, key)
end

---@param value any
---@return boolean
local function is_script(value)
  if type(value) ~= "function" or not getinfo then -- a restricted script has no debug library
    return false
  end
  local about = getinfo(value, "S")
  return about.what ~= "C" and not about.source:find "^@stdlib/"
end

local libraries = setmetatable({}, { __mode = "k" })

---Lua's libraries and ours, and our objects. They hold much that changes, so only what the script names is followed.
---@param fields table
---@return boolean
local function is_library(fields)
  local metatable = getmetatable(fields)
  return libraries[fields] or type(metatable) == "table" and tostring(rawget(metatable, "__name")):find "^ms%." ~= nil
end

local function list_libraries()
  for name, module in pairs(package.loaded) do
    if libraries[module] == nil and type(name) == "string" then
      libraries[module] = name:find "^moonshard" ~= nil or name ~= "_G" and rawequal(module, _ENV[name])
    end
  end
end

---@param words? table<string, boolean> those of an earlier snapshot, which this one adds to
---@param skipped? table<any, table<any, boolean>>
---@return ms.Snapshot
function Snapshot.new(words, skipped)
  list_libraries()
  return setmetatable({ slots = {}, functions = {}, words = words or {}, skipped = skipped or {}, seen = {} }, Snapshot)
end

---@private
---@param holder table|function
---@param key any
---@param name string
---@param guess? ms.Slot
---@return ms.Slot?
function Snapshot:record(holder, key, name, guess)
  local skipped = self.skipped[holder]
  if #self.slots < self.limit and not (skipped and skipped[key]) then
    local value = value_at(holder, key)
    local is_plain = PLAIN[type(value)] and key ~= SIZE and type(holder) == "table" and getmetatable(holder) == nil
    local slot = { holder = holder, key = key, value = value, name = name, guess = guess, is_plain = is_plain }
    self.slots[#self.slots + 1] = slot
    return slot
  end
end

---@private
---@param f function
function Snapshot:open_function(f)
  self.functions[#self.functions + 1] = f
  for word in string.dump(f, true):gmatch "[%a_][%w_]*" do
    self.words[word] = true
  end
  for i = 1, getinfo(f, "u").nups do
    local name = getupvalue(f, i)
    if name ~= "_ENV" then
      self:record(f, i, name)
    end
  end
end

---@private
---@param fields table
---@param name string
---@param guess? ms.Slot
function Snapshot:open_table(fields, name, guess)
  if is_library(fields) or size_of(fields) > math.min(MOST_FIELDS, self.limit - #self.slots - 1) then
    for key in pairs(#self.slots < self.limit and self.words or {}) do
      if rawget(fields, key) ~= nil then
        self:record(fields, key, name .. "." .. key, guess)
      end
    end
    return
  end
  self:record(fields, SIZE, name, guess)
  for key in next, fields do
    local slot = self:record(fields, key, type(key) == "string" and name .. "." .. key or name, guess)
    if slot and type(key) == "string" and not self.words[key] then
      slot.guess = slot
    end
  end
  self:open(getmetatable(fields), name, guess)
end

---@private
---@param value any
---@param name string
---@param guess? ms.Slot
function Snapshot:open(value, name, guess)
  if (type(value) == "table" or is_script(value)) and not self.seen[value] then
    self.seen[value] = true
    if type(value) == "table" then
      self:open_table(value, name, guess)
    else
      self:open_function(value)
    end
  end
end

---Adds a field and all that it leads to, the nearest first. Globals are not followed, but for those that are added so.
---@param holder table
---@param key any
---@param name string
function Snapshot:add(holder, key, name)
  local at = #self.slots + 1
  self.limit = at + MOST_SLOTS
  self:record(holder, key, name)
  while self.slots[at] do
    self:open(self.slots[at].value, self.slots[at].name, self.slots[at].guess)
    at = at + 1
  end
end

---@return ms.Slot[]? slots whose values are others now
function Snapshot:changes()
  local slots, found = self.slots, nil
  for i = 1, #slots do -- at every step, so most slots cost no call
    local slot = slots[i]
    if not (slot.is_plain and slot.holder[slot.key] == slot.value) then
      local was, now = slot.value, value_at(slot.holder, slot.key)
      if not rawequal(was, now) and not (was ~= was and now ~= now) then -- NaN
        found = found or {}
        found[#found + 1] = slot
      end
    end
  end
  return found
end

---Puts the values back, and clears the fields that have been added.
function Snapshot:restore()
  local known = {} -- by table, the keys that it had
  for _, slot in ipairs(self.slots) do
    if type(slot.holder) == "function" then
      setupvalue(slot.holder, slot.key, slot.value)
    elseif slot.key == SIZE then
      known[slot.holder] = {}
    else
      rawset(slot.holder, slot.key, slot.value)
    end
  end
  for _, slot in ipairs(self.slots) do
    if known[slot.holder] then
      known[slot.holder][slot.key] = true
    end
  end
  for fields, keys in next, known do
    for key in next, fields do
      if not keys[key] then
        rawset(fields, key, nil)
      end
    end
  end
end

return Snapshot
