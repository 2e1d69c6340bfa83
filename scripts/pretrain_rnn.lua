-- Trains an mLSTM or LSTM language model, and prints a sample of what it learned. Each row of the batch reads through
-- its own part of the text, and carries its state along.
--   moonshard run -n 2 pretrain_rnn --data-path input.txt --epochs 2
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Trains a recurrent language model on text, JSON Lines or tokens.",
  model = "rnn",
  defaults = { lr = training.for_new_model(5e-3) },
  flags = {
    { "--sample-length", { "integer", 200, min = 0 }, "Tokens to generate after training", neutral = true },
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
  local prompt = first:rows(1, math.min(32, args.seq_length)):totable()
  local options = { tokenizer = tokenizer, length = args.sample_length, seed = args.seed, stop = args.eod_id }
  ms.print("sample:\n" .. ms.data.printable(tokenizer:decode(prompt) .. ms.models.generate(trainer, prompt, options)))
end
