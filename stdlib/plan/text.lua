-- A plan in words and tables, for a terminal or a page.
local core = require "moonshard.core"
local grouped = require("moonshard.display").grouped
local layouts = require "moonshard.layouts"

local text = { MEMORY = { "parameters", "gradients", "optimizer", "activations", "workspace" } }

---A heading and rows of cells. `numbers` says which columns are set to the right.
---@alias ms.plan.Table { [integer]: string[], numbers: table<integer, boolean> }

---@param ms number
---@return string
function text.time(ms)
  return ms >= 999.5 and ("%.2f s"):format(ms / 1000) or ("%.3g ms"):format(ms)
end

---@param count integer
---@param noun string
---@param plural? string
local function counted(count, noun, plural)
  return ("%s %s"):format(grouped(count), count == 1 and noun or plural or noun .. "s")
end

local UNITS = { { "days", 86400 }, { "hours", 3600 }, { "minutes", 60 } }

---@param seconds number
---@return string
local function duration(seconds)
  for _, unit in ipairs(UNITS) do
    if seconds >= 2 * unit[2] then
      return ("%.1f %s"):format(seconds / unit[2], unit[1])
    end
  end
  return text.time(1000 * seconds)
end

---@param plan ms.plan.Prediction
---@return string? text such as "91,022 tokens/s"
local function speed(plan)
  local rate, unit = plan.tokens_per_second or plan.samples_per_second, plan.tokens_per_second and "tokens" or "samples"
  if not rate then
    return nil
  end
  return ("%s %s/s"):format(rate < 100 and ("%.3g"):format(rate) or grouped(rate), unit)
end

---@param plan ms.plan.Prediction
---@return string? line
local function pace(plan)
  local clauses = { speed(plan) }
  if plan.run_steps then
    clauses[#clauses + 1] = ("a run of %s takes %s"):format(counted(plan.run_steps, "step"), duration(plan.run_seconds))
  elseif plan.tokens_per_second then
    clauses[2] = ("a billion tokens take %s"):format(duration(1e9 / plan.tokens_per_second))
  end
  return clauses[1] and "speed: " .. table.concat(clauses, ", so ")
end

---@param share number
---@return string
local function percent(share)
  return ("%.1f%%"):format(100 * share)
end

---@param plan ms.plan.Prediction
---@param hardware ms.plan.Hardware
---@return string[] lines
function text.summary(plan, hardware)
  local l, room = plan.layout, hardware.memory - hardware.reserved
  local batches = ("%s of %d"):format(counted(l.microbatches, "microbatch", "microbatches"), l.micro_batch_size)
  local machine = hardware.name == "here" and "machines like this one" or hardware.name
  local shape = ("%s on %s: %s"):format(counted(l.ranks, "rank"), machine, layouts.text(l.ranks, l))
  local time = plan.use .. ": %s and %s MFU (predicted)"
  local lines = {
    ("%s, %s, %s"):format(counted(plan.parameters, "parameter"), shape, batches),
    "flags: " .. plan.flags,
    ("memory: %s on the fullest rank%s, which %s the %s available"):format(
      core.bytes_text(plan.peak_bytes),
      plan.scratch_bytes > 0 and (" and %s of scratch for %s"):format(
        core.bytes_text(plan.scratch_bytes),
        plan.reproducible and "sums and attention" or "attention"
      ) or "",
      plan.fits and "fits in" or "does NOT fit in",
      core.bytes_text(math.max(room, 0))
    ),
    time:format(text.time(plan.step_ms), percent(plan.mfu))
      .. (l.pp > 1 and (", with the pipeline idle for %s"):format(percent(plan.idle)) or ""),
    pace(plan),
  }
  if plan.staging_bytes > 0 then
    local line = "staging: %s of the host's memory a rank, for background saves"
    line = hardware.is_host and line .. ", which must fit too" or line
    table.insert(lines, 4, line:format(core.bytes_text(plan.staging_bytes)))
  end
  return lines
end

---@param plan ms.plan.Prediction
---@return ms.plan.Table
function text.memory(plan)
  local rows = { { "stage", table.unpack(text.MEMORY) }, numbers = { true, true, true, true, true, true, true, true } }
  table.move({ "total", "idle", "layers" }, 1, 3, #rows[1] + 1, rows[1])
  for r, stage in ipairs(plan.stages) do
    local row = { tostring(stage.rank) }
    for i, part in ipairs(text.MEMORY) do
      row[1 + i] = core.bytes_text(stage.memory[part])
    end
    local layers = table.concat(stage.layers, ", ", 1, math.min(#stage.layers, 3))
    layers = stage.layers[4] and layers .. ", ..." or layers
    rows[r + 1] = table.move({ core.bytes_text(stage.bytes), percent(stage.idle), layers }, 1, 3, #row + 1, row)
  end
  return rows
end

---Neighbouring stages with the same collectives share their rows.
---@param plan ms.plan.Prediction
---@return ms.plan.Table
function text.traffic(plan)
  local rows = { { "stage", "group", "collective", "calls", "bytes" }, numbers = { true, [4] = true, [5] = true } }
  local first, before, top = 0, nil, 0
  for _, stage in ipairs(plan.stages) do
    local own, key = {}, ""
    for i, call in ipairs(stage.collectives) do
      own[i] = { "", call.ring, call.kind, grouped(call.calls), core.bytes_text(call.bytes) }
      key = key .. table.concat(own[i], " ")
    end
    if key ~= before then
      first, before, top = stage.rank, key, #rows + 1
      table.move(own, 1, #own, #rows + 1, rows)
    end
    if own[1] then
      rows[top][1] = first < stage.rank and ("%d-%d"):format(first, stage.rank) or tostring(first)
    end
  end
  return rows
end

---@param plans ms.plan.Prediction[]
---@return ms.plan.Table
function text.layouts(plans)
  local rows = { { "step", "MFU", "memory", "idle", "flags" }, numbers = { true, true, true, true } }
  for i, plan in ipairs(plans) do
    local memory = core.bytes_text(plan.peak_bytes)
    rows[i + 1] = { text.time(plan.step_ms), percent(plan.mfu), memory, percent(plan.idle), plan.flags }
  end
  return rows
end

---@param plan ms.plan.Prediction
---@param hardware ms.plan.Hardware
---@return string[] lines what slows it down for no good reason
function text.notes(plan, hardware)
  local lines = { table.unpack(plan.gathers) }
  local slower = hardware.attention_efficiency / hardware.plain_attention_efficiency
  if plan.plain_attention and slower > 1 then
    local note = "attention takes the plain, unfused path, %.0f times as slow; the fused ones need --bf16 or --fp16, "
      .. "a head size of at most 256, and no --attention plain"
    lines[#lines + 1] = note:format(slower)
  end
  return lines
end

---@param result ms.plan.Result
---@return string? line on how the search went
function text.search(result)
  local found = result.search
  if found and found.layouts[1] then
    local line = "the fastest layouts that fit (%s candidates, of which the %d most promising were planned in full):"
    return line:format(grouped(found.estimated), found.planned)
  elseif found then
    return "no layout fits on these ranks" .. (found.problem and "; one was refused: " .. found.problem or "")
  end
end

---@param rows ms.plan.Table
---@return string
local function aligned(rows)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for c, cell in ipairs(row) do
      widths[c] = math.max(widths[c] or 0, #cell)
    end
  end
  for r, row in ipairs(rows) do
    local cells = {}
    for c, cell in ipairs(row) do
      local gap = (" "):rep(widths[c] - #cell)
      cells[c] = rows.numbers[c] and gap .. cell or cell .. gap
    end
    lines[r] = table.concat(cells, "  "):gsub(" +$", "")
  end
  return table.concat(lines, "\n")
end

---@param result ms.plan.Result
---@return string
function text.report(result)
  local traffic, notes = text.traffic(result), text.notes(result, result.hardware)
  local parts = { table.concat(text.summary(result, result.hardware), "\n"), aligned(text.memory(result)) }
  parts[#parts + 1] = traffic[2] and aligned(traffic)
  parts[#parts + 1] = notes[1] and table.concat(notes, "\n")
  local found = text.layouts(result.search and result.search.layouts or {})
  parts[#parts + 1] = result.search and text.search(result) .. (found[2] and "\n" .. aligned(found) or "")
  return table.concat(parts, "\n\n") .. "\n"
end

return text
