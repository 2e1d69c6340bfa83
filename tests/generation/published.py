"""Compares the greedy continuations of scripts/generate.lua with transformers', on published models."""

import subprocess
import sys

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = {"openai-community/gpt2": (1, 2), "HuggingFaceTB/SmolLM2-135M-Instruct": (1, 3)}
PROMPTS = ("The lighthouse keeper", "def is_prime(n):\n", "Un café, s'il vous plaît. " * 7 + "Then she said")
LENGTH = 32


def main(program):
    failures = 0
    for name, layouts in MODELS.items():
        folder = snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for prompt in PROMPTS:
            feeds = tokenizer(prompt, return_tensors="pt")
            ids = model.generate(**feeds, max_new_tokens=LENGTH, do_sample=False, pad_token_id=tokenizer.eos_token_id)
            want = tokenizer.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False) + "\n"
            for tp in layouts:
                flags = ["--tp", str(tp), "--load", folder, "--prompt", prompt, "--length", str(LENGTH), "--greedy"]
                got = subprocess.check_output([program, "run", "-n", str(tp), "generate", *flags], text=True)
                failures += got != want
                print(f"{name}, tp = {tp}: " + (f"equal: {got[-50:]!r}" if got == want else f"{got!r} is not {want!r}"))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main(sys.argv[1])
