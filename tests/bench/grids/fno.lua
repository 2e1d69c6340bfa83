local ms = require "moonshard"

return function(sizes)
  return ms.models.fno { width = sizes.width, modes = sizes.modes }
end
