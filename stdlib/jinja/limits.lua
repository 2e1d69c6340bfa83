-- What a template may use up, and its errors. A template never yields, so one set of counters serves them all.
local limits = {
  SOURCE = 1 << 20, -- bytes
  DEPTH = 200, -- of syntax, and of values
  CALLS = 50, -- macros inside macros
  STEPS = 10000000,
  TEXT = 1 << 24, -- bytes of the output, and of any string
  ITEMS = 100000, -- of a range, or of a repeated list
  line = 1, -- where the template is
}

local BYTES_A_STEP = 64
local Fault = {}
local steps = 0

---@param format string
---@param ... any
function limits.fail(format, ...)
  error(setmetatable({ message = format:format(...) }, Fault))
end

---@param feature string
---@param ... any
function limits.lacks(feature, ...)
  limits.fail("%s is not supported", feature:format(...))
end

---@param count number
function limits.spend(count)
  steps = steps - count
  if steps < 0 then
    limits.fail("the template takes more than %d steps", limits.STEPS)
  end
end

---Pays for reading or copying.
---@param bytes number
function limits.scan(bytes)
  limits.spend(1 + bytes // BYTES_A_STEP)
end

---@param bytes number of a string that is about to be made
function limits.fit(bytes)
  if bytes > limits.TEXT then
    limits.fail("the template makes a string of more than %d MiB", limits.TEXT >> 20)
  end
end

---@param depth? integer
---@return integer deeper
function limits.descend(depth)
  depth = (depth or 0) + 1
  if depth > limits.DEPTH then
    limits.fail("the nesting is more than %d deep", limits.DEPTH)
  end
  return depth
end

---Calls a function with a full budget. An error that is not the template's is raised again.
---@generic T
---@param work fun(): T
---@return T? result
---@return string? problem
function limits.run(work)
  steps, limits.line = limits.STEPS, 1
  local ok, result = pcall(work)
  if ok then
    return result
  elseif getmetatable(result) ~= Fault then
    error(result, 0)
  end
  return nil, ("line %d: %s"):format(limits.line, result.message)
end

return limits
