-- What a run tells its user: a heading, progress lines and timers.
local models = require "moonshard.models"
local ms = require "moonshard.base"
local grouped = require("moonshard.display").grouped
local outputs = require "moonshard.training.outputs"
local progress = require "moonshard.progress"
local timers = require "moonshard.timers"

local report = {}

---Prints the device, the layout, the model, the optimizer and the parameter counts. Every rank calls it.
---@param trainer ms.Trainer prepared
function report.heading(trainer)
  local whole, own, trained = 0, 0, 0
  for _, parameter in ipairs(trainer:params()) do
    whole, own = whole + parameter.elements, own + parameter.local_elements
    trained = trained + (parameter.trainable and parameter.elements or 0)
  end
  local mesh, stages = ms.mesh(), {}
  local tp, pp = mesh.tp.size, mesh.pp.size
  local of_layer = ms.all_gather(ms.tensor({ own }, "int64"), { group = mesh.tp })
  local counts = ms.all_gather(of_layer, { group = mesh.pp }):totable()
  for i, count in ipairs(counts) do
    counts[i] = grouped(count)
  end
  for p = 1, pp do
    stages[p] = table.concat(counts, " / ", (p - 1) * tp + 1, p * tp)
  end
  local device, description = ms.device()
  ms.print(("device: %s (%s)"):format(device, description))
  local cp = mesh.cp.size > 1 and ("cp %d x "):format(mesh.cp.size) or ""
  local pipeline = pp > 1 and ("pp %d x "):format(pp) or ""
  local ep = mesh.ep.size > 1 and (", experts split over %d"):format(mesh.ep.size) or ""
  local sharding = trainer.store.sharding
  local sharded = sharding and (", parameters sharded over %d"):format(sharding.within.size) or ""
  ms.print(("ranks: %d (tp %d x %sdp %d%s)"):format(ms.world_size(), tp, cp .. pipeline, mesh.dp.size, ep .. sharded))
  local config = models.describe(trainer.options.model)
  if config then
    local form = config.form and (" (%s form)"):format(config.form) or ""
    local experts = config.experts and (", with %d of %d experts for each token"):format(config.top_k, config.experts)
    ms.print(("model: %s%s%s"):format(config.family, form, experts or ""))
  end
  ms.print(("optimizer: %s"):format(trainer.options.optimizer.method))
  if trainer.fp8 then
    local options = trainer.options
    ms.print(("precision: %s, with linear layers in fp8 (%s)"):format(options.dtype, options.fp8.format))
  end
  local share = trained < whole and (", of which %s are trained"):format(grouped(trained)) or ""
  ms.print(("parameters: %s (per rank: %s)%s"):format(grouped(whole), table.concat(stages, " | "), share))
end

---Gives a function that calls `f` under a timer, or merely calls it.
---@param on? boolean
---@return fun(name: string, f: function, ...): ...
function report.timing(on)
  return function(name, f, ...)
    local _ <close> = on and timers(name):start() or nil
    return f(...)
  end
end

---Progress lines, each for the steps since the one before. The speed counts the tokens `read`, or else those scored.
---@param steps integer the last step of the run
---@param timing? boolean follow each with the timers, per step; then every rank must call `add`
---@param patience? number seconds of steps after which a line is due anyway
---@return fun(step: integer, result: table, read: integer?, seconds: number, due: boolean) add call it after every step
function report.progress(steps, timing, patience)
  local format = "step %" .. #tostring(steps) .. "d/%d  loss %.4f  lr %.2e  grad norm %.3f  %s tokens/s  %s left"
  local taken, loss, tokens, time, skipped = 0, 0, 0, 0, 0
  local means = outputs.means()
  return function(step, result, read, seconds, due)
    means.add(result, true)
    taken, loss, time = taken + 1, loss + result.loss, time + seconds
    tokens, skipped = tokens + (read or result.count or 0), skipped + (result.skipped and 1 or 0)
    if not (due or patience and time >= patience) then
      return
    end
    local left = progress.clock((steps - step) * time / taken)
    local norm = result.found_inf and math.huge or result.grad_norm -- rather than a signed NaN
    local line = format:format(step, steps, loss / taken, result.lr, norm, grouped(tokens / time), left)
    line = line:gsub("%-nan", "nan") .. outputs.text(means.take())
    if skipped > 0 then
      line = ("%s  (%d skipped, loss scale %.10g)"):format(line, skipped, result.loss_scale)
    end
    ms.print(line)
    if timing then
      timers.log { normalizer = taken }
    end
    taken, loss, tokens, time, skipped = 0, 0, 0, 0, 0
  end
end

return report
