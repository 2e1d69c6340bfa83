-- Someone who follows a page: a shell in a fresh folder that looks like a checkout after `make`.
local core = require "moonshard.core"
local hub = require "tests.hub.support"
local merged = require("tests.pipeline.support").merged
local ms = require "moonshard"
local shell = require "tests.shell"
local t = require "tests.support"

---@class tests.Reader
---@field folder string where the shell is
---@field env table<string, string|false> the shell's environment
---@field shortens boolean whether `run` appends its flags
---@field private own string the stand-ins, the hub's models and the shell's state
local Reader = {}
Reader.__index = Reader

-- `make test-guides`: the real hub, and whole runs.
Reader.real = os.getenv "MOONSHARD_TEST_GUIDES" == "real"
Reader.PATIENCE = Reader.real and 7200 or 500 -- seconds

function Reader.new()
  local folder, own, root = t.path(), t.path(), core.real_path "."
  core.make_folders(folder .. "/build")
  core.make_folders(own)
  local env = Reader.real and {} or hub.environment(own .. "/huggingface")
  env.CHECKOUT, env.BUILT, env.PATH = root, core.real_path(t.build), own .. ":" .. os.getenv "PATH"
  env.MOONSHARD_HISTORY, env.USER = "", "moonshard-test-" .. select(2, core.host_and_process())
  if not Reader.real then
    env.MOCK_MODELS, env.XDG_CACHE_HOME = own .. "/models", own .. "/cache"
  end
  local self = setmetatable({ folder = folder, own = own, env = env, shortens = not Reader.real }, Reader)
  shell.write(own .. "/state", "")
  self:run(([[
    ln -s "$CHECKOUT"/{README.md,docs,scripts} .
    for link in build/moonshard %s/{moonshard,make,srun,sbatch,scontrol,ssh}; do
      ln -s "$CHECKOUT/tests/manual/standins.sh" "$link"
    done]]):format(shell.quote(own)))
  return self
end

-- What one block leaves for the next: the folder, the PATH, and variables in lower case.
local SESSION = [[
set -e -o pipefail
. "$1/state"
%s
{ declare -p PATH $(compgen -v | grep '^[a-z]'); printf 'cd %%q\n' "$PWD"; } >"$1/state"
printf %%s "$PWD" >"$1/folder"]]

---Runs commands in bash, each of which must succeed. `flags` shortens long runs: { finetune = "--epochs 1" } appends
---that to each command of moonshard that has the word finetune.
---@param commands string
---@param options? { flags?: table<string, string>, stdin?: string }
---@return string stdout
---@return string stderr
function Reader:run(commands, options)
  options = options or {}
  local env = merged(self.env)
  for word, flags in pairs(self.shortens and options.flags or {}) do
    env["FLAGS_" .. word] = flags
  end
  local words = { "-C", self.folder, "bash", "-c", SESSION:format(commands), "bash", self.own }
  local result = t.run(words, { program = "env", env = env, stdin = options.stdin, timeout = Reader.PATIENCE })
  if result.code ~= 0 then
    error(("exit code %d from\n%s\n%s%s"):format(result.code, commands, result.stdout, result.stderr), 2)
  end
  self.folder = t.read(self.own .. "/folder")
  return result.stdout, result.stderr
end

---@param name string
function Reader:path(name)
  return self.folder .. "/" .. name
end

---@param name string
function Reader:read(name)
  return t.read(self:path(name))
end

---@param name string
---@param text string
function Reader:save(name, text)
  shell.write(self:path(name), text)
end

---Puts a model on the mock hub, unless the real one is in use.
---@param name string as in ORG/NAME
---@param model table a family's model, which gets random weights
---@param files table<string, string> its tokenizer: each file's name, and where that is
function Reader:publish(name, model, files)
  if Reader.real then
    return
  end
  local folder = self.env.MOCK_MODELS .. "/" .. name
  core.make_folders(folder:match "(.*)/")
  local trainer <close> = ms.Trainer { model = model, files = files }
  trainer:prepare { tokens = ms.tensor({ { 0 } }, "int64") }
  trainer:export(folder)
  shell.write(folder .. "/tree.json", ms.json.encode(hub.listing(folder)))
  local renaming = "local request = ... request.path = request.path:gsub(%q, 'org/tiny')"
  shell.write(folder .. "/odd.lua", renaming:format((name:gsub("%p", "%%%0"))))
end

---The numbers that a pattern captures, one for each match.
---@param text string
---@param pattern string
---@return number[]
function Reader.numbers(text, pattern)
  local list = {}
  for number in text:gmatch(pattern) do
    list[#list + 1] = assert(tonumber(number), number)
  end
  assert(#list > 0, ("nothing matches %q in:\n%s"):format(pattern, text))
  return list
end

return Reader
