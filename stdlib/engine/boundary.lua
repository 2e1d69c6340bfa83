-- Where a running job can be paused. Every rank calls this at the start of each `trainer:step`.

---@class ms.Boundary
---@field listener? fun(trainer: ms.Trainer) set by `run --listen`
---@field paused? ms.Trainer whose step is waiting for a prompt
---@field entries integer that any prompt has run, so that each is told what a script is told once
---@overload fun(trainer: ms.Trainer)
local boundary = { entries = 0 }

return setmetatable(boundary --[[@as table]], {
  __call = function(_, trainer)
    if boundary.listener then
      boundary.listener(trainer)
    end
  end,
})
