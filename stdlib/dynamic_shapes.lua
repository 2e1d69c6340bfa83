-- Sizes of -1, which each run's feeds fix. A native program has static shapes, so a hand-built one keeps a journal of
-- its changes, and that is played again for each set of fed shapes. While it is being built, a stand-in takes the place
-- of -1. A twin is built with another stand-in, and the sizes in which the two differ are the open ones.
local check = require "moonshard.check"
local core = require "moonshard.core"

local dynamic_shapes = {}

local STAND_IN, TWIN_STAND_IN = 5040, 7560 -- with many divisors, for reshapes
local NUMBER = "%d[%d.e+-]*"

---@class ms.Journal
---@field [integer] table a method of the native program, or "set", "open" or "same", and its arguments
---@field declared table<string, integer[]> by variable, the shapes that have a -1
---@field opened table<string, integer[]> those of them that are read before they are written, and so are fed
---@field twin? { handle: any, played: integer }

local get_field, set_field = core.Variable.__index, core.Variable.__newindex

---A deep copy, so that the script may change its own tables. Variables become those of `handle`, if it is given.
---@param value any
---@param handle? any
local function copy(value, handle)
  if handle and check.is_variable(value) then
    return handle:find_var(value.name)
  elseif type(value) ~= "table" or getmetatable(value) then
    return value
  end
  local result = {}
  for key, item in pairs(value) do
    result[key] = copy(item, handle)
  end
  return result
end

---@param original? ms.Journal
---@param for_test? boolean
---@return ms.Journal journal an empty one, or that of a clone
function dynamic_shapes.journal(original, for_test)
  if not original then
    return { declared = {}, opened = {} }
  end
  local journal = { declared = copy(original.declared), opened = copy(original.opened) }
  table.move(original, 1, #original, 1, journal)[#original + 1] = { "clone", {}, for_test, n = 3 }
  return journal
end

---@param shape integer[]
---@param size integer
---@return integer[]
local function filled(shape, size)
  local result = {}
  for axis, declared in ipairs(shape) do
    result[axis] = declared == -1 and size or declared
  end
  return result
end

---@param journal ms.Journal
---@param into { handle: any, played: integer }
---@param shapes table<string, integer[]> of the opened variables; the others get the twin's stand-in
---@return any handle
local function play(journal, into, shapes)
  for i = into.played + 1, #journal do
    local handle, entry = into.handle, copy(journal[i], into.handle)
    if entry[1] == "set" then
      set_field(entry[2], entry[3], entry[4])
    elseif entry[1] == "open" then
      local name = entry[2].name
      handle:create_var(name, shapes[name] or filled(journal.opened[name], TWIN_STAND_IN), get_field(entry[2], "dtype"))
    elseif entry[1] == "same" then
      local first = check.shape_text(get_field(entry[2], "shape"))
      local second = check.shape_text(get_field(entry[3], "shape"))
      if first ~= second then
        check.fail(entry[4], first, second)
      end
    elseif entry[1] == "clone" then
      into.handle = handle:clone(entry[2], entry[3])
    else
      handle[entry[1]](handle, table.unpack(entry, 2, entry.n))
    end
    into.played = i
  end
  return into.handle
end

---@param program ms.Program
---@return any handle nil if no size is open
function dynamic_shapes.twin(program)
  local journal = program.journal
  if not next(journal.opened) then
    return nil
  end
  journal.twin = journal.twin or { handle = core.new_program {}, played = 0 }
  return play(journal, journal.twin, {})
end

---Puts -1 where the twin's description differs: in an integer, in a text, or deep in a table. A text's fractions get ?.
---@generic T
---@param own T
---@param twin any
---@return T
function dynamic_shapes.merge(own, twin)
  if type(own) == "table" and type(twin) == "table" then
    for key, item in pairs(own) do
      own[key] = dynamic_shapes.merge(item, twin[key])
    end
  elseif type(own) == "string" and type(twin) == "string" then
    local numbers = twin:gmatch(NUMBER)
    return (own:gsub(NUMBER, function(number)
      if number ~= numbers() then
        return number:find "%D" and "?" or "-1"
      end
    end))
  elseif math.type(own) == "integer" and own ~= twin then
    return -1
  end
  return own
end

---Gives each variable of the list that has only a shape with -1 its stand-in, since it is about to be read.
---@param program ms.Program
---@param variables (ms.Variable|false)[]
function dynamic_shapes.read(program, variables)
  local journal = program.journal
  for _, variable in ipairs(next(journal.declared) and variables or {}) do
    local shape = variable and variable.program == program and journal.declared[variable.name]
    if variable and shape and not get_field(variable, "shape") and not variable.persistable then
      program.handle:create_var(variable.name, filled(shape, STAND_IN), variable.dtype)
      journal.opened[variable.name], journal[#journal + 1] = shape, { "open", variable }
    end
  end
end

---Makes every run check that the feeds give two variables one shape.
---@param first ms.Variable
---@param second ms.Variable
---@param message string a format for the two shapes
function dynamic_shapes.keep_equal(first, second, message)
  dynamic_shapes.read(first.program, { first, second })
  table.insert(first.program.journal, { "same", first, second, message })
end

---Calls a method of the native program that changes it.
---@param program ms.Program
---@param method string
---@return any
function dynamic_shapes.change(program, method, ...)
  local handle, journal = program.handle, program.journal
  if program.logical then -- its shapes are known
    return handle[method](handle, ...)
  end
  local ok, result = pcall(handle[method], handle, ...)
  if not ok then
    error(next(journal.opened) and result:gsub("%f[%d]" .. STAND_IN .. "%f[%D]", "-1") or result, 0)
  end
  journal[#journal + 1] = copy(table.pack(method, ...))
  return result
end

---The native program for these feeds.
---@param program ms.Program
---@param fed table<string, integer[]> shapes, by name
---@return any handle
function dynamic_shapes.fix(program, fed)
  local journal, shapes, any = program.journal, {}, STAND_IN
  if not next(journal.opened) then
    return program.handle
  end
  local texts = {}
  for name, shape in pairs(fed) do
    local declared = journal.opened[name]
    local fits = declared and #shape == #declared
    for axis, size in ipairs(fits and declared or {}) do
      if size == -1 then
        any = math.min(any, shape[axis])
      elseif size ~= shape[axis] then
        fits = false
      end
    end
    if declared and not fits then
      local have, want = check.shape_text(shape), check.shape_text(declared)
      check.fail("run: the feed '%s' has shape %s, but its variable has %s", name, have, want)
    end
    texts[#texts + 1] = declared and ("'%s' as %s"):format(name, check.shape_text(shape)) or nil
  end
  for name, declared in pairs(journal.opened) do
    shapes[name] = fed[name] or filled(declared, any) -- compiling names a feed that is needed and missing
  end
  local ok, result = pcall(play, journal, { handle = core.new_program {}, played = 0 }, shapes)
  if not ok then
    table.sort(texts)
    error(("%s (the feeds give %s)"):format(result, table.concat(texts, ", ")), 0)
  end
  return result
end

---@param variable ms.Variable
---@param key any
function core.Variable.__index(variable, key)
  local value = get_field(variable, key)
  if key ~= "shape" and (value or key ~= "ndim" and key ~= "dtype") then
    return value
  end
  local program, name = get_field(variable, "program"), get_field(variable, "name")
  if not value then
    local declared = program.journal.declared[name]
    if not declared then
      return value
    elseif key == "shape" then
      return copy(declared)
    end
    return key == "ndim" and #declared or "float32"
  end
  local twin = dynamic_shapes.twin(program)
  return twin and dynamic_shapes.merge(value, get_field(twin:find_var(name), key)) or value
end

---@param variable ms.Variable
---@param key any
---@param value any
function core.Variable.__newindex(variable, key, value)
  set_field(variable, key, value)
  table.insert(get_field(variable, "program").journal, { "set", variable, key, value })
end

return dynamic_shapes
