-- Trains a T5 to restore spans that were cut out of a text.
--   moonshard run -n 4 pretrain_t5 --pp 4 --pipeline-model-parallel-split-rank 2 --data-path input.txt
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Trains a T5 on text, JSON Lines or tokens.",
  model = "t5",
  defaults = {
    num_layers = 2,
    lr = training.for_new_model(3e-3),
    seq_length = training.for_new_model(32),
    micro_batch_size = training.for_new_model(32),
  },
})
if not args then
  return -- --help
end

training.init(args)

local datasets = training.datasets(args)
local trainer = training.trainer(args, training.model(args))
training.run(trainer, datasets, training.plan(args))
