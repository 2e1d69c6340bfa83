"""Writes muon_expected.lua: the weights after four steps of torch.optim.Muon, on the problem of rule_test.lua.

That rounds its Newton-Schulz iteration to bfloat16, which moves these small matrices by 5%. Here it stays float64.
"""

from pathlib import Path

import torch

LR, DECAY, CLIP, STEPS = 0.02, 0.1, 0.5, 4


def wave(rows, columns, phase):
    index = torch.arange(rows * columns, dtype=torch.float64).reshape(rows, columns)
    return 0.5 * torch.sin(index * index * 0.37 + phase)


def train(make_muon):
    shapes = {"block1.up.weight": (6, 4), "block2.down.weight": (4, 6), "head.weight": (3, 4), "head.bias": (1, 3)}
    p = {name: wave(*shape, phase).requires_grad_() for phase, (name, shape) in enumerate(shapes.items(), 1)}
    up, down, head, bias = p.values()
    groups = [{"params": [head], "weight_decay": DECAY}, {"params": [bias], "weight_decay": 0}]
    muon = make_muon([up, down])
    optimizers = (muon, torch.optim.AdamW(groups, lr=LR))
    for step in range(1, STEPS + 1):
        y = torch.tanh(wave(8, 4, 10 + step) @ up.T) @ down.T @ head.T + bias
        for value in p.values():
            value.grad = None
        (20 * torch.nn.functional.mse_loss(y, wave(8, 3, 20 + step))).backward()
        torch.nn.utils.clip_grad_norm_(p.values(), CLIP)
        for optimizer in optimizers:
            optimizer.step()
    return p


def pytorch_muon(matrices):
    return torch.optim.Muon(matrices, lr=LR, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw")


def main():
    torch.bfloat16 = torch.float64
    torch.Tensor.bfloat16 = torch.Tensor.clone
    lines = ["-- Written by muon_oracle.py.", "return {"]
    for name, value in train(pytorch_muon).items():
        lines.append(f'  ["{name}"] = {{')
        lines += ["    " + " ".join(f"{x:.8f}," for x in row) for row in value.tolist()]
        lines.append("  },")
    Path(__file__).with_name("muon_expected.lua").write_text("\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main()
