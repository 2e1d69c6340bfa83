-- The parts of a training script: Megatron's flags, what they describe, and the loop.
local check = require "moonshard.check"
local flags = require "moonshard.training.flags"
local loop = require "moonshard.training.loop"
local setup = require "moonshard.training.setup"

return check.entries {
  parse = flags.parse,
  corpus = setup.corpus,
  datasets = setup.datasets,
  optimizer = setup.optimizer,
  trainer = setup.trainer,
  plan = setup.plan,
  run = loop.run,
  evaluate = loop.evaluate,
  count_steps = loop.count_steps,
}
