local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.formats.support"
local t = require "tests.support"

local FIXTURES, tensors_of = support.FIXTURES, support.tensors_of

-- Rank 0's name for a new path.
local function shared_path()
  return core.gather_strings(t.path "-export", "naming a folder")[1]
end

t.test("an export holds the tensors that transformers saved, bit for bit, and its tokenizer", function()
  for _, name in ipairs { "hf-llama", "hf-gpt2" } do
    local source <close>, folder = support.open(name), t.path()
    ms.formats.export(source, folder .. "/", { shard_size = name == "hf-gpt2" and 3000 or nil })
    t.equal(tensors_of(folder), tensors_of(FIXTURES .. name))
    local again <close> = assert(ms.formats.open(folder))
    t.equal(again.model, source.model)
    if name == "hf-gpt2" then
      t.equal(t.read(folder .. "/tokenizer.json"), t.read(FIXTURES .. name .. "/tokenizer.json"))
      t.equal(ms.json.read(folder .. "/config.json").eos_token_id, 0)
      t.contains(t.read(folder .. "/model.safetensors.index.json"), "model-00004-of-0000")
    end
  end
end)

t.test("every model that a class can hold keeps its logits through an export", function()
  for name in ("hf-gpt2-legacy hf-gpt2-untied hf-llama-tied megatron-v1 megatron-llama"):gmatch "%S+" do
    local source <close>, folder = support.open(name), t.path()
    ms.formats.export(source, folder, { dtype = "float32" })
    support.check_logits(ms.formats.open(folder), name)
  end
end)

t.test("a Trainer is exported from any layout, and rank 0's failure reaches all", { ranks = { 1, 2 } }, function()
  for _, mesh in ipairs { { tp = ms.world_size() }, { pp = ms.world_size() } } do
    ms.init(mesh)
    local _, trainer = support.run(support.open "hf-gpt2")
    local folder = shared_path()
    ms.formats.export(trainer:source(), folder)
    t.equal(tensors_of(folder), tensors_of(FIXTURES .. "hf-gpt2"))
    t.fails(function()
      ms.formats.export(trainer:source(), folder)
    end, "not an empty folder")
    trainer:close()
  end
end)

t.test("a model that no class can hold is refused by its options", function()
  local source <close> = support.open "megatron-swiglu"
  t.fails(function()
    ms.formats.export(source, t.path())
  end, "GPT2LMHeadModel", "activation is swiglu, but that class needs gelu", "positions is rotary")
  t.fails(function()
    ms.formats.check_export(nil, t.path())
  end, "not one of ms.models")
end)

t.test("an export that fails leaves nothing, and one that was killed does not block the next", function()
  local source <close>, parent = support.open "hf-gpt2", t.path()
  local part = source.parts["norm.bias"]
  source.parts["norm.bias"] = { shape = part.shape, dtype = part.dtype, read = function()
    return ms.full(part.shape, -1e5)
  end }
  core.make_folders(parent .. "/empty")
  for _, name in ipairs { "/new", "/empty" } do
    t.fails(function()
      ms.formats.export(source, parent .. name, { dtype = "float16", shard_size = 1000 })
    end, "'norm.bias' holds a value of magnitude 100000")
  end
  t.equal({ core.list_folder(parent), core.list_folder(parent .. "/empty") }, { { "empty" }, {} })
  source.parts["norm.bias"] = part
  for name, staging in pairs { ["/new"] = "/new.moonshard-partial", ["/empty"] = "/empty/.moonshard-partial" } do
    support.copy("hf-llama", parent .. staging)
    ms.formats.export(source, parent .. name)
    t.equal(tensors_of(parent .. name), tensors_of(FIXTURES .. "hf-gpt2"))
    t.equal(core.stat(parent .. staging), nil)
  end
end)

t.test("weights that are not finite, or would not be in the type asked for, are not exported", function()
  local source <close>, parent = support.open "hf-gpt2", t.path()
  local part = source.parts["norm.bias"]
  core.make_folders(parent)
  for _, case in ipairs { { 0 / 0 }, { -math.huge }, { 0 / 0, "float16" }, { 3.4e38, "bfloat16", "3.4e+38" } } do
    source.parts["norm.bias"] = { shape = part.shape, dtype = part.dtype, read = function()
      return ms.concat({ ms.ones { 11 }, ms.tensor { case[1] + 0.0 } }, 1)
    end }
    t.fails(function()
      ms.formats.export(source, parent .. "/out", { dtype = case[2] })
    end, "'norm.bias' holds", case[3] or "NaN or infinity")
  end
  t.equal(core.list_folder(parent), {})
end)

t.test("an export's origin is known while it is whole", function()
  local source <close>, folder = support.open "hf-gpt2", t.path()
  ms.formats.export(source, folder, { origin = "run é, step 7", shard_size = 3000 })
  t.equal(ms.formats.origin(folder), "run é, step 7")
  for _, other in ipairs { FIXTURES .. "hf-gpt2", FIXTURES .. "hf-gpt2-legacy", FIXTURES, "no/such" } do
    t.equal(ms.formats.origin(other), nil, other)
  end
  for _, name in ipairs { "config.json", core.list_folder(folder)[4] } do
    core.rename(folder .. "/" .. name, folder .. "/away")
    t.equal(ms.formats.origin(folder), nil, name)
    core.rename(folder .. "/away", folder .. "/" .. name)
  end
end)

t.test("an export keeps the settings that are still true, through a save too", function()
  local kept = {
    task_specific_params = { chat = { do_sample = true, stop = ms.json.array(), top_p = 1.0 } },
    id2label = { ["0"] = "é" },
    use_cache = false,
    sep_token_id = 5,
  }
  local stale = { hidden_size = 12, dtype = "float32", transformers_version = "1", _name_or_path = "a/b" }
  local from, saved, folder = support.with_settings("hf-gpt2", kept), t.path(), t.path()
  support.edit(from .. "/config.json", stale)
  support.edit(from .. "/config.json", { architectures = { "GPT2Model" } })
  local source = assert(ms.formats.open(from))
  source.files = { ["config.json"] = source.files["config.json"] } -- its tokenizer has a token for each row
  local _, trainer = support.run(source)
  local save = trainer:save(saved)
  trainer:close()
  core.remove(from)
  t.equal({ ms.checkpoint.open(save).kind, ms.formats.kind(save) }, { "moonshard" })
  support.succeeds { "convert", save, folder, "--to", "hf", "--dtype", "float16", "--vocab-size", 20 }
  local settings = ms.json.read(folder .. "/config.json")
  for key, value in pairs(kept) do
    t.equal(ms.json.encode(settings[key]), ms.json.encode(value), key)
  end
  for key in pairs(stale) do
    t.equal(settings[key], nil, key)
  end
  t.equal({ settings.vocab_size, settings.torch_dtype }, { 20, "float16" })
  t.equal(settings.architectures, { "GPT2LMHeadModel" })
end)

t.test("a T5 keeps the ids that only its config.json names, and a file that has gone does not stop it", function()
  local from, folder = support.with_settings("hf-t5", { decoder_start_token_id = 4, pad_token_id = 3 }), t.path()
  local source <close> = assert(ms.formats.open(from))
  core.remove(source.files["generation_config.json"])
  ms.formats.export(source, folder)
  local settings = ms.json.read(folder .. "/config.json")
  t.equal({ settings.decoder_start_token_id, settings.pad_token_id }, { 4, 3 })
end)

t.test("Yuan's class and its own settings come along", function()
  local from, folder = support.copy "hf-yuan", t.path()
  core.write_file(from .. "/yuan_hf_model.py", "pass")
  support.succeeds { "convert", from, folder, "--to", "hf", "--tokenizer", FIXTURES .. "hf-gpt2" }
  t.equal(t.read(folder .. "/yuan_hf_model.py"), "pass")
  t.equal(ms.json.read(folder .. "/config.json").reset_position_ids, true)
end)

t.test("a tensor of many blocks is cut, turned and joined correctly", function()
  local model = ms.models.gpt { layers = 1, heads = 2, width = 650, hidden = 8, context = 4, vocabulary = 1700 }
  support.check_round_trip(model)
end)
