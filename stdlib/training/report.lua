-- What a run tells its user: a heading, progress lines, and the metrics file.
local ms = require "moonshard"
local check = require "moonshard.check"

local report = {}

---@param n number
---@return string such as "1,234,567"
local function grouped(n)
  return (("%.0f"):format(n):reverse():gsub("%d%d%d", "%0,"):reverse():gsub("^,", ""))
end

---@param seconds number
---@return string such as "1:02:03"
local function clock(seconds)
  return ("%.0f:%02.0f:%02.0f"):format(seconds // 3600, seconds // 60 % 60, seconds // 1 % 60)
end

---Prints the device, the layout and the parameter counts. Every rank calls it.
---@param trainer ms.Trainer prepared
function report.heading(trainer)
  local whole, own = 0, 0
  for _, parameter in ipairs(trainer:params()) do
    whole, own = whole + parameter.elements, own + parameter.local_elements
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
  local pipeline = pp > 1 and ("pp %d x "):format(pp) or ""
  ms.print(("ranks: %d (tp %d x %sdp %d)"):format(ms.world_size(), tp, pipeline, mesh.dp.size))
  ms.print(("parameters: %s (per rank: %s)"):format(grouped(whole), table.concat(stages, " | ")))
end

---Progress lines, each for the steps since the one before.
---@param steps integer the last step of the run
---@return fun(step: integer, result: table, seconds: number, due: boolean) add call it after every step
function report.progress(steps)
  local format = "step %" .. #tostring(steps) .. "d/%d  loss %.4f  lr %.2e  grad norm %.3f  %s tokens/s  %s left"
  local taken, loss, tokens, time, skipped = 0, 0, 0, 0, 0
  return function(step, result, seconds, due)
    taken, loss, time = taken + 1, loss + result.loss, time + seconds
    tokens, skipped = tokens + (result.count or 0), skipped + (result.skipped and 1 or 0)
    if not due then
      return
    end
    local left = clock((steps - step) * time / taken)
    local norm = result.found_inf and math.huge or result.grad_norm -- rather than a signed NaN
    local line = format:format(step, steps, loss / taken, result.lr, norm, grouped(tokens / time), left)
    if skipped > 0 then
      line = ("%s  (%d skipped, loss scale %.10g)"):format(line, skipped, result.loss_scale)
    end
    ms.print(line)
    taken, loss, tokens, time, skipped = 0, 0, 0, 0, 0
  end
end

---@param value number|boolean
---@return string
local function json(value)
  if math.type(value) ~= "float" then
    return tostring(value)
  end
  return value - value == 0 and ("%.17g"):format(value) or "null" -- JSON has no NaN or infinity
end

---A file of JSON lines that rank 0 writes, and flushes line by line so that it can be followed.
---@param path? string nil writes nothing
---@return { write: fun(pairs: table[]) } metrics `write` takes a line's { key, value } pairs; close it with <close>
function report.metrics(path)
  local function need(result, reason)
    if not result then
      check.fail("cannot write the metrics file '%s': %s; name another", path, (reason:gsub("^.*: ", "")))
    end
    return result
  end
  local file = path and ms.rank() == 0 and need(io.open(path, "w"))

  local function write(record)
    if not file then
      return
    end
    local fields = {}
    for i, pair in ipairs(record) do
      fields[i] = ('"%s": %s'):format(pair[1], json(pair[2]))
    end
    need(file:write("{", table.concat(fields, ", "), "}\n"))
    need(file:flush())
  end
  local function close()
    return file and file:close()
  end
  return setmetatable({ write = write }, { __close = close })
end

return report
