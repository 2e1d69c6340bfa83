-- Muon: momentum, made orthogonal, for the matrices inside a model, and AdamW for the rest. Its rule is ordinary ops on
-- whole tensors, so it is also the example of an optimizer of your own.
local Optimizer = require "moonshard.optim.optimizer"
local check = require "moonshard.check"
local ms = require "moonshard.base"
local options = require "moonshard.optim.options"

---@class ms.MuonOptions: ms.AdamOptions
---@field momentum? number
---@field nesterov? boolean
---@field iterations? integer of Newton-Schulz
---@field coefficients? "simple"|"quintic" Keller Jordan's one polynomial, or five tuned ones in turn
---@field scale_mode? "spectral"|"unit_rms_norm"|"shape_scaling" how a step's size follows the matrix's shape
---@field extra_scale? number multiplies it; the default of 0.2 gives the size of AdamW's step
---@field is_hidden? fun(name: string, param: ms.ParamInfo): boolean which matrices it takes; AdamW has the others

-- a, b and c of a x + b x³ + c x⁵, which each iteration applies to the singular values.
local POLYNOMIALS = {
  simple = { { 3.4445, -4.7750, 2.0315 } },
  quintic = {
    { 4.0848, -6.8946, 2.9270 },
    { 3.9505, -6.3029, 2.6377 },
    { 3.7418, -5.5913, 2.3037 },
    { 2.8769, -3.1427, 1.2046 },
    { 2.8366, -3.0525, 1.2012 },
  },
}

local BETA = options.beta()
local OWN = {
  momentum = BETA,
  nesterov = { "boolean" },
  iterations = { "integer", min = 1, max = 100 },
  coefficients = { "string", choices = { "simple", "quintic" } },
  scale_mode = { "string", choices = { "spectral", "unit_rms_norm", "shape_scaling" } },
  extra_scale = { "number", above = 0, below = math.huge },
  is_hidden = { "function" },
  beta1 = BETA,
  beta2 = BETA,
  epsilon = options.epsilon(),
}

---Tables of embeddings and heads are not linear maps between hidden layers.
---@param name string
local function is_hidden(name, _)
  return name:find "%a%d+%.%a" ~= nil
end

---Drives every singular value to about 1.
---@param x ms.Value [rows, columns], or [experts, rows, columns]
---@param iterations integer
---@param polynomials number[][]
---@return ms.Value
local function orthogonalise(x, iterations, polynomials)
  local tall = x.shape[x.ndim - 1] > x.shape[x.ndim] -- the Gram matrix is taken on the shorter side
  x = x / x:square():sum({ -2, -1 }, { keepdim = true }):sqrt():clamp(1e-7)
  for i = 0, iterations - 1 do
    local a, b, c = table.unpack(polynomials[i % #polynomials + 1])
    local gram = ms.matmul(x, x, { transpose_x = tall, transpose_y = not tall })
    local polynomial = b * gram + c * ms.matmul(gram, gram)
    x = a * x + (tall and ms.matmul(x, polynomial) or ms.matmul(polynomial, x))
  end
  return x
end

---@param mode string
---@param outputs integer
---@param inputs integer
---@return number
local function scale_of(mode, outputs, inputs)
  if mode == "spectral" then
    return math.max(outputs, inputs) ^ 0.5
  elseif mode == "shape_scaling" then
    return math.max(1, outputs / inputs) ^ 0.5
  end
  return (outputs / inputs) ^ 0.5
end

---Muon for the matrices of numbered layers, and AdamW for other parameters. By default its step is scaled to the size
---of AdamW's, so one rate serves both.
---@param given? ms.MuonOptions
---@return ms.Optimizer
return function(given)
  local o = { momentum = 0.95, iterations = 5, is_hidden = is_hidden, beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8 }
  o.nesterov, o.coefficients, o.scale_mode, o.extra_scale = true, "simple", "spectral", 0.2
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
    local outputs, inputs = p.shape[#p.shape - 1], p.shape[#p.shape]
    if #p.shape == (p.experts and 3 or 2) and o.is_hidden(p.name, p) then
      m = o.momentum * p.moment1 + p.grad
      direction = orthogonalise(o.nesterov and p.grad + o.momentum * m or m, o.iterations, POLYNOMIALS[o.coefficients])
      direction = direction * (o.extra_scale * scale_of(o.scale_mode, outputs, inputs))
    else
      m = o.beta1 * p.moment1 + (1 - o.beta1) * p.grad
      v = o.beta2 * p.moment2 + (1 - o.beta2) * p.grad:square()
      direction = m / (1 - o.beta1 ^ p.step) / ((v / (1 - o.beta2 ^ p.step)):sqrt() + o.epsilon)
    end
    return p.weight - p.lr * (direction + p.weight_decay * p.weight), m, v
  end

  return Optimizer.custom("muon", shared)
end
