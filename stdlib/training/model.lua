-- From parsed flags to the model that they describe.
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local models = require "moonshard.models"

local model = {}

---@param args table
---@return table options those of a GPT's that choose its parts, where a flag was typed
local function typed_parts(args)
  local positions = args.use_rotary_position_embeddings and "rope" or args.position_embedding_type
  local parts = {
    activation = args.swiglu and "swiglu" or args.exact_gelu and "gelu_exact" or nil,
    norm = args.normalization and (args.normalization == "RMSNorm" and "rms" or "layer"),
    positions = positions and (positions == "rope" and "rotary" or "learned"),
  }
  if args.disable_bias_linear then
    parts.bias = false
  end
  return parts
end

---@param args table
---@return table options as the flags give them, with no regard to a loaded model
local function options_of(args)
  local o = typed_parts(args)
  o.family = args.model
  o.layers, o.heads, o.width = args.num_layers, args.num_attention_heads, args.hidden_size
  o.kv_heads = args.num_query_groups or args.group_query_attention and 1 or nil
  o.head_size, o.hidden = args.kv_channels, args.ffn_hidden_size
  o.context, o.vocabulary = args.max_position_embeddings, args.vocab_size
  o.epsilon, o.tied = args.layernorm_epsilon, not args.untie_embeddings_and_output_weights
  o.rope_theta = args.rotary_base
  if args.use_rope_scaling or args.given.rope_scaling_factor then
    o.rope_scaling = { type = "llama3", factor = args.rope_scaling_factor }
  elseif args.rotary_seq_len_interpolation_factor then
    o.rope_scaling = { type = "linear", factor = args.rotary_seq_len_interpolation_factor }
  end
  return o
end

-- Each flag that shapes a model, and the option that it sets.
local SHAPING = {
  { "--model", "family" },
  { "--num-layers", "layers" },
  { "--hidden-size", "width" },
  { "--ffn-hidden-size", "hidden" },
  { "--num-attention-heads", "heads" },
  { "--num-query-groups", "kv_heads" },
  { "--kv-channels", "head_size" },
  { "--max-position-embeddings", "context" },
  { "--vocab-size", "vocabulary" },
  { "--layernorm-epsilon", "epsilon" },
  { "--untie-embeddings-and-output-weights", "tied" },
  { "--swiglu", "activation" },
  { "--exact-gelu", "activation" },
  { "--normalization", "norm" },
  { "--position-embedding-type", "positions" },
  { "--use-rotary-position-embeddings", "positions" },
  { "--disable-bias-linear", "bias" },
  { "--rotary-base", "rope_theta" },
  { "--rope-scaling-factor", "rope_scaling" },
  { "--use-rope-scaling", "rope_scaling" },
  { "--rotary-seq-len-interpolation-factor", "rope_scaling" },
}

---@param value any
---@return string
local function shown(value)
  if type(value) == "table" then
    return ("%s by %g"):format(value.type, value.factor)
  elseif type(value) == "number" then -- a file may hold it in single precision
    return tostring(math.tointeger(value) or ("%.7g"):format(value))
  end
  return value == nil and "none" or tostring(value)
end

---Refuses typed flags that contradict `settled`.
---@param args table
---@param settled table options; nil ones count only if `whole`
---@param whole boolean
---@param owner string whose options they are
local function check_typed(args, settled, whole, owner)
  local typed, differences = options_of(args), {}
  for _, pair in ipairs(SHAPING) do
    local flag, option = table.unpack(pair)
    local given, has = shown(typed[option]), shown(settled[option])
    if args.given[flag:sub(3):gsub("%-", "_")] and (whole or settled[option] ~= nil) and given ~= has then
      differences[#differences + 1] = ("%s asks for %s = %s, not %s"):format(flag, option, given, has)
    end
  end
  if #differences > 0 then
    check.fail("flags contradict %s: %s; leave them out", owner, table.concat(differences, "; "))
  end
end

---Checks the flags against the family and any loaded model, whose sizes and rates then replace their defaults.
---@param args table
function model.settle(args)
  local loaded = args.loaded and args.loaded.model and config.complete(args.loaded.path, args.loaded.model)
  if loaded then
    check_typed(args, loaded, true, ("the model in '%s'"):format(args.loaded.path))
    args.model, args.num_layers, args.vocab_size = loaded.family, loaded.layers, loaded.vocabulary
    args.hidden_size, args.num_attention_heads = loaded.width, loaded.heads
    args.max_position_embeddings = loaded.context
    args.seq_length = args.given.seq_length and args.seq_length or math.min(args.seq_length, loaded.context)
    for key, option in pairs { hidden_dropout = "dropout", attention_dropout = "attention_dropout" } do
      args[key] = args.given[key] and args[key] or loaded[option]
    end
    return
  end
  check_typed(args, config.FIXED[args.model], false, "--model " .. args.model)
  local parts, is_llama = typed_parts(args), not args.given.model
  for option, value in pairs(config.FIXED.llama) do
    is_llama = is_llama and parts[option] == value
  end
  args.model = is_llama and "llama" or args.model
end

---The model of the flags, or of --load. Call this after the data has settled the vocabulary.
---@param args table
---@return function model
function model.build(args)
  local loaded, o = args.loaded and args.loaded.model, options_of(args)
  if loaded then
    o = config.complete(args.loaded.path, loaded)
  else
    o.init_std = args.init_method_std
  end
  if args.no_position_embedding and (o.positions or config.FIXED[o.family].positions) ~= "rotary" then
    check.fail "--no-position-embedding leaves this model without positions; add --position-embedding-type rope"
  end
  o = config.public(o)
  o.dropout, o.attention_dropout = args.hidden_dropout, args.attention_dropout
  o.embedding_dropout = not args.given.hidden_dropout and o.embedding_dropout or nil
  o.layers_per_stage = args.num_layers_per_virtual_pipeline_stage
  return models.build(o)
end

return model
