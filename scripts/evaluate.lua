-- Prints a model's loss and perplexity on all of some text, or on the completions of some prompts.
--   moonshard run evaluate --load openai-community/gpt2 --data-path held-out.txt --seq-length 1024
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Scores the model of --load on --data-path: all of it, or the first --eval-iters batches.",
  needs_model = true,
  help = {
    eval_iters = "Score only this many batches (all)",
    global_batch_size = "Samples in a batch (micro batch size x dp)",
  },
  only = [[--load --adapter
    --data-path --data-format --json-keys --pair-keys --ignore-keys --long-pairs --data-cache-path
    --seq-length --mem-length --eval-iters --tokenizer --vocab-file --merge-file --tokenizer-type --eod-id
    --chat-template --pair-format --pack --reset-attention-mask --reset-position-ids --eod-mask-loss
    --micro-batch-size --global-batch-size --bf16 --fp16 --tp --cp --ep --pp --sequence-parallel
    --fsdp --fsdp-size --device]],
})
if not args then
  return -- --help
elseif args.loaded.model.task == "sequence" then
  error "evaluate scores language models; for a classifier's accuracy, run label with --label-key COLUMN"
elseif not args.data_path then
  error "evaluate needs data; give --data-path the text or records to score"
elseif args.data_weights then
  error "evaluate scores every sample once, so --data-path takes no blend weights; give only the paths"
elseif args.given.eval_iters and args.eval_iters == 0 then
  error "--eval-iters 0 would score nothing; leave it out to score everything"
end
args.finetune = true -- take only the weights of a save

training.init(args)

local dataset = training.dataset(args)
local trainer = training.trainer(args, training.model(args))
local batches = args.given.eval_iters and args.eval_iters or nil
local loss, samples, outputs = training.evaluate(trainer, dataset, training.plan(args).batch_size, batches)

local perplexity = ""
if args.model ~= "bert" and args.model ~= "t5" then -- those score only masked tokens
  perplexity = (", perplexity %.4f"):format(math.exp(loss))
end
local report = "loss %.6f%s (%d of %d samples, --seq-length %d)"
ms.print(report:format(loss, perplexity, samples, dataset.count, args.seq_length) .. training.outputs_text(outputs))
