-- The Trainer behind fixtures/format-1. That folder stays as it is for good: a new format gets a fixture of its own.
-- It was made by `moonshard run -n 4 tests/checkpoint/format_1.lua FOLDER`, and read by format_oracle.py.
local ms = require "moonshard"

local fixture = { SEED = 5 }

local function model(batch)
  local hidden = ms.gelu(ms.nn.column_linear("up", batch.x, 7))
  return ms.mse_loss(ms.nn.row_linear("down", hidden, 2), batch.y)
end

function fixture.trainer(files)
  local optimizer = ms.optim.DistributedFusedLamb { learning_rate = 0.01, alignment = 2 } -- so that shards cut tensors
  return ms.Trainer { model = model, optimizer = optimizer, dtype = "bfloat16", files = files }
end

function fixture.batch()
  return { x = ms.randn({ 4, 3 }, { seed = 1 }), y = ms.randn({ 4, 2 }, { seed = 2 }) }
end

function fixture.extra()
  return { epoch = 2, best = math.huge, seen = { [7] = "\xFF" }, counts = ms.tensor({ 4, 5 }, "int64") }
end

if arg and arg[0]:find "format_1%.lua$" then
  ms.init { tp = 2, seed = fixture.SEED }
  local vocabulary = os.tmpname()
  assert(io.open(vocabulary, "w")):write("moon\nshard\n"):close()
  local trainer = fixture.trainer { ["vocab.txt"] = vocabulary }
  for _ = 1, 3 do
    trainer:step(fixture.batch())
  end
  trainer:set { lr = 0.02 }
  trainer:save(arg[1], { extra = fixture.extra() })
  os.remove(vocabulary)
end

return fixture
