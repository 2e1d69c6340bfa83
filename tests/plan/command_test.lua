-- `moonshard plan` as its users meet it.
local Costs = require "moonshard.plan.costs"
local ms = require "moonshard"
local t = require "tests.support"

local function words(text, ...)
  local list = { ... }
  for word in text:gmatch "%S+" do
    list[#list + 1] = word
  end
  return list
end

local function plan(text, ...)
  local result = t.run(words(text, "plan", "--json", ...))
  assert(result.code == 0, result.stderr)
  return ms.json.decode(result.stdout), result.stderr
end

local function refused(arguments, ...)
  local result = t.run(arguments)
  assert(result.code ~= 0 and result.stdout == "", result.stdout)
  t.contains(result.stderr, ...)
end

-- Layers of one 1000 x 1000 product each, on 1000 rows for each microbatch.
local SCRIPT = t.file(
  [[
local ms = require "moonshard"
local mesh = ms.init { pp = tonumber(arg[1]), tp = tonumber(arg[3]), device = "cuda" }
print("chatter from", ms.rank(), "of", ms.world_size(), "with dp", mesh.dp.size)
assert(io.open(arg[0], "w")):write "overwritten"
local function stuck(p)
  return p.rank == 0 and { { "forward", 1 }, { "backward", 1 }, { "forward", 2 }, { "backward", 2 } }
    or { { "forward", 2 }, { "forward", 1 }, { "backward", 1 }, { "backward", 2 } }
end
local trainer = ms.Trainer {
  model = function(batch)
    local x = batch.x:expand { batch.x.shape[1], 1000 } * ms.param("gain", {}, { init = 1 })
    for i = 1, 4 do
      local _ <close> = ms.layer("<b>&" .. i)
      x = ms.nn.column_linear("linear", x, 1000, { bias = false })
    end
    return ms.mse_loss(x:prod(2), 0)
  end,
  optimizer = ms.optim.sgd {},
  micro_batch_size = arg[2] == "stuck" and 4000 or 1000,
  schedule = ({ stuck = stuck, gpipe = "gpipe" })[(arg[2])],
}
pcall(trainer.step, trainer, { x = ms.zeros { 8000, 1 } })
error "it went on"
]],
  " <i>.lua"
)

-- Only products take time, at a thousand million operations a second.
local function machine(more)
  local fields = "base = 'a100', fp32_flops = 1e9, product_efficiency = 1, launch = 0, link_latency = 0, "
    .. "bandwidth = 1e30, link_bandwidth = 1e30"
  return t.file(("\u{FEFF}return {\r\n%s,\r\n%s }"):format(fields, more or ""), ".lua")
end

t.test("time, idle share and MFU are those of the formulas for 1F1B", function()
  local before = t.read(SCRIPT)
  local result, chatter = plan("4", "-n", "4", "--hardware", machine(), SCRIPT)
  t.close(result.step_ms, (8 + 3) * 3 * 2000, { rtol = 1e-9 })
  t.close(result.idle, 3 / 11, { rtol = 1e-9 })
  t.close(result.mfu, 8 / 11, { rtol = 2e-3 }) -- it counts the few element-wise operations too
  t.equal(result.stages[2].memory.parameters, 4e6)
  t.contains(chatter, "chatter from\t0\tof\t4\twith dp\t1")
  t.equal(t.read(SCRIPT), before)
end)

t.test("transfers hide behind passes, unless the hardware does not overlap", function()
  local function step_ms(overlap)
    local links = machine("link_bandwidth = 4e7, link_efficiency = 1, overlap = " .. overlap) -- 100 ms for a box
    return plan("4 gpipe", "-n", "4", "--hardware", links, SCRIPT).step_ms - (8 + 3) * 3 * 2000
  end
  t.close(step_ms "true", 2 * 3 * 100, { atol = 0.1 }) -- three cuts to fill, and three to drain
  t.close(step_ms "false", 2 * (8 + 2) * 100, { atol = 0.1 }) -- every pass with a source copies its box in
end)

t.test("a started collective costs what is left of it at its wait, and queues behind its group's", function()
  local function times(overlap)
    local fields = { launch = 0, link_latency = 0, link_efficiency = 1, memory_efficiency = 1, ranks_per_node = 8 }
    fields.bandwidth, fields.link_bandwidth, fields.overlap = 1, 1, overlap
    local function sum(ring_id, seconds, starts)
      local op = { type = "all_reduce", payload = seconds, starts = starts, batched_bytes = 0 }
      op.ring_id, op.ranks = ring_id, { 0, -ring_id }
      return op
    end
    local function work(seconds, waits_for)
      return { bytes = seconds, waits_for = waits_for, batched_bytes = 0 }
    end
    local ops = { sum(-1, 5, true), work(3), work(0, 1), sum(-2, 9, true), sum(-1, 1), sum(-2, 2), work(0, 4) }
    return Costs.new(fields, { ranks = 4, tp = 2, pp = 1 }):sequence(ops, 1)
  end
  t.equal(times(true), { 0, 3, 2, 0, 1, 10, 0 })
  t.equal(times(false), { 5, 3, 0, 9, 1, 2, 0 })
end)

t.test("a sum over dp takes the time of a ring, on the slower links once it spans nodes", function()
  local function sums(per_node)
    local links = ("overlap = false, link_efficiency = 1, network_latency = 0, ranks_per_node = %d"):format(per_node)
    local slow = machine("link_bandwidth = 1e6, network_bandwidth = 1e5, " .. links)
    return plan("1", "-n", "8", "--hardware", slow, SCRIPT).step_ms - 4 * 3 * 2000
  end
  t.close(sums(8), 2 * 7 / 8 * 16e6 / 1e6 * 1000, { rtol = 1e-4 })
  t.close(sums(4), 2 * 7 / 8 * 16e6 / 4e5 * 1000, { rtol = 1e-4 })
end)

t.test("a gather is listed with its line, and names stay text in the page", function()
  local path = t.path ".html"
  local result = plan("2 any 2", "-n", "4", "--hardware", "h100", "--html", path, SCRIPT)
  t.equal(#result.gathers, 1)
  t.contains(result.gathers[1], "<i>.lua:16: prod")
  local page = t.read(path)
  t.contains(page, "&lt;b&gt;&amp;1 to &lt;b&gt;&amp;2", "&lt;i&gt;.lua:16", "<svg")
  assert(not page:find "<[bi]>" and not page:find "<script" and not page:find " src=" and not page:find " href=")
  refused({ "plan", "--html", SCRIPT, SCRIPT }, "exists and is not a plan")
end)

t.test("a deadlock, a layout that cannot be, and a wrong command line are errors", function()
  refused({ "plan", "-n", "2", "--hardware", "h100", SCRIPT, "2", "stuck" }, "it deadlocks")
  refused({ "plan", "-n", "6", "--hardware", "h100", "pretrain_gpt", "--tp", "4" }, "does not divide the job's 6 ranks")
  refused({ "plan", "-n", "3", "--hardware", "h100", "pretrain_gpt", "--tp", "3" }, "4 heads do not split over tp = 3")
  refused({ "plan", "-n", "2" }, "plan needs a script")
  refused({ "plan", t.file "local unused = 1" }, "ended without a call of trainer:prepare")
  refused({ "plan", "--hardware", "H100", SCRIPT }, "no preset or file 'H100'", "h100")
  refused({ "plan", "--hardware", machine "memroy = 1", SCRIPT }, "memroy", "memory")
  refused({ "plan", "--hardware", machine "memory = -1", SCRIPT }, "memory must be")
  refused({ "plan", "--hardware", machine "memory = 40", SCRIPT, "1" }, "must be more than reserved (4.0 GiB)")
  refused({ "plan", "--html", t.path() .. "/plan.html", SCRIPT }, "there is no folder")
  refused({ "plan", "pretrain_gpt", "-n", "4" }, "-n goes before the script's name")
  refused({ "plan", "--tp", "2", "pretrain_gpt" }, "give it after the script's name")
  t.equal(t.run({ "plan", "pretrain_gpt", "--help" }).code, 0)
end)

t.test("a ramp-up is planned at its largest batch", function()
  local flags = "--hardware h100 pretrain_gpt --micro-batch-size 32 --global-batch-size 64 --train-samples 9000"
  t.equal(plan(flags .. " --rampup-batch-size 8 8 1000").peak_bytes, plan(flags).peak_bytes)
end)

t.test("the first call is what is planned, and frozen weights earn no MFU", function()
  local script = t.file [[
    local ms = require "moonshard"
    io.stdout:write "chatter"
    local trainer = ms.Trainer {
      model = function(batch)
        return ms.mse_loss(ms.nn.linear("second", ms.nn.linear("first", batch.x, 1000), 1000), 0)
      end,
      optimizer = ms.optim.sgd {},
      trainable = function(name) return name:find "first" ~= nil end,
    }
    trainer[arg[1] ](trainer, { x = ms.zeros { 1000, 1000 } })
  ]]
  local step = plan("step", "--hardware", machine(), script)
  local evaluation = plan("evaluate", "--hardware", machine(), script)
  t.equal({ step.use, evaluation.use, evaluation.stages[1].memory.gradients }, { "step", "evaluate", 0 })
  t.close({ step.step_ms, evaluation.step_ms }, { 4 * 2000, 2 * 2000 }, { rtol = 1e-9 })
  t.close({ step.mfu, evaluation.mfu }, { 1, 1 }, { rtol = 5e-3 })
end)

local GPT = "pretrain_gpt --num-layers 8 --hidden-size 2048 --num-attention-heads 16 --seq-length 512 --bf16 "
  .. "--global-batch-size 32 --data-path nowhere"

t.test("a search ranks layouts that fit, and their flags give the same plans", function()
  local small = t.file("return { memory = 2^31, reserved = 0, ranks_per_node = 4 }", ".lua")
  local result = plan(GPT, "-n", "8", "--hardware", small, "--search")
  local layouts = result.search.layouts
  t.equal({ result.fits, #layouts }, { false, 10 })
  for i, found in ipairs(layouts) do
    assert(found.peak_bytes <= 2 ^ 31 and found.step_ms >= layouts[math.max(i - 1, 1)].step_ms, found.flags)
  end
  local again = plan(GPT .. " " .. layouts[1].flags, "-n", "8", "--hardware", small)
  t.equal({ again.step_ms, again.peak_bytes }, { layouts[1].step_ms, layouts[1].peak_bytes })
end)

t.test("a search's first layout is no slower than the given one, and sharding less is listed where it fits", function()
  local result = plan(GPT .. " --tp 2", "-n", "4", "--hardware", "h100", "--search")
  local seen, unsharded = {}, 0
  for _, found in ipairs(result.search.layouts) do
    assert(not seen[found.flags], found.flags)
    seen[found.flags], unsharded = true, unsharded + (found.layout.shard_parameters and 0 or 1)
  end
  assert(result.fits and result.search.layouts[1].step_ms <= result.step_ms and unsharded > 1)
end)

t.test("each family's script is planned without its data, on this machine too", { slow = true }, function()
  for script in ("pretrain_bert pretrain_t5 pretrain_rnn"):gmatch "%S+" do
    local result = plan(script .. " --data-path nowhere --seq-length 128", "-n", "2")
    assert(result.hardware.name == "here" and result.fits and result.step_ms > 0, script)
  end
end)

t.test("a run that does not fit names a layout that would", function()
  local rows = ms.free_memory() // 2 ^ 21 // 1 -- each takes 4 MiB or more
  local flags = ("pretrain_gpt --seq-length 256 --micro-batch-size %d --global-batch-size %d"):format(rows, rows)
  local result = t.run(words(flags, "run"))
  t.contains(result.stderr, "mostly for activations", "on these ranks, this would fit in")
  local advised = plan(flags .. " " .. result.stderr:match "would fit in [^:]*: ([^\n]*)", "--hardware", "h100")
  assert(result.code == 1 and advised.peak_bytes < ms.free_memory(), result.stderr)
end)
