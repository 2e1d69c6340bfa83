-- LAMB, AdamW and SGD in double precision, over plain Lua lists, on whole tensors and in one process.
local oracle = {}
oracle.__index = oracle

local function squares(list)
  local sum = 0.0
  for _, x in ipairs(list) do
    sum = sum + x * x
  end
  return sum
end

function oracle.norm(lists)
  local sum = 0.0
  for _, list in pairs(lists) do
    sum = sum + squares(list)
  end
  return math.sqrt(sum)
end

-- To nearest, ties to even, for values in the dtype's normal range.
function oracle.round(x, dtype)
  if x == 0 then
    return x
  end
  local bits = ({ float32 = 24, float16 = 11, bfloat16 = 8 })[dtype]
  local split = x * (2.0 ^ (53 - bits) + 1)
  return split - (split - x)
end

-- tensors: { { name, values, undecayed, lr_mult, dtype } }. options: as ms.optim's, with `method`.
function oracle.new(tensors, options)
  local self = setmetatable({ tensors = tensors, options = options, t = 0, w = {}, m = {}, v = {}, ratio = {} }, oracle)
  for _, tensor in ipairs(tensors) do
    local w, m, v = {}, {}, {}
    for i, x in ipairs(tensor.values) do
      w[i], m[i], v[i] = x, 0.0, 0.0
    end
    self.w[tensor.name], self.m[tensor.name], self.v[tensor.name] = w, m, v
  end
  return self
end

function oracle:direction(name, gradient, scale, decay)
  local o, w, m, v, u = self.options, self.w[name], self.m[name], self.v[name], {}
  local beta1, beta2 = o.beta1 or 0.9, o.beta2 or 0.999
  local epsilon = o.epsilon or (o.method == "adamw" and 1e-8 or 1e-6)
  local bias1, bias2 = 1 - beta1 ^ self.t, 1 - beta2 ^ self.t
  for i = 1, #w do
    local g = scale * gradient[i]
    if o.method == "sgd" then
      g = g + decay * w[i]
      m[i] = (o.momentum or 0) * m[i] + g
      u[i] = o.nesterov and g + o.momentum * m[i] or m[i]
    else
      m[i] = beta1 * m[i] + (1 - beta1) * g
      v[i] = beta2 * v[i] + (1 - beta2) * g * g
      u[i] = m[i] / bias1 / (math.sqrt(v[i] / bias2) + epsilon) + decay * w[i]
    end
  end
  return u
end

function oracle:trust_ratio(tensor, u, decay)
  local o, w = self.options, self.w[tensor.name]
  if o.method ~= "lamb" or decay == 0 and not o.always_adapt then
    return 1.0
  end
  local top, bottom = 0.0, squares(u)
  for _, x in ipairs(w) do
    top = top + (o.rounded_norm and oracle.round(x, tensor.dtype) or x) ^ 2
  end
  return (top == 0 or bottom == 0) and 1.0 or math.sqrt(top / bottom)
end

-- `rates` may replace lr and weight_decay. Returns the norm before clipping.
function oracle:step(gradients, rates)
  local o, norm = self.options, oracle.norm(gradients)
  local lr, weight_decay = (rates or o).lr, (rates or o).weight_decay or (o.method == "sgd" and 0 or 0.01)
  local scale = o.clip and math.min(1, o.clip / (norm + 1e-6)) or 1
  self.t = self.t + 1
  for _, tensor in ipairs(self.tensors) do
    local name, decay = tensor.name, tensor.undecayed and 0 or weight_decay
    local u, w = self:direction(name, gradients[name], scale, decay), self.w[name]
    self.ratio[name] = self:trust_ratio(tensor, u, decay)
    local rate = lr * (tensor.lr_mult or 1) * self.ratio[name]
    for i = 1, #w do
      w[i] = w[i] - rate * u[i]
    end
  end
  return norm
end

return oracle
