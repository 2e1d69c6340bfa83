-- The public surface: `local ms = require "moonshard"`.
local advice = require "moonshard.advice"
local check = require "moonshard.check"
local ms = require "moonshard.base"

ms.Trainer = require "moonshard.engine"

-- These load when first used.
local LIBRARIES = {}
for name in ([[checkpoint data formats help input json lora models nn optim pipeline plot profile schedules
  tensorboard timers tokenizer training]]):gmatch "%a+" do
  LIBRARIES[name] = true
end

return setmetatable(check.entries(ms), {
  __index = function(_, name)
    if LIBRARIES[name] then
      ms[name] = require("moonshard." .. name)
      return ms[name]
    end
    advice.note(ms, name)
  end,
})
