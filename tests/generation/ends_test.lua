local ms = require "moonshard"
local folders = require "tests.tokenizer.folders"
local t = require "tests.support"

-- In llama3.json, these are special, and 10 is an ordinary token.
local BOS, EOS, TURN = 336, 337, 338
local SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"

local function files_of(eos_token, generation, config)
  return {
    ["tokenizer.json"] = "llama3.json",
    [SETTINGS] = { eos_token = eos_token, model_max_length = 77 },
    [GENERATION] = generation and { eos_token_id = generation, top_p = 0.5 },
    ["config.json"] = config and { eos_token_id = config },
  }
end

local function model(eos_token, generation)
  return folders.make(files_of(eos_token, generation), folders.exported("llama", {}))
end

local function flagged(...)
  local args = ms.training.parse { ... }
  return ms.training.tokenizer(args), args
end

local function eos_of(path)
  return ms.json.read(path).eos_token_id
end

t.test("a folder's end tokens come from its tokenizer, then from either of its model's files", function()
  for i, case in ipairs {
    { files_of(), { EOS } },
    { files_of "<mask>", { TURN } },
    { files_of(nil, nil, TURN), { TURN } },
    { files_of(nil, { TURN, BOS }, EOS), { TURN, BOS } },
    { files_of(nil, ms.json.null, TURN), { TURN } },
    { files_of("<mask>", { EOS, TURN }), { TURN, EOS } },
    { files_of("</s>", 50256), { EOS } },
  } do
    local tokenizer = ms.tokenizer.load(folders.make(case[1]))
    t.equal({ tokenizer.eod, tokenizer.end_tokens }, { case[2][1], case[2] }, "case " .. i)
  end
  t.fails(function()
    ms.tokenizer.load(folders.make(files_of(nil, "</s>")))
  end, GENERATION, 'eos_token_id must be an id or a list of ids, not "</s>"')
end)

t.test("an end token that the tokenizer lacks is an error where one is needed", function()
  for part, files in pairs { ["eos_token '<end>'"] = files_of("<end>", EOS), ["is 999"] = files_of(nil, 999) } do
    local path = folders.make(files)
    t.equal(flagged("--tokenizer", path).eod, nil)
    t.fails(function()
      flagged("--tokenizer", path, "--eod-mask-loss")
    end, part, "--eod-id")
    t.equal(flagged("--tokenizer", path, "--eod-mask-loss", "--eod-id", "338").eod, TURN)
  end
  t.fails(function()
    flagged("--tokenizer", folders.FIXTURES .. "llama3.json", "--eod-id", "341")
  end, "--eod-id 341 is out of range")
  t.equal(flagged("--vocab-size", "50257", "--eod-id", "50256").eod, 50256, "files of tokens need no tokenizer")
end)

t.test("the flag's token outlasts a save, an export and further training", function()
  for _, id in ipairs { TURN, 10 } do
    local want, export = { id, EOS }, t.path()
    local tokenizer, args = flagged("--load", model("</s>", EOS), "--eod-id", tostring(id))
    t.equal({ tokenizer.eod, tokenizer.end_tokens, args.end_tokens }, { id, want, want })
    local save = folders.trainer("llama", { files = args.tokenizer_files, end_tokens = want }):save(t.path())
    local source <close> = ms.checkpoint.open(save)
    ms.formats.export(source, export)
    t.equal({ eos_of(export .. "/config.json"), ms.json.read(export .. "/" .. GENERATION) }, {
      want,
      { eos_token_id = want, top_p = 0.5 },
    })
    local named = { eos_token = id == TURN and "<mask>" or "</s>", model_max_length = 77 }
    t.equal(ms.json.read(export .. "/" .. SETTINGS), named)
    for _, path in ipairs { save, export } do
      for _, again in ipairs { ms.tokenizer.load(path), (flagged("--load", path)) } do
        t.equal({ again.eod, again.end_tokens, again.hash }, { id, want, tokenizer.hash }, path)
      end
    end
    t.equal(flagged("--load", save, "--tokenizer", folders.make(files_of "</s>")).end_tokens, want)
  end
end)

t.test("an export stops at the tokenizer's end, which its model's files did not list", function()
  local trainer, export = folders.trainer("llama", {}), t.path()
  trainer:load(model("<mask>", EOS))
  trainer:export(export)
  t.equal({ eos_of(export .. "/config.json"), eos_of(export .. "/" .. GENERATION) }, { { TURN, EOS }, { TURN, EOS } })
  t.equal(eos_of(folders.exported("gpt", { end_tokens = { 10 } }) .. "/config.json"), 10, "with no tokenizer")
end)

t.test("another tokenizer keeps the model's end tokens only if they are the same tokens", function()
  local base = model("</s>", { EOS, BOS })
  local tokenizer, args = flagged("--load", base, "--tokenizer", folders.make(files_of "<mask>"))
  t.equal({ tokenizer.end_tokens, args.tokenizer_files[GENERATION] }, { { TURN, EOS, BOS }, base .. "/" .. GENERATION })
  t.equal(flagged("--load", base, "--tokenizer", folders.FIXTURES .. "llama2.json").end_tokens, { 2 })
end)

-- A model that picks these ids in turn, and what it was fed.
local function reciting(ids, end_tokens)
  local trainer, fed = { options = {}, end_tokens = end_tokens }, {}
  function trainer.predict(_, batch)
    fed[#fed + 1] = batch.tokens[1]:totable()
    return { logits = ms.zeros { 1, batch.tokens.shape[2], 341 } + ms.cast(ms.arange(341):eq(ids[#fed]), "float32") }
  end
  return trainer, fed
end

t.test("generation stops at any end token of the tokenizer or the Trainer, unless it is told others", function()
  local tokenizer = ms.tokenizer.load(folders.make(files_of("</s>", { EOS, TURN })))
  local function length(end_tokens, stop)
    local options = { tokenizer = tokenizer, length = 5, temperature = 0, context = 16, stop = stop }
    return #select(2, ms.models.generate(reciting({ 9, 10, TURN, 11, EOS }, end_tokens), "a", options))
  end
  t.equal({ length(), length { 10 } }, { 2, 1 })
  t.equal({ length(nil, EOS), length(nil, { EOS, 11 }), length({ 10 }, false) }, { 4, 3, 5 })
end)

t.test("a prompt that begins with the template's marker does not get another", function()
  local tokenizer = ms.tokenizer.load(folders.FIXTURES .. "llama3.json")
  for _, prompt in ipairs { "a", "<s>a" } do
    local trainer, fed = reciting { 9 }
    ms.models.generate(trainer, prompt, { tokenizer = tokenizer, length = 1, context = 16 })
    t.equal({ table.unpack(fed[1], 1, 3) }, { BOS, tokenizer:id "a", 0 }, prompt)
  end
end)

t.test("a model that was tuned with --eod-id answers and stops", { slow = true }, function()
  local save, export, converted = t.path(), t.path(), t.path()
  local function run(words)
    local result = t.run(words)
    t.equal(result.code, 0, result.stderr)
    return result.stdout
  end
  local pairs_file = t.file(('{"prompt": "Is it?", "completion": " Yes."}\n'):rep(64), ".jsonl")
  local words = { "run", "finetune", "--load", model("</s>", EOS), "--data-path", pairs_file, "--save", save }
  for word in ("--eod-id 338 --train-iters 150 --lr 0.03 --eval-iters 0 --export"):gmatch "%S+" do
    words[#words + 1] = word
  end
  words[#words + 1] = export
  run(words)
  run { "convert", save, converted, "--to", "hf" }
  for _, path in ipairs { save, export, converted } do
    t.equal(run { "run", "generate", "--load", path, "--greedy", "--prompt", "Is it?" }, "Is it? Yes.\n", path)
  end
end)

t.test("generate refuses flags that another one would override", function()
  local path = model("</s>", EOS)
  for cause, flags in pairs {
    ["--greedy and --temperature conflict"] = { "--greedy", "--temperature", "0.7" },
    ["--top-k and"] = { "--greedy", "--top-k", "5" },
    ["--top-p have no effect"] = { "--temperature", "0", "--top-p", "0.9" },
    ["--ignore-eod and --eod-id conflict"] = { "--ignore-eod", "--eod-id", "10" },
  } do
    local result = t.run { "run", "generate", "--load", path, table.unpack(flags) }
    t.equal({ result.code, result.stdout }, { 1, "" })
    t.contains(result.stderr, cause)
  end
end)
