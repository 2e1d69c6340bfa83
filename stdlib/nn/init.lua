-- Layers. Each is a function of a name, which scopes its parameters, and an input. Gradients and collectives are
-- derived.
local advice = require "moonshard.advice"
local check = require "moonshard.check"
local convolution = require "moonshard.nn.convolution"
local grid_norms = require "moonshard.nn.grid_norms"
local relative = require "moonshard.nn.relative"

local nn = check.entries {
  attention = require "moonshard.nn.attention",
  batch_norm = grid_norms.batch_norm,
  causal_conv = require "moonshard.nn.causal_conv",
  column_linear = require "moonshard.nn.column_linear",
  conv = convolution.conv,
  conv_transpose = convolution.conv_transpose,
  embedding = require "moonshard.nn.embedding",
  group_norm = grid_norms.group_norm,
  layer_norm = require "moonshard.nn.layer_norm",
  linear = require "moonshard.nn.linear",
  lstm = require "moonshard.nn.lstm",
  memory = require "moonshard.nn.memory",
  mlp = require "moonshard.nn.mlp",
  moe = require "moonshard.nn.moe",
  relative_bias = relative.bias,
  relative_encoding = relative.encoding,
  rms_norm = require "moonshard.nn.rms_norm",
  row_linear = require "moonshard.nn.row_linear",
  vocab_embedding = require "moonshard.nn.vocab_embedding",
}

return setmetatable(nn, { __index = advice.note })
