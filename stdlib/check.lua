-- Checks of arguments and options, and errors that blame the script's own line.
local core = require "moonshard.core"
local sorted = require "moonshard.sorted"

local check = {}

---@type fun(value: any): string such as "the string 'abc'"
check.describe = core.describe
---@type fun(word: string, names: string[]): string "; did you mean 'x'?" or ""
check.suggest = core.suggest
---A tail call to a Lua function erases the caller's line. One to a function wrapped by this does not.
---@type fun(f: function): function
check.entry = core.entry

---Raises an error at the innermost line outside the standard library.
---@param format string
---@param ... any
function check.fail(format, ...)
  core.fail(format:format(...))
end

---Suggests the nearest name, or else gives `advice`.
---@param word string
---@param candidates (string|{ name: string })[]
---@param advice string
---@return string
function check.nearest(word, candidates, advice)
  local names = {}
  for i, candidate in ipairs(candidates) do
    names[i] = type(candidate) == "string" and candidate or candidate.name
  end
  local hint = core.suggest(word, names)
  return hint ~= "" and hint or advice
end

---Wraps every function of a table with `check.entry`, in place.
---@generic T: table
---@param functions T
---@return T
function check.entries(functions)
  for name, f in pairs(functions) do
    functions[name] = type(f) == "function" and core.entry(f) or f
  end
  return functions
end

---@param shape integer[]
---@return string text such as "[3, 7]"
function check.shape_text(shape)
  return "[" .. table.concat(shape, ", ") .. "]"
end

local MOST_LISTED = 10

---@param items string[]
---@param separator string
---@return string text the first few, and how many more there are
function check.listed(items, separator)
  local more = #items > MOST_LISTED and ("%sand %d more"):format(separator, #items - MOST_LISTED) or ""
  return table.concat(items, separator, 1, math.min(#items, MOST_LISTED)) .. more
end

---@param count integer
---@param noun string
---@return string text such as "1 rank" or "2 ranks"
function check.counted(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or "s")
end

---@param words (string|number)[]
---@param quote? string
---@return string text such as "a, b or c"
function check.either(words, quote)
  quote = quote or ""
  local text = quote .. table.concat(words, quote .. ", " .. quote) .. quote
  return (text:gsub(", ([^,]*)$", " or %1"))
end

---Whether it is a tensor, which has values.
---@param value any
---@return boolean
function check.is_tensor(value)
  return getmetatable(value) == core.Tensor
end

---Whether it is a variable of a program, which has only a shape.
---@param value any
---@return boolean
function check.is_variable(value)
  return getmetatable(value) == core.Variable
end

---@param value any
---@return boolean
function check.is_value(value)
  return check.is_tensor(value) or check.is_variable(value)
end

---@type table<string, integer>
check.DTYPE_BYTES = {}
---@type table<string, boolean>
check.FLOATS = {}
---@type string[]
check.FLOAT_NAMES = {}
local DTYPE_NAMES = {}
for i, dtype in ipairs(core.dtypes) do
  DTYPE_NAMES[i], check.DTYPE_BYTES[dtype.name] = dtype.name, dtype.bytes
  if dtype.is_float then
    check.FLOATS[dtype.name] = true
    table.insert(check.FLOAT_NAMES, dtype.name)
  end
end

---@param value any
local function is_integer(value)
  return type(value) == "number" and math.tointeger(value) ~= nil
end

---@param value any
local function is_shape(value)
  if type(value) ~= "table" then
    return false
  end
  for key, size in pairs(value) do
    if not (is_integer(size) and size >= 0 and is_integer(key) and key >= 1 and key <= #value) then
      return false
    end
  end
  return true
end

---@param name string
local function of_type(name)
  return function(value)
    return type(value) == name
  end
end

---@type table<string, { [1]: string, [2]: fun(value: any): any }>
local KINDS = {
  any = {
    "given",
    function(value)
      return value ~= nil
    end,
  },
  number = {
    "a number",
    function(value)
      return type(value) == "number" and value == value
    end,
  },
  ["function"] = {
    "a function",
    function(value)
      local meta = getmetatable(value)
      return type(value) == "function" or type(meta) == "table" and meta.__call
    end,
  },
  dtype = {
    ("a dtype (%s)"):format(table.concat(DTYPE_NAMES, ", ")),
    function(value)
      return check.DTYPE_BYTES[value]
    end,
  },
  scope = {
    "an ms.Scope",
    function(value)
      return getmetatable(value) == core.Scope
    end,
  },
  integer = { "an integer", is_integer },
  shape = { "a list of sizes such as { 2, 3 }", is_shape },
  string = { "a string", of_type "string" },
  boolean = { "a boolean", of_type "boolean" },
  table = { "a table", of_type "table" },
  value = { "a tensor or variable", check.is_value },
  tensor = { "a tensor", check.is_tensor },
  variable = { "a variable", check.is_variable },
}

---@class ms.Rule
---@field [1] string kinds, as in "number|function"
---@field [2]? any the default
---@field required? boolean
---@field min? number
---@field max? number
---@field above? number
---@field below? number
---@field choices? string[] for a string
---@field nullable? boolean in another program's file, null means none
---@field each? ms.Rule there, for the elements of a list

---Shows the elements of a short list, which is often a shape with one bad size.
---@param value any
local function show(value)
  if type(value) ~= "table" or getmetatable(value) or #value == 0 or #value > 8 then
    return check.describe(value)
  end
  local parts = {}
  for i = 1, #value do
    parts[i] = check.describe(value[i])
  end
  return "{ " .. table.concat(parts, ", ") .. " }"
end

---@param value number
---@param rule ms.Rule
---@return string? bound the one that it breaks
local function broken_bound(value, rule)
  return rule.min and value < rule.min and "at least " .. rule.min
    or rule.max and value > rule.max and "at most " .. rule.max
    or rule.above and value <= rule.above and "above " .. rule.above
    or rule.below and value >= rule.below and "below " .. rule.below
    or nil
end

---@param what string
---@param name string
---@param value string
---@param choices string[]
local function check_choice(what, name, value, choices)
  for _, choice in ipairs(choices) do
    if choice == value then
      return
    end
  end
  local allowed = check.either(choices, "'")
  check.fail("%s: %s must be %s, not '%s'%s", what, name, allowed, value, check.suggest(value, choices))
end

---The kinds in a text such as "number|function". Checks are much of the time that a graph takes to build.
---@type table<string, string[]>
local kinds_in = setmetatable({}, {
  __index = function(known, text)
    local kinds = {}
    for kind in text:gmatch "[^|]+" do
      kinds[#kinds + 1] = kind
    end
    known[text] = kinds
    return kinds
  end,
})

local NO_BOUNDS = {}

---Checks one value, and gives it back. A whole float comes back as an integer where one is asked for.
---@param what string the function or layer, for the message
---@param name string
---@param value any
---@param rule ms.Rule|string
---@return any
function check.argument(what, name, value, rule)
  local kinds = kinds_in[type(rule) == "string" and rule or rule[1]]
  rule = type(rule) == "table" and rule or NO_BOUNDS
  for i = 1, #kinds do
    local kind = kinds[i]
    if KINDS[kind][2](value) then
      local bound = type(value) == "number" and broken_bound(value, rule)
      if bound then
        check.fail("%s: %s must be %s, not %s", what, name, bound, value)
      elseif rule.choices and type(value) == "string" then
        check_choice(what, name, value, rule.choices)
      end
      return kind == "integer" and math.tointeger(value) or value
    end
  end
  local wanted, hint = {}, ""
  for i, kind in ipairs(kinds) do
    wanted[i] = KINDS[kind][1]
  end
  if kinds[1] == "dtype" and type(value) == "string" then
    hint = check.suggest(value, sorted.keys(check.DTYPE_BYTES))
  end
  check.fail("%s: %s must be %s, not %s%s", what, name, table.concat(wanted, " or "), show(value), hint)
end

---Checks each element of a list, and gives a copy.
---@param what string
---@param name string
---@param list table
---@param rule ms.Rule|string
---@return any[]
function check.list(what, name, list, rule)
  local copy = {}
  for key, value in sorted.pairs(list) do
    if math.type(key) ~= "integer" or key < 1 or key > #list then
      check.fail("%s: %s must be a list, not a table with the key %s", what, name, key)
    end
    copy[key] = check.argument(what, "each of " .. name, value, rule)
  end
  return copy
end

---Checks a table of options, and gives a copy with the defaults filled in.
---@param what string
---@param given? table
---@param spec table<string, ms.Rule>
---@return table
function check.options(what, given, spec)
  if given ~= nil and (type(given) ~= "table" or getmetatable(given) and getmetatable(given).__name) then
    check.fail("%s: the options must be a table of names and values, not %s", what, check.describe(given))
  end
  local options = {}
  for name, value in sorted.pairs(given or options) do
    if not spec[name] then
      local names = sorted.keys(spec)
      local hint = check.nearest(tostring(name), names, "; use " .. check.either(names))
      check.fail("%s: unknown option '%s'%s", what, name, hint)
    end
    options[name] = check.argument(what, name, value, spec[name])
  end
  local missing
  for name, rule in pairs(spec) do
    if options[name] == nil then
      options[name] = rule[2]
      if rule.required and (not missing or name < missing) then
        missing = name
      end
    end
  end
  if missing then
    check.fail("%s: the option '%s' is required", what, missing)
  end
  return options
end

return check
