"""Writes gpt_expected.lua: a tiny GPT's loss and gradients, and ten steps of each optimizer, from PyTorch in float64.

python tests/models/gpt_oracle.py > tests/models/gpt_expected.lua
"""

import math
import textwrap

import torch
from torch.nn import functional

LAYERS, HEADS, WIDTH, HIDDEN, CONTEXT, VOCABULARY, BATCH = 2, 2, 8, 12, 6, 19, 5
STEPS, CLIP, DECAY = 10, 1.0, 0.1


def wave(count, key):
    """Values in [-1, 1] that gpt_test.lua can make too."""
    return torch.tensor([math.sin(key + 0.37 * i * i) for i in range(1, count + 1)], dtype=torch.float64)


def initial_parameters():
    shapes = {"tokens.weight": (VOCABULARY, WIDTH), "positions.weight": (CONTEXT, WIDTH)}
    layers = {"norm": (WIDTH,)}
    for i in range(1, LAYERS + 1):
        layers |= {f"block{i}.{norm}": (WIDTH,) for norm in ("norm1", "norm2")}
        layers |= {f"block{i}.attn.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value", "out")}
        layers |= {f"block{i}.mlp.up": (HIDDEN, WIDTH), f"block{i}.mlp.down": (WIDTH, HIDDEN)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    parameters = {}
    for key, (name, shape) in enumerate(sorted(shapes.items()), 1):
        is_gain = "norm" in name and name.endswith("weight")
        values = 0.4 * wave(math.prod(shape), key) + is_gain
        parameters[name] = values.float().double().view(shape).requires_grad_()
    return parameters


def batch(step):
    ids = ((wave(BATCH * (CONTEXT + 1), step) + 1) * 1000).floor().long().view(BATCH, -1) % VOCABULARY
    labels = ids[:, 1:].clone()
    labels[0, :2] = -100
    return ids[:, :-1], labels


def loss_of(p, tokens, labels):
    def linear(name, x):
        return functional.linear(x, p[f"{name}.weight"], p[f"{name}.bias"])

    def norm(name, x):
        return functional.layer_norm(x, (WIDTH,), p[f"{name}.weight"], p[f"{name}.bias"], 1e-5)

    x = p["tokens.weight"][tokens] + p["positions.weight"]
    for block in (f"block{i}" for i in range(1, LAYERS + 1)):
        h = norm(f"{block}.norm1", x)
        q, k, v = (
            linear(f"{block}.attn.{part}", h).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{block}.attn.out", mixed.transpose(1, 2).flatten(2))
        h = functional.gelu(linear(f"{block}.mlp.up", norm(f"{block}.norm2", x)), approximate="tanh")
        x = x + linear(f"{block}.mlp.down", h)
    logits = norm("norm", x) @ p["tokens.weight"].T
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Lamb(torch.optim.Adam):
    """PyTorch has no LAMB. This one takes PyTorch's Adam direction, then adds the decay and the trust ratio."""

    def __init__(self, groups, lr, eps):
        self.rate, self.decays = lr, [group.pop("weight_decay") for group in groups]
        super().__init__(groups, lr=1.0, eps=eps)

    @torch.no_grad()
    def step(self):
        before = [[p.clone() for p in group["params"]] for group in self.param_groups]
        super().step()
        for group, olds, decay in zip(self.param_groups, before, self.decays, strict=True):
            for p, old in zip(group["params"], olds, strict=True):
                update = old - p + decay * old
                ratio = old.norm() / update.norm() if decay else 1.0
                p.copy_(old - self.rate * ratio * update)


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-6),
    "lamb": lambda groups: Lamb(groups, lr=0.01, eps=1e-6),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
}


def emit(name, values, indent):
    numbers = " ".join(f"{value:.8g}," for value in values)
    if len(values) <= 4:
        print(f"{indent}{name} = {{ {numbers[:-1]} }},")
    else:
        inner = indent + "  "
        print(f"{indent}{name} = {{\n{textwrap.fill(numbers, 120, initial_indent=inner, subsequent_indent=inner)}")
        print(f"{indent}}},")


def train(name):
    p = initial_parameters()
    groups = [
        {"params": [t for t in p.values() if t.dim() == 2], "weight_decay": DECAY},
        {"params": [t for t in p.values() if t.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = OPTIMIZERS[name](groups)
    losses, norms = [], []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss = loss_of(p, *batch(step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(p.values(), CLIP).item())
        optimizer.step()
    print(f"  {name} = {{")
    emit("losses", losses, "    ")
    emit("grad_norms", norms, "    ")
    emit("projections", [(t.flatten() @ wave(t.numel(), 0)).item() for t in p.values()], "    ")
    print("  },")


def main():
    p = initial_parameters()
    loss = loss_of(p, *batch(1))
    loss.backward()
    print(f"-- Written by gpt_oracle.py with PyTorch {torch.__version__.split('+')[0]}.")
    print(f"return {{\n  loss = {loss.item():.8g},\n  gradients = {{")
    for name, tensor in p.items():
        emit(f'["{name}"]', tensor.grad.flatten().tolist(), "    ")
    print("  },")
    for name in OPTIMIZERS:
        train(name)
    print("}")


if __name__ == "__main__":
    main()
