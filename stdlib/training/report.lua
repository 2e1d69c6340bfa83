-- What a run tells its user: a heading, progress lines, timers, the metrics file and TensorBoard's events.
local json = require "moonshard.json"
local models = require "moonshard.models"
local ms = require "moonshard.base"
local check = require "moonshard.check"
local core = require "moonshard.core"
local grouped = require("moonshard.display").grouped
local outputs = require "moonshard.training.outputs"
local paths = require "moonshard.paths"
local progress = require "moonshard.progress"
local tensorboard = require "moonshard.tensorboard"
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

local START, FIRST_FIELDS = '{"step": ', '^{"step": (%d+), "[%a_]*loss": '

---Cuts a metrics file after the lines of a step, since a resumed run takes the later steps again. A file with any other
---line is left as it is, and is an error.
---@param path string
---@param step integer
local function keep_until(path, step)
  local is_stream = path:find "^/dev/std" or path:find "^/dev/fd/" -- which may lead to a log
  if is_stream or (core.stat(path) or {}).kind ~= "file" then
    return
  end
  local file <close> = io.open(path, "rb")
  if not file then
    return -- opening it to write will say why
  end
  local function refuse()
    check.fail("the metrics would replace '%s', which holds something else; name another file", path)
  end
  if (file:read(#START) or START) ~= START then -- before lines of any length are read
    refuse()
  end
  file:seek "set"
  local bytes, is_cut = 0, false
  for line in file:lines "L" do
    local at, is_whole = tonumber(line:match(FIRST_FIELDS)), line:sub(-1) == "\n"
    if not at and (is_whole or file:seek() == #line) then -- a kill may have cut the last of several anywhere
      refuse()
    end
    is_cut = is_cut or not is_whole or at > step
    bytes = is_cut and bytes or bytes + #line
  end
  core.truncate(path, bytes)
end

---@param record table[] { key, value } pairs
---@return string
local function json_line(record)
  local fields = {}
  for i, pair in ipairs(record) do
    local key, value = table.unpack(pair, 1, 2)
    local finite = math.type(value) ~= "float" or value - value == 0
    fields[i] = ("%s: %s"):format(json.encode(key), finite and value ~= nil and json.encode(value) or "null")
  end
  return "{" .. table.concat(fields, ", ") .. "}\n"
end

---TensorBoard takes only numbers, so a table's get names such as "expert_counts/block1.mlp/0".
---@param values table<string, any>
---@param name string
---@param value any
local function flatten(values, name, value)
  if type(value) ~= "table" then
    values[name] = value
    return
  end
  for key, inner in pairs(value) do
    flatten(values, ("%s/%s"):format(name, math.type(key) and key - 1 or key), inner)
  end
end

---Where rank 0 records each step: a file of JSON lines, and TensorBoard's events. Both can be followed as they grow.
---@param path? string
---@param steps_done? integer by a run that this one resumes; what was recorded of later steps is dropped
---@param events_dir? string for TensorBoard
---@return { write: fun(pairs: table[]) } metrics for <close>; `write` takes { key, value } pairs, the step first
function report.metrics(path, steps_done, events_dir)
  steps_done = steps_done or 0
  local function need(result, reason)
    if not result then
      check.fail("cannot write the metrics file '%s': %s; name another", path, (reason:gsub("^.*: ", "")))
    end
    return result
  end
  local file
  if path and ms.rank() == 0 and not paths.spared(path) then
    keep_until(path, steps_done)
    file = need(io.open(path, "a"))
  end
  local events = events_dir and tensorboard.open(events_dir, { first_step = steps_done + 1 })

  local function write(record)
    if file then
      need(file:write(json_line(record)))
      need(file:flush())
    end
    if events then
      local values = {}
      for i = 2, #record do
        flatten(values, record[i][1], record[i][2])
      end
      events:scalars(record[1][2], values)
    end
  end
  local function close()
    if events then
      events:close()
    end
    return file and file:close()
  end
  return setmetatable({ write = write }, { __close = close })
end

return report
