-- Labels new texts with a classifier, and prints each record with its prediction as a line of JSON.
--   moonshard run label --load classifier --data-path new.csv > labelled.jsonl
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Labels --text, or each record of --data-path, with the classifier of --load.",
  needs_model = true,
  only = [[--load --adapter --data-path --skip-bad-records --seq-length --tokenizer --vocab-file --merge-file
    --tokenizer-type --micro-batch-size --bf16 --fp16 --tp --cp --ep --pp --device]],
  help = {
    data_path = "Texts to label: CSV, JSON Lines or other records",
    seq_length = "Tokens in a record; a longer one loses its end (the model's limit, up to 1024)",
  },
  flags = {
    { "--text", { "string" }, "One text to label, instead of --data-path" },
    { "--text-pair", { "string" }, "The second text, for a model that was trained on pairs" },
    { "--text-keys", { "string" }, "The text's column, or two for a text pair (detected)", args = "+" },
    { "--label-key", { "string" }, "The column of the true labels, to report the accuracy against" },
  },
})
if not args then
  return -- --help
elseif args.text_pair and not args.text then
  error "--text-pair is the second text of a pair; give the first with --text"
elseif not (args.text or args.data_path) then
  error "label needs texts; give --text TEXT or --data-path FILE"
elseif args.text and args.given.data_path then
  error "--text and --data-path conflict; give one of them"
elseif args.text and (args.text_keys or args.label_key or args.skip_bad_records) then
  error "--text-keys, --label-key and --skip-bad-records have no effect with --text; they apply to --data-path"
elseif args.data_weights then
  error "label reads every record once, so --data-path takes no blend weights; give only the paths"
end

training.init(args)

local trainer = ms.Trainer {
  model = training.load(args),
  dtype = training.dtype(args),
  micro_batch_size = args.micro_batch_size,
}
training.label(args, trainer, function(record)
  ms.print(ms.json.encode(record))
end)
