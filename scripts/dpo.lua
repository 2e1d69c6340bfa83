-- Direct preference optimisation (Rafailov et al., 2023): makes a model prefer each pair's chosen answer to its
-- rejected one, by more than it did at the start.
--   moonshard run dpo --load HuggingFaceTB/SmolLM2-135M-Instruct --data-path preferences.jsonl --export tuned
local ms = require "moonshard"
local training = ms.training

local function epochs(args)
  return not (args.given.train_iters or args.train_samples) and 3 or nil
end

local args = training.parse(arg, {
  description = "Tunes the model of --load on pairs of a chosen and a rejected answer.",
  needs_model = true,
  defaults = { lr = 1e-6, weight_decay = 0, epochs = { epochs, "3" } },
  help = {
    data_path = "Records with `chosen` and `rejected`",
    hidden_dropout = "Must be 0, since dpo trains without dropout (0)",
    attention_dropout = "Must be 0 too (0)",
  },
  flags = training.tuning_flags {
    { "--beta", { "number", 0.1, above = 0, below = math.huge }, "Higher keeps the model closer to its reference" },
    { "--loss-type", { "string", "sigmoid", choices = { "sigmoid", "hinge", "ipo" } }, "The loss, as in TRL" },
  },
})
if not args then
  return -- --help
elseif not args.data_path then
  error "dpo needs data; give --data-path FILE, whose records have `chosen` and `rejected`"
elseif args.loaded.model and (args.loaded.model.task or args.model == "bert" or args.model == "t5") then
  error "dpo needs a causal language model, and the model of --load is not one"
end
for _, key in ipairs { "lora_dropout", "hidden_dropout", "attention_dropout" } do
  if args.given[key] and args[key] > 0 then
    error(("dpo trains without dropout, so that the model starts equal to its reference; remove --%s")
      :format((key:gsub("_", "-"))))
  end
end
local lora = training.lora(args)

training.init(args)

local policy = training.load(args, { dropout = false })
local reference = ms.models.reference(policy)

---For each row, the log-probability of one side's answer.
local function log_probability(model, batch, side)
  local _, outputs = model { tokens = batch[side .. "_tokens"], labels = batch[side .. "_labels"] }
  return -ms.cross_entropy(outputs.logits, batch[side .. "_labels"], { reduction = "none" }):sum(2)
end

local function dpo(batch)
  local before = { log_probability(reference, batch, "chosen"), log_probability(reference, batch, "rejected") }
  local chosen = log_probability(policy, batch, "chosen") - before[1]
  local rejected = log_probability(policy, batch, "rejected") - before[2]
  local margin = args.beta * (chosen - rejected)
  local losses
  if args.loss_type == "ipo" then
    local function per_token(sum, labels)
      return sum / labels:ne(-100):cast("float32"):sum(2):clamp(1)
    end
    local gap = per_token(chosen, batch.chosen_labels) - per_token(rejected, batch.rejected_labels)
    losses = ms.square(gap - 1 / (2 * args.beta))
  elseif args.loss_type == "hinge" then
    losses = ms.relu(1 - margin)
  else
    losses = ms.softplus(-margin)
  end
  local accuracy = margin:gt(0):cast("float32"):mean()
  return losses:mean(), { loss_count = margin.shape[1], reward_margin = margin:mean(), reward_accuracy = accuracy }
end

local datasets = training.datasets(args, { preferences = true })
local plan = training.plan(args)
training.check_export(args, policy, plan)
local trainer = training.trainer(args, dpo, { lora = lora })
local last = training.run(trainer, datasets, plan)

if not training.export(args, trainer, last) then
  os.exit(75) -- EX_TEMPFAIL: run the command again to resume
end
