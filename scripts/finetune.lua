-- Fine-tunes a published model on text, or on prompts and completions, and exports it for Hugging Face's tools.
--   moonshard run -n 2 finetune --load gpt2 --data-path input.txt --lora-rank 8 --export tuned
local ms = require "moonshard"
local training = ms.training

local function rate(args)
  return args.lora_rank and 5e-4 or 5e-5
end

local DTYPE = { "string", choices = { "float32", "bfloat16", "float16" } }
local args = training.parse(arg, {
  description = "Fine-tunes the model of --load.",
  needs_model = true,
  defaults = { lr = { rate, "5e-5, or 5e-4 with LoRA" } },
  flags = {
    { "--export", { "string" }, "A new folder for the result, in Hugging Face's format", neutral = true },
    { "--export-dtype", DTYPE, "Its weights' type", neutral = true },
    { "--lora-rank", { "integer", min = 1 }, "Freeze the model, and train adapters of this rank", fixed = true },
    { "--lora-alpha", { "number", above = 0 }, "Scales them by this over the rank (twice the rank)", neutral = true },
    { "--lora-dropout", { "number", min = 0, below = 1 }, "Dropout on their inputs (0)" },
    { "--lora-targets", { "string" }, "Those to adapt, as in query value (every linear)", args = "+", fixed = true },
  },
})
if not args then
  return -- --help
elseif not args.data_path then
  error "give --data-path or --train-data-path the text or records to train on"
end
local lora = {
  rank = args.lora_rank,
  alpha = args.lora_alpha,
  dropout = args.lora_dropout,
  targets = args.lora_targets,
}
if next(lora) and not lora.rank then
  error "the other --lora flags need --lora-rank; add it"
elseif args.export_dtype and not args.export then
  error "--export-dtype needs --export; add it"
elseif not (args.export or args.save or args.resumed) then
  ms.notice "without --export or --save, the result will not be kept"
end

training.init(args)

local model, datasets = training.model(args), training.datasets(args)
local plan = training.plan(args)
if args.export then
  training.check_export(args, model, plan) -- before the training, not after it
end
local trainer = training.trainer(args, model, { lora = lora.rank and lora })
local samples, count = plan.samples or plan.steps * plan.batch_size, datasets.train.count
ms.print(("the run takes %.2f passes over %d samples"):format(samples / count, count))
local last = training.run(trainer, datasets, plan)

if args.export and last.stopped then
  ms.print(("%s is not written until the run has ended"):format(args.export))
  os.exit(75) -- EX_TEMPFAIL: give the command again
elseif args.export then
  training.export(args, trainer)
end
