-- Every public name, with the annotations that describe it.
local annotations = require "moonshard.help.annotations"
local core = require "moonshard.core"
local ms = require "moonshard.base" -- with all that init.lua has added to it
local public = require "moonshard.help.public"
local sorted = require "moonshard.sorted"

---@class ms.help.Topic
---@field name string such as "ms.nn", "ms.nn.linear", "ms.Trainer:step" or "ms.TrainerOptions"
---@field kind "library"|"function"|"class"|"alias"
---@field note ms.help.Note
---@field value? any the function or table
---@field call? ms.help.Note of a library that can be called
---@field members ms.help.Topic[] of a library or a class

local index = {
  topics = {}, ---@type ms.help.Topic[]
  types = {}, ---@type table<string, ms.help.Topic>
}

local files = {} ---@type table<string, ms.help.File>
for path, source in pairs(core.sources()) do
  files[path] = annotations.read(path, source)
end

---Where a function was written, looking through the wrappers of check.entry and absent.passing.
---@param f function
---@return debuginfo
function index.locate(f)
  local info = debug.getinfo(f, "Sf")
  if info.what == "C" or info.source == "@stdlib/absent.lua" then
    for i = 1, debug.getinfo(f, "u").nups do
      local _, value = debug.getupvalue(f, i)
      if type(value) == "function" then
        return index.locate(value)
      end
    end
  end
  return info
end

---The annotations above a function of the standard library.
---@param f function
---@return ms.help.Note?
function index.note_at(f)
  local info = index.locate(f)
  local file = files[info.source:sub(2)]
  local note = file and file.at[info.linedefined]
  return note and annotations.complete(note, info.func)
end

---For a function in C, or one that another made: the annotations where its library's files assign it.
---@param folder string such as "stdlib/nn"
---@param key string
---@return ms.help.Note?
local function note_named(folder, key)
  for path, file in sorted.pairs(files) do
    if path:find("^" .. folder .. "[./]") and file.named[key] then
      return file.named[key]
    end
  end
end

---@param owner? ms.help.Topic
---@param name string
---@param kind string
---@param note? ms.help.Note
---@param value? any
---@return ms.help.Topic
local function add(owner, name, kind, note, value)
  local topic = { name = name, kind = kind, note = note or annotations.blank "", value = value, members = {} }
  if not public.INTERNAL[name] then
    table.insert(index.topics, topic)
    table.insert(owner and owner.members or {}, topic)
  end
  return topic
end

---@param owner? ms.help.Topic
---@param name string
---@param library table
---@param folder string
local function add_library(owner, name, library, folder)
  local path = name:gsub("^ms", "stdlib"):gsub("%.", "/")
  local note, file = annotations.blank "", files[path .. ".lua"] or files[path .. "/init.lua"]
  note.text = file and { file.summary } or (note_named("stdlib", name:match "[^.]*$") or note).text
  local topic, meta = add(owner, name, "library", note, library), getmetatable(library)
  if meta and meta.__call then
    topic.call = add(nil, name, "function", index.note_at(meta.__call)).note
  end
  for key, value in sorted.pairs(library) do
    local full = name .. "." .. key
    if type(value) == "function" then
      add(topic, full, "function", index.note_at(value) or note_named(folder, key), value)
    elseif type(value) == "table" then
      for _, member in pairs(value) do
        if type(member) == "function" then
          add_library(topic, full, value, owner and folder or "stdlib/" .. key)
          break
        end
      end
    end
  end
  return topic
end

for path in pairs(files) do
  local _ = ms[path:match "^stdlib/([%w_]+)"] -- loads it, if it is a library
end
index.root = add_library(nil, "ms", ms, "stdlib/help/native")

local declared, methods = {}, {}
for _, file in sorted.pairs(files) do
  for _, note in ipairs(file.types) do
    declared[note.class or note.alias.name] = note
  end
  for _, method in ipairs(file.methods) do
    methods[method.class] = methods[method.class] or {}
    table.insert(methods[method.class], method)
  end
end

---Adds a class or an alias. A field with the type of a method is one that is written in C.
---@param name string
local function add_type(name)
  local own, fields = declared[name], {}
  local all = #own.fields
  local topic = add(nil, name, own.class and "class" or "alias", own)
  for _, method in ipairs(methods[name] or {}) do
    add(topic, name .. ":" .. method.name, "function", method.note)
  end
  for _, field in ipairs(own.fields) do
    local note = annotations.blank(own.place)
    if field.type:find "^fun%(self" and annotations.add_signature(note, field.type) then
      note.text[1] = field.about ~= "" and field.about or nil
      add(topic, name .. ":" .. field.name, "function", note, name == "ms.Tensor" and core[field.name] or nil)
    else
      table.insert(fields, field)
    end
  end
  index.types[name], own.fields = topic, {}
  local is_object = methods[name] ~= nil or #fields < all
  for _, field in ipairs(fields) do
    table.insert(own.fields, public.has_field(name, field.name, is_object) and field or nil)
  end
end

-- A type is public if a public name mentions it.
for _, topic in ipairs(index.topics) do -- which grows meanwhile
  local note = topic.note
  local mentions = { table.concat(note.parents, " "), note.alias and note.alias.type }
  for _, items in ipairs { note.params, note.returns, note.fields } do
    for _, item in ipairs(items) do
      table.insert(mentions, item.type)
    end
  end
  for name in table.concat(mentions, " "):gmatch "ms%.[%w_.]+" do
    if declared[name] and not index.types[name] then
      add_type(name)
    end
  end
end

-- The functions of a tensor are its methods too.
for _, topic in ipairs(index.root.members) do
  local key, own = topic.name:sub(#"ms." + 1), topic.note
  if core.Tensor.methods[key] == topic.value then
    local note = setmetatable({ params = { table.unpack(own.params, 2) } }, { __index = own })
    add(index.types["ms.Array"], "ms.Array:" .. key, "function", note)
  end
end

return index
