"""Fine-tunes GPT-2 as docs/finetuning.md does, but with no dropout or shuffle, and does the same in PyTorch.

The losses must agree. The export must load in transformers with its tokenizer, and score as PyTorch's result does.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, ROWS, LENGTH, SEED, RANK, DECAY, TOLERANCE = 10, 4, 128, 1234, 8, 0.01, 1e-3
LINEARS = {  # theirs, and those of ours that it holds side by side
    "attn.c_attn": ["attn.query", "attn.key", "attn.value"],
    "attn.c_proj": ["attn.out"],
    "mlp.c_fc": ["mlp.up"],
    "mlp.c_proj": ["mlp.down"],
}


def loss_of(model, ids, step):
    rows = ids[step * ROWS * LENGTH : (step + 1) * ROWS * LENGTH + 1]
    logits = model(rows[:-1].view(ROWS, LENGTH)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[1:])


def add_adapters(model, initial):
    """Returns their parameters."""
    model.requires_grad_(False)
    params = []
    for i, block in enumerate(model.transformer.h, 1):
        for theirs, ours in LINEARS.items():
            linear = block.get_submodule(theirs)
            downs = [torch.tensor(initial[f"block{i}.{name}.weight"], requires_grad=True) for name in ours]
            pairs = [(a, torch.zeros(linear.nf // len(ours), RANK, requires_grad=True)) for a in downs]
            linear.register_forward_hook(
                lambda _, x, y, pairs=pairs: y + 2 * torch.cat([x[0] @ a.T @ b.T for a, b in pairs], -1)
            )
            params += [param for pair in pairs for param in pair]
    return params


def train(home, ids, lr, initial):
    """The losses, and the trained model's on the first batch."""
    model = AutoModelForCausalLM.from_pretrained(home).eval()
    params = add_adapters(model, initial) if initial else list(model.parameters())
    groups = [
        {"params": [p for p in params if (p.ndim > 1) == decays], "weight_decay": DECAY * decays}
        for decays in (True, False)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=lr), []
    for step in range(STEPS):
        loss = loss_of(model, ids, step)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, loss_of(model, ids, 0).item()


def agree(what, ours, theirs):
    difference = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"{'ok  ' if difference <= TOLERANCE else 'FAIL'} {what}: the largest difference is {difference:.1e}")
    for name, values in ("moonshard", ours), ("pytorch", theirs):
        print(f"     {name:9}", *(f"{value:.5f}" for value in values), flush=True)
    return difference <= TOLERANCE


def compare(program, home, text, folder, lora):
    def moonshard(*words):
        return subprocess.check_output([program, "run", *map(str, words)], text=True)

    name, lr = ("LoRA on tp = 2", 5e-4) if lora else ("in full on dp = 2", 5e-5)
    export, metrics = folder / ("lora" if lora else "full"), folder / f"metrics-{lora}"
    data = ["--data-path", text, "--data-cache-path", folder / "cache", "--seq-length", LENGTH, "--device", "cpu"]
    data += ["--micro-batch-size", 2, "--global-batch-size", ROWS]
    flags = (
        f"--train-iters {STEPS} --lr {lr} --lr-decay-style constant --weight-decay {DECAY} --seed {SEED} --eval-iters 0"
    )
    flags += " --no-shuffle --hidden-dropout 0 --attention-dropout 0" + f" --lora-rank {RANK} --tp 2" * lora
    moonshard("-n", 2, "finetune", "--load", home, "--export", export, "--metrics", metrics, *data, *flags.split())
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    score = re.search(r"loss ([\d.]+), perplexity", moonshard("evaluate", "--load", export, *data, "--eval-iters", 1))
    if lora:
        moonshard("tests/finetune/adapters.lua", home, SEED, RANK, folder / "initial")

    ids, exported_ids = (
        AutoTokenizer.from_pretrained(path)(text.read_text(), verbose=False).input_ids for path in (home, export)
    )
    assert ids == exported_ids, "the export's tokenizer differs"
    ids = torch.tensor(ids)
    expected, trained = train(home, ids, lr, lora and json.loads((folder / "initial").read_text()))
    model, problems = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(problems.values()), problems
    with torch.no_grad():
        exported = loss_of(model.eval(), ids, 0).item()
    results = [
        agree(f"{name}, the losses", losses, expected),
        agree(f"{name}, the export in transformers", [exported], [trained]),
        agree(f"{name}, `evaluate` on the export", [float(score[1])], [exported]),
    ]
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/moonshard")
    parser.add_argument("--text", type=Path, help="to train on (the docs)")
    args = parser.parse_args()
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    home = snapshot_download("openai-community/gpt2", allow_patterns=files)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "docs.txt").write_text("".join(path.read_text() for path in sorted(Path("docs").glob("*.md"))))
        results = [
            compare(args.program, home, args.text or folder / "docs.txt", folder, lora) for lora in (False, True)
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
