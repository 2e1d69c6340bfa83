-- Two trainers over one scope: a generator learns a normal distribution from a discriminator that is called twice.
--   moonshard run -n 2 gan
local ms = require "moonshard"
local nn = ms.nn

ms.init { seed = 7 }

local STEPS, BATCH, MEAN, DEVIATION = 1500, 128, 1, 2

local function network(name, x, reuse)
  local _ <close> = ms.name_scope(name, { reuse = reuse })
  return nn.linear("out", ms.leaky_relu(nn.linear("hidden", x, 32), 0.2), 1)
end

local function trainer(name, scope, model)
  return ms.Trainer {
    model = model,
    optimizer = ms.optim.adamw { lr = ms.schedules.linear { lr = 4e-3, total = STEPS }, beta1 = 0.5 },
    scope = scope,
    trainable = function(parameter)
      return parameter:match "^[^.]*" == name
    end,
  }
end

local discriminator = trainer("discriminator", nil, function(batch)
  local real = network("discriminator", batch.real)
  local fake = network("discriminator", ms.detach(network("generator", batch.noise)), true)
  return ms.mean(ms.softplus(-real) + ms.softplus(fake))
end)

local generator = trainer("generator", discriminator.scope, function(batch)
  local fake = network("generator", batch.noise)
  return ms.mean(ms.softplus(-network("discriminator", fake))), { fake = fake }
end)

for step = 1, STEPS do
  local noise = ms.randn({ BATCH, 4 }, { seed = 2 * step })
  local real = ms.randn({ BATCH, 1 }, { mean = MEAN, std = DEVIATION, seed = 2 * step + 1 })
  local d, g = discriminator:step { real = real, noise = noise }, generator:step { noise = noise }
  if step % 300 == 0 then
    ms.print(("step %d  discriminator %.3f  generator %.3f"):format(step, d.loss, g.loss))
  end
end

local fake = generator:predict({ noise = ms.randn({ 4096, 4 }, { seed = 0 }) }).fake
local mean = fake:mean():item()
local deviation = math.sqrt((fake - mean):square():mean():item())
ms.print(("generated: mean %.2f, deviation %.2f (real data: %g and %g)"):format(mean, deviation, MEAN, DEVIATION))
