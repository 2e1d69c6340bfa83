-- SentencePiece's .model files, against what pieces.py recorded of the library.
local ms = require "moonshard"
local compare = require "tests.tokenizer.compare"
local core = require "moonshard.core"
local flags = require "moonshard.training.flags.tokenizer"
local t = require "tests.support"

local FIXTURES = "tests/tokenizer/fixtures/pieces/"

local entries = {}
for line in io.lines(FIXTURES .. "expected.jsonl") do
  entries[#entries + 1] = ms.json.decode(line)
end
local texts = table.remove(entries, 1).texts

local function folder(files)
  local path = t.path " modèle"
  core.make_folders(path)
  for name, text in pairs(files) do
    core.write_file(path .. "/" .. name, type(text) == "table" and ms.json.encode(text) or text)
  end
  return path
end

local function model(name)
  return t.read(FIXTURES .. name .. ".model")
end

t.test("every kind of model gives the library's ids and text", function()
  for i = 1, 8 do
    local entry = entries[i]
    local tokenizer = ms.tokenizer.load(FIXTURES .. entry.name .. ".model")
    t.equal(table.concat(compare(tokenizer, texts, entry.cases, entry.decodings), "\n"), "", entry.name)
    t.equal(tokenizer:token(tokenizer.eod), "</s>")
  end
end)

t.test("Megatron's and Yuan's types add their markers, and end documents as upstream does", function()
  for i = 9, 11 do
    local entry = entries[i]
    local tokenizer = flags.tokenizer { tokenizer = FIXTURES .. entry.path, tokenizer_type = entry.type }
    t.equal(table.concat(compare(tokenizer, texts, entry.cases), "\n"), "", entry.path)
    t.equal(tokenizer.size, entry.size)
    for marker, id in pairs(entry.markers) do
      t.equal(tokenizer:id(marker), id, marker)
    end
    t.equal(tokenizer.eod, entry.markers[entry.type == "YuanTokenizer" and "<eod>" or "<EOD>"])
  end
  local beside = folder { ["tokenizer.model"] = model "llama", ["tokenizer_config.json"] = { add_eos_token = true } }
  for kind, before in pairs { Llama2Tokenizer = { 1 }, GPTSentencePieceTokenizer = {} } do
    local tokenizer = flags.tokenizer { tokenizer = beside .. "/tokenizer.model", tokenizer_type = kind }
    t.equal(tokenizer.eod, 2)
    for i, case in ipairs(entries[1].cases) do
      local want = table.move(case.ids, 1, #case.ids, #before + 1, { table.unpack(before) })
      t.equal(tokenizer:encode(texts[i], { add_special = true }), want, kind)
    end
  end
end)

t.test("a folder's settings add markers, a template and T5's sentinels", function()
  local alone = ms.tokenizer.load(folder { ["tokenizer.model"] = model "llama" })
  t.equal(alone.hash, ms.tokenizer.load(FIXTURES .. "llama.model").hash)
  local config = { tokenizer_class = "LlamaTokenizer", add_bos_token = true }
  local llama = ms.tokenizer.load(folder { ["tokenizer.model"] = model "llama", ["tokenizer_config.json"] = config })
  local a, mark = alone:id "a", alone:id "▁"
  t.equal(llama:decode(llama:encode("a</s>a", { add_special = true })), "<s> a</s> a")
  t.equal(llama:encode("</s>", { add_special = true }), { 1, 2 })
  config.legacy = false
  llama = ms.tokenizer.load(folder { ["tokenizer.model"] = model "llama", ["tokenizer_config.json"] = config })
  t.equal(llama:encode "</s>a </s>", { 2, a, mark, 2 })

  local size = ms.tokenizer.load(FIXTURES .. "unigram.model").size
  local t5 = ms.tokenizer.load(folder { ["spiece.model"] = model "unigram", ["config.json"] = { model_type = "t5" } })
  t.equal(t5:encode("<extra_id_0><extra_id_99>", { add_special = true }), { size + 99, size, 1 })
end)

t.test("a save and its export keep what the type added, and read as the same tokenizer", function()
  local save, export = t.path " save", t.path " export"
  local train = { "run", "pretrain_gpt", "--save", save, "--data-path", t.file(texts[2]:rep(20), ".txt") }
  local rest = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 8 --train-iters 1 --eval-iters 0 "
  for word in (rest .. "--tokenizer-type YuanTokenizer --tokenizer-model-path " .. FIXTURES .. "yuan"):gmatch "%S+" do
    train[#train + 1] = word
  end
  for _, command in ipairs { train, { "convert", save, export, "--to", "hf" } } do
    local result = t.run(command)
    t.equal(result.code, 0, result.stderr)
  end
  local given = ms.tokenizer.load { model = FIXTURES .. "yuan", type = "YuanTokenizer" }
  local exported = ms.tokenizer.load(export)
  t.equal({ exported.hash, exported.eod }, { given.hash, entries[11].markers["<eod>"] })
  local converted = ms.tokenizer.load(t.file(t.read(export .. "/tokenizer.json"), ".json"))
  t.equal(converted:encode(texts[19]), entries[11].cases[19].ids, texts[19])
end)

t.test("other types of model, other formats and damaged files are errors that say so", function()
  local function fails(bytes, ...)
    t.fails(function()
      ms.tokenizer.load(t.file(bytes, ".model"))
    end, ".model'", ...)
  end
  local whole = model "llama"
  fails(model "word", "model type is word", "only bpe and unigram")
  fails(whole .. "\x12\x02\x18\x04", "model type is char")
  fails("IQ== 0\nIg== 1\n", "tiktoken", "tokenizer.json")
  fails("version https://git-lfs.github.com/spec/v1\noid sha256:" .. ("0"):rep(64) .. "\nsize 499723\n", "Git LFS")
  fails("<!DOCTYPE html>", "damaged at byte 0")
  fails(whole:gsub("<0x41>", "<0x42>"), "the piece with id 69", "'<0x42>' is there twice")
  fails(whole:gsub("<0x41>", "<0x4\xFF>"), "the piece with id 68", "UTF-8")
  fails(whole .. "\x1A\x03\x12\x01x", "precompiled_charsmap is damaged")
  fails(whole .. "\x0A\x84\x10\x0A\x81\x10" .. ("a"):rep(2049), "2049 bytes", "1 to 2048")
  local small = model "bare"
  for length = 1, #small - 1, 13 do
    fails(small:sub(1, length), "cut short")
  end
  t.fails(function()
    ms.tokenizer.load(folder { ["spiece.model"] = whole, ["tokenizer_config.json"] = { tokenizer_class = "Pegasus" } })
  end, "names the tokenizer_class Pegasus", "GPTSentencePieceTokenizer")
  t.fails(function()
    ms.tokenizer.load { model = FIXTURES .. "../gpt2", type = "YuanTokenizer" }
  end, "has no tokenizer.model or spiece.model")
  t.fails(function()
    ms.tokenizer.load(FIXTURES .. "llama.model"):with_chat_template(t.file "{{ bos_token }}")
  end, "alone does not recognize")
end)
