-- Grids in blocks: against one rank, and by what travels.
local ms = require "moonshard"
local t = require "tests.support"

local DEVICE = os.getenv "MOONSHARD_DEVICE" or "cpu"
local CLOSE = { rtol = 1e-5, atol = 1e-5 }
local GRID = { cp = ms.split(3), tp = ms.split(4) }

local function init(sizes)
  ms.init { cp = sizes.cp, tp = sizes.tp, pp = sizes.pp, device = DEVICE }
end

local function field(shape, phase)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  local values = {}
  for i = 1, count do
    values[i] = math.sin(i * i * 0.37 + (phase or 0))
  end
  return ms.tensor(values):reshape(shape)
end

-- This rank's share of an axis: the first ranks have one more.
local function share(x, axis, group)
  local size, ranks, rank = x.shape[axis], group.size, group.rank
  local first = size // ranks * rank + math.min(rank, size % ranks)
  return ms.slice(x, axis, first + 1, first + size // ranks + (rank < size % ranks and 1 or 0))
end

local function block_of(x)
  local mesh = ms.mesh()
  return share(share(share(x, 1, mesh.dp), 3, mesh.cp), 4, mesh.tp)
end

local function trainer_of(net, options)
  local all = { optimizer = ms.optim.sgd { lr = 0.1 } }
  function all.model(batch)
    local y = net(batch.x)
    return (y * y):mean(), { y = y }
  end
  for name, value in pairs(options or {}) do
    all[name] = value
  end
  return ms.Trainer(all)
end

-- Two steps and a prediction from blocks, on `sizes`, against those of each rank alone.
local function compare(sizes, shape, net, options)
  local x = field(shape)
  init {}
  local alone = trainer_of(net)
  local losses = { alone:step({ x = x }).loss, alone:step({ x = x }).loss }
  local y = alone:predict({ x = x }).y
  alone:close()

  init(sizes)
  local trainer <close> = trainer_of(net, options)
  local batch = { x = ms.from_block(block_of(x), GRID) }
  for step, loss in ipairs(losses) do
    t.close(trainer:step(batch).loss, loss, CLOSE, "the loss of step " .. step)
  end
  t.close(trainer:predict(batch, { blocks = true }).y:totable(), block_of(y):totable(), CLOSE, "the block")
  t.close(trainer:predict(batch).y:totable(), share(y, 1, ms.mesh().dp):totable(), CLOSE, "the whole field")
  local lowered = trainer:lowered(batch)
  t.equal(lowered.warnings, {})
  return lowered
end

-- After a first layer, so that the input's gradient counts too.
local function layer(kind, kernel, options)
  return function(x)
    return ms.nn[kind]("layer", ms.tanh(ms.nn.conv("first", x, 2, 1)), 2, kernel, options)
  end
end

local function u_net(x)
  local periodic = { padding = "same", padding_mode = { "circular", "zeros" } }
  local skip, down
  do
    local _ <close> = ms.layer "top"
    skip = ms.tanh(ms.nn.conv("in", x, 3, 3, periodic))
  end
  do
    local _ <close> = ms.layer "bottom"
    down = ms.tanh(ms.nn.conv("down", skip, 4, 3, { stride = 2, padding = 1, padding_mode = { "circular", "zeros" } }))
  end
  local _ <close> = ms.layer "out"
  local up = ms.nn.conv_transpose("up", down, 3, 2, { stride = 2 })
  return ms.nn.conv("out", ms.concat({ skip, up }, 2), 1, 3, periodic) + ms.shift(x, 4, 1):sum(2):unsqueeze(2)
end

t.test("a U-Net on 2 x 2 blocks equals one rank's, and gathers nothing", { ranks = 4 }, function()
  local lowered = compare({ cp = 2, tp = 2 }, { 2, 2, 10, 6 }, u_net)
  t.equal(t.op_counts(lowered).all_gather, nil)
end)

t.test("blocks combine with the batch's axes, pipelines and recomputation", { ranks = 4, slow = true }, function()
  local shape = { 5, 2, 10, 6 }
  compare({ cp = 2 }, shape, u_net, { micro_batch_size = 2 })
  compare({ tp = 2 }, shape, u_net, { shard_parameters = true, recompute = "selective" })
  compare({ cp = 2, tp = 2 }, shape, u_net, { micro_batch_size = 2, recompute = "full" })
  compare({ cp = 2, tp = 2 }, shape, u_net, { micro_batch_size = 2, reproducible = true })
  compare({ cp = 2, pp = 2 }, shape, u_net, { micro_batch_size = 2 })
  compare({ tp = 2, pp = 2 }, shape, u_net, { micro_batch_size = 1, schedule = "zb-h1" })
end)

t.test("strides, dilation, periodic edges and uneven blocks equal one rank's", { ranks = 6, slow = true }, function()
  for _, case in ipairs {
    { "conv", 3, { padding = 1, padding_mode = "circular" }, 7, 5 },
    { "conv", 3, { padding = 2, dilation = 2, padding_mode = "circular" }, 8, 5 },
    { "conv", { 4, 2 }, { stride = 2, padding = "same", padding_mode = "circular" }, 10, 6 },
    { "conv", 5, { stride = { 3, 1 } }, 14, 7 },
    { "conv", 1, { stride = 3, padding = 2 }, 7, 5 },
    { "conv", 3, { padding = 1, groups = 2 }, 3, 2 },
    { "conv_transpose", 4, { stride = 2, padding = 1, padding_mode = "circular" }, 5, 3 },
    { "conv_transpose", 3, { stride = 2, dilation = 2, output_padding = 1 }, 7, 5 },
    { "conv_transpose", 1, { stride = 3 }, 4, 3 },
  } do
    local lowered = compare({ cp = 3, tp = 2 }, { 2, 2, case[4], case[5] }, layer(case[1], case[2], case[3]))
    t.equal(t.op_counts(lowered).all_gather, nil)
  end
end)

t.test("pooling and interpolation keep uneven blocks", { ranks = 6, slow = true }, function()
  for _, case in ipairs {
    { ms.max_pool, 3, { stride = 2, padding = 1, dilation = { 2, 1 }, ceil_mode = true } },
    { ms.avg_pool, 3, { stride = 2, padding = 1, count_include_pad = false } },
    { ms.interpolate, { size = { 17, 4 } } },
    { ms.interpolate, { size = { 5, 16 }, mode = "linear" } },
    { ms.interpolate, { size = { 23, 3 }, mode = "linear", align_corners = true } },
  } do
    local lowered = compare({ cp = 3, tp = 2 }, { 2, 2, 11, 7 }, function(x)
      return case[1](ms.nn.conv("first", x, 2, 1), table.unpack(case, 2))
    end)
    t.equal(t.op_counts(lowered).all_gather, nil)
  end
end)

t.test("cp and tp may split one axis, and blocks may be cut anew", { ranks = 4, slow = true }, function()
  local x = field { 2, 2, 22 }
  local function run(sizes, place)
    init(sizes)
    local trainer <close> = trainer_of(function(input)
      local h = place(ms.nn.conv("first", place(input), 2, 1))
      h = ms.nn.conv("wide", h, 2, 4, { stride = 2, padding = 1, padding_mode = "circular" })
      return ms.shift(h, 3, 7) + ms.shift(h, 3, -1)
    end)
    trainer:step { x = x }
    t.equal(t.op_counts(trainer:lowered { x = x }).all_gather, nil)
    return trainer:predict({ x = x }).y:totable()
  end
  local function placing(...)
    local placements, calls = { ... }, 0
    return function(value)
      calls = calls + 1
      return ms.place(value, placements[(calls - 1) % #placements + 1])
    end
  end
  local expected = run({}, placing {})
  t.close(run({ cp = 2, tp = 2 }, placing { cp = ms.split(3), tp = ms.split(3) }), expected, CLOSE)
  t.close(run({ tp = 4 }, placing({ tp = ms.split(3, 2) }, { tp = ms.split(3) })), expected, CLOSE)
end)

t.test("a derivative in the model has halos too", { ranks = 4, slow = true }, function()
  local lowered = compare({ cp = 2, tp = 2 }, { 2, 2, 10, 6 }, function(x)
    local y = ms.tanh(ms.nn.conv("c", x, 2, 3, { stride = 2, padding = 1, padding_mode = "circular" }))
    return ms.gradients(y:sum(), { x })[1]
  end)
  t.equal(t.op_counts(lowered).all_gather, nil)
end)

local SCRIPT = [[
local ms = require "moonshard"
ms.init { cp = 2, tp = 2 }
local trainer = ms.Trainer {
  model = function(batch)
    local h = ms.nn.conv("first", batch.x, 4, 3, { padding = 1, padding_mode = "circular", bias = false })
    return ms.nn.conv("second", h, 1, 3, { stride = 2, padding = 1, bias = false }):square():mean()
  end,
  optimizer = ms.optim.sgd { lr = 0.1 },
}
local block = ms.arange(96):cast("float32"):reshape { 2, 2, 4, 6 } / (96 + ms.mesh().world.rank)
local batch = { x = ms.from_block(block, { cp = ms.split(3), tp = ms.split(4) }) }
for _ = 1, 3 do
  trainer:step(batch)
end
]]

t.test("check and plan take a script that feeds blocks", { slow = true }, function()
  local script = t.file(SCRIPT, ".lua")
  t.contains(t.run({ "check", "-n", "4", script }).stdout, "the layout agrees with one rank")
  local plan = t.run({ "plan", "-n", "4", script }).stdout
  t.contains(plan, "all_to_all")
  t.equal(plan:find "all_gather", nil)
end)

t.test("only halos travel, with their corners", { ranks = 4 }, function()
  init { cp = 2, tp = 2 }
  local trainer <close> = trainer_of(function(x)
    return ms.nn.conv("c", x, 1, 3, { padding = 1 })
  end)
  local batch = { x = ms.from_block(field({ 1, 3, 16, 8 }, ms.mesh().world.rank), GRID) }
  trainer:predict(batch, { blocks = true })
  t.equal(t.op_counts(trainer:lowered(batch, "predict")).add, nil, "the bias, apart from the convolution")
  local before = ms.usage().traffic
  trainer:predict(batch, { blocks = true })
  local after = ms.usage().traffic
  t.equal(after.cp.bytes - before.cp.bytes, 3 * 8 * 4, "a row")
  t.equal(after.tp.bytes - before.tp.bytes, 3 * (16 + 1) * 4, "a column and a corner")
end)

t.test("a grid that cannot be cut so is refused with the line and the sizes", { ranks = 2 }, function()
  init { cp = 2 }
  local function refuses(size, kernel, options, text)
    local trainer <close> = trainer_of(function(x)
      return (ms.nn.conv("c", ms.place(x, GRID), 1, kernel, options))
    end)
    t.fails(function()
      trainer:step { x = field { 1, 1, size, 8 } }
    end, "halo_test.lua:", (": conv: axis 3 of [1, 1, %d, 8] %s"):format(size, text))
  end
  refuses(5, 7, { padding = 3 }, "over cp = 2 leaves a block of 2, thinner than its halo of 3")
  refuses(2, 2, { stride = 2 }, "gives 1 position, which over cp = 2 leaves a rank no block")
  local periodic = { stride = 2, padding = 1, padding_mode = "circular" }
  refuses(7, 3, periodic, "is periodic and gives 4 positions at a stride of 2")

  local trainer <close> = trainer_of(function(x)
    return ms.tanh(ms.place(x, GRID))
  end)
  t.fails(function()
    trainer:predict { x = ms.from_block(field { 1, 1, 2 + ms.mesh().cp.rank, 4 }, GRID) }
  end, "rank 0's block of 'x' has 2 positions along axis 3", "the total of 5 (given as 2 + 3) into 3 + 2")
  t.fails(function()
    trainer:predict({ x = field { 1, 1, 4, 4 } }, { blocks = true })
  end, "a feed from ms.from_block")
  t.fails(function()
    ms.from_block(field { 2, 2 }, { cp = ms.split(1) })
  end, "axis 1 is the batch")
end)
