-- A small GPT to save and load, and ways to look at all of a Trainer and to harm its files.
local ms = require "moonshard"
local core = require "moonshard.core"
local t = require "tests.support"

local support = {}

-- The same new path on every rank.
function support.folder()
  return core.gather_strings(t.path " résumé", "naming a folder")[1]
end

local GPT = { family = "gpt", layers = 2, heads = 6, width = 12, context = 5, vocabulary = 19 }
GPT.dropout, GPT.bias = 0.1, false

function support.model(changes)
  local config = {}
  for _, given in ipairs { GPT, changes or {} } do
    for key, value in pairs(given) do
      config[key] = value
    end
  end
  return ms.models.build(config)
end

function support.trainer(options)
  options = options or {}
  options.model = options.model or support.model()
  options.optimizer = options.optimizer or ms.optim.lamb { lr = 1e-2, clip = 1 }
  options.micro_batch_size = 2
  return ms.Trainer(options)
end

function support.batch(step)
  local tokens, labels = {}, {}
  for row = 1, 6 do
    tokens[row], labels[row] = {}, {}
    for i = 1, 5 do
      tokens[row][i], labels[row][i] = (step * 7 + row * i) % 19, (step * 7 + row * (i + 1)) % 19
    end
  end
  return { tokens = ms.tensor(tokens, "int64"), labels = ms.tensor(labels, "int64") }
end

-- Trains up to a step, and gives what each step reported.
function support.train(trainer, last)
  local results = {}
  while trainer.steps < last do
    local result = trainer:step(support.batch(trainer.steps))
    results[trainer.steps] = { result.loss, result.grad_norm, result.lr, result.loss_scale, result.skipped }
  end
  return results
end

-- Every master and moment, as bytes.
function support.state(trainer)
  local state, optimizer = { steps = trainer.steps, samples = trainer.samples }, trainer.optimizer
  for _, param in ipairs(trainer:params()) do
    local name = param.name
    state[name] = { trainer:param(name):bytes() }
    for which = 1, optimizer and optimizer:has(name) and optimizer:layout().moments or 0 do
      state[name][which + 1] = optimizer:moment(name, which):bytes()
    end
  end
  return state
end

-- Runs `body` on rank 0 while the others wait.
function support.once(body, ...)
  ms.barrier()
  if ms.rank() == 0 then
    body(...)
  end
  ms.barrier()
end

-- Byte `at` counts from 1, or from -1 at the end.
function support.flip(path, at, bits)
  local text = t.read(path)
  at = at < 0 and #text + 1 + at or at
  local file <close> = assert(io.open(path, "r+b"))
  file:seek("set", at - 1)
  file:write(string.char(text:byte(at) ~ (bits or 1)))
end

-- The notices that `body` gives, on every rank.
function support.notices(body)
  local lines, notice, public = {}, core.notice, ms.notice
  function core.notice(text)
    lines[#lines + 1] = text
  end
  rawset(ms, "notice", core.notice)
  local done, failure = pcall(body)
  core.notice = notice
  rawset(ms, "notice", public)
  assert(done, failure)
  return table.concat(lines, "\n")
end

return support
