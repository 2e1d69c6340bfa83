-- Checkpoints that megatron-core wrote on two ranks, with its own outputs; see megatron_core.py.
local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.formats.support"
local t = require "tests.support"
local tables = require "moonshard.tables"

local refuses = support.refuses

local function open(name)
  return support.open("core/" .. name)
end

local function copy(name)
  local root = support.copy("core/" .. name)
  return root, root .. "/iter_0000007/"
end

local function text(word)
  return ("<c1s4"):pack("X", word)
end

for name in ("gpt llama normed mixture steered bert t5 bert-torch t5-torch flattened"):gmatch "%S+" do
  t.test(("Megatron Core's %s gives its own outputs"):format(name), function()
    local source <close> = open(name)
    support.check_outputs(source, name, "core/")
    assert(source:verify())
  end)
end

t.test("any slice of a tensor in chunks is that of the whole", function()
  for _, name in ipairs { "llama", "normed", "steered", "flattened" } do
    local source <close> = open(name)
    support.check_slices(source)
  end
end)

t.test("they load on other layouts than they were saved on", { ranks = 4, slow = true }, function()
  ms.init { tp = 2, pp = 2 }
  for _, name in ipairs { "gpt", "llama", "normed", "steered", "bert", "t5", "flattened" } do
    local source <close> = open(name)
    support.check_outputs(source, name, "core/")
  end
end)

t.test("and so do the mixtures over ep", { ranks = 4, slow = true }, function()
  ms.init { tp = 2, ep = 2 }
  for _, name in ipairs { "mixture", "steered" } do
    local source <close> = open(name)
    support.check_outputs(source, name, "core/")
  end
end)

t.test("a mixture keeps the settings of its router", function()
  local source <close> = open "steered"
  local expected = { experts = 4, top_k = 2, expert_hidden = 6, hidden = 12, shared_hidden = 10, dense_layers = { 1 } }
  expected.balance, expected.balance_loss, expected.z_loss, expected.bias_rate = "sequence", 0.02, 0.001, 0.001
  for key, value in pairs(expected) do
    t.equal(source.model[key], value, key)
  end
end)

t.test("a slice reads only the chunks that it meets", function()
  local root, folder = copy "mixture"
  local source <close>, name = ms.formats.open(root), "block1.mlp.experts.down.weight"
  local first = source:read(name, 1, 1, 2)
  core.write_file(folder .. "__1_0.distcp", "")
  t.equal(source:read(name, 1, 1, 2), first)
  t.fails(function()
    source:read(name, 1, 3, 4)
  end, "__1_0.distcp", "partial copy")
end)

t.test("the commands take torch_dist", { slow = true }, function()
  local root, exported = copy "mixture", t.path()
  t.contains(support.succeeds { "inspect", root, "--verify" }, "torch_dist")
  support.succeeds { "convert", root, exported, "--to", "hf" }
  t.equal(ms.json.read(exported .. "/config.json").model_type, "mixtral")
  support.check_outputs(ms.formats.open(exported), "mixture", "core/")
end)

t.test("Megatron's flags give a new model the QK norms and the rotary share of a saved one", function()
  local flags = "--model llama --qk-layernorm --rotary-percent 0.5 "
  local function config_of(words)
    local args = ms.training.parse(require("tests.models.support").words(words), { model = "gpt" })
    return ms.models.describe(ms.training.model(args))
  end
  for _, own in ipairs { flags, flags .. "--load " .. support.FIXTURES .. "core/normed" } do
    local model = config_of(own)
    t.equal({ model.qk_norm, model.rope_share }, { "head", 0.5 })
  end
  for words, message in pairs {
    ["--qk-layernorm"] = "add --normalization RMSNorm",
    ["--rotary-percent 0.5"] = "needs rotary positions",
    ["--rotary-percent 0.5 --load " .. support.FIXTURES .. "core/llama"] = "asks for rope_share = 0.5, not none",
  } do
    t.fails(function()
      config_of(words)
    end, message)
  end
end)

t.test("an export with QK norms is a Qwen3, and none drops them or a rotary share", function()
  local function export(family, own)
    local options = { layers = 1, heads = 2, width = 8, context = 6, vocabulary = 20 }
    local trainer <close> = ms.Trainer { model = ms.models[family](tables.merged(options, own)) }
    local folder = t.path()
    trainer:prepare { tokens = ms.tensor({ { 1, 2 } }, "int64") }
    ms.formats.export(trainer:source(), folder)
    return ms.json.read(folder .. "/config.json").model_type
  end
  t.equal(export("llama", { qk_norm = "head" }), "qwen3")
  t.equal(export("llama", { qk_norm = "head", experts = 2 }), "qwen3_moe")
  for _, case in ipairs {
    { "llama", { rope_share = 0.5 }, "rope_share is 0.5, but that class needs 1" },
    { "llama", { qk_norm = "whole" }, "qk_norm is whole" },
    { "gpt", { qk_norm = "head" }, "qk_norm is head, but that class needs none" },
  } do
    t.fails(function()
      export(case[1], case[2])
    end, case[3])
  end
end)

t.test("one rank's file, or a tokenizer that is not the model's, is an error with the way out", function()
  local file = support.FIXTURES .. "core/llama/iter_0000007/__0_0.distcp"
  refuses(file, "give the folder")
  t.contains(t.run({ "inspect", file }).stderr, "give the folder")
  local source <close> = open "llama"
  t.fails(function()
    ms.models.generate(ms.Trainer { model = ms.models.build(source.model) }, "hi")
  end, "id 104, from a tokenizer with 256 tokens, but the model's vocabulary has only 20")
end)

t.test("an iteration's folder or a release will do", function()
  local root, folder = copy "gpt"
  t.equal(ms.formats.open(folder).model.layers, 2)
  core.remove(root .. "/latest_checkpointed_iteration.txt")
  assert(os.rename(folder, root .. "/release"))
  t.equal(ms.formats.open(root).model.layers, 2)
end)

t.test("a partial copy is an error that names what it lacks", function()
  local advices = { [".metadata"] = "hidden", ["metadata.json"] = "unfinished", ["__1_0.distcp"] = "every rank" }
  for file, advice in pairs(advices) do
    local root, folder = copy "llama"
    core.remove(folder .. file)
    refuses(root, file, advice)
    assert(ms.checkpoint.exists(folder))
  end
  for _, file in ipairs { ".metadata", "__0_0.distcp", "__1_0.distcp" } do
    local root, folder = copy "llama"
    core.write_file(folder .. file, core.read_file(folder .. file):sub(1, 3000))
    refuses(root, file, "partial copy")
  end
  local folder = support.copy "core/flattened"
  core.remove(folder .. "/common.pt")
  refuses(folder, "common.pt")
  core.write_file(folder .. "/metadata.json", '{ "sharded_backend": "zarr" }')
  refuses(folder, "zarr", "--ckpt-format torch_dist")
end)

t.test("damage in a chunk is found by its checksum, and a file of another save when it is read", function()
  local root, folder = copy "llama"
  local source <close> = ms.formats.open(root)
  local row = source:read("tokens.weight", 1, 20, 20):bytes()
  support.patch(folder .. "__1_0.distcp", row, row:reverse())
  t.fails(function()
    source:verify()
  end, "__1_0.distcp", "damaged")
  core.write_file(folder .. "__1_0.distcp", "?" .. core.read_file(folder .. "__1_0.distcp"))
  t.fails(function()
    source:read "tokens.weight"
  end, "__1_0.distcp", "another save")
end)

t.test("an index may not name a file outside its folder, or leave a gap in a tensor", function()
  for _, name in ipairs { "../_0.distcp", "/_1_0.distcp" } do
    local root, folder = copy "llama"
    support.patch(folder .. ".metadata", "__1_0.distcp", name)
    refuses(root, name, "not a file of this folder")
  end
  local root, folder = copy "llama"
  support.patch(folder .. ".metadata", "K\20K\8", "K\21K\8")
  refuses(root, ".weight", "gap or overlap")
  support.patch(folder .. ".metadata", "K\21K\8", "K\19K\8")
  refuses(root, ".weight", "reaches outside")
end)

t.test("a mixture's argument that is not implemented is refused by name", function()
  local root, folder = copy "mixture"
  local path = folder .. "common.pt"
  for name, value in pairs {
    moe_router_topk_scaling_factor = (">c1d"):pack("G", 2.5),
    moe_expert_capacity_factor = (">c1d"):pack("G", 1.5),
    moe_router_group_topk = "K\2",
    moe_router_load_balancing_type = text "sinkhorn",
    moe_router_score_function = text "sqrtsoftplus",
    moe_shared_expert_gate = "\x88",
  } do
    local args = text "num_experts" .. "K\4" .. text "num_attention_heads" .. "K\4" .. text(name) .. value
    args = args .. text "position_embedding_type" .. text "rope" .. text "max_position_embeddings" .. "K\8"
    local header = "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N."
    core.write_file(path, header .. "}" .. text "args" .. "}(" .. args .. "us.].")
    refuses(root, name, "not implemented")
  end
end)
