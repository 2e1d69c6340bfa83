-- The flags that shape the model.
local check = require "moonshard.check"
local model = require "moonshard.training.model"
local rules = require "moonshard.training.flags.rules"

local SWITCH = rules.SWITCH

local group = {
  "Model",
  { "--model", rules.choice("gpt", "llama"), "The family" },
  { "--num-layers", { "integer", 4, min = 1, max = 1024 }, "Transformer layers" },
  { "--hidden-size", rules.count(128), "Width of the residual stream" },
  { "--ffn-hidden-size", rules.count(), "Width of the MLP (4 x hidden size; about 8/3 x with SwiGLU)" },
  { "--num-attention-heads", rules.count(4), "Attention heads" },
  { "--num-query-groups", rules.count(), "Heads of keys and values (attention heads)" },
  { "--group-query-attention", SWITCH, "Makes that default 1" },
  { "--kv-channels", rules.count(), "Size of a head (hidden size / attention heads)" },
  { "--seq-length", rules.count(64), "Tokens in a sample" },
  { "--max-position-embeddings", rules.count(), "The most positions (sequence length)" },
  { "--vocab-size", rules.count(256), "Rows of the token table" },
  { "--hidden-dropout", rules.fraction(0.1), "Dropout on the embeddings and on each sublayer's output" },
  { "--attention-dropout", rules.fraction(0.1), "Dropout on the attention weights" },
  { "--init-method-std", rules.amount(0.02), "Deviation of the initial weights" },
  { "--layernorm-epsilon --norm-epsilon", rules.positive(1e-5), "Added to the norms' variance" },
  { "--untie-embeddings-and-output-weights", SWITCH, "Give the head a weight of its own" },
  { "--swiglu", SWITCH, "A gated MLP, as in Llama" },
  { "--exact-gelu", SWITCH, "GELU's erf form, in place of the tanh form" },
  { "--normalization", { "string", choices = { "LayerNorm", "RMSNorm" } }, "The norms (the family's)" },
  { "--disable-bias-linear", SWITCH, "No biases in the linears, as in Llama" },
  { "--position-embedding-type", { "string", choices = { "learned_absolute", "rope" } }, "Positions (the family's)" },
  { "--use-rotary-position-embeddings", SWITCH, "The same as --position-embedding-type rope" },
  { "--no-position-embedding", SWITCH, "No learned positions, which rotary ones imply" },
  { "--rotary-percent", { "number", 1, min = 1, max = 1 }, "The share of a head that turns, which must be all of it" },
  { "--rotary-base", rules.positive(), "Base of the rotary frequencies (10000)" },
  { "--use-rope-scaling", SWITCH, "Scale them as Llama 3 does" },
  { "--rope-scaling-factor", rules.positive(8), "By this much" },
  { "--rotary-seq-len-interpolation-factor", rules.positive(), "Divide them all by this instead" },
}

---@param args table
function group.settle(args)
  if args.swiglu and args.exact_gelu then
    check.fail "--swiglu and --exact-gelu conflict; give one of them"
  elseif args.use_rotary_position_embeddings and args.position_embedding_type == "learned_absolute" then
    check.fail "--use-rotary-position-embeddings and --position-embedding-type learned_absolute conflict; give one"
  elseif args.rotary_seq_len_interpolation_factor and (args.use_rope_scaling or args.given.rope_scaling_factor) then
    check.fail "--rotary-seq-len-interpolation-factor and --use-rope-scaling conflict; give one of them"
  end
  model.settle(args)
  args.max_position_embeddings = args.max_position_embeddings or args.seq_length
  if args.seq_length > args.max_position_embeddings and args.loaded and args.loaded.model then
    local message = "--seq-length %d is above the %d positions of the model in '%s'; lower it"
    check.fail(message, args.seq_length, args.max_position_embeddings, args.loaded.path)
  elseif args.seq_length > args.max_position_embeddings then
    local message = "--seq-length %d is above --max-position-embeddings %d; lower one or raise the other"
    check.fail(message, args.seq_length, args.max_position_embeddings)
  end
end

return group
