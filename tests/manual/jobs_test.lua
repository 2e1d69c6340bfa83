-- The guides to clusters and to the prompt. Slurm and ssh are those of standins.sh.
local guide = require "tests.manual.guide"
local models = require "tests.manual.models"
local ms = require "moonshard"
local t = require "tests.support"

local numbers = require("tests.manual.reader").numbers

local SMALL = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 16 --global-batch-size 4 "
  .. "--lr 1e-2 --lr-warmup-iters 1 --train-iters 10 --eval-iters 0 --sample-length 0"
local SMALL_JOB = { flags = { pretrain_gpt = SMALL } }

guide("docs/clusters.md", {
  { "moonshard tokenize", function(reader, commands)
    models.gpt2(reader)
    reader:run(commands)
    local tokens = #reader:read "web_text_document.bin" // 2
    assert(tokens > #reader:read "corpus/manual.txt" / 5, tokens)
  end },
  { "moonshard plan", function(reader, commands)
    t.contains(reader:run(commands, { flags = { plan = "--num-layers 1" } }), "16 ranks on h100", "layouts that fit")
  end },
  { "moonshard doctor", function(reader, commands)
    reader.shortens = true -- the job is for 16 GPUs
    t.contains(reader:run(commands, SMALL_JOB), "all-reduce", "the layout agrees with one rank")
  end },
  { "sbatch", function(reader, command)
    t.contains(reader:run(command, SMALL_JOB), "tp 2", "moonshard attach", "saved step 10 to 'runs/gpt/checkpoint")
    local losses = numbers(reader:read "runs/gpt/metrics.jsonl", '"loss": ([%d.]+)')
    assert(#losses == 10 and losses[10] < losses[1])
    t.contains(reader:run "ls runs/gpt/tensorboard", "tfevents")
  end },
  { "--hosts a:4,b:4", function(reader, command)
    reader.env.MOONSHARD_MPIRUN = "srun" -- mpirun would look for those hosts
    t.contains(reader:run(command, SMALL_JOB), "ranks: 8 (tp 2 x dp 4)", "saved step 10 to 'run/")
    reader.env.MOONSHARD_MPIRUN = nil
  end },
  { "moonshard convert", function(reader, commands)
    assert(reader:run(commands):find "\nOnce upon a time.")
    t.equal(ms.json.read(reader:path "gpt-hf/config.json").architectures, { "GPT2LMHeadModel" })
  end },
})

-- What is typed at the shell, what is typed at the prompt, and what the prompt answers.
local function parts_of(transcript)
  local commands, entries, answers = {}, {}, {}
  for line in transcript:gmatch "[^\n]*\n" do
    local command, entry = line:match "^%$ (.*)", line:match "^[step %d]*>>? (.*)"
    table.insert(command and commands or entry and entries or answers, command or entry or line)
  end
  return table.concat(commands), table.concat(entries), table.concat(answers)
end

-- For commands that start a job in the background. A person lets it get ready, and it must not outlive a failure.
local function with_job(commands, is_ready)
  local start, rest = commands:match "(.-&\n)(.*)"
  local script = "trap 'kill $! 2>/dev/null || :' EXIT\n%suntil %s; do kill -0 $!; sleep 0.1; done\n%s"
  return script:format(start, is_ready, rest) .. "wait $! || [ $? = 143 ]\n" -- SIGTERM
end

guide("docs/repl.md", {
  { "> ms.world_size()", "> ms.init", "> trainer:set_model", function(reader, ...)
    local _, entries, answers = parts_of(table.concat { ... })
    t.equal(reader:run("moonshard repl -n 4", { stdin = entries }), answers)
  end },
  { "$ moonshard attach", function(reader, transcript)
    local commands, entries = parts_of(transcript)
    local options = { flags = { run = "--num-layers 1 --seq-length 8" }, stdin = entries }
    local output = reader:run(with_job(commands, "grep -q ^step job.log"), options)
    assert(numbers("\n" .. output, "\n(%d[%d.e-]*)\n")[1] > 0, output)
    local steps = numbers(reader:read "job.log", "%[step (%d+)%] > ")
    t.equal(steps, { steps[1], steps[1], steps[1], steps[1] + 20 })
  end },
  { "ssh -t", function(reader, commands)
    local options = { stdin = "ms.world_size() * 21\nos.exit(0)\n" }
    t.contains(reader:run(with_job(commands, "[ -S /tmp/$USER.sock ]"), options), "42\n")
  end },
})
