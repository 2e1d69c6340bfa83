-- moonshard run -n 2 victim.lua FOLDER RANK FUNCTION CALL
-- Resumes, takes a step and saves. That rank is killed when it makes that call of that function of the native module.
local core = require "moonshard.core"
local ms = require "moonshard"
local support = require "tests.checkpoint.support"

local dir, rank, name, fatal = arg[1], tonumber(arg[2]), arg[3], tonumber(arg[4])
local trainer = support.trainer { shard_optimizer = true }
trainer:load(dir)
support.train(trainer, trainer.steps + 1)

local original, calls = core[name], 0
core[name] = function(...)
  calls = calls + 1
  if calls == fatal and ms.rank() == rank then
    os.execute "kill -KILL $PPID"
  end
  return original(...)
end
trainer:save(dir, { keep = 1 })
