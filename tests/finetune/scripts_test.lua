-- scripts/finetune.lua and scripts/evaluate.lua, from a tiny Hugging Face folder to another.
local ms = require "moonshard"
local support = require "tests.models.support"
local t = require "tests.support"

local TOKENIZER = "tests/tokenizer/fixtures/llama3.json"

local function published()
  local sizes = { layers = 2, heads = 2, width = 16, hidden = 24, context = 32, vocabulary = 341, init_std = 0.2 }
  local trainer <close> = ms.Trainer { model = ms.models.llama(sizes), files = { ["tokenizer.json"] = TOKENIZER } }
  trainer:prepare { tokens = ms.tensor({ { 0 } }, "int64") }
  local folder = t.path()
  ms.formats.export(trainer:source(), folder)
  return folder
end

local function start(ranks, script, flags, ...)
  local words = support.words(flags:format(...) .. " --seq-length 16 --device cpu --data-cache-path " .. t.path())
  return t.run { "run", "-n", ranks, "--threads", "1", script, table.unpack(words) }
end

local function run(...)
  local result = start(...)
  assert(result.code == 0, result.stderr)
  return result.stdout
end

local function evaluate(ranks, flags, ...)
  local loss, perplexity = run(ranks, "evaluate", flags, ...):match "loss ([%d.]+), perplexity ([%d.]+)"
  t.close(tonumber(perplexity), math.exp(tonumber(loss) --[[@as number]]))
  return tonumber(loss)
end

-- The mean of -log p over `ids` from position `first` on, worked out from the logits.
local function score(folder, sequences)
  local source = ms.checkpoint.open(folder)
  local trainer <close> = ms.Trainer { model = ms.models.build(source.model) }
  trainer:load(source)
  local sum, count = 0, 0
  for _, ids in ipairs(sequences) do
    local logits = trainer:predict({ tokens = ms.tensor({ { table.unpack(ids, 1, #ids - 1) } }, "int64") }).logits
    for i, row in ipairs(logits:totable()[1]) do
      local total = 0
      for _, logit in ipairs(row) do
        total = total + math.exp(logit)
      end
      if i + 1 >= (ids.first or 2) then
        sum, count = sum + math.log(total) - row[ids[i + 1] + 1], count + 1
      end
    end
  end
  return sum / count
end

t.test("evaluate scores every whole sample of a text, and fine-tuning lowers that", function()
  local base, tuned, text = published(), t.path(), ("the same text gives the same ids on every rank. "):rep(12)
  local path, ids, samples = t.file(text, ".txt"), ms.tokenizer.load(TOKENIZER):encode(text, { add_special = true }), {}
  for first = 1, #ids - 16, 16 do
    samples[#samples + 1] = { table.unpack(ids, first, first + 16) }
  end
  local before = evaluate(1, "--load %s --data-path %s --micro-batch-size 3", base, path)
  t.close(before, score(base, samples))
  run(1, "finetune", "--load %s --data-path %s --split 1 --train-iters 20 --lr 0.01 --export %s", base, path, tuned)
  assert(score(tuned, samples) < before - 1)
  t.equal(t.read(tuned .. "/tokenizer.json"), t.read(TOKENIZER))
end)

t.test("LoRA on prompts and completions resumes on another layout and exports merged", { slow = true }, function()
  local tokenizer, lines, sequences = ms.tokenizer.load(TOKENIZER), {}, {}
  for i = 1, 8 do
    local pair = { prompt = ("%d and %d:"):format(i, i), completion = (" the %d"):format(2 * i) }
    local ids = tokenizer:encode(pair.prompt, { add_special = true })
    local completion = tokenizer:encode(pair.completion .. "</s>")
    ids.first = #ids + 1
    lines[i], sequences[i] = ms.json.encode(pair), table.move(completion, 1, #completion, #ids + 1, ids)
  end
  local base, path, saves = published(), t.file(table.concat(lines, "\n"), ".jsonl"), t.path()
  local flags = "--load %s --export %s --split 1 --train-iters 20 --lr 0.02 --adam-eps 1e-4 --lora-rank 4 "
    .. "--lora-dropout 0.1 --lora-targets value down head --global-batch-size 8 --micro-batch-size 2 --data-path "
    .. path
  local whole, resumed = t.path(), t.path()
  t.contains(run(1, "finetune", flags, base, whole), "20.00 epochs over 8 samples", "of which 2,004 are trained")
  t.equal(start(2, "finetune", flags .. " --tp 2 --exit-interval 12 --save %s", base, resumed, saves).code, 75)
  t.equal(ms.checkpoint.exists(resumed), false, "a run that stopped early exported")
  run(2, "finetune", flags .. " --pp 2 --save %s", saves, resumed, saves)
  local loss = score(whole, sequences)
  assert(loss < score(base, sequences) - 1)
  t.close(score(resumed, sequences), loss, { atol = 1e-4 })
  t.close(evaluate(2, "--load %s --data-path %s --pp 2", saves, path), loss, { atol = 1e-4 })
  t.equal(t.read(resumed .. "/tokenizer.json"), t.read(TOKENIZER))
end)

t.test("a stop owes its export, and a finished run writes only what is missing", function()
  local base, saves, out = published(), t.path(), t.path()
  local flags = "--pretrained-checkpoint %s --save %s --load %s --export %s --train-iters 2 --eval-iters 0 --data-path "
    .. support.text_file()
  local function launch(more, folder)
    return start(1, "finetune", flags .. more, base, saves, saves, folder or out)
  end
  t.equal({ launch(" --exit-interval 1").code, ms.checkpoint.exists(out) }, { 75, false })
  t.contains(launch("").stdout, "step 2/2", "exported to")
  local weights = t.read(out .. "/model.safetensors")
  local again = launch ""
  t.equal(again.code, 0, again.stderr)
  t.contains(again.stdout, "nothing is left to train", "already holds this run's export")
  for _, refused in ipairs { launch("", base), launch " --train-iters 3 --override-opt_param-scheduler" } do
    t.equal({ refused.code, refused.stdout }, { 1, "" })
    t.contains(refused.stderr, "empty")
  end
  require("moonshard.core").remove(out)
  t.equal({ launch("").code, t.read(out .. "/model.safetensors"), #ms.checkpoint.saves(saves) }, { 0, weights, 2 })
end)

t.test("a resume that would not do what its command says is refused", function()
  local base, saves, text = published(), t.path(), support.text_file()
  local other = t.file(t.read(text):upper())
  local flags = "--epochs 0.01 --lr-decay-style constant --eval-iters 0 --lora-rank 2 --lora-targets value "
    .. "--data-path %s "
  local first = flags .. "--pretrained-checkpoint %s --save %s --load %s"
  local function refused(reason, more, ...)
    local out = t.path()
    local result = start(1, "finetune", flags .. "--export %s --load %s " .. more, text, out, saves, ...)
    t.equal({ result.code, ms.checkpoint.exists(out) }, { 1, false }, more)
    t.contains(result.stderr, reason)
  end
  run(1, "finetune", first, text, base, saves, saves)
  refused("would not train on this new data", "--epochs 0.001 --data-path %s", other)
  refused("partway through --epochs on different data", "--epochs 1 --data-path %s", other)
  refused("--lora-targets was value, and is now query", "--lora-targets query")
  refused("would not be read", "--pretrained-checkpoint %s", published())
  refused("could never reach its --export", "--exit-interval 5")
end)

t.test("a second run that names the same export is refused at its start", function()
  local out, holder = t.path(), {}
  local lock = require "moonshard.checkpoint.lock"
  lock.acquire(out, holder, (out:gsub("([^/]*)$", ".%1.lock", 1)))
  local result = start(1, "finetune", "--load %s --data-path %s --export %s", published(), support.text_file(), out)
  lock.release(holder)
  t.equal({ result.code, result.stdout }, { 1, "" })
  t.contains(result.stderr, "another job is saving to")
end)

t.test("a run that diverges exports nothing", function()
  local out = t.path()
  local flags = "--load %s --data-path %s --lr 1e30 --train-iters 2 --export %s"
  local result = start(1, "finetune", flags, published(), support.text_file(), out)
  t.equal({ result.code, ms.checkpoint.exists(out) }, { 1, false })
  t.contains(result.stderr, "has diverged")
end)

t.test("a larger tokenizer grows the tables, whose new rows are trained even with LoRA", function()
  local definition = ms.json.read(TOKENIZER)
  table.insert(definition.added_tokens, { id = 341, content = "<done>", special = true, normalized = false })
  local tokenizer = t.file(ms.json.encode(definition), ".json")
  local data = t.file(('{"prompt": "the", "completion": "<done>"}\n'):rep(4), ".jsonl")
  local base, saves, out = published(), t.path(), t.path()
  local flags = "--pretrained-checkpoint %s --tokenizer %s --data-path %s --save %s --load %s --export %s --split 1 "
    .. "--lora-rank 2 --lr 0.05 --train-iters 20 --exit-interval 10"
  t.contains(start(1, "finetune", flags, base, tokenizer, data, saves, saves, out).stderr, "grows from 341 to")
  run(1, "finetune", flags, base, tokenizer, data, saves, saves, out)
  t.equal(ms.json.read(out .. "/config.json").vocab_size, 342)
  local ids = ms.tokenizer.load(out):encode("the<done>", { add_special = true })
  ids.first = #ids
  t.equal(ids[#ids], 341)
  assert(score(out, { ids }) < 0.5)
end)

t.test("the batch script takes 75 for a stop, and any other failure for an error", function()
  local tools = t.path()
  require("moonshard.core").make_folders(tools)
  local shell = require "tests.shell"
  shell.write(tools .. "/srun", '#!/bin/bash\ntrap "exit $CODE" USR1\nkill -USR1 $PPID\nwhile :; do sleep 0.01; done\n')
  shell.write(tools .. "/scontrol", '#!/bin/sh\necho "scontrol $*"\n')
  os.execute(("chmod +x '%s'/*"):format(tools))
  for code, want in pairs { [0] = 0, [75] = 0, [1] = 1 } do
    local env = { PATH = tools .. ":" .. os.getenv "PATH", CODE = code, SLURM_JOB_ID = 7, SLURMD_NODENAME = "node" }
    local result = t.run({ "scripts/train.sbatch", t.path(), "finetune" }, { program = "bash", env = env })
    t.equal({ result.code, result.stdout:find "scontrol requeue 7" ~= nil }, { want, want == 0 }, "code " .. code)
  end
end)

t.test("--finetune with another rank or other targets merges the saved adapters, and starts new ones", function()
  local base, path, save, merged = published(), support.text_file(), t.path(), t.path()
  local flags = "--data-path %s --load %s --train-iters 2 --eval-iters 0 --lora-rank "
  run(1, "finetune", flags .. "4 --lora-targets query value --lr 0.05 --save %s --export %s", path, base, save, merged)
  local want <close> = ms.checkpoint.open(merged)
  for adapters, restarts in pairs {
    ["8 --lora-targets query value"] = true,
    ["4 --lora-targets query"] = true,
    ["4"] = true,
    ["4 --lora-targets value query"] = false,
  } do
    local export = t.path()
    local result = start(1, "finetune", flags .. adapters .. " --finetune --lr 0 --export %s", path, save, export)
    t.equal({ result.code, result.stderr:find "they are merged" ~= nil }, { 0, restarts }, result.stderr)
    local got <close> = ms.checkpoint.open(export)
    for _, name in ipairs(want.names) do
      t.equal(got:read(name), want:read(name), name)
    end
  end
end)

t.test("a save of a script's own model is refused before anything is printed", function()
  local function model(batch)
    return ms.nn.linear("fit", batch.x, 1):mean()
  end
  local trainer <close>, save = ms.Trainer { model = model, optimizer = ms.optim.sgd { lr = 0.1 } }, t.path()
  trainer:step { x = ms.zeros { 1, 2 } }
  trainer:save(save)
  local result = t.run { "run", "generate", "--load", save, "--prompt", "hi" }
  t.equal({ result.code, result.stdout }, { 1, "" })
  t.contains(result.stderr, "does not describe their model", "trainer:load(FOLDER)")
end)

t.test("mistakes are reported before any training", function()
  local base, path = published(), support.text_file()
  for _, case in ipairs {
    { "finetune", "--data-path %s", "give --load a model's folder" },
    { "finetune", "--data-path %s --load %s --lora-alpha 2", "need --lora-rank" },
    { "finetune", "--data-path %s --load %s --export " .. base, base, "empty" },
    { "finetune", "--data-path %s --load %s --export out/ --metrics out/steps.jsonl", "a folder to itself" },
    { "finetune", "--data-path %s --load %s --export " .. path .. "/out", "cannot" },
    { "evaluate", "--data-path %s --load %s --tokenizer tests/tokenizer/fixtures/gpt2.json", "ids differ" },
    { "evaluate", "--data-path %s", "give --load a model's folder" },
    { "evaluate", "--data-path %s --load %s --split 9,1", "unknown option '--split'" },
  } do
    local result = start(1, case[1], case[2], path, base)
    t.equal({ result.code, result.stdout }, { 1, "" })
    t.contains(result.stderr, table.unpack(case, 3))
  end
end)
