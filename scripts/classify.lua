-- Trains a published model to classify texts, and exports it for Hugging Face's tools. `label` applies the result.
--   moonshard run classify --load distilbert/distilbert-base-uncased --data-path reviews.csv --export classifier
local ms = require "moonshard"
local training = ms.training

local function rate(args)
  return args.lora_rank and 5e-4 or 5e-5
end

local function epochs(args)
  return not (args.given.train_iters or args.train_samples) and 3 or nil
end

local PROBLEM = { "string", choices = { "single_label_classification", "multi_label_classification", "regression" } }
local args = training.parse(arg, {
  description = "Trains the model of --load on the texts and labels of --data-path.",
  needs_model = true,
  defaults = {
    lr = { rate, "5e-5, or 5e-4 with LoRA" },
    epochs = { epochs, "3, or up to 20 for a small dataset" },
    eval_interval = { function() end, "one epoch, within 50 to 1000 steps" }, -- training.labelled sets it
    lr_warmup_fraction = 0.1,
    micro_batch_size = 16,
    split = "90,10",
  },
  help = {
    data_path = "Texts with their labels: CSV, JSON Lines or other records, or a folder",
    seq_length = "Tokens in a record; a longer one loses its end (the model's limit, up to 1024)",
  },
  flags = training.tuning_flags {
    { "--text-keys", { "string" }, "The text's column, or two for a text pair (detected)", args = "+" },
    { "--label-key", { "string" }, "The label's column (detected)" },
    { "--label-names", { "string" }, "The class names, in the order of their ids", args = "+", fixed = true },
    { "--problem-type", PROBLEM, "The kind of task (inferred from the labels)", fixed = true },
  },
})
if not args then
  return -- --help
end
local lora = training.lora(args)

training.init(args)

local datasets, head = training.labelled(args)
local classifier = training.load(args, { config = head })

local function model(batch)
  local loss, out = classifier(batch)
  if head.problem_type == "single_label_classification" then
    out.accuracy = out.logits:argmax(2):eq(batch.labels):cast("float32"):mean()
  elseif head.problem_type == "multi_label_classification" then -- the share of texts with every label right
    out.accuracy = out.logits:gt(0):eq(batch.labels:gt(0.5)):cast("float32"):min(2):mean()
  end
  return loss, out
end

local plan = training.plan(args)
training.check_export(args, classifier, plan) -- before the training, not after it
local trainer = training.trainer(args, model, { lora = lora })
local last = training.run(trainer, datasets, plan)

if not training.export(args, trainer, last) then
  os.exit(75) -- EX_TEMPFAIL: run the command again to resume
end
