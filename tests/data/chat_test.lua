-- Records that go through a chat template: their shapes, and which of their tokens are scored.
local ms = require "moonshard"
local core = require "moonshard.core"
local models = require "tests.models.support"
local support = require "tests.data.support"
local t = require "tests.support"
local data, training, jsonl = ms.data, ms.training, support.jsonl

local END = "<|endoftext|>"
local TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{% for m in messages %}"
  .. "{% if m.content == 'no' %}{{ raise_exception('Not so') }}{% endif %}{{ m.role[0] }}:\n{{ m.content }}"
  .. "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}" .. END .. ";"
  .. "{% endfor %}{% if add_generation_prompt %}a:\n{% endif %}"

local HOME = support.folder {
  ["tokenizer.json"] = core.read_file(support.TOKENIZERS .. "gpt2.json"),
  ["chat_template.jinja"] = TEMPLATE,
}
local coder = ms.tokenizer.load(HOME)

local function turn(role, content)
  return { role = role, content = content }
end

-- A row's text up to its last label, with what is scored in brackets, and $ for the end of a turn.
local function shown(tokens, labels)
  local text, unscored = "", coder:decode { tokens[1] }
  for i, label in ipairs(labels) do
    if label >= 0 then
      text, unscored = text .. unscored .. "<" .. coder:decode { label } .. ">", ""
    elseif tokens[i + 1] then
      unscored = unscored .. coder:decode { tokens[i + 1] }
    end
  end
  return (text:gsub("<|endoftext|>", "$"):gsub("><", ""):gsub(":\n", ":"))
end

local function read(text, options)
  options = options or {}
  options.tokenizer, options.cache = coder, t.path()
  local corpus = data.open(t.file(text), options)
  local dataset, rows = data.samples(corpus, { length = 150, shuffle = false }), {}
  local batch = dataset:batch(0, dataset.count)
  for row = 1, dataset.count do
    for _, side in ipairs(batch.tokens and { "" } or { "chosen_", "rejected_" }) do
      rows[#rows + 1] = shown(batch[side .. "tokens"]:totable()[row], batch[side .. "labels"]:totable()[row])
    end
  end
  return rows
end

local SYSTEM, Q1, A1 = turn("system", "be"), turn("user", "q1"), turn("assistant", "a1")
local Q2, A2 = turn("user", "q2"), turn("assistant", "a2")
local CHAT = { SYSTEM, Q1, A1, Q2, A2 }

t.test("a conversation scores the assistant's turns, in any of its spellings", function()
  local shared = {}
  for i, message in ipairs { Q1, A1, Q2, A2, Q1 } do
    shared[i] = { from = message.role == "user" and "human" or "gpt", value = message.content }
  end
  local parts = turn("User ", { { type = "text", text = "q" }, { type = "text", text = "1" } })
  local nulls = { role = "assistant", content = "a1", tool_calls = ms.json.null }
  for name, text in pairs {
    messages = jsonl { { messages = CHAT, prompt = "q1" } },
    ShareGPT = ms.json.encode({ { Conversations = shared, system = "be" } }, { indent = 2 }),
    ["parts and nulls"] = jsonl { { messages = { SYSTEM, parts, nulls, Q2, A2 }, tools = ms.json.null } },
    CSV = ('id,messages\n1,"%s"\n'):format(ms.json.encode(CHAT):gsub('"', '""')),
  } do
    t.equal(read(text), { "s:be$;u:q1$;a:<a1$>;u:q2$;a:<a2$>" }, name)
  end
  t.equal(read(jsonl { { talk = { Q1, A1 } } }, { key = "talk" }), { "u:q1$;a:<a1$>" })
end)

t.test("earlier answers in a prompt, and those of weight 0, are not scored", function()
  for name, record in pairs {
    pair = { prompt = { SYSTEM, Q1, A1, Q2 }, completion = { A2 } },
    ["a string after messages"] = { prompt = { SYSTEM, Q1, A1, Q2 }, completion = "a2" },
    Alpaca = { system = "be", history = { { "q1", "a1" } }, instruction = "q2", input = "", output = "a2" },
    weight = { messages = { SYSTEM, Q1, { role = "assistant", content = "a1", weight = 0 }, Q2, A2 } },
  } do
    t.equal(read(jsonl { record }), { "s:be$;u:q1$;a:a1$;u:q2$;a:<a2$>" }, name)
  end
end)

t.test("tools and their calls keep the order of their keys, and a record sets the template's variables", function()
  local line = '{"tools": %s, "chat_template_kwargs": {"mood": "!"}, "messages": [{"role": "user", "content": "q"}, '
    .. '{"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": %s}}]}, '
    .. '{"role": "tool", "content": "7"}, {"role": "assistant", "content": "a"}]}\n'
  local tools, arguments = '[{"z": 1, "b": 2}]', '{"y": 1, "x": 2}'
  local expected = ("%s!u:q$;a:<%s$>;t:7$;a:<a$>"):format(tools, arguments)
  local text = line:format(tools, arguments) .. line:format(ms.json.encode(tools), ms.json.encode(arguments))
  t.equal(read(text), { expected, expected })
  for word, cause in pairs { tools = "ignores 'tools'", tool_calls = "ignores 'tool_calls'" } do
    local ignorant = coder:with_chat_template(t.file((TEMPLATE:gsub(word, "other"))))
    t.fails(function()
      data.open(t.file(text), { tokenizer = ignorant, cache = t.path() })
    end, cause)
  end
end)

t.test("Alpaca's strings are turns, and a prompt with its completion stays as it is", function()
  local alpaca = jsonl { { instruction = "q", input = "i", output = "a" } }
  local pair = jsonl { { prompt = "q", completion = " a" } }
  t.equal(read(alpaca), { "u:q\n\ni$;a:<a$>" })
  t.equal(read(alpaca, { pair_format = "plain" }), { "q\n\ni<a$>" })
  t.equal(read(alpaca, { pair_keys = { "instruction", "output" } }), { "q\n\ni<a$>" })
  t.fails(function()
    read(alpaca .. jsonl { { instruction = "", output = "a" } })
  end, ":2: the prompt is empty")
  t.equal(read(pair), { "q< a$>" })
  t.equal(read((pair:gsub(" a", "a")), { pair_format = "chat" }), { "u:q$;a:<a$>" })
end)

t.test("a preference of messages has a prompt, or a common start", function()
  local other = turn("assistant", "b")
  for name, record in pairs {
    explicit = { prompt = { Q1 }, chosen = { A1 }, rejected = { other } },
    implicit = { chosen = { Q1, A1 }, rejected = { Q1, other } },
    both = { prompt = "q1", chosen = { Q1, A1 }, rejected = { Q1, other }, messages = { Q1, A1 } },
    ShareGPT = { conversations = { Q1 }, chosen = { from = "gpt", value = "a1" }, rejected = other },
    strings = { question = "q1", chosen = "a1", rejected = "b" },
  } do
    t.equal(read(jsonl { record }), { "u:q1$;a:<a1$;>", "u:q1$;a:<b$;>" }, name)
  end
end)

t.test("a bad conversation is named with its line, or skipped on request", function()
  local good = { messages = { Q1, A1 } }
  for cause, record in pairs {
    ["'messages' has no assistant message"] = { messages = { Q1 } },
    ["message 2 of 'messages' has the role 'robot'"] = { messages = { Q1, turn("robot", "a") } },
    ["message 1 of 'messages' has no 'content'"] = { messages = { { role = "user" }, A1 } },
    ["item 1 in the content of message 1"] = { messages = { turn("user", { { type = "image" } }), A1 } },
    ["'messages' is plain text"] = { messages = "Hello" },
    ["there is no key 'messages'"] = { text = "a" },
  } do
    t.fails(function()
      read(jsonl { good, record })
    end, ":2: " .. cause)
  end
  local text = jsonl { good, { messages = { turn("user", "no"), A1 } }, good }
  t.fails(function()
    read(text)
  end, ":2: ", "Not so", "--skip-bad-records")
  t.equal(#read(text, { skip_bad_records = 1 }), 2)
end)

t.test("another template gives other tokens from the same cache, and another fingerprint", function()
  local path, cache = t.file(jsonl { { messages = { Q1, A1 } } }), t.path()
  local function tokens(...)
    local words = { "--tokenizer", HOME, "--data-path", path, "--data-cache-path", cache, "--split", "1", ... }
    local args = training.parse(words)
    local batch = training.datasets(args).train:batch(0, 1)
    return shown(batch.tokens:totable()[1], batch.labels:totable()[1]), args.fingerprints.train
  end
  local own, first = tokens()
  local named, second = tokens("--chat-template", t.file((TEMPLATE:gsub(";", "!"))))
  t.equal({ own, named }, { "u:q1$;a:<a1$>", "u:q1$!a:<a1$>" })
  assert(first ~= second)
end)

t.test("conversations are trained for a few passes, unless a flag gives the duration", function()
  local function steps(count, flags)
    local path = t.file(jsonl({ { messages = { Q1, A1 } } }):rep(count))
    local words = { "--tokenizer", HOME, "--data-path", path, "--data-cache-path", t.path(), "--split", "1" }
    local args = training.parse(support.joined(words, models.words(flags or "")))
    training.datasets(args)
    return training.count_steps(training.plan(args))
  end
  t.equal({ steps(160), steps(48), steps(8), steps(8, "--train-iters 7") }, { 60, 30, 10, 7 })
end)
