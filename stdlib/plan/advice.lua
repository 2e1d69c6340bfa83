-- For a run that is out of memory: a layout that would fit, on these ranks or on more like them.
local Search = require "moonshard.plan.search"
local core = require "moonshard.core"
local hardware = require "moonshard.plan.hardware"
local mesh = require "moonshard.mesh"

local MOST_DOUBLINGS = 10
local SOME_CPU = { products = 1e11, attention = 5e10, bytes = 2e10 } -- it only has to rank layouts, and memory is short

---@param trainer ms.Trainer
---@param batch ms.Batch
---@param use ms.Use
---@return string
return function(trainer, batch, use)
  local ranks, on_cpu = trainer.mesh.world.size, core.device() == "cpu"
  local sharers = on_cpu and mesh.process.local_size or 1
  local machine = on_cpu and hardware.shared(sharers, SOME_CPU) or hardware.choose "h100"(ranks, "")
  machine.memory = core.free_memory() / sharers + math.max(core.usage() - trainer.bytes_before, 0)
  machine.reserved, machine.ranks_per_node = machine.memory / 20, math.max(mesh.process.local_size, 8)
  local search = Search.new({ options = trainer.options, batch = batch, use = use }, machine)
  local room = core.bytes_text(machine.memory)
  for doublings = 0, MOST_DOUBLINGS do
    local plan = search:run(ranks << doublings, 1)[1]
    if plan then
      local where = doublings == 0 and "these ranks" or ("%d ranks with %s each"):format(ranks << doublings, room)
      return ("on %s, this would fit in %s: %s"):format(where, core.bytes_text(plan.peak_bytes), plan.flags)
    end
  end
  return ("no layout fits, even on %d ranks with %s each"):format(ranks << MOST_DOUBLINGS, room)
end
