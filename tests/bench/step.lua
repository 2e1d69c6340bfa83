-- Moonshard's side of compare.py: whole training steps of GPT-2, Llama, BERT or an LSTM with AdamW and clipping.
-- Each line of input is "moonshard STEPS". Each answer is the last loss, then every step's milliseconds.
local ms = require "moonshard"

local parser = require "argparse"("step.lua")
for _, name in ipairs { "layers", "heads", "width", "context", "batch", "micro-batch", "vocabulary" } do
  parser:option("--" .. name):count(1):convert(math.tointeger)
end
parser:option("--kv-heads"):convert(math.tointeger)
parser:option("--hidden"):convert(math.tointeger)
parser:option("--scored", "a BERT scores one token in so many"):default("7"):convert(math.tointeger)
parser:option("--model"):default "gpt"
parser:option("--device"):default "cpu"
parser:option("--dtype"):default "float32"
parser:option("--attention"):default "auto"
parser:option("--parallel", "the axis that takes all the ranks"):default "none"
local args = parser:parse(arg)

local layout = { seed = 1, device = args.device, attention = args.attention }
if args.parallel ~= "none" then
  layout[args.parallel] = ms.world_size()
end
ms.init(layout)
local config = { layers = args.layers, width = args.width, vocabulary = args.vocabulary }
if args.model == "lstm" then
  config.family, config.cell, config.embedding, config.weight_norm = "rnn", "lstm", args.width, false
else
  config.family, config.tied, config.context = args.model, true, args.context
  config.heads, config.hidden, config.kv_heads = args.heads, args.hidden, args.model ~= "bert" and args.kv_heads or nil
end
local trainer = ms.Trainer {
  model = ms.models.build(config),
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
for _, batch in ipairs(args.model == "bert" and batches or {}) do
  local place, row = ms.arange(args.context), ms.arange(args.batch):reshape { args.batch, 1 }
  batch.types = place:ge(args.context // 2):cast("int64"):expand(batch.tokens.shape)
  batch.mask = batch.types:eq(0) | row:lt(args.batch - 1)
  batch.next_labels = batch.labels:slice(2, 1, 1):reshape { args.batch } % 2
  batch.labels = ms.where(((place - 1) % args.scored):eq(0), batch.labels, -100)
end
trainer:prepare(batches[1])

local function ordered_steps()
  local line = ms.rank() == 0 and io.read() or "0"
  return ms.broadcast(ms.tensor(tonumber(line:match "%d+"), "int64")):item()
end

ms.print(("Moonshard on %s (%s)"):format(ms.device()))
for steps in ordered_steps do
  local times, result = {}, nil
  if steps == 0 then
    break
  end
  for i = 1, steps do
    local start = ms.time()
    result = trainer:step(batches[trainer.steps % #batches + 1])
    times[i] = 1000 * (ms.time() - start)
    assert(not result.skipped, "a skipped step would be timed without its update")
  end
  ms.print(result.loss .. " " .. table.concat(times, " "))
end
