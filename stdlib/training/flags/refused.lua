-- Megatron's flags that would change the run and are not implemented, each with what holds here instead.
local NO_CAPACITY = "experts have no capacity and drop no token, so leave it out"
local ONLY_LINEARS = "fp8 covers the linear layers, forward and backward, and nothing else, so leave it out"

return {
  ["--add-qkv-bias"] = "only a loaded Qwen2 has those biases alone; for all of them, leave --disable-bias-linear out",
  ["--deterministic-mode"] = "give --reproducible, which also gives the same results on other layouts",
  ["--fp16-lm-cross-entropy"] = "the loss is always computed in float32, so leave it out",
  ["--fp32-residual-connection"] = "the residual stream has the model's dtype, so leave it out",
  ["--fp8-dot-product-attention"] = ONLY_LINEARS,
  ["--fp8-multi-head-attention"] = ONLY_LINEARS,
  ["--moe-expert-capacity-factor"] = NO_CAPACITY,
  ["--moe-pad-expert-input-to-capacity"] = NO_CAPACITY,
  ["--moe-token-drop-policy"] = NO_CAPACITY,
  ["--no-fp8-wgrad"] = ONLY_LINEARS,
  ["--no-save-optim"] = "a save always has the optimizer's state; moonshard convert makes one of the weights alone",
  ["--rotary-interleaved"] = "RoPE always rotates a head's two halves against each other, so leave it out",
  ["--skip-train"] = "the script evaluate scores a model without training it",
}
