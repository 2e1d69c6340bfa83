-- The training loop: steps, validation, progress, metrics and saves.
local Batches = require "moonshard.training.batches"
local background = require "moonshard.checkpoint.background"
local checkpoint = require "moonshard.checkpoint"
local ms = require "moonshard.base"
local check = require "moonshard.check"
local compiling = require "moonshard.engine.compiling"
local finite = require "moonshard.engine.finite"
local flops = require "moonshard.plan.flops"
local open_metrics = require "moonshard.training.metrics"
local outputs = require "moonshard.training.outputs"
local pace = require "moonshard.plan.pace"
local profile = require "moonshard.profile"
local profiled = require "moonshard.training.profiled"
local progress = require "moonshard.progress"
local report = require "moonshard.training.report"
local restart = require "moonshard.restart"
local shares = require "moonshard.training.shares"
local timers = require "moonshard.timers"

local loop = {}

---@class ms.training.Datasets each has `count` and `:batch(first, size)`, as those of ms.data.samples do
---@field train ms.data.Samples
---@field validation? ms.data.Samples
---@field test? ms.data.Samples scored once, at the end

---@class ms.training.Plan
---@field batch_size integer samples in a step
---@field steps? integer the last step
---@field samples? integer in place of `steps`: stop before the step that would pass this many
---@field drop_last? boolean false ends the run at exactly `samples`, with a short batch if need be
---@field rampup? fun(step: integer, samples: integer): integer the batch size, until it reaches `batch_size`
---@field log_interval? integer
---@field eval_interval? integer
---@field eval_batches? integer
---@field metrics? string a path
---@field tensorboard? string a folder
---@field timing? boolean print timers under each progress line
---@field profile? { first: integer, last: integer, trace?: string } steps whose ops are timed
---@field save? string a folder for saves: at the end, and when the run is stopped
---@field save_interval? integer
---@field async_save? boolean write the saves of `save_interval` in the background
---@field keep? integer how many saves
---@field extra? any what each save holds beside the Trainer
---@field exit_interval? integer stop at each multiple of this step
---@field exit_seconds? number stop after this long
---@field after_step? fun(step: integer, result: table)

local LOG_INTERVAL, LOG_SECONDS = 100, 30 -- unless the plan has its own interval

local PLAN = {
  batch_size = { "integer", min = 1, required = true },
  steps = { "integer", min = 1 },
  samples = { "integer", min = 1 },
  drop_last = { "boolean", true },
  rampup = { "function" },
  log_interval = { "integer", min = 1 },
  eval_interval = { "integer", 1000, min = 1 },
  eval_batches = { "integer", 100, min = 0 },
  metrics = { "string" },
  tensorboard = { "string" },
  timing = { "boolean" },
  profile = { "table" },
  save = { "string" },
  save_interval = { "integer", min = 1 },
  async_save = { "boolean" },
  keep = { "integer", min = 1 },
  extra = { "any" },
  exit_interval = { "integer", min = 1 },
  exit_seconds = { "number", min = 0 },
  after_step = { "function" },
}

---@param plan ms.training.Plan
---@param step integer
---@param samples integer
---@return integer
local function batch_size(plan, step, samples)
  local size = plan.rampup and plan.rampup(step, samples) or plan.batch_size
  check.argument("training.run", "the batch size", size, { "integer", min = 1, max = plan.batch_size })
  if plan.drop_last == false and plan.samples and plan.samples > samples then
    return math.min(size, plan.samples - samples)
  end
  return size
end

---The last step of a plan.
---@param plan ms.training.Plan
---@param from? { steps: integer, samples: integer } such as a Trainer; the start by default
---@return integer
function loop.count_steps(plan, from)
  if (plan.steps == nil) == (plan.samples == nil) then
    check.fail "training.run: give either steps or samples, to say when the run ends"
  elseif plan.steps then
    return plan.steps
  end
  local steps, samples = from and from.steps or 0, from and from.samples or 0
  local size = batch_size(plan, steps + 1, samples)
  if steps == 0 and size > plan.samples then
    check.fail("%d training samples do not fill one batch of %d; give more, or a smaller batch", plan.samples, size)
  end
  while size < plan.batch_size and samples + size <= plan.samples do
    steps, samples = steps + 1, samples + size
    size = batch_size(plan, steps + 1, samples)
  end
  local left = math.max(plan.samples - samples, 0)
  return steps + (plan.drop_last == false and -(-left // plan.batch_size) or left // plan.batch_size)
end

---The mean loss of the first samples of a dataset, none counted twice. Evaluation's carried state starts at zero.
---A Trainer with `ema` is evaluated with its averaged weights.
---@param trainer ms.Trainer
---@param dataset ms.data.Samples
---@param size integer samples in a batch
---@param batches? integer at most this many; the whole dataset by default
---@return number loss
---@return integer samples
---@return table<string, number> outputs the means of the model's scalar outputs
function loop.evaluate(trainer, dataset, size, batches)
  trainer = trainer.options.ema and trainer:averaged() or trainer
  size = rawget(dataset, "rows") or size
  trainer:reset_state "evaluate"
  local samples = batches and batches <= dataset.count // size and batches * size or dataset.count
  local sum, scored, means = 0, 0, outputs.means()
  local task <close> = progress.start { title = "evaluating", unit = "samples", total = samples }
  for first = 0, samples - 1, size do
    local rows = math.min(size, samples - first)
    local batch = first == 0 and dataset:batch(0, rows) or shares.read(trainer, dataset, first, rows)()
    local result = trainer:evaluate(batch)
    local count = result.count or rows
    if count > 0 then
      sum, scored = sum + result.loss * count, scored + count
    end
    means.add(result)
    task:advance(rows)
  end
  return sum / scored, samples, means.take()
end

---Why the run ends early, if it does. Every rank calls it, and all get the same answer.
---@param plan ms.training.Plan
---@param step integer
---@param began number
---@return string?
local function reason_to_stop(plan, step, began)
  if plan.save and checkpoint.stop_requested() then
    return "a signal asked for it"
  elseif plan.exit_interval and step % plan.exit_interval == 0 then
    return ("the exit interval is %d"):format(plan.exit_interval)
  elseif plan.exit_seconds and ms.broadcast(ms.tensor(ms.time() - began >= plan.exit_seconds)):item() then
    return "its time is up"
  end
end

---@param trainer ms.Trainer
---@param plan ms.training.Plan
---@return fun(async: boolean?) save
---@return fun() announce a background save, once it is committed
local function saver(trainer, plan)
  local line ---@type string?
  local function announce()
    if line and not background.is_pending() then
      ms.print(line)
      line = nil
    end
  end
  local function save(async)
    local start = ms.time()
    checkpoint.wait()
    announce()
    local path = trainer:save(plan.save, { keep = plan.keep, extra = plan.extra, async = async })
    local format = "saved step %d to '%s' " .. (async and "in the background, after a pause of %.2f s" or "in %.1f s")
    line = path and format:format(trainer.steps, path, ms.time() - start)
    announce()
  end
  return save, announce
end

---A feed that is not finite ruins every step that it is in, and the user would never know what was left out.
---@param trainer ms.Trainer
---@param feed ms.BadFeed
---@param dataset ms.data.Samples
---@param first integer the batch's first sample
local function refuse_feed(trainer, feed, dataset, first)
  local where = ""
  if feed.row and dataset.row_of then
    where = (", which is row %d of the training data, counting from 1"):format(dataset:row_of(first + feed.row - 1))
  end
  local message = "step %d is not finite: %s%s%s; fill in such values, or leave their rows out"
  check.fail(message, trainer.steps, finite.describe(feed), feed.row and " of the batch" or "", where)
end

local DIVERGED = "the run has diverged by step %d: %s; lower the learning rate"

---Raises rather than let a diverged model be saved or handed back.
---@param trainer ms.Trainer
---@param batch? table one whose loss has been finite
---@param plan ms.training.Plan
local function check_weights(trainer, batch, plan)
  local _ <close> = profile.pause() -- it would count as a step
  local problem = trainer:diagnose(batch)
  if problem then
    checkpoint.wait()
    local kept = plan.save and checkpoint.saves(plan.save)[1]
    check.fail(DIVERGED .. "%s", trainer.steps, problem, kept and ("; the latest good save is '%s'"):format(kept) or "")
  end
end

---@param trainer ms.Trainer
---@param result? table of the latest step
local function check_updated(trainer, result)
  if trainer.updates == 0 then
    local reason = result and result.reason and "; in the last, " .. result.reason or ""
    check.fail("none of the run's %d steps updated the model%s", trainer.steps, reason)
  end
end

---@param trainer ms.Trainer prepared
local function check_experts(trainer)
  for _, parameter in ipairs(trainer:params()) do
    if parameter.experts then
      return
    end
  end
  if trainer.mesh.ep.size > 1 then
    check.fail("ep = %d needs experts, and this model has none; use ep = 1, or nn.moe", trainer.mesh.ep.size)
  end
end

---@class ms.training.Last the latest of each loss
---@field loss? number
---@field validation? number
---@field test? number
---@field validation_outputs? table<string, number> the means of the model's scalar outputs
---@field test_outputs? table<string, number>
---@field stopped? boolean

---Trains from where the trainer stands to the end of the plan. It is an error if the model has diverged, or has had
---no update. Every rank calls it.
---@param trainer ms.Trainer
---@param datasets ms.training.Datasets
---@param given ms.training.Plan
---@return ms.training.Last
function loop.run(trainer, datasets, given)
  local data = check.options("training.run", datasets, {
    train = { "table", required = true },
    validation = { "table" },
    test = { "table" },
  })
  local plan = check.options("training.run", given, PLAN)
  local steps, last = loop.count_steps(plan, trainer), {}
  local batches = Batches.new(trainer, data.train, function(step, samples)
    return batch_size(plan, step, samples)
  end)
  local function score(name)
    if data[name] and plan.eval_batches > 0 then
      local loss, samples, means = loop.evaluate(trainer, data[name], plan.batch_size, plan.eval_batches)
      local format = "%s loss %.4f at step %d (%d of %d samples)"
      ms.print(format:format(name, loss, trainer.steps, samples, data[name].count) .. outputs.text(means))
      last[name], last[name .. "_outputs"] = loss, means
    end
    return last[name]
  end

  local began, timed = ms.time(), report.timing(plan.timing)
  restart.check_saves(plan)
  if plan.save then
    checkpoint.check_writable(plan.save, trainer)
  end
  -- `moonshard plan` ends here, and must see the batch that a ramp-up ends with.
  local good_batch = ms.mesh().pretended and data.train:batch(0, plan.batch_size) or batches:next()
  trainer:prepare(good_batch)
  check_experts(trainer)
  if data.train.padded and trainer.steps < steps then -- if the longest batch cannot fit, say so now
    compiling.reserve(trainer, data.train.padded:batch(0, plan.batch_size))
  end
  local save, announce_save = saver(trainer, plan)
  if plan.save and plan.async_save and plan.save_interval and trainer.steps < steps then
    checkpoint.reserve(trainer)
  end
  local metrics <close> = open_metrics(plan.metrics, trainer.steps, plan.tensorboard)
  report.heading(trainer)
  local device, description = ms.device()
  local mfu = device ~= "cpu" and (plan.metrics or plan.tensorboard) and flops.meter(trainer, description)
  local patience = not (plan.log_interval or plan.timing) and LOG_SECONDS or nil -- ranks log their timers together
  local log_step, first = report.progress(steps, plan.timing, patience), trainer.steps + 1
  if first > steps then
    ms.print(("nothing is left to train: the run ends at step %d"):format(steps))
    check_updated(trainer)
    check_weights(trainer, good_batch, plan)
  end
  do
    local _ <close> = plan.save and checkpoint.stoppable()
    local profile_step = profiled(plan.profile)
    local watch = timers.watch()
    local task <close> = progress.start { title = "training", unit = "steps", total = steps, done = trainer.steps }
    while trainer.steps < steps and not last.stopped do
      profile_step(trainer.steps + 1)
      local start = ms.time()
      local batch = timed("batch", batches.next, batches)
      local first_sample = trainer.samples
      local result = timed("step", batches.step, batches, batch, trainer.steps + 1 < steps)
      local seconds, step = ms.time() - start, trainer.steps
      announce_save()
      local is_finite = result.empty or finite.number(result.loss)
      last.loss, good_batch = result.loss, is_finite and batch or good_batch
      local record = {
        { "step", step },
        { "loss", result.loss },
        { "grad_norm", result.grad_norm },
        { "lr", result.lr },
        { "samples", trainer.samples },
        { "step_ms", 1000 * seconds },
        { "skipped", result.skipped },
        mfu and { "mfu", mfu(seconds) } or nil,
      }
      local is_due = step == first or step == steps or step % (plan.log_interval or LOG_INTERVAL) == 0
      outputs.append(record, outputs.of(result))
      if is_due and result.expert_counts then -- they may be thousands
        record[#record + 1] = { "expert_counts", result.expert_counts }
      end
      metrics.write(record)
      task:update(step)
      log_step(step, result, pace.tokens(trainer.last_feeds), seconds, is_due)
      watch(select(2, trainer:own_rows(trainer.samples - first_sample)))
      if result.bad_feed then
        refuse_feed(trainer, result.bad_feed, data.train, first_sample)
      end
      local validated = (step == steps or step % plan.eval_interval == 0) and timed("validation", score, "validation")
      if validated then
        record = { { "step", step }, { "val_loss", last.validation } }
        metrics.write(outputs.append(record, last.validation_outputs, "val_"))
      end
      if plan.after_step then
        plan.after_step(step, result)
      end
      local reason = step < steps and reason_to_stop(plan, step, began)
      local saves = plan.save and (reason or step >= steps or plan.save_interval and step % plan.save_interval == 0)
      if saves or step >= steps then -- a finite validation has shown what a batch would
        check_weights(trainer, not (validated and finite.number(validated)) and good_batch or nil, plan)
      end
      if step >= steps then
        check_updated(trainer, result)
      end
      if saves then
        timed("save", save, plan.async_save and not reason and step < steps)
      end
      if step >= steps and not is_finite then
        check.fail(DIVERGED, step, "the last loss is not finite")
      end
      if reason then
        ms.print(("stopping after step %d of %d: %s"):format(step, steps, reason))
        last.stopped = true
      end
    end
    profile_step(nil)
  end
  if not last.stopped then
    score "test"
  end
  return last
end

return loop
