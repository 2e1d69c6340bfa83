-- Packs whole records into rows. Each window of records is packed by itself, so that any row can be found again from
-- its number, with only a count kept for each window.
local count_up_to = require("moonshard.data.lists").count_up_to
local random = require "moonshard.data.random"

local WINDOW = 1024 -- records

---Best fit, from the longest on: each goes to the row with the least room that holds it.
---@param items integer[] at most WINDOW
---@param size_of fun(item: integer): integer
---@param room integer of a row
---@return integer[][] rows of items
local function best_fit(items, size_of, room)
  -- A size and a place share one integer, so that every tie has one outcome.
  local by_size, open, rows = {}, {}, {}
  for i, item in ipairs(items) do
    by_size[i] = size_of(item) * WINDOW + WINDOW - i
  end
  table.sort(by_size)
  for i = #by_size, 1, -1 do
    local size, item = by_size[i] // WINDOW, items[WINDOW - by_size[i] % WINDOW]
    local best = table.remove(open, count_up_to(open, size * WINDOW - 1) + 1) or room * WINDOW + #rows
    local row, rest = best % WINDOW + 1, best - size * WINDOW
    rows[row] = rows[row] or {}
    table.insert(rows[row], item)
    table.insert(open, count_up_to(open, rest) + 1, rest)
  end
  return rows
end

---Windows are drawn from all the records, by the seed. Every pass has the same rows, each window's in another order.
---@param count integer of records
---@param size_of fun(record: integer): integer at most `room`; records count from 0
---@param room integer
---@param options { seed: integer, shuffle: boolean }
---@return integer rows in a pass
---@return fun(index: integer): integer[] records_of a row
return function(count, size_of, room, options)
  local permute, key = random.permutation(count), random.hash(~options.seed, 0)
  local held, held_rows
  local function rows_of(window)
    if window ~= held then
      local records = {}
      for place = (window - 1) * WINDOW, math.min(window * WINDOW, count) - 1 do
        records[#records + 1] = options.shuffle and permute(key, place) or place
      end
      held_rows, held = best_fit(records, size_of, room), window
    end
    return held_rows
  end

  local endings, total = {}, 0
  for window = 1, (count + WINDOW - 1) // WINDOW do
    total = total + #rows_of(window)
    endings[window] = total
  end
  return total, function(index)
    local pass, position = index // total, index % total
    local window = count_up_to(endings, position) + 1
    local rows, place = rows_of(window), position - (endings[window - 1] or 0)
    if options.shuffle then
      place = random.permutation(#rows)(random.hash(random.hash(options.seed, pass), window), place)
    end
    return rows[place + 1]
  end
end
