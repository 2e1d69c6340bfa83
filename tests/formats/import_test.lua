local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.formats.support"
local t = require "tests.support"

local refuses, with_settings = support.refuses, support.with_settings

local NAMES = [[hf-gpt2 hf-gpt2-legacy hf-gpt2-untied hf-llama hf-llama-tied megatron-bare.pt megatron-v0 megatron-v1
  megatron-v2 megatron-v3 megatron-swiglu megatron-llama megatron-core-gpt megatron-core-llama]]

for name in NAMES:gmatch "%S+" do
  t.test(name .. " gives the oracle's logits, and each slice is that of the whole", function()
    local source <close> = support.open(name)
    support.check_logits(source, name)
    t.equal(source.model.family, name:find "llama" and "llama" or "gpt")
    support.check_slices(source)
  end)
end

t.test("they load on layouts other than their own", { ranks = { 2, 3 } }, function()
  local ranks = ms.world_size()
  local names = ranks == 3 and { "hf-gpt2", "hf-gpt2-legacy", "hf-llama" } or { "megatron-v3", "megatron-llama" }
  for _, mesh in ipairs { { tp = ranks }, ranks == 2 and { pp = 2 } or nil } do
    ms.init(mesh)
    for _, name in ipairs(names) do
      local source <close> = support.open(name)
      support.check_logits(source, name)
    end
  end
end)

t.test("a Hugging Face setting that is not implemented is refused by name", function()
  local cases = {
    ["hf-gpt2"] = {
      model_type = "mamba",
      activation_function = "quick_gelu",
      scale_attn_weights = false,
      scale_attn_by_inverse_layer_idx = true,
      add_cross_attention = true,
      pruned_heads = { ["0"] = { 1 } },
      n_layer = 1 << 40,
      n_head = "6",
    },
    ["hf-llama-tied"] = {
      hidden_act = "gelu",
      attention_bias = true,
      mlp_bias = true,
      rope_interleaved = true,
      partial_rotary_factor = 0.5,
      sliding_window = 4,
      quantization_config = { bits = 4 },
      auto_map = { AutoModel = "mine.Model" },
      rope_scaling = { rope_type = "dynamic", factor = 2 },
      never_heard_of = 1,
    },
  }
  for name, changes in pairs(cases) do
    for key, value in pairs(changes) do
      refuses(with_settings(name, { [key] = value }), "config.json", key)
    end
  end
  local rope = { rope_type = "default", partial_rotary_factor = 0.5 }
  refuses(with_settings("hf-llama", { rope_parameters = rope }), "rope_parameters.partial_rotary_factor = 0.5")
end)

t.test("harmless settings, a byte-order mark and the hub cache's links change nothing", function()
  local changes = { n_ctx = 3, top_k = 5, pruned_heads = {}, sliding_window = ms.json.null }
  local blobs, cache = with_settings("hf-gpt2", changes), t.path "-models--a--b"
  support.patch(blobs .. "/config.json", "{", "\u{FEFF}{\r\n")
  core.make_folders(cache .. "/snapshots/0a1b")
  core.make_folders(cache .. "/refs")
  core.write_file(cache .. "/refs/main", "0a1b")
  local link = { "-s", blobs .. "/config.json", blobs .. "/model.safetensors", cache .. "/snapshots/0a1b" }
  t.equal(t.run(link, { program = "ln" }).code, 0)
  for _, path in ipairs { cache, cache .. "/snapshots/0a1b/", cache .. "/snapshots/0a1b/model.safetensors" } do
    support.check_logits(ms.formats.open(path), "hf-gpt2")
  end
end)

t.test("weights that do not fit config.json are listed", function()
  refuses(with_settings("hf-gpt2", { n_inner = 11 }), "h.0.mlp.c_fc.weight is [12, 10], but should be [12, 11]")
  refuses(with_settings("hf-gpt2", { n_layer = 3 }), "transformer.h.2.ln_1.weight is missing", "and 2 more")
  refuses(with_settings("hf-llama", { num_hidden_layers = 1 }), "model.layers.1.mlp.up_proj.weight is not part of")
  refuses(with_settings("hf-llama", { tie_word_embeddings = true }), "lm_head.weight differs from")
  refuses(with_settings("hf-gpt2", { tie_word_embeddings = false }), "lm_head.weight is missing")
end)

t.test("a tied weight may be stored under the head's name alone", function()
  local folder = support.copy "hf-gpt2"
  support.patch(folder .. "/model.safetensors", '"transformer.wte.weight"', '"lm_head.weight"        ')
  support.check_logits(ms.formats.open(folder), "hf-gpt2")
end)

t.test("a missing shard, and an index that leads out of its folder, are refused", function()
  local folder, shard = support.copy "hf-llama", "model-00002-of-00002.safetensors"
  core.remove(folder .. "/" .. shard)
  refuses(folder, shard)
  support.patch(folder .. "/model.safetensors.index.json", '"model-0', '"../model-0')
  refuses(folder, "a name in the same folder")
  core.remove(folder .. "/model.safetensors.index.json")
  refuses(folder, "without their index")
  core.remove(folder .. "/model-00001-of-00002.safetensors")
  refuses(folder, "no weights")
  core.write_file(folder .. "/config.json", '{ "lr": 0.1 }')
  t.equal({ ms.formats.open(folder), ms.formats.kind "no/such/path", ms.formats.kind "Makefile" }, {})
end)

t.test("Megatron's tracker may have a byte-order mark, and is needed only at the root", function()
  local folder = support.copy "megatron-v1"
  local tracker = folder .. "/latest_checkpointed_iteration.txt"
  core.write_file(tracker, "\u{FEFF} 7\r\n")
  support.check_logits(ms.formats.open(folder), "megatron-v1")
  core.write_file(tracker, "8")
  refuses(folder, "iter_0000008' is missing")
  core.write_file(tracker, "seven")
  refuses(folder, tracker, "not 'seven'")
  support.check_logits(ms.formats.open(folder .. "/iter_0000007"), "megatron-v1")
end)

t.test("a Megatron head of its own is kept, though no argument says that it is untied", function()
  local folder = support.copy "megatron-core-gpt"
  support.patch(folder .. "/iter_0000007/mp_rank_00_000/model_optim_rng.pt", "untie_", "other_")
  support.check_logits(ms.formats.open(folder), "megatron-core-gpt")
end)

t.test("a part of a Megatron checkpoint is not taken for the whole", function()
  local folder = support.copy "megatron-v3" .. "/iter_0000007"
  refuses(folder .. "/mp_rank_00_000/model_optim_rng.pt", "one file of a checkpoint with tp = 2 and pp = 2")
  support.patch(folder .. "/mp_rank_01_001/model_optim_rng.pt", "iterationq\1K\7", "iterationq\1K\6")
  refuses(folder, "mixes checkpoints")
  core.remove(folder .. "/mp_rank_00_001")
  core.remove(folder .. "/mp_rank_01_001")
  refuses(folder, "mp_rank_00_001/model_optim_rng.pt")
  refuses(support.FIXTURES .. "megatron-bare.pt", "--num-attention-heads")
  refuses(support.FIXTURES .. "torch/zip.pt", "not Megatron's GPT")
end)

t.test("a Megatron argument that is not implemented is refused by name", function()
  local function text(word)
    return ("<c1s4"):pack("X", word)
  end
  local cases = {
    { "squared_relu", "\x88" },
    { "apply_residual_connection_post_layernorm", "\x88" },
    { "qk_layernorm", "\x88" },
    { "window_size", "K\4K\0\x86" },
    { "position_embedding_type", text "alibi" },
    { "attn_logit_softcapping", (">c1d"):pack("G", 50) },
    { "activation_func_tanh_clamp_scale", (">c1d"):pack("G", 4) },
    { "activation_func_tanh_clamp_scale_linear", (">c1d"):pack("G", 4) },
    { "activation_func_clamp_value", (">c1d"):pack("G", 7) },
    { "final_logit_softcapping", (">c1d"):pack("G", 30) },
    { "experimental_attention_variant", text "dsa" },
    { "hybrid_layer_pattern", text "W-W-" },
    { "spec", "](" .. text "my.module" .. text "my_spec" .. "e" },
    { "num_query_groups", "K\1" .. text "group_query_attention" .. "\x88", "1 key-value heads over tp = 2" },
  }
  for _, case in ipairs(cases) do
    local folder = support.copy "megatron-v1"
    support.add_argument(folder .. "/iter_0000007/mp_rank_00/model_optim_rng.pt", case[1], case[2])
    refuses(folder, case[3] or case[1])
  end
end)

t.test("those arguments pass while they are off, and Megatron Core's GELU is the one that it computes", function()
  local folder = support.copy "megatron-v1"
  local file = folder .. "/iter_0000007/mp_rank_00/model_optim_rng.pt"
  for name, value in pairs { attn_logit_softcapping = "N", use_alibi = "\x89", spec = "N" } do
    support.add_argument(file, name, value)
  end
  support.check_logits(ms.formats.open(folder), "megatron-v1")
  local saved = require "moonshard.formats.megatron.saved"
  for argument, activation in pairs { openai_gelu = "gelu_exact", use_te_activation_func = "gelu" } do
    local tensor = { shape = { 8, 8 }, origin = "decoder.layers.0.self_attention.linear_proj.weight" }
    local about = { where = "", tp = 1, layers = {} }
    about.args = { num_attention_heads = 2, bias_gelu_fusion = false, [argument] = true }
    about.tensors = setmetatable({}, { __index = function()
      return tensor
    end })
    t.equal(setmetatable(about, saved):options().activation, activation)
  end
end)

t.test("a model in a format that is not read is named, and never taken for an empty folder", function()
  for name, title in pairs {
    [".metadata"] = "torch_dist",
    ["__0_0.distcp"] = "torch_dist",
    ["common.pt"] = "torch_dist",
    ["q4.gguf"] = "a GGUF model",
    ["model.onnx"] = "an ONNX model",
    ["flax_model.msgpack"] = "Flax weights",
    ["tf_model.h5"] = "TensorFlow weights",
    ["mp_rank_00_model_states.pt"] = "DeepSpeed",
    ["global_step40"] = "DeepSpeed",
    ["iter_0000007"] = "without latest_checkpointed_iteration.txt",
    ["checkpoint-500"] = "transformers' Trainer",
    ["consolidated.00.pth"] = "Meta's",
    ["best.pt"] = "a PyTorch file",
    ["mine.safetensors"] = "not recognized",
    ["model.safetensors.part"] = "an unfinished download",
  } do
    local folder = t.path()
    core.make_folders(folder)
    core.write_file(folder .. "/" .. name, "")
    t.equal(ms.formats.kind(folder), "unreadable", name)
    assert(ms.checkpoint.exists(folder), name)
    refuses(folder, title, name)
    core.write_file(folder .. "/config.json", '{ "model_type": "gpt2" }')
    refuses(folder, title, name)
  end
  refuses(t.file("GGUF", ".gguf"), "a GGUF model")
  local root = t.path()
  core.make_folders(root .. "/iter_0000007")
  core.write_file(root .. "/latest_checkpointed_iteration.txt", "7")
  core.write_file(root .. "/iter_0000007/.metadata", "")
  refuses(root, "--ckpt-format torch")
end)

t.test("a Git LFS pointer in place of weights is named", function()
  local pointer = ("version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 548105171\n"):format(1)
  for name, file in pairs { ["hf-gpt2"] = "model.safetensors", ["hf-gpt2-legacy"] = "pytorch_model.bin" } do
    local folder = support.copy(name)
    core.write_file(folder .. "/" .. file, pointer)
    refuses(folder, file, "Git LFS pointer")
  end
end)
