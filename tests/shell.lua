-- Runs programs and reads files, for the tests and their runner.
local shell = {}

function shell.quote(word)
  return "'" .. tostring(word):gsub("'", [['\'']]) .. "'"
end

function shell.read(path)
  local file <close> = assert(io.open(path, "rb"))
  return file:read("a")
end

function shell.write(path, text, mode)
  local file <close> = assert(io.open(path, mode or "wb"))
  assert(file:write(text))
  return path
end

-- The exit code is 124 after `options.timeout` seconds. A variable that is false in `options.env` is unset.
function shell.run(words, options)
  local unset, set, quoted = {}, {}, {}
  for name, value in pairs(options.env or {}) do
    table.insert(value and set or unset, value and shell.quote(name .. "=" .. value) or "-u " .. shell.quote(name))
  end
  for i, word in ipairs(words) do
    quoted[i] = shell.quote(word)
  end
  local stdin, stdout, stderr = shell.write(os.tmpname(), options.stdin or ""), os.tmpname(), os.tmpname()
  -- In the foreground, so that Ctrl-C reaches the program.
  local _, how, code = os.execute(("exec env %s %s timeout --foreground -k 5 %s %s <%s >%s 2>%s"):format(
    table.concat(unset, " "), table.concat(set, " "), options.timeout, table.concat(quoted, " "),
    shell.quote(stdin), shell.quote(stdout), shell.quote(stderr)))
  local result = { code = how == "exit" and code or 128 + code }
  result.stdout, result.stderr = shell.read(stdout), shell.read(stderr)
  for _, path in ipairs { stdin, stdout, stderr } do
    os.remove(path)
  end
  return result
end

-- A leak does not change the exit code of every program, so the output is searched too.
function shell.has_sanitizer_report(result)
  return (result.stdout .. result.stderr):find("ERROR: LeakSanitizer", 1, true) ~= nil
end

return shell
