local ms = require "moonshard"
local core = require "moonshard.core"
local support = require "tests.formats.support"
local t = require "tests.support"

local FIXTURES, succeeds = support.FIXTURES, support.succeeds

local function fails(words, ...)
  local result = t.run(words)
  assert(result.code ~= 0 and not result.stderr:find "traceback", result.stdout .. result.stderr)
  t.contains(result.stderr, ...)
end

t.test("convert takes Megatron to Hugging Face, without its padding and with a tokenizer", function()
  local folder, tokenizer = t.path(), FIXTURES .. "hf-gpt2"
  succeeds { "convert", FIXTURES .. "megatron-v3", folder, "--to", "hf", "--vocab-size", 23, "--tokenizer", tokenizer }
  local expected = ms.tensor(ms.json.read(FIXTURES .. "logits.json")["megatron-v3"])
  t.close(support.run(ms.formats.open(folder)), expected:slice(2, 1, 23), { atol = 5e-5 })
  local settings = ms.json.read(folder .. "/config.json")
  t.equal({ settings.torch_dtype, settings.eos_token_id }, { "bfloat16", 0 })
  t.equal(ms.tokenizer.load(folder):encode "ab", { 22 })
end)

t.test("a model goes through our checkpoint and back, and inspect finds a flipped byte in it", function()
  local ours, back = t.path(), t.path()
  succeeds { "convert", FIXTURES .. "hf-gpt2", ours, "--to", "moonshard" }
  succeeds { "convert", ours, back, "--to=hf", "--max-shard-size", "4KB" }
  local source <close> = assert(ms.formats.open(back))
  support.check_logits(source, "hf-gpt2")
  assert(source.files["tokenizer.json"])
  local text = succeeds { "inspect", ours, "--verify" }
  t.contains(text, "Moonshard checkpoint", "weights only", "Model: gpt", "block2.mlp.up.weight", "All checksums match")
  local shard = ms.checkpoint.saves(ours)[1] .. "/rank-00000.safetensors"
  support.patch(shard, source:read("norm.bias"):bytes(), ("x"):rep(48))
  fails({ "inspect", ours, "--verify" }, shard)
  fails({ "convert", back, ours, "--to", "moonshard" }, "already holds a checkpoint")
end)

t.test("convert takes a save by its manifest, with a parameter that is one number", function()
  local trainer <close> = ms.Trainer {
    model = function(batch)
      return ms.mean(batch.x * ms.param("scale", {}, { init = 1.5 }))
    end,
  }
  trainer:prepare { x = ms.ones { 1 } }
  local folder = t.path()
  succeeds { "convert", trainer:save(t.path()) .. "/manifest.json", folder, "--to", "moonshard", "--dtype", "float16" }
  local scale = ms.checkpoint.open(folder):read "scale"
  t.equal({ scale.dtype, scale:item() }, { "float16", 1.5 })
end)

-- The signal comes while only the stdlib is running, which the interpreter does not stop between lines.
local INTERRUPTED = [[
  local run = "io.popen('kill -INT $PPID'):close() require('moonshard.commands.' .. ...) { select(2, ...) } os.exit(0)"
  load(run, "@stdlib/test.lua")(...)]]

t.test("Ctrl-C stops convert, which leaves nothing, and inspect --verify", function()
  local script, into = t.file(INTERRUPTED, ".lua"), t.path()
  core.make_folders(into)
  for _, words in ipairs {
    { "convert", FIXTURES .. "hf-gpt2", into .. "/model", "--to", "hf" },
    { "inspect", FIXTURES .. "megatron-v3", "--verify" },
    { "inspect", "tests/checkpoint/fixtures/format-1", "--verify" },
  } do
    local result = t.run { "run", script, table.unpack(words) }
    t.equal(result.code, 130, result.stderr)
  end
  t.equal(core.list_folder(into), {})
end)

t.test("convert takes the heads of a Megatron file that lacks them", function()
  local folder = t.path()
  succeeds { "convert", FIXTURES .. "megatron-bare.pt", folder, "--to", "moonshard", "--num-attention-heads", 4 }
  support.check_logits(ms.checkpoint.open(folder), "megatron-bare.pt")
end)

t.test("inspect describes foreign models and single files", function()
  local text = succeeds { "inspect", FIXTURES .. "megatron-v3", "--verify" }
  t.contains(text, "Megatron checkpoint", "tp = 2, pp = 2, chunks = 2", "All checksums match")
  text = succeeds { "inspect", FIXTURES .. "hf-llama", "--verify" }
  t.contains(text, "Hugging Face model", "Model: llama", "bfloat16", "no checksums")
  t.contains(succeeds { "inspect", FIXTURES .. "hf-gpt2/model.safetensors" }, "transformer.h.1.attn.c_attn.weight")
  local path = support.copy "torch/legacy.pt"
  support.patch(path, "window", "w\27[2Jw")
  t.contains(succeeds { "inspect", path }, "PyTorch file", "args.rate", "float64", "w?[2Jw")
end)

t.test("convert refuses a tokenizer with other ids, and a size that drops a token", function()
  local from, folder, bare = FIXTURES .. "hf-gpt2", t.path(), support.with_settings("hf-gpt2", { eos_token_id = 21 })
  for _, path in pairs(ms.tokenizer.find(bare)) do
    os.remove(path)
  end
  for _, to in ipairs { "hf", "moonshard" } do
    fails({ "convert", from, folder, "--to", to, "--tokenizer", FIXTURES .. "hf-bert" }, "ids differ", "finetune")
    fails({ "convert", from, folder, "--to", to, "--vocab-size", 22 }, "below the tokenizer's 23 tokens")
    fails({ "convert", bare, folder, "--to", to, "--vocab-size", 21 }, "the model's end token, 21")
  end
  t.equal(core.stat(folder), nil)
  succeeds { "convert", bare, folder, "--to", "hf", "--vocab-size", 22 }
end)

t.test("a wrong command line is explained, and writes nothing", function()
  local from, folder = FIXTURES .. "hf-gpt2", t.path()
  t.contains(succeeds { "convert", "--help" }, "Usage: moonshard convert", "--vocab-size")
  fails({ "convert", from, folder }, "--to")
  fails({ "convert", "--to", "hf", from }, "TO is missing")
  fails({ "convert", from, folder, "--to", "hf", "--vocab-size", 24 }, "above the model's 23 tokens")
  fails({ "convert", from, folder, "--to", "hf", "--max-shard-size", "big" }, "such as 500MB")
  fails({ "convert", "no/such", folder, "--to", "hf" }, "no/such", "does not exist")
  fails({ "convert", from, folder, "--to", "hf", "--trainer", "critic" }, "--trainer is for")
  fails({ "convert", from, folder, "--to", "hf", "--num-attention-heads", 3 }, "--num-attention-heads is for")
  fails({ "inspect", "Makefile" }, "Makefile")
  t.equal(core.stat(folder), nil)
end)
