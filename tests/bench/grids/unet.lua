local ms = require "moonshard"

return function(sizes)
  return ms.models.unet { width = sizes.width, levels = sizes.levels }
end
