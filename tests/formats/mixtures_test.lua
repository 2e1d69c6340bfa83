-- Mixtral and Qwen3-MoE, against transformers and PEFT. hf_mixtures.py made the folders and the expected values.
local ms = require "moonshard"
local core = require "moonshard.core"
local own = require "tests.formats.own_mixtures"
local parts = require "moonshard.formats.parts"
local support = require "tests.formats.support"
local t = require "tests.support"

local FOLDER, NAMES = "tests/formats/mixtures/", { "mixtral", "mixtral-fused", "qwen3-moe", "qwen3-moe-fused" }
local ADAPTERS = { "all", "dense-too", "down", "older", "patterns", "whole" }
local expected, NEAR = ms.json.read(FOLDER .. "expected.json"), { atol = 5e-5 }

local function batch_of(rows)
  local tokens, labels = expected.tokens, { table.unpack(expected.tokens, 2) }
  labels[#tokens] = -100
  return {
    tokens = ms.tensor({ tokens }, "int64"):expand { rows, #tokens },
    labels = ms.tensor({ labels }, "int64"):expand { rows, #tokens },
  }
end

local function logits_of(path, options)
  local trainer <close> = ms.Trainer { model = ms.models.load(path, options) }
  return trainer:predict({ tokens = batch_of(1).tokens }).logits[1]
end

local function edited(name, changes)
  return support.with_settings("../mixtures/" .. name, changes or {})
end

local function check_gradients(trainer, name, file)
  local folder = edited(name)
  core.remove(folder .. "/model.safetensors")
  core.rename(("%s/%s.safetensors"):format(folder, file), folder .. "/model.safetensors")
  local want <close> = ms.checkpoint.open(folder)
  for _, parameter in ipairs(want.names) do
    t.close(trainer:grad(parameter), want:read(parameter), { atol = 1e-5, rtol = 1e-4 }, name .. ": " .. parameter)
  end
end

local function compare(name, options)
  local model, batch = ms.models.load(FOLDER .. name, { config = { balance_loss = 0 } }), batch_of(2)
  options.model, options.optimizer = model, ms.optim.sgd {}
  local trainer <close> = ms.Trainer(options)
  t.close(trainer:predict({ tokens = batch.tokens }).logits[2], expected[name].logits, NEAR, name)
  t.close(trainer:step(batch, { update = false }).loss, expected[name].loss, NEAR, name)
  check_gradients(trainer, name, "gradients")
end

t.test("each has transformers' logits and gradients, with a tensor for each expert or fused", function()
  for _, name in ipairs(NAMES) do
    compare(name, {})
  end
end)

t.test("so it has on ep 2 x tp 2, as do PEFT's adapters", { ranks = 4, slow = true }, function()
  ms.init { ep = 2, tp = 2 }
  for _, name in ipairs { "mixtral", "qwen3-moe-fused" } do
    compare(name, {})
    compare(name, { sequence_parallel = true, shard_parameters = true })
  end
  for _, name in ipairs { "peft/all", "peft/patterns" } do
    t.close(logits_of(FOLDER .. expected[name].base, { adapter = FOLDER .. name }), expected[name].logits, NEAR, name)
  end
end)

t.test("the balancing loss has transformers' gradients, once a step has counted the same tokens", function()
  for _, name in ipairs { "mixtral-fused", "qwen3-moe" } do
    local trainer <close> = ms.Trainer { model = ms.models.load(FOLDER .. name), optimizer = ms.optim.sgd { lr = 0 } }
    local batch = batch_of(1)
    batch.mask = ms.ones(batch.tokens.shape, { dtype = "int64" }) -- transformers also counts the last token
    trainer:step(batch)
    trainer:step(batch, { update = false })
    check_gradients(trainer, name, "balanced")
  end
  local source <close> = ms.checkpoint.open(edited("qwen3-moe-fused", { router_aux_loss_coef = 0.5 }))
  t.equal(source.model.balance_loss, 0.5 * 3 / 2) -- three choices, in each of two layers
end)

t.test("an expert is read without the others, in either layout", function()
  local of = parts.of
  for _, name in ipairs { "mixtral", "mixtral-fused" } do
    local elements = 0
    function parts.of(file, key)
      local part = assert(of(file, key))
      local read = part.read
      function part.read(...)
        local values = read(...)
        elements = elements + parts.elements(values.shape)
        return values
      end
      return part
    end
    local source <close> = ms.checkpoint.open(FOLDER .. name)
    parts.of = of
    local shape = source:read("block1.mlp.experts.down.weight", 1, 2, 3).shape
    t.equal(elements, parts.elements(shape), name)
  end
end)

t.test("an export has the published layout and the model that came in, and slices agree", { slow = true }, function()
  for _, name in ipairs(NAMES) do
    local source <close>, folder = ms.checkpoint.open(FOLDER .. name), t.path()
    ms.formats.export(source, folder)
    local again <close>, written = ms.checkpoint.open(folder), support.tensors_of(folder)
    t.equal(again.model, source.model, name)
    for _, parameter in ipairs(source.names) do
      t.equal(again:read(parameter), source:read(parameter), parameter)
    end
    for key in pairs(written) do
      t.equal(key:find "gate_up_proj", nil, key)
    end
    support.check_slices(source)
  end
end)

t.test("a Trainer gathers its experts once for an export, and not once for each", function()
  local model, reads = ms.models.load(FOLDER .. "mixtral-fused"), {}
  local trainer <close> = ms.Trainer { model = model, lora = { targets = { "experts" } } }
  trainer:prepare(batch_of(1))
  local source = trainer:source()
  local function read(_, name)
    reads[name] = (reads[name] or 0) + 1
    return source:read(name)
  end
  ms.formats.export(setmetatable({ read = read }, { __index = source }), t.path())
  t.equal({ reads["block1.mlp.experts.up.weight"], reads["block1.mlp.experts.up.weight.lora_a"] }, { 1, 1 })
end)

t.test("a mixture that began here is exported as the family that can hold it", { slow = true }, function()
  for name in ms.sorted_pairs(own.CASES) do
    local folder = t.path()
    local logits = own.export(name, folder)
    t.equal(ms.json.read(folder .. "/config.json").model_type, name == "qwen3_moe" and name or "mixtral")
    t.close(logits_of(folder), logits, { atol = 1e-6 }, name)
  end
end)

t.test("one that none can hold is refused with what is in the way", function()
  for _, case in ipairs {
    { "llama", { shared_hidden = 4 }, "MixtralForCausalLM", "shared_hidden is 4, but that class needs none" },
    { "llama", { router_score = "sigmoid" }, "router_score is sigmoid" },
    { "llama", { top_k = 1 }, "renormalize is false" },
    { "llama", { dense_layers = { 1 } }, "dense_layers" },
    { "gpt", { activation = "gelu" }, "MixtralForCausalLM", "activation is gelu" },
    { "qwen3_moe", { bias_rate = 0.1 }, "Qwen3MoeForCausalLM", "bias_rate" },
  } do
    t.fails(function()
      ms.formats.check_export(own.configuration(case[1], case[2]), t.path())
    end, table.unpack(case, 3))
  end
end)

t.test("a setting that is not implemented, or that the weights do not fit, is refused by name", function()
  for _, case in ipairs {
    { "mixtral", { router_jitter_noise = 0.01 }, "router_jitter_noise = 0.01" },
    { "mixtral", { num_experts_per_tok = 9 }, "cannot choose 9" },
    { "mixtral", { num_hidden_layers = 4096, num_local_experts = 4096 }, "exceed the limit" },
    { "mixtral", { num_local_experts = 5 }, "block_sparse_moe.experts.4.w1.weight is missing" },
    { "mixtral", { num_local_experts = 2 }, "block_sparse_moe.experts.2.w1.weight is not part" },
    { "mixtral-fused", { intermediate_size = 4 }, "experts.down_proj is [11, 8, 3]", "[11, 8, 4]" },
    { "qwen3-moe", { shared_expert_intermediate_size = 4 }, "shared_expert_intermediate_size" },
    { "qwen3-moe", { mlp_only_layers = { "last" } }, "mlp_only_layers" },
    { "qwen3-moe", { decoder_sparse_step = 0 }, "decoder_sparse_step" },
    { "qwen3-moe", { mlp_only_layers = { 1 } }, "model.layers.1.mlp.gate_proj.weight is missing" },
  } do
    support.refuses(edited(case[1], case[2]), "config.json", table.unpack(case, 3))
  end
end)

t.test("PEFT's adapters on routers and experts give its logits", function()
  for _, name in ipairs(ADAPTERS) do
    local case = expected["peft/" .. name]
    t.close(logits_of(FOLDER .. case.base, { adapter = FOLDER .. "peft/" .. name }), case.logits, NEAR, name)
  end
end)

t.test("an adapter for other experts is refused", function()
  t.fails(function()
    ms.checkpoint.open(FOLDER .. "mixtral-fused", { adapter = FOLDER .. "peft/down" })
  end, "does not fit", "fit neither gate_up_proj nor down_proj of 11 experts")
end)
