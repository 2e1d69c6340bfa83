"""PyTorch's side of compare.py: whole training steps of GPT-2, eager or compiled, with fused AdamW and SDPA.

Each line of input is "eager STEPS" or "compiled STEPS". Each answer is the last loss, then every step's milliseconds.
"""

import argparse
import math
import sys
import time

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, layers, heads, width, context, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if name.endswith(("out.weight", "down.weight")):
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * layers))
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens, labels):
        x = self.blocks(self.tokens(tokens) + self.positions.weight)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "heads", "width", "context", "batch", "micro-batch", "vocabulary", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--dtype", required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(1)
    on_gpu = args.device == "cuda"
    rows = args.vocabulary + -args.vocabulary % 128 if on_gpu else args.vocabulary  # 50257 becomes 50304
    with torch.device(args.device):
        model = GPT(args.layers, args.heads, args.width, args.context, rows)
    forward = {"eager": model, "compiled": torch.compile(model, dynamic=False)}
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    batches = [torch.randint(args.vocabulary, (2, args.batch, args.context), pin_memory=on_gpu) for _ in range(4)]

    def step(mode, batch):
        tokens, labels = batch.to(args.device, non_blocking=True)
        total = 0.0
        for x, y in zip(tokens.split(args.micro_batch), labels.split(args.micro_batch), strict=True):
            with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = forward[mode](x, y) * (len(x) / args.batch)
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()  # waits for the device

    name = torch.cuda.get_device_name() if on_gpu else "cpu"
    print(f"PyTorch {torch.__version__} on {name}", flush=True)
    for line in sys.stdin:
        mode, steps = line.split()
        times = []
        for _ in range(int(steps)):
            batches.append(batches.pop(0))
            start = time.perf_counter()
            loss = step(mode, batches[0])
            times.append(1000 * (time.perf_counter() - start))
        print(loss, *times, flush=True)


if __name__ == "__main__":
    main()
