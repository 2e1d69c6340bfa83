-- The flags that shape the model.
local check = require "moonshard.check"
local rules = require "moonshard.training.flags.rules"

local group = {
  "Model",
  { "--num-layers", { "integer", 4, min = 1, max = 1024 }, "Transformer layers" },
  { "--hidden-size", rules.count(128), "Width of the residual stream" },
  { "--ffn-hidden-size", rules.count(), "Width of the MLP (4 x hidden size)" },
  { "--num-attention-heads", rules.count(4), "Attention heads" },
  { "--seq-length", rules.count(64), "Tokens in a sample" },
  { "--max-position-embeddings", rules.count(), "Rows of the position table (sequence length)" },
  { "--vocab-size", rules.count(256), "Rows of the token table" },
  { "--hidden-dropout", rules.fraction(0.1), "Dropout on the embeddings and on each sublayer's output" },
  { "--attention-dropout", rules.fraction(0.1), "Dropout on the attention weights" },
  { "--init-method-std", rules.amount(0.02), "Deviation of the initial weights" },
  { "--layernorm-epsilon --norm-epsilon", rules.positive(1e-5), "Added to the layer norms' variance" },
}

---@param args table
function group.settle(args)
  args.max_position_embeddings = args.max_position_embeddings or args.seq_length
  if args.seq_length > args.max_position_embeddings then
    local message = "--seq-length %d is above --max-position-embeddings %d; lower one or raise the other"
    check.fail(message, args.seq_length, args.max_position_embeddings)
  end
end

return group
