-- A model may call math.random while it builds. Its twin gets the same numbers, and the script's sequence is untouched.
local building = require "moonshard.building"

local draws = {}

local tapes = setmetatable({}, { __mode = "k" }) ---@type table<ms.Graph, number[]>
local playing ---@type { tape: number[], at: integer }?

---Call it before the script can keep math.random in a local.
function draws.record()
  local random = math.random
  rawset(math, "random", function(...)
    if playing then
      playing.at = playing.at + 1
      return playing.tape[playing.at] or random(...)
    end
    local number, graph = random(...), building.frame.model
    if graph then
      tapes[graph] = tapes[graph] or {}
      table.insert(tapes[graph], number)
    end
    return number
  end)
end

local STOP = setmetatable({}, {
  __close = function()
    playing = nil
  end,
})

---Calls `f` with the numbers that were drawn for `graph`.
---@param graph ms.Graph
---@param f function
---@param ... any
function draws.replay(graph, f, ...)
  local _ <close> = STOP
  playing = { tape = tapes[graph] or {}, at = 0 }
  f(...)
end

return draws
