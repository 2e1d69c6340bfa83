-- Where a command reaches a script's Trainers. Every rank calls this at the start of each `trainer:step`, where a
-- running job can be paused.

---@class ms.Boundary
---@field listener? fun(trainer: ms.Trainer) set by `run --listen`
---@field watcher? fun(trainer: ms.Trainer) gets each new Trainer; set by `check` and `plan`
---@field paused? ms.Trainer whose step is waiting for a prompt
---@field entries integer that any prompt has run, so that each is told what a script is told once
---@overload fun(trainer: ms.Trainer)
local boundary = { entries = 0 }

---Until the guard is closed, new Trainers are a command's own, and its watcher does not get them.
---@return table guard
function boundary.unwatched()
  local watcher = boundary.watcher
  boundary.watcher = nil
  return setmetatable({}, {
    __close = function()
      boundary.watcher = watcher
    end,
  })
end

return setmetatable(boundary --[[@as table]], {
  __call = function(_, trainer)
    if boundary.listener then
      boundary.listener(trainer)
    end
  end,
})
