-- Trains a BERT with LAMB, to fill in hidden tokens and to tell whether one segment follows another.
--   moonshard run -n 4 pretrain_bert --tp 2 --data-path input.txt --vocab-file vocab.txt
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Trains a BERT on text, JSON Lines or tokens.",
  model = "bert",
  defaults = { optimizer = "lamb", lr = 1e-2, adam_eps = 1e-6 },
})
if not args then
  return -- --help
end

ms.init { tp = args.tp, pp = args.pp, seed = args.seed, device = args.device }

local datasets = training.datasets(args)
local trainer = training.trainer(args, training.model(args))
training.run(trainer, datasets, training.plan(args))
