-- `moonshard download` against a mock hub on loopback, and the names that then stand for what it fetched.
local core = require "moonshard.core"
local ms = require "moonshard"
local shell = require "tests.shell"
local support = require "tests.hub.support"
local t = require "tests.support"

local COMMIT, NEXT_COMMIT, TOKEN = ("1a"):rep(20), ("2b"):rep(20), "hf_mock-token"
local SHARD = "model-00002-of-00002.safetensors"
local UNWANTED = { "README.md", "pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "consolidated.safetensors" }
table.move({ "../escape.py", "additional_chat_templates/../../x.jinja" }, 1, 2, #UNWANTED + 1, UNWANTED)

local published -- a model's folder, and its files as the hub lists them

local function publish()
  local folder = t.path()
  local model = ms.models.gpt { vocabulary = 3, width = 8, layers = 1, heads = 2, context = 4 }
  local trainer <close> = ms.Trainer { model = model }
  local tokens = ms.tensor({ { 0, 1 } }, "int64")
  trainer:prepare { tokens = tokens, labels = tokens }
  ms.formats.export(trainer:source(), folder, { shard_size = 2600 })
  core.write_file(folder .. "/vocab.json", '{"a": 0, "b": 1, "ab": 2}')
  core.write_file(folder .. "/merges.txt", "#version: 0.2\na b\n")
  core.make_folders(folder .. "/additional_chat_templates")
  core.write_file(folder .. "/additional_chat_templates/tools.jinja", "")
  return { folder = folder, entries = ms.json.encode(support.listing(folder)) }
end

---A hub with the model org/tiny, and an empty cache.
local function new_hub()
  published = published or publish()
  local hub = { folder = t.path(), home = t.path(), entries = ms.json.decode(published.entries), by_name = {} }
  t.equal(t.run({ "-R", published.folder, hub.folder }, { program = "cp" }).code, 0)
  for _, name in ipairs(UNWANTED) do
    table.insert(hub.entries, { type = "file", path = name, size = 1, oid = ("f"):rep(40) })
  end
  for _, entry in ipairs(hub.entries) do
    hub.by_name[entry.path] = entry
  end
  hub.cached = hub.home .. "/hub/models--org--tiny"
  hub.snapshot, hub.blob = hub.cached .. "/snapshots/" .. COMMIT, hub.cached .. "/blobs/" .. hub.by_name[SHARD].lfs.oid

  ---Runs a line of the shell, in which $0 is the program. `odd` is the body of a function (request, reply, usual).
  function hub.run(line, odd, variables)
    core.write_file(hub.folder .. "/tree.json", ms.json.encode(hub.entries))
    core.write_file(hub.folder .. "/odd.lua", "local request, reply, usual = ...\n" .. (odd or ""))
    core.write_file(hub.folder .. "/log", "")
    local env = support.environment(hub.home)
    env.MOCK_FOLDER, env.MOCK_COMMIT = hub.folder, COMMIT
    for name, value in pairs(variables or {}) do
      env[name] = value
    end
    local words = { "tests/hub/mock.lua", "sh", "-c", line, core.real_path(t.program) }
    local result = t.run(words, { program = t.build .. "/tests/hub_server", env = env })
    result.log = t.read(hub.folder .. "/log")
    assert(not (result.stdout .. result.stderr):find(TOKEN, 1, true), result.stderr)
    assert(not result.stderr:find "signature=", result.stderr)
    return result
  end
  function hub.succeeds(...)
    local result = hub.run(...)
    t.equal(result.code, 0, result.stderr)
    return result
  end
  function hub.fails(...)
    local result = hub.run(...)
    t.equal(result.code, 1, result.stderr)
    return result.stderr, result.log
  end
  function hub.is_whole()
    t.equal(t.read(hub.snapshot .. "/" .. SHARD), t.read(hub.folder .. "/" .. SHARD))
    t.equal(core.stat(hub.blob .. ".incomplete"), nil)
  end
  return hub
end

local DOWNLOAD = '"$0" download org/tiny'
local ON_SHARD = ('if request.path:find("/cdn/%s", 1, true) then '):format(SHARD)

t.test("a download has the cache's layout and only the needed files, and the token stays with the hub", function()
  local hub = new_hub()
  local result = hub.succeeds(DOWNLOAD, nil, { HF_TOKEN = TOKEN })
  t.equal(result.stdout, hub.snapshot .. "\n")
  t.equal(t.read(hub.cached .. "/refs/main"), COMMIT)
  t.equal(core.list_folder(hub.snapshot), core.list_folder(published.folder))
  for _, entry in ipairs(ms.json.decode(published.entries)) do
    local link = hub.snapshot .. "/" .. entry.path
    t.equal(core.real_path(link), core.real_path(hub.cached) .. "/blobs/" .. (entry.lfs or entry).oid)
    t.equal(t.read(link), t.read(published.folder .. "/" .. entry.path))
  end
  t.contains(result.log, "2 /cdn/" .. SHARD)
  for port, token in result.log:gmatch "(%d) %S+ (%S+) %S+\n" do
    t.equal(token, port == "1" and TOKEN or "-")
  end
  local script = t.file([[
    local ms = require "moonshard"
    ms.init {}
    local source, tokens = ms.checkpoint.open "org/tiny", ms.tensor({ { 0, 1 } }, "int64")
    local named = ms.Trainer { model = ms.models.load "org/tiny" }
    local plain = ms.Trainer { model = ms.models.build(source.model) }
    plain:load "org/tiny"
    local batch = { tokens = tokens, labels = tokens }
    assert(named:evaluate(batch).loss == plain:evaluate(batch).loss and not ms.checkpoint.exists "org/tiny")
    print(source.path, ms.tokenizer.load("org/tiny"):encode("ab")[1])
  ]], ".lua")
  result = hub.succeeds('"$0" run ' .. script)
  t.equal({ result.stdout, result.log }, { hub.snapshot .. "\t2\n", "" })
end)

t.test("a name serves every command, unless a folder has it or it is the run's own", { slow = true }, function()
  local hub, work = new_hub(), t.path()
  core.make_folders(work)
  core.write_file(work .. "/text.txt", ("abba"):rep(50))
  local function run(words, expect)
    return (expect or hub.succeeds)(('cd %s && "$0" %s'):format(shell.quote(work), words))
  end
  t.contains(run("inspect org/tiny", hub.fails), "has no model of that name", "`moonshard download org/tiny`")
  hub.succeeds(DOWNLOAD)
  t.contains(run("inspect Org/tiyn", hub.fails), "(did you mean 'org/tiny'?)", "`moonshard download Org/tiyn`")
  local train = "run pretrain_gpt --train-iters 1 --data-path text.txt --seq-length 4 --sample-length 0 --eod-id 0 "
  t.contains(run "inspect org/tiny".stdout, "Model: gpt")
  t.contains(run "convert org/tiny copy --to hf --tokenizer org/tiny".stdout, "wrote")
  t.contains(run(train .. "--load org/tiny").stdout, "starting from '" .. hub.snapshot)
  t.contains(run(train .. "--pretrained-checkpoint org/tiny@" .. COMMIT).stdout, "starting from '" .. hub.snapshot)
  run "run finetune --load org/tiny --data-path text.txt --train-iters 1 --eod-id 0 --lora-rank 1 --export-adapter lora"
  local adapter = ms.json.read(work .. "/lora/adapter_config.json")
  t.equal({ adapter.base_model_name_or_path, adapter.revision }, { "org/tiny", COMMIT })
  core.make_folders(hub.home .. "/hub/models--org--lora/snapshots")
  core.rename(work .. "/lora", hub.home .. "/hub/models--org--lora/snapshots/" .. COMMIT)
  t.contains(run("convert org/tiny merged --to hf --adapter org/lora@" .. COMMIT).stdout, "wrote")
  t.contains(run(train .. "--tokenizer org/tiny --load org/tiny --save org/tiny").stderr, "starts fresh")
  t.contains(run "inspect org/tiny".stdout, "org/tiny/save-0001-step-1")
end)

t.test("the cache is where huggingface_hub's variables put it", { slow = true }, function()
  local hub = new_hub()
  for place, variables in pairs {
    ["/.cache/huggingface/hub"] = {},
    ["/x/huggingface/hub"] = { XDG_CACHE_HOME = hub.home .. "/x" },
    ["/h/hub"] = { XDG_CACHE_HOME = hub.home .. "/x", HF_HOME = "~/h/" },
    ["/a b"] = { HF_HOME = "~/h", HF_HUB_CACHE = "${HOME}/a b" },
  } do
    variables.HOME, variables.HF_HOME = hub.home, variables.HF_HOME or false
    local result = hub.succeeds(DOWNLOAD .. ' && "$0" inspect org/tiny', nil, variables)
    t.contains(result.stdout, hub.home .. place .. "/models--org--tiny/snapshots/")
  end
end)

t.test("a partial copy is named, and a download fetches only what is missing or damaged", { slow = true }, function()
  local hub = new_hub()
  hub.succeeds(DOWNLOAD .. " --no-weights")
  t.contains(hub.fails '"$0" inspect org/tiny', "partial, with no weights", "`moonshard download org/tiny`")
  hub.succeeds(DOWNLOAD)
  core.remove(hub.blob)
  t.contains(hub.fails '"$0" inspect org/tiny', "partial, with no " .. SHARD)
  core.write_file(hub.blob, ("x"):rep(hub.by_name[SHARD].size))
  t.equal(select(2, hub.succeeds(DOWNLOAD).log:gsub("/resolve/", "")), 1)
  hub.is_whole()
end)

t.test("a transfer that breaks off goes on from where it was, in this run or the next", { slow = true }, function()
  local hub = new_hub()
  local size = hub.by_name[SHARD].size
  local cut = "if request.turn == 1 then return usual(request):sub(1, -101) end "
  t.contains(hub.succeeds(DOWNLOAD, ON_SHARD .. cut .. "end").log, (" - %d\n"):format(size - 100))
  hub.is_whole()

  core.remove(hub.cached)
  hub.fails(DOWNLOAD, ON_SHARD .. cut .. 'return reply(404, "") end')
  t.contains(hub.fails '"$0" inspect org/tiny', "no finished download of its revision 'main'")
  local result = hub.succeeds(DOWNLOAD)
  t.contains(result.log .. result.stderr, (" - %d\n"):format(size - 100), "resumed at")
  hub.is_whole()

  local ignores_range = ON_SHARD .. "request.first = nil end"
  for _, case in ipairs { { 10, ignores_range }, { 10 }, { size }, { size + 1 } } do -- of wrong bytes
    core.remove(hub.blob)
    core.write_file(hub.blob .. ".incomplete", ("x"):rep(case[1]))
    hub.succeeds(DOWNLOAD, case[2])
    hub.is_whole()
  end
  core.remove(hub.blob)
  hub.succeeds(DOWNLOAD, 'return request.turn < 3 and reply(429, "", "Retry-After: 0")')
  hub.is_whole()
end)

t.test("wrong bytes stay out of the cache, and a failed update keeps the old commit", { slow = true }, function()
  local hub = new_hub()
  local spoiled = ON_SHARD .. 'return usual(request):sub(1, -5) .. "oops" end'
  t.contains(hub.fails(DOWNLOAD, spoiled), SHARD, "wrong checksum")
  t.equal({ core.stat(hub.blob), core.stat(hub.blob .. ".incomplete"), (core.stat(hub.cached .. "/refs")) }, {})
  hub.succeeds(DOWNLOAD)
  hub.by_name[SHARD].lfs.oid = ("e"):rep(64)
  hub.fails(DOWNLOAD, nil, { MOCK_COMMIT = NEXT_COMMIT })
  hub.succeeds(DOWNLOAD .. " --no-weights", nil, { MOCK_COMMIT = NEXT_COMMIT })
  t.equal(t.read(hub.cached .. "/refs/main"), COMMIT)
end)

t.test("a revision has a name of its own, and offline nothing is asked", { slow = true }, function()
  local hub = new_hub()
  t.contains(hub.succeeds(DOWNLOAD .. " --revision refs/pr/1").log, "/revision/refs%2Fpr%2F1 ")
  t.equal(t.read(hub.cached .. "/refs/refs/pr/1"), COMMIT)
  local result = hub.succeeds(DOWNLOAD .. "@refs/pr/1", nil, { HF_HUB_OFFLINE = "1" })
  t.equal({ result.stdout, result.log }, { hub.snapshot .. "\n", "" })
  local message, log = hub.fails(DOWNLOAD, nil, { HF_HUB_OFFLINE = "True" })
  t.contains(message, "HF_HUB_OFFLINE forbids", "revision 'main'")
  t.equal(log, "")
  for _, name in ipairs { "../tiny", "a/b/c", "org/tiny@../../x", "org/tiny@", "org/a--b" } do
    t.contains(hub.fails('"$0" download ' .. name), "is not a model's name")
  end
end)

t.test("the token's file and a proxy are used", { slow = true }, function()
  local hub = new_hub()
  core.make_folders(hub.home)
  core.write_file(hub.home .. "/token", "\u{FEFF}" .. TOKEN .. "\r\n")
  for _, variable in ipairs { "http_proxy", "HTTP_PROXY" } do
    t.contains(hub.succeeds(variable .. "=$MOCK_OTHER " .. DOWNLOAD).log, "2 /page-2 " .. TOKEN)
  end
  t.contains(hub.succeeds("no_proxy=127.0.0.1 HTTP_PROXY=$MOCK_OTHER " .. DOWNLOAD).log, "1 /page-2 " .. TOKEN)
  t.contains(hub.fails(DOWNLOAD, nil, { HF_TOKEN = TOKEN .. "\nHost: x" }), "HF_TOKEN holds more than a token")
end)

t.test("each refusal says what to do", { slow = true }, function()
  local hub = new_hub()
  t.contains(hub.fails '"$0" download org/absent', "no model 'org/absent', or it is private", "set HF_TOKEN")
  local on_file = 'return request.path:find "resolve" and '
  for odd, part in pairs {
    [on_file .. 'reply(403, "", "X-Error-Code: GatedRepo")'] = "is gated: accept its terms at http://127.0.0.1",
    [on_file .. 'reply(401, "", "X-Error-Message: bad " .. request.token)'] = "bad ***); see that the token in HF_",
    [on_file .. 'reply(302, "", "Location: " .. request.path)'] = "redirects more than 10 times",
    [on_file .. 'reply(302, "", "Location: file://" .. os.getenv "MOCK_FOLDER" .. "/log")'] = "starts with 'file'",
    [on_file .. 'reply(200, ("x"):rep(9999))'] = "bytes that the hub lists",
    [on_file .. 'reply(503, "", "Retry-After: 0")'] = "answers 503",
    ['return reply(404, "", "X-Error-Code: RevisionNotFound")'] = "has no branch, tag or commit 'main'",
    ['return reply(200, "<html>Sign in</html>")'] = "does not answer as a hub does",
    ['return reply(200, [[{"sha": "../../x"}]])'] = "does not give the commit",
    ['return ""'] = "check the network, HF_ENDPOINT and any proxy",
  } do
    t.contains(hub.fails(DOWNLOAD, odd, { HF_TOKEN = TOKEN }), part)
  end
  hub.by_name["config.json"].oid = "../" .. ("0"):rep(37)
  t.contains(hub.fails(DOWNLOAD), "no size or checksum for 'config.json'")
  hub.entries = { { type = "file", path = "q4.gguf", size = 1, oid = ("f"):rep(40) } }
  t.contains(hub.fails(DOWNLOAD), "has a GGUF model (q4.gguf), which Moonshard cannot read")
end)

t.test("a full disk is reported before the transfer or in it, and what has come is kept", { slow = true }, function()
  local hub = new_hub()
  local size = hub.by_name[SHARD].size
  hub.by_name[SHARD].lfs.size = 1 << 60
  local message, log = hub.fails(DOWNLOAD)
  t.contains(message, "free; make room, or set HF_HUB_CACHE")
  assert(not log:find "/cdn/", log)
  hub.by_name[SHARD].lfs.size = size
  t.contains(hub.fails("ulimit -f 3; " .. DOWNLOAD), "cannot write", "File too large; make room")
  t.contains(hub.succeeds(DOWNLOAD).stderr, "resumed at 1.5 KiB")
  hub.is_whole()
end)

t.test("a download waits for the holder of a file's lock, and takes what that has fetched", { slow = true }, function()
  local hub = new_hub()
  local locks, told = hub.home .. "/hub/.locks/models--org--tiny", t.path()
  core.make_folders(locks)
  local line = [[exec 9>%s/%s.lock; flock 9; %s 9>&- 2>%s &
    until grep -qs "waiting for another" %s; do sleep 0.05; done; cp %s/%s %s; flock -u 9; wait $!]]
  line = line:format(locks, hub.by_name[SHARD].lfs.oid, DOWNLOAD, told, told, hub.folder, SHARD, hub.blob)
  assert(not hub.succeeds(line).log:find(SHARD, 1, true))
  hub.is_whole()
end)

t.test("Ctrl-C ends a download that is waiting", { slow = true }, function()
  local hub, told = new_hub(), t.path()
  local line = '(until grep -qs "trying again" %s; do sleep 0.05; done; kill -INT $$) & exec %s 2>%s'
  local result = hub.run(line:format(told, DOWNLOAD, told), ON_SHARD .. 'return reply(503, "", "Retry-After: 200") end')
  t.equal({ result.code, result.stdout }, { 130, "" }, t.read(told))
end)
