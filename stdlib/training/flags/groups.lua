-- Groups of flags. A group is a title and its flags, and a flag is its names, a rule of moonshard.check and its help.
local check = require "moonshard.check"
local copy = require("moonshard.tables").merged
local sorted = require "moonshard.sorted"

---@class ms.training.Flag
---@field args? integer|string how many words follow it
---@field neutral? boolean it changes the result by rounding at most, so a save does not record it. Groups have this too
---@field fixed? boolean a resumed run cannot change it
---@field in_schedule? boolean a save's schedule has it, and that is compared by itself. Groups have this too
---@field derive? fun(args: table): any its default, where that is not the rule's. A resumed run takes the saved value
---@field shown? string what --help says of such a default
---@field if_loaded? string what --help says of its default where the run starts from a loaded model
---@field advice? string follows the error for a wrong value
---@field only_for? string the optimizers that read it
---@field sets? string the option of ms.models that it sets
---@field to? any what it sets that to, if not its own value: a value, or a function of the flag's and of all arguments
---@field [integer] any

local groups = {}

---@param names string a flag's, such as "--train-iters"
---@return string key from the first of them, such as "train_iters"
function groups.key_of(names)
  return (names:match("^%-*(%S+)"):gsub("%-", "_"))
end

---@param key string
---@return string name such as "--train-iters"
function groups.spelled(key)
  return "--" .. key:gsub("_", "-")
end

---@param help string a flag's
---@return string help without the default in parentheses at its end
function groups.bare_help(help)
  return (help:gsub(" %b()$", ""))
end

---@param list table[] groups
---@return fun(): string?, ms.training.Flag, table iterator over each flag's key, the flag and its group
function groups.each(list)
  local g, i = 1, 1
  return function()
    i = i + 1
    while list[g] and not list[g][i] do
      g, i = g + 1, 2
    end
    local group = list[g] or {}
    return group[i] and groups.key_of(group[i][1]), group[i], group
  end
end

---@param flag ms.training.Flag
---@param default any a value, or { function of the arguments that gives one or nil, what --help says of it }
---@return ms.training.Flag changed
local function with_default(flag, default)
  local changed = copy(flag)
  changed[3] = groups.bare_help(flag[3])
  if type(default) ~= "table" or type(default[1]) ~= "function" then
    changed[2], changed.derive, changed.shown, changed.if_loaded = copy(flag[2]), nil, nil, nil
    changed[2][2] = default
    return changed
  end
  changed.shown, changed.if_loaded = default[2], nil
  if default.otherwise and (flag.shown or flag[2][2]) then
    changed.shown = ("%s; else %s"):format(default[2], flag.if_loaded or flag.shown or flag[2][2])
  end
  function changed.derive(args)
    local value = default[1](args)
    if value == nil and flag.derive then
      return flag.derive(args)
    end
    return value
  end
  return changed
end

---@param list table[] groups
---@param defaults table<string, any> by key
---@return table[] groups
function groups.with_defaults(list, defaults)
  local changed, unused = {}, copy(defaults)
  for g, group in ipairs(list) do
    changed[g] = copy(group)
    for i = 2, #group do
      local key = groups.key_of(group[i][1])
      if defaults[key] ~= nil then
        changed[g][i], unused[key] = with_default(group[i], defaults[key]), nil
      end
    end
  end
  if next(unused) then
    local message = "training.parse: defaults has '%s', which is not a flag's key, such as train_iters"
    check.fail(message, sorted.keys(unused)[1])
  end
  return changed
end

---@param list table[] groups
---@param only string flags, by their first names
---@return table[] groups without the other flags
function groups.narrowed(list, only)
  local kept, unseen = {}, {}
  for name in only:gmatch "%S+" do
    unseen[name] = true
  end
  for _, group in ipairs(list) do
    local part = { group[1] }
    for i = 2, #group do
      local name = group[i][1]:match "%S+"
      part[#part + 1], unseen[name] = unseen[name] and group[i] or nil, nil
    end
    kept[#kept + 1] = part[2] and part or nil
  end
  if next(unseen) then
    check.fail("training.parse: only has '%s', which is not the first name of a flag", sorted.keys(unseen)[1])
  end
  return kept
end

---@param list table[] groups
---@param help table<string, string> by key. Each replaces a flag's help, and may end in its default in parentheses
---@return table[] groups
function groups.reworded(list, help)
  local changed = {}
  for g, group in ipairs(list) do
    changed[g] = copy(group)
    for i = 2, #group do
      local text = help[groups.key_of(group[i][1])]
      if text then
        changed[g][i] = copy(group[i])
        changed[g][i][3], changed[g][i].shown = groups.bare_help(text), text:match " %(([^()]*)%)$"
      end
    end
  end
  return changed
end

return groups
