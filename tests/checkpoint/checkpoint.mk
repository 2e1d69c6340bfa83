FUZZ_SEEDS_safetensors := tests/checkpoint/fixtures/format-1
FUZZ_SEEDS_manifest := tests/checkpoint/fixtures/format-1
