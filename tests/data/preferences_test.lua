-- Records with a chosen and a rejected answer, as strings.
local ms = require "moonshard"
local support = require "tests.data.support"
local t = require "tests.support"
local data, training, jsonl = ms.data, ms.training, support.jsonl

local function shown(tokens, labels)
  local text = string.char(tokens[1])
  for i, label in ipairs(labels) do
    if label >= 0 then
      text = text .. ((labels[i - 1] or -1) < 0 and "|" or "") .. string.char(label)
    elseif (tokens[i + 1] or 0) > 0 then
      text = text .. string.char(tokens[i + 1])
    end
  end
  return text
end

-- Each answer after its prompt, with a bar where the scored part starts.
local function answers(text, options)
  local corpus = data.open(t.file(text), { cache = t.path(), eod = 36 })
  local dataset, list = data.samples(corpus, options or { length = 30, shuffle = false }), {}
  local batch = dataset:batch(0, dataset.count)
  for row = 1, dataset.count do
    for _, side in ipairs { "chosen_", "rejected_" } do
      list[#list + 1] = shown(batch[side .. "tokens"]:totable()[row], batch[side .. "labels"]:totable()[row])
    end
  end
  return list
end

t.test("both answers of a preference follow its prompt, or their common start", function()
  t.equal(answers(jsonl { { prompt = "Q:", chosen = "ab", rejected = "acd$" } }), { "Q:|ab$", "Q:|acd$" })
  t.equal(answers "System;Question;Chosen;Rejected\ns;q;a;b\n", { "s\n\nq|a$", "s\n\nq|b$" })
  t.equal(
    answers(jsonl { { chosen = "It is blue", rejected = "It is red" }, { chosen = "café", rejected = "cafè" } }),
    { "It is| blue$", "It is| red$", "caf|é$", "caf|è$" }
  )
end)

t.test("a preference is as long as its longer answer", function()
  local text =
    jsonl { { prompt = "p", chosen = "a", rejected = "bcdef" }, { prompt = "q", chosen = "ab", rejected = "c" } }
  t.equal(answers(text, { length = 3, shuffle = false }), { "q|ab$", "q|c$" })
  t.equal(answers(text, { length = 3, shuffle = false, long_pairs = "cut" }), { "p|a$", "p|bcd", "q|ab$", "q|c$" })
  t.fails(function()
    answers(text, { length = 9, pack = true })
  end, "cannot be packed")
  t.fails(function()
    answers(text .. jsonl { { prompt = "r", chosen = "a" } })
  end, ":3: there is no key 'rejected'")
end)

t.test("a script gets preferences only if it asks for them", function()
  local function datasets(record, options)
    local words = { "--data-path", t.file(jsonl { record }), "--split", "1", "--data-cache-path", t.path() }
    return training.datasets(training.parse(words), options)
  end
  local preference = { prompt = "p", chosen = "ab", rejected = "c" }
  local batch = datasets(preference, { preferences = true }).train:batch(0, 1)
  t.equal({ batch.chosen_labels:totable(), batch.rejected_labels:totable() }, { { { 97, 98 } }, { { 99, -100 } } })
  t.fails(function()
    datasets(preference)
  end, "holds preference pairs; train on them with the script dpo")
  t.fails(function()
    datasets({ prompt = "p", completion = "a" }, { preferences = true })
  end, "holds pairs", "the script finetune")
end)
