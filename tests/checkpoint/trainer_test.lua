local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.checkpoint.support"
local t = require "tests.support"

local nn, batch, state, train = ms.nn, support.batch, support.state, support.train

local function resumes_exactly(options)
  local dir, whole <close> = support.folder(), support.trainer(options())
  train(whole, 3)
  whole:set { weight_decay = 0.3 }
  whole:save(dir)
  local rest = train(whole, 7)
  local resumed <close> = support.trainer(options())
  resumed:load(dir)
  t.equal({ resumed.steps, resumed.samples }, { 3, 18 })
  t.equal(train(resumed, 7), rest)
  t.equal(state(resumed), state(whole))
  whole:load(dir) -- and back again, into tensors that exist
  t.equal(train(whole, 7), rest)
  return rest
end

t.test("a run resumes bit for bit, with each optimizer and dtype", { ranks = 2, slow = true }, function()
  local lr = ms.schedules.decay { lr = 1e-2, style = "cosine", total = 60, warmup = 12, clock = "samples" }
  for _, case in ipairs {
    { ms.optim.lamb { lr = lr }, "bfloat16", true },
    { ms.optim.adamw { lr = lr }, "float32", false },
    { ms.optim.sgd { lr = lr, momentum = 0.9 }, "float32", true },
    { ms.optim.sgd { lr = lr }, "bfloat16", false },
    { ms.optim.DistributedFusedLamb { learning_rate = 1e-2 }, "bfloat16", false },
  } do
    resumes_exactly(function()
      return { optimizer = case[1], dtype = case[2], shard_optimizer = case[3] }
    end)
  end
end)

t.test("the loss scale resumes in the middle of its falls and rises", function()
  local rest = resumes_exactly(function()
    return { dtype = "float16", loss_scale = { initial = 2 ^ 17, interval = 2, hysteresis = 2 } }
  end)
  assert(rest[4][4] ~= rest[7][4] or rest[4][4] ~= rest[6][4], "the scale never moved")
end)

local function on_layouts(layouts)
  local dir, saved = support.folder(), nil
  for i, layout in ipairs(layouts) do
    ms.init { tp = layout.tp, pp = layout.pp }
    local trainer <close> = support.trainer { dtype = "bfloat16", shard_optimizer = layout.shard }
    if saved then
      trainer:load(dir)
      trainer:prepare(batch(0))
      t.equal(state(trainer), saved, "layout " .. i)
    end
    train(trainer, trainer.steps + 1) -- which would part the copies of a tied parameter, if only one were loaded
    saved = state(trainer)
    trainer:save(dir, { keep = 1 })
    t.equal(#ms.checkpoint.saves(dir), 1)
  end
end

t.test("a save opens on every other layout", { ranks = 2 }, function()
  on_layouts { { tp = 2 }, { shard = true }, { pp = 2 }, {}, { tp = 2 }, { pp = 2 }, { shard = true }, { tp = 2 } }
end)

t.test("flat ranges of uneven slices cross layouts", { ranks = 4, slow = true }, function()
  on_layouts {
    { tp = 2, shard = true },
    { shard = true },
    { tp = 2, pp = 2 },
    { pp = 2, shard = true },
    { tp = 2, shard = true },
    { tp = 2 },
    { shard = true },
  }
end)

t.test("a pipeline resumes bit for bit, with its tied embedding", { ranks = 2 }, function()
  ms.init { pp = 2 }
  resumes_exactly(function()
    return { dtype = "bfloat16" }
  end)
end)

local function block(axis)
  return function(b)
    local w = ms.param("w", { 5, 301, 257 }, { placement = { tp = ms.split(axis) } }) -- two blocks of checksums
    return ms.mean(w * w) + ms.mean(b.x) * ms.param("scalar", {}, { init = 2 })
  end
end

t.test("a parameter may be split along another axis than it was saved with", { ranks = 2 }, function()
  local dir, saved, x = support.folder(), nil, { x = ms.ones { 2, 1 } }
  for _, layout in ipairs { { 2, 3 }, { 2, 2 }, { 1, 1 }, { 2, 1 }, { 2, 3 } } do
    ms.init { tp = layout[1] }
    local trainer <close> = support.trainer { model = block(layout[2]), shard_optimizer = true }
    trainer:prepare(x)
    if saved then
      trainer:load(dir)
      t.equal(state(trainer), saved)
    end
    trainer:step(x)
    saved = state(trainer)
    trainer:save(dir)
    local source <close>, whole = ms.checkpoint.open(dir), trainer:param "w"
    t.equal(source:read("w", 2, 100, 200):bytes(), whole:slice(2, 100, 200):bytes())
    local narrow <close> = support.trainer { model = block(1), dtype = "bfloat16", shard_optimizer = true }
    narrow:load(dir)
    narrow:prepare(x)
    t.equal(narrow:source():read("w"):bytes(), whole:cast("bfloat16"):bytes())
    local copy <close> = ms.checkpoint.open(ms.checkpoint.write(source, support.folder()))
    t.equal(copy:read("w"):bytes(), whole:bytes())
  end
end)

t.test("the ranks share the writing, and nothing is stored twice", { ranks = 2 }, function()
  local trainer <close>, elements = support.trainer(), 0
  train(trainer, 1)
  local path, bytes = trainer:save(support.folder()), {}
  for _, param in ipairs(trainer:params()) do
    elements = elements + param.elements
  end
  for rank = 0, 1 do
    local text = t.read(("%s/rank-%05d.safetensors"):format(path, rank))
    bytes[rank] = #text - 8 - string.unpack("<i8", text)
  end
  t.equal(bytes[0] + bytes[1], 3 * 4 * elements)
  t.close(bytes[0], bytes[1], { rtol = 0.1 })
end)

t.test("extra comes back as it went", { ranks = { 1, 2 } }, function()
  local dir, trainer <close> = support.folder(), support.trainer()
  local extra = { best = math.huge, nan = 0 / 0, [2] = { 1, 2.0, {} }, ["$tensor"] = "\xFF\0", flag = false }
  extra.mean, extra.sparse = ms.tensor({ { 1, 2 } }, "bfloat16"), { [10] = 0.1, [true] = ms.tensor(3, "int64") }
  trainer:prepare(batch(0))
  trainer:save(dir, { extra = extra })
  local back = support.trainer():load(dir)
  t.equal(back, extra)
  t.equal({ back.mean.dtype, math.type(back[2][2]) }, { "bfloat16", "float" })
  t.fails(function()
    trainer:save(dir, { extra = { hooks = { ms.rank() == ms.world_size() - 1 and print or 1 } } })
  end, "extra.hooks.1 is a function")
  trainer:save(dir, { extra = false })
  t.equal({ #ms.checkpoint.saves(dir), (trainer:load(dir)) }, { 2, false })
end)

t.test("Trainers that share parameters resume from one save", { ranks = { 1, 2 } }, function()
  local function pair()
    local body = support.trainer()
    local norms = support.trainer {
      scope = body.scope,
      optimizer = ms.optim.adamw {},
      trainable = function(name)
        return name:find "norm"
      end,
    }
    return { body = body, norms = norms }
  end
  local function both(trainers, last)
    for step = trainers.body.steps + 1, last do
      train(trainers.body, step)
      train(trainers.norms, step)
    end
    return { state(trainers.body), state(trainers.norms) }
  end
  local dir, first, second = support.folder(), pair(), pair()
  both(first, 2)
  ms.checkpoint.save(dir, first, { extra = 7 })
  t.equal((ms.checkpoint.load(dir, second)), 7)
  t.equal(both(second, 4), both(first, 4))
  t.fails(function()
    support.trainer():load(dir)
  end, "several Trainers", "body, norms")
  t.equal((support.trainer():load(dir, { name = "body" })), 7)
end)

t.test("a model that does not fit is an error that lists the differences, and changes nothing", function()
  local dir, trainer <close> = support.folder(), support.trainer()
  train(trainer, 1)
  trainer:save(dir)
  local changes = { layers = 1, hidden = 20, heads = 2, tied = false }
  local other <close> = support.trainer { model = support.model(changes) }
  other:prepare(batch(0))
  local before = state(other)
  local listed = {
    "'block1.mlp.up.weight' is [48, 12] in the checkpoint, but [20, 12] in the model",
    "'heads' is 6 in the checkpoint, but 2 in the model",
  }
  listed[3], listed[4] = "'head.weight' [19, 12] is only in the model", "'block2.norm1.weight' [12] is not in the model"
  t.fails(function()
    other:load(dir)
  end, table.unpack(listed))
  t.equal(state(other), before)

  local early <close> = support.trainer { model = support.model(changes) }
  early:load(dir)
  for _ = 1, 2 do
    t.fails(function()
      early:step(batch(0))
    end, table.unpack(listed))
  end
  t.contains(support.notices(function()
    early:load(dir, { strict = false })
    early:prepare(batch(0))
  end), table.unpack(listed))
  t.equal(state(early)["tokens.weight"], state(trainer)["tokens.weight"])
  t.equal(state(early)["head.weight"], before["head.weight"])
end)

t.test("weights alone go to another dtype, another optimizer or none", { ranks = { 1, 2 } }, function()
  ms.init { tp = ms.world_size() }
  local dir, copy, trainer <close> = support.folder(), support.folder(), support.trainer { dtype = "bfloat16" }
  train(trainer, 2)
  trainer:save(dir)
  local name = "block2.attn.out.weight"
  local master = trainer:param(name)
  t.fails(function()
    support.trainer({ optimizer = ms.optim.adamw {} }):load(dir)
  end, "trained with lamb, and this Trainer has adamw")

  local tuned <close> = support.trainer { optimizer = ms.optim.adamw {} }
  tuned:load(dir, { weights_only = true })
  tuned:prepare(batch(0))
  t.equal({ tuned.steps, tuned:param(name), tuned.optimizer:moment(name, 1):norm():item() }, { 0, master, 0 })

  local reader <close> = ms.Trainer { model = support.model(), dtype = "bfloat16", micro_batch_size = 2 }
  reader:load(dir)
  t.equal(reader:evaluate(batch(9)), trainer:evaluate(batch(9)))

  ms.checkpoint.write(tuned:source(), copy)
  t.equal(ms.checkpoint.open(copy).model, ms.models.describe(support.model()))
  for _, from in ipairs { copy, tuned:source() } do
    local narrow <close> = support.trainer { dtype = "bfloat16" }
    if from ~= copy then
      narrow:prepare(batch(0))
    end
    narrow:load(from)
    narrow:prepare(batch(0))
    t.equal({ narrow.steps, narrow:param(name) }, { 0, master })
  end
end)

t.test("an export loads into another layout", { ranks = 2 }, function()
  local dir, model = support.folder(), support.model { bias = true }
  ms.init { pp = 2 }
  local trainer <close> = support.trainer { model = model }
  train(trainer, 1)
  trainer:export(dir)
  local loss = trainer:evaluate(batch(5)).loss
  ms.init { tp = 2 }
  local loaded <close> = support.trainer { model = model }
  loaded:load(dir)
  t.close({ loaded:evaluate(batch(5)).loss, loaded.steps }, { loss, 0 })
end)

t.test("what no shape shows is announced, and adapters are not dropped from a resumed run", function()
  local dir, trainer <close> = t.path(), support.trainer { model = support.model { positions = "rotary" }, lora = {} }
  train(trainer, 1)
  trainer:save(dir)
  local other <close> = support.trainer { model = support.model { positions = "rotary", rope_theta = 50, epsilon = 1 } }
  t.fails(function()
    other:load(dir)
  end, "was trained with LoRA")
  t.contains(support.notices(function()
    other:load(dir, { weights_only = true })
    other:prepare(batch(1))
  end), "'rope_theta' is 10000", "but 50", "epsilon")
end)

t.test("a copy in another dtype comes from the masters", { ranks = 2 }, function()
  ms.init { tp = 2 }
  local trainer <close> = support.trainer { model = support.model { bias = true }, dtype = "bfloat16" }
  local dir, name = support.folder(), "block1.mlp.up.weight"
  train(trainer, 1)
  trainer:save(dir .. "/run")
  trainer:export(dir .. "/live", { dtype = "float32" })
  ms.formats.export(ms.checkpoint.open(dir .. "/run"), dir .. "/saved", { dtype = "float32" })
  trainer:export(dir .. "/plain")
  for _, export in ipairs { "/live", "/saved" } do
    t.equal(ms.checkpoint.open(dir .. export):read(name):bytes(), trainer:param(name):bytes())
  end
  t.equal(ms.checkpoint.open(dir .. "/plain"):read(name):bytes(), trainer:source():read(name):bytes())
  t.fails(function()
    support.trainer():load(trainer:source())
  end, "copied at once")
end)

t.test("a folder that the ranks do not share is found before the first step", { ranks = 2 }, function()
  local dir, stat = support.folder(), core.stat
  ms.checkpoint.check_writable(dir)
  function core.stat(path)
    return ms.rank() == 0 and stat(path) or nil
  end
  local done, reason = pcall(ms.checkpoint.check_writable, dir)
  core.stat = stat
  t.contains(not done and reason, "not the folder that rank 0 sees", "on rank 1")
  ms.barrier()
  t.equal(core.list_folder(dir), { ".lock" })
end)

t.test("a save does not hide a Hugging Face model", function()
  local dir, trainer <close> = t.path(), support.trainer { model = support.model { bias = true } }
  train(trainer, 1)
  trainer:export(dir)
  t.fails(function()
    trainer:save(dir)
  end, "holds a Hugging Face model")
  t.equal(ms.checkpoint.open(dir).kind, "hf")
end)

t.test("a save never drops loaded state that has no place yet", function()
  local dir, trainer <close> = support.folder(), support.trainer()
  t.fails(function()
    trainer:save(dir)
  end, "no parameters yet")
  train(trainer, 1)
  trainer:save(dir)
  local resumed <close> = support.trainer()
  resumed:load(dir)
  t.equal(resumed:evaluate(batch(3)), trainer:evaluate(batch(3)))
  t.fails(function()
    resumed:save(dir)
  end, "call trainer:prepare")
  t.equal(train(resumed, 3), train(trainer, 3))
end)

t.test("a save keeps a loaded parameter that the model has yet to make", function()
  local function new()
    return support.trainer {
      model = function(b)
        return ms.mean(b.x * ms.param("w", { 1 }, { init = 1 })), { y = b.z and b.z * ms.param("late", { 1 }) }
      end,
    }
  end
  local dir, first <close>, x = t.path(), new(), ms.ones { 2, 1 }
  first:step { x = x }
  local y = first:predict({ x = x, z = x }).y
  first:save(dir)
  local resumed <close> = new()
  resumed:load(dir)
  resumed:prepare { x = x }
  resumed:save(dir, { keep = 1 })
  resumed:save(dir, { keep = 1 })
  local third <close> = new()
  third:load(dir)
  third:prepare { x = x }
  t.equal({ resumed:predict({ x = x, z = x }).y, third:predict({ x = x, z = x }).y }, { y, y })
end)

t.test("the newest save is the latest made, and files outlast the save that they came from", function()
  local dir, vocabulary = support.folder(), t.file "a\nb\n"
  local trainer <close> = support.trainer { files = { ["vocab.txt"] = vocabulary } }
  train(trainer, 1)
  local early = trainer:save(dir)
  train(trainer, 3)
  trainer:save(dir)
  core.write_file(dir .. "/notes.txt", "mine")
  local resumed <close> = support.trainer()
  resumed:load(early)
  for step = 2, 3 do
    train(resumed, step)
    resumed:save(dir, { keep = 1 })
    local newest = ("save-%04d-step-%d"):format(step + 1, step) -- the save after `early` is not of its line
    t.equal(core.list_folder(dir), { ".lock", "notes.txt", "save-0002-step-3", newest })
    t.equal(t.read(ms.checkpoint.open(dir).files["vocab.txt"]), "a\nb\n")
  end
  t.fails(function()
    resumed:save(ms.checkpoint.saves(dir)[1])
  end, "give the folder that holds the saves")
end)

local function net(hidden, tail)
  return function(b)
    local x = b.x
    for i = 1, 2 do
      local _ <close> = ms.layer("block" .. i)
      x = nn.row_linear("down", ms.gelu(nn.column_linear("up", x, i == 2 and hidden or 6)), 4)
    end
    return ms.mse_loss(nn.linear(tail, x, 1), b.y)
  end
end

t.test("set_model keeps what matches, with its optimizer state, and lists the rest", { ranks = { 1, 2 } }, function()
  local ranks = ms.world_size()
  for _, layout in ipairs(ranks == 1 and { {} } or { {}, { tp = 2 }, { pp = 2 } }) do
    ms.init(layout)
    local b = { x = ms.randn({ 4, 4 }, { seed = 1 }), y = ms.randn({ 4, 1 }, { seed = 2 }) }
    local function make()
      local trainer = support.trainer { model = net(6, "head"), dtype = "bfloat16", shard_optimizer = true }
      trainer:step(b)
      trainer:set { lr = 3e-2 }
      return trainer
    end
    local trainer <close> = make()
    local untouched <close> = make()
    t.fails(function()
      trainer:set_model(function()
        error "a typo"
      end)
    end, "a typo")
    t.contains(support.notices(function()
      trainer:set_model(net(6, "head"))
    end), "kept 10 parameters")
    t.equal(trainer:step(b), untouched:step(b))
    t.equal(state(trainer), state(untouched))

    local found
    t.contains(support.notices(function()
      found = trainer:set_model(net(8, "out"))
    end), "kept 5 parameters", "added: out.weight, out.bias", "removed: head.weight, head.bias")
    t.equal(found.reshaped, { "block2.up.weight", "block2.up.bias", "block2.down.weight" })
    local now, was = state(trainer), state(untouched)
    for _, name in ipairs(found.kept) do
      t.equal(now[name], was[name], name)
    end
    t.equal({ trainer:step(b).lr, trainer.steps, trainer:param("block2.up.weight").shape }, { 3e-2, 3, { 8, 4 } })
  end
end)

t.test("set_model keeps what matches of a load that no batch has followed yet", function()
  local b, dir = { x = ms.ones { 2, 4 }, y = ms.ones { 2, 1 } }, t.path()
  local saved <close> = support.trainer { model = net(6, "head") }
  saved:step(b)
  saved:save(dir)
  for _, given in ipairs { b, false } do
    local trainer <close> = support.trainer { model = net(6, "head") }
    trainer:load(dir)
    t.fails(function()
      trainer:set_model(error, b)
    end)
    t.equal(trainer.options.model ~= error, true)
    t.contains(support.notices(function()
      local found = trainer:set_model(net(6, "out"), given or nil)
      t.equal(found.added, given and { "out.weight", "out.bias" } or {})
      trainer:prepare(b)
    end), "'out.weight'", "'head.weight'")
    t.equal({ trainer.steps, state(trainer)["block2.up.weight"] }, { 1, state(saved)["block2.up.weight"] })
  end
end)

t.test("an optimizer's layout counts the shards of sharded parameters", { ranks = 2 }, function()
  for option, shards in ms.sorted_pairs { reproducible = 1, shard_optimizer = 2, shard_parameters = 2 } do
    local trainer <close> = support.trainer { model = net(6, "head"), [option] = true }
    trainer:prepare { x = ms.ones { 2, 4 }, y = ms.ones { 2, 1 } }
    t.equal(trainer.optimizer:layout().shards, shards, option)
  end
end)

t.test("set_model leaves a shared scope shared", function()
  local b = { x = ms.ones { 2, 4 }, y = ms.ones { 2, 1 } }
  local trainer <close> = ms.Trainer { model = net(6, "head"), optimizer = ms.optim.sgd { lr = 0.1 } }
  local reader <close> = ms.Trainer { model = net(6, "head"), scope = trainer.scope }
  trainer:step(b)
  support.notices(function()
    trainer:set_model(net(6, "out"))
  end)
  trainer:step(b)
  t.equal(reader:param "block1.up.weight", trainer:param "block1.up.weight")
  t.fails(function()
    trainer:set_model(net(8, "out"))
  end, "'block2.up.weight' exists as")
end)
