-- Plans beside the runs that they describe, on this machine. Each pair is taken three times, in turns.
local ms = require "moonshard"

local PROGRAM, ROUNDS = arg[1], 3
local SMALL = "--num-layers 6 --num-attention-heads 6 --hidden-size 384 --seq-length 256 --global-batch-size 4 "
local WIDE = "--num-layers 4 --num-attention-heads 12 --hidden-size 768 --seq-length 64 --vocab-size 16384 "
local RUNS = {
  { 1, "tiny", "--micro-batch-size 12" },
  { 1, "small", SMALL .. "--micro-batch-size 4" },
  { 1, "small, recomputed", SMALL .. "--micro-batch-size 4 --recompute-granularity full" },
  { 1, "wide, LAMB", WIDE .. "--micro-batch-size 4 --optimizer lamb" },
  { 2, "small, dp", SMALL .. "--micro-batch-size 2" },
  { 2, "small, tp", SMALL .. "--micro-batch-size 4 --tp 2" },
  { 2, "small, tp by sequence", SMALL .. "--micro-batch-size 4 --tp 2 --sequence-parallel" },
  { 2, "small, pp", SMALL .. "--micro-batch-size 1 --pp 2" },
  { 2, "small, zb-v", SMALL .. "--micro-batch-size 1 --pp 2 --schedule zb-v" },
  { 2, "wide, dp, sharded", WIDE .. "--micro-batch-size 2 --use-distributed-optimizer" },
}

local function answer(format, ...)
  local pipe <close> = assert(io.popen(("'%s' " .. format):format(PROGRAM, ...)))
  return ms.json.decode(pipe:read "a")
end

local function median(list)
  table.sort(list)
  return list[#list // 2 + 1]
end

local ROW = "%-22s %5s %12s %10s %9s %10s %9s %6s"
print(ROW:format("run", "ranks", "planned MiB", "allocated", "resident", "planned ms", "measured", "ratio"))
for _, run in ipairs(RUNS) do
  local ranks, name, flags = table.unpack(run)
  local planned, measured, plan, real = {}, {}, nil, nil
  for i = 1, ROUNDS do
    plan = answer("plan -n %d --json pretrain_gpt %s", ranks, flags)
    real = answer("run -n %d tests/plan/measured.lua %s", ranks, flags)
    planned[i], measured[i] = plan.step_ms, real.step_ms
  end
  local cells = { plan.peak_bytes / 2 ^ 20, real.allocated / 2 ^ 20, real.resident / 2 ^ 20 }
  cells[4], cells[5] = median(planned), median(measured)
  for i, cell in ipairs(cells) do
    cells[i] = ("%.1f"):format(cell)
  end
  cells[6] = ("%.2f"):format(median(planned) / median(measured))
  print(ROW:format(name, ranks, table.unpack(cells)))
end
