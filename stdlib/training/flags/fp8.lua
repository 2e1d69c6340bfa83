-- The flags for fp8, as a group.
local check = require "moonshard.check"
local groups = require "moonshard.training.flags.groups"
local rules = require "moonshard.training.flags.rules"

local group = {
  "fp8",
  { "--fp8", rules.SWITCH, "Run the linear layers in fp8, and the rest in bfloat16 unless --fp16 is given" },
  { "--fp8-format", { "string", choices = { "hybrid", "e4m3" } }, "Turns on fp8 alone; hybrid has e5m2 gradients" },
  { "--fp8-margin", { "integer", 1, min = 0, max = 16 }, "Scales leave room for amax to grow by 2^N" },
  { "--fp8-amax-history-len", { "integer", 1024, min = 1, max = 1 << 14 }, "Steps of amax history for each scale" },
  { "--fp8-amax-compute-algo", rules.choice("max", "most_recent"), "Which amax of the history gives the scale" },
  { "--fp8-recipe", rules.choice "delayed", "Scaling recipe" },
}

---@param args table
function group.settle(args)
  if args.fp8 then
    args.fp8_format, args.bf16 = args.fp8_format or "hybrid", args.bf16 or not args.fp16
  end
  for key in groups.each { group } do
    if args.given[key] and not args.fp8_format then
      check.fail("%s has no effect without --fp8 or --fp8-format; add one, or leave it out", groups.spelled(key))
    end
  end
end

---The Trainer's option.
---@param args table
---@return ms.Fp8Options?
function group.options(args)
  local history = args.fp8_amax_compute_algo == "max" and args.fp8_amax_history_len or 1
  return args.fp8_format and { format = args.fp8_format, margin = args.fp8_margin, history = history }
end

return group
