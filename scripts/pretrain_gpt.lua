-- Trains a GPT on text or tokens, or on the built-in text, and prints a sample of what it learned.
--   moonshard run -n 4 pretrain_gpt --tp 2 --data-path input.txt
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Trains a GPT on text, JSON Lines or tokens.",
  model = "gpt",
  flags = {
    { "--sample-length", { "integer", 200, min = 0 }, "Tokens to generate after training", neutral = true },
    { "--prompt", { "string" }, "Their prompt (the start of the first sample)", neutral = true },
  },
})
if not args then
  return -- --help
end

training.init(args)

local datasets = training.datasets(args)
local trainer = training.trainer(args, training.model(args))
local last = training.run(trainer, datasets, training.plan(args))

-- A file of tokens that came without its tokenizer gives no text.
local tokenizer, first = training.tokenizer(args), datasets.train:batch(0, 1).tokens[1]
if args.sample_length > 0 and not last.stopped and first:max():item() < tokenizer.size then
  local prompt = args.prompt or first:rows(1, math.min(32, args.seq_length)):totable()
  local options = { tokenizer = tokenizer, context = args.seq_length, length = args.sample_length, seed = args.seed }
  options.stop = args.eod_id
  local text = ms.models.generate(trainer, prompt, options)
  ms.print("sample:\n" .. ms.data.printable((args.prompt or tokenizer:decode(prompt)) .. text))
end
