-- Continues a prompt with a saved or published language model.
--   moonshard run -n 2 generate --tp 2 --load gpt2 --prompt "Once upon a time" --top-p 0.9
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Continues a prompt with the model of --load.",
  only = [[--load --tokenizer --vocab-file --merge-file --tokenizer-type --eod-id
    --tp --pp --fsdp --fsdp-size --bf16 --fp16 --device --seed]],
  flags = {
    { "--prompt", { "string" }, "The text to continue (the start of a document)" },
    { "--length --out-seq-length", { "integer", 100, min = 0 }, "The most tokens to add" },
    { "--temperature", { "number", 1, min = 0, below = math.huge }, "Divides the logits" },
    { "--greedy", { "boolean", false }, "Always take the likeliest token" },
    { "--top-k", { "integer", min = 1 }, "Choose among this many tokens" },
    { "--top-p", { "number", 1, above = 0, max = 1 }, "Choose among the fewest whose probabilities come to this" },
    { "--ignore-eod", { "boolean", false }, "Go on past the end of a document" },
  },
})
if not args then
  return -- --help
elseif not args.loaded then
  error "generate needs a model; give --load FOLDER"
elseif args.greedy and args.given.temperature and args.temperature > 0 then
  error "--greedy and --temperature conflict; give one of them"
elseif (args.greedy or args.temperature == 0) and (args.top_k or args.given.top_p) then
  error "--greedy and --temperature 0 take the likeliest token, so --top-k and --top-p have no effect; leave either out"
elseif args.ignore_eod and args.given.eod_id then
  error "--ignore-eod and --eod-id conflict; give one of them"
end

training.init(args)

local trainer = ms.Trainer {
  model = training.model(args),
  dtype = training.dtype(args),
  shard_parameters = args.fsdp_size or args.fsdp,
}
trainer:load(args.load)

local function show(text)
  if ms.rank() == 0 then
    io.write(ms.data.printable(text)):flush()
  end
end

local tokenizer = training.tokenizer(args)
local prompt = args.prompt or (tokenizer.bos or tokenizer.eod) and "" or "\n"
show(prompt)
ms.models.generate(trainer, prompt, {
  tokenizer = tokenizer,
  length = args.length,
  temperature = args.greedy and 0 or args.temperature,
  top_k = args.top_k,
  top_p = args.top_p,
  seed = args.seed,
  stop = not args.ignore_eod and (args.eod_id or true),
  stream = show,
})
show "\n"
