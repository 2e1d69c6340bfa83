local core = require "moonshard.core"
local models = require "tests.models.support"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"

local training = ms.training
local COMMON = "--device cpu --eval-iters 0 --micro-batch-size 1 "

-- What pretrain_gpt does, in this job. Gives each step's result, the samples that it drew, and all that it said.
return function(flags, paths)
  local words = models.words(COMMON .. flags)
  for i, word in ipairs(words) do
    words[i] = paths and paths[word] or word
  end
  local steps, drawn, said, write = {}, {}, {}, core.write
  function core.write(text)
    said[#said + 1] = text
  end
  local done, notices = pcall(support.notices, function()
    local args = training.parse(words)
    training.init(args)
    local datasets = training.datasets(args)
    local trainer <close> = training.trainer(args, training.model(args))
    local plan, train = training.plan(args), datasets.train
    datasets.train = {
      batch = function(_, first, size)
        drawn[trainer.steps + 1] = { first, size }
        return train:batch(first, size)
      end,
    }
    function plan.after_step(step, result)
      steps[step] = { loss = result.loss, grad_norm = result.grad_norm, lr = result.lr }
      steps.state = step == 20 and support.state(trainer) or nil
    end
    training.run(trainer, datasets, plan)
  end)
  core.write = write
  assert(done, notices)
  return steps, drawn, table.concat(said) .. notices
end
