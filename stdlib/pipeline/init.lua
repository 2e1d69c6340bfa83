-- Pipeline schedules, and a way to study one without running it.
local check = require "moonshard.check"
local schedules = require "moonshard.pipeline.schedules"
local simulate = require "moonshard.pipeline.simulate"
local sorted = require "moonshard.sorted"

local pipeline = { schedules = schedules }

local SCHEDULE = { "string|function", choices = sorted.keys(schedules) }
local SHAPE = {
  size = { "integer", min = 1, max = 1024, required = true },
  microbatches = { "integer", min = 1, required = true },
  chunks = { "integer", 1, min = 1, max = 1024 },
}

---Checks a schedule as a Trainer would, and plays it with free communication and equal costs for a forward, an input
---gradient and a weight gradient.
---@param schedule string|ms.PipelineSchedule
---@param shape { size: integer, microbatches: integer, chunks: integer? }
---@return { tasks: ms.Action[][], owners: integer[], span: integer, idle: number, peaks: integer[] }
pipeline.simulate = check.entry(function(schedule, shape)
  check.argument("pipeline.simulate", "the schedule", schedule, SCHEDULE)
  local played = simulate(schedules[schedule] or schedule, check.options("pipeline.simulate", shape, SHAPE))
  local tasks = {}
  for r = 1, #played.peaks do
    tasks[r] = played.schedule:actions(r - 1)
    for _, pass in ipairs(tasks[r]) do
      pass.chunk, pass.frame, pass.inbox, pass.outbox = played.chunks[pass.stage + 1], nil, nil, nil
    end
  end
  return { tasks = tasks, owners = played.owners, span = played.span, idle = played.idle, peaks = played.peaks }
end)

return pipeline
