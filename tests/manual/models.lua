-- Tiny models with random weights, under the names of those that the guides download.
local ms = require "moonshard"
local t = require "tests.support"

local TOKENIZER = "tests/tokenizer/fixtures/gpt2.json"
local CHATML = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
  .. "{% if add_generation_prompt %}<|assistant|>{% endif %}"

local function sized(vocabulary, layers)
  return { vocabulary = vocabulary, layers = layers, heads = 2, width = 32, hidden = 64, context = 128 }
end

local models = {}

---@param reader tests.Reader
---@param name? string
function models.gpt2(reader, name)
  local sizes = sized(ms.tokenizer.load(TOKENIZER).size, name and 1 or 2)
  reader:publish(name or "openai-community/gpt2", ms.models.gpt(sizes), { ["tokenizer.json"] = TOKENIZER })
end

---@param reader tests.Reader
function models.chat(reader)
  local settings = t.file(ms.json.encode { eos_token = "<|endoftext|>", chat_template = CHATML })
  local model = ms.models.llama(sized(ms.tokenizer.load(TOKENIZER).size, 1))
  local files = { ["tokenizer.json"] = TOKENIZER, ["tokenizer_config.json"] = settings }
  reader:publish("HuggingFaceTB/SmolLM2-135M-Instruct", model, files)
end

---@param reader tests.Reader
---@param text string whose words make the vocabulary
function models.encoder(reader, text)
  local words, seen = { "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "." }, {}
  for word in text:lower():gmatch "%a+" do
    if not seen[word] then
      words[#words + 1], seen[word] = word, true
    end
  end
  local files = { ["vocab.txt"] = t.file(table.concat(words, "\n") .. "\n") }
  reader:publish("distilbert/distilbert-base-uncased", ms.models.bert(sized(#words, 1)), files)
end

return models
