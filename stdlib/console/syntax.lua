-- What an entry is: Lua, after an optional choice of ranks such as "@0" or "@1,4-6".

local syntax = {}

---@param entry string
---@return string code
---@return string? choice without its "@"
function syntax.split(entry)
  local choice, code = entry:match "^%s*@(%S*)(.*)$"
  return code or entry, choice
end

---@param choice string
---@param size integer the job's ranks
---@return table<integer, boolean>? chosen
---@return string? problem
function syntax.ranks(choice, size)
  local chosen = {}
  for part in (choice .. ","):gmatch "(.-)," do
    local first, last = part:match "^(%d+)%-(%d+)$"
    first, last = tonumber(first or part:match "^%d+$"), tonumber(last or part:match "^%d+$")
    if not (first and last and first <= last) then
      return nil, ("'@%s' is not a choice of ranks; write @0, @1,3 or @0-2, then a space and the code"):format(choice)
    elseif last >= size then
      return nil, ("'@%s' names rank %s, but this job has ranks 0 to %d"):format(choice, last, size - 1)
    end
    for rank = first, last do
      chosen[rank] = true
    end
  end
  return chosen
end

---An expression becomes a statement that returns its values, unless a ";" ends it.
---@param code string
---@return string? block
---@return string? problem
---@return boolean? incomplete whether more lines could complete it
function syntax.block(code)
  -- The <close> variable keeps `return f()` from being a tail call, whose errors could not name the line.
  local expression = "local _no_tail_call <close>; return " .. code
  local is_expression, as_expression = load(expression, "=stdin", "t")
  local is_statement, problem = load(code, "=stdin", "t")
  if is_statement and (not is_expression or code:find ";%s*$") then
    return code
  elseif is_expression then
    return expression
  end
  return nil, problem, (problem .. "\n" .. as_expression .. "\n"):find "<eof>\n" ~= nil
end

return syntax
