-- Advice for a call of a function that `ms`, `ms.nn` or a tensor lacks. Reading such a name gives nil, as scripts
-- expect, so the name is only noted then, and the advice is added to Lua's own error where that is reported.
local check = require "moonshard.check"
local core = require "moonshard.core"
local sorted = require "moonshard.sorted"

local advice = {}

-- PyTorch's and NumPy's names, by what to use in their place. A name is in one entry only.
local SPELLINGS = {
  ["ms.concat(list, axis)"] = "cat concatenate hstack vstack",
  ["ms.reshape(x, shape)"] = "view view_as reshape_as flatten unflatten ravel",
  ["ms.expand(x, shape)"] = "expand_as broadcast_to",
  ["ms.unsqueeze(x, axis)"] = "expand_dims",
  ["ms.transpose(x, a, b)"] = "t swapaxes swapdims",
  ["ms.permute(x, axes)"] = "movedim moveaxis",
  ["ms.slice(x, axis, first, last)"] = "narrow select chunk split unbind tensor_split",
  ["ms.gather(x, index, axis)"] = "take_along_dim take_along_axis",
  ["ms.embedding(x, ids), which picks rows"] = "index_select take",
  ["ms.scatter_add(x, axis, index, source)"] = "scatter scatter_reduce index_add bincount",
  ["the second result of ms.sort(x, axis)"] = "argsort",
  ["ms.where(mask, value, x)"] = "masked_fill",
  ["a mask such as ms.arange(n):unsqueeze(2):ge(ms.arange(n)), or ms.attention's causal"] = "tril triu",
  ["ms.unsqueeze, ms.expand and ms.reshape, in that order"] = "repeat_interleave tile",
  ["(x:log() - (-ms.rand(x.shape):log()):log()):argmax(), which draws one for each row"] = "multinomial",
  ["a mask with ms.where, or ms.topk: no shape may depend on values"] = "nonzero masked_select unique",
  ['x:cast("int64"):max(axes)'] = "any",
  ['x:cast("int64"):min(axes)'] = "all",
  ["ms.matmul(x, y)"] = "mm bmm mv dot",
  ["ms.einsum(equation, ...)"] = "outer tensordot trace diagonal",
  ["ms.cast(x, dtype)"] = "to type type_as astype float half bfloat16 long int bool",
  ["ms.clamp(x, min, max)"] = "clip clamp_min clamp_max",
  ["ms.max(x, axes)"] = "amax",
  ["ms.min(x, axes)"] = "amin",
  ["ms.tensor(data, dtype)"] = "array as_tensor from_numpy",
  ["ms.zeros(x.shape, { dtype = x.dtype })"] = "zeros_like empty_like empty",
  ["ms.ones(x.shape, { dtype = x.dtype })"] = "ones_like",
  ["ms.full(x.shape, value)"] = "full_like",
  ["ms.randn(x.shape)"] = "randn_like",
  ["ms.rand(x.shape)"] = "rand_like",
  ["ms.arange(count, { start, step })"] = "linspace",
  ["ms.one_hot(ms.arange(n), n)"] = "eye",
  ["ms.bce_loss(probabilities, target)"] = "binary_cross_entropy",
  ["ms.bce_loss(logits, target, { logits = true })"] = "binary_cross_entropy_with_logits",
  ["ms.kl_loss(log_q, target)"] = "kl_div",
  ["ms.cross_entropy(logits, labels)"] = "nll_loss",
  ["ms.attention(q, k, v, options)"] = "scaled_dot_product_attention",
  ["ms.nn.linear(name, x, width)"] = "linear Linear",
  ["ms.nn.layer_norm(name, x)"] = "LayerNorm",
  ["ms.nn.group_norm(name, x, groups)"] = "GroupNorm",
  ["ms.nn.group_norm(name, x, x.shape[2])"] = "instance_norm InstanceNorm1d InstanceNorm2d InstanceNorm3d",
  ["ms.nn.batch_norm(name, x)"] = "BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm",
  ["ms.nn.rms_norm(name, x)"] = "RMSNorm",
  ["ms.nn.attention(name, x, options)"] = "MultiheadAttention",
  ["ms.nn.moe(name, x, hidden, { experts = n })"] = "MoE",
  ["ms.gelu(x), ms.relu(x) or ms.silu(x)"] = "GELU ReLU SiLU",
  ["ms.dropout(x, rate)"] = "Dropout",
  ["a Lua function that calls the layers"] = "Module ModuleList Sequential",
  ["ms.param(name, shape)"] = "Parameter",
  ["ms.nn.conv(name, x, outputs, kernel), or ms.conv(x, weight)"] = "conv1d conv2d conv3d Conv1d Conv2d Conv3d",
  ["ms.conv_transpose(x, weight, options)"] = "conv_transpose1d conv_transpose2d conv_transpose3d",
  ["ms.rfft(x, axes)"] = "rfft2 rfftn",
  ["ms.irfft(spectrum, axes)"] = "irfft2 irfftn",
  ["ms.max_pool(x, kernel)"] = "max_pool1d max_pool2d max_pool3d MaxPool2d",
  ["ms.avg_pool(x, kernel)"] = "avg_pool1d avg_pool2d avg_pool3d AvgPool2d",
  ["ms.interpolate(x, { scale_factor = 2 })"] = "upsample Upsample",
  ["x:mean({ 3, 4 }, { keepdim = true }), or ms.avg_pool(x, kernel)"] = "adaptive_avg_pool2d AdaptiveAvgPool2d",
  ["the functions of ms itself, as in ms.softmax(x)"] = "functional linalg special",
  ["the option init, as in { init = ms.initializers.normal { std = 0.02 } }"] = "init",
  ['ms.pad(x, pairs, { mode = "circular" }) and ms.slice'] = "roll",
  ["ms.rfft(x, axes) and ms.irfft(spectrum, axes)"] = "fft fft2 fftn ifft ifft2 ifftn",
  ["ms.gradients(y:sum(), { x }), in a model"] = "grad autograd requires_grad",
  ["(y - target):abs():mean()"] = "l1_loss L1Loss",
  ["ms.init { seed = n }"] = "manual_seed",
  ["ms.detach(x), or trainer:evaluate"] = "no_grad",
  ["trainer:step(batch)"] = "backward",
  ["x:totable()"] = "tolist numpy",
  ["x.ndim"] = "dim",
  ["x:ne(x)"] = "isnan",
  ["x itself: a tensor is dense, is on the host, and never changes"] = "clone contiguous cpu cuda",
}

local PACKAGES = { autograd = true, fft = true, functional = true, init = true, linalg = true, special = true }

---@type table<string, table<string, any>> for each name that was not found, the table that lacked it
local sought = {}

---To be called by the `__index` of a table of functions.
---@param functions table<string, any>
---@param name any
function advice.note(functions, name)
  if type(name) == "string" then
    sought[name] = functions
  end
end

---@param message string
---@return string message with advice, if it is Lua's error for calling a noted name, or indexing a package
function advice.add_to(message)
  local verb, name = message:match "attempt to (%a+) a nil value %(%a+ '([%w_]+)'%)$"
  if not sought[name] or verb == "index" and not PACKAGES[name] then
    return message
  end
  local stem = name:gsub("_$", "")
  for instead, names in pairs(SPELLINGS) do
    if (" " .. names .. " "):find(" " .. stem .. " ", 1, true) then
      return ("%s; use %s"):format(message, instead)
    end
  end
  local names = sorted.keys(sought[name])
  return message .. check.nearest(name:lower(), names, "; help(ms) at the prompt lists the functions")
end

core.set_adviser(advice.add_to)

return advice
