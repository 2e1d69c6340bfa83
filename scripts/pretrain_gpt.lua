-- Trains a GPT on the bytes of a file, or on the built-in text, and prints a sample of what it learned.
--   moonshard run -n 4 pretrain_gpt --tp 2 --data-path input.txt
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Trains a GPT on the bytes of a file.",
  flags = {
    { "--sample-length", { "integer", 200, min = 0 }, "Bytes of text to write at the end" },
    { "--prompt", { "string" }, "What that text follows (the data's first bytes)" },
  },
})
if not args then
  return -- --help
elseif args.pipeline_model_parallel_split_rank then
  error "--pipeline-model-parallel-split-rank says where an encoder ends, and a GPT has none; leave it out"
end

ms.init { tp = args.tp, pp = args.pp, seed = args.seed, device = args.device }

local corpus = training.corpus(args)
local datasets = training.datasets(args, corpus)

local trainer = training.trainer(args, training.model(args))
training.run(trainer, datasets, training.plan(args))

if args.sample_length > 0 then
  local prompt = args.prompt or corpus.read(0, math.min(32, args.seq_length))
  local options = { context = args.seq_length, length = args.sample_length, seed = args.seed }
  ms.print("sample:\n" .. ms.data.printable(prompt .. ms.models.generate(trainer, prompt, options)))
end
