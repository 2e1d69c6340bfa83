---Bytes made safe for a terminal: control characters and broken UTF-8 become question marks.
---@param bytes string
---@return string
return function(bytes)
  local text = bytes:gsub("[\0-\8\11-\31\127]", "?"):gsub("[\128-\255]+", function(run)
    return utf8.len(run) and run:gsub("\194[\128-\159]", "?") or ("?"):rep(#run)
  end)
  return text
end
