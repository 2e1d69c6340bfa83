-- Trains a BERT with LAMB, to fill in hidden tokens and to tell whether one segment follows another.
--   moonshard run -n 4 pretrain_bert --tp 2 --data-path input.txt --vocab-file vocab.txt
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Trains a BERT on text, JSON Lines or tokens.",
  model = "bert",
  defaults = {
    optimizer = "lamb",
    lr = 1e-2,
    adam_eps = 1e-6,
    lr_warmup_fraction = 0.1,
    -- With longer samples, a BERT takes far more than a minute to start using a token's neighbours.
    seq_length = 16,
    num_layers = 2,
    hidden_size = 64,
    micro_batch_size = 64,
    train_iters = 1500,
  },
})
if not args then
  return -- --help
end

training.init(args)

local datasets = training.datasets(args)
local trainer = training.trainer(args, training.model(args))
training.run(trainer, datasets, training.plan(args))
