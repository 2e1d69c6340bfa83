-- Trains a BERT to fill in masked tokens and to tell whether one segment follows another.
--   moonshard run -n 4 pretrain_bert --tp 2 --data-path input.txt --vocab-file vocab.txt
local ms = require "moonshard"
local training = ms.training

local new = training.for_new_model

-- A rate that is given is most likely one for Adam, with which LAMB would barely learn.
local function optimizer(args)
  return not (args.given.lr or args.pretrained) and "lamb" or nil
end

local function for_lamb(value, otherwise)
  local function default(args)
    return args.optimizer == "lamb" and value or nil
  end
  return { default, ("%g for lamb, else %s"):format(value, otherwise) }
end

local args = training.parse(arg, {
  description = "Trains a BERT on text, JSON Lines or tokens.",
  model = "bert",
  defaults = {
    optimizer = { optimizer, "lamb; adam with --lr or a loaded model" },
    lr = for_lamb(1e-2, "1e-3, or 5e-5 for a loaded model"),
    adam_eps = for_lamb(1e-6, "1e-8"),
    lr_warmup_fraction = 0.1,
    -- With longer samples, a BERT takes far more than a minute to start using a token's neighbours.
    seq_length = new(16),
    num_layers = 2,
    hidden_size = 64,
    micro_batch_size = new(64),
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
