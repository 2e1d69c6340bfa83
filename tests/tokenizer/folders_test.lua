local ms = require "moonshard"
local core = require "moonshard.core"
local folders = require "tests.tokenizer.folders"
local t = require "tests.support"

local FIXTURES, make, load = folders.FIXTURES, folders.make, ms.tokenizer.load

t.test("a folder gives the ids that AutoTokenizer gave", function()
  local texts, count = nil, 0
  for line in io.lines(FIXTURES .. "folders.jsonl") do
    local want = ms.json.decode(line)
    if texts then
      local tokenizer, ids = load(make(want.files)), {}
      for i, text in ipairs(texts) do
        ids[i] = tokenizer:encode(text, { add_special = true })
      end
      t.equal({ ids, tokenizer.size }, { want.ids, want.size }, want.name)
      local both = table.move(ids[4], 1, #ids[4], #ids[2] + 1, ids[2])
      t.equal(tokenizer:decode(both, { skip_special = true }), want.decoded, want.name)
      if want.eos ~= ms.json.null and not tokenizer.bad_eod then
        t.equal(tokenizer.eod, want.eos, want.name)
      end
      count = count + 1
    end
    texts = texts or want
  end
  t.equal(count, 29)
end)

local function edited(name, edit)
  local spec = ms.json.read(FIXTURES .. name)
  edit(spec)
  return load(t.file(ms.json.encode(spec, { indent = 1 }), ".json"))
end

t.test("the hash follows the ids, and nothing else", function()
  local hash = load(FIXTURES .. "gpt2.json").hash
  t.equal(hash, "2f09c08ba36d4141", "saves record it, so it stays as it is")
  local settings = { tokenizer_class = "GPT2Tokenizer", chat_template = "{{ messages }}" }
  local plain = { ["vocab.json"] = "gpt2/vocab.json", ["merges.txt"] = "gpt2/merges.txt" }
  plain["tokenizer_config.json"], plain["generation_config.json"] = settings, { eos_token_id = { 3, 4 } }
  t.equal(load(make(plain)).hash, hash)

  local seen = { [hash] = true }
  local function differs(tokenizer, label)
    t.equal(seen[tokenizer.hash], nil, label)
    seen[tokenizer.hash] = true
  end
  for label, edit in pairs {
    ids = function(spec)
      spec.model.vocab["!"], spec.model.vocab["#"] = spec.model.vocab["#"], spec.model.vocab["!"]
    end,
    merges = function(spec)
      spec.model.merges[1], spec.model.merges[2] = spec.model.merges[2], spec.model.merges[1]
    end,
    normalizer = function(spec)
      spec.normalizer = { type = "Lowercase" }
    end,
    space = function(spec)
      spec.pre_tokenizer.add_prefix_space = true
    end,
    strip = function(spec)
      spec.added_tokens[1].lstrip = true
    end,
    template = function(spec)
      spec.post_processor = { type = "BertProcessing", cls = { "!", 0 }, sep = { "!", 0 } }
    end,
  } do
    differs(edited("gpt2.json", edit), label)
  end
  differs(load { vocab = FIXTURES .. "bert/vocab.txt", lowercase = true }, "lower case")
  differs(load { vocab = FIXTURES .. "bert/vocab.txt", lowercase = false }, "cased")
  differs(ms.tokenizer.bytes(), "bytes")
end)

t.test("saves and exports give the ids that were trained on, and name the class that transformers needs", function()
  local vocab = FIXTURES .. "bert/vocab.txt"
  for i, case in ipairs {
    { "gpt", FIXTURES .. "gpt2.json" },
    { "llama", FIXTURES .. "llama2.json" },
    { "gpt", FIXTURES .. "llama3.json", { tokenizer_class = "PreTrainedTokenizerFast" } },
    { "gpt", FIXTURES .. "t5.json", { tokenizer_class = "PreTrainedTokenizerFast" } },
    { "llama", { vocab = vocab }, { tokenizer_class = "BertTokenizer", do_lower_case = true } },
    { "gpt", { vocab = vocab, lowercase = false }, { tokenizer_class = "BertTokenizer", do_lower_case = false } },
  } do
    local tokenizer, export = load(case[2]), t.path()
    local save = folders.trainer(case[1], { files = tokenizer.files }):save(t.path())
    local source <close> = ms.checkpoint.open(save)
    ms.formats.export(source, export)
    t.equal({ load(save).hash, load(export).hash }, { tokenizer.hash, tokenizer.hash }, "case " .. i)
    local config = export .. "/tokenizer_config.json"
    t.equal(core.stat(config) and ms.json.read(config), case[3], "case " .. i)
  end
end)

t.test("every chat template reaches an export", function()
  local names = { "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja" }
  local files = {}
  for _, name in ipairs(names) do
    files[name] = { name }
  end
  files["tokenizer.json"] = "llama3.json"
  local export = folders.exported("llama", { files = ms.tokenizer.find(make(files)) })
  for _, name in ipairs(names) do
    t.equal(ms.json.read(export .. "/" .. name), { name })
  end
end)

t.test("a Git LFS pointer in place of any file is named as one", function()
  local pointer = ("version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 499723\n"):format(1)
  local names = "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json merges.txt"
  for name in names:gmatch "%S+" do
    local path = make { ["vocab.json"] = "gpt2/vocab.json", ["merges.txt"] = "gpt2/merges.txt" }
    core.write_file(path .. "/" .. name, pointer)
    t.fails(function()
      load(path)
    end, name, "Git LFS")
  end
  for _, suffix in ipairs { ".txt", ".model" } do
    t.fails(function()
      load(t.file(pointer, suffix))
    end, "Git LFS")
  end
end)

t.test("settings of the wrong kind are errors that name their file", function()
  for settings, part in pairs {
    [{ legacy = "false" }] = 'legacy must be true or false, not "false"',
    [{ eos_token = 2 }] = "eos_token must be a string, not 2",
    [{ added_tokens_decoder = { ["7"] = "<x>" } }] = "the added token 7 has no content",
  } do
    t.fails(function()
      load(make { ["tokenizer.json"] = "llama2.json", ["tokenizer_config.json"] = settings })
    end, "tokenizer_config.json'", part)
  end
end)
