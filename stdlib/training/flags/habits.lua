-- Flags that are usual in PyTorch's and Hugging Face's scripts, each with the flag that does its job here.
local habits = {}

for own, usual in pairs {
  ["--adam-eps"] = "--adam-epsilon",
  ["--clip-grad"] = "--max-grad-norm --grad-clip",
  ["--data-path"] = "--data --data-dir --dataset --train-file",
  ["--epochs"] = "--num-train-epochs --num-epochs --max-epochs",
  ["--eval-interval"] = "--eval-steps",
  ["--global-batch-size"] = "--gradient-accumulation-steps",
  ["--keep-last"] = "--save-total-limit",
  ["--length"] = "--max-new-tokens --max-tokens",
  ["--load"] = "--model --model-name --model-name-or-path --model-path --checkpoint --resume --resume-from-checkpoint",
  ["--log-interval"] = "--logging-steps",
  ["--lora-rank"] = "--lora-r",
  ["--lora-targets"] = "--lora-target-modules --target-modules",
  ["--lr"] = "--learning-rate",
  ["--lr-decay-style"] = "--lr-scheduler-type",
  ["--lr-warmup-fraction"] = "--warmup-ratio",
  ["--lr-warmup-iters"] = "--warmup-steps",
  ["--micro-batch-size"] = "--batch-size --per-device-train-batch-size --per-device-eval-batch-size",
  ["--recompute-granularity"] = "--gradient-checkpointing",
  ["--save"] = "--output-dir",
  ["--save-interval"] = "--save-steps",
  ["--seq-length"] = "--max-length --max-seq-length --seq-len --block-size",
  ["--train-iters"] = "--max-steps --max-iters",
  ["--valid-data-path"] = "--validation-file",
} do
  for flag in usual:gmatch "%S+" do
    habits[flag] = own
  end
end

return habits
