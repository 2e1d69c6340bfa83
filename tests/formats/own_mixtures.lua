-- Mixtures that begin in Moonshard. As a script, it exports each under arg[1], with its logits in logits.json.
local ms = require "moonshard"
local core = require "moonshard.core"
local merge = require("moonshard.tables").merged

local SIZES = { layers = 2, heads = 2, width = 8, context = 16, vocabulary = 11, hidden = 6 }
local LIKE_LLAMA = { activation = "swiglu", norm = "rms", positions = "rotary", bias = false }

local own = {}

own.CASES = {
  gpt = merge(LIKE_LLAMA, { family = "gpt", z_loss = 0.1 }),
  llama = { family = "llama", expert_hidden = 5, kv_heads = 1, top_k = 3 },
  mixtral = { family = "mixtral", window = 3, balance_loss = 0 },
  qwen3_moe = { family = "qwen3_moe", dense_layers = { 1 }, expert_hidden = 3, top_k = 1, window = 4 },
}

function own.configuration(name, changes)
  return merge(SIZES, { experts = 4, init_std = 0.4 }, own.CASES[name], changes or {})
end

function own.export(name, folder)
  local tokens = ms.tensor({ ms.json.read("tests/formats/mixtures/expected.json").tokens }, "int64")
  local model = ms.models.build(own.configuration(name))
  local trainer <close> = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0.01 } }
  trainer:step { tokens = tokens, labels = tokens }
  trainer:export(folder)
  return trainer:predict({ tokens = tokens }).logits[1]
end

if ... == "tests.formats.own_mixtures" then
  return own
end
ms.init { device = "cpu" }
for name in ms.sorted_pairs(own.CASES) do
  local folder = arg[1] .. "/" .. name
  core.write_file(folder .. "/logits.json", ms.json.encode(own.export(name, folder):totable()))
end
