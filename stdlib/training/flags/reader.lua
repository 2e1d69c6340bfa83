-- Reads a command line by tables of flags.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local groups = require "moonshard.training.flags.groups"

local key_of = groups.key_of

---@class ms.training.Command
---@field usage string
---@field description? string
---@field groups table[] each is a title and its flags; a flag is its names, a rule of moonshard.check, and its help
---@field operands? string[] names of the words that belong to no flag; each is required, and left in `args.strays`
---@field ignored string flags that are accepted, and listed in a notice
---@field refused? table<string, string> flags that are not implemented, and the reasons
---@field habits? table<string, string> other programs' flags, and the flags to suggest for them
---@field elsewhere? fun(flag: string): string? says where an unknown flag may belong

local PLACEHOLDERS = { string = "TEXT", integer = "N" }

---@param word string
---@return number|string
local function to_number(word)
  local number = tonumber(word)
  return number and (math.tointeger(number) or number) or word
end

---Parentheses at the end of a flag's help hold its default, where the rule has none.
---@param parser table
---@param flag table
---@return table option
local function declare(parser, flag)
  local names, rule, help = table.unpack(flag)
  local default = flag.shown or rule[2]
  if not default and help:find " %b()$" then
    help, default = groups.bare_help(help), help:match(" (%b())$"):sub(2, -2)
  end
  if rule.choices then
    help = ("%s: %s"):format(help, table.concat(rule.choices, ", "))
  end
  local suffix = default and (" (default: %s)"):format(default) or ""
  if rule[1] == "boolean" then
    return parser:flag(names):description(help .. suffix)
  end
  local option = parser:option(names:match "%S+")
  for alias in names:gmatch " (%S+)" do -- argparse would give each a line, aligned to the right
    option:hidden_name(alias)
    help = ("%s; also %s"):format(help, alias)
  end
  return option
    :description(help .. suffix)
    :argname(rule.placeholder or rule.choices and "NAME" or PLACEHOLDERS[rule[1]] or "X")
    :args(flag.args or 1)
    :convert(rule[1] == "string" and tostring or to_number)
end

---@param command ms.training.Command
---@return table parser
local function make_parser(command)
  local argparse = require "argparse" -- not sooner: a restricted interpreter can require no file
  local parser = argparse(nil, command.description):add_help(false):help_max_width(110):help_description_margin(40)
  parser:usage("Usage: " .. command.usage)
  for _, group in ipairs(command.groups) do
    local options = {}
    for i = 2, #group do
      options[i - 1] = declare(parser, group[i])
    end
    parser:group(group[1], table.unpack(options))
  end
  for name in command.ignored:gmatch "%S+" do
    parser:option(name):args(command.operands and "?" or "*"):hidden(true)
  end
  parser:argument("strays"):args("*"):hidden(true)
  return parser
end

---@param flag ms.training.Flag
---@param value any
local function check_value(flag, value)
  local name = flag[1]:match "%S+"
  local is_valid, problem = pcall(check.argument, "command line", name, value, flag[2])
  if not is_valid then
    check.fail("%s%s", problem, flag.advice and "; " .. flag.advice or "")
  elseif value == "" then
    check.fail("command line: %s is empty; give it a value or leave it out", name)
  end
end

---Checks each flag by itself, and fills in the defaults. `args.given` is the set of the other flags' keys.
---This follows the parse because argparse adds a traceback to its callbacks' errors.
---@param args table
---@param command ms.training.Command
local function check_each(args, command)
  local operands = command.operands or {}
  if #args.strays > #operands then
    local message = "command line: unexpected argument '%s'; put quotes around a value of several words "
      .. "(--help lists the flags)"
    check.fail(message, args.strays[#operands + 1])
  elseif #args.strays < #operands then
    check.fail("command line: %s is missing; the usage is %s", operands[#args.strays + 1], command.usage)
  end
  args.given = {}
  for key, flag in groups.each(command.groups) do
    local given = args[key]
    args.given[key] = given ~= nil or nil
    if given == nil then
      args[key] = flag[2][2]
    end
    for _, value in ipairs(type(given) == "table" and given or { given }) do
      check_value(flag, value)
    end
  end
  local skipped = {}
  for name in command.ignored:gmatch "%S+" do
    skipped[#skipped + 1] = args[key_of(name)] and name or nil
  end
  if skipped[1] then
    ms.notice("skipping the flags that only tune Megatron: " .. table.concat(skipped, " "))
  end
end

---Writes "--lr -1" as "--lr=-1", since argparse would take the number for a flag.
---@param words string[]
---@return string[]
local function join_negatives(words)
  local joined = {}
  for i, word in ipairs(words) do
    if i > 1 and word:find "^%-" and tonumber(word) and words[i - 1]:find "^%-%-[^=]+$" then
      joined[#joined] = words[i - 1] .. "=" .. word
    else
      joined[#joined + 1] = word
    end
  end
  return joined
end

---@param unknown string
---@param command ms.training.Command
---@return string? name of the command's flag that it is with dashes for underscores, or that does its job
local function meant_by(unknown, command)
  local dashed, taken = unknown:gsub("_", "-"), {}
  for _, flag in groups.each(command.groups) do
    for name in flag[1]:gmatch "%S+" do
      taken[name] = name
    end
  end
  return taken[dashed] or taken[command.habits and command.habits[dashed]]
end

---@param words string[]
---@param command ms.training.Command
---@return table? args nil once --help has been answered
return function(words, command)
  local parser = make_parser(command)
  local ok, args = parser:pparse(join_negatives(words))
  if not ok then
    local unknown = args:match "^unknown option '(.-)'"
    if command.refused and command.refused[unknown] then
      check.fail("Megatron's %s is not implemented: %s", unknown, command.refused[unknown])
    end
    local meant = unknown and meant_by(unknown, command)
    if meant then
      check.fail("unknown option '%s'. Did you mean '%s'? (--help lists the flags)", unknown, meant)
    end
    local hint = unknown and command.elsewhere and command.elsewhere(unknown)
    local problem = args:gsub("\nDid you mean '%-%a'%?", ""):gsub("\n", ". ") -- any two single letters look alike
    check.fail("%s (--help lists the flags)%s", problem, hint and "; " .. hint or "")
  elseif args.help then
    ms.print(parser:get_help())
    return nil
  end
  check_each(args, command)
  return args
end
