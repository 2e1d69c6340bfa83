-- The training loop: steps, validation, progress and metrics.
local ms = require "moonshard"
local check = require "moonshard.check"
local report = require "moonshard.training.report"

local loop = {}

---@class ms.training.Datasets each has `count` and `:batch(first, size)`, as those of ms.data.samples do
---@field train ms.data.Samples
---@field validation? ms.data.Samples
---@field test? ms.data.Samples scored once, at the end

---@class ms.training.Plan
---@field batch_size integer samples in a step
---@field steps? integer the last step
---@field samples? integer in place of `steps`: stop before the step that would pass this many
---@field rampup? fun(step: integer, samples: integer): integer the batch size, until it reaches `batch_size`
---@field log_interval? integer
---@field eval_interval? integer
---@field eval_batches? integer
---@field metrics? string a path
---@field after_step? fun(step: integer, result: table)

local PLAN = {
  batch_size = { "integer", min = 1, required = true },
  steps = { "integer", min = 1 },
  samples = { "integer", min = 1 },
  rampup = { "function" },
  log_interval = { "integer", 100, min = 1 },
  eval_interval = { "integer", 1000, min = 1 },
  eval_batches = { "integer", 100, min = 0 },
  metrics = { "string" },
  after_step = { "function" },
}

---@param plan ms.training.Plan
---@param step integer
---@param samples integer
---@return integer
local function batch_size(plan, step, samples)
  local size = plan.rampup and plan.rampup(step, samples) or plan.batch_size
  check.argument("training.run", "the batch size", size, { "integer", min = 1, max = plan.batch_size })
  return size
end

---How many steps a plan takes.
---@param plan ms.training.Plan
---@return integer
function loop.count_steps(plan)
  if (plan.steps == nil) == (plan.samples == nil) then
    check.fail "training.run: give either steps or samples, to say when the run ends"
  elseif plan.steps then
    return plan.steps
  end
  local steps, samples, size = 0, 0, batch_size(plan, 1, 0)
  if size > plan.samples then
    check.fail("%d training samples do not fill one batch of %d; give more, or a smaller batch", plan.samples, size)
  end
  while size < plan.batch_size and samples + size <= plan.samples do
    steps, samples = steps + 1, samples + size
    size = batch_size(plan, steps + 1, samples)
  end
  return steps + (plan.samples - samples) // plan.batch_size
end

---The mean loss of the first samples of a dataset, none counted twice.
---@param trainer ms.Trainer
---@param dataset ms.data.Samples
---@param size integer samples in a batch
---@param batches? integer at most this many; the whole dataset by default
---@return number loss
---@return integer samples
function loop.evaluate(trainer, dataset, size, batches)
  local samples = batches and batches <= dataset.count // size and batches * size or dataset.count
  local sum, scored = 0, 0
  for first = 0, samples - 1, size do
    local rows = math.min(size, samples - first)
    local result = trainer:evaluate(dataset:batch(first, rows))
    local count = result.count or rows
    if count > 0 then
      sum, scored = sum + result.loss * count, scored + count
    end
  end
  return sum / scored, samples
end

---Trains from where the trainer stands to the end of the plan. Every rank calls it.
---@param trainer ms.Trainer
---@param datasets ms.training.Datasets
---@param given ms.training.Plan
---@return { loss: number?, validation: number?, test: number? } last the latest of each loss
function loop.run(trainer, datasets, given)
  local data = check.options("training.run", datasets, {
    train = { "table", required = true },
    validation = { "table" },
    test = { "table" },
  })
  local plan = check.options("training.run", given, PLAN)
  local steps, last = loop.count_steps(plan), {}
  local function next_batch()
    return data.train:batch(trainer.samples, batch_size(plan, trainer.steps + 1, trainer.samples))
  end
  local function score(name)
    if data[name] and plan.eval_batches > 0 then
      local loss, samples = loop.evaluate(trainer, data[name], plan.batch_size, plan.eval_batches)
      local format = "%s loss %.4f at step %d (%d of %d samples)"
      ms.print(format:format(name, loss, trainer.steps, samples, data[name].count))
      last[name] = loss
    end
    return last[name]
  end

  trainer:prepare(next_batch())
  local metrics <close> = report.metrics(plan.metrics)
  report.heading(trainer)
  local progress, first = report.progress(steps), trainer.steps + 1
  for step = first, steps do
    local start = ms.time()
    local result = trainer:step(next_batch())
    local seconds = ms.time() - start
    last.loss = result.loss
    metrics.write {
      { "step", step },
      { "loss", result.loss },
      { "grad_norm", result.grad_norm },
      { "lr", result.lr },
      { "samples", trainer.samples },
      { "step_ms", 1000 * seconds },
      { "skipped", result.skipped },
    }
    progress(step, result, seconds, step == first or step == steps or step % plan.log_interval == 0)
    if (step == steps or step % plan.eval_interval == 0) and score "validation" then
      metrics.write { { "step", step }, { "val_loss", last.validation } }
    end
    if plan.after_step then
      plan.after_step(step, result)
    end
  end
  score "test"
  return last
end

return loop
