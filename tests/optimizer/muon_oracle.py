"""Writes muon_expected.lua: the weights after four steps of Muon in float64, on the problem of rule_test.lua.

It also holds them to torch.optim.Muon's, which are too coarse to commit: that iterates in bfloat16.
"""

from pathlib import Path

import torch

LR, DECAY, CLIP, STEPS = 0.02, 0.1, 0.5, 4


def wave(rows, columns, phase):
    index = torch.arange(rows * columns, dtype=torch.float64).reshape(rows, columns)
    return 0.5 * torch.sin(index * index * 0.37 + phase)


class ExactMuon:
    def __init__(self, params):
        self.velocities = {p: torch.zeros_like(p) for p in params}

    @torch.no_grad()
    def step(self):
        for p, velocity in self.velocities.items():
            velocity.mul_(0.95).add_(p.grad)
            u, s, vh = torch.linalg.svd(p.grad + 0.95 * velocity, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            p.mul_(1 - LR * DECAY).sub_(LR * 0.2 * max(p.shape) ** 0.5 * (u * s) @ vh)


def train(muon):
    shapes = {"block1.up.weight": (6, 4), "block2.down.weight": (4, 6), "head.weight": (3, 4), "head.bias": (1, 3)}
    p = {name: wave(*shape, phase).requires_grad_() for phase, (name, shape) in enumerate(shapes.items(), 1)}
    up, down, head, bias = p.values()
    groups = [{"params": [head], "weight_decay": DECAY}, {"params": [bias], "weight_decay": 0}]
    optimizers = (muon([up, down]), torch.optim.AdamW(groups, lr=LR))
    for step in range(1, STEPS + 1):
        y = torch.tanh(wave(8, 4, 10 + step) @ up.T) @ down.T @ head.T + bias
        for value in p.values():
            value.grad = None
        (20 * torch.nn.functional.mse_loss(y, wave(8, 3, 20 + step))).backward()
        torch.nn.utils.clip_grad_norm_(p.values(), CLIP)
        for optimizer in optimizers:
            optimizer.step()
    return p


def main():
    settings = {"lr": LR, "weight_decay": DECAY, "adjust_lr_fn": "match_rms_adamw"}
    coarse = train(lambda params: torch.optim.Muon(params, **settings))
    lines = ["-- Written by muon_oracle.py.", "return {"]
    for phase, (name, value) in enumerate(train(ExactMuon).items(), 1):
        share = (value - coarse[name]).norm() / (value - wave(*value.shape, phase)).norm()
        print(f"{name}: torch.optim.Muon differs by {share:.1%} of the move")
        assert share < 0.05
        lines.append(f'  ["{name}"] = {{')
        lines += ["    " + " ".join(f"{x:.8f}," for x in row) for row in value.tolist()]
        lines.append("  },")
    Path(__file__).with_name("muon_expected.lua").write_text("\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main()
