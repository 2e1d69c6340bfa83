-- A key-value cache: what layers saw at earlier positions, kept where they run from one `predict` to the next. It has a
-- carried state of its own too.
local Carried = require "moonshard.engine.carried"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local creation = require "moonshard.creation"
local functions = require "moonshard.functions"
local parameters = require "moonshard.parameters"

---@class ms.History
---@field capacity integer positions
---@field carried ms.Carried whose scope holds the keys and values too
---@field package owner ms.Trainer
---@field package rows? string how its first batch was shared among the ranks
local History = { __name = "ms.History" }
History.__index = History

---@param trainer ms.Trainer
---@param capacity integer
---@return ms.History
function History.new(trainer, capacity)
  capacity = check.argument("cache", "the capacity", capacity, { "integer", min = 1, max = 1 << 24 })
  local carried = Carried.new(trainer.scope, trainer.mesh)
  return setmetatable({ capacity = capacity, carried = carried, owner = trainer }, History)
end

---Frees its memory.
function History:close()
  self.carried:close()
end
History.__close = History.close

---Makes a batch read and write a cache.
---@param cache ms.History
---@param trainer ms.Trainer
---@param batch ms.Batch
function History.attach(cache, trainer, batch)
  local rows = table.concat(batch.first_row or {}, " ")
  if getmetatable(cache) ~= History or cache.owner ~= trainer then
    check.fail "predict: the cache must come from this Trainer, as in trainer:cache(1024)"
  elseif (cache.rows or rows) ~= rows then
    check.fail "predict: this batch's rows differ from those the cache began with; make a cache for each batch"
  end
  cache.rows = rows
  batch.capacity = cache.capacity
  batch.key = ("%s cache %d"):format(batch.key, cache.capacity)
end

---Writes `x` into the running `predict`'s cache at its positions, and gives all that is there under this name.
---Positions that were never written hold zeros.
---@param name string in the present name scope
---@param x ms.Variable [batch, length, width]
---@param positions ms.Variable [batch, length], from 0, distinct in each row and below the capacity
---@param given? { unit: integer? } with a unit, such as a head's size, the width is split over tp
---@return ms.Variable all [batch, capacity, width]
function History.remember(name, x, positions, given)
  building.check_name("remember", name)
  local unit = check.options("remember", given, { unit = { "integer", min = 1 } }).unit
  local graph = building.frame.model
  name = building.scoped_name(name) .. "@cache"
  if not (graph and graph.capacity) then
    check.fail "remember: there is no cache; call this in a model, and only if ms.is_caching()"
  elseif not check.is_variable(positions) then
    check.fail "with a cache, attention needs each token's position; feed `positions`, and pass them on"
  elseif x.ndim ~= 3 or positions.ndim ~= 2 or positions.shape[1] ~= x.shape[1] or positions.shape[2] ~= x.shape[2] then
    local message = "remember: x is %s and positions %s; give [batch, length, width] and [batch, length]"
    check.fail(message, check.shape_text(x.shape), check.shape_text(positions.shape))
  elseif graph.stored[name] then
    check.fail("remember: '%s' is in the cache already; a layer that runs twice cannot use one", name)
  end
  ---@cast graph ms.Graph
  local rows, length, width = table.unpack(x.shape)
  local block, capacity = graph.program.block, graph.capacity
  local all = block:create_var { name = name, shape = { rows, capacity, width }, dtype = x.dtype, persistable = true }
  all.batched, all.stop_gradient, graph.stored[name] = true, true, true
  local spec = { name = name, shape = all.shape, dtype = x.dtype, layer = #graph.program.marks }
  if unit then
    spec.split, spec.parts = 3, width // unit
    core.split_variable(all, "tp", spec.split, spec.parts)
  else -- every tp rank keeps all of it
    x = parameters.place(x, { tp = "replicated" }) --[[@as ms.Variable]]
  end
  table.insert(graph.cached, spec)

  -- Looked up rather than compared, so that a position beyond the capacity is an error. It gives 0, and hits no slot.
  local slots = creation.arange(capacity, { start = 1, dtype = "float32" }):reshape { capacity, 1 }
  local hit = slots:eq(functions.embedding(slots, positions):reshape { rows, 1, length }) -- [batch, capacity, length]
  if length > 1 then
    x, hit = functions.matmul(hit:cast(x.dtype), x), hit:cast("float32"):max(3, { keepdim = true }):gt(0)
  end
  block:append_op { type = "where", inputs = { condition = hit, x = x, y = all }, outputs = { out = all } }
  return all
end

return History
