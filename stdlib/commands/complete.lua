-- What a shell may complete the last word of a command line to. The first line of the answer says what the shell adds
-- by itself: "files", "programs" or "nothing". Each further line is a word, a tab and a description.
local core = require "moonshard.core"
local sorted = require "moonshard.sorted"

---@class ms.complete.Command one of bindings/cli/main.c
---@field usage string
---@field summary string
---@field module? string that has its flags
---@field [integer] { name: string, value: string, help: string } its flags otherwise

---@class ms.complete.Flag
---@field help string
---@field values number how many words it takes
---@field is_text? boolean so a value may be a path
---@field choices? string[]

---@alias ms.complete.Flags table<string, ms.complete.Flag> by each of their names

local HELP = { help = "Show the help", values = 0 }

-- Commands and scripts hand their tables of flags to the reader before they do anything else. This stands in for it,
-- and stops them there, so the flags are the very ones that they take.
local declared ---@type ms.training.Command?
package.loaded["moonshard.training.flags.reader"] = function(_, command)
  declared = command
  error "the flags are known"
end

---@param start function
---@return ms.complete.Flags
local function flags_in_lua(start)
  declared = nil
  local flags, _, problem = {}, pcall(start)
  local command = assert(declared, problem) --[[@as ms.training.Command]]
  for _, group in ipairs(command.groups) do
    for i = 2, #group do
      local names, rule, help = table.unpack(group[i])
      local values = rule[1] == "boolean" and 0 or tonumber(group[i].args or 1) or math.huge
      for name in names:gmatch "%S+" do
        flags[name] = { help = help, values = values, is_text = rule[1] == "string", choices = rule.choices }
      end
    end
  end
  return flags
end

---@param command ms.complete.Command
---@return ms.complete.Flags
local function flags_of_command(command)
  if command.module then
    return flags_in_lua(function()
      local module = require(command.module)
      return type(module) == "table" and module.start() or module {}
    end)
  end
  local flags = { ["--help"] = HELP }
  for _, flag in ipairs(command) do
    flags[flag.name] = { help = flag.help, values = 1, is_text = flag.value == "FILE" or flag.value == "SOCKET" }
  end
  return flags
end

---Only a built-in script is ever run, and only one that begins by reading its flags.
---@param name string
---@param source? string of the built-in script of that name
---@return ms.complete.Flags
local function flags_of_script(name, source)
  local is_read, about = pcall(core.stat, name)
  local is_hidden = is_read and about and about.kind ~= "folder" -- `run` would take that file
  if is_hidden or not (source and source:find "training%.parse%(arg") then
    return {}
  end
  return flags_in_lua(assert(load(source, "=" .. name, "t", setmetatable({ arg = {} }, { __index = _G }))))
end

---@param others "files"|"programs"|"nothing"
---@param words table<string, string> descriptions, by word
---@param typed string
local function answer(others, words, typed)
  local lines = { others }
  for word, description in sorted.pairs(words) do
    lines[#lines + 1] = word:sub(1, #typed) == typed and word .. "\t" .. description or nil
  end
  core.write(table.concat(lines, "\n") .. "\n")
end

---@param flag ms.complete.Flag
---@param typed string
local function answer_value(flag, typed)
  local words = {}
  for _, choice in ipairs(flag.choices or {}) do
    words[choice] = ""
  end
  answer(flag.is_text and not flag.choices and "files" or "nothing", words, typed)
end

---@param flags ms.complete.Flags
---@param typed string
local function answer_flag(flags, typed)
  local name, value = typed:match "^([^=]+)=(.*)$"
  if flags[name] then
    return answer_value(flags[name], value)
  end
  local words = {}
  for known, flag in pairs(flags) do
    words[known] = flag.help
  end
  answer("nothing", words, typed)
end

---Goes over the flags and their values, from words[first] on.
---@param words string[]
---@param first integer
---@param flags ms.complete.Flags
---@return integer at the first other word, or the last word
---@return ms.complete.Flag? flag that takes that word as a value
local function skip_flags(words, first, flags)
  local flag, left = nil, 0
  for at = first, #words do
    local is_flag = words[at]:find "^%-" and not tonumber(words[at])
    if at == #words then
      return at, left > 0 and not is_flag and flag or nil
    elseif is_flag then
      flag = flags[words[at]]
      left = flag and flag.values or 0
    elseif left == 0 then
      return at
    else
      left = left - 1
    end
  end
  return #words
end

---For the words of a script, or of a command whose flags may stand anywhere.
---@param words string[]
---@param first integer
---@param flags ms.complete.Flags
---@param has_paths boolean among the words that belong to no flag
local function answer_among(words, first, flags, has_paths)
  local at, flag = skip_flags(words, first, flags)
  while at < #words do
    at, flag = skip_flags(words, at + 1, flags)
  end
  local typed = words[at]
  if flag then
    answer_value(flag, typed)
  elseif has_paths and not typed:find "^%-" then
    answer("files", {}, typed)
  else
    answer_flag(flags, typed)
  end
end

---@param words string[] after the command's name
---@param command ms.complete.Command
---@param scripts table<string, string>
local function answer_command(words, command, scripts)
  local flags, runs = flags_of_command(command), command.usage:match "(%u+) %[ARGS"
  if not runs then
    return answer_among(words, 1, flags, command.usage:find "^%u+%f[%s\0]" ~= nil)
  end
  local at, flag = skip_flags(words, 1, flags)
  local word = words[at]
  if at < #words then
    local own = runs == "SCRIPT" and flags_of_script(word, scripts[word]) or {}
    answer_among(words, at + 1, own, not next(own))
  elseif flag then
    answer_value(flag, word)
  elseif word:find "^%-" then
    answer_flag(flags, word)
  elseif runs == "PROGRAM" then
    answer("programs", {}, word)
  else
    local names = {}
    for name, source in pairs(scripts) do
      names[name] = source:match "^%-%- ([^.:,\n]*)"
    end
    answer("files", names, word)
  end
end

---@param words string[] after the program's name
---@param commands table<string, ms.complete.Command>
---@param scripts table<string, string> the built-in ones' texts
return function(words, commands, scripts)
  local first = words[1] or ""
  if #words > 1 and commands[first] then
    answer_command({ table.unpack(words, 2) }, commands[first], scripts)
  elseif #words > 1 and first:find "^%-" then
    answer_command(words, commands.repl, scripts)
  elseif #words > 1 then
    answer("files", {}, words[#words])
  elseif first:find "^%-" then
    local flags = flags_of_command(commands.repl)
    flags["--version"] = { help = "Print the version", values = 0 }
    answer_flag(flags, first)
  else
    local names = {}
    for name, command in pairs(commands) do
      names[name] = command.summary
    end
    answer("nothing", names, first)
  end
end
