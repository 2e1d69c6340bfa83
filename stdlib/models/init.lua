-- Whole models, each a function from its sizes to a model function for ms.Trainer, and sampling from them.
local check = require "moonshard.check"

return check.entries {
  generate = require "moonshard.models.generate",
  gpt = require "moonshard.models.gpt",
}
