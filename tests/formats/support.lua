-- What the tests of foreign formats share.
local ms = require "moonshard"
local core = require "moonshard.core"
local t = require "tests.support"

local support = { FIXTURES = "tests/formats/fixtures/" }

function support.open(name)
  return assert(ms.formats.open(support.FIXTURES .. name, { heads = name == "megatron-bare.pt" and 4 or nil }))
end

-- A Trainer that holds a source's weights, and the logits that it gives for the fixtures' tokens.
function support.run(source)
  local batch = { tokens = ms.tensor(ms.json.read(support.FIXTURES .. "logits.json").tokens, "int64") }
  local trainer = ms.Trainer { model = ms.models.build(source.model) }
  trainer:load(source)
  return trainer:predict(batch).logits[1], trainer
end

function support.check_logits(source, name)
  local logits, trainer = support.run(source)
  trainer:close()
  t.close(logits, ms.json.read(support.FIXTURES .. "logits.json")[name], { atol = 5e-5 }, name)
end

-- The same for the fixtures of outputs.json, which have their own feeds and several outputs.
function support.check_outputs(source, name, folder)
  local case, batch = ms.json.read(support.FIXTURES .. (folder or "") .. "outputs.json")[name], {}
  for feed, rows in pairs(case.batch) do
    batch[feed] = ms.tensor(rows, "int64")
  end
  local trainer <close> = ms.Trainer { model = ms.models.build(source.model) }
  trainer:load(source)
  local outputs = trainer:predict(batch)
  for key, row in pairs(case.outputs) do
    t.close(outputs[key][1], row, { atol = 5e-5 }, name .. ": " .. key)
  end
end

-- An export of a model's initial weights reads back bit for bit.
function support.check_round_trip(model)
  local trainer <close>, folder = ms.Trainer { model = model }, t.path()
  local tokens = ms.zeros({ 1, 2 }, { dtype = "int64" })
  trainer:prepare { tokens = tokens, labels = tokens }
  ms.formats.export(trainer:source(), folder)
  local source <close> = assert(ms.formats.open(folder))
  for _, name in ipairs(source.names) do
    assert(source:read(name):bytes() == trainer:param(name):bytes(), name)
  end
end

function support.check_slices(source)
  for _, parameter in ipairs(source.names) do
    local whole = source:read(parameter)
    t.equal(source:describe(parameter), { shape = whole.shape, dtype = whole.dtype })
    for axis, size in ipairs(whole.shape) do
      t.equal(source:read(parameter, axis, 2, size - 1), whole:slice(axis, 2, size - 1), parameter)
      t.equal(source:read(parameter, axis, size + 1, size).shape[axis], 0)
    end
  end
end

function support.tensors_of(folder)
  local tensors = {}
  for _, name in ipairs(core.list_folder(folder)) do
    local file <close> = name:find "%.safetensors$" and core.open_safetensors(folder .. "/" .. name)
    for _, key in ipairs(file and file:names() or {}) do
      tensors[key] = { file:describe(key), file:read(key):bytes() }
    end
  end
  return tensors
end

-- Adds an argument, given as pickle's opcodes, to a Megatron file in the older container.
function support.add_argument(path, name, value)
  local known = ("<c1s4"):pack("X", "hidden_size")
  support.patch(path, known, ("<c1s4"):pack("X", name) .. value .. known)
end

local function copy(from, to)
  if core.stat(from).kind == "file" then
    return assert(io.open(to, "wb")):write(core.read_file(from)):close()
  end
  core.make_folders(to)
  for _, name in ipairs(core.list_folder(from)) do
    copy(from .. "/" .. name, to .. "/" .. name)
  end
end

function support.copy(name, to)
  to = to or t.path(" copié " .. name:gsub("/", "-"))
  copy(support.FIXTURES .. name, to)
  return to
end

function support.edit(path, changes)
  local settings = ms.json.read(path)
  for key, value in pairs(changes) do
    settings[key] = value
  end
  core.write_file(path, ms.json.encode(settings))
end

-- A copy of a Hugging Face fixture with other settings.
function support.with_settings(name, changes)
  local folder = support.copy(name)
  support.edit(folder .. "/config.json", changes)
  return folder
end

-- Replaces the first occurrence of plain text in a file.
function support.patch(path, old, new)
  local text = core.read_file(path)
  local first, last = text:find(old, 1, true)
  core.write_file(path, text:sub(1, assert(first, old) - 1) .. new .. text:sub(last + 1))
end

function support.succeeds(words)
  local result = t.run(words)
  t.equal(result.code, 0, result.stderr)
  return result.stdout
end

function support.refuses(path, ...)
  return t.fails(function()
    ms.formats.open(path)
  end, ...)
end

return support
