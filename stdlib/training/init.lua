-- The parts of a training script: Megatron's flags, what they describe, and the loop.
local check = require "moonshard.check"
local data = require "moonshard.training.data"
local export = require "moonshard.training.export"
local flags = require "moonshard.training.flags"
local loop = require "moonshard.training.loop"
local model = require "moonshard.training.model"
local setup = require "moonshard.training.setup"

return check.entries {
  parse = flags.parse,
  for_new_model = flags.for_new_model,
  init = setup.init,
  tokenizer = data.tokenizer,
  dataset = data.dataset,
  datasets = data.datasets,
  model = model.build,
  dtype = setup.dtype,
  optimizer = setup.optimizer,
  trainer = setup.trainer,
  plan = setup.plan,
  run = loop.run,
  evaluate = loop.evaluate,
  count_steps = loop.count_steps,
  check_export = export.check,
  export = export.write,
}
