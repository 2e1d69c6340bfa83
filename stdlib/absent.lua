-- Stands for a feed that a batch lacks, and for whatever is computed from it. A model that ends with a loss can then
-- still give its other outputs from a batch without labels.
local absent = {}

---@type table<string, any>
local Absent = { __name = "ms.AbsentFeed" }

absent.value = setmetatable({}, Absent)

local function itself()
  return absent.value
end

for operator in ("add sub mul div pow idiv mod unm band bor bnot call index"):gmatch "%a+" do
  Absent["__" .. operator] = itself
end

---Makes `f` give the absent value when an argument is absent.
---@param f function
---@return function
function absent.passing(f)
  return function(...)
    for i = 1, select("#", ...) do
      if rawequal(select(i, ...), absent.value) then
        return absent.value
      end
    end
    return f(...)
  end
end

return absent
