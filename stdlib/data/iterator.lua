-- Any Lua iterator as a dataset. It is wound forward to the sample that is asked for, and started again to go back,
-- which is all that resuming takes.
local ms = require "moonshard.base"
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
      check.fail("%s: the iterator is used up; for another pass, give a function that returns a fresh iterator", WHAT)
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

---@class ms.data.Reader
---@field next_item fun(): table
---@field reached integer the samples that it has read
---@field first? integer it holds the items from this sample on, since the same ones may be asked for again
---@field held { batch: ms.data.Batch, first: integer, ending: integer }[]

---Makes a reader hold the samples from `first` up to `ending`, and none before.
---@param reader ms.data.Reader
---@param first integer
---@param ending integer
---@param options table
local function advance(reader, first, ending, options)
  local held = {}
  for _, item in ipairs(reader.held) do
    held[#held + 1] = item.ending > first and item or nil
  end
  while reader.reached < ending do
    local item, at = reader.next_item(), reader.reached
    if options.batches or at >= first then
      local batch, rows = as_batch(item, options)
      reader.reached = at + rows
      held[#held + 1] = at + rows > first and { batch = batch, first = at, ending = at + rows } or nil
    else
      reader.reached = at + 1
    end
  end
  reader.first, reader.held = first, held
end

---A dataset of an iterator's items, each a table of feeds. Every rank runs it, and it must give them all the same.
---@param source fun(pass: integer): ... gives a pass's iterator, as a generic `for` takes it; or is an iterator itself
---@param given? { count?: integer, batches?: boolean, dtypes?: table<string, string> } items are samples, or batches
---@return ms.data.Samples
return function(source, given)
  check.argument(WHAT, "the source", source, "function")
  local options = check.options(WHAT, given, OPTIONS)
  local start, reader = starter(source), nil

  local samples = dataset.new(options.count, function(first, size)
    local r = reader and reader.first <= first and reader or { next_item = passes(start), reached = 0, held = {} }
    reader = nil -- if the iterator fails part way, the next call starts it again
    advance(r, first, first + size, options)
    reader = r
    local pieces = {}
    for _, item in ipairs(r.held) do
      local from, to = math.max(first, item.first), math.min(first + size, item.ending)
      pieces[#pieces + 1] = from < to and dataset.rows(item.batch, from - item.first + 1, to - item.first) or nil
    end
    return dataset.stack(WHAT, pieces)
  end, true)

  return setmetatable(samples, {
    __index = function(_, key)
      if key == "count" then
        check.fail("%s: the number of samples is needed here, such as for validation; give the option count", WHAT)
      end
    end,
  })
end
