-- What a pipeline rank does when, in a step that has been played: what the page's pictures are drawn from.

---@class ms.plan.Timeline
---@field rank ms.plan.Rank
---@field spans ms.plan.Span[] in order, without transfers
---@field held integer[] by span: bytes of the frames in use
---@field arrivals ms.plan.Span[] the transfers that it receives

---@param track ms.plan.Track
---@param rank integer
---@param training boolean
---@return ms.plan.Timeline
return function(track, rank, training)
  local spans, arrivals, held, bytes = track.spans, {}, {}, 0
  if track.schedule then
    spans = { track.spans[1] }
    for _, action in ipairs(track.schedule:actions(rank)) do
      if action.kind:find "^recv" then
        arrivals[#arrivals + 1] = { kind = "transfer", start = action.start, finish = action.finish }
      elseif not action.kind:find "^send" then
        spans[#spans + 1] = action --[[@as ms.plan.Span]]
      end
    end
    table.move(track.spans, 2, #track.spans, #spans + 1, spans)
  end
  for i, span in ipairs(spans) do
    local frame = span.stage and track.rank.summary.frame_bytes[span.stage + 1] or 0
    if span.kind == "forward" then
      bytes = bytes + frame
    end
    held[i] = bytes
    if span.kind == "backward" or span.kind == "backward_weight" or not training then
      bytes = bytes - frame
    end
  end
  return { rank = track.rank, spans = spans, held = held, arrivals = arrivals }
end
