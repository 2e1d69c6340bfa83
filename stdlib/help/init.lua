-- help(name), from the annotations of the standard library.
local check = require "moonshard.check"
local ms = require "moonshard.base"

local WIDTH = 110

---Reading every source takes a while, so a prompt does that only when it is asked.
local function load_index()
  if not (debug and debug.getupvalue) then
    check.fail "help needs Lua's debug library, which the host does not allow this script"
  end
  return require "moonshard.help.index"
end

---@param text string
---@param first string what precedes the first line; the others are indented as far
---@return string
local function wrap(text, first)
  local lines, line, words = {}, first, 0
  for word in text:gmatch "%S+" do
    if words > 0 and #line + 1 + #word > WIDTH then
      lines[#lines + 1], line, words = line, (" "):rep(#first), 0
    end
    line, words = line .. (words > 0 and " " or "") .. word, words + 1
  end
  lines[#lines + 1] = line:gsub(" +$", "")
  return table.concat(lines, "\n")
end

---@param name string
---@param note ms.help.Note
---@return string such as "ms.zeros(shape, options?)"
local function signature(name, note)
  local names = {}
  for i, param in ipairs(note.params) do
    names[i] = param.name
  end
  return ("%s(%s)"):format(name, table.concat(names, ", "))
end

---A class's own entries of one list, then those that it inherits.
---@param class? ms.help.Topic
---@param list fun(class: ms.help.Topic): table[]
---@return table[]
local function inherited(class, list)
  local classes, all, seen = { class }, {}, {}
  for _, each in ipairs(classes) do -- which grows meanwhile
    for _, entry in ipairs(list(each)) do
      local name = entry.name:gsub("%?$", "")
      all[#all + 1], seen[name] = not seen[name] and entry or nil, true
    end
    for _, parent in ipairs(each.note.parents) do
      classes[#classes + 1] = load_index().types[parent]
    end
  end
  return all
end

---@param class ms.help.Topic
local function fields_of(class)
  return class.note.fields
end

---@param class ms.help.Topic
local function members_of(class)
  return class.members
end

---Lists parameters, results or fields.
---@param out string[]
---@param items ms.help.Item[]
---@param indent string
---@param expand? boolean list the fields of each plain record, such as a table of options, below it
local function add_items(out, items, indent, expand)
  local width = 0
  for _, item in ipairs(items) do
    width = math.max(width, #item.name)
  end
  for _, item in ipairs(items) do
    local about = item.about ~= "" and " -- " .. item.about or ""
    table.insert(out, wrap(item.type .. about, indent .. item.name .. (" "):rep(width - #item.name + 2)))
    local class = expand and load_index().types[item.type:match "^[%w_.]*"]
    if class and class.kind == "class" and #inherited(class, members_of) == 0 then
      add_items(out, inherited(class, fields_of), indent .. "    ")
    end
  end
end

---A line for each topic, with the first sentence about it.
---@param out string[]
---@param topics ms.help.Topic[]
---@param strip string a pattern for what to leave out of the names
local function add_summaries(out, topics, strip)
  for _, topic in ipairs(topics) do
    local name, text = topic.name:gsub(strip, ""), table.concat(topic.note.text, " ")
    text = text:gsub("^ms%.[%w_]+: (.)", string.upper)
    local head = topic.kind == "function" and signature(name, topic.note) or name
    table.insert(out, wrap(text:match "^(.-%.) %u" or text, ("  %-38s "):format(head)))
  end
end

---@param topic ms.help.Topic
---@return string
local function page(topic)
  local note, alias = topic.note, topic.note.alias
  local out = { topic.kind == "function" and signature(topic.name, note) or topic.kind .. " " .. topic.name }
  table.insert(out, note.text[1] and wrap(table.concat(note.text, " "), "  ") or nil)
  table.insert(out, alias and wrap(alias.type .. " " .. alias.about, "  = ") or nil)
  local items = topic.kind == "class" and inherited(topic, fields_of) or { table.unpack(note.params) }
  for _, result in ipairs(note.returns) do
    table.insert(items, { name = "->", type = result.type, about = result.about })
  end
  add_items(out, items, "  ", topic.kind == "function")
  if topic.kind == "class" then
    add_summaries(out, inherited(topic, members_of), "^[^:]*")
  else
    add_summaries(out, topic.members, "^.*%.")
  end
  table.insert(out, topic.kind == "function" and note.place ~= "" and "  in " .. note.place or nil)
  return table.concat(out, "\n")
end

---@return string
local function overview()
  local functions, libraries = {}, {}
  for _, topic in ipairs(load_index().root.members) do
    if topic.kind == "library" then
      table.insert(libraries, topic)
    else
      table.insert(functions, topic.name:match "[^.]*$")
    end
  end
  local out = {
    'help takes a name, a function, a library or an object: help "linear", help "Trainer:step", help(ms.zeros),',
    "help(ms.nn), help(trainer).\n\nFunctions of ms:",
    wrap(table.concat(functions, " "), "  "),
    "\nLibraries:",
  }
  add_summaries(out, libraries, "^$")
  return table.concat(out, "\n")
end

-- Ever looser ways to compare two names: whole, in any case, by the last part with its "." or ":", and without.
local FORMS = {
  function(name)
    return (name:gsub("^ms%.", ""):gsub(":", "."))
  end,
  function(name)
    return (name:gsub("^ms%.", ""):gsub(":", "."):lower():gsub("^tensor%.", "array."))
  end,
  function(name)
    return name:match "[.:][^.:]*$" or ("." .. name)
  end,
  function(name)
    return name:match "[^.:]*$"
  end,
}

---@param name string
---@return string
local function about_name(name)
  local topics, names = load_index().topics, {}
  for _, form in ipairs(FORMS) do
    local found, pages = {}, {}
    for _, topic in ipairs(topics) do
      table.insert(found, form(topic.name) == form(name) and topic or nil)
    end
    if #found > 0 and found[1].name == found[#found].name then
      for i, topic in ipairs(found) do -- a constructor and its class share a name
        pages[i] = page(topic)
      end
      return table.concat(pages, "\n\n")
    elseif #found > 0 then
      pages[1] = ("'%s' may be any of these:"):format(name)
      add_summaries(pages, found, "^$")
      return table.concat(pages, "\n")
    end
  end
  for i, topic in ipairs(topics) do
    names[i] = topic.name:match "[^.:]*$"
  end
  local hint = check.nearest(name:match "[^.:]*$", names, "; help() lists the names")
  check.fail("help: nothing is named '%s'%s", name, hint)
  return ""
end

---A method of the standard library, or a function of the user's, which may have annotations in its file.
---@param f function
---@return string
local function about_function(f)
  local index = load_index()
  local info, note = index.locate(f), index.note_at(f)
  for _, topic in ipairs(index.topics) do
    if topic.note == note then
      return page(topic)
    end
  end
  if info.what == "C" then
    check.fail "help: this function is in C, and is not one of Moonshard's"
  end
  local annotations = require "moonshard.help.annotations"
  local file <close> = not note and io and info.source:find "^@" and io.open(info.source:sub(2)) or nil
  note = note or file and annotations.read(info.short_src, file:read "a" or "").at[info.linedefined]
  note = note or annotations.blank(("%s:%d"):format(info.short_src, info.linedefined))
  return page { name = "function", kind = "function", note = annotations.complete(note, info.func), members = {} }
end

---@param subject any
---@return string
local function about(subject)
  if subject == nil or rawequal(subject, ms) or subject == "ms" then
    return overview()
  elseif type(subject) == "string" then
    return about_name(subject)
  end
  local index, meta = load_index(), getmetatable(subject)
  for _, topic in ipairs(index.topics) do
    if rawequal(topic.value, subject) then
      return about_name(topic.name)
    end
  end
  local class = type(meta) == "table" and index.types[meta.__name]
  if not class and type(subject) ~= "function" then
    check.fail("help: cannot describe %s; give a name, a function, a library or an object", check.describe(subject))
  end
  return class and page(class) or about_function(subject)
end

---Prints what is known of a function, a library, a class or an object. With no argument, it lists the names.
---@param subject? any a name such as "linear" or "Trainer:step", or the thing itself
return check.entry(function(subject)
  ms.print(about(subject))
end)
