-- The guides that start from a published model.
local guide = require "tests.manual.guide"
local models = require "tests.manual.models"
local ms = require "moonshard"
local t = require "tests.support"

local numbers = require("tests.manual.reader").numbers

-- A tiny model with random weights needs a higher rate than a published one.
local RATE = "--lr 1e-2"

local function loss_of(reader, model, text)
  local command = ("moonshard run evaluate --load %s --data-path %s --seq-length 128"):format(model, text)
  return numbers(reader:run(command .. " --eval-iters 2"), "loss ([%d.]+)")[1]
end

local function config(reader, folder)
  return ms.json.read(reader:path(folder .. "/config.json"))
end

guide("docs/finetuning.md", {
  { "> chats.jsonl", "--export tuned", function(reader, data, commands)
    models.chat(reader)
    local flags = { finetune = RATE .. " --train-iters 80", generate = "--greedy --length 40" }
    local output = reader:run(data .. commands, { flags = flags, stdin = "What comes after 7?\n" })
    assert(output:find "\nAye, that be %d+, matey%.\n$", output)
    t.equal(config(reader, "tuned").architectures, { "LlamaForCausalLM" })
  end },
  { "--export writer", function(reader, commands)
    models.gpt2(reader)
    local output = reader:run(commands, { flags = { finetune = RATE } })
    t.contains(output, "ranks: 2", "step 20/20", ", perplexity ")
    assert(loss_of(reader, "writer", "held-out.txt") < loss_of(reader, "openai-community/gpt2", "held-out.txt") - 0.1)
    t.equal(config(reader, "writer").architectures, { "GPT2LMHeadModel" })
  end },
  { "lora = {", function(reader, script)
    reader:save("lora.lua", script .. [[
      local tokens = ms.tensor({ { 1, 2, 3 } }, "int64")
      trainer:step { tokens = tokens, labels = tokens }
      for _, param in ipairs(trainer:params()) do
        if param.trainable and param.name:find "^block1%." then print(param.name, table.concat(param.shape, " ")) end
      end]])
    local width = config(reader, "writer").n_embd
    local layer = ("block1.attn.@.weight.lora_a\t8 %d\nblock1.attn.@.weight.lora_b\t%d 8\n"):format(width, width)
    t.equal(reader:run "moonshard run lora.lua", layer:gsub("@", "query") .. layer:gsub("@", "value"))
  end },
})

guide("docs/own-loss.md", {
  { "local student", "run distil.lua", function(reader, script, commands)
    models.gpt2(reader)
    models.gpt2(reader, "distilbert/distilgpt2")
    reader:save("distil.lua", script)
    assert(reader:run(commands):find "step 100/100 [^\n]* soft %d")
    assert(loss_of(reader, "distilled", "input.txt") < loss_of(reader, "distilbert/distilgpt2", "input.txt") - 0.01)
    t.equal(config(reader, "distilled").n_layer, reader.real and 6 or 1, "the student's layers")
  end },
  { "moonshard run dpo", function(reader, commands)
    models.chat(reader)
    local output = reader:run(commands, { flags = { dpo = RATE } })
    local losses, accuracies = numbers(output, "step +%d+/%d+  loss (%S+)"), numbers(output, "reward_accuracy (%S+)")
    t.close(losses[1], math.log(2), { atol = 1e-4 }) -- the model starts as its reference
    assert(losses[#losses] < losses[1] and accuracies[#accuracies] == 1, output)
    t.equal(config(reader, "terse").architectures, { "LlamaForCausalLM" })
  end },
})

guide("docs/classifying.md", {
  { "> reviews.csv", "run classify", function(reader, data, commands)
    models.encoder(reader, data .. commands)
    local output = reader:run(data .. commands, { flags = { classify = "--lr 3e-3" } })
    t.equal(ms.json.decode(output:match "([^\n]*)\n$").prediction, "negative")
    local predictions = {}
    for line in reader:read("labelled.jsonl"):gmatch "[^\n]+" do
      local record = ms.json.decode(line)
      predictions[record.text] = record.prediction
    end
    t.equal(predictions, { ["What a charming cast."] = "positive", ["What a tedious story."] = "negative" })
    t.equal(config(reader, "classifier").id2label, { ["0"] = "negative", ["1"] = "positive" })
  end },
})
