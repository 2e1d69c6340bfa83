-- The special tokens that BERT's and T5's training adds to a tokenizer, in an export.
local ms = require "moonshard"
local folders = require "tests.tokenizer.folders"
local samples = require "moonshard.training.samples"
local support = require "tests.formats.support"
local t = require "tests.support"

local TEXT = "The moon<|endoftext|> rose."

local function trained(family, files, ...)
  local tokenizer, save, export = folders.make(files), t.path(), t.path()
  local words = { "run", "pretrain_" .. family, "--tokenizer", tokenizer, "--save", save, ... }
  for word in ("--form original --num-layers 1 --hidden-size 8 --train-iters 1 --eval-iters 0"):gmatch "%S+" do
    words[#words + 1] = word
  end
  support.succeeds(words)
  support.succeeds { "convert", save, export, "--to", "hf" }
  local before, after = ms.tokenizer.load(tokenizer), ms.tokenizer.load(export)
  t.equal(after:encode(TEXT), before:encode(TEXT))
  return before.size, after, export, save, tokenizer
end

t.test("a T5's export has its markers and sentinels, and all of its files agree on them", function()
  local files = { ["tokenizer.json"] = "gpt2.json", ["generation_config.json"] = { eos_token_id = 0 } }
  local size, tokenizer, export, save, original = trained("t5", files, "--vocab-extra-ids", 120)
  t.equal(tokenizer:encode "[BOS][EOS]<extra_id_0><extra_id_119>", { size, size + 1, size + 2, size + 121 })
  t.equal({ tokenizer.size, tokenizer.eod }, { size + 122, size + 1 })
  for _, name in ipairs { "/config.json", "/generation_config.json" } do
    local ids = ms.json.read(export .. name)
    t.equal({ ids.decoder_start_token_id, ids.pad_token_id, ids.eos_token_id }, { size, size, size + 1 }, name)
  end
  local args = ms.training.parse({ "--load", export }, { model = "t5" })
  local ids, added = samples.special_ids(args, 0)
  t.equal({ ids[1], ids[2], ids[102], added }, { size, size + 1, size + 101, 0 })
  support.succeeds { "convert", export, t.path(), "--to", "hf", "--tokenizer", original }
  local result = t.run { "convert", save, t.path(), "--to", "hf", "--vocab-size", size }
  t.contains(result.stderr, ("below the tokenizer's %d tokens"):format(size + 122))
end)

t.test("a BERT's export names its four tokens, and keeps those that older files list", function()
  local size, tokenizer, export = trained("bert", {
    ["vocab.json"] = "gpt2/vocab.json",
    ["merges.txt"] = "gpt2/merges.txt",
    ["special_tokens_map.json"] = { unk_token = "<what>" },
  })
  t.equal(tokenizer:encode "<what>[PAD][CLS][SEP][MASK]", { size - 1, size, size + 1, size + 2, size + 3 })
  local named = ms.json.read(export .. "/tokenizer_config.json")
  t.equal({ named.unk_token, named.pad_token, named.mask_token }, { "<what>", "[PAD]", "[MASK]" })
  t.equal(ms.json.read(export .. "/config.json").pad_token_id, size)
end)
