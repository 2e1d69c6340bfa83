-- Moonshard's side of compare.py: whole training steps of GPT-2 or Llama with AdamW and clipping.
-- Each line of input is "moonshard STEPS". Each answer is the last loss, then every step's milliseconds.
local ms = require "moonshard"

local parser = require "argparse"("step.lua")
for _, name in ipairs { "layers", "heads", "width", "context", "batch", "micro-batch", "vocabulary" } do
  parser:option("--" .. name):count(1):convert(math.tointeger)
end
parser:option("--kv-heads"):convert(math.tointeger)
parser:option("--hidden"):convert(math.tointeger)
parser:option("--model"):default "gpt"
parser:option("--device"):default "cpu"
parser:option("--dtype"):default "float32"
parser:option("--attention"):default "auto"
local args = parser:parse(arg)

ms.init { seed = 1, device = args.device, attention = args.attention }
local trainer = ms.Trainer {
  model = ms.models.build {
    family = args.model,
    tied = true,
    layers = args.layers,
    heads = args.heads,
    kv_heads = args.kv_heads,
    hidden = args.hidden,
    width = args.width,
    context = args.context,
    vocabulary = args.vocabulary,
  },
  optimizer = ms.optim.adamw { lr = 1e-4, weight_decay = 0.1, clip = 1.0 },
  micro_batch_size = args.micro_batch,
  dtype = args.dtype,
}

local function ids(seed)
  return ms.randint({ args.batch, args.context }, { high = args.vocabulary, seed = seed })
end
local batches = {}
for i = 1, 4 do
  batches[i] = { tokens = ids(2 * i), labels = ids(2 * i + 1) }
end
trainer:prepare(batches[1])

local function answer(line)
  io.write(line, "\n"):flush()
end

answer(("Moonshard on %s (%s)"):format(ms.device()))
for line in io.lines() do
  local times, result = {}, nil
  for i = 1, tonumber(line:match "%d+") do
    local start = ms.time()
    result = trainer:step(batches[trainer.steps % #batches + 1])
    times[i] = 1000 * (ms.time() - start)
    assert(not result.skipped, "a skipped step would be timed without its update")
  end
  answer(result.loss .. " " .. table.concat(times, " "))
end
