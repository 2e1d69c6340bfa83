-- Any Lua iterator as a dataset. It is wound forward to the sample that is asked for, and started again to go back,
-- which is all that resuming takes.
local ms = require "moonshard"
local check = require "moonshard.check"
local dataset = require "moonshard.data.dataset"
local sorted = require "moonshard.sorted"

local WHAT = "data.iterator"
local OPTIONS = { count = { "integer", min = 1 }, batches = { "boolean", false }, dtypes = { "table", {} } }

---@param ... any what an iterator gave
---@return table item the first table among them, so that ipairs serves
local function item_of(...)
  for i = 1, select("#", ...) do
    if type((select(i, ...))) == "table" then
      return (select(i, ...))
    end
  end
  error(check.fail("%s: an item must be a table of feeds such as { x = tensor }, not %s", WHAT, check.describe((...))))
end

---@param item table
---@param options table
---@return ms.data.Batch batch
---@return integer rows
local function as_batch(item, options)
  local batch, rows = {}, nil
  for name, value in sorted.pairs(item) do
    check.argument(WHAT, "each feed's name", name, "string")
    check.argument(WHAT, ("the feed '%s'"):format(name), value, "tensor|table|number|boolean")
    local tensor = ms.tensor(value, options.dtypes[name])
    batch[name] = options.batches and tensor or tensor:reshape { 1, table.unpack(tensor.shape) }
    rows = rows or batch[name].shape[1]
    if not rows or batch[name].shape[1] ~= rows then
      local message = "%s: the feed '%s' has the shape %s, but each feed of a batch needs the same number of rows"
      check.fail(message, WHAT, name, check.shape_text(tensor.shape))
    end
  end
  if not rows then
    check.fail("%s: an item has no feeds; give a table such as { x = tensor }", WHAT)
  end
  return batch, rows --[[@as integer]]
end

---A source may be an iterator itself, which shows when its first call gives an item. It can then make only one pass.
---@param source function
---@return fun(pass: integer): ... start
local function starter(source)
  local spent = false
  return function(pass)
    if spent then
      check.fail("%s: an iterator cannot start again; give a function that returns a fresh one at each call", WHAT)
    end
    local results = table.pack(source(pass))
    if type(results[1]) == "function" then
      return table.unpack(results, 1, results.n)
    end
    spent = true
    return coroutine.wrap(function()
      while results[1] ~= nil do
        coroutine.yield(table.unpack(results, 1, results.n))
        results = table.pack(source())
      end
    end)
  end
end

---The items of one pass after another.
---@param start fun(pass: integer): ...
---@return fun(): table
local function passes(start)
  local pass, items = 0, 0
  local iterator, state, control, closing
  local function took(...)
    control = ...
    return control ~= nil and item_of(...) or nil
  end
  return function()
    while true do
      if not iterator then
        pass, items = pass + 1, 0
        iterator, state, control, closing = start(pass)
      end
      local item = took(iterator(state, control))
      if item then
        items = items + 1
        return item
      end
      local _ <close> = closing
      if items == 0 then
        check.fail("%s: pass %d has no items; the source must return a fresh iterator at each call", WHAT, pass)
      end
      iterator = nil
    end
  end
end

---A dataset of an iterator's items, each a table of feeds. Every rank runs it, and it must give them all the same.
---@param source fun(pass: integer): ... gives a pass's iterator, as a generic `for` takes it; or is an iterator itself
---@param given? { count?: integer, batches?: boolean, dtypes?: table<string, string> } items are samples, or batches
---@return ms.data.Samples
return function(source, given)
  check.argument(WHAT, "the source", source, "function")
  local options = check.options(WHAT, given, OPTIONS)
  source = starter(source)
  local next_item, start, held = passes(source), 0, {} -- held: the items since sample `start`, to be given again

  local samples = dataset.new(options.count, function(first, size)
    if first < start then
      next_item, start, held = passes(source), 0, {}
    end
    local pieces, kept, at, kept_start = {}, {}, start, nil
    local old, taken = held, 0
    start = math.maxinteger -- if the iterator fails part way, the next call starts it again
    while at < first + size do
      taken = taken + 1
      local item = old[taken]
      if not item then
        local feeds = next_item()
        item = (options.batches or at >= first) and { as_batch(feeds, options) } or { nil, 1 }
      end
      local batch, rows = item[1], item[2]
      if at + rows > first then
        kept_start, kept[#kept + 1] = kept_start or at, item
        pieces[#pieces + 1] = dataset.rows(batch, math.max(first - at, 0) + 1, math.min(first + size - at, rows))
      end
      at = at + rows
    end
    start, held = kept_start, table.move(old, taken + 1, #old, #kept + 1, kept)
    return dataset.stack(WHAT, pieces)
  end)

  return setmetatable(samples, {
    __index = function(_, key)
      if key == "count" then
        check.fail("%s: the number of samples is needed here, as for a validation; give the option count", WHAT)
      end
    end,
  })
end
