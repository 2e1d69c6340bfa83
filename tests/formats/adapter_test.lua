local ms = require "moonshard"
local core = require "moonshard.core"
local patterns = require "moonshard.formats.hf.patterns"
local support = require "tests.formats.support"
local t = require "tests.support"

local CASES, refuses = ms.json.read(support.FIXTURES .. "peft/outputs.json"), support.refuses
local STILL_TIED =
  { gpt2 = true, ["gpt2-grown"] = true, ["llama-tied"] = true, ["llama-tied-copy"] = true, yuan = true }

local function beside_model(name, changes)
  local folder = support.copy("peft/" .. name, support.copy(CASES[name].base))
  support.edit(folder .. "/adapter_config.json", changes or {})
  return folder
end

for name in ms.sorted_pairs(CASES) do
  t.test(("the adapter %s gives PEFT's logits, as does its export"):format(name), function()
    local source <close>, folder = assert(ms.formats.open(beside_model(name))), t.path()
    support.check_outputs(source, name, "peft/")
    support.check_slices(source)
    t.equal(source.model.tied, STILL_TIED[name] or false)
    ms.formats.export(source, folder)
    support.check_outputs(ms.formats.open(folder), name, "peft/")
  end)
end

t.test("an adapter is applied under tp", { ranks = 3 }, function()
  ms.init { tp = 3 }
  for _, name in ipairs { "gpt2", "llama" } do
    support.check_outputs(ms.formats.open(beside_model(name)), name, "peft/")
  end
end)

t.test("a command says that it applied the adapter", function()
  t.contains(t.run({ "convert", beside_model "llama", t.path(), "--to", "hf" }).stderr, "applying the adapter")
end)

t.test("what is not plain LoRA is refused by name", function()
  for key, value in pairs {
    peft_type = "IA3",
    use_dora = true,
    lora_bias = true,
    init_lora_weights = "pissa",
    layer_replication = { { 0, 1 } },
    trainable_token_indices = { 3 },
    alpha_pattern = { ["h.[0-9]{2}.attn.c_attn"] = 1 },
    never_heard_of = 1,
  } do
    refuses(beside_model("gpt2", { [key] = value }), "adapter_config.json", key)
  end
end)

t.test("an adapter that lacks a part, or fits another model, is refused with the cause", function()
  refuses(support.FIXTURES .. "peft/llama", "only an adapter", '"hf-llama"')
  refuses(support.copy("peft/llama", support.copy "hf-gpt2"), "k_proj.lora_A.weight is not part of the model")
  refuses(beside_model("gpt2", { r = 4 }), "c_attn's A is [2, 12], but should be [4, 12]")
  for _, name in ipairs { "adapter_config.json", "adapter_model.safetensors" } do
    local folder = beside_model "gpt2"
    core.remove(folder .. "/" .. name)
    refuses(folder, name)
  end
end)

t.test("a key of alpha_pattern matches as it does in Python", function()
  local name = "model.layers.12.mlp.up_proj"
  for key, matches in pairs {
    ["up_proj"] = true,
    ["proj"] = false,
    ["^mlp.up_proj"] = false,
    ["^model\\..*_proj$"] = true,
    ["layers.1[0-2].mlp.\\w+"] = true,
    ["layers.[0-9].mlp.up_proj"] = false,
    ["(?:attn|mlp).(up|down)_proj"] = true,
    ["gate_proj|up_proj"] = true,
    ["up-proj"] = false,
  } do
    t.equal(patterns.matches(key, name), matches, key)
  end
  for _, key in ipairs { "(up_)?proj", "(?!up).*", "\\bup_proj", ".*?proj", "[a" } do
    t.equal(patterns.matches(key, name), nil, key)
  end
end)
