-- BERT, T5 and Yuan 2.0 in Hugging Face's and Megatron's files.
local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.formats.support"
local t = require "tests.support"

local FIXTURES, refuses, with_settings = support.FIXTURES, support.refuses, support.with_settings
local succeeds = support.succeeds

local HF = "hf-bert hf-bert-old hf-bert-untied hf-bert-bare hf-t5 hf-t5-gated hf-t5-unscaled hf-yuan"
local MEGATRON = "megatron-bert megatron-bert-v0 megatron-t5 megatron-t5-v0 megatron-t5-v1 megatron-yuan"

for name in (HF .. " " .. MEGATRON):gmatch "%S+" do
  t.test(name .. " gives the oracle's outputs, and each slice is that of the whole", function()
    local source <close> = support.open(name)
    support.check_outputs(source, name)
    support.check_slices(source)
  end)
end

t.test("BERT, T5 and Yuan load on layouts other than their own", { ranks = 2, slow = true }, function()
  for _, mesh in ipairs { { tp = 2 }, { pp = 2 } } do
    ms.init(mesh)
    for _, name in ipairs { "hf-bert", "hf-t5", "megatron-bert", "megatron-t5", "megatron-yuan" } do
      local source <close> = support.open(name)
      support.check_outputs(source, name)
    end
  end
end)

t.test("a BERT has the heads whose tensors exist", function()
  for name, heads in pairs {
    ["hf-bert"] = { true, true, true },
    ["hf-bert-old"] = { true, false, false },
    ["hf-bert-bare"] = { false, false, true },
    ["megatron-bert-v0"] = { true, false, false },
  } do
    local source <close> = support.open(name)
    t.equal({ source.model.masked_lm, source.model.next_sentence, source.model.pooler }, heads, name)
  end
end)

t.test("the head of Megatron's BERT does not use the fused GELU, and its logits show it", function()
  local source <close> = support.open "megatron-bert"
  t.equal({ source.model.activation, source.model.head_activation }, { "gelu", "gelu_exact" })
  source.model.head_activation = nil
  t.fails(function()
    support.check_outputs(source, "megatron-bert")
  end, "megatron-bert: logits")
end)

local function exported(name)
  local source <close>, folder = support.open(name), t.path()
  ms.formats.export(source, folder)
  return folder, source.model
end

t.test("an export of BERT, T5 or Yuan holds the oracle's tensors, bit for bit, under its class", function()
  for _, name in ipairs { "hf-bert", "hf-bert-bare", "hf-t5", "hf-yuan" } do
    local folder = exported(name)
    t.equal(support.tensors_of(folder), support.tensors_of(FIXTURES .. name), name)
    local written, given = ms.json.read(folder .. "/config.json"), ms.json.read(FIXTURES .. name .. "/config.json")
    t.equal(written.architectures, given.architectures)
    t.equal(written.decoder_start_token_id, given.decoder_start_token_id)
  end
end)

t.test("BERT, T5 and Yuan keep their options and outputs through an export", { slow = true }, function()
  for name in HF:gmatch "%S+" do
    local folder, model = exported(name)
    local again <close> = assert(ms.formats.open(folder))
    t.equal(again.model, model, name)
    support.check_outputs(again, name)
  end
end)

t.test("a lone vocab.txt comes along, with its case and its padding token", function()
  local folder = exported "hf-bert"
  t.equal(ms.tokenizer.load(folder):encode "Moons moon", { 5, 7, 6 })
  t.equal(ms.json.read(folder .. "/tokenizer_config.json").do_lower_case, false)
  t.equal(ms.json.read(folder .. "/config.json").pad_token_id, 1)
end)

t.test("a T5 starts and ends its text with the ids that pretraining adds after a tokenizer that lacks them", function()
  local source <close>, folder = support.open "hf-t5-gated", t.path()
  source.files = { ["vocab.txt"] = t.file("[UNK]\n[PAD]\n[SEP]\na\n", ".txt") }
  ms.formats.export(source, folder)
  local written = ms.json.read(folder .. "/config.json")
  t.equal({ written.pad_token_id, written.decoder_start_token_id, written.eos_token_id }, { 1, 4, 5 })
end)

t.test("convert takes Yuan from Megatron to Hugging Face", function()
  local folder = t.path()
  succeeds { "convert", FIXTURES .. "megatron-yuan", folder, "--to", "hf" }
  support.check_outputs(ms.formats.open(folder), "megatron-yuan")
end)

t.test("inspect describes each family, and convert keeps it as a checkpoint", { slow = true }, function()
  for name in ("hf-bert hf-t5-gated hf-yuan megatron-bert megatron-t5 megatron-yuan"):gmatch "%S+" do
    local folder = t.path()
    t.contains(succeeds { "inspect", FIXTURES .. name }, "Model: " .. name:match "%-(%w+)", "tokens.weight")
    succeeds { "convert", FIXTURES .. name, folder, "--to", "moonshard" }
    support.check_outputs(ms.checkpoint.open(folder), name)
  end
  local folder, flags = t.path(), { "--vocab-size", 23, "--vocab-file", FIXTURES .. "hf-bert/vocab.txt" }
  succeeds { "convert", FIXTURES .. "megatron-bert", folder, "--to", "moonshard", table.unpack(flags) }
  local source <close> = ms.checkpoint.open(folder)
  t.equal({ source:describe("head.bias").shape, source.files["vocab.txt"] ~= nil }, { { 23 }, true })
end)

t.test("a Yuan of many heads is exported from a Trainer, and comes back the same", { slow = true }, function()
  local model = ms.models.yuan { layers = 1, heads = 64, width = 128, hidden = 8, context = 4, vocabulary = 9 }
  support.check_round_trip(model)
end)

t.test("an export that no class can hold is refused with the reason", function()
  for _, case in ipairs {
    { { family = "bert", form = "megatron" }, "Megatron's BERT normalizes before each sublayer" },
    { { family = "t5", form = "megatron" }, "Megatron's T5 has learned positions" },
    { { family = "bert", types = 0, head_activation = "relu" }, "types is 0", "head_activation is relu" },
    { { family = "yuan", rope_theta = 500, epsilon = 1e-5 }, "YuanForCausalLM", "rope_theta is 500", "epsilon" },
    { { family = "xl" }, "no class for GPT-2 with Transformer-XL's memory" },
    { { family = "rnn" }, "no class for an LSTM" },
  } do
    local model = case[1]
    model.width, model.vocabulary = 8, 9
    if model.family ~= "rnn" then
      model.layers, model.heads, model.context = 1, 2, 4
    end
    t.fails(function()
      ms.formats.check_export(model, t.path())
    end, table.unpack(case, 2))
  end
end)

t.test("a setting of BERT, T5 or Yuan that is not implemented is refused by name", function()
  for name, changes in pairs {
    ["hf-bert"] = {
      position_embedding_type = "relative_key",
      is_decoder = true,
      add_cross_attention = true,
      hidden_act = "silu",
      type_vocab_size = 0,
    },
    ["hf-t5-gated"] = { feed_forward_proj = "gated-relu", dense_act_fn = "gelu", is_encoder_decoder = false },
    ["hf-yuan"] = {
      use_shareqk = true,
      causal_mask = false,
      rms_norm_eps = 1e-5,
      hidden_act = "gelu",
      moe_config = { moe_num_experts = 32 },
      auto_map = { AutoModelForCausalLM = "mine.Model" },
    },
  } do
    for key, value in pairs(changes) do
      refuses(with_settings(name, { [key] = value }), "config.json", key)
    end
  end
end)

t.test("copies that differ, and a head that is there in part, are refused", function()
  refuses(with_settings("hf-t5-gated", { tie_word_embeddings = true }), "lm_head.weight differs from shared.weight")
  refuses(with_settings("hf-bert-untied", { tie_word_embeddings = true }), "decoder.bias differs", "weight differs")
  local folder = support.copy "hf-bert"
  support.patch(folder .. "/model.safetensors", "cls.seq_relationship.bias", "classifier.seq_other.bias")
  refuses(folder, "cls.seq_relationship.bias is missing", "classifier.seq_other.bias is not part of")
end)

t.test("a Megatron argument that BERT, T5 or Yuan lacks is refused by name", function()
  for _, case in ipairs {
    { "megatron-bert-v0", "untie_embeddings_and_output_weights", "\x88" },
    { "megatron-bert-v0", "apply_residual_connection_post_layernorm", "\x88" },
    { "megatron-t5-v1", "normalization", ("<c1s4"):pack("X", "RMSNorm") },
    { "megatron-t5-v1", "add_bias_linear", "\x89" },
    { "megatron-t5-v1", "decoder_num_layers", "K\2", "decoder.layers.1.input_norm.weight of tensor rank 0 is missing" },
  } do
    local folder = support.copy(case[1])
    support.add_argument(folder .. "/iter_0000007/mp_rank_00/model_optim_rng.pt", case[2], case[3])
    refuses(folder, case[4] or case[2])
  end
  local folder = support.copy "megatron-yuan"
  local path = folder .. "/iter_0000007/mp_rank_00_000/model_optim_rng.pt"
  core.write_file(path, (core.read_file(path):gsub("(lf_conv2d_groupq.K)\1", "%1\2")))
  refuses(folder, "lf_conv2d_group = 2")
end)
