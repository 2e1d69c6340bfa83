-- Fine-tunes a published model on text, or on prompts and completions, and exports it for Hugging Face's tools.
--   moonshard run -n 2 finetune --load gpt2 --data-path input.txt --lora-rank 8 --export tuned
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Fine-tunes the model of --load. Here --lr is 5e-5 by default, or 5e-4 with LoRA.",
  flags = {
    { "--export", { "string" }, "A new folder for the result and its tokenizer, in Hugging Face's format" },
    { "--export-dtype", { "string", choices = { "float32", "bfloat16", "float16" } }, "Its weights' type" },
    { "--lora-rank", { "integer", min = 1 }, "Freeze the model, and train adapters of this rank" },
    { "--lora-alpha", { "number", above = 0 }, "They are scaled by this over the rank (twice the rank)" },
    { "--lora-dropout", { "number", min = 0, below = 1 }, "Dropout on their inputs (0)" },
    { "--lora-targets", { "string" }, "The layers to adapt, such as query value (every linear)", args = "+" },
  },
})
if not args then
  return -- --help
elseif not (args.loaded and args.data_path) then
  error "give --load a model's folder, and --data-path the text or JSON Lines to train on"
end
local lora = {
  rank = args.lora_rank,
  alpha = args.lora_alpha,
  dropout = args.lora_dropout,
  targets = args.lora_targets,
}
if next(lora) and not lora.rank then
  error "the other --lora flags need --lora-rank; add it"
elseif not (args.export or args.save) then
  ms.notice "without --export or --save, the result will not be kept"
end
for _, path in pairs(args.export and { args.save, args.metrics, args.tensorboard_dir, args.data_cache_path } or {}) do
  if (path .. "/"):find((args.export:gsub("/*$", "/", 1)), 1, true) == 1 then
    error(("--export needs a folder to itself, but the run writes '%s' there; choose another"):format(path))
  end
end
args.lr = args.given.lr and args.lr or lora.rank and 5e-4 or 5e-5

training.init(args)

local model = training.model(args)
if args.export then
  ms.formats.check_export(ms.models.describe(model), args.export) -- before the training, not after it
end
local datasets = training.datasets(args)
local trainer = training.trainer(args, model, { lora = lora.rank and lora })
local plan = training.plan(args)
local samples, count = plan.samples or plan.steps * plan.batch_size, datasets.train.count
ms.print(("the run takes %.2f passes over %d samples"):format(samples / count, count))
local last = training.run(trainer, datasets, plan)

if args.export and not last.stopped then
  ms.formats.export(trainer:source(), args.export, { dtype = args.export_dtype }) -- adapters are merged
  ms.print("exported to " .. args.export)
end
