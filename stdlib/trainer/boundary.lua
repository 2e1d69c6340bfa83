-- Where a running job can be paused.

---Every rank calls it at the start of each `trainer:step`.
---@param _trainer ms.Trainer
return function(_trainer) end
