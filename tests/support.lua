-- What a Lua test file uses. tests/run.lua runs such files; CONTRIBUTING.md describes both.
local shell = require "tests.shell"

local t = { tests = {} }

t.build = os.getenv("MOONSHARD_TEST_BUILD") or "build"
t.program = t.build .. "/moonshard"
t.lua = os.getenv("LUA") or "lua5.4" -- the stock interpreter, and its name for pkg-config
t.sanitized = os.getenv("MOONSHARD_TEST_SANITIZED") ~= nil

local function check_keys(what, options, known)
  for key in pairs(options) do
    if not known[key] then
      error(("%s has no option '%s'"):format(what, key), 3)
    end
  end
end

-- options: ranks (a count or a list of counts), slow (only in `make test-full`), exhaustive (only in
-- `make test-exhaustive`), timeout (seconds).
function t.test(claim, options, body)
  if body == nil then
    options, body = {}, options
  end
  check_keys("t.test", options, { ranks = true, slow = true, exhaustive = true, timeout = true })
  assert(type(claim) == "string" and type(body) == "function", "t.test takes a claim, options and a function")
  local ranks = type(options.ranks) == "table" and options.ranks or { options.ranks or 1 }
  local tier = options.slow and "slow" or "quick"
  if options.exhaustive then
    tier = "exhaustive"
  end
  table.insert(t.tests, { claim = claim, body = body, ranks = ranks, tier = tier, timeout = options.timeout })
end

t.Skip = {}

function t.skip(why)
  error(setmetatable({ why = why }, t.Skip))
end

local function show(value)
  if math.type(value) == "float" then
    return ("%.9g"):format(value)
  end
  return type(value) == "string" and ("%q"):format(value) or tostring(value)
end

local function plain(value)
  return type(value) == "userdata" and require("moonshard").is_tensor(value) and value:totable() or value
end

-- The first place where two values differ, or nil. NaN equals NaN.
local function difference(got, want, rtol, atol)
  got, want = plain(got), plain(want)
  if type(got) == "table" and type(want) == "table" and not rawequal(got, want) then
    if #got ~= #want then
      return (": got %d items, expected %d"):format(#got, #want)
    end
    for key, value in pairs(want) do
      local found = difference(got[key], value, rtol, atol)
      if found then
        return ("[%s]%s"):format(show(key), found)
      end
    end
    for key, value in pairs(got) do
      if want[key] == nil then
        return ("[%s]: got %s, expected nothing"):format(show(key), show(value))
      end
    end
    return nil
  end
  if got == want or (got ~= got and want ~= want) then
    return nil
  end
  local finite = type(got) == "number" and type(want) == "number" and math.abs(want) < math.huge
  if finite and rtol and math.abs(got - want) <= atol + rtol * math.abs(want) then
    return nil
  end
  local tolerance = finite and rtol and (" (rtol %g, atol %g)"):format(rtol, atol) or ""
  return (": got %s, expected %s%s"):format(show(got), show(want), tolerance)
end

-- Numbers, strings, nested tables and tensors.
function t.equal(got, want, label)
  local found = difference(got, want)
  if found then
    error((label or "value") .. found, 2)
  end
end

-- Passes if |got - want| <= atol + rtol * |want| everywhere.
function t.close(got, want, options, label)
  options = options or {}
  check_keys("t.close", options, { rtol = true, atol = true })
  local given = options.rtol or options.atol
  local found = difference(got, want, options.rtol or given and 0 or 1e-5, options.atol or given and 0 or 1e-6)
  if found then
    error((label or "value") .. found, 2)
  end
end

local function check_parts(text, ...)
  for _, part in ipairs { ... } do
    if not text:find(part, 1, true) then
      error(("%s is missing from:\n%s"):format(show(part), text), 3)
    end
  end
end

-- Each further argument is plain text that `text` must contain.
function t.contains(text, ...)
  check_parts(text, ...)
end

-- Returns the message.
function t.fails(body, ...)
  local ok, message = pcall(body)
  if ok then
    error("expected an error, but there was none", 2)
  elseif getmetatable(message) == t.Skip then
    error(message)
  end
  check_parts(tostring(message), ...)
  return message
end

local files = 0

-- A new path in a folder that the runner removes. Each rank gets its own.
function t.path(suffix)
  files = files + 1
  local folder = assert(os.getenv("MOONSHARD_TEST_FOLDER"), "start tests with tests/run.lua")
  return ("%s/%d-%d%s"):format(folder, require("moonshard").rank(), files, suffix or "")
end

function t.file(text, suffix)
  return shell.write(t.path(suffix), text)
end

t.read = shell.read

-- Runs moonshard, or options.program on options.ranks ranks. Other options: stdin, env, timeout.
-- Returns { code, stdout, stderr }.
function t.run(arguments, options)
  options = options or {}
  check_keys("t.run", options, { program = true, ranks = true, stdin = true, env = true, timeout = true })
  local words = { options.program or t.program, table.unpack(arguments) }
  if options.ranks then
    words = { t.program, "launch", "-n", options.ranks, table.unpack(words) }
  end
  local timeout = (options.timeout or 120) * (t.sanitized and 5 or 1)
  local result = shell.run(words, { stdin = options.stdin, env = options.env, timeout = timeout })
  if result.code == 124 then
    error(("%s ran for more than %g s:\n%s"):format(table.concat(words, " "), timeout, result.stderr), 2)
  elseif t.sanitized and shell.has_sanitizer_report(result) then
    error(result.stderr, 2)
  end
  return result
end

-- How often a lowered program has each op, alone or as a step of a chain.
function t.op_counts(lowered)
  local counts = {}
  for _, op in ipairs(lowered.ops) do
    for name in (op.type .. " " .. (op.attrs and op.attrs.steps or "")):gmatch "%S+" do
      counts[name] = (counts[name] or 0) + 1
    end
  end
  return counts
end

return t
