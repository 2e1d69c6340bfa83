local t = require "tests.support"

local function on_two_hosts(...)
  local result = t.run({ t.program, ... }, { program = "tests/check/hosts.sh", timeout = 90 })
  if result.code == 77 then
    t.skip("network namespaces cannot be made here: " .. result.stderr:match "[^\n]*")
  end
  return result
end

local SCRIPT = [[
local ms = require "moonshard"
local tp, pp, cutter = math.tointeger(arg[1]), math.tointeger(arg[2]), math.tointeger(arg[3] or -1)
ms.init { tp = tp, pp = pp, deadline = cutter >= 0 and 3 or nil }
local model = ms.models.gpt { layers = 2, heads = 2, width = 16, context = 8, vocabulary = 31, dropout = 0.1 }
local trainer = ms.Trainer { model = model, optimizer = ms.optim.lamb { lr = 0.01 }, micro_batch_size = 2 }
for step = 1, 20 do
  local ids = ms.cast(ms.rand({ 6, 9 }, { high = 30, seed = step }), "int64")
  local result = trainer:step { tokens = ids:slice(2, 1, 8), labels = ids:slice(2, 2, 9) }
  ms.print(ms.local_size(), result.loss, result.grad_norm)
  if step == 3 and ms.rank() == cutter then assert(os.execute "ip link set wire down") end
end]]

local function columns(result)
  t.equal(result.code, 0, result.stderr)
  local neighbours, losses, norms = nil, {}, {}
  for size, loss, norm in result.stdout:gmatch "(%S+)\t(%S+)\t(%S+)\n" do
    neighbours, losses[#losses + 1], norms[#norms + 1] = tonumber(size), tonumber(loss), tonumber(norm)
  end
  t.equal(#losses, 20)
  return losses, norms, neighbours
end

t.test("a pipeline across two hosts matches one rank, with tp and with dp", { slow = true }, function()
  local path = t.file(SCRIPT, ".lua")
  local losses, norms = columns(t.run { "run", path, 1, 1 })
  for tp = 1, 2 do
    local got_losses, got_norms, on_one_host = columns(on_two_hosts("run", path, tp, 2))
    t.equal(on_one_host, 2)
    t.close(got_losses, losses, { rtol = 1e-5 })
    t.close(got_norms, norms, { rtol = 1e-4 })
  end
end)

t.test("a cut link ends the job at the deadline, and leaves no process on either host", { slow = true }, function()
  local result = on_two_hosts("run", t.file(SCRIPT, ".lua"), 2, 2, 2)
  t.contains(result.stderr, ".lua:8:", "has waited 3 s for rank", "(no answer from ranks 2, 3)")
  assert(result.code ~= 0 and result.code ~= 99, result.stderr)
end)
