-- The flags for progress, validation, metrics and profiles.
local check = require "moonshard.check"
local core = require "moonshard.core"
local rules = require "moonshard.training.flags.rules"

local group = {
  "Reports",
  neutral = true,
  { "--log-interval", rules.count(), "Steps between progress lines (100, or every 30 seconds if sooner)" },
  { "--eval-interval", rules.count(1000), "Steps between validations; the last step is validated too" },
  { "--eval-iters", rules.count(100, 0), "Batches in a validation, at most the whole split; 0 turns it off" },
  { "--metrics", rules.PATH, "Write a line of JSON for each step and validation to this file" },
  { "--tensorboard-dir", rules.PATH, "Write the metrics for TensorBoard to this folder" },
  { "--timing-log-level", { "integer", 0, min = 0, max = 2 }, "Above 0, print timers after each progress line" },
  { "--profile", rules.SWITCH, "Time each op in some steps; trace.json goes to --tensorboard-dir" },
  { "--profile-step-start", rules.count(10, 0), "Start profiling after this step" },
  { "--profile-step-end", rules.count(12), "Last step to profile" },
}

---@param args table
function group.settle(args)
  local start, last = args.profile_step_start, args.profile_step_end
  if args.profile and start >= last then
    check.fail("--profile-step-start %d is not below --profile-step-end %d; change one of them", start, last)
  elseif not args.profile and (args.given.profile_step_start or args.given.profile_step_end) then
    core.notice "--profile-step-start and --profile-step-end are skipped without --profile"
  end
end

return group
