-- Fine-tunes a published model on text, conversations or completions, and exports it for Hugging Face's tools.
--   moonshard run -n 2 finetune --load openai-community/gpt2 --data-path input.txt --lora-rank 8 --export tuned
local ms = require "moonshard"
local training = ms.training

local function rate(args)
  return args.lora_rank and 5e-4 or 5e-5
end

local args = training.parse(arg, {
  description = "Fine-tunes the model of --load.",
  needs_model = true,
  defaults = { lr = { rate, "5e-5, or 5e-4 with LoRA" } },
  flags = training.tuning_flags(),
})
if not args then
  return -- --help
elseif not args.data_path then
  error "finetune needs data; give --data-path FILE, with text or records"
end
local lora = training.lora(args)

training.init(args)

local model, datasets = training.model(args), training.datasets(args)
local plan = training.plan(args)
training.check_export(args, model, plan) -- before the training, not after it
local trainer = training.trainer(args, model, { lora = lora })
if not ms.mesh().pretended then -- `moonshard plan` reads no data
  local samples, count = plan.samples or plan.steps * plan.batch_size, datasets.train.count
  ms.print(("training for %.2f epochs over %d samples"):format(samples / count, count))
end
local last = training.run(trainer, datasets, plan)

if not training.export(args, trainer, last) then
  os.exit(75) -- EX_TEMPFAIL: run the command again to resume
end
