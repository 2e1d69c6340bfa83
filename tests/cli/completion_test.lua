local Process = require "tests.console.process"
local core = require "moonshard.core"
local shell = require "tests.shell"
local t = require "tests.support"

local PROGRAM, ROOT = core.real_path(t.program), core.real_path "."

-- The answer's first line and its words, for a line that ends at the cursor.
local function complete(line, folder)
  local words = { "-c", 'cd "$1" && shift && exec "$@"', "sh", folder or ".", PROGRAM, "--complete" }
  for word in (line .. " "):gmatch "(%S*) " do
    table.insert(words, word)
  end
  local result = t.run(words, { program = "sh" })
  t.equal({ result.code, result.stderr }, { 0, "" }, line)
  return (result.stdout:gsub("\t[^\n]*", ""):gsub("\n$", ""):gsub("\n", " "))
end

t.test("commands, flags, scripts and choices complete where each may stand", function()
  for line, expected in pairs {
    ["do"] = "nothing doctor download",
    ["--v"] = "nothing --version",
    ["run --r"] = "nothing --restarts",
    ["check --r"] = "nothing",
    ["run -n "] = "nothing",
    ["run --profile "] = "files",
    ["run -n 2 --hosts a:2 pretrain_g"] = "files pretrain_gpt",
    ["launch -n 2 py"] = "programs",
    ["run -n 2 pretrain_gpt --bf16 --optimizer "] = "nothing adam lamb muon sgd",
    ["run dpo --loss-type=s"] = "nothing sigmoid",
    ["run finetune --lr -1 --data-path a "] = "files",
    ["plan --search -n 8 generate --top"] = "nothing --top-k --top-p",
    ["convert a b --to "] = "nothing hf moonshard peft safetensors",
    ["inspect --verify "] = "files",
    ["run gan "] = "files",
  } do
    t.equal(complete(line), expected, line)
  end
end)

t.test("a user's script is never run, even under a built-in one's name", function()
  local folder = t.path()
  core.make_folders(folder)
  for _, name in ipairs { "own.lua", "finetune", "argparse.lua" } do
    core.write_file(folder .. "/" .. name, "io.open('ran', 'w') require('moonshard').training.parse(arg)")
  end
  t.equal({ complete("run own.lua --", folder), complete("run finetune --", folder) }, { "nothing", "nothing" })
  t.equal(complete("run dpo --bet", folder), "nothing --beta")
  t.equal(core.stat(folder .. "/ran"), nil)
end)

t.test("the flags of each command and script in Lua are those of its --help", { slow = true }, function()
  local lines = { "plan", "download", "convert", "inspect", "tokenize" }
  for _, name in ipairs(core.list_folder "scripts") do
    local is_tool = name:find "%.lua$" and name ~= "gan.lua" and name ~= "regression.lua" -- those two take no flags
    table.insert(lines, is_tool and "run " .. name:gsub("%.lua$", "") or nil)
  end
  for _, line in ipairs(lines) do
    local flags, help = {}, t.run({ "-c", '"$0" ' .. line .. " --help", PROGRAM }, { program = "sh" }).stdout
    for indent, flag in help:gmatch "\n( +)(%-[^\n]*)" do -- the descriptions begin at column 40
      for name in (#indent < 40 and " " .. flag:gsub("  .*", "") or ""):gmatch " (%-[%w_-]+)" do
        table.insert(flags, name)
      end
    end
    for alias in help:gmatch ";%s+also%s+(%-[%w_-]+)" do
      table.insert(flags, alias)
    end
    table.sort(flags)
    t.equal(complete(line .. " -"), "nothing " .. table.concat(flags, " "), line)
  end
end)

-- Each line is typed, with its tabs, for a moonshard that then only prints its arguments.
local function check_shell(command, setup)
  local folder = t.path()
  core.make_folders(folder .. "/pretend dir")
  core.write_file(folder .. "/pretend dir/a.lua", "")
  local stand_in = [[moonshard() { if [ "$1" = --complete ]; then %s "$@"; else printf '<%%s>' "$@" 'end'; fi; }]]
  local term <close> = Process.shell(("cd %s; HOME=$PWD exec %s"):format(shell.quote(folder), command))
  term:type(("%s; %s; echo $((6 * 7))ready\n"):format(stand_in:format(shell.quote(PROGRAM)), setup))
  term:await "42ready"
  for _, case in ipairs {
    { "ru\t--hos\ta:2 fine\t--optimi\tmu\t", "<run><--hosts><a:2><finetune><--optimizer><muon>" },
    { "run prete\t\t", "<run><pretend dir/a.lua>" },
    { "run dpo --loss-type=hi\t--load=prete\t\t", "<run><dpo><--loss-type=hinge><--load=pretend dir/a.lua>" },
    { "run --threads prete\t", "<run><--threads><prete>" },
  } do
    term:type("moonshard " .. case[1] .. "\n")
    t.equal(select(2, term:await "(<run>.*)<end>"), case[2])
  end
  term:type "exit\n"
  t.equal(term:finish(), 0)
end

t.test("bash completes words and files", { slow = true }, function()
  check_shell("bash --norc", "source " .. shell.quote(ROOT .. "/scripts/packaging/bash-completion.sh"))
end)

t.test("zsh completes words and files, by source and from its fpath", { slow = true }, function()
  local file, start = shell.quote(ROOT .. "/scripts/packaging/zsh-completion.zsh"), "autoload compinit; compinit -u -D"
  check_shell("zsh -f", ("%s; source %s"):format(start, file))
  check_shell("zsh -f", ("mkdir f; cp %s f/_moonshard; fpath=($PWD/f $fpath); %s"):format(file, start))
end)
