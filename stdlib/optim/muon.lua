-- Muon: momentum, made orthogonal, for the matrices inside a model, and AdamW for the rest. Its rule is ordinary ops on
-- whole tensors, so it is also the example of an optimizer of your own.
local check = require "moonshard.check"
local ms = require "moonshard"

---@class ms.MuonOptions: ms.AdamOptions
---@field momentum? number
---@field iterations? integer of Newton-Schulz
---@field is_hidden? fun(name: string, param: ms.ParamInfo): boolean which matrices it takes; AdamW has the others

local BETA = { "number", min = 0, below = 1 }
local OWN = {
  momentum = BETA,
  iterations = { "integer", min = 1, max = 100 },
  is_hidden = { "function" },
  beta1 = BETA,
  beta2 = BETA,
  epsilon = { "number", min = 1e-37 },
}

---Tables of embeddings and heads are not linear maps between hidden layers.
---@param name string
local function is_hidden(name, _)
  return name:find "%a%d+%.%a" ~= nil
end

---Drives every singular value to about 1, with Keller Jordan's quintic.
---@param x ms.Value [rows, columns]
---@param iterations integer
---@return ms.Value
local function orthogonalise(x, iterations)
  local tall = x.shape[1] > x.shape[2] -- the Gram matrix is taken on the shorter side
  x = x / x:square():sum():sqrt():clamp(1e-7)
  for _ = 1, iterations do
    local gram = ms.matmul(x, x, { transpose_x = tall, transpose_y = not tall })
    local polynomial = -4.7750 * gram + 2.0315 * ms.matmul(gram, gram)
    x = 3.4445 * x + (tall and ms.matmul(x, polynomial) or ms.matmul(polynomial, x))
  end
  return x
end

---Muon for the matrices of numbered layers, and AdamW for other parameters. Its step is scaled to the size of AdamW's,
---so one rate serves both.
---@param given? ms.MuonOptions
---@return ms.Optimizer
return function(given)
  local o = { momentum = 0.95, iterations = 5, is_hidden = is_hidden, beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8 }
  local shared = { moments = 2, weight_decay = 0.01 }
  for key, value in ms.sorted_pairs(check.argument("muon", "the options", given or {}, "table")) do
    if OWN[key] then
      o[key] = check.argument("muon", key, value, OWN[key])
    else
      shared[key] = value
    end
  end

  function shared.update(p)
    local direction, m, v
    if #p.shape == 2 and o.is_hidden(p.name, p) then
      m = o.momentum * p.moment1 + p.grad
      direction = orthogonalise(p.grad + o.momentum * m, o.iterations) * (0.2 * math.max(table.unpack(p.shape)) ^ 0.5)
    else
      m = o.beta1 * p.moment1 + (1 - o.beta1) * p.grad
      v = o.beta2 * p.moment2 + (1 - o.beta2) * p.grad:square()
      direction = m / (1 - o.beta1 ^ p.step) / ((v / (1 - o.beta2 ^ p.step)):sqrt() + o.epsilon)
    end
    return p.weight - p.lr * (direction + p.weight_decay * p.weight), m, v
  end

  return ms.optim.custom("muon", shared)
end
