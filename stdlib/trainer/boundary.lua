-- Where a running job can be paused. Every rank calls this at the start of each `trainer:step`.

---@class ms.Boundary
---@field listener? fun(trainer: ms.Trainer) set by `run --listen`
---@field paused? ms.Trainer whose step is waiting for a prompt
---@overload fun(trainer: ms.Trainer)
local boundary = {}

return setmetatable(boundary --[[@as table]], {
  __call = function(_, trainer)
    if boundary.listener then
      boundary.listener(trainer)
    end
  end,
})
