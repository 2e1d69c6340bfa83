-- Continues a prompt with a saved or published language model, or holds a conversation with it.
--   moonshard run -n 2 generate --tp 2 --load openai-community/gpt2 --prompt "Once upon a time" --top-p 0.9
--   moonshard run generate --load HuggingFaceTB/SmolLM2-135M-Instruct --chat
local ms = require "moonshard"
local training = ms.training

local args = training.parse(arg, {
  description = "Continues a prompt with the model of --load, or holds a conversation with it.",
  needs_model = true,
  only = [[--load --adapter --tokenizer --vocab-file --merge-file --tokenizer-type --eod-id --chat-template
    --tp --ep --pp --fsdp --fsdp-size --bf16 --fp16 --device --seed]],
  flags = {
    { "--prompt", { "string" }, "The text to continue (empty by default), or the first message of --chat" },
    { "--chat", { "boolean", false }, "Answer each line of standard input, through the model's chat template" },
    { "--system", { "string" }, "The system message of --chat" },
    { "--length --out-seq-length", { "integer", 100, min = 0 }, "The maximum number of new tokens; 512 for --chat" },
    { "--temperature", { "number", 1, min = 0, below = math.huge }, "Divides the logits; 0.7 for --chat" },
    { "--greedy", { "boolean", false }, "Always take the likeliest token" },
    { "--top-k", { "integer", min = 1 }, "Sample from this many likeliest tokens" },
    { "--top-p", { "number", 1, above = 0, max = 1 }, "Nucleus sampling: the probability mass to keep" },
    { "--ignore-eod", { "boolean", false }, "Do not stop at the end-of-document token" },
  },
})
if not args then
  return -- --help
elseif args.greedy and args.given.temperature and args.temperature > 0 then
  error "--greedy and --temperature conflict; give one of them"
elseif (args.greedy or args.temperature == 0) and (args.top_k or args.given.top_p) then
  error "--top-k and --top-p have no effect with --greedy or --temperature 0, which always take the likeliest token"
elseif args.ignore_eod and args.given.eod_id then
  error "--ignore-eod and --eod-id conflict; give one of them"
elseif not args.chat and (args.system or args.chat_template) then
  error "--system and --chat-template are for a conversation; add --chat"
elseif args.chat and args.ignore_eod then
  error "--chat and --ignore-eod conflict, since no answer would end; give one of them"
end

training.init(args)

local trainer = ms.Trainer {
  model = training.model(args),
  dtype = training.dtype(args),
  shard_parameters = args.fsdp_size or args.fsdp,
}
trainer:load(args.load, { adapter = args.adapter })

local function show(text)
  if ms.rank() == 0 then
    io.write(ms.data.printable(text)):flush()
  end
end

local tokenizer = training.tokenizer(args)
local options = {
  tokenizer = tokenizer,
  length = args.length,
  temperature = args.temperature,
  top_k = args.top_k,
  top_p = args.top_p,
  seed = args.seed,
  stop = not args.ignore_eod and (args.chat or args.eod_id or true),
  stream = show,
}
if args.chat and not args.given.length then
  options.length = 512
end
if args.greedy then
  options.temperature = 0
elseif args.chat and not args.given.temperature then
  options.temperature = 0.7
end

local function continue()
  local prompt = args.prompt or ""
  if not (args.prompt or tokenizer.bos or tokenizer.eod) then
    prompt = "\n" -- the model needs one token to start from
  elseif args.prompt and tokenizer:chat_hash() then
    ms.notice "the prompt is continued as plain text; to have it answered through the chat template, add --chat"
  end
  local unshown = args.model == "t5" and prompt .. "\n" or prompt
  function options.stream(text) -- the prompt waits for the first token, so that no error follows it on its line
    show(unshown .. text)
    unshown = ""
  end
  ms.models.generate(trainer, prompt, options)
  options.stream "\n"
end

local function converse()
  options.system = args.system
  local chat <close> = ms.models.chat(trainer, options)
  local is_typed, next_line = ms.input.is_terminal(), ms.input.lines()
  local function next_message()
    show(is_typed and "> " or "")
    return next_line()
  end
  show(is_typed and "Each line is a message. Ctrl-D ends the conversation.\n" or "")
  local message, has_answered = args.prompt or next_message(), false
  while message do
    if message:find "%S" then
      local answer, problem = chat:say(message)
      if not (answer or is_typed) then
        error(problem)
      end
      show(answer and "\n" or "")
      if problem and is_typed then -- under mpirun, a notice could come after the next "> "
        show(("(%s)\n"):format(problem))
      elseif problem then
        ms.notice(problem)
      end
      has_answered = true
    end
    message = next_message()
  end
  if not (has_answered or is_typed) then
    error "--chat got no message; give --prompt, or lines on standard input"
  end
  show(is_typed and "\n" or "")
end

local has_ended, problem = pcall(args.chat and converse or continue)
if not has_ended and ms.error_code(problem) == "interrupt" then -- Ctrl-C is a usual way to stop, and no fault
  show "\n"
  os.exit(130)
elseif not has_ended then
  error(problem, 0)
end
