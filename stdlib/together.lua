-- Work that may fail on some ranks only, as work with files does.
local core = require "moonshard.core"

---Runs `work` on every rank, and then raises the lowest failing rank's error on all of them.
---@param what string what the ranks are doing, such as "saving to 'out'"; it must be the same on all
---@param work fun(): string?
---@return string[] results by rank + 1; nil counts as ""
return function(what, work)
  local done, result = pcall(work)
  local own = ""
  if not done then
    own = "-" .. tostring(result)
  elseif result then
    own = "+" .. result
  end
  local results = core.gather_strings(own, what)
  for i, text in ipairs(results) do
    if text:sub(1, 1) == "-" then
      error(i == 1 and text:sub(2) or ("%s (on rank %d)"):format(text:sub(2), i - 1), 0)
    end
    results[i] = text:sub(2)
  end
  return results
end
