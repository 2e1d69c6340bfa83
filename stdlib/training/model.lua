-- From parsed flags to the model that they describe.
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local core = require "moonshard.core"
local experts = require "moonshard.training.flags.experts"
local groups = require "moonshard.training.flags.groups"
local kinds = require "moonshard.training.flags.model"
local models = require "moonshard.models"
local sorted = require "moonshard.sorted"
local tables = require "moonshard.tables"
local tokenizers = require "moonshard.training.flags.tokenizer"

local model = {}

local LONGEST_PAIR = 8192 -- where a model has no limit of its own

-- The options in which a typed flag holds over a loaded model, whose weights do not depend on them.
local OPEN = {}
for option in ([[dropout attention_dropout embedding_dropout init_std fp32_embedding fp32_layernorm fp32_tokentypes
  balance balance_loss z_loss bias_rate]]):gmatch "%S+" do
  OPEN[#OPEN + 1] = option
end

---Calls `visit` with each flag that sets an option, if it was typed or has a default that does.
---@param args table
---@param visit fun(flag: string, option: string, value: any, typed: boolean?)
local function each_setting(args, visit)
  for key, flag in groups.each(kinds[args.kind]) do
    local value = flag.to
    if flag.sets and (args.given[key] or value == nil and args[key] ~= nil) then
      if value == nil then
        value = args[key]
      elseif type(value) == "function" then
        value = value(args[key], args)
      end
      visit(groups.spelled(key), flag.sets, value, args.given[key])
    end
  end
end

---@param args table
---@return table options as the flags give them, with no regard to a loaded model
local function options_of(args)
  local o = {}
  each_setting(args, function(_, option, value)
    o[option] = value
  end)
  return o
end

---@param value any
---@return string
local function shown(value)
  if type(value) == "table" and value[1] then
    return table.concat(value, ", ")
  elseif type(value) == "table" then
    return ("%s by %g"):format(value.type, value.factor)
  elseif type(value) == "number" then -- a file may hold it in single precision
    return tostring(math.tointeger(value) or ("%.7g"):format(value))
  end
  return value == nil and "none" or tostring(value)
end

---Refuses typed flags that contradict `settled`.
---@param args table
---@param settled table options
---@param free table<string, any> the options that flags may set as they like
---@param owner string whose options they are
local function check_typed(args, settled, free, owner)
  local differences = {}
  each_setting(args, function(flag, option, value, typed)
    if typed and not free[option] and shown(value) ~= shown(settled[option]) then
      local difference = ("%s asks for %s = %s, not %s"):format(flag, option, shown(value), shown(settled[option]))
      differences[#differences + 1] = difference
    end
  end)
  if #differences > 0 then
    check.fail("flags contradict %s: %s; leave them out", owner, table.concat(differences, "; "))
  end
end

---@param family string
---@return string? kind of script
local function kind_of(family)
  for kind, about in sorted.pairs(kinds) do
    for _, own in ipairs(about.families) do
      if own == family then
        return kind
      end
    end
  end
end

---A loaded model's sizes and rates replace the flags' defaults.
---@param args table
---@param strict boolean whether it must be of the script's kind
local function settle_loaded(args, strict)
  local loaded, path = config.complete(args.loaded.path, args.loaded.model), args.loaded.path
  if strict and kind_of(loaded.family) ~= args.kind then
    check.fail("'%s' holds a %s model; train it with pretrain_%s", path, loaded.family, kind_of(loaded.family))
  end
  local free = { memory = loaded.family == "xl" }
  for _, option in ipairs(OPEN) do
    free[option] = config.rules(loaded.family)[option]
  end
  free.bias_rate = loaded.bias_rate -- the bias itself is a parameter
  check_typed(args, loaded, free, ("the model in '%s'"):format(path))
  args.model, args.num_layers, args.vocab_size = loaded.family, loaded.layers, loaded.vocabulary
  args.hidden_size, args.num_attention_heads = loaded.width, loaded.heads
  args.decoder_num_layers, args.num_tokentypes = loaded.decoder_layers, loaded.types
  args.max_position_embeddings, args.bert_no_binary_head = loaded.context, loaded.next_sentence == false
  args.mem_length, args.form = args.mem_length or loaded.memory, loaded.form
  args.seq_length_limit = args.defaulted.seq_length and (loaded.context or LONGEST_PAIR)
  if not args.given.seq_length then
    args.seq_length = math.min(args.seq_length, loaded.context or args.seq_length)
  end
  for key, option in pairs { hidden_dropout = "dropout", attention_dropout = "attention_dropout" } do
    args[key] = args.given[key] and args[key] or loaded[option]
  end
  if args.no_bias_gelu_fusion and not args.openai_gelu and loaded.activation == "gelu" then
    core.notice(("--no-bias-gelu-fusion is skipped, since '%s' was trained with GELU's tanh form"):format(path))
  end
  if loaded.context and args.seq_length > loaded.context then
    local message = "--seq-length %d is above the %d positions of the model in '%s'; lower it"
    check.fail(message, args.seq_length, loaded.context, path)
  end
end

---@param args table
local function settle_new(args)
  local typed, owner = options_of(args), "--model " .. args.model
  local family, is_llama = typed.family or kinds[args.kind].families[1], args.kind == "gpt" and not args.given.model
  for option, value in pairs(config.fixed "llama") do
    is_llama = is_llama and typed[option] == value
  end
  if args.use_lf_gate and not (is_llama or args.model == "yuan") then
    check.fail "--use-lf-gate needs Llama's layers; give --model yuan, or flags for SwiGLU, RMSNorm, rope and no bias"
  elseif args.use_lf_gate then
    is_llama, owner = false, "--use-lf-gate"
  end
  if family == "gpt" and (args.transformer_xl or (args.mem_length or 0) > 0) then
    family, owner = "xl", "a GPT with --mem-length or --transformer-xl"
  end
  args.model = is_llama and "llama" or family
  local free = config.rules(args.model)
  free.family, free.memory = true, free.memory or args.mem_length == 0
  check_typed(args, config.fixed(args.model), free, owner)
  args.seq_length_limit = args.defaulted.seq_length and (args.max_position_embeddings or LONGEST_PAIR)
  args.max_position_embeddings = args.max_position_embeddings or args.seq_length
  if args.seq_length > args.max_position_embeddings then
    local message = "--seq-length %d is above --max-position-embeddings %d; lower one or raise the other"
    check.fail(message, args.seq_length, args.max_position_embeddings)
  end
end

---In Yuan's fork, FlashAttention has a rate of its own and does not read --attention-dropout.
---@param args table
local function settle_flash_dropout(args)
  if args.flash_attn_drop and not args.use_flash_attn then
    check.fail "--flash-attn-drop has no effect without --use-flash-attn; give --attention-dropout in its place"
  elseif args.flash_attn_drop then
    args.attention_dropout, args.given.attention_dropout = args.flash_attn_drop, true
  end
end

---Checks the flags together, and against the family and any loaded model. `args.model` becomes the family.
---@param args table
---@param strict boolean whether a loaded model must be of the script's kind
function model.settle(args, strict)
  experts.settle(args)
  settle_flash_dropout(args)
  local positions = args.use_rotary_position_embeddings and "rope" or args.position_embedding_type
  local activations = {}
  each_setting(args, function(flag, option)
    activations[#activations + 1] = option == "activation" and flag or nil
  end)
  if activations[2] then
    check.fail("%s and %s conflict; give one of them", activations[1], activations[2])
  elseif args.norm_dtype and (args.normalization or args.norm_dtype) ~= args.norm_dtype then
    check.fail("--norm-dtype %s and --normalization %s conflict; give one of them", args.norm_dtype, args.normalization)
  elseif args.use_rotary_position_embeddings and args.position_embedding_type == "learned_absolute" then
    check.fail "--use-rotary-position-embeddings and --position-embedding-type learned_absolute conflict; give one"
  elseif args.rotary_seq_len_interpolation_factor and (args.use_rope_scaling or args.given.rope_scaling_factor) then
    check.fail "--rotary-seq-len-interpolation-factor and --use-rope-scaling conflict; give one of them"
  elseif args.transformer_xl and positions then
    check.fail("--transformer-xl and %s positions conflict; give one of them", positions)
  elseif args.loaded and args.loaded.model then
    settle_loaded(args, strict)
  else
    settle_new(args)
  end
  if args.model == "xl" and (args.mem_length or 0) > args.max_position_embeddings then
    local message = "a token attends to at most %d keys (--max-position-embeddings), so some of --mem-length %d "
      .. "is never read"
    core.notice(message:format(args.max_position_embeddings, args.mem_length))
  end
  if args.pipeline_model_parallel_split_rank and args.model ~= "t5" then
    local message = "--pipeline-model-parallel-split-rank is for an encoder-decoder model such as t5, not %s"
    check.fail(message, args.model)
  end
end

---A run that starts from a model gives it rows for the tokens that its tokenizer has gained.
---@param args table
function model.fit_tokenizer(args)
  args.grown = args.resumed and args.loaded.recipe.grown or nil
  if args.loaded and not (args.pretrained or args.resumed or tokenizers.keeps_ids(args)) then
    check.fail("the tokenizer's ids differ from those that '%s' was trained with; use its own", args.loaded.path)
  elseif not (args.pretrained and args.loaded.model) then
    return
  end
  local size = tokenizers.tokenizer(args).size
  if not tokenizers.keeps_ids(args) then
    core.notice(("the tokenizer's ids differ from those of '%s', which must relearn them"):format(args.loaded.path))
  end
  if args.tokenizer_files and size > args.vocab_size then
    core.notice(("the embedding grows from %d to the tokenizer's %d rows"):format(args.vocab_size, size))
    args.vocab_size, args.grown = size, true
  end
end

---Only Megatron's fused kernel has GELU's tanh form. It needs a bias, and BERT's head does not use it.
---@param args table
---@param o table the options of a new model
local function choose_gelu(args, o)
  if o.activation or not (o.family == "gpt" or o.family == "xl" or o.form == "megatron") then
    return
  elseif args.no_bias_gelu_fusion or args.disable_bias_linear then
    o.activation = "gelu_exact"
  else
    o.activation, o.head_activation = "gelu", o.family == "bert" and "gelu_exact" or nil
  end
end

---@param args table
---@return ms.models.Config
local function config_of(args)
  local loaded, o = args.loaded and args.loaded.model, options_of(args)
  if loaded then
    o = config.complete(args.loaded.path, loaded)
    o.vocabulary = args.grown and args.vocab_size or o.vocabulary
    each_setting(args, function(_, option, value, typed)
      for _, open in ipairs(typed and OPEN or {}) do
        o[open] = open == option and value or o[open]
      end
    end)
  else -- as in Megatron, a transformer is tied unless a flag says otherwise
    o.family, o.tied = args.model, o.tied or o.tied == nil and args.model ~= "rnn"
    o.positions = o.positions or config.fixed(o.family).positions or "learned"
    choose_gelu(args, o)
    o.epsilon = o.epsilon or args.norm_dtype == "RMSNorm" and 1e-6 or nil
    o.context = (o.family ~= "t5" or o.form == "megatron") and o.context or nil
    args.seq_length_limit = args.seq_length_limit and o.context or args.seq_length_limit -- for data that comes later
  end
  if args.no_position_embedding and o.positions == "learned" then
    check.fail "--no-position-embedding leaves this model without positions; add --position-embedding-type rope"
  end
  if args.qk_layernorm and (o.norm or config.fixed(o.family).norm) ~= "rms" then
    check.fail "--qk-layernorm is implemented only for RMS norms; add --normalization RMSNorm"
  end
  if args.ep > 1 and not o.experts then
    local instead = loaded and "" or ", or give --num-experts"
    check.fail("--ep %d needs experts, and this model has none; use --ep 1%s", args.ep, instead)
  end
  o.dropout, o.attention_dropout, o.memory = args.hidden_dropout, args.attention_dropout, args.mem_length
  if args.given.hidden_dropout and not args.no_embedding_dropout then
    o.embedding_dropout = nil
  end
  o = config.public(o)
  o.layers_per_stage = args.num_layers_per_virtual_pipeline_stage
  o.decoder_stage = args.pipeline_model_parallel_split_rank
  return o
end

---The model of the flags, or of --load. Call this after the data has settled the vocabulary.
---@param args table
---@return function model
function model.build(args)
  return models.build(config_of(args))
end

---The model of --load as ms.models.load gives it, for a script with a loss of its own.
---@param args table
---@param given? ms.models.LoadOptions its `config` holds over the flags
---@return function model
function model.load(args, given)
  if not (args.loaded and args.loaded.model) then
    check.fail "this script needs a model of ms.models; give --load its folder"
  end
  local options = tables.merged(check.argument("training.load", "the options", given or {}, "table"))
  options.config = tables.merged(config_of(args), options.config or {})
  options.adapter, args.brings_weights = args.adapter, true
  return models.load(args.loaded.path, options)
end

return model
